"""Opening a model to use it."""

import os
from collections.abc import Mapping
from typing import Any

from tunerhub.config.layers import Trust, from_python
from tunerhub.configure import configure
from tunerhub.models.placement import Placement, choose_device, choose_dtype
from tunerhub.models.quiet import quiet_libraries
from tunerhub.preprocessors import embeddings
from tunerhub.results.model_folder import set_stop_tokens
from tunerhub.tuners.base import Tuner


def load_model(name: str | os.PathLike[str], cfg: Mapping[str, Any] | None = None) -> tuple[Any, Any]:
    """The model, in eval mode, and the tokenizer of anything that `model.name` may be, read by its family.

    An adapter comes as a peft model, on its base as that was loaded in training.
    """
    with quiet_libraries():
        layers = [from_python("cfg", cfg or {}), from_python("an argument", {"model.name": name}, Trust.LITERAL)]
        configured = configure(layers)
        settings, source, family = configured.settings, configured.source, configured.family
        assert source is not None
        config, tokenizer = family.load_config(source), family.load_tokenizer(source)
        device = choose_device(settings.train.device)
        placement = Placement(device, choose_dtype(settings.model.dtype, device))
        if source.adapter or getattr(settings.tuner.options, "init_from", None):
            tuner: Tuner = settings.tuner.build()
            base = family.load_model(source, config, tuner.place(placement))
            own = embeddings.size(base)
            embeddings.grow(base, len(tokenizer))
            embeddings.start_rows(base, dict.fromkeys(range(own, len(tokenizer)), ()), own)
            set_stop_tokens(base, tokenizer, (), source)
            model = tuner.tune(base, [], source, family)
        else:
            model = family.load_model(source, config, placement)
        return model.eval(), tokenizer
