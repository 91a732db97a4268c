"""Distillation from a teacher's probabilities."""

import math
from fractions import Fraction
from typing import Annotated, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import Field
from torch import Tensor

from tunerhub.component import Mark, MaybePath
from tunerhub.config.schema import Settings
from tunerhub.data.examples import last_answer
from tunerhub.data.store import Examples
from tunerhub.errors import UserError
from tunerhub.forward.divergence import Divergence, Kind, Teacher
from tunerhub.forward.readout import Readout, Scores
from tunerhub.generation.samples import Decoding, Sample
from tunerhub.preprocessors.pipeline import Data
from tunerhub.samplers.policy import Policy
from tunerhub.trainers import sampling
from tunerhub.trainers.base import Prepared, TeacherName
from tunerhub.trainers.sampling import SamplingTrainer


class Distill(SamplingTrainer):
    """At each target token, the divergence from a teacher over the whole vocabulary (Agarwal et al., 2024)."""

    reads = "either"

    class Options(SamplingTrainer.Options):
        teacher: Annotated[str, Mark.ON_RESUME, MaybePath()]
        """Anything that model.name may be, with the student's vocabulary."""
        teacher_revision: Annotated[str | None, Mark.ON_RESUME] = None
        """A branch, tag or commit of the teacher on the hub."""
        teacher_bits: Literal[4, 8] | None = None
        """Quantise the teacher, as qlora does a base."""
        divergence: Kind = "forward"
        """forward is KL(teacher || student), reverse the other way round, and jsd Jensen and Shannon's."""
        on_policy: Literal["auto"] | Annotated[float, Field(ge=0, le=1)] = "auto"
        """The share of the updates on the student's own samples. auto is 0 for rows with answers, and else 1."""

    options: Options

    def __init__(self, options: Options | None = None) -> None:
        super().__init__(options)
        options = self.options
        self.teacher_name = TeacherName(options.teacher, options.teacher_revision, options.teacher_bits)
        self._share = Fraction(0 if options.on_policy == "auto" else str(options.on_policy))

    def check(self, settings: Settings, data: Data) -> None:
        self.check_streamed(data.train)
        super().check(settings, data)

    def check_streamed(self, rows: Examples) -> None:
        share = self.options.on_policy
        if share not in ("auto", 1) and rows.are_unanswered.any():
            place = rows.place(int(rows.are_unanswered.argmax()))
            raise UserError(
                f"trainer.on_policy = {share:g} makes updates on the rows' own answers, but {place} has none. "
                "Set it to auto or 1."
            )
        for index in range(len(rows)) if self._share else ():
            if last_answer(rows[index].labels)[0] <= 1:
                raise UserError(
                    f"trainer.on_policy = {share:g} needs prompts to answer, but every token of {rows.place(index)} "
                    "has loss. Set it to 0."
                )

    def new_tokens(self, rows: Examples) -> ArrayLike:
        return np.where(rows.are_unanswered | (self._share > 0), self.options.max_new_tokens, 0)

    def readout(self, teacher: Teacher | None) -> Readout:
        assert teacher is not None
        self._teachers_rows = teacher.rows
        return Divergence(self.options.temperature, teacher=teacher, kind=self.options.divergence)

    def examples_for(self, rows: Examples, step: int, policy: Policy) -> Prepared:
        """The updates on samples are spread evenly over the run."""
        is_on_policy = math.floor(step * self._share) > math.floor((step - 1) * self._share)
        sampled = rows.are_unanswered | is_on_policy
        if not sampled.any():
            return Prepared(list(rows))
        return self._with_samples(rows, sampled, self.sample(rows.select(sampled), step, policy), step, policy)

    def examples_to_evaluate(self, rows: Examples, policy: Policy, max_new_tokens: int | None) -> Prepared:
        """On the rows' own answers where they have them, so that the numbers of any two models compare."""
        sampled = rows.are_unanswered
        if not sampled.any():
            return Prepared(list(rows))
        decoding = Decoding(max_new_tokens or self.options.max_new_tokens, self.options.temperature)
        samples = sampling.new_samples(rows.select(sampled), decoding, seed=(0, 0))
        policy.generate(samples)
        sampling.check_ended(samples, rows.select(sampled))
        return self._with_samples(rows, sampled, samples, 0, policy)

    def loss(self, scores: Scores) -> Tensor:
        assert scores.divergences is not None
        return scores.divergences.sum()

    def _with_samples(
        self, rows: Examples, sampled: NDArray[np.bool_], samples: list[Sample], step: int, policy: Policy
    ) -> Prepared:
        for sample in samples:  # The teacher can't read a row of the student's padding, so a sample ends there.
            unreadable = [place for place, token in enumerate(sample.ids) if token >= self._teachers_rows]
            if unreadable:
                sample.ids, sample.end = sample.ids[: unreadable[0]] + policy.stop_ids[:1], "stop"
        texts = [policy.preprocessor.answer_text(sample.answer_ids) for sample in samples]
        rollouts = sampling.rollouts_of(samples, texts, rows.select(sampled), step)
        examples = list(rows)
        for index, rollout in zip(np.flatnonzero(sampled), rollouts, strict=True):
            examples[index] = rollout.example()
        return Prepared(examples, sampling.length_measures(rollouts), rollouts)
