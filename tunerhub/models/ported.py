"""Families whose publisher ships Python with the model. That code is never run: its files are translated."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from tunerhub.errors import UserError, some
from tunerhub.hub import Location
from tunerhub.models import parts, streaming
from tunerhub.models.family import ModelFamily, loading
from tunerhub.models.placement import Placement
from tunerhub.models.source import ModelSource
from tunerhub.textfile import read_json_object

ORIGIN = "ported_from"
"""In a saved config.json, the family that the model came from. transformers ignores it."""


class PortedFamily(ModelFamily):
    """Reads a publisher's config, tokenizer and checkpoint into an architecture that needs no remote code."""

    name: ClassVar[str]
    """Saved in a result's config, so that the family takes the result too."""
    architecture: ClassVar[type[PreTrainedConfig]]
    """The config class of the causal model that runs it."""
    tokenizer_classes: ClassVar[tuple[str, ...]]
    """The publisher's `tokenizer_class`. Any other tokenizer is left to transformers."""

    @classmethod
    def is_original(cls, config: Mapping[str, Any]) -> bool:
        """Whether a config.json is in the publisher's form."""
        raise NotImplementedError

    def translate_config(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """The architecture's settings for the publisher's. Raise `UserError` for what it can't reproduce."""
        raise NotImplementedError

    def build_tokenizer(self, location: Location, settings: Mapping[str, Any]) -> PreTrainedTokenizerBase:
        """From the publisher's files. `settings` is tokenizer_config.json."""
        raise NotImplementedError

    def convert_weights(
        self, tensors: dict[str, Tensor], config: PreTrainedConfig, placement: Placement
    ) -> dict[str, Tensor]:
        """The model's state, from a checkpoint that is the publisher's or an earlier result."""
        weights = {key: tensor for key, tensor in tensors.items() if not key.endswith("inv_freq")}
        return self.layout(config).convert(weights)

    @classmethod
    def recognises(cls, config: Mapping[str, Any]) -> bool:
        return config[ORIGIN] == cls.name if ORIGIN in config else cls.is_original(config)

    def reads_as_stock(self, source: ModelSource) -> bool:
        return source.config.get("model_type") == self.architecture.model_type and ORIGIN in source.config

    def load_config(self, source: ModelSource) -> PreTrainedConfig:
        stored = source.config
        with loading("config", source.base.name):
            if stored.get("model_type") != self.architecture.model_type:
                try:
                    stored = self.translate_config(stored)
                except KeyError as key:
                    raise UserError(f"{source.base.name} is no {self.name} model: its config lacks {key}.") from key
                except UserError as error:
                    raise UserError(f"{source.base.name} can't be loaded as {self.name}: {error}.") from error
            stored = {key: value for key, value in stored.items() if key != "auto_map"} | {ORIGIN: self.name}
            return self._with_overrides(stored, self.architecture.from_dict(dict(stored)))

    def load_tokenizer(self, source: ModelSource) -> PreTrainedTokenizerBase:
        path = source.tokenizer.folder / "tokenizer_config.json"
        settings = read_json_object(path) if path.is_file() else {}
        if settings and settings.get("tokenizer_class") not in self.tokenizer_classes:
            return super().load_tokenizer(source)
        with loading("tokenizer", source.tokenizer.name):
            return self.build_tokenizer(source.tokenizer, settings)

    def load_model(self, source: ModelSource, config: PreTrainedConfig, placement: Placement) -> PreTrainedModel:
        with loading("weights", source.base.name):
            state = self.convert_weights(_read_checkpoint(source.base), config, placement)
            files = {"pretrained_model_name_or_path": None, "state_dict": state}
            path = source.base.folder / "generation_config.json"
            if path.is_file() and not parts.classifies(config):
                files["generation_config"] = GenerationConfig.from_dict(read_json_object(path))
        classes = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING if parts.classifies(config) else MODEL_FOR_CAUSAL_LM_MAPPING
        model = self._from_pretrained(classes[type(config)], files, source, config, placement)
        replaced = {"lm_head.weight"} if parts.classifies(config) else set()
        unused = sorted(state.keys() - model.state_dict().keys() - replaced)
        if unused:
            raise UserError(f"{source.base.name} has weights that a {self.name} model has no use for: {some(unused)}.")
        model.name_or_path = model.config.name_or_path = source.base.name
        return model


def _read_checkpoint(location: Location) -> dict[str, Tensor]:
    """The files are mapped, not read, so a tensor takes memory only while it is converted."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        index = f"{name}.index.json"
        folder = location.download(name, index)
        if (folder / name).is_file():
            shards = [name]
        elif (folder / index).is_file():
            shards = sorted(set(read_json_object(folder / index)["weight_map"].values()))
            folder = location.download(*shards)
        else:
            continue
        tensors: dict[str, Tensor] = {}
        for file in (folder / shard for shard in shards):
            if not file.is_file():
                raise UserError(f"{location.name} lacks {file.name}, which its {index} lists.")
            tensors |= streaming.read_tensors(file)
        return tensors
    raise UserError(f"{location.name} has no weights: no model.safetensors or pytorch_model.bin, whole or in shards.")
