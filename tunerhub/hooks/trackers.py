"""Sending a run's numbers to TensorBoard or Weights & Biases."""

import importlib.util
import json
import math
import os
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from tunerhub import console
from tunerhub.component import MaybePath
from tunerhub.config import yaml_text
from tunerhub.config.schema import Settings
from tunerhub.errors import UserError, cause
from tunerhub.preprocessors.pipeline import Data
from tunerhub.textfile import read_json_object
from tunerhub.training.hook import Clock, Hook, Interval
from tunerhub.training.run import Run


class Tracker(Hook):
    """Runs on the main rank. Whatever goes wrong in the library is one warning, and the run goes on without it."""

    library: ClassVar[str]
    """Both the module and tunerhub's extra."""

    class Options(Hook.Options):
        interval: Interval = 1
        """A number of steps, `epoch`, or a time such as 30s. Evaluations are always sent."""

    options: Options
    opened = working = False

    def open(self, run: Run) -> None:
        raise NotImplementedError

    def send(self, step: int, group: str, numbers: Mapping[str, float]) -> None:
        raise NotImplementedError

    def close(self, run: Run) -> None:
        raise NotImplementedError

    def check(self, settings: Settings, data: Data) -> None:
        if importlib.util.find_spec(self.library) is None:
            raise UserError(f"the {self.library} hook needs its library. Install tunerhub's extra `{self.library}`.")

    def before_train(self, run: Run) -> None:
        self.clock = Clock(self.options.interval)
        self.working = run.is_main
        self._try(lambda: self.open(run))
        self.opened = self.working
        if run.metrics:
            self.after_eval(run)

    def after_step(self, run: Run) -> None:
        if (self.clock.is_due(run) or run.is_over) and run.update:
            self._send(run.step, "train", {key: value for key, value in run.update.row().items() if key != "step"})

    def after_eval(self, run: Run) -> None:
        self._send(run.step, "eval", run.metrics)

    def after_train(self, run: Run) -> None:
        self.working = self.opened  # What was opened is closed, even if sending has failed since.
        self.opened = False
        self._try(lambda: self.close(run))

    def _send(self, step: int, group: str, row: Mapping[str, float]) -> None:
        numbers = {f"{group}/{name}": value for name, value in row.items() if math.isfinite(value)}
        self._try(lambda: self.send(step, group, numbers))

    def _try(self, work: Callable[[], None]) -> None:
        try:
            if self.working:
                work()
        except Exception as error:
            self.working = False
            console.warn(f"{self.library} failed ({cause(error)}). The run goes on without it.")


class TensorBoard(Tracker):
    """Write event files for TensorBoard."""

    library = "tensorboard"

    class Options(Tracker.Options):
        dir: Annotated[str | None, MaybePath()] = None
        """Where the files go; null is tensorboard/ in the run's folder."""

    options: Options

    def open(self, run: Run) -> None:
        from torch.utils.tensorboard import SummaryWriter

        folder = Path(self.options.dir or run.work_dir / "tensorboard").expanduser()
        # What an earlier start logged after the checkpoint is made again, so TensorBoard must forget it.
        self.writer = SummaryWriter(str(folder), purge_step=run.step + 1 if run.step else 0, flush_secs=10)
        lines = yaml_text.dump(run.config.as_dict(secrets=False)).splitlines()
        self.writer.add_text("config", "\n".join(f"    {line}" for line in lines), run.step)

    def send(self, step: int, group: str, numbers: Mapping[str, float]) -> None:
        for name, value in numbers.items():
            self.writer.add_scalar(name, value, step)

    def close(self, run: Run) -> None:
        self.writer.close()


class WeightsAndBiases(Tracker):
    """Log to Weights & Biases, with the config. A resumed run goes on in the same run there."""

    library = "wandb"

    class Options(Tracker.Options):
        project: str | None = None
        """null is WANDB_PROJECT, or else tunerhub."""
        entity: str | None = None
        """The team or user; null is that of the login."""
        name: str | None = None
        """null is the name of the run's folder."""
        tags: list[str] = Field(default_factory=list)
        """Labels to filter runs by."""
        mode: Literal["online", "offline"] | None = None
        """offline keeps all in wandb/ in the run's folder, for `wandb sync`. null is wandb's own setting."""

    options: Options
    id: str | None = None

    def before_train(self, run: Run) -> None:
        self.id = os.environ.get("WANDB_RUN_ID") or self.id or uuid.uuid4().hex[:12]
        super().before_train(run)

    def open(self, run: Run) -> None:
        import wandb

        options = self.options
        self.run = wandb.init(
            project=options.project or os.environ.get("WANDB_PROJECT") or "tunerhub",
            entity=options.entity,
            name=options.name or run.work_dir.resolve().name,
            tags=options.tags or None,
            mode=options.mode,
            dir=run.work_dir,
            id=self.id,
            resume="allow",
            reinit="create_new",
            config=run.config.as_dict(secrets=False),
            allow_val_change=True,
            settings=wandb.Settings(console="off", quiet=True, login_timeout=30),
        )
        # wandb's own step counts rows, and a step may have two.
        self.run.define_metric("*", step_metric="step")
        self.record = run.work_dir / "wandb" / "sent.json"
        self.record.parent.mkdir(exist_ok=True)
        self.sent = self._sent_before()
        last = self.sent.get("train", 0)
        if last > run.step:
            console.note(f"wandb has the steps up to {last} from an earlier start, so they are not sent again.")

    def _sent_before(self) -> dict[str, int]:
        """Each group's last step. wandb can't forget what came after a checkpoint, and offline it can't be asked."""
        sent: dict[str, int] = {}
        with suppress(UserError):
            sent = read_json_object(self.record).get(str(self.id), {})
        if self.run.resumed:  # The last rows before a kill may not have reached the server.
            return {group: min(step, self.run.summary.get("step", -1)) for group, step in sent.items()}
        return sent

    def send(self, step: int, group: str, numbers: Mapping[str, float]) -> None:
        if step > self.sent.get(group, -1):
            self.run.log({"step": step, **numbers})
            self.sent[group] = step
            self.record.write_bytes(json.dumps({self.id: self.sent}).encode())  # Not worth a wait for the disk.

    def close(self, run: Run) -> None:
        self.run.finish(exit_code=1 if run.status == "failed" else 0)

    def state_dict(self) -> dict[str, Any]:
        return {"id": self.id}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.id = state["id"]
