"""The time and memory of a GRPO step beside TRL's. See docs/benchmarks.md."""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from peers import HERE, python_of

# `tunerhub train` restarts itself with this, which a Python program has to be given.
AS_THE_COMMAND = {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
Lap = dict[str, Any]


class Contestant:
    """A process that makes a step whenever it is told to. So turns alternate, and each has the machine to itself."""

    def __init__(self, name: str, job: dict[str, Any], stack: ExitStack) -> None:
        self.name = name
        self.laps: list[Lap] = []
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        self._log = Path(folder, "log")
        python, variables = (python_of("trl"), {}) if "trl" in job else (sys.executable, AS_THE_COMMAND)
        command = [python, HERE / "grpo_steps.py", json.dumps(job)]
        pipes = {
            "stdin": subprocess.PIPE,
            "stdout": subprocess.PIPE,
            "stderr": stack.enter_context(self._log.open("w")),
        }
        process = subprocess.Popen(command, cwd=folder, env=os.environ | variables, text=True, bufsize=1, **pipes)
        self._process = stack.enter_context(process)
        self._answer()  # It has loaded.

    def step(self) -> Lap:
        print(file=self._process.stdin)
        self.laps.append(self._answer())
        return self.laps[-1]

    def _answer(self) -> Lap:
        line = self._process.stdout.readline()
        if not line:
            raise SystemExit(f"{self.name} failed:\n{self._log.read_text()[-3000:]}")
        return json.loads(line)


def shown(laps: list[Lap]) -> str:
    """Means a step, and the peak so far."""
    mean = {key: statistics.fmean(lap[key] for lap in laps) for key in laps[0]}
    seconds, sampling = mean["seconds"], mean["sampling_seconds"]
    return (
        f"{seconds:6.1f} s = {sampling:5.1f} sampling + {seconds - sampling:5.1f} the rest; "
        f"{mean['sampled_tokens']:5,.0f} tokens sampled, the longest {mean['longest']:.0f}; "
        f"{mean['tied_groups']:.2g} groups tied; {laps[-1]['peak_memory_bytes'] / 1e9:.2f} GB"
    )


def race(contestants: list[Contestant], steps: int) -> None:
    ours, *peers = contestants
    for step in range(steps + 1):
        for contestant in reversed(contestants) if step % 2 else contestants:
            print(
                f"{f'step {step}' if step else 'warm-up':9}{contestant.name:18}{shown([contestant.step()])}", flush=True
            )
        for peer, key in itertools.product(peers, ("trained", "prompt_tokens")):
            if peer.laps[-1][key] != ours.laps[-1][key]:
                raise SystemExit(
                    f"{peer.name} did other work: {key} is {peer.laps[-1][key]}, ours {ours.laps[-1][key]}"
                )
    print()
    for contestant in contestants:
        print(f"{'mean':9}{contestant.name:18}{shown(contestant.laps[1:])}")
    for peer in peers:
        pairs = list(zip(peer.laps[1:], ours.laps[1:], strict=True))
        time, tokens = ([lap[key] / own[key] for lap, own in pairs] for key in ("seconds", "sampled_tokens"))
        memory = peer.laps[-1]["peak_memory_bytes"] / ours.laps[-1]["peak_memory_bytes"]
        print(
            f"{peer.name} over tunerhub: time {statistics.median(time):.2f} ({min(time):.2f} to {max(time):.2f}), "
            f"sampled tokens {statistics.median(tokens):.2f}, memory {memory:.2f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path, help="JSON Lines with a column `question`, such as GSM8K")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one to warm up")
    parser.add_argument(
        "--micro-batches", type=int, nargs="+", default=[8], help="TRL's samples a pass, a process each"
    )
    parser.add_argument("--trl-options", type=json.loads, default={}, help="more of GRPOConfig's options, as JSON")
    parser.add_argument("--prompts", type=int, default=4)
    parser.add_argument("--group-size", type=int, default=8)
    parser.add_argument("--max-new-tokens", type=int, default=128)
    options = parser.parse_args()
    if options.steps < 1 or any(options.prompts * options.group_size % size for size in options.micro_batches):
        parser.error("there must be a step to time, and each micro-batch must divide a step's samples")
    model = str(Path(options.model).resolve()) if Path(options.model).is_dir() else options.model
    job = {key: getattr(options, key) for key in ("prompts", "group_size", "max_new_tokens")}
    job |= {"model": model, "questions": str(options.questions.resolve()), "steps": options.steps + 1}
    with ExitStack() as stack:
        contestants = [Contestant("tunerhub", job, stack)]
        for size in options.micro_batches:
            settings = {"per_device_train_batch_size": size} | options.trl_options
            contestants.append(Contestant(f"TRL, {size} a pass", job | {"trl": settings}, stack))
        race(contestants, options.steps)


if __name__ == "__main__":
    main()
