"""Lengths of training, in steps or in epochs."""

import re
from typing import Annotated

from pydantic import AfterValidator, NonNegativeInt, PositiveInt

EPOCHS = re.compile(r"(?:([1-9]\d*) ?)?epochs?")


def _span(value: int | str) -> int | str:
    if isinstance(value, str) and not EPOCHS.fullmatch(value):
        raise ValueError("is not a length: expected a number of steps, epoch, or such as `2 epochs`")
    return value


Span = Annotated[PositiveInt | str, AfterValidator(_span)]
SpanOrZero = Annotated[NonNegativeInt | str, AfterValidator(_span)]


def in_steps(span: int | str, steps_per_epoch: int) -> int:
    epochs = EPOCHS.fullmatch(str(span))
    return int(epochs[1] or 1) * steps_per_epoch if epochs else int(span)
