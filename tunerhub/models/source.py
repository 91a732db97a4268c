"""What a MODEL names: a hub id, a model or adapter folder, a run folder or a checkpoint."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tunerhub.compat.swift.checkpoint import SavedArguments
from tunerhub.config.schema import ModelOptions
from tunerhub.errors import UserError
from tunerhub.hub import PROCESSOR_FILES, Location, locate
from tunerhub.hub.names import HUGGING_FACE, MODELSCOPE
from tunerhub.models import parts
from tunerhub.models.labels import Labels
from tunerhub.textfile import read_json_object

ADAPTER_CONFIG = "adapter_config.json"
BUNDLE = "configuration.json"
ADAPTER_RECORD = "tunerhub.json"
"""Beside a result: what stock files have no place for, such as how an adapter's base was loaded."""
COLUMNS = "columns"
COLUMN_OPTIONS = ("src_txt", "pair_txt", "tgt_txt", "rejected_txt", "label_separator", "label_columns", "ignore")
"""In a classifier's record, the preprocessor's options that say where a row has its text and its label."""
LAYOUT = "layout"
"""Beside those, the columns that were found."""
IMAGES = "images"
"""In a record: the model was trained on rows with images."""


def read_record(folder: Path) -> dict[str, Any]:
    path = folder / ADAPTER_RECORD
    return read_json_object(path) if path.is_file() else {}


def are_other_weights(then: str, now: str) -> bool:
    """By two identities. A hub commit and a folder's digest differ even for the same weights, and in their length."""
    return len(then) == len(now) and then != now


@dataclass(frozen=True)
class ModelSource:
    base: Location
    """The whole model."""
    config: dict[str, Any]
    """Its config.json."""
    adapter: Location | None
    """The adapter to continue."""
    tokenizer: Location
    named: Location
    """Whichever of the base and the adapter `model.name` named."""

    @property
    def folders(self) -> list[Path]:
        """The adapter's, if there is one, and the base's."""
        return [location.folder for location in (self.adapter, self.base) if location]

    @cached_property
    def swift(self) -> SavedArguments:
        """What ms-swift noted, if it trained this model."""
        return SavedArguments(self.folders[0])

    def file(self, name: str) -> Path | None:
        """A describing file: the adapter's if it has one, else the base's."""
        return next((folder / name for folder in self.folders if (folder / name).is_file()), None)

    def processor_folder(self) -> Path:
        """The adapter's if it has a processor, else the base's."""
        is_in_adapter = self.adapter and any((self.adapter.folder / name).is_file() for name in PROCESSOR_FILES)
        return self.adapter.folder if self.adapter and is_in_adapter else self.base.folder

    def record(self) -> dict[str, Any]:
        """What tunerhub noted beside the adapter, or else beside the whole model."""
        return read_record((self.adapter or self.base).folder)

    def labels(self) -> Labels | None:
        """Those of its head, if it is a classifier or a reward model."""
        if self.adapter and read_json_object(self.adapter.folder / ADAPTER_CONFIG).get("task_type") == "SEQ_CLS":
            if not (self.record() and (self.adapter.folder / "config.json").is_file()):
                raise UserError(
                    f"{self.adapter.name} is a classifier's adapter that tunerhub did not save, so nothing says what "
                    "its labels are. Merge it into its base with peft, and name that model."
                )
            return Labels.in_config(read_json_object(self.adapter.folder / "config.json"))
        is_classifier = any(map(parts.is_classifier_name, self.config.get("architectures") or ()))
        return Labels.in_config(self.config) if is_classifier else None

    def base_on_hub(self) -> dict[str, str | None] | None:
        """For an adapter's record: the hub model that the name in peft's config stands for."""
        if self.base.hub is None:
            return None
        name = f"{self.base.hub}://{self.base.name.rpartition('://')[2]}"
        return {"name": name, "revision": self.base.commit, "in_peft": self.base.for_peft()[0]}


def open_model(
    options: ModelOptions, init_from: str | None, loaded: Any = None, hub: str = HUGGING_FACE
) -> ModelSource:
    """`loaded` is a model object that takes the place of `model.name`. `hub` is for ids with no prefix."""
    if hasattr(loaded, "peft_config"):
        raise UserError("the model already has an adapter. Pass its base, and name the adapter in tuner.init_from.")
    named = find_model(str(options.name), options.revision, "model.name", hub) if loaded is None else _origin(loaded)
    adapter, base = None, named
    if (named.folder / ADAPTER_CONFIG).is_file():
        if init_from:
            raise UserError(f"model.name = {options.name!r} is an adapter, and tuner.init_from names another.")
        adapter, base = named, _base_of(named, options.base, hub)
    elif options.base:
        raise UserError(f"model.base is for adapters, but model.name = {options.name!r} is a whole model.")
    elif init_from and not Path(init_from).expanduser().is_file():
        adapter = find_model(init_from, None, "tuner.init_from", hub)
        if not (adapter.folder / ADAPTER_CONFIG).is_file():
            raise UserError(f"tuner.init_from = {init_from!r} is not an adapter: it has no {ADAPTER_CONFIG}.")
    if loaded is None and not (base.folder / "config.json").is_file():
        is_gguf = any(base.folder.glob("*.gguf"))
        advice = " GGUF is for llama.cpp and Ollama; name the run or the model behind it." if is_gguf else ""
        raise UserError(f"{base.name} is not a model: it has no config.json.{advice}")
    config = read_json_object(base.folder / "config.json") if loaded is None else _config_of(loaded)
    if options.tokenizer:
        tokenizer = find_model(options.tokenizer, None, "model.tokenizer", hub)
    else:
        tokenizer = adapter if adapter and (adapter.folder / "tokenizer_config.json").is_file() else base
    for location in (base, tokenizer):
        if options.trust_remote_code and location.hub == MODELSCOPE:  # From its own hub, transformers fetches the code.
            location.download("*.py")
    return ModelSource(base, config, adapter, tokenizer, named)


def _config_of(loaded: Any) -> dict[str, Any]:
    """An object's config names the class that its checkpoint had, which may have had another head."""
    classes = [cls.__name__ for cls in type(loaded).__mro__ if parts.is_classifier_name(cls.__name__)]
    if bool(classes) != parts.classifies(loaded.config):
        loaded.config.architectures = classes[:1] or [type(loaded).__name__]
    return loaded.config.to_dict()


def _origin(loaded: Any) -> Location:
    """Where a model object came from, as far as it knows. Nothing is fetched."""
    if not hasattr(loaded, "get_input_embeddings"):
        raise UserError(f"model must be a name or a transformers model, but is a {type(loaded).__name__}.")
    name = loaded.name_or_path
    if name and Path(name).is_dir():
        return locate(name, None, "model")
    return Location(name, Path(os.devnull), getattr(loaded.config, "_commit_hash", None))


def find_model(name: str, revision: str | None, node: str, hub: str = HUGGING_FACE) -> Location:
    location = locate(name, revision, node, hub)
    if location.commit or not (location.folder / "summary.json").is_file():
        return location
    if (location.folder / "model").is_dir():
        return locate(str(location.folder / "model"), None, node)
    if (location.folder / "config.json").is_file():
        return location
    raise UserError(f"{node} = {name!r} is a run with no model/ yet. Resume it, or name one of its checkpoints.")


def _base_of(adapter: Location, moved_to: str | None, hub: str) -> Location:
    if moved_to:
        return find_model(moved_to, None, "model.base", hub)
    config = read_json_object(adapter.folder / ADAPTER_CONFIG)
    advice = "If it has moved, name it with --base."
    if not config.get("base_model_name_or_path"):
        raise UserError(f"the adapter {adapter.name} does not name its base model. {advice}")
    name, revision = config["base_model_name_or_path"], config.get("revision")
    on_hub = read_record(adapter.folder).get("base_on_hub")
    # peft's config can't say which hub it means. If its name has been edited since, the edit wins.
    if isinstance(on_hub, dict) and on_hub.get("in_peft") == name:
        name, revision = on_hub.get("name"), revision or on_hub.get("revision")
    elif os.path.isabs(str(name)) and not os.path.isdir(str(name)):  # noqa: PTH112, PTH117
        name, revision = SavedArguments(adapter.folder).base() or (name, revision)
    try:
        return find_model(str(name), revision and str(revision), "the adapter's base model", adapter.hub or hub)
    except UserError as error:
        raise UserError(f"{error} {advice}") from error
