"""The run's report page, and the sample answers on it."""

import json
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveInt

from tunerhub import console, disk
from tunerhub.distributed import ranks
from tunerhub.errors import UserError, cause
from tunerhub.runs.report import history
from tunerhub.textfile import read_json_object
from tunerhub.training import answering
from tunerhub.training.hook import Hook
from tunerhub.training.run import Run


class Reporting(Hook):
    """Write report.html however the run ends, with the model's answers from before and after."""

    class Options(Hook.Options):
        samples: NonNegativeInt = 3
        """How many prompts to answer: of the validation data, or with none of the training data."""
        max_new_tokens: PositiveInt = 48
        """The most tokens in such an answer."""

    options: Options

    def before_train(self, run: Run) -> None:
        if run.step == 0:
            self._attempt(lambda: self._sample(run, "before"), "sample answers", shared=True)

    def after_train(self, run: Run) -> None:
        if run.status == "finished":
            self._attempt(lambda: self._sample(run, "after"), "sample answers", shared=True)
        if run.is_main:
            self._attempt(lambda: self._write(run), "report")

    def _write(self, run: Run) -> None:
        from tunerhub.runs.report import page  # matplotlib takes a while to import, and only this rank needs it.

        page.write(run.folder.report, history.rank([history.History.read(run.work_dir)]))

    def _sample(self, run: Run, when: str) -> None:
        data = run.data.val or run.data.train
        evenly_spaced = np.unique(np.linspace(0, len(data) - 1, self.options.samples).astype(int))
        examples = list(data.select(evenly_spaced))
        with torch.no_grad():
            answers = answering.answers(run.policy, examples, self.options.max_new_tokens)
        if not (run.is_main and answers):
            return
        earlier = {}
        with suppress(UserError):
            earlier = {row["prompt"]: row for row in read_json_object(run.folder.answers)["answers"]}
        rows = []
        for answer in answers:
            text = answer.prediction if answer.finished else f"{answer.prediction}…"
            row = {"prompt": answer.prompt, "reference": answer.reference, when: text}
            rows.append(earlier.get(answer.prompt, {}) | row)
        disk.write_text(run.folder.answers, json.dumps({"answers": rows}, indent=2, ensure_ascii=False) + "\n")

    def _attempt(self, work: Callable[[], None], what: str, shared: bool = False) -> None:
        """A report is not worth a run. But in work that ranks share, one can't go on alone."""
        try:
            work()
        except Exception as error:
            if shared and ranks.size() > 1:
                raise
            console.warn(f"the run has no {what} ({cause(error)}).")
