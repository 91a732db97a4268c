"""Which of a data set's files make up a subset's split, by its card or by their names."""

import re
from pathlib import Path
from typing import Any

import yaml

from tunerhub import console
from tunerhub.config.schema import Source
from tunerhub.data import file_names, readers
from tunerhub.data.readers.request import choose_split, subset_of
from tunerhub.errors import UserError, cause, some, suggest

Splits = dict[str, list[str]]
"""Each split's files, as globs."""

_FRONT_MATTER = re.compile(r"\A\W*?---[ \t\r]*\n(.*?)^---", re.DOTALL | re.MULTILINE)
CARD = "README.md"
ADVICE = "Download the rows yourself, and name their files."


def split_files(splits: Splits, names: list[str], source: Source, side: str) -> list[str]:
    split = choose_split(splits, source, side)
    chosen: list[str] = []
    for pattern in splits[split]:
        matches = _matching(names, pattern)
        if not matches:
            raise UserError(
                f"{source.name} takes its split {split!r} from {pattern!r}, which is not in its repository. {ADVICE}"
            )
        chosen += matches
    return list(dict.fromkeys(chosen))


def from_card(card: str, names: list[str], source: Source) -> dict[str, Splits]:
    """The subsets in Hugging Face's layout: `configs` in the README's front matter."""
    match = _FRONT_MATTER.match(card)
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
        return named_splits([Path(name) for name in names], folder) or {"train": [(folder / "**").as_posix()]}
    if isinstance(files, list) and all(isinstance(entry, dict) for entry in files):
        files = {entry["split"]: entry["path"] for entry in files}
    splits = files if isinstance(files, dict) else {"train": files}
    return {
        split: [(folder / path).as_posix() for path in ([paths] if isinstance(paths, str) else paths)]
        for split, paths in splits.items()
    }


def choose_subset(subsets: dict[str, Splits], source: Source) -> Splits:
    wanted = subset_of(source) or "default"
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


def named_splits(files: list[Path], folder: Path, wanted: str | None = None) -> Splits:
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
