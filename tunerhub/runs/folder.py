"""The run folder: who may write to it, and where a run in it starts."""

import datetime
import itertools
import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import NDArray

from tunerhub import disk, owned
from tunerhub.config import yaml_text
from tunerhub.data.store import Examples
from tunerhub.distributed import ranks
from tunerhub.errors import UserError, some
from tunerhub.hub import weight_files
from tunerhub.runs.checkpoint import Checkpoints
from tunerhub.runs.saved import Result, SavedConfig, Summary, parsed
from tunerhub.textfile import read_json_object, read_text, reading


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.metrics = path / "metrics.jsonl"
        self.summary = path / "summary.json"
        self.model = path / "model"
        self.checkpoints = Checkpoints(path / "checkpoints")
        self.gathered = path / "gathered"
        self.report = path / "report.html"
        self.answers = path / "answers.json"
        self.rollouts = path / "rollouts.jsonl"
        self.trained = path / "trained_examples.bin"
        self._lock = path / ".lock"

    @classmethod
    def unnamed(cls, claim: bool = False) -> "RunFolder":
        """A new folder under runs/. To claim it is to make it, so that two runs of the same second get two."""
        stamp = datetime.datetime.now().strftime("%Y-%m-%d_%H-%M-%S")
        for attempt in itertools.count(1):
            path = Path("runs", stamp if attempt == 1 else f"{stamp}_{attempt}")
            with suppress(FileExistsError):
                if claim:
                    path.mkdir(parents=True)
                if claim or not path.exists():
                    break
        return cls(path)

    @classmethod
    def behind(cls, name: str) -> "RunFolder | None":
        """The run that a MODEL is, or is the model/ or a checkpoint of."""
        path = Path(name).expanduser()
        if not os.path.isdir(path):  # noqa: PTH112 (pathlib raises on text that is no path)
            return None
        resolved = path.resolve()
        folders = [cls(path)]
        if resolved.parent.name == "checkpoints":
            folders.append(cls(resolved.parent.parent))
        elif resolved.name == "model":
            folders.append(cls(resolved.parent))
        return next((folder for folder in folders if folder.read_summary()), None)

    def read_config(self) -> dict[str, Any]:
        """The saved tree as plain values. Nothing that it names is looked up."""
        tree = yaml_text.load_dumped(read_text(self.config), str(self.config)) if self.config.is_file() else {}
        return tree if isinstance(tree, dict) else {}

    def saved_config(self) -> SavedConfig:
        return parsed(SavedConfig, self.read_config(), self.config)

    def saved_summary(self) -> Summary:
        return parsed(Summary, self.read_summary(), self.summary)

    def read_summary(self) -> dict[str, Any]:
        """Empty unless tunerhub wrote it. Other tools use the name summary.json too."""
        try:
            stored = read_json_object(self.summary)
        except UserError:
            return {}
        return stored if "run_digest" in stored else {}

    def result(self) -> Result:
        summary = self.read_summary()
        return Result(self.path, self.model, summary["status"], summary["steps"], summary["metrics"], summary)

    def read_metrics(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self._metric_lines() if _step_of(line) < math.inf]

    def _metric_lines(self) -> list[str]:
        return self.metrics.read_text("utf-8", "replace").splitlines() if self.metrics.is_file() else []

    def write_trained(self, examples: Examples, start: "RunFolder | None") -> None:
        """The digests by which `eval` knows a training example again, with those of the run that this one continues."""
        parts = [examples.identities, self.read_trained(), start.read_trained() if start else None]
        digests = np.unique(np.concatenate([part for part in parts if part is not None]))
        with disk.writing(self.trained):
            digests.tofile(self.trained)

    def read_trained(self) -> NDArray[np.uint64] | None:
        with reading(self.trained):
            return np.fromfile(self.trained, "<u8") if self.trained.is_file() else None

    def holds_run(self) -> bool:
        return bool(self.read_summary()) or self.checkpoints.are_ours()

    def check_usable(self, resume: bool) -> None:
        """Refuse a folder that is busy, that we can't write to, or whose files we would overwrite."""
        nearest = next(path for path in (self.path, *self.path.absolute().parents) if os.access(path, os.F_OK))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            raise UserError(f"train.work_dir = {str(self.path)!r}: {nearest} is not a folder that can be written to.")
        with reading(self.path):
            if self._lock.exists():
                with self.locked():
                    pass
            self.check_free(resume)

    def check_free(self, resume: bool) -> None:
        ours = (self.summary, self.config, self.metrics, self.model, self.checkpoints.folder, self.report, self.answers)
        present = [path.name for path in (*ours, self.trained) if os.path.lexists(path)]
        holds_run = self.holds_run()
        if holds_run and not resume:
            raise UserError(f"{self.path} already holds a run. Continue it with --resume, or name another --work-dir.")
        if not holds_run and any(self.path.glob("*config.json")) and weight_files(self.path):
            raise UserError(f"{self.path} holds a model. Give the run a folder of its own.")
        if present and not holds_run:
            raise UserError(
                f"{self.path} is not a run, but has a {present[0]} that a run would overwrite. Name another --work-dir."
            )

    def check_model_replaceable(self) -> None:
        """Before training, since at its end all that can be done for such files is to move them out of the way."""
        changed = owned.foreign(self.model) if owned.has_record(self.model) else []
        loaded = [name for name in changed if not is_bystander(name)]
        if loaded:
            raise UserError(
                f"{self.model} has been changed since it was written ({some(loaded)}), and going on would replace it. "
                "Move that folder, or the changed files, elsewhere first."
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The operating system releases the lock when the process ends, however it ends."""
        lock = FileLock(self._lock, timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise UserError(f"another run is using {self.path}. Two runs can't share a work folder.") from None
        except OSError as error:
            raise UserError(f"train.work_dir = {str(self.path)!r} can't be used: {error.strerror}.") from error
        try:
            yield
        finally:
            lock.release()

    def rewind(self, step: int) -> None:
        """Forget whatever happened after a step."""
        ours = (self.config, self.metrics, self.summary, self.model, self.gathered, self.report, self.answers)
        owned.clear_leftovers(self.path, [path.name for path in ours])
        owned.clear_leftovers(self.checkpoints.folder, ["step-*"])
        self.checkpoints.set_aside_after(step)
        lines = self._metric_lines() if step else []
        disk.write_text(self.metrics, "".join(f"{line}\n" for line in lines if _step_of(line) <= step))

    def append_metrics(self, row: Mapping[str, Any]) -> None:
        if ranks.is_main():
            with disk.writing(self.metrics), self.metrics.open("a", encoding="utf-8", newline="\n") as file:
                file.write(json.dumps(finite(row)) + "\n")


def is_bystander(name: str) -> bool:
    """Whether a user's file can lie beside a newer model without being loaded as a part of it."""
    return name.startswith(".") or Path(name).suffix not in (".json", ".jinja", ".safetensors", ".bin", ".model")


def finite(row: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity, so they become null."""
    return {key: None if isinstance(item, float) and not math.isfinite(item) else item for key, item in row.items()}


def _step_of(line: str) -> float:
    try:
        return json.loads(line)["step"]
    except (ValueError, KeyError, TypeError):
        return math.inf  # A line that a kill cut short.
