"""Starting the head's row of an end token that the model all but never gives.

At a rate that suits the other weights, such a row takes hundreds of steps to reach where it is predicted, and a shorter
run's model would never stop. With all else fixed, its likelihood is a logistic regression on the head's inputs.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tunerhub.data.examples import IGNORE, Example
from tunerhub.data.images import text_ids
from tunerhub.data.store import Examples

_EXAMPLES, _MOST_TOKENS = 32, 512
_LIKELY_ENOUGH = math.log(0.1)
_RIDGE = 0.01
_MARGIN = 5.0  # In logits.


class _Positions(NamedTuple):
    """The positions that have loss."""

    states: Tensor
    """How the token's logit changes with its row."""
    log_odds: Tensor
    is_target: Tensor
    previous: Tensor
    """The label before the position."""


def fit_rows(model: Any, data: Examples, ids: Sequence[int]) -> list[int]:
    """Returns the tokens whose rows it changed. They go in turn, since a tied row is also the next one's input."""
    chosen = np.argsort(data.records["length"] > _MOST_TOKENS, kind="stable")[:_EXAMPLES]
    examples = [example.sides[0] for example in data.select(chosen)]
    fitted = []
    for index in ids:
        if any(example.input_ids[0] == index for example in examples):
            continue  # It also opens each text, and all that follows depends on that row.
        positions = _with_margins(_joined([_positions(model, example, index) for example in examples]), ids)
        if functional.logsigmoid(positions.log_odds[positions.is_target]).mean() < _LIKELY_ENOUGH:
            rows = model.get_output_embeddings().weight.data
            rows[index] += _likeliest_change(positions).to(rows)
            fitted.append(index)
    return fitted


@torch.no_grad()
def _positions(model: Any, example: Example, index: int) -> _Positions:
    texts = (text_ids(array, example.images) for array in (example.input_ids, example.labels))
    ids, labels = (torch.tensor(array[-_MOST_TOKENS:]).long() for array in texts)
    at_head: list[Tensor] = []
    with model.get_output_embeddings().register_forward_hook(
        lambda _, inputs, result: at_head.extend((inputs[0], result))
    ):
        output = model(input_ids=ids[None].to(model.device), use_cache=False)
    places = torch.nonzero(labels[1:] != IGNORE).flatten()
    states, unscaled, logits = (tensor[0, places].float() for tensor in (*at_head, output.logits))
    states *= logits.norm() / unscaled.norm()  # Some models scale the head's output.
    token_logits = logits[:, index].clone()
    logits[:, index] = -math.inf
    log_odds = token_logits - logits.logsumexp(1)
    return _Positions(states.cpu(), log_odds.cpu(), labels[places + 1] == index, labels[places])


def _joined(parts: Sequence[_Positions]) -> _Positions:
    return _Positions(*map(torch.cat, zip(*parts, strict=True)))


def _with_margins(positions: _Positions, end_ids: Sequence[int]) -> _Positions:
    """Makes the fit win by a margin where a rule decides the outcome, so that it holds on texts unlike the examples.

    No answer ends at its start, and the base's end token comes after the new one and nowhere else.
    """
    is_start = positions.previous == IGNORE
    is_after_end = torch.isin(positions.previous, torch.tensor(end_ids))
    only_comes_after_end = is_after_end[positions.is_target].all()
    is_decided = (is_start & ~positions.is_target) | is_after_end | only_comes_after_end
    handicap = torch.where(positions.is_target, -_MARGIN, _MARGIN)
    return positions._replace(log_odds=positions.log_odds + handicap * is_decided)


def _likeliest_change(positions: _Positions) -> Tensor:
    size = positions.states.norm(dim=1).mean()
    states = positions.states / size
    change = torch.zeros(states.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS([change], max_iter=200, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        log_odds = positions.log_odds + states @ change
        value = functional.binary_cross_entropy_with_logits(log_odds, positions.is_target.float(), reduction="sum")
        value += _RIDGE * change.square().sum()
        value.backward()
        return value

    with torch.autocast("cpu", enabled=False):
        optimizer.step(loss)
    return change.detach() / size
