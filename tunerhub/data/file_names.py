"""What the names of the files in a folder or a repository say about them."""

import mimetypes
import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from fsspec.utils import glob_translate

from tunerhub import libraries
from tunerhub.data import readers

_NOT_DATA = re.compile(r"(readme|license|licence|sources)(\.md|\.txt|\.rst)?|dataset_infos?\.json", re.IGNORECASE)
_TOOLING = {
    *(".py", ".pyc", ".sh", ".ipynb", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".log", ".lock", ".bak", ".db"),
    *(".md5", ".sha1", ".sha256", ".crc", ".cff"),
}
_NEWER_IMAGES = {".webp", ".avif", ".heic"}  # Python's own table of types may lack them.
_SPLIT_AT_START = re.compile(r"(train(ing)?|val(id(ation)?)?|dev|test(ing)?|eval(uation)?)(?![a-z])")


def may_be_data(relative: Path) -> bool:
    hidden = any(part.startswith((".", "~$", "__MACOSX", "__pycache__")) for part in relative.parts)
    return not (hidden or _NOT_DATA.fullmatch(relative.name))


def holds_no_rows(file: Path) -> bool:
    """Whether it is a script, a setting, a checksum, a marker such as Spark's _SUCCESS, or a picture or sound."""
    kind = mimetypes.guess_type(file.name)[0] or ""
    return (
        file.suffix.lower() in _TOOLING | _NEWER_IMAGES
        or file.name.startswith("_")
        or kind.startswith(("image", "audio", "video"))
    )


def glob_matches(names: Iterable[str], pattern: str) -> list[str]:
    """As `datasets` reads a glob: only `**` crosses folders."""
    return list(filter(re.compile(glob_translate(pattern)).match, names))


def by_split(relative: Iterable[Path], wanted: str | None = None) -> dict[str, list[Path]]:
    """The splits that `datasets` finds, and a `wanted` one that names hold as a word. The rest go under ""."""
    names = {file: file.as_posix().lower() for file in relative}
    # A document called how-to-test.md is no split, but test.txt is.
    offered = {
        file: name
        for file, name in names.items()
        if readers.suffix(file) not in readers.PROSE or _SPLIT_AT_START.match(name)
    }
    splits = _splits_of_datasets(offered)
    if wanted and wanted.lower() not in splits:
        word = re.compile(rf"(?<![a-z]){re.escape(wanted.lower())}(?![a-z])")
        splits[wanted] = [file for file, name in offered.items() if word.search(name)]
    named = {file for files in splits.values() for file in files}
    splits[""] = [file for file in names if file not in named]
    return {split: files for split, files in splits.items() if files}


def _splits_of_datasets(names: dict[Path, str]) -> dict[str, list[Path]]:
    data_files = libraries.require("datasets.data_files", "finding the splits in a folder of data files")
    if not any("/" in name for name in names.values()):
        names = {file: f"data/{name}" for file, name in names.items()}  # It knows shards by their name only there.

    matching = partial(glob_matches, names.values())
    # The public `get_data_patterns` looks only at a disk, and a repository's files are not on one yet.
    patterns = data_files._get_data_files_patterns(matching) if names else data_files.DEFAULT_PATTERNS_ALL
    if patterns == data_files.DEFAULT_PATTERNS_ALL:
        return {}
    splits = {}
    for split, globs in patterns.items():
        matched = {name for glob in globs for name in matching(glob)}
        splits[str(split)] = [file for file, name in names.items() if name in matched]
    return splits
