"""Whether a run is on preference pairs, and a trainer and a preprocessor that agree about it."""

from collections.abc import Iterable, Sequence
from itertools import chain, islice
from typing import Any

from tunerhub import console
from tunerhub.config.layers import Layer, Trust, from_python
from tunerhub.config.merge import merge
from tunerhub.config.schema import Settings, Source
from tunerhub.config.tree import Section
from tunerhub.data import sources
from tunerhub.data.store import Examples
from tunerhub.errors import RowError, UserError
from tunerhub.preprocessors import cells, pairs, shapes
from tunerhub.preprocessors.encoding import is_blank

_COLUMNS = shapes.KNOWN.union(pairs.CHOSEN, pairs.REJECTED)
ROWS_LOOKED_AT = 20
_SOURCE = "auto, for pairs"


def layers_for(given: Sequence[Layer], first: Section, rows: Any, may_download: bool) -> list[Layer]:
    """To go above the user's layers, of which `first` is a forgiving merge. `rows` is data given as an object."""
    nodes, preprocessor, trainer = {}, first.get("preprocessor.type"), first.children["trainer"]
    compares = isinstance(trainer, Section) and getattr(trainer.component, "compares", False)
    if first.get("trainer.type") == "auto" and _wants_pairs(given, first, rows, may_download):
        if preprocessor != "preference":
            console.note("the data is preference pairs, so the trainer is dpo. trainer.type=sft trains on `chosen`.")
        nodes["trainer.type"], compares = "dpo", True
    if preprocessor in (("auto", "chat") if compares else ("preference",)):
        nodes["preprocessor.type"] = "preference" if compares else "auto"
    return [from_python(_SOURCE, nodes, Trust.LITERAL)]


def _wants_pairs(given: Sequence[Layer], first: Section, rows: Any, may_download: bool) -> bool:
    if (preprocessor := first.get("preprocessor.type")) not in ("auto", "chat"):
        return bool(preprocessor == "preference")
    supposed = from_python(_SOURCE, {"preprocessor.type": "preference"})
    named = merge([*given, supposed], forgiving=True).root.get("preprocessor.rejected_txt")
    if named or first.get("preprocessor.tgt_txt"):
        return bool(named)
    entries = first.get("dataset.train") or []
    reachable = rows is not None or may_download or all(map(sources.is_local, entries))
    found = first_rows(entries, "train", first.get("hub"), rows) if reachable else []
    are_pairs = [pairs.is_plain(cells.by_key(cells.without(row, first.get("preprocessor.ignore")))) for row in found]
    if any(are_pairs) and not all(are_pairs):
        raise UserError(
            "dataset.train has a source of preference pairs and a source of other rows, and one trainer can't learn "
            "from both. Which is meant? Set trainer.type=sft to train on `chosen` too, or name only the pairs for dpo."
        )
    return any(are_pairs)


def first_rows(
    entries: Sequence[str | Source], side: str, hub: str, rows: Iterable[Any] | None = None
) -> list[cells.Columns]:
    """Each source's first row, or a pair soon after it. None if a source can't be read, which encoding reports."""
    try:
        with console.silenced():
            opened = [sources.from_memory(rows, side)] if rows is not None else []
            opened = opened or [sources.open_source(entry, side, _COLUMNS, hub, ROWS_LOOKED_AT) for entry in entries]
            return list(filter(None, map(_telling, opened)))
    except (UserError, RowError):
        return []


def _telling(source: sources.Opened) -> cells.Columns | None:
    """A pair if there is one, so that a first row that lacks a side is an error and doesn't change the objective."""
    filled = (shapes.read_row(row.data) for row in source.rows() if not all(map(is_blank, row.data.values())))
    rows = list(islice(filled, ROWS_LOOKED_AT))
    return next(chain(filter(pairs.is_plain, rows), rows), None)


def check_pairing(settings: Settings, examples: Examples) -> None:
    compares = getattr(settings.trainer.component, "compares", False)
    if compares != examples.are_pairs:
        raise UserError(
            f"trainer.type = {settings.trainer.name!r} {'needs' if compares else 'takes no'} preference pairs, but "
            f"preprocessor.type = {settings.preprocessor.name!r} makes {'none' if compares else 'them'}."
            + " Pairs are for causal models only."
            * bool(examples.records["has_encoder_ids"].any())
        )
