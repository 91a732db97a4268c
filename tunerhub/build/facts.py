"""The second step to a job: reading what the user's layers name, into plain facts."""

import datetime
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from transformers import CONFIG_MAPPING

from tunerhub import console, registry
from tunerhub.build.peek import Asked
from tunerhub.compat.deepspeed_json import ZeroConfig
from tunerhub.compat.deepspeed_layers import read_configs
from tunerhub.config.layers import ADAPTER, Layer, Trust, from_python
from tunerhub.config.schema import ModelOptions, Source
from tunerhub.config.tree import subject
from tunerhub.data import sources
from tunerhub.data.stream.corpus import open_corpus
from tunerhub.data.stream.reader import first_rows
from tunerhub.distributed import ranks
from tunerhub.errors import RowError, UserError
from tunerhub.models import family, parts
from tunerhub.models.family import ModelFamily
from tunerhub.models.labels import Labels
from tunerhub.models.source import (
    ADAPTER_CONFIG,
    BUNDLE,
    COLUMN_OPTIONS,
    COLUMNS,
    ModelSource,
    are_other_weights,
    open_model,
)
from tunerhub.preprocessors import cells, labelled_rows, pairs, shapes
from tunerhub.preprocessors.encoding import is_blank
from tunerhub.runs.signature import Signature
from tunerhub.textfile import read_json_object
from tunerhub.tuners import adapter_files, lora

MAX_BUNDLE_BYTES = 1 << 20
_ROWS_LOOKED_AT = 20
_COLUMNS = shapes.KNOWN.union(pairs.CHOSEN, pairs.REJECTED, labelled_rows.LABELS)


@dataclass
class Objects:
    """What a Python caller passes in place of names."""

    model: Any = None
    tokenizer: Any = None
    train_rows: Iterable[Any] | None = None
    val_rows: Iterable[Any] | None = None

    def __post_init__(self) -> None:
        self.rows_to_inspect = self.train_rows
        if isinstance(self.train_rows, Iterator):  # Its first rows are looked at, and must be read again.
            self.rows_to_inspect = list(itertools.islice(self.train_rows, _ROWS_LOOKED_AT))
            self.train_rows = itertools.chain(self.rows_to_inspect, self.train_rows)


@dataclass(frozen=True)
class Scoring:
    """A job that measures a saved model, and doesn't train it."""

    data: Sequence[str | Source]
    """With none, the validation rows of the model's run."""
    trainer: dict[str, Any]
    """The `trainer` node of that run, if it may be used."""


@dataclass(frozen=True)
class Facts:
    source: ModelSource | None
    head: parts.HeadKind
    labels: Labels | None
    """Those of the model's head, if it is a classifier or a reward model already."""
    family: type[ModelFamily]
    model_layers: Sequence[Layer]
    """The family's defaults, the bundled configuration and an adapter's shape. They lie beneath the user's."""
    description: dict[str, Any]
    """What the bundle says of the task and the pipeline."""
    revision: tuple[str | None, str | None]
    """The one that was asked for, and the commit that it came to."""
    first_rows: Sequence[cells.Columns]
    """One of each source, if the choice of trainer depends on them."""
    scoring: Scoring | None
    deepspeed: dict[str, ZeroConfig]
    """Each DeepSpeed JSON, by the node that names it."""
    checkpoint: Signature | None
    """That of the run being resumed."""
    today: datetime.date


def inspect(asked: Asked, objects: Objects, resume: bool, must_find: bool, scoring: Scoring | None) -> Facts:
    """Without `must_find`, no data is downloaded, and a model that can't be reached costs its layers and a warning."""
    asked.check("hub")  # A misspelt hub must not send the search to the other one.
    checkpoint = asked.folder.checkpoints.newest(verify=False) if resume and asked.folder else None
    signature = checkpoint.manifest.signature if checkpoint else None

    options = ModelOptions.model_construct(**{key: asked.get(f"model.{key}") for key in ModelOptions.model_fields})
    revision = options.revision
    if signature and revision in (None, signature.revision[0]):
        revision, options.revision = signature.revision
    source = _find_model(asked, options, objects.model, must_find)
    if source and must_find and not signature:  # A resume compares the weights with those in its signature.
        _check_base(source, on_purpose=bool(options.base) or objects.model is not None)

    family_class, family_name = _family(asked, source)
    bundle = _read_bundle(source) if source and options.use_config else {}
    description: dict[str, Any] = {key: bundle.pop(key) for key in ("framework", "task", "pipeline") if key in bundle}
    trains = not scoring and bool(asked.get("dataset.train") or objects.train_rows is not None)
    head = parts.head_kind(source.config | dict(options.config_overrides or {}) if source else {})
    return Facts(
        source=source,
        head=head,
        labels=source.labels() if source else None,
        family=family_class,
        model_layers=[
            from_python(f"the {family_name} family", family_class.defaults, Trust.DEFAULTS),
            Layer(BUNDLE, tuple(bundle.items()), Trust.BUNDLE),
            *_adapter_layers(source),
            *(source.swift.layers(source.folders, trains) if source and options.use_config else ()),
            *(_column_layers(source) if source and scoring else ()),
        ],
        description=description,
        revision=(revision, source.named.commit if source else None),
        first_rows=_first_rows(asked, objects, must_find, scoring) if head == "causal" else [],
        scoring=scoring,
        deepspeed=read_configs(asked.root, source.base if source else None),
        checkpoint=signature,
        today=ranks.on_main(datetime.date.today),
    )


def _find_model(asked: Asked, options: ModelOptions, loaded: Any, must_find: bool) -> ModelSource | None:
    if not options.name and loaded is None:
        return None
    try:
        return open_model(options, asked.get("tuner.init_from"), loaded, asked.get("hub"))
    except UserError as error:
        if must_find:
            raise
        console.warn(f"{error} Its defaults and its bundled config are left out here.")
        return None


def _check_base(source: ModelSource, on_purpose: bool) -> None:
    """An adapter fits any weights of the right shape, and on others than its own it gives wrong answers."""
    record = source.record() if source.adapter else {}
    if not (source.adapter and record and are_other_weights(str(record.get("base")), source.base.identity())):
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


def _family(asked: Asked, source: ModelSource | None) -> tuple[type[ModelFamily], str]:
    entry = asked.root.find("model.type")
    assert entry is not None
    name = entry.value
    # ModelScope's configs name the architecture here.
    is_architecture = name in CONFIG_MAPPING and (source is None or name == source.config.get("model_type"))
    if name == "auto" or (is_architecture and name not in registry.names("models")):
        name = family.recognise(source.config) if source else family.GENERIC
    found = registry.resolve("models", name, subject(entry.node, name, entry.layer))
    assert issubclass(found, ModelFamily)
    return found, name


def _read_bundle(source: ModelSource) -> dict[str, Any]:
    path = source.file(BUNDLE)
    try:
        if path and path.stat().st_size > MAX_BUNDLE_BYTES:
            raise UserError(f"{path} is larger than {MAX_BUNDLE_BYTES:,} bytes.")
        return read_json_object(path) if path else {}
    except UserError as error:
        console.note(f"{error} It is not used.")
        return {}


def _adapter_layers(source: ModelSource | None) -> list[Layer]:
    """An adapter's shape, and how its base was loaded."""
    if not (source and source.adapter):
        return []
    record = source.record()
    bits = record.get("bits") or source.swift.bits
    kind = {"type": "qlora", "bits": bits} if bits else {"type": "lora"}
    nodes = {"tuner": kind | lora.options_of(adapter_files.read_config(source.adapter.folder))}
    # The record may be a download, and these keys of a config make transformers fetch or run code.
    overrides = {
        key: value
        for key, value in dict(record.get("config_overrides") or {}).items()
        if not any(word in repr({key: value}) for word in ("auto_map", "implementation", "quantization", "kernel"))
    }
    if overrides:
        nodes["model.config_overrides"] = overrides
    return [from_python(ADAPTER, nodes, Trust.LITERAL)]


def _column_layers(source: ModelSource) -> list[Layer]:
    """A classifier reads new rows as it read those of training, even where its run is not at hand."""
    recorded = dict(source.record().get(COLUMNS) or {})
    nodes = {f"preprocessor.{key}": recorded[key] for key in COLUMN_OPTIONS if key in recorded}
    return [from_python("the model's record", nodes, Trust.LITERAL)] if nodes else []


def _first_rows(asked: Asked, objects: Objects, may_download: bool, scoring: Scoring | None) -> list[cells.Columns]:
    if scoring:
        return _telling_rows(scoring.data, "val", asked)
    names_answers = asked.typed("preprocessor.tgt_txt") or asked.typed("preprocessor.rejected_txt")
    if asked.get("trainer.type") != "auto" or asked.get("preprocessor.type") not in ("auto", "chat") or names_answers:
        return []
    entries, rows = asked.get("dataset.train") or [], objects.rows_to_inspect
    if rows is None and not (may_download or all(map(sources.is_local, entries))):
        return []
    return _telling_rows(entries, "train", asked, rows)


def _telling_rows(
    entries: Sequence[str | Source], side: str, asked: Asked, rows: Iterable[Any] | None = None
) -> list[cells.Columns]:
    """Each source's first row, or a pair soon after it. None if a source can't be read, which encoding reports."""
    hub = asked.get("hub")
    try:
        with console.silenced():
            if rows is not None:
                opened = [sources.from_memory(rows, side)]
            elif side == "train" and asked.get("dataset.streaming"):
                corpus = open_corpus(entries, side, _COLUMNS, hub, _ROWS_LOOKED_AT, asked.get("dataset.retries"))
                opened = [first_rows(corpus, index, _ROWS_LOOKED_AT) for index in range(len(entries))]
            else:
                opened = [sources.open_source(entry, side, _COLUMNS, hub, _ROWS_LOOKED_AT) for entry in entries]
            return list(filter(None, map(_telling_row, opened)))
    except (UserError, RowError):
        return []


def _telling_row(source: sources.Opened) -> cells.Columns | None:
    """A pair if there is one, so that a first row that lacks a side is an error and doesn't change the objective."""
    filled = (shapes.read_row(row.data) for row in source.rows() if not all(map(is_blank, row.data.values())))
    rows = list(itertools.islice(filled, _ROWS_LOOKED_AT))
    return next(itertools.chain(filter(pairs.is_plain, rows), rows), None)
