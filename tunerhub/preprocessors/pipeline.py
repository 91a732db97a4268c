"""From the config's data sources to training and validation examples."""

import hashlib
import inspect
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from tunerhub import libraries
from tunerhub.config.schema import DatasetOptions, Settings
from tunerhub.data import splits, store
from tunerhub.data.image_reader import ImageReader
from tunerhub.data.sources import Opened, from_memory, open_source
from tunerhub.data.stats import DataStats
from tunerhub.data.store import Examples
from tunerhub.data.store_files import Writer
from tunerhub.errors import UserError
from tunerhub.models.labels import Labels
from tunerhub.models.processor import Processor
from tunerhub.preprocessors import drawing, placeholders
from tunerhub.preprocessors.base import Preprocessor, PreprocessorPlugin
from tunerhub.preprocessors.encoding import DataEncoder
from tunerhub.preprocessors.pooling import PooledEncoder
from tunerhub.preprocessors.stream import sample
from tunerhub.preprocessors.stream.sample import Stream
from tunerhub.preprocessors.unanswered import EitherEncoder, PromptEncoder

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Reads = Literal["answers", "prompts", "either", "texts"]
"""What a trainer takes of a row: its answers, its prompt alone, the prompt where it has no answer, or the whole text,
for a head to score."""

UNLIMITED = 2**30
_ENCODERS: dict[Reads, type[DataEncoder]] = {
    "answers": DataEncoder,
    "prompts": PromptEncoder,
    "either": EitherEncoder,
    "texts": PooledEncoder,
}
_PACKAGE = Path(__file__).parent.parent


@dataclass(frozen=True)
class Data:
    preprocessor: Preprocessor
    plugins: dict[str, PreprocessorPlugin]
    train: Examples
    val: Examples | None
    stats: DataStats
    labels: Labels | None = None
    """For a classifier or a reward model, what its head's outputs stand for."""
    stream: Stream | None = None
    """With `dataset.streaming`. `train` and `stats` are then of a sample of the first rows."""

    @property
    def sets(self) -> list[Examples]:
        """The training examples, and then any for validation."""
        return [self.train, self.val] if self.val else [self.train]

    def dropped(self) -> dict[str, int]:
        return self.stats.dropped()


def build_encoder(
    settings: Settings,
    tokenizer: "PreTrainedTokenizerBase",
    model_config: Any,
    model_limit: int | None,
    base_stop_ids: Sequence[int] = (),
    reads: Reads = "answers",
    processor: Processor | None = None,
) -> DataEncoder:
    """The preprocessor and its plugins, which may change the tokenizer."""
    preprocessor: Preprocessor = settings.preprocessor.build()
    plugins = {name: choice.build() for name, choice in preprocessor.options.plugins.items()}
    preprocessor.model_config = model_config
    preprocessor.base_stop_ids = base_stop_ids
    preprocessor.processor = processor
    preprocessor.image_reader = ImageReader(settings.dataset.image_folder, settings.dataset.fetch_urls)
    size_before = len(tokenizer)
    for plugin in plugins.values():
        plugin.edit_tokenizer(tokenizer)
    preprocessor.reserved = sum(plugin.adds_tokens for plugin in plugins.values())
    preprocessor.named_tokens = {token for plugin in plugins.values() for token in plugin.named_tokens}
    length = preprocessor.options.sequence_length
    if length == "auto":
        length = model_limit or UNLIMITED
    preprocessor.prepare(tokenizer, length, range(size_before, len(tokenizer)))
    return _ENCODERS[reads](preprocessor, plugins, skip_bad=settings.dataset.bad_rows == "skip")


def prepare(
    settings: Settings,
    encoder: DataEncoder,
    train_rows: Iterable[Any] | None = None,
    val_rows: Iterable[Any] | None = None,
    validated_on: str | None = None,
) -> Data:
    """Rows given in Python take the place of the config's sources. `validated_on` is as in `Encoded.divide`."""
    options = settings.dataset
    preprocessor = encoder.preprocessor
    if options.val_size and (options.val or val_rows is not None):
        raise UserError("dataset.val and dataset.val_size are both set. To validate on the first, set the second to 0.")
    if options.streaming:
        return _prepare_stream(settings, encoder, train_rows, val_rows)
    train_sources = _open(settings, "train", train_rows, encoder)
    val_sources = _open(settings, "val", val_rows, encoder)
    stats = DataStats()
    train, growth = _encode(train_sources, "train", options, encoder, stats)
    _check_encoder_ids(settings, preprocessor, train)
    val = _weighed_val(val_sources, options, encoder, stats) if val_sources else None
    encoded = splits.Unsplit(train, val, [opened.source for opened in train_sources], options, growth)
    train, val = encoded.divide(stats, validated_on)
    preprocessor.finish(stats)
    return Data(preprocessor, encoder.plugins, train, val, stats)


def _prepare_stream(
    settings: Settings, encoder: DataEncoder, train_rows: Iterable[Any] | None, val_rows: Iterable[Any] | None
) -> Data:
    preprocessor = encoder.preprocessor
    if train_rows is not None:
        raise UserError("dataset.streaming needs files, since rows that are passed in Python can't be found again.")
    if preprocessor.length == UNLIMITED:
        raise UserError("dataset.streaming needs preprocessor.sequence_length, since the model states no limit.")
    for name, plugin in encoder.plugins.items():
        if plugin.needs_all_rows:
            raise UserError(
                f"preprocessor.plugins.{name} needs all the rows at once, but dataset.streaming never has those. Set "
                "it to null, and do its work on the files beforehand."
            )
    _check_image_folders(settings.dataset, "train")

    def read_val(stats: DataStats) -> Examples | None:
        sources = _open(settings, "val", val_rows, encoder)
        return _weighed_val(sources, settings.dataset, encoder, stats) if sources else None

    stats = DataStats()
    train, val, stream = sample.draw(settings, encoder, read_val, stats)
    _check_encoder_ids(settings, preprocessor, train)
    preprocessor.finish(stats)
    return Data(preprocessor, encoder.plugins, train, val, stats, stream=stream)


def _check_encoder_ids(settings: Settings, preprocessor: Preprocessor, train: Examples) -> None:
    if preprocessor.model_config.is_encoder_decoder and not train.records["has_encoder_ids"].all():
        raise UserError(
            f"the model is an encoder-decoder, but preprocessor.type = {settings.preprocessor.name!r} gives its "
            "encoder nothing to read. Use seq2seq."
        )


def validation(settings: Settings, encoder: DataEncoder) -> tuple[Examples, DataStats]:
    """The examples of `dataset.val` alone."""
    stats = DataStats()
    return _weighed_val(_open(settings, "val", None, encoder), settings.dataset, encoder, stats), stats


def _weighed_val(
    sources: Sequence[Opened], options: DatasetOptions, encoder: DataEncoder, stats: DataStats
) -> Examples:
    examples, growth = _encode(sources, "val", options, encoder, stats)
    weights = [opened.source.weight * times for opened, times in zip(sources, growth, strict=True)]
    return splits.weigh(examples, weights, options.seed)


def _open(settings: Settings, side: str, rows: Iterable[Any] | None, encoder: DataEncoder) -> list[Opened]:
    options = settings.dataset
    if rows is not None:
        return [from_memory(rows, f"{side}_dataset", options.limit)]
    _check_image_folders(options, side)
    columns = encoder.preprocessor.columns()
    return [open_source(entry, side, columns, settings.hub, options.limit) for entry in getattr(options, side)]


def _check_image_folders(options: DatasetOptions, side: str) -> None:
    if options.image_folder and any(getattr(entry, "image_folder", None) for entry in getattr(options, side)):
        raise UserError(f"dataset.image_folder is set, and so is that of a source in dataset.{side}. Keep either.")


def _encode(
    sources: Sequence[Opened], side: str, options: DatasetOptions, encoder: DataEncoder, total: DataStats
) -> tuple[Examples, list[float]]:
    """Each example once, and the sources' `DataStats.growth`."""
    key = _cache_key(sources, side, options.seed, encoder)
    examples, stats = store.load(key, options, partial(_write, sources, side, options.seed, encoder))
    stats.check_dropped(side, options.max_dropped)
    if not len(examples):
        why = f": {stats.losses()}" if stats.lost else ""
        raise UserError(f"dataset.{side}: no row gave an example with a token to train on{why}.")
    total.add(stats)
    return examples, stats.growth


def _write(sources: Sequence[Opened], side: str, seed: int, encoder: DataEncoder, writer: Writer) -> DataStats:
    found = DataStats()
    chosen = []
    for index, opened in enumerate(sources):
        drawn, growth = drawing.drawn(opened, seed, side, index)
        if side == "train":
            drawn = drawn.giving(placeholders.watched(drawn.rows(), encoder, found))
        chosen.append(drawn)
        found.growth.append(growth)
    stats = encoder.write(chosen, writer)
    stats.add(found)
    return replace(stats, growth=found.growth)


def _cache_key(sources: Sequence[Opened], side: str, seed: int, encoder: DataEncoder) -> str | None:
    """A digest of all that decides the examples, or None if some of that can't be known."""
    parts: list[Preprocessor | PreprocessorPlugin] = [encoder.preprocessor, *encoder.plugins.values()]
    tokenizer = encoder.preprocessor.tokenizer
    files = [_source_file(cls) for part in parts for cls in type(part).__mro__[:-1]]
    if None in files or not all(part.cacheable for part in parts) or not all(opened.content for opened in sources):
        return None
    described: list[object] = [
        [opened.source.model_dump(exclude={"weight", "val_size"}) for opened in sources],
        seed if any(opened.source.sample for opened in sources) else None,
        [opened.content() for opened in sources if opened.content],
        [(type(part).__qualname__, part.cache_key()) for part in parts],
        [side, type(encoder).__name__, encoder.skip_bad, encoder.preprocessor.length, list(encoder.plugins)],
        [type(tokenizer).__qualname__, tokenizer.special_tokens_map, tokenizer.chat_template],
        [tokenizer.split_special_tokens, *map(libraries.version, ("transformers", "tokenizers", "jinja2"))],
    ]
    if encoder.preprocessor.processor:
        reader = encoder.preprocessor.image_reader
        folders = reader.image_folder or [opened.folders or Path.cwd() for opened in sources]
        described.append([encoder.preprocessor.processor.cache_key(), folders, reader.fetch_urls])
    digest = hashlib.sha256(json.dumps(described, default=repr).encode())
    digest.update(_vocabulary(tokenizer))
    for file in sorted({*_own_code(), *filter(None, files)}):
        digest.update(file.read_bytes())
    return digest.hexdigest()[:32]


def _own_code() -> list[Path]:
    """The package's files that turn rows into tokens, at any depth."""
    files = [file for folder in ("data", "preprocessors") for file in (_PACKAGE / folder).rglob("*")]
    return [_PACKAGE / "textfile.py", *(file for file in files if file.suffix in (".py", ".jinja"))]


def _vocabulary(tokenizer: "PreTrainedTokenizerBase") -> bytes:
    if tokenizer.is_fast:
        return tokenizer.backend_tokenizer.to_str().encode()
    named = [tokenizer.init_kwargs.get(key) for key in tokenizer.vocab_files_names]
    files = [*(Path(name) for name in named if name and Path(name).is_file()), _source_file(type(tokenizer))]
    settings = json.dumps([sorted(tokenizer.get_vocab().items()), tokenizer.init_kwargs], default=repr)
    return settings.encode() + b"".join(file.read_bytes() for file in files if file)


def _source_file(cls: type) -> Path | None:
    """None for a class from a notebook or a prompt, whose code may change unseen."""
    try:
        path = Path(inspect.getfile(cls))
    except (TypeError, OSError):
        return None
    return path if path.is_file() else None
