"""Writing a trained model with all that it needs to behave elsewhere as it did here."""

import copy
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunerhub import owned
from tunerhub.component import Mark
from tunerhub.config.schema import Settings
from tunerhub.export import prompting
from tunerhub.generation import stopping
from tunerhub.hub import PROCESSOR_FILES
from tunerhub.models import parts
from tunerhub.models.source import (
    ADAPTER_CONFIG,
    ADAPTER_RECORD,
    BUNDLE,
    COLUMN_OPTIONS,
    COLUMNS,
    IMAGES,
    LAYOUT,
    ModelSource,
)
from tunerhub.preprocessors.base import Preprocessor
from tunerhub.preprocessors.pictures import PLACEHOLDER
from tunerhub.runs.folder import is_bystander
from tunerhub.tuners.base import Tuner

RECORD_FORMAT = 1


@dataclass
class ModelWriter:
    model: Any
    preprocessor: Preprocessor
    tuner: Tuner
    settings: Settings
    description: dict[str, Any]
    """What the base's bundle says of the task and the pipeline."""
    source: ModelSource
    plugin: str | None = None
    """The package without which the result can't be opened."""

    def __post_init__(self) -> None:
        # Read now, since what a run started from may be gone by the time that it saves.
        self._base_identity = self.source.base.identity()
        paths = {name: self.source.file(name) for name in PROCESSOR_FILES}
        self._processor_files = {name: path.read_bytes() for name, path in paths.items() if path}
        if self.preprocessor.processor:
            self._processor_files |= self.preprocessor.processor.files_to_save()
        self._has_seen_images = self.preprocessor.has_images or self.source.record().get(IMAGES)

    def save(self, path: Path) -> None:
        with owned.replacing(path, stays=is_bystander) as folder:
            self.write(folder)

    def write(self, folder: Path) -> None:
        self.tuner.save(self.model, folder)
        self._companions(folder)
        prompting.check_saved(folder, self.preprocessor)

    def describe(self, folder: Path) -> None:
        """Everything but the weights."""
        self.tuner.describe(self.model, folder)
        self._companions(folder)

    def _companions(self, folder: Path) -> None:
        self.preprocessor.tokenizer.save_pretrained(folder)
        is_adapter = (folder / ADAPTER_CONFIG).exists()
        classifies = parts.classifies(self.model.config)
        if not classifies:
            self.model.generation_config.to_json_file(folder / stopping.GENERATION)
        elif is_adapter:
            self._config_for_base().to_json_file(folder / "config.json")
        for name, content in self._processor_files.items():
            (folder / name).write_bytes(content)
        options = self.settings.preprocessor.options
        safe = {key for key, info in type(options).model_fields.items() if Mark.IN_BUNDLE in info.metadata}
        preprocessing = options.model_dump(mode="json", include=safe - {"concatenate"}, exclude_defaults=True)
        task = parts.task(self.model.config)
        description = {"framework": "pytorch", "task": task, "pipeline": {"type": task}}
        description |= {} if classifies else self.description  # The base's may be a language model's.
        _write_json(folder / BUNDLE, description | {"preprocessor": preprocessing})
        record = self._record(is_adapter)
        if record:
            _write_json(folder / ADAPTER_RECORD, {"format": RECORD_FORMAT} | record)

    def _config_for_base(self) -> Any:
        """peft has no place for a classifier's labels or its padding, so an adapter gets a config beside it."""
        config = copy.deepcopy(self.model.config)
        if "quantization_config" not in self.source.config:
            vars(config).pop("quantization_config", None)
        stored_text = self.source.config.get("text_config") or self.source.config
        text = config.get_text_config()
        text.vocab_size = stored_text.get("vocab_size", text.vocab_size)  # Added tokens' rows are the adapter's.
        return config

    def _record(self, is_adapter: bool) -> dict[str, Any]:
        source_text = getattr(self.settings.preprocessor.options, "src_txt", None)
        noted = {
            "plugin": self.plugin,
            "prompt_format": as_format(source_text),
            COLUMNS: self._columns() if parts.classifies(self.model.config) else None,
            IMAGES: self._has_seen_images,
            stopping.RECORDED: list(self.preprocessor.base_stop_ids),
        }
        record: dict[str, Any] = {key: value for key, value in noted.items() if value}
        if is_adapter:
            record["base"] = self._base_identity
            record["base_on_hub"] = self.source.base_on_hub()
            record["bits"] = getattr(self.tuner.options, "bits", None)
            record["config_overrides"] = self.settings.model.config_overrides
        return record

    def _columns(self) -> dict[str, Any]:
        """What a classifier reads of a row depends on these, so they go wherever it does."""
        options = self.settings.preprocessor.options
        noted = {key: getattr(options, key, None) for key in COLUMN_OPTIONS} | {LAYOUT: self.preprocessor.layout}
        return {key: value for key, value in noted.items() if value}


def as_format(source_text: object) -> str | None:
    """`src_txt`, if it adds words to the columns or joins several. Whoever asks the model must write them too."""
    if isinstance(source_text, str) and PLACEHOLDER in source_text:
        return source_text
    if not isinstance(source_text, str) or re.fullmatch(r"[^{}]*|\{[^{}]*\}", source_text):
        return None
    return source_text


def _write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", "utf-8", "backslashreplace")
