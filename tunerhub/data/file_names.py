"""What the names of the files in a folder or a repository say about them."""

import re
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

from tunerhub.data import readers
from tunerhub.data.readers.request import SPLIT_NAMES

_NOT_DATA = re.compile(r"(readme|license|licence|sources)(\.md|\.txt|\.rst)?|dataset_infos?\.json", re.IGNORECASE)
_SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(chain(*SPLIT_NAMES.values()))})(?![a-z])")


def may_be_data(relative: Path) -> bool:
    hidden = any(part.startswith((".", "~$", "__MACOSX")) for part in relative.parts)
    return not (hidden or _NOT_DATA.fullmatch(relative.name))


def by_split(relative: Iterable[Path]) -> dict[str, list[Path]]:
    """Files whose names hold no split go under the empty name."""
    splits: dict[str, list[Path]] = {}
    for file in relative:
        name = str(file).lower()
        # A document called how-to-test.md is no split, but test.txt is.
        word = _SPLIT_WORD.match(name) if readers.suffix(file) in readers.PROSE else _SPLIT_WORD.search(name)
        splits.setdefault(word.group() if word else "", []).append(file)
    return splits
