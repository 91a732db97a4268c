"""Data sets of the `datasets` library: on Hugging Face's hub, or written by `save_to_disk`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tunerhub.config.schema import Source
from tunerhub.data.readers.request import choose_split
from tunerhub.errors import UserError, cause

# `datasets` guesses types in these formats, and turns "007" into 7. We let it find the files, and read them ourselves.
_READ_HERE = ("json", "csv", "parquet", "arrow")


def from_disk(folder: Path, source: Source, side: str) -> Iterable[Any]:
    import datasets  # Slow to import, and most runs don't need it.

    try:
        loaded = datasets.load_from_disk(str(folder))
    except Exception as error:
        raise UserError(f"{source.name} is not a whole save_to_disk folder ({cause(error)}).") from error
    return loaded[choose_split(loaded, source, side)] if isinstance(loaded, dict) else loaded


def from_hub(repo: str, source: Source, side: str) -> dict[str, Path] | Iterable[Any]:
    """The split's downloaded files by their names in messages, or else its rows."""
    import datasets

    if Path(repo).exists():  # `datasets` would read that, and not the hub.
        raise UserError(f"dataset.{side}: the local {repo} hides {source.name!r}. Move it, or start elsewhere.")
    try:
        builder = datasets.load_dataset_builder(repo, source.subset, revision=source.revision)
        splits = {str(split): urls for split, urls in (builder.config.data_files or {}).items()}
        sliced = source.split and "[" in source.split
        if builder.name in _READ_HERE and splits and not sliced:
            urls = list(splits[choose_split(splits, source, side)])
            paths = datasets.DownloadManager().download(urls)
            return {f"{source.name}/{Path(url).name}": Path(path) for url, path in zip(urls, paths, strict=True)}
        loaded = datasets.load_dataset(repo, source.subset, split=source.split, revision=source.revision)
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"dataset.{side}: {source.name!r} is not a file or folder, and the hub did not supply it ({cause(error)})."
        ) from error
    return loaded[choose_split(loaded, source, side)] if isinstance(loaded, dict) else loaded
