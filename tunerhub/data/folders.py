"""A local folder as a source: which of its files are read."""

from pathlib import Path

from tunerhub import console
from tunerhub.config.schema import Source
from tunerhub.data import file_names, layouts, readers
from tunerhub.data.layouts import Splits
from tunerhub.data.readers.request import choose_split, subset_of
from tunerhub.errors import UserError, some, suggest
from tunerhub.textfile import read_text


def files_of(folder: Path, source: Source, side: str) -> list[Path]:
    subset = subset_of(source)
    known = subsets(folder, source) if subset else {}
    if subset in known:
        found = known[subset]
        if isinstance(found, Path):
            return _split_files(found, source, side)
        return [folder / name for name in layouts.split_files(found, _names(folder), source, side)]
    if known and subset and subset != "default":
        console.warn(f"{source.name} has no subset {subset!r}, so all of it is read. {suggest(subset, known)}")
    return _split_files(folder, source, side)


def subsets(folder: Path, source: Source) -> dict[str, Splits | Path]:
    """Those that its card lists, or else the folders in it. A folder of workbooks has none but their sheets."""
    names = _names(folder)
    listed = layouts.from_card(read_text(folder / layouts.CARD), names, source) if layouts.CARD in names else {}
    if listed:
        return dict(listed)
    files = [file for file in _visible(names) if readers.suffix(file) in readers.SUFFIXES]
    if any(readers.suffix(file) == ".xlsx" for file in files):
        return {}
    inner = sorted({parent for file in files for parent in file.parents[:-1]}, key=lambda path: (len(path.parts), path))
    return {path.name: folder / path for path in reversed(inner)}  # Of two with one name, the outer one wins.


def _names(folder: Path) -> list[str]:
    return [file.relative_to(folder).as_posix() for file in sorted(folder.rglob("*")) if file.is_file()]


def _visible(names: list[str]) -> list[Path]:
    return list(filter(file_names.may_be_data, map(Path, names)))


def _split_files(folder: Path, source: Source, side: str) -> list[Path]:
    visible = _visible(_names(folder))
    files = [file for file in visible if readers.suffix(file) in readers.SUFFIXES]
    if not files:
        raise UserError(f"dataset.{side}: the folder {source.name} has no data files ({some(readers.SUFFIXES, 7)}).")
    unread = [file for file in sorted(set(visible) - set(files)) if not file_names.holds_no_rows(file)]
    if unread:
        raise UserError(
            f"dataset.{side}: the folder {source.name} has files of no known format ({some(map(str, unread))}). "
            f"Name the files to read with a glob, as in '{folder / f'*{files[0].suffix}'}'."
        )
    splits = file_names.by_split(files, source.split)
    if splits.keys() == {""} and not source.split:
        return [folder / file for file in files]
    if "" in splits and not source.split:
        raise UserError(
            f"{source.name} mixes files of a named split with others ({some(file.name for file in files)}). "
            f"Name the files with a glob, or a split as in {{name: {source.name}, split: train}}."
        )
    chosen = choose_split([split for split in splits if split], source, side)
    if len(splits) > 1:
        console.note(f"{source.name}: reading only the files of the split {chosen!r}.")
    return [folder / file for file in splits[chosen]]
