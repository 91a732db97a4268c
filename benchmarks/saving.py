"""A rank's extra memory while a checkpoint is saved and resumed, by engine and ranks. See docs/benchmarks.md.

Extra is the peak of a rank's resident memory above what it keeps: what it had before a save, or has after a resume.
It needs Linux, where a process can reset its own peak.
"""

import argparse
import gc
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import tunerhub
from tunerhub.distributed import ranks
from tunerhub.runs.checkpoint import Checkpoints
from tunerhub.testing import tiny_model
from tunerhub.training import saving

ENGINES: dict[str, dict[str, Any]] = {
    "ddp": {},
    **{f"zero-{stage}": {"train.hooks.deepspeed.stage": stage} for stage in (1, 2, 3)},
    "fsdp": {"train.hooks.fsdp": {}},
}
JOB = {"tuner.type": "full", "train.max_steps": 2, "train.batch_size": 4, "train.device": "cpu"}
JOB |= {"train.hooks.report": None, "train.hooks.checkpoint.interval": 1}
ROWS = [{"input_ids": [5, 6, 7, 8 + number]} for number in range(8)]


class Measured(tunerhub.RunError):
    """Ends a run that has nothing more to show."""


def resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def watching(owner: Any, name: str, extras: list[int], is_last: bool = True) -> Any:
    """Patches a function to note the extra memory of each call."""
    own: Callable[..., Any] = getattr(owner, name)

    def watched(*arguments: Any, **named: Any) -> Any:
        gc.collect()
        Path("/proc/self/clear_refs").write_text("5")
        before = resident("VmRSS")
        result = own(*arguments, **named)
        extras.append(resident("VmHWM") - (resident("VmRSS") if name == "restore" else before))
        if is_last:
            ranks.gather(None)
            raise Measured("measured")
        return result

    return mock.patch.object(owner, name, watched)


def measure(folder: Path, engine: str) -> dict[str, int]:
    """On each rank: one step and a save, and then a resume of that."""
    work_dir, cfg = folder / f"{engine}-{os.environ['WORLD_SIZE']}", JOB | ENGINES[engine]
    saved: list[int] = []
    resumed: list[int] = []

    def train() -> None:
        try:
            tunerhub.train(model=folder / "model", data=ROWS, work_dir=work_dir, cfg=cfg, resume=True)
        except tunerhub.RunError as error:
            if not str(error).endswith("measured"):
                raise

    with watching(saving, "save_checkpoint", saved):
        train()
    with watching(Checkpoints, "read", resumed, is_last=False), watching(saving, "restore", resumed):
        train()
    size = sum(file.stat().st_size for file in work_dir.glob("checkpoints/step-*/*.safetensors"))
    found = ranks.gather((max(saved), max(resumed)))
    if ranks.is_main():
        shutil.rmtree(work_dir)
    return {"size": size, "saving": max(one for one, _ in found), "resuming": max(one for _, one in found)}


def launch(folder: Path, count: int, engines: list[str]) -> dict[str, dict[str, int]]:
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={count}", __file__]
    # glibc would otherwise serve a save from blocks that the step has freed, which hides what it takes.
    variables = {"MALLOC_MMAP_THRESHOLD_": "65536", "OMP_NUM_THREADS": "1", "DS_ACCELERATOR": "cpu"}
    variables |= {"XDG_CACHE_HOME": str(folder / "cache")}
    arguments = ["--as-rank-in", str(folder), "--engines", *engines]
    done = subprocess.run([*command, *arguments], env=os.environ | variables, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr[-6000:])
    return dict(json.loads((folder / "found.json").read_text()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--width", type=int, default=512, help="of a Llama of four layers and 32,768 tokens")
    parser.add_argument("--as-rank-in", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_rank_in:
        found = {engine: measure(options.as_rank_in, engine) for engine in options.engines}
        if ranks.is_main():
            (options.as_rank_in / "found.json").write_text(json.dumps(found))
        return
    with tempfile.TemporaryDirectory() as scratch:
        shape = {"hidden_size": options.width, "intermediate_size": 4 * options.width, "num_hidden_layers": 4}
        tiny_model(Path(scratch, "model"), vocab_size=32_768, **shape)
        by_ranks = {count: launch(Path(scratch), count, options.engines) for count in options.ranks}
    print("The most that any rank takes, in MB.\nengine  ranks  checkpoint  saving  resuming")
    for engine in options.engines:
        for count, found in by_ranks.items():
            size, to_save, to_resume = (value / 1e6 for value in found[engine].values())
            print(f"{engine:6}{count:7}{size:12.0f}{to_save:8.0f}{to_resume:10.0f}")


if __name__ == "__main__":
    main()
