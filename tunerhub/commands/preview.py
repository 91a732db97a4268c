"""Encoding the data as `train` would, without loading any weights."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from tunerhub.build.builder import Builder
from tunerhub.build.implied import completed
from tunerhub.build.job import configure
from tunerhub.build.peek import peek
from tunerhub.build.teacher import open_teacher
from tunerhub.config.layers import Layer
from tunerhub.data.store import Examples
from tunerhub.models import placement
from tunerhub.models.quiet import quiet_libraries
from tunerhub.preprocessors import audit
from tunerhub.preprocessors.pipeline import Data
from tunerhub.rewards.judging import Verdict
from tunerhub.training import memory

JUDGED_ROWS = 200


@dataclass(frozen=True)
class RewardSummary:
    key: str
    is_wanted: bool
    """False for one with a negative weight."""
    values: list[tuple[str, float | None]]
    """What it gives each row's own answer, with the row's place."""

    def __str__(self) -> str:
        given = [value for _, value in self.values if value is not None]
        if not given:
            return f"{self.key}: applies to none"
        return f"{self.key}: mean {fmean(given):.3g}, from {min(given):.3g} to {max(given):.3g}"

    def warnings(self) -> Iterator[str]:
        lacking = [place for place, value in self.values if value is None]
        zeros = [place for place, value in self.values if value == 0]
        of_all = f"of {len(self.values):,} rows' own answers"
        if lacking:
            yield f"the reward {self.key!r} does not apply to {len(lacking):,} {of_all} (first: {lacking[0]})."
        is_penalty = not self.is_wanted or any(value is not None and value < 0 for _, value in self.values)
        if zeros and not is_penalty:
            yield (
                f"the reward {self.key!r} gives nothing to {len(zeros):,} {of_all} (first: {zeros[0]}). "
                "If those are what the model should write, check the reward's options."
            )


@dataclass(frozen=True)
class Preview:
    data: Data
    builder: Builder

    def rewards(self, rows: Examples) -> dict[int, Verdict]:
        """Of the rows' own answers, by each row's index."""
        return self.builder.trainer.judge_answers(rows, self.data.preprocessor)

    def reward_summary(self) -> list[RewardSummary]:
        """Over rows from all parts of the data. Empty if they have no answers."""
        train = self.data.train
        rows = train.select(np.linspace(0, len(train) - 1, min(len(train), JUDGED_ROWS)).round().astype(int))
        verdicts = self.rewards(rows)
        summaries = []
        for key, is_wanted in self.builder.trainer.reported.items() if verdicts else ():
            values = [(str(rows.place(index)), verdict[key]) for index, verdict in verdicts.items()]
            summaries.append(RewardSummary(key, is_wanted, values))
        return summaries

    def reward_warnings(self, summaries: list[RewardSummary]) -> Iterator[str]:
        if "reward" in self.builder.trainer.metrics and not summaries:
            yield (
                "the rewards were not tried, since the rows have no answers of their own. If a column has them, name "
                "it in preprocessor.tgt_txt."
            )
        for summary in summaries:
            yield from summary.warnings()

    def computed_share(self) -> float:
        options = self.builder.settings.train
        sampler = self.builder.sampler_of(self.data)
        device = placement.offered_device().type if options.device == "auto" else options.device.partition(":")[0]
        return audit.computed_share(self.data.train, sampler, memory.largest_budget(options, device))


def preview(given: list[Layer], resume: bool = False) -> Preview:
    with quiet_libraries():
        job = configure(completed(peek(given), resume), resume=resume)
        builder = Builder(job)
        if job.settings.dataset.streaming:
            builder.trainer.expect_stream(job.settings)
        data = builder.training_data()
        builder.trainer.check(job.settings, data)
        open_teacher(builder)
        return Preview(data, builder)
