"""Peak memory per rank for full tuning, under DDP and each ZeRO stage, beside the formula. See docs/benchmarks.md."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import tunerhub
from tunerhub.testing import tiny_model

DATA = Path(__file__).parent.parent / "tunerhub" / "quickstart" / "orders.jsonl"
MODEL, WEIGHTS = "HuggingFaceTB/SmolLM2-135M", 134_515_008
# In fp32 with AdamW: the bytes a weight that every rank holds, and those that the ranks share out.
BYTES = {0: (16, 0), 1: (8, 16), 2: (4, 16), 3: (0, 20)}


class Peak(tunerhub.Hook):
    """Notes the peak before the model is saved, since that takes the host's memory and never a GPU's."""

    def after_last_step(self, run: tunerhub.Run) -> None:
        if run.is_main:
            (run.work_dir / "peak").write_text(str(run.peak_memory))


def peak(model: str | Path, stage: int, ranks: int) -> float:
    """The largest resident size of any rank, in GB, over loading and two short updates."""
    nodes = ["tuner=full", "train.max_steps=2", f"train.batch_size={ranks}", f"train.hooks.deepspeed.stage={stage}"]
    nodes += ["train.hooks.report=null", "train.hooks.checkpoint=null", f"train.hooks.peak.type={__file__}:Peak"]
    # glibc would otherwise keep freed blocks of up to 32 MB, which a GPU's count of allocated memory leaves out.
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}
    with tempfile.TemporaryDirectory() as run:
        data = shutil.copy(DATA, run)  # On the quickstart's own file, a run would also generate.
        command = [sys.executable, "-m", "tunerhub", "train", "--model", model, "--data", data, "--work-dir", run]
        done = subprocess.run(
            [*command, f"--nproc-per-node={ranks}", "--cfg", *nodes], env=environment, capture_output=True
        )
        if done.returncode:
            raise SystemExit(done.stderr.decode()[-3000:])
        return int(Path(run, "peak").read_text()) / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        idle = peak(tiny_model(scratch), 3, 2)
    print(
        f"a rank with a tiny model: {idle:.2f} GB\nranks  engine  peak GB  against DDP  above the tiny model  formula"
    )
    for ranks in options.ranks:
        peaks = {stage: peak(MODEL, stage, ranks) for stage in BYTES}
        for stage, (whole, shared) in BYTES.items():
            formula, name = WEIGHTS * (whole + shared / ranks) / 1e9, f"ZeRO-{stage}" if stage else "DDP"
            own = peaks[stage]
            print(f"{ranks:5}  {name:6}{own:9.2f}{own / peaks[0]:13.2f}{own - idle:22.2f}{formula:9.2f}", flush=True)


if __name__ == "__main__":
    main()
