"""Opening a model to use it."""

import gc
import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from tunerhub import console, registry
from tunerhub.config.layers import Layer, Trust, from_python
from tunerhub.configure import configure
from tunerhub.data.tally import Tally
from tunerhub.loop.folder import RunFolder
from tunerhub.models.family import length_limit
from tunerhub.models.placement import Placement, choose_device, choose_dtype
from tunerhub.models.quiet import quiet_libraries
from tunerhub.preprocessors import embeddings, pipeline
from tunerhub.preprocessors.base import Preprocessor
from tunerhub.preprocessors.encoding import Encoder
from tunerhub.results.model_folder import set_stop_tokens
from tunerhub.tuners.base import Tuner
from tunerhub.tuners.qlora import protect_four_bits

_AS_IT_IS = from_python("using a model", {"preprocessor.plugins.special_tokens": None}, Trust.DEFAULTS)


class Opened:
    """Anything that `model.name` may be, read by its family, without its weights until they are asked for."""

    def __init__(self, name: str | os.PathLike[str], given: Sequence[Layer] = ()) -> None:
        self.name = os.fspath(name)
        named = from_python("an argument", {"model.name": self.name}, Trust.LITERAL)
        self.configured = configure([_AS_IT_IS, *given, named])
        assert self.configured.source is not None
        self.settings, self.source, self.family = (
            self.configured.settings,
            self.configured.source,
            self.configured.family,
        )
        self.config, self.tokenizer = self.family.load_config(self.source), self.family.load_tokenizer(self.source)
        self.device = choose_device(self.settings.train.device)
        self.dtype = choose_dtype(self.settings.model.dtype, self.device)
        self.tuner: Tuner = self.settings.tuner.build()
        self.has_adapter = bool(self.source.adapter or getattr(self.tuner.options, "init_from", None))

    @cached_property
    def encoder(self) -> Encoder:
        limit = length_limit(self.config, self.tokenizer)
        return pipeline.build_encoder(self.settings, self.tokenizer, self.config, limit)

    def prompter(self) -> Preprocessor:
        """Writes prompts as in training. A model without a chat template is given none."""
        self.encoder.preprocessor.finish(Tally())
        return self.encoder.preprocessor

    def load(self, tokenizer: Any = None) -> Any:
        """The model in eval mode, with rows for all of this or another tokenizer's tokens."""
        gc.collect()  # A model that was used before holds its memory until its cycles are found.
        placement, size = Placement(self.device, self.dtype), len(tokenizer or self.tokenizer)
        placement = self.tuner.place(placement) if self.tuner.continues_adapters else placement
        model = self.family.load_model(self.source, self.config, placement)
        if self.has_adapter or tokenizer:
            own = embeddings.size(model)
            embeddings.grow(model, size)
            embeddings.start_rows(model, dict.fromkeys(range(own, size), ()), own)
        set_stop_tokens(model, self.tokenizer, (), self.source)
        if placement.quantization:
            protect_four_bits(model)
        return (self.tuner.tune(model, [], self.source, self.family) if self.has_adapter else model).eval()


def load_model(name: str | os.PathLike[str], cfg: Mapping[str, Any] | None = None) -> tuple[Any, Any]:
    """The model, in eval mode, and the tokenizer of anything that `model.name` may be, read by its family.

    An adapter comes as a peft model, on its base as that was loaded in training.
    """
    with quiet_libraries():
        opened = Opened(name, [from_python("cfg", cfg or {})])
        return opened.load(), opened.tokenizer


def preprocessing_of(run: RunFolder | None, whole: bool) -> list[Layer]:
    """How the run behind a model read its rows: its preprocessor's type, or with `whole` its options too.

    Only what is built in is taken, since opening a model never imports code that it names.
    """
    if run is None:
        return []
    node, known = dict(run.read_config().get("preprocessor") or {}), registry.BUILT_IN["preprocessors"]
    plugins = {key: one for key, one in (node.pop("plugins", None) or {}).items() if one}
    if foreign := [str(one.get("type")) for one in (node, *plugins.values()) if one and one.get("type") not in known]:
        console.warn(f"the run's {' and '.join(foreign)} is not imported. To use it here too, name it with --cfg.")
    if node.get("type") not in known:
        return []
    node.pop("chat_template", None)  # The tokenizer has it, and all that special_tokens added.
    node = {key: value for key, value in node.items() if value or key not in ("concatenate", "rejected_txt")}
    node["plugins"] = {key: one for key, one in plugins.items() if one["type"] in known.keys() - {"special_tokens"}}
    return [from_python(str(run.config), {"preprocessor": node if whole else {"type": node["type"]}})]
