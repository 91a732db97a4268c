"""Writing a trained model with all that it needs to behave elsewhere as it did here."""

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
from tunerhub.models.source import ADAPTER_CONFIG, ADAPTER_RECORD, BUNDLE, ModelSource
from tunerhub.preprocessors.base import Preprocessor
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
        self.model.generation_config.to_json_file(folder / stopping.GENERATION)
        for name, content in self._processor_files.items():
            (folder / name).write_bytes(content)
        options = self.settings.preprocessor.options
        safe = {key for key, info in type(options).model_fields.items() if Mark.IN_BUNDLE in info.metadata}
        preprocessing = options.model_dump(mode="json", include=safe - {"concatenate"}, exclude_defaults=True)
        task = "text2text-generation" if self.model.config.is_encoder_decoder else "text-generation"
        defaults = {"framework": "pytorch", "task": task, "pipeline": {"type": task}}
        _write_json(folder / BUNDLE, defaults | self.description | {"preprocessor": preprocessing})
        record = self._record(is_adapter=(folder / ADAPTER_CONFIG).exists())
        if record:
            _write_json(folder / ADAPTER_RECORD, {"format": RECORD_FORMAT} | record)

    def _record(self, is_adapter: bool) -> dict[str, Any]:
        source_text = getattr(self.settings.preprocessor.options, "src_txt", None)
        noted = {
            "plugin": self.plugin,
            "prompt_format": as_format(source_text),
            stopping.RECORDED: list(self.preprocessor.base_stop_ids),
        }
        record: dict[str, Any] = {key: value for key, value in noted.items() if value}
        if is_adapter:
            record["base"] = self._base_identity
            record["base_on_hub"] = self.source.base_on_hub()
            record["bits"] = getattr(self.tuner.options, "bits", None)
            record["config_overrides"] = self.settings.model.config_overrides
        return record


def as_format(source_text: object) -> str | None:
    """`src_txt`, if it adds words to the columns or joins several. Whoever asks the model must write them too."""
    if not isinstance(source_text, str) or re.fullmatch(r"[^{}]*|\{[^{}]*\}", source_text):
        return None
    return source_text


def _write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", "utf-8", "backslashreplace")
