"""What the report shows and says of a run that learns from its own samples."""

from collections.abc import Callable, Iterator, Sequence
from statistics import fmean
from typing import Any

from tunerhub.runs.report.history import History
from tunerhub.trainers.rollouts import Rollout

# For each share in metrics.jsonl: how much is too much, and what to say then.
_TROUBLES = {
    "tied_groups": (
        0.9,
        "{when}, {share:.0%} of the groups taught nothing, since all their samples got the same reward. If the model "
        "never earns it, add a reward for a part of the task, or run sft first. If it always does, use harder rows.",
    ),
    "truncated": (
        0.5,
        "{when}, {share:.0%} of the samples hit the limit on their length, so the model seldom learnt from a whole "
        "answer. Raise trainer.max_new_tokens, or ask for less.",
    ),
}


def extremes(rollouts: Sequence[Rollout], count: int, decode: Callable[[list[int]], Any]) -> dict[str, Any] | None:
    """Up to `count` different samples from either end of a step's rewards, as JSON values. None without rewards."""
    different = {(rollout.row, rollout.completion): rollout for rollout in rollouts if rollout.reward is not None}
    ranked = sorted(different.values(), key=lambda rollout: (rollout.reward, rollout.advantage or 0))
    if not (ranked and count):
        return None

    def shown(rollout: Rollout) -> dict[str, Any]:
        text = rollout.completion if rollout.finished else f"{rollout.completion}…"
        prompt = decode(rollout.prompt_ids)
        return {"row": rollout.row, "prompt": prompt, "text": text, "reward": rollout.reward, "each": rollout.rewards}

    middle = len(ranked) // 2
    return {
        "step": rollouts[0].step,
        "are_tied": ranked[0].reward == ranked[-1].reward,
        "best": [shown(rollout) for rollout in ranked[middle:][::-1][:count]],
        "worst": [shown(rollout) for rollout in ranked[:middle][:count]],
    }


def troubles(run: History) -> Iterator[str]:
    """Of the whole run, or else of its last quarter, where that is enough steps to tell."""
    for key, (most, message) in _TROUBLES.items():
        points = run.series(key)
        late = points[-max(4, len(points) // 4) :]
        for part in (points, late) if points else ():
            share = fmean(value for _, value in part)
            if share > most:
                yield message.format(when="Over the run" if part is points else f"From step {part[0][0]}", share=share)
                break
