"""A row of any known shape to a conversation, with all of its columns accounted for."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, Literal

from tunerhub.preprocessors import accounting, cells, keys, shapes
from tunerhub.preprocessors.messages import Conversation
from tunerhub.preprocessors.row_options import RowOptions

TrainOn = Literal["assistant", "last", "all"]


def read_conversation(
    row: dict[str, Any],
    src_txt: str | None = None,
    tgt_txt: str | None = None,
    ignore: Collection[str] = (),
    train_on: TrainOn = "assistant",
) -> Conversation:
    """The conversation in a row of any known shape, or a `RowError`. The arguments are the `chat` options."""
    return read(row, src_txt, tgt_txt, RowOptions(ignore=list(ignore)), train_on)


def read(
    row: dict[str, Any], source: str | None, target: str | None, options: RowOptions, train_on: TrainOn = "assistant"
) -> Conversation:
    with keys.accounting(options, trains_all=train_on == "all") as account:
        columns = shapes.read_row(cells.without(row, options.ignore), source, target)
        conversation, name, used = shapes.recognise(columns, source, target)
    findings = accounting.findings(name, columns, used, "a conversation", options, are_named=bool(source or target))
    findings.update(account.findings())
    if shapes.is_unfilled(source, columns):
        findings.add(("incomplete", shapes.UNFILLED))
    return replace(conversation, findings=findings)
