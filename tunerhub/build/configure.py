"""From the user's layers to a whole config: find the model, put its layers underneath, and settle each `auto`."""

import datetime
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING

from tunerhub import console, quickstart, registry
from tunerhub.build import pairing, run_config
from tunerhub.compat.deepspeed import layers as zero_layers
from tunerhub.config import layers
from tunerhub.config.layers import Layer, Trust
from tunerhub.config.merge import merge
from tunerhub.config.schema import ModelOptions, Settings
from tunerhub.config.tree import Section, subject
from tunerhub.distributed import joining, ranks
from tunerhub.errors import UserError
from tunerhub.models import family, parts
from tunerhub.models.source import ADAPTER_CONFIG, BUNDLE, ModelSource, are_other_weights, open_model
from tunerhub.runs import restarts
from tunerhub.runs.folder import RunFolder
from tunerhub.runs.pins import Pins
from tunerhub.textfile import read_json_object
from tunerhub.tuners import adapter_files, lora

DEFAULT_FILE = Path("tunerhub.yaml")
MAX_BUNDLE_BYTES = 1 << 20
HUB_VARIABLE = "TUNERHUB_HUB"


@dataclass(frozen=True)
class Configured:
    root: Section
    settings: Settings
    source: ModelSource | None
    family: family.ModelFamily
    description: dict[str, Any]
    """What the bundle says of the task and the pipeline."""
    revision: tuple[str | None, str | None]


def user_layers(files: Sequence[str | Path], *stronger: Layer) -> list[Layer]:
    if not files and DEFAULT_FILE.is_file():
        console.note(f"reading ./{DEFAULT_FILE}.")
        return [layers.from_file(DEFAULT_FILE), *stronger]
    return [*(_named_file(Path(file).expanduser()) for file in files), *stronger]


def or_implied(given: list[Layer], resume: bool, must_be_whole: bool = True) -> list[Layer]:
    """Puts the config of the run being resumed beneath the layers, or the quickstart if nothing is named.

    Unless it `must_be_whole`, a file that names neither a model nor data stays as it is.
    """
    given = with_own_config(given) if resume else given
    first = merge(given, forgiving=True).root
    lacking = [what for what, node in (("model", "model.name"), ("data", "dataset.train")) if not first.get(node)]
    if resume and lacking:
        merge(given)  # A misspelt node is the likelier cause.
        if not first.get("train.work_dir"):
            raise UserError("--resume needs the run's folder. Name it with --work-dir, or as train.work_dir.")
        raise UserError(
            f"{_folder(first).path} is not a run with a config.yaml to resume from, and no {' or '.join(lacking)} "
            "is named to start one there. Check --work-dir."
        )
    entries = filter(None, map(first.find, ("model.name", "dataset.train", "dataset.val")))
    if any(entry.layer is not layers.DEFAULT for entry in entries):
        return given
    merge(given)  # A misspelt model.name must not start the quickstart.
    if files := [layer.source for layer in given if layer.is_named_file]:
        if not must_be_whole:
            return given
        raise UserError(
            f"neither a model nor data is named in {' or '.join(files)}. "
            "Set model.name and dataset.train there, or add --model and --data."
        )
    console.note(f"no model and no data are named, so this is the quickstart: {quickstart.SUMMARY}.")
    rate = [quickstart.ADAPTER_RATE] if first.get("tuner.type") in ("lora", "qlora") else []
    return [quickstart.LAYER, *rate, *given]


def with_own_config(given: list[Layer]) -> list[Layer]:
    """The layers of a resume, above those of the run in its folder if there is one."""
    first = merge(given, forgiving=True).root
    if first.get("train.work_dir") and (folder := _folder(first)).holds_run():
        return run_config.beneath(given, first, folder)
    return given


def is_restart(given: list[Layer]) -> bool:
    """Whether torchrun has started these processes in place of ones that failed."""
    first = merge(given, forgiving=True).root
    return restarts.is_restart(_folder(first) if first.get("train.work_dir") else None)


def configure(
    given: Sequence[Layer], resume: bool = False, loaded: Any = None, must_find: bool = True, rows: Any = None
) -> Configured:
    """`loaded` and `rows` are a model and training data as objects.

    Without `must_find`, no data is downloaded, and a model that can't be reached costs its layers and a warning.
    """
    if hub := os.environ.get(HUB_VARIABLE):
        given = [layers.from_python(HUB_VARIABLE, {"hub": hub}, Trust.LITERAL), *given]
    # A misspelt hub must not send the search to the other one.
    merge([replace(layer, items=tuple(item for item in layer.items if item[0] == "hub")) for layer in given])
    first = merge(given, forgiving=True).root
    pinned = _pins(first) if resume else None
    model = ModelOptions.model_construct(**{key: first.get(f"model.{key}") for key in ModelOptions.model_fields})
    asked = model.revision
    if pinned and asked in (None, pinned.revision[0]):
        asked, model.revision = pinned.revision
    source = None
    if model.name or loaded is not None:
        try:
            source = open_model(model, first.get("tuner.init_from"), loaded, first.get("hub"))
        except UserError as error:
            if must_find:
                raise
            console.warn(f"{error} Its defaults and its bundled config are left out here.")
    if source and must_find and not pinned:  # A resume compares the weights with those in its pins.
        _check_base(source, on_purpose=bool(model.base) or loaded is not None)
    family_class, name = _family(first, source)
    weaker = [layers.from_python(f"the {name} family", family_class.defaults, Trust.DEFAULTS)]
    bundle = _read_bundle(source) if source and model.use_config else {}
    description: dict[str, Any] = {key: bundle.pop(key) for key in ("framework", "task", "pipeline") if key in bundle}
    weaker += [Layer(BUNDLE, tuple(bundle.items()), Trust.BUNDLE), *_adapter_layers(source)]
    chosen = _for_encoder_decoder(first, source) or pairing.layers_for(given, first, rows, must_find)
    merged = merge([*weaker, *given, *chosen, *zero_layers.from_json(first, source)])
    for message in merged.notes:
        console.note(message)
    _settle(merged.root, source, pinned)
    settings: Settings = merged.root.build()
    _check_tuner(settings, source)
    revision = (asked, source.named.commit if source else None)
    return Configured(merged.root, settings, source, family_class(settings.model), description, revision)


def _named_file(file: Path) -> Layer:
    layer = run_config.read(RunFolder(file.parent)) if run_config.is_saved(file) else layers.from_file(file)
    return replace(layer, is_named_file=True)


def _folder(root: Section) -> RunFolder:
    return RunFolder(Path(root.get("train.work_dir")).expanduser())


def _pins(root: Section) -> Pins | None:
    checkpoint = _folder(root).checkpoints.newest(verify=False) if root.get("train.work_dir") else None
    return checkpoint.manifest.pins if checkpoint else None


def _family(first: Section, source: ModelSource | None) -> tuple[type[family.ModelFamily], str]:
    entry = first.find("model.type")
    assert entry is not None
    name, stored = entry.value, source.config.get("model_type") if source else entry.value
    # ModelScope's configs name the architecture here.
    if name == "auto" or (name == stored and name in CONFIG_MAPPING and name not in registry.names("models")):
        name = family.recognise(source.config) if source else family.GENERIC
    found = registry.resolve("models", name, subject(entry.node, name, entry.layer))
    assert issubclass(found, family.ModelFamily)
    return found, name


def _read_bundle(source: ModelSource) -> dict[str, Any]:
    if (path := source.file(BUNDLE)) is None:
        return {}
    try:
        if path.stat().st_size > MAX_BUNDLE_BYTES:
            raise UserError(f"{path} is larger than {MAX_BUNDLE_BYTES:,} bytes.")
        return read_json_object(path)
    except UserError as error:
        console.note(f"{error} It is not used.")
        return {}


def _check_base(source: ModelSource, on_purpose: bool) -> None:
    """An adapter fits any weights of the right shape, and on others than its own it gives wrong answers."""
    if not (source.adapter and (record := source.record())):
        return
    if not are_other_weights(str(record.get("base")), source.base.identity()):
        return
    problem = f"{source.base.name} has other weights than those that {source.adapter.name} was trained on"
    base, adapter = console.command_line(source.base.name), console.command_line(source.adapter.name)
    if source.named is source.adapter:
        advice = f"add --base {base}"
    else:  # Beside tuner.init_from the base is always named, so only another name than the adapter's shows a purpose.
        own = read_json_object(source.adapter.folder / ADAPTER_CONFIG).get("base_model_name_or_path")
        on_purpose |= own != source.base.for_peft()[0]
        advice = f"write --model {adapter} --base {base} in place of tuner.init_from"
    if not on_purpose:
        raise UserError(f"{problem}. Restore those, or name where they are. To use these all the same, {advice}.")
    console.note(f"{problem}. They are used, since you named them.")


def _adapter_layers(source: ModelSource | None) -> list[Layer]:
    """An adapter's shape, and how its base was loaded."""
    if not (source and source.adapter):
        return []
    folder, record = source.adapter.folder, source.record()
    kind = {"type": "qlora", "bits": record["bits"]} if record.get("bits") else {"type": "lora"}
    # The record may be a download, and these keys of a config make transformers fetch or run code.
    overrides = {
        key: value
        for key, value in dict(record.get("config_overrides") or {}).items()
        if not any(word in repr({key: value}) for word in ("auto_map", "implementation", "quantization", "kernel"))
    }
    tree = {"tuner": kind | lora.options_of(adapter_files.read_config(folder)), "model.config_overrides": overrides}
    return [layers.from_python("the adapter", {key: value for key, value in tree.items() if value}, Trust.LITERAL)]


def _for_encoder_decoder(first: Section, source: ModelSource | None) -> list[Layer]:
    if not (source and parts.is_encoder_decoder(source.config)):
        return []
    nodes = {node: "seq2seq" for node in ("preprocessor.type", "trainer.type") if first.get(node) == "auto"}
    return [layers.from_python("auto, for an encoder-decoder", nodes, Trust.LITERAL)]


def _settle(root: Section, source: ModelSource | None, pinned: Pins | None) -> None:
    """Each `auto` that doesn't depend on the hardware becomes a value, so that the saved config repeats the run."""
    if root.get("train.optimizer.lr") == "auto":
        tuner, trainer = (getattr(root.children[key], "component", None) for key in ("tuner", "trainer"))
        assert tuner and trainer
        optimizer = registry.resolve("optimizers", root.get("train.optimizer.type"))
        if not getattr(optimizer, "takes_adam_rates", True):
            console.note(f"lr: auto suits AdamW; {root.get('train.optimizer.type')} usually needs a far higher rate.")
        root.settle("train.optimizer.lr", trainer.learning_rate(tuner), f"auto, for {root.get('tuner.type')}")
    if root.get("preprocessor.date") == "auto":
        today = ranks.on_main(datetime.date.today)
        kept = pinned.settings.get("preprocessor.date") if pinned else None
        root.settle("preprocessor.date", datetime.date.fromisoformat(kept) if kept else today, "auto")
    # Left unset, the batch is at least one example a rank, and stays so when the run resumes on fewer.
    least = pinned.settings["train.batch_size"] if pinned else joining.planned_size()
    if (batch := root.find("train.batch_size")) and batch.layer is layers.DEFAULT and least > batch.value:
        root.settle(batch.node, least, "auto, one a rank")
    elif (
        pinned
        and batch
        and batch.layer.spelling
        and batch.value != least
        and not least % (batch.value // joining.planned_size() or 1)
    ):
        console.note(
            f"{batch.layer.label} counts for each rank, but the run goes on with its {least} examples an update."
        )
        root.settle(batch.node, least, "the checkpoint")
    if source and source.named.commit not in (None, root.get("model.revision")):
        root.settle("model.revision", source.named.commit, "the hub")


def _check_tuner(settings: Settings, source: ModelSource | None) -> None:
    if source and source.adapter and not getattr(settings.tuner.component, "continues_adapters", False):
        raise UserError(
            f"{source.adapter.name} is an adapter, which tuner.type = {settings.tuner.name!r} can't continue. "
            "Use lora or qlora, or merge the adapter into its base first."
        )
