"""rollouts.jsonl: the samples that a trainer has learnt from."""

import json
import os
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tunerhub import disk
from tunerhub.config.schema import Settings
from tunerhub.distributed import ranks
from tunerhub.errors import UserError
from tunerhub.preprocessors.pipeline import Data
from tunerhub.runs.folder import RunFolder
from tunerhub.textfile import reading
from tunerhub.training.hook import Clock, Hook, Interval
from tunerhub.training.run import Run

_OPENING = b'{"step": '
_LINE = re.compile(rb'\{"step": (\d+), "row": ')


class Rollouts(Hook):
    """Write rollouts.jsonl, with a line for each sample of a step."""

    needs_samples = True

    class Options(Hook.Options):
        interval: Interval = 10
        """A number of steps, `epoch`, or a time such as 30m. Samples that several steps use are written once."""

    options: Options
    written: int | None = None
    """The step that the file's last samples were drawn for. None until a checkpoint or the file has told."""

    def check(self, settings: Settings, data: Data) -> None:
        work_dir = settings.train.work_dir
        if work_dir:
            ranks.on_main(lambda: _check_ours(RunFolder(Path(work_dir).expanduser())))

    def before_train(self, run: Run) -> None:
        self.clock = Clock(self.options.interval)
        if run.is_main:
            # Not by the checkpoint's step alone: samples from before it may have been written after it.
            last = run.step if self.written is None else min(self.written, run.step)
            size, self.written = _up_to(run.folder.rollouts, last)
            with disk.writing(run.folder.rollouts), run.folder.rollouts.open("ab") as file:
                file.truncate(size)

    def after_step(self, run: Run) -> None:
        if self.clock.is_due(run):
            self._write(run)

    def after_last_step(self, run: Run) -> None:
        self._write(run)

    def state_dict(self) -> dict[str, Any]:
        return {"written": self.written}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.written = state["written"]

    def _write(self, run: Run) -> None:
        if not (run.is_main and run.rollouts) or run.rollouts[0].step == self.written:
            return
        path = run.folder.rollouts
        with disk.writing(path):
            with path.open("a", encoding="ascii", newline="\n") as file:
                file.writelines(json.dumps(asdict(rollout)) + "\n" for rollout in run.rollouts)
            disk.sync(path)  # A resume keeps the lines up to its checkpoint, so they must be there.
        self.written = run.rollouts[0].step


def _check_ours(folder: RunFolder) -> None:
    if not os.path.lexists(folder.rollouts):
        return
    hooks = folder.saved_config().train.get("hooks") if folder.holds_run() else None
    if not any(hook and hook.get("type") == "rollouts" for hook in (hooks or {}).values()):
        raise _foreign(folder.rollouts, "no run in that folder has the rollouts hook")
    _up_to(folder.rollouts, 0)


def _up_to(path: Path, step: int) -> tuple[int, int]:
    """The size of the whole lines up to a step, and the step of the last. Refuses a file with others' lines."""
    size = last = 0
    if not os.path.lexists(path):
        return size, last
    with reading(path), path.open("rb") as file:
        for number, line in enumerate(file, 1):
            # A kill may cut the last line anywhere, and a power cut leave zeros in its place.
            if not line.endswith(b"\n") and _OPENING.startswith(line[: len(_OPENING)].rstrip(b"\0")):
                break
            match = _LINE.match(line)
            if not match:
                raise _foreign(path, f"its line {number:,} is not a sample")
            if int(match[1]) <= step:
                size, last = file.tell(), int(match[1])
    return size, last


def _foreign(path: Path, reason: str) -> UserError:
    return UserError(f"the rollouts hook would overwrite {path}, but {reason}. Move that file elsewhere.")
