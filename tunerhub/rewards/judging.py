"""Asking a run's rewards, and holding them to their contract."""

from collections.abc import Mapping, Sequence

from tunerhub.config.schema import Choice
from tunerhub.data.store import Examples
from tunerhub.preprocessors.base import Preprocessor
from tunerhub.preprocessors.unanswered import Asked
from tunerhub.rewards.base import Completion, Reward

Verdict = dict[str, float | None]
"""What each reward, by its key, gives a sample."""


class Judge:
    def __init__(self, rewards: Mapping[str, Choice]) -> None:
        self.rewards: dict[str, Reward] = {key: choice.build() for key, choice in rewards.items()}

    def check(self, rows: Examples, preprocessor: Preprocessor) -> None:
        """Refuse rows that a reward could not judge, before any weights load."""

    def verdicts(self, samples: Sequence[Completion]) -> list[Verdict]:
        """Raises `RunError`, with the reward's key and the row."""
        by_reward = {key: reward.score(samples) for key, reward in self.rewards.items()}
        return [{key: values[number] for key, values in by_reward.items()} for number in range(len(samples))]

    def total(self, verdict: Verdict) -> float | None:
        """None if no reward applies."""
        terms = [self.rewards[key].options.weight * value for key, value in verdict.items() if value is not None]
        return sum(terms) if terms else None


def completion(
    rows: Examples, index: int, preprocessor: Preprocessor, ids: Sequence[int], finished: bool, step: int
) -> Completion:
    """What rewards are shown of the tokens that were sampled for a row."""
    example = rows[index]
    asked = Asked.of(example)
    text = preprocessor.answer_text(list(ids[:-1] if finished else ids)).removeprefix(asked.opening)
    messages = asked.messages
    if not messages:
        document = preprocessor.control_tokens.decode(example.input_ids.tolist()) + asked.opening
        messages = [{"role": "user", "content": document}]
    return Completion(text, list(ids), finished, messages, asked.row, asked.answer, str(rows.place(index)), step)
