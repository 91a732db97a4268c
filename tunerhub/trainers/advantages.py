"""From the rewards of groups of samples to advantages, and to what is logged of them."""

from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Literal

from tunerhub.trainers.rollouts import Rollout

Scale = Literal["group", "batch", "none"]
EPSILON = 1e-4


def groups_of(rollouts: Sequence[Rollout]) -> list[list[Rollout]]:
    groups: dict[int, list[Rollout]] = {}
    for rollout in rollouts:
        groups.setdefault(rollout.group, []).append(rollout)
    return list(groups.values())


def assign(rollouts: Sequence[Rollout], scale: Scale) -> None:
    """A sample to which no reward applies is no part of its group's mean, and has no advantage."""
    whole = _deviation(rollouts)
    for group in groups_of(rollouts):
        deviation = whole if scale == "batch" else _deviation(group)
        divisor = 1.0 if scale == "none" else deviation + EPSILON
        mean = None if is_tied(group) else fmean(_rewards(group))
        for rollout in group:
            rollout.advantage = 0.0 if mean is None or rollout.reward is None else (rollout.reward - mean) / divisor


def is_tied(group: Sequence[Rollout]) -> bool:
    """Whether it teaches nothing."""
    return len(set(_rewards(group))) < 2


def mean_rewards(rollouts: Sequence[Rollout]) -> dict[str, float]:
    """Each over the samples that it applies to."""
    given = {"reward": _rewards(rollouts)}
    for key in rollouts[0].rewards:
        values = (rollout.rewards[key] for rollout in rollouts)
        given[key] = [value for value in values if value is not None]
    return {name: fmean(values) if values else float("nan") for name, values in given.items()}


def spread_measures(rollouts: Sequence[Rollout]) -> dict[str, float]:
    return {"reward_std": _deviation(rollouts), "tied_groups": fmean(map(is_tied, groups_of(rollouts)))}


def _rewards(rollouts: Sequence[Rollout]) -> list[float]:
    return [rollout.reward for rollout in rollouts if rollout.reward is not None]


def _deviation(rollouts: Sequence[Rollout]) -> float:
    rewards = _rewards(rollouts)
    return stdev(rewards) if len(rewards) > 1 else 0.0
