"""Writing a trained model with all that it needs to behave elsewhere as it did here."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import GenerationConfig, PreTrainedTokenizerBase

from tunerhub import disk
from tunerhub.component import Mark
from tunerhub.config.schema import Settings
from tunerhub.errors import UserError
from tunerhub.hub import PROCESSOR_FILES
from tunerhub.models.source import ADAPTER_CONFIG, ADAPTER_RECORD, BUNDLE, ModelSource
from tunerhub.textfile import read_json_object
from tunerhub.tuners.base import Tuner

RECORD_FORMAT = 1
_GENERATION = "generation_config.json"


@dataclass
class ModelWriter:
    model: Any
    tokenizer: PreTrainedTokenizerBase
    tuner: Tuner
    settings: Settings
    description: dict[str, Any]
    """What the base's bundle says of the task and the pipeline."""
    source: ModelSource

    def __post_init__(self) -> None:
        # Read now, since what a run started from may be gone by the time that it saves.
        self._base_identity = self.source.base.identity()
        found = {name: self.source.file(name) for name in PROCESSOR_FILES}
        self._processor_files = {name: path.read_bytes() for name, path in found.items() if path}

    def save(self, path: Path) -> None:
        with disk.new_folder(path) as folder:
            self.write(folder)

    def write(self, folder: Path) -> None:
        self.tuner.save(self.model, folder)
        self._companions(folder)

    def describe(self, folder: Path) -> None:
        """Everything but the weights."""
        self.tuner.describe(self.model, folder)
        self._companions(folder)

    def _companions(self, folder: Path) -> None:
        self.tokenizer.save_pretrained(folder)
        self.model.generation_config.to_json_file(folder / _GENERATION)
        for name, content in self._processor_files.items():
            (folder / name).write_bytes(content)
        options = self.settings.preprocessor.options
        safe = {key for key, info in type(options).model_fields.items() if Mark.IN_BUNDLE in info.metadata}
        preprocessing = options.model_dump(mode="json", include=safe - {"concatenate"}, exclude_defaults=True)
        task = "text2text-generation" if self.model.config.is_encoder_decoder else "text-generation"
        defaults = {"framework": "pytorch", "task": task, "pipeline": {"type": task}}
        _write_json(folder / BUNDLE, defaults | self.description | {"preprocessor": preprocessing})
        if (folder / ADAPTER_CONFIG).exists():
            bits = getattr(self.tuner.options, "bits", None)
            record = {
                "format": RECORD_FORMAT,
                "base": self._base_identity,
                "base_on_hub": self.source.base_on_hub(),
                "bits": bits,
                "config_overrides": self.settings.model.config_overrides,
            }
            _write_json(folder / ADAPTER_RECORD, record)


def set_stop_tokens(
    model: Any, tokenizer: PreTrainedTokenizerBase, trained: Collection[int], source: ModelSource
) -> list[int]:
    """Make the model stop on the tokens that end its trained turns. Returns those that it didn't stop on before."""
    if source.adapter and (path := source.adapter.folder / _GENERATION).is_file():
        try:
            model.generation_config = GenerationConfig.from_dict(read_json_object(path))
        except ValueError as error:
            raise UserError(f"{path} is not a valid generation config: {error}") from error
    config = model.generation_config
    own = [config.eos_token_id] if isinstance(config.eos_token_id, int) else list(config.eos_token_id or ())
    new = sorted({*trained, tokenizer.eos_token_id} - {None, *own})
    if new:
        config.eos_token_id = own + new
    for role in ("pad_token_id", "bos_token_id"):
        if getattr(tokenizer, role) is not None:
            setattr(config, role, getattr(tokenizer, role))
    # With this flag set, transformers may rebuild the config from config.json when it generates.
    config._from_model_config = False
    return [index for index in new if index in trained]


def _write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", "utf-8", "backslashreplace")
