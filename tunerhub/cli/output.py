"""Results, which go to stdout."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.text import Text

from tunerhub.console import printable

stdout = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def columns(rows: Iterable[Sequence[str]], styles: Sequence[str], widest: int = 44) -> None:
    """Aligned columns that never wrap or cut a value, so that each row stays one line for grep."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = []
    for column in zip(*cells, strict=True):
        widths.append(max((len(cell) for cell in column if len(cell) <= widest), default=0))
    for row in cells:
        padded = [Text(cell.ljust(width), style) for cell, width, style in zip(row, widths, styles, strict=True)]
        line = Text("  ").join(padded)
        line.rstrip()
        stdout.print(line)
