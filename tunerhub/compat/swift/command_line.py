"""An ms-swift command line and its config file, as words for each flag. Nothing is interpreted yet."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic.fields import FieldInfo

from tunerhub.compat.swift.table import OLD_NAMES, TRANSLATED
from tunerhub.compat.swift.untranslated import MACHINERY, REFUSED
from tunerhub.config import layers, values
from tunerhub.errors import UserError, brief

KNOWN = {*TRANSLATED, *MACHINERY, *REFUSED}
_CONFIG_FILES = (".yaml", ".yml", ".json")
_ANY = FieldInfo.from_annotation(Any)


@dataclass
class CommandLine:
    words: dict[str, list[str]] = field(default_factory=dict)
    """What follows each flag, by its name. Of a flag that is given twice, the last."""
    environment: dict[str, str] = field(default_factory=dict)
    """The `ENV` of its config file."""
    cfg: list[str] = field(default_factory=list)
    """Our own `--cfg`, for the nodes that no flag sets."""
    prints: bool = False


def parse(argv: Sequence[str]) -> CommandLine:
    line = CommandLine()
    if argv and argv[0].lower().endswith(_CONFIG_FILES) and not argv[0].startswith("--"):
        _read_file(Path(argv[0]).expanduser(), line)
        argv = argv[1:]
    name = ""
    following: list[str] | None = None
    for word in argv:
        if word and not word.strip(" \t\r") and not (name == "system" and following == []):
            raise UserError(
                f"a word of the command line is only white space, {word!r}. If that follows a backslash at the end of "
                "a script's line, remove it, since the shell ends the command there."
            )
        typed, equals, value = word.removeprefix("--").partition("=")
        # As for argparse, a word with a space in it is a value, even if it starts with dashes.
        if not word.startswith("--") or any(map(str.isspace, typed)):
            if following is None:
                raise UserError(f"{brief(word)} follows no flag. A YAML or JSON file of flags must come first.")
            following.append(word)
            continue
        name = _name(typed)
        if name == "print" and not equals:
            line.prints, following = True, None
        elif name == "cfg":
            following = line.cfg
        elif name not in KNOWN and name.startswith("no_") and name[3:] in KNOWN and not equals:
            line.words[name[3:]], following = ["false"], None
        else:
            following = line.words[name] = []
        if equals and following is not None:
            following.append(value)
    return line


def _name(typed: str) -> str:
    name = typed.replace("-", "_")
    return OLD_NAMES.get(name, name)


def _read_file(path: Path, line: CommandLine) -> None:
    for key, value in layers.from_file(path).items:
        if values.is_null(value):
            continue
        if key != "ENV":
            line.words[_name(str(key))] = [_word(item) for item in (value if isinstance(value, list) else [value])]
        elif isinstance(value, Mapping):
            line.environment = {str(name): _word(item) for name, item in value.items()}
        else:
            raise UserError(f"{path}: ENV must hold variables by their names, but is {brief(value)}.")


def _word(value: Any) -> str:
    return str(value) if isinstance(value, str) else json.dumps(values.read(value, _ANY), ensure_ascii=False)
