"""Opening a model to use it."""

import gc
import os
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import torch

from tunerhub import console, registry
from tunerhub.build.configure import configure
from tunerhub.config.layers import Layer, Trust, from_python
from tunerhub.config.tree import flattened
from tunerhub.data.stats import DataStats
from tunerhub.errors import UserError
from tunerhub.generation import stopping
from tunerhub.models import embeddings, overflow
from tunerhub.models.family import length_limit
from tunerhub.models.placement import Placement, autocast, choose_device, choose_dtype
from tunerhub.models.quantised import protect_four_bits
from tunerhub.models.quiet import quiet_libraries
from tunerhub.preprocessors import pipeline
from tunerhub.preprocessors.base import Preprocessor
from tunerhub.preprocessors.control import USER_TOKENS
from tunerhub.preprocessors.encoding import Encoder
from tunerhub.preprocessors.special_tokens import expand
from tunerhub.runs.folder import RunFolder
from tunerhub.tuners.base import Tuner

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
        self.dtype = choose_dtype(self.settings.model.dtype, self.device, self.source.config)
        self.tuner: Tuner = self.settings.tuner.build()
        self.has_adapter = bool(self.source.adapter or getattr(self.tuner.options, "init_from", None))
        self.has_grown = False
        """Whether `load` had to add rows to the base."""

    @cached_property
    def encoder(self) -> Encoder:
        limit, stops = length_limit(self.config, self.tokenizer), stopping.recorded_stop_ids(self.source)
        if USER_TOKENS not in self.tokenizer.init_kwargs and (run := RunFolder.behind(self.name)):
            # Format 1 has them only in the run's config.
            plugins = (run.read_config().get("preprocessor") or {}).get("plugins") or {}
            asked = plugins.get("special_tokens") or {}
            self.tokenizer.init_kwargs[USER_TOKENS] = expand([*asked.get("add", ()), *asked.get("train", ())])
        return pipeline.build_encoder(self.settings, self.tokenizer, self.config, limit, stops)

    def prompter(self) -> Preprocessor:
        """Writes prompts as in training. A model without a chat template is given none."""
        run, stats = RunFolder.behind(self.name), DataStats()
        # Format 1 runs may have saved no prelude, but their audit says which steps their rows went through.
        for level, message in (run.read_summary().get("audit") or {}).get("findings", ()) if run else ():
            stats.count(level, message, first="")
        self.encoder.preprocessor.finish(stats)
        return self.encoder.preprocessor

    def load(self, tokenizer: Any = None) -> Any:
        """The model in eval mode, with rows for all of this or another tokenizer's tokens. `dtype` may widen."""
        return overflow.loaded_without(
            partial(self._load_in, tokenizer),
            self.dtype,
            self.tokenizer(overflow.SAMPLE)["input_ids"],
            lambda model: autocast(self.device, self.dtype),
            may_widen=self.settings.model.dtype == "auto",
        )

    def _load_in(self, tokenizer: Any, dtype: torch.dtype) -> Any:
        self.dtype = dtype
        gc.collect()  # A model that was used before holds its memory until its cycles are found.
        placement, size = Placement(self.device, self.dtype), len(tokenizer or self.tokenizer)
        placement = self.tuner.place(placement) if self.tuner.continues_adapters else placement
        model = self.family.load_model(self.source, self.config, placement)
        if self.has_adapter or tokenizer:
            self.has_grown = size > embeddings.size(model)
            embeddings.grow(model, size)
        stopping.set_stop_tokens(model, self.tokenizer, (), self.source)
        protect_four_bits(model)
        return (self.tuner.tune(model, [], self.source, self.family) if self.has_adapter else model).eval()


def load_model(name: str | os.PathLike[str], cfg: Mapping[str, Any] | None = None) -> tuple[Any, Any]:
    """The model, in eval mode, and the tokenizer of anything that `model.name` may be, read by its family.

    An adapter comes as a peft model, on its base as that was loaded in training.
    """
    with quiet_libraries():
        opened = Opened(name, [from_python("cfg", cfg or {})])
        return opened.load(), opened.tokenizer


def preprocessing_of(run: RunFolder | None, given: Sequence[Layer], whole: bool, needed: bool = True) -> list[Layer]:
    """How the run behind a model read its rows: its preprocessor's type, or with `whole` its options and plugins too.

    Unless it is `needed`, a part that isn't installed is left out.
    """
    if run is None:
        return []
    node = dict(run.read_config().get("preprocessor") or {})
    # The tokenizer has the template, and all that special_tokens added.
    plugins = {key: plugin for key, plugin in (node.pop("plugins", None) or {}).items() if plugin and whole}
    node = {key: value for key, value in node.items() if value or key not in ("concatenate", "rejected_txt")}
    node.pop("chat_template", None)
    if not may_inherit("preprocessors", "preprocessor", node.get("type"), given, needed):
        return []
    node["plugins"] = {
        key: plugin
        for key, plugin in plugins.items()
        if plugin["type"] != "special_tokens"
        and may_inherit("preprocessors", f"preprocessor.plugins.{key}", plugin["type"], given, needed)
    }
    return [from_python(str(run.config), {"preprocessor": node if whole else {"type": node["type"]}})]


def may_inherit(kind: str, node: str, name: str | None, given: Sequence[Layer], needed: bool = True) -> bool:
    """Whether a run's component is used again. Opening a model never runs a file that only the model names."""
    if name is None or name in ("auto", *registry.names(kind)):
        return name is not None
    typed = {key: value for layer in given for key, value in flattened(dict(layer.items))}
    if node in typed or f"{node}.type" in typed:
        return os.path.realpath(str(typed.get(f"{node}.type", typed.get(node)))) == os.path.realpath(name)
    if needed:
        way = "Opening a model never runs a file that it names" if registry.is_file(name) else "It is not installed"
        flag = console.command_line("--cfg", f"{node}.type={name}")
        raise UserError(
            f"the run's {node} is {name!r}. {way}. To use it here too, add {flag}; or name another in that way."
        )
    return False
