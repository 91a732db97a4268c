"""Watch the model's answers change as it trains.

train:
  hooks:
    samples: {type: hooks/samples.py:Samples, prompts: [Who are you?], interval: 50}
"""

import json
from typing import Annotated, Literal

from pydantic import Field, PositiveInt

import tunerhub


class Samples(tunerhub.Hook):
    """Answer fixed prompts at the start, at an interval and at the end, into the log and samples.jsonl."""

    class Options(tunerhub.Hook.Options):
        prompts: Annotated[list[str], Field(min_length=1), tunerhub.Mark.VERBATIM] = Field(default=["Who are you?"])
        """The user's messages to answer."""
        interval: PositiveInt | Literal["epoch"] = "epoch"
        """A number of steps, or `epoch`. Never a time, on which ranks would disagree."""
        max_new_tokens: PositiveInt = 64
        """The most tokens in an answer."""

    options: Options

    def before_train(self, run: tunerhub.Run) -> None:
        self.path = run.work_dir / "samples.jsonl"
        if run.is_main:
            self._rewind(run.step)
        if run.step == 0:
            self._sample(run)

    def after_step(self, run: tunerhub.Run) -> None:
        if self._is_due(run):
            self._sample(run)

    def after_last_step(self, run: tunerhub.Run) -> None:
        if not self._is_due(run):
            self._sample(run)

    def _is_due(self, run: tunerhub.Run) -> bool:
        interval = self.options.interval
        return run.at_epoch_end if interval == "epoch" else run.step % interval == 0

    def _sample(self, run: tunerhub.Run) -> None:
        for prompt in self.options.prompts:
            # Every rank answers, because each may hold only a part of the weights.
            answer = run.answer(prompt, self.options.max_new_tokens)
            if run.is_main:
                tunerhub.say(f"step {run.step}/{run.total_steps}  {prompt!r} -> {answer!r}")
                with self.path.open("a", encoding="utf-8") as file:
                    row = {"step": run.step, "prompt": prompt, "answer": answer}
                    file.write(json.dumps(row, ensure_ascii=False) + "\n")

    def _rewind(self, step: int) -> None:
        """Cut off the steps that a resumed run will make again, and any line that a kill left unfinished."""
        with self.path.open("a+b") as file:
            file.seek(0)
            kept = (line for line in file if step and line.endswith(b"\n") and json.loads(line)["step"] <= step)
            file.truncate(sum(map(len, kept)))
