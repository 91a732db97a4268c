"""The run's report page, and the sample answers on it."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveInt

from tunerhub import console, disk
from tunerhub.data import photos
from tunerhub.distributed import ranks
from tunerhub.errors import UserError, cause
from tunerhub.runs.report import history, samples
from tunerhub.textfile import read_json_object
from tunerhub.training import answering, evaluation
from tunerhub.training.hook import Hook
from tunerhub.training.run import Run


class Reporting(Hook):
    """Write report.html however the run ends, with the model's answers from before and after."""

    class Options(Hook.Options):
        samples: NonNegativeInt = 3
        """How many prompts to answer: of the validation data, or with none of the training data. With rewards,
        also how many of a step's best and worst samples to show."""
        max_new_tokens: PositiveInt = 48
        """The most tokens in such an answer."""
        mistakes: NonNegativeInt = 20
        """For a classifier, how many of its most confident mistakes on the validation data to list, unless `samples`
        is 0."""

    options: Options

    def __init__(self, options: Options | None = None) -> None:
        super().__init__(options)
        self._extremes: list[dict[str, Any]] = []
        """The best and worst samples of the first step, and of the latest."""

    def before_train(self, run: Run) -> None:
        if run.is_main and "samples" in _stored(run):  # They may be from after the checkpoint.
            self._attempt(lambda: _store(run, "samples", self._extremes), "samples in its report")
        if run.is_main and "classifier" in _stored(run):  # It is of the model that the run had ended with.
            self._attempt(lambda: _store(run, "classifier", {}), "labels in its report")
        if run.step == 0 and not run.data.labels:
            self._attempt(lambda: self._sample(run, "before"), "sample answers", shared=True)

    def after_step(self, run: Run) -> None:
        if run.is_main and run.rollouts and run.rollouts[0].step == run.step:
            self._attempt(lambda: self._keep_extremes(run), "samples in its report")

    def after_train(self, run: Run) -> None:
        if run.status == "finished" and run.data.labels:
            self._attempt(lambda: self._describe_classifier(run), "labels in its report", shared=True)
        elif run.status == "finished":
            self._attempt(lambda: self._sample(run, "after"), "sample answers", shared=True)
        if run.is_main:
            self._attempt(lambda: self._write(run), "report")

    def state_dict(self) -> dict[str, Any]:
        return {"extremes": self._extremes} if self._extremes else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._extremes = state.get("extremes", []) if self.options.samples else []

    def _keep_extremes(self, run: Run) -> None:
        """On the disk at once, for `tunerhub report` while the run goes on or after a kill."""
        latest = samples.extremes(run.rollouts, self.options.samples, run.tokenizer.decode)
        if latest:
            self._extremes = [*self._extremes[:1], latest]
            _store(run, "samples", self._extremes)

    def _write(self, run: Run) -> None:
        from tunerhub.runs.report import page  # matplotlib takes a while to import, and only this rank needs it.

        page.write(run.folder.report, history.rank([history.History.read(run.work_dir)]))

    def _describe_classifier(self, run: Run) -> None:
        rows = run.data.val
        if not (rows and rows.all_have("label")):
            return
        from tunerhub.runs.report import classifier  # scikit-learn takes a while to import.

        result = evaluation.evaluate(run.policy, rows, generates=False, asks_trainer=False)
        if run.is_main:
            count = self.options.mistakes if self.options.samples else 0
            _store(run, "classifier", classifier.described(result, rows, run.tokenizer, count))

    def _sample(self, run: Run, when: str) -> None:
        data = run.data.val or run.data.train
        evenly_spaced = np.unique(np.linspace(0, len(data) - 1, self.options.samples).astype(int))
        examples = list(data.select(evenly_spaced))
        with torch.no_grad():
            answers = answering.answers(run.policy, examples, self.options.max_new_tokens)
        if not (run.is_main and answers):
            return
        earlier = {_asked(row): row for row in _stored(run).get("answers", [])}
        rows = []
        for answer in answers:
            text = answer.prediction if answer.finished else f"{answer.prediction}…"
            row: dict[str, Any] = {"prompt": answer.prompt, "reference": answer.reference, when: text}
            asked = answering.question(examples[answer.example].sides[0])
            if asked and asked.prompt.images:
                row["images"] = [photos.thumbnail(image.read()) for image in asked.prompt.images]
            rows.append(earlier.get(_asked(row), {}) | row)
        _store(run, "answers", rows)

    def _attempt(self, work: Callable[[], None], what: str, shared: bool = False) -> None:
        """A report is not worth a run. But in work that ranks share, one can't go on alone."""
        try:
            work()
        except Exception as error:
            if shared and ranks.size() > 1:
                raise
            console.warn(f"the run has no {what} ({cause(error)}).")


def _asked(row: dict[str, Any]) -> tuple[str, ...]:
    return row["prompt"], *row.get("images", ())


def _stored(run: Run) -> dict[str, Any]:
    with suppress(UserError):
        return read_json_object(run.folder.answers)
    return {}


def _store(run: Run, key: str, rows: object) -> None:
    text = json.dumps(_stored(run) | {key: rows}, indent=2, ensure_ascii=False) + "\n"
    disk.write_text(run.folder.answers, text.encode("utf-8", "backslashreplace").decode())  # A lone surrogate.
