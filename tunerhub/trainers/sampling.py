"""The base class of trainers that learn from the model's own samples."""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from tunerhub import console
from tunerhub.component import Mark
from tunerhub.config.schema import Choice, Settings, Slot
from tunerhub.data.examples import last_answer
from tunerhub.data.store import Examples
from tunerhub.distributed import ranks
from tunerhub.errors import RunError
from tunerhub.generation.samples import Decoding, Prompt, Sample
from tunerhub.preprocessors.pipeline import Data
from tunerhub.samplers.base import RolloutSampler
from tunerhub.samplers.local import Local
from tunerhub.samplers.policy import Policy
from tunerhub.trainers.base import Trainer
from tunerhub.trainers.rollouts import Rollout


class Alarm:
    """Goes off once, when too many of the latest cases are bad."""

    def __init__(self, share: float, latest: int, fewest: int) -> None:
        self._share, self._fewest = share, fewest
        self._cases: deque[bool] = deque(maxlen=latest)
        self._has_rung = False

    def rings(self, are_bad: Iterable[bool]) -> bool:
        self._cases.extend(are_bad)
        if self._has_rung or len(self._cases) < self._fewest:
            return False
        self._has_rung = sum(self._cases) > self._share * len(self._cases)
        return self._has_rung

    def __str__(self) -> str:
        return f"{sum(self._cases):,} of the last {len(self._cases):,}"


class SamplingTrainer(Trainer):
    heads = ("causal",)

    class Options(Trainer.Options):
        max_new_tokens: PositiveInt = 512
        """The most tokens in a sample."""
        temperature: PositiveFloat = 1.0
        """Of sampling, and of the probabilities in the loss."""
        sampler: Annotated[Choice, Slot("samplers", "local"), Mark.ON_RESUME] = Field(
            default_factory=lambda: Choice("local", Local, Local.Options())
        )
        """Where samples are drawn: by the model itself, or on a vLLM server."""

    options: Options

    def __init__(self, options: Options | None = None) -> None:
        super().__init__(options)
        self.sampler: RolloutSampler = self.options.sampler.build()
        self._cut_short = Alarm(share=0.5, latest=256, fewest=4)

    def check(self, settings: Settings, data: Data) -> None:
        self.sampler.check(settings, data)

    def sample(self, rows: Examples, step: int, policy: Policy) -> list[Sample]:
        """`examples_per_row` of each row in turn, for an update."""
        decoding = Decoding(self.options.max_new_tokens, self.options.temperature)
        samples = new_samples(rows, decoding, (policy.seed, step), self.examples_per_row)
        with ranks.timed(False):  # One rank's samples may be far longer than another's.
            self.sampler.draw(samples, policy)
        check_ended(samples, rows)
        if self._cut_short.rings(sample.end == "length" for sample in samples):
            console.warn(
                f"step {step}: {self._cut_short} samples hit the limit on their length, so the model seldom learns "
                f"from a whole answer. Raise trainer.max_new_tokens above {decoding.max_new_tokens}, or ask for less."
            )
        return samples


def new_samples(rows: Examples, decoding: Decoding, seed: Sequence[int], count: int = 1) -> list[Sample]:
    """Each has a seed of its own, so none depends on the batch or the rank that draws it."""
    samples = []
    for group, example in enumerate(rows):
        prompt = Prompt(example.input_ids[: last_answer(example.labels)[0]].tolist())
        samples += [Sample(prompt, decoding, (*seed, group, number)) for number in range(count)]
    return samples


def check_ended(samples: Sequence[Sample], rows: Examples) -> None:
    for number, sample in enumerate(samples):
        if sample.end not in ("stop", "length") or not sample.ids:
            place = rows.place(number * len(rows) // len(samples))
            reason = sample.error or "the sampler left it unfinished."
            raise ranks.on_all(RunError(f"{place}: sampling failed: {reason}"))


def rollouts_of(samples: Sequence[Sample], texts: Sequence[str], rows: Examples, step: int) -> list[Rollout]:
    rollouts = []
    for number, (sample, text) in enumerate(zip(samples, texts, strict=True)):
        group = number * len(rows) // len(samples)
        place, prompt = str(rows.place(group)), list(sample.prompt.ids)
        rollouts.append(Rollout(step, place, group, prompt, sample.ids, text, finished=sample.end == "stop"))
    return rollouts


def length_measures(rollouts: Sequence[Rollout]) -> dict[str, float]:
    return {
        "completion_length": sum(len(rollout.completion_ids) for rollout in rollouts) / len(rollouts),
        "truncated": sum(not rollout.finished for rollout in rollouts) / len(rollouts),
    }
