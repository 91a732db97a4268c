"""A model that is opened to be used, with what it inherits from the run that made it."""

import gc
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch

from tunerhub import console, registry
from tunerhub.build import sketch
from tunerhub.build.builder import Builder
from tunerhub.build.facts import Scoring
from tunerhub.build.job import configure
from tunerhub.build.peek import peek
from tunerhub.config.layers import Layer, Trust, from_python
from tunerhub.config.tree import flattened
from tunerhub.data.examples import Example
from tunerhub.data.stats import DataStats
from tunerhub.engines.replicated import Replicated
from tunerhub.errors import UserError, some
from tunerhub.forward import probe
from tunerhub.forward.images import Vision
from tunerhub.generation import stopping
from tunerhub.generation.limits import Limits
from tunerhub.generation.sampler import Sampler
from tunerhub.models import classifier, embeddings, overflow
from tunerhub.models.placement import Placement
from tunerhub.models.quiet import quiet_libraries
from tunerhub.models.source import COLUMNS, IMAGES, LAYOUT
from tunerhub.preprocessors.base import Preprocessor
from tunerhub.preprocessors.chat import Chat
from tunerhub.preprocessors.control import USER_TOKENS
from tunerhub.preprocessors.encoding import DataEncoder
from tunerhub.preprocessors.special_tokens import expand
from tunerhub.runs.folder import RunFolder
from tunerhub.runs.saved import SavedConfig
from tunerhub.training.executor import may_save_memory

_NO_NEW_TOKENS = from_python("using a model", {"preprocessor.plugins.special_tokens": None}, Trust.DEFAULTS)


class NoHead(UserError):
    """A model is asked to score texts, but was never trained to."""


class SavedModel(Builder):
    """Anything that `model.name` may be."""

    def __init__(
        self, name: str | os.PathLike[str], layers: Sequence[Layer] = (), scoring: Scoring | None = None
    ) -> None:
        self.name = os.fspath(name)
        self.run = RunFolder.behind(self.name)
        """The run that it is the result or a checkpoint of."""
        named = from_python("an argument", {"model.name": self.name}, Trust.LITERAL)
        super().__init__(configure(peek([_NO_NEW_TOKENS, *layers, named]), scoring=scoring))
        self.engine = Replicated(self.settings)
        self.engine.compute_in(self.precision_on(self.engine.device))
        self.has_adapter = bool(self.source.adapter or getattr(self.tuner.options, "init_from", None))
        self.has_grown = False
        """Whether `load` had to add rows to the base."""
        if self.classifies:
            self._open_head()

    def _open_head(self) -> None:
        if self.labels is None:
            raise NoHead(
                f"{self.name} has no head that scores texts. Give it one first, with `tunerhub train` and "
                f"trainer.type={self.settings.trainer.name}."
            )
        if self.source.adapter:
            classifier.configure(self.model_config, self.labels)
        self.trainer.use_labels(self.labels)
        # Making the encoder also settles the padding, which the config must have before the model loads.
        self.encoder.preprocessor.layout = dict(self.source.record().get(COLUMNS) or {}).get(LAYOUT)

    def require_generation(self, wanted_by: str) -> None:
        if not self.classifies:
            return
        command = console.command_line("tunerhub", "predict", self.name, "--data", "FILE", "--to", "scores.csv")
        raise UserError(
            f"{self.name} scores texts and writes none, so it is of no use to {wanted_by}. For a file of rows, use "
            f"`{command}`; in a program, tunerhub.predict or transformers' text-classification pipeline."
        )

    @property
    def placement(self) -> Placement:
        return Placement(self.engine.device, self.engine.dtype)

    @property
    def has_seen_images(self) -> bool:
        """Whether it was trained on any."""
        return bool(self.processor and self.source.record().get(IMAGES))

    @property
    def asks_about_images(self) -> bool:
        """Whether its preprocessor can write such prompts too. A later run's may be for plain text."""
        return self.has_seen_images and isinstance(self.encoder.preprocessor, Chat)

    @cached_property
    def run_config(self) -> SavedConfig:
        """Empty without a run."""
        return self.run.saved_config() if self.run else SavedConfig()

    @cached_property
    def encoder(self) -> DataEncoder:
        if USER_TOKENS not in self.tokenizer.init_kwargs and self.run:  # Format 1 has them only in the run's config.
            plugins = self.run_config.preprocessor.get("plugins") or {}
            asked = plugins.get("special_tokens") or {}
            self.tokenizer.init_kwargs[USER_TOKENS] = expand([*asked.get("add", ()), *asked.get("train", ())])
        return self.build_encoder(stopping.recorded_stop_ids(self.source))

    def prompter(self) -> Preprocessor:
        """Writes prompts as in training. A model without a chat template is given none."""
        stats = DataStats()
        # Format 1 runs may have saved no prelude, but their audit says which steps their rows went through.
        for level, message in self.run.saved_summary().audit.findings if self.run else ():
            stats.count(level, message, first="")
        self.encoder.preprocessor.finish(stats)
        return self.encoder.preprocessor

    def place(self, placement: Placement) -> Placement:
        """How `load` has the base loaded."""
        return self.tuner.place(placement) if self.tuner.continues_adapters else placement

    def sketch(self, device: torch.device) -> Any:
        """The frozen base as `load` would put it on a device, with shapes and no weights."""
        placement = self.place(Placement(device, self.precision_on(device)))
        return sketch.model_of(self.model_config, self.settings.model, placement).requires_grad_(False)

    def load(self, tokenizer: Any = None) -> Any:
        """The model in eval mode, with rows for all of this or another tokenizer's tokens."""

        def tune(model: Any) -> Any:
            is_offloaded = self.settings.model.device_map and any(weight.is_meta for weight in model.parameters())
            if is_offloaded and self.has_adapter:  # Its weights for those layers would silently stay unloaded.
                raise UserError(
                    "model.device_map left some weights offloaded, and an adapter can't be put on those. "
                    "Merge it first, with `tunerhub export --merge`."
                )
            if self.has_adapter or tokenizer:
                size = len(tokenizer or self.tokenizer)
                self.has_grown = size > embeddings.size(model)
                embeddings.grow(model, size)
            if not self.classifies:
                stopping.set_stop_tokens(model, self.tokenizer, (), self.source)
            elif classifier.unloaded_layers(model) and not self.has_adapter:
                lacking = some(sorted(classifier.unloaded_layers(model)))
                raise UserError(f"{self.name} has no weights of the right shape for {lacking}, which would be random.")
            return self.tuner.tune(model, [], self.source, self.family) if self.has_adapter else model

        gc.collect()  # A model that was used before holds its memory until its cycles are found.
        return self.load_model(self.engine, self.place, tune, sample=self._sample_ids)

    def sampler(self, model: Any, models: int = 1) -> Sampler:
        """For what `load` gave. `models` samplers share the memory."""
        options, limits = self.settings.train, Limits.of(model, self.engine.device, models)
        examples = [Example(self._sample_ids)]
        longest = min(len(examples[0]), self.length_limit or len(examples[0]))
        choose = partial(
            probe.choose_path, model, examples, options.packing, self.engine.dtype, longest, limits.pass_tokens
        )
        path = replace(self.engine.call(choose), saves_memory=may_save_memory(options, self.engine.sharding))
        vision = Vision(model, self.processor) if self.processor else None
        return Sampler(model, self.tokenizer, path, limits, self.engine.call, vision=vision)

    @property
    def _sample_ids(self) -> list[int]:
        return self.tokenizer(overflow.SAMPLE)["input_ids"]


@quiet_libraries()
def load_model(name: str | os.PathLike[str], cfg: Mapping[str, Any] | None = None) -> tuple[Any, Any]:
    """The model, in eval mode, and the tokenizer of anything that `model.name` may be, read by its family.

    An adapter comes as a peft model, on its base as that was loaded in training.
    """
    saved = SavedModel(name, [from_python("cfg", cfg or {})])
    return saved.load(), saved.tokenizer


def inherited_preprocessor(name: str, given: Sequence[Layer], whole: bool, needed: bool = True) -> list[Layer]:
    """How the run behind a model read its rows: its preprocessor's type, or with `whole` its options and plugins too.

    Unless it is `needed`, a part that isn't installed is left out.
    """
    run = RunFolder.behind(name)
    saved = run.saved_config().preprocessor if run else {}
    if not (run and may_inherit("preprocessors", "preprocessor", saved.get("type"), given, needed)):
        return []
    node = {"type": saved["type"]}
    if whole:
        # The tokenizer has the template, and all that special_tokens added.
        node = {key: value for key, value in saved.items() if value or key not in ("concatenate", "rejected_txt")}
        node.pop("chat_template", None)
        node["plugins"] = {
            key: plugin
            for key, plugin in (saved.get("plugins") or {}).items()
            if plugin
            and plugin["type"] != "special_tokens"
            and may_inherit("preprocessors", f"preprocessor.plugins.{key}", plugin["type"], given, needed)
        }
    return [replace(from_python(str(run.config), {"preprocessor": node}), is_inherited=True)]


def may_inherit(kind: str, node: str, name: str | None, given: Sequence[Layer], needed: bool = True) -> bool:
    """Whether a run's component is used again. Opening a model never imports code that only the model names."""
    if name is None or name in ("auto", *registry.names(kind)):
        return name is not None
    typed = {key: value for layer in given for key, value in flattened(dict(layer.items))}
    if node in typed or f"{node}.type" in typed:
        return os.path.realpath(str(typed.get(f"{node}.type", typed.get(node)))) == os.path.realpath(name)
    if needed and not registry.is_path(name):
        raise UserError(
            f"the run's {node} is {name!r}. It is not installed. Install its package, or name another with "
            f"--cfg {node}.type=NAME."
        )
    if needed:
        flag = console.command_line("--cfg", f"{node}.type={name}")
        runs = "runs a file" if registry.is_file(name) else "imports a module"
        raise UserError(
            f"the run's {node} is {name!r}. Opening a model never {runs} that it names. "
            f"To use it here too, add {flag}; or name another in that way."
        )
    return False
