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
    judged = (rollout for rollout in rollouts if rollout.reward is not None)
    different = {(rollout.row, rollout.completion, rollout.reward): rollout for rollout in judged}
    ranked = sorted(different.values(), key=lambda rollout: (rollout.reward, rollout.advantage or 0))
    if not (ranked and count):
        return None

    def shown(rollout: Rollout) -> dict[str, Any]:
        text = rollout.completion if rollout.finished else f"{rollout.completion}…"
        prompt = decode(rollout.prompt_ids)
        return {"row": rollout.row, "prompt": prompt, "text": text, "reward": rollout.reward, "each": rollout.rewards}

    lowest, highest = ranked[0].reward, ranked[-1].reward
    worst, best = ranked[: len(ranked) // 2], ranked[len(ranked) // 2 :]
    if lowest != highest:  # Where few samples earn anything, the next best are no better than the worst.
        best = [rollout for rollout in best if rollout.reward != lowest]
        worst = [rollout for rollout in worst if rollout.reward != highest]
    return {
        "step": rollouts[0].step,
        "are_tied": lowest == highest,
        "best": [shown(rollout) for rollout in best[::-1][:count]],
        "worst": [shown(rollout) for rollout in worst[:count]],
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
