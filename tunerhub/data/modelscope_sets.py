"""Data sets on ModelScope's hub: which of a repository's files make up a subset's split.

MsDataset would run a repository's loading script and guess the types of cells, so it is not used.
"""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from tunerhub import console
from tunerhub.config.schema import Source
from tunerhub.data import file_names, readers
from tunerhub.data.hub_sets import Remote
from tunerhub.data.readers.request import choose_split
from tunerhub.errors import UserError, cause, some, suggest
from tunerhub.hub.modelscope_repo import Repository, open_repository
from tunerhub.textfile import read_text

Splits = dict[str, list[str]]
"""Each split's files, as globs."""

_FRONT_MATTER = re.compile(r"\A\W*?---[ \t\r]*\n(.*?)^---", re.DOTALL | re.MULTILINE)
_MAX_MANIFEST_BYTES = 1 << 20
_ADVICE = "Download the rows yourself, and name their files."


def split_files(repo: str, source: Source, side: str) -> Remote:
    repository = open_repository(repo, "dataset", source.revision, f"dataset.{side}: {source.name!r}")
    manifest = _manifest(repository)
    names = [name for name in repository.files if manifest is None or name != _named_after(repository, ".json")]
    subsets = _from_card(repository, names, source) or manifest
    splits = _choose_subset(subsets, source) if subsets else _from_names(repository, names, source)
    split = choose_split(splits, source, side)
    chosen: list[str] = []
    for pattern in splits[split]:
        matches = _matching(names, pattern)
        if not matches:
            raise UserError(
                f"{source.name} takes its split {split!r} from {pattern!r}, which is not in its repository. {_ADVICE}"
            )
        chosen += matches

    def fetch(wanted: list[str]) -> list[Path]:
        folder = repository.fetch(wanted)
        return [folder / name for name in wanted]

    return Remote(list(dict.fromkeys(chosen)), fetch, repository.folder.name, lambda name: fetch([name])[0])


def _named_after(repository: Repository, suffix: str) -> str:
    return repository.id.partition("/")[2] + suffix


def _manifest(repository: Repository) -> dict[str, Splits] | None:
    """The older layout: <name>.json holds {subset: {split: {"meta": file}}}. None if that file is absent or is data."""
    name = _named_after(repository, ".json")
    if name not in repository.files or repository.files[name].size > _MAX_MANIFEST_BYTES:
        return None
    subsets: dict[str, Splits] = {}
    try:
        stored = json.loads((repository.fetch([name]) / name).read_bytes())
        for subset, splits in stored.items():
            for split, entry in splits.items():
                if entry.keys() and not entry.keys() & {"meta", "file"}:
                    return None
                # Beside `meta`, `file` is an archive of the pictures or sounds that the rows refer to.
                file = entry.get("meta") or entry.get("file")
                if file:
                    subsets.setdefault(subset, {})[split] = [str(file)]
    except (json.JSONDecodeError, UnicodeError, AttributeError):
        return None
    return subsets


def _from_card(repository: Repository, names: list[str], source: Source) -> dict[str, Splits]:
    """The newer layout, which is Hugging Face's: `configs` in the README's front matter."""
    if "README.md" not in names:
        return {}
    match = _FRONT_MATTER.match(read_text(repository.fetch(["README.md"]) / "README.md"))
    if not (match and re.search(r"^configs:", match[1], re.MULTILINE)):
        return {}
    try:
        # With this loader a subset called 2020 or no stays text.
        listed = yaml.load(match[1], yaml.BaseLoader)["configs"]
        configs = [entry for entry in listed if isinstance(entry, dict) and entry.keys() & {"data_files", "data_dir"}]
        subsets = {config.get("config_name", "default"): _card_splits(config, names) for config in configs}
    except (yaml.YAMLError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{source.name}: the `configs` in its README can't be read ({cause(error)}).") from error
    usual = [config.get("config_name", "default") for config in configs if str(config.get("default")).lower() == "true"]
    return {usual[0]: subsets[usual[0]]} if usual and not source.subset else subsets


def _card_splits(config: dict[str, Any], names: list[str]) -> Splits:
    folder = Path(config.get("data_dir", ""))
    files = config.get("data_files")
    if not files:
        return _named_splits([Path(name) for name in names], folder) or {"train": [(folder / "**").as_posix()]}
    if isinstance(files, list) and all(isinstance(entry, dict) for entry in files):
        files = {entry["split"]: entry["path"] for entry in files}
    splits = files if isinstance(files, dict) else {"train": files}
    return {
        split: [(folder / path).as_posix() for path in ([paths] if isinstance(paths, str) else paths)]
        for split, paths in splits.items()
    }


def _choose_subset(subsets: dict[str, Splits], source: Source) -> Splits:
    wanted = source.subset or "default"
    if wanted in subsets:
        return subsets[wanted]
    if wanted != "default":
        raise UserError(f"{source.name} has no subset {wanted!r}. {suggest(wanted, subsets)}")
    if len(subsets) > 1:
        raise UserError(
            f"{source.name} has the subsets {some(subsets, 12)}. "
            f"Name one, as in {{name: {source.name}, subset: {next(iter(subsets))}}}."
        )
    return next(iter(subsets.values()))


def _from_names(repository: Repository, names: list[str], source: Source) -> Splits:
    """With no list of files, a subset is a folder."""
    files = [Path(name) for name in names]
    folder = Path()
    if source.subset not in (None, "default"):
        folders = {parent.name: parent for file in reversed(files) for parent in file.parents[:-1]}
        if source.subset not in folders:
            raise UserError(f"{source.name} has no subset {source.subset!r}. {suggest(str(source.subset), folders)}")
        folder = folders[source.subset]
    script = _named_after(repository, ".py")
    splits = _named_splits(files, folder, source.split)
    if not splits:
        lack = f"only the loading script {script}, which tunerhub never runs" if script in names else "no data files"
        raise UserError(f"{source.name} has {lack}. {_ADVICE}")
    if script in names:
        console.note(f"{source.name}: its loading script is not run; its data files are read as they are.")
    return splits


def _named_splits(files: list[Path], folder: Path, wanted: str | None = None) -> Splits:
    """Files whose names hold no split are `train`, unless others are."""
    inside = [file.relative_to(folder) for file in files if file.is_relative_to(folder) and _is_data(file)]
    tables = [file for file in inside if readers.suffix(file) not in readers.PROSE]
    splits = file_names.by_split(tables or inside, wanted)
    unnamed = splits.pop("", [])
    if unnamed and "train" not in splits:
        splits["train"] = unnamed
    elif unnamed:
        console.note(f"not read, since their names hold no split: {some(str(folder / file) for file in unnamed)}.")
    return {split: [(folder / file).as_posix() for file in chosen] for split, chosen in splits.items()}


def _is_data(file: Path) -> bool:
    describes = file.name in ("config.json", "configuration.json") or file.name.lower().startswith("readme")
    return file_names.may_be_data(file) and readers.suffix(file) in readers.SUFFIXES and not describes


def _matching(names: list[str], pattern: str) -> list[str]:
    if pattern in names:
        return [pattern]
    try:
        return [name for name in file_names.glob_matches(names, pattern) if _is_data(Path(name))]
    except ValueError:  # A `**` inside a name.
        return []
