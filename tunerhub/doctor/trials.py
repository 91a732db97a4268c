"""One short run on the real device, by the way that a user's takes, and which path and kernels it came to use."""

import io
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

from tunerhub.commands.train import build_trainer
from tunerhub.doctor.case import ALPHA, RANK, SGD, Case
from tunerhub.doctor.textbook import Outcome, saved_name
from tunerhub.forward import varlen
from tunerhub.testing.bench import WATCHER, watching
from tunerhub.training.run import Run

FLASH = "the flash kernel"
SDPA = "SDPA"
_NODES = {
    "train.optimizer": {"type": "sgd", **SGD},
    "train.lr_scheduler.type": "constant",
    "train.warmup_steps": 0,
    "train.max_grad_norm": None,
    "train.shuffle": False,
    "train.hooks.report": None,
    "train.hooks.doctor.type": WATCHER,
}


class _Interruption(Exception):
    pass


@dataclass
class Trial:
    """A run, over all its starts."""

    case: Case
    work_dir: Path
    tuner: str
    nodes: Mapping[str, Any]
    weights: dict[int, dict[str, Tensor]] = field(default_factory=dict)
    """This rank's trainable weights, at the start and after each step."""
    losses: dict[int, float] = field(default_factory=dict)
    began_at: int = 0
    """The step from which the latest start went on."""
    path: str = ""
    kernels: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)

    def train(self, interrupt_at: int | None = None) -> "Trial":
        """A second call resumes, with new objects."""
        runs: list[Run] = []

        def watch(run: Run) -> None:
            if not runs:
                self.began_at = run.step
            runs.append(run)
            self._record(run)
            if run.step == interrupt_at:
                raise _Interruption

        rows = [row for update in self.case.updates for row in update]
        with redirect_stderr(io.StringIO()) as said, watching(watch), suppress(_Interruption):
            training = build_trainer(self._config(), train_dataset=rows, resume=bool(self.weights))
            # Only from here on, since the probe also tries kernels that it may then refuse.
            with self._noting(varlen, "attend", FLASH), self._noting(functional, "scaled_dot_product_attention", SDPA):
                training.train()
        runs[0].engine.close()
        self.notes += re.findall(r"^(?:note|warning): (.*?)\.?$", said.getvalue(), re.MULTILINE)
        return self

    def outcome(self) -> Outcome:
        """It ends with the weights that were saved, since those are what a user gets."""
        [file] = (self.work_dir / "model").glob("*.safetensors")
        return Outcome(self.weights[0], load_file(file), list(self.losses.values()))

    def path_taken(self) -> str:
        """Any fall-back shows here."""
        kernels = " and ".join(sorted(self.kernels)) or "no fused attention"
        return "; ".join([f"{self.path} with {kernels}", *self.notes])

    def _config(self) -> dict[str, Any]:
        adapter = {} if self.tuner == "full" else {"rank": RANK, "alpha": ALPHA}
        return {
            **_NODES,
            "model.name": self.case.model,
            "tuner": {"type": self.tuner, **adapter},
            "dataset.cache_dir": self.work_dir.parent / "cache",
            "train.work_dir": self.work_dir,
            "train.batch_size": len(self.case.updates[0]),
            **self.nodes,
        }

    def _record(self, run: Run) -> None:
        self.weights[run.step] = {
            saved_name(name): run.engine.whole(weight).detach().to("cpu", copy=True)
            for name, weight in run.engine.trained.items()
        }
        self.path = str(run.executor.scorer.path)
        if run.update:
            self.losses[run.step] = run.update.loss

    @contextmanager
    def _noting(self, module: object, function: str, kernel: str) -> Iterator[None]:
        original = getattr(module, function)

        def noted(*arguments: Any, **options: Any) -> Any:
            self.kernels.add(kernel)
            return original(*arguments, **options)

        with mock.patch.object(module, function, noted):
            yield
