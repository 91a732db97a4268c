"""Data sets of the `datasets` library: on Hugging Face's hub, or written by `save_to_disk`."""

import copy
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub

from tunerhub import disk, libraries
from tunerhub.config.schema import Source
from tunerhub.data.readers.request import choose_split
from tunerhub.data.rows import Row
from tunerhub.errors import UserError, cause
from tunerhub.hub.failures import explained
from tunerhub.hub.remote_file import data_file
from tunerhub.textfile import File

# `datasets` guesses types in these formats, and turns "007" into 7. We let it find the files, and read them ourselves.
_READ_HERE = ("json", "csv", "parquet", "arrow")
_DOWNLOADS = 8


class Remote(NamedTuple):
    """The files of a split in a repository."""

    names: list[str]
    fetch: Callable[[list[str]], list[Path]]
    revision: str
    open: Callable[[str], File]
    """For streaming. It downloads no more than it must."""


Load = Callable[[], Iterable[Any]]


def from_disk(folder: Path, source: Source, side: str) -> Any:
    datasets = libraries.require("datasets", f"dataset.{side}: the save_to_disk folder {source.name}")
    try:
        loaded = datasets.load_from_disk(str(folder))
    except Exception as error:
        raise UserError(f"{source.name} is not a whole save_to_disk folder ({cause(error)}).") from error
    return loaded[choose_split(loaded, source, side)] if isinstance(loaded, dict) else loaded


def from_hub(repo: str, source: Source, side: str) -> Remote | Load:
    """The split's files, or else what gives its rows."""
    datasets = libraries.require(
        "datasets", f"dataset.{side}: {source.name!r} is not a file or folder, and a hub's set"
    )
    if Path(repo).exists():  # `datasets` would read that, and not the hub.
        raise UserError(f"dataset.{side}: the local {repo} hides {source.name!r}. Move it, or start elsewhere.")
    offline = datasets.config.HF_HUB_OFFLINE
    listing = _listing(repo, source, side)
    with _asking_the_hub(source, side):
        if offline and listing.is_file():
            return _remote(json.loads(listing.read_bytes()), source, side)
        builder = datasets.load_dataset_builder(repo, source.subset, revision=source.revision)
        splits = {str(split): urls for split, urls in (builder.config.data_files or {}).items()}
        sliced = source.split and "[" in source.split
        is_known = builder.name in _READ_HERE or (builder.name == "text" and source.format == "lines")
        if is_known and splits and not sliced and not _has_reading_options(builder.config):
            urls = list(splits[choose_split(splits, source, side)])
            disk.write_text(listing, json.dumps(urls))
            return _remote(urls, source, side)
        split = source.split or (choose_split(splits, source, side) if splits else None)
    streaming = bool(source.limit and not sliced and not offline)

    def load() -> Iterable[Any]:
        with _asking_the_hub(source, side):
            loaded = datasets.load_dataset(
                repo, source.subset, split=split, revision=source.revision, streaming=streaming
            )
        return loaded[choose_split(loaded, source, side)] if isinstance(loaded, dict) else loaded

    return load


def undecoded(rows: Any) -> Iterable[Any]:
    """A data set's images as their files, which are small, and whose size can be checked before they are decoded."""
    if not _image_features(getattr(rows, "features", None)) or getattr(rows, "format", {}).get("type") == "custom":
        return rows
    if hasattr(rows, "decode"):  # It is streamed.
        return rows.decode(False)
    rows = copy.deepcopy(rows)  # Its table is not copied.
    for feature in _image_features(rows.info.features):
        feature.decode = False
    return rows


def _image_features(feature: Any) -> list[Any]:
    if isinstance(feature, dict | list):
        parts = feature.values() if isinstance(feature, dict) else feature
        return [image for part in parts for image in _image_features(part)]
    if hasattr(feature, "feature"):
        return _image_features(feature.feature)
    return [feature] if type(feature).__name__ == "Image" else []


def while_downloading(read: Callable[[], Iterator[Row]], source: Source, side: str) -> Iterator[Row]:
    """A streamed set is downloaded as it is read."""
    with _asking_the_hub(source, side):
        yield from read()


def _has_reading_options(config: Any) -> bool:
    """Whether the set's card says how to read its files, as with `column_names` or `field`."""
    import datasets

    defaults = type(config)()
    general = {field.name for field in fields(datasets.BuilderConfig)}
    options = {field.name for field in fields(config)} - general - {"features"}
    return any(getattr(config, name) != getattr(defaults, name) for name in options)


def _listing(repo: str, source: Source, side: str) -> Path:
    """Where a split's addresses are kept. Offline, the files in the cache alone can't show that they are all."""
    asked = repr((source.subset, source.split, source.revision, side)) + ("lines" if source.format == "lines" else "")
    key = hashlib.sha256(asked.encode()).hexdigest()
    return huggingface_hub.cached_assets_path("tunerhub", repo, "splits") / f"{key[:32]}.json"


def _remote(urls: list[str], source: Source, side: str) -> Remote:
    # An address is hf://datasets/OWNER/SET@COMMIT/PATH.
    repo, _, rest = urls[0].removeprefix("hf://datasets/").partition("@")
    commit = rest.partition("/")[0]

    def download(name: str) -> Path:
        return Path(huggingface_hub.hf_hub_download(repo, name, repo_type="dataset", revision=commit))

    def fetch(names: list[str]) -> list[Path]:
        with _asking_the_hub(source, side), ThreadPoolExecutor(_DOWNLOADS) as pool:
            return list(pool.map(download, names))

    names = [url.partition(f"@{commit}/")[2] for url in urls]
    return Remote(names, fetch, commit, partial(data_file, repo, commit))


@contextmanager
def _asking_the_hub(source: Source, side: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        reason = explained(error)
        raise UserError(
            f"dataset.{side}: {source.name!r} is not a file or folder, and the hub did not supply it ({reason})."
        ) from error
