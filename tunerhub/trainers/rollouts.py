"""A sample that a trainer has learnt from."""

from dataclasses import dataclass, field

from tunerhub.data.examples import IGNORE, Example, Extras


@dataclass
class Rollout:
    """A line of rollouts.jsonl."""

    step: int
    """The one that it was sampled for. Later steps may use it again."""
    row: str
    group: int
    """Its row's number in the update."""
    prompt_ids: list[int]
    completion_ids: list[int]
    completion: str
    finished: bool
    rewards: dict[str, float | None] = field(default_factory=dict)
    reward: float | None = None
    advantage: float | None = None

    def example(self, extras: Extras | None = None) -> Example:
        """Of the ids as they were sampled. Their text, encoded again, could give others."""
        labels = [IGNORE] * len(self.prompt_ids) + self.completion_ids
        return Example(self.prompt_ids + self.completion_ids, labels, extras=extras)
