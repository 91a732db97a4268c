"""The tables that end docs/swift.md."""

from collections import defaultdict
from collections.abc import Iterable

from tunerhub.compat.swift.table import BY_COMMANDS, COMMANDS, Flag
from tunerhub.compat.swift.untranslated import MACHINERY_GROUPS, REFUSED

HEADING = "## The flags\n"


def completed(page: str) -> str:
    parts = [page.partition(HEADING)[0] + HEADING, "`make docs` generates the rest of this page.\n"]
    for commands, flags in BY_COMMANDS.items():
        title = "every command" if commands == COMMANDS else ", ".join(f"`{command}`" for command in commands)
        parts += [f"### Of {title}\n", _table(("Flags, with their defaults", "Become", ""), _translated(flags))]
    machinery = [(", ".join(f"`{name}`" for name in words.split()), what) for what, words in MACHINERY_GROUPS.items()]
    parts += ["### Machinery\n", "These change no result. A note names those that you give.\n"]
    parts.append(_table(("Flags", "What they are for"), machinery))
    refused = defaultdict(list)
    for name, (reason, neutral) in REFUSED.items():
        refused[reason].append(f"`{name}`" if neutral == "false" else f"`{name}` ({neutral})")
    parts += ["### Refused\n", "These are accepted only as false, or with the value in brackets.\n"]
    parts.append(_table(("Flags", "Why"), [(", ".join(names), reason) for reason, names in refused.items()]))
    return "\n".join(parts)


def _translated(flags: dict[str, Flag]) -> list[tuple[str, ...]]:
    """Flags that become the same thing in the same way share a row."""
    rows = defaultdict(list)
    for name, flag in flags.items():
        default = " ".join(flag.default) if isinstance(flag.default, tuple) else str(flag.default).lower()
        choices = f": {', '.join(flag.kind)}" if isinstance(flag.kind, tuple) else ""
        rows[flag.becomes, flag.how].append(
            f"`{name}`" + ("" if default in ("", "none") else f" ({default})") + choices
        )
    return [("; ".join(names), f"`{becomes}`", how) for (becomes, how), names in rows.items()]


def _table(header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ("---",) * len(header), *rows))
