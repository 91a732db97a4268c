"""The checks. Each trains the same tiny case in another way, and compares what came of it with the textbook's."""

import hashlib
import math
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import distributed

from tunerhub.distributed import ranks
from tunerhub.doctor import case, hardware, textbook
from tunerhub.doctor.findings import Check
from tunerhub.doctor.textbook import Outcome
from tunerhub.doctor.trials import FLASH, Trial
from tunerhub.models import placement

# How far a tensor's change may be from the textbook's, as a share of that change. For 16 bits this is 12 times the
# precision's step; in fp32 the order of sums matters more than that step. docs/gpus.md has the gaps that were measured.
TOLERANCE = {"fp32": 5e-4, "fp16": 12 * 2**-10, "bf16": 12 * 2**-7}
# A loss is a mean over many tokens, whose rounding errors mostly cancel.
LOSS_SHARE = 1 / 16
# Too few for an update, so that it has several passes, and the prefix that they share is computed once.
_SMALL_PASSES = {"train.micro_batch_tokens": 140}


class _Failed(Exception):
    pass


class _Skipped(Exception):
    pass


@dataclass(frozen=True)
class Exam:
    """What the checks of one precision share."""

    folder: Path
    case: case.Case
    device: torch.device
    precision: str

    def trial(self, tuner: str, nodes: Mapping[str, Any]) -> Trial:
        work_dir = Path(ranks.on_main(lambda: tempfile.mkdtemp(dir=self.folder)))
        return Trial(self.case, work_dir, tuner, {"model.dtype": self.precision, **nodes})

    def judge(self, trial: Trial, against: Outcome | None = None, whose: str = "the textbook's") -> str:
        outcome = trial.outcome()
        expected = against or textbook.train(self.case, trial.tuner, outcome.start, self.device)
        weights, loss = gaps(outcome, expected)
        tf32 = self.precision == "fp32" and hardware.uses_tf32(self.device)
        limit = TOLERANCE["fp16" if tf32 else self.precision]
        why = ", as TF32 is on" if tf32 else ""
        detail = f"updates differ from {whose} by {weights:.1e} (limit {limit:.1e}{why})"
        if not (weights <= limit and loss <= limit * LOSS_SHARE):
            raise _Failed(f"{detail}, and losses by {loss:.1e} (limit {limit * LOSS_SHARE:.1e}); {trial.path_taken()}")
        return f"{detail}; {trial.path_taken()}"


def gaps(actual: Outcome, expected: Outcome) -> tuple[float, float]:
    """The largest relative differences in any tensor's change, and in any step's loss. NaN if there is one."""
    if actual.end.keys() != expected.end.keys() or len(actual.losses) != len(expected.losses):
        return math.inf, math.inf
    changes = [
        (actual.end[name] - end).norm() / (end - expected.start[name]).norm() for name, end in expected.end.items()
    ]
    losses = torch.tensor(actual.losses, dtype=torch.float64) / torch.tensor(expected.losses, dtype=torch.float64) - 1
    return float(torch.stack(changes).max()), float(losses.abs().max())


def make(name: str, folder: Path, seed: int = 0) -> Check:
    """`name` is `device`, `ranks`, or a kind and a precision. All ranks call this, and rank 0's result counts."""
    kind, _, precision = name.partition(" ")
    with ranks.together():
        device = placement.choose_device("auto")
        try:
            if not precision:
                return Check(name, "ok", {"device": _device, "ranks": _ranks}[kind](device))
            if precision == "bf16" and not hardware.has_bf16(device):
                raise _Skipped(f"{device} has no bf16")
            prepared = ranks.on_main(partial(case.prepare, folder, ranks.size(), seed))
            return Check(name, "ok", _KINDS[kind](Exam(folder, prepared, device, precision)))
        except _Failed as reason:
            return Check(name, "failed", str(reason))
        except _Skipped as reason:
            return Check(name, "skipped", str(reason))


def _device(device: torch.device) -> str:
    """Small whole numbers, whose products are exact even in TF32."""
    numbers = torch.arange(64 * 64).view(64, 64) % 7
    on_device = numbers.float().to(device)
    if not torch.equal((on_device @ on_device).cpu().long(), numbers @ numbers):
        raise _Failed(f"a product of whole numbers is wrong on {device}")
    return f"training runs on {device}" + ("; torch sees no accelerator" if device.type == "cpu" else "")


def _ranks(device: torch.device) -> str:
    """As large as a bucket of gradients, since a link between GPUs may carry only small messages."""
    values = torch.full((1 << 23,), ranks.rank() + 1.0, device=device)
    group = ranks.group_for(device)
    distributed.all_reduce(values, group=group)
    right = ranks.gather(bool(values.eq(sum(range(ranks.size() + 1))).all()))
    if not all(right):
        raise _Failed(f"a sum over the ranks is wrong on rank {right.index(False)}")
    return f"{ranks.size()} ranks sum a tensor over {distributed.get_backend(group)}"


def _lora(exam: Exam) -> str:
    return exam.judge(exam.trial("lora", {}).train())


def _qlora(exam: Exam) -> str:
    _require("bitsandbytes")
    return exam.judge(exam.trial("qlora", {"train.gradient_checkpointing": True}).train())


def _full(exam: Exam) -> str:
    return exam.judge(exam.trial("full", _SMALL_PASSES).train())


def _packed(exam: Exam) -> str:
    plain = exam.trial("lora", {"train.packing": "off"}).train()
    exam.judge(plain)
    packed = exam.trial("lora", {"train.packing": "on", **_SMALL_PASSES}).train()
    return exam.judge(packed, plain.outcome(), "the plain path's")


def _flash(exam: Exam) -> str:
    if not hardware.has_flash_attention(exam.device, placement.DTYPES[exam.precision]):
        raise _Skipped(f"torch has no flash kernel for variable lengths on {exam.device}")
    trial = exam.trial("lora", {"train.packing": "on", **_SMALL_PASSES}).train()
    detail = exam.judge(trial)
    if trial.kernels != {FLASH}:
        raise _Failed(
            f"the results are right, but slow, since not every layer took the flash kernel: {trial.path_taken()}"
        )
    return detail


def _resume(exam: Exam) -> str:
    trial = exam.trial("lora", {"train.hooks.checkpoint.interval": 1}).train(interrupt_at=2).train()
    if trial.began_at != 1:
        raise _Failed(f"the checkpoint was of step 1, but the run went on from step {trial.began_at}")
    return exam.judge(trial)


def _zero(stage: int, tuner: str, exam: Exam) -> str:
    _require("deepspeed")
    return _together({"train.hooks.deepspeed.stage": stage}, tuner, exam)


def _together(nodes: Mapping[str, Any], tuner: str, exam: Exam) -> str:
    trial = exam.trial(tuner, nodes).train()
    digests = ranks.gather(hashlib.sha256(save(trial.weights[case.STEPS])).digest())
    for rank, digest in enumerate(digests):
        if digest != digests[0]:
            raise _Failed(f"rank {rank} ends with other weights than rank 0")
    return exam.judge(trial, whose="those of one process") if ranks.is_main() else ""


def _require(package: str) -> None:
    if not find_spec(package):
        raise _Skipped(f"{package} is not installed")


_KINDS: dict[str, Callable[[Exam], str]] = {
    "lora": _lora,
    "qlora": _qlora,
    "full": _full,
    "packed": _packed,
    "flash": _flash,
    "resume": _resume,
    "ddp": partial(_together, {}, "lora"),
    "fsdp": partial(_together, {"train.hooks.fsdp": {}}, "full"),
    "zero-1": partial(_zero, 1, "lora"),
    "zero-2": partial(_zero, 2, "full"),
    "zero-3": partial(_zero, 3, "full"),
}
