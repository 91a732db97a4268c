"""Which checks are made, and the processes that make them.

This process never loads torch. A faulty kernel or driver can end a process, freeze it, or leave its device unusable,
and only from outside can that be reported and the other checks still be made.
"""

import json
import os
import platform
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import tunerhub
from tunerhub import libraries
from tunerhub.doctor.findings import Check, Findings, shareable

PRECISIONS = ("fp32", "bf16", "fp16")
ALONE = ("lora", "qlora", "full", "packed", "flash", "resume")
TOGETHER = ("ddp", "fsdp", "zero-1", "zero-2", "zero-3")
PATIENCE_SECONDS = 300.0
# Once a rank has ended, this is how long the others have to say why.
GRACE_SECONDS = 5.0

_PACKAGES = (
    *("torch", "transformers", "tokenizers", "peft", "accelerate", "huggingface-hub", "safetensors", "numpy"),
    *("bitsandbytes", "deepspeed", "triton", "flash-attn", "kernels", "datasets", "sentencepiece", "modelscope-hub"),
    *("liger-kernel", "gguf", "tensorboard", "wandb"),
)
_CACHES = (
    *("TMPDIR", "XDG_CACHE_HOME", "HF_HOME", "CUDA_CACHE_PATH", "TRITON_CACHE_DIR", "TRITON_HOME"),
    *("TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR"),
)


def examine(processes: int, tell: Callable[[Check], None] = lambda check: None) -> Findings:
    """`tell` hears of each check as it ends."""
    findings = Findings(_versions())
    with (
        tempfile.TemporaryDirectory(prefix="doctor-", ignore_cleanup_errors=True) as folder,
        closing(_checks(Path(folder), processes, findings)) as checks,
    ):
        for check in checks:
            findings.checks.append(replace(check, detail=shareable(check.detail.replace(folder, "."))))
            tell(findings.checks[-1])
    return findings


def _checks(folder: Path, processes: int, findings: Findings) -> Generator[Check, None, None]:
    alone = [name for name in _in_each_precision(ALONE) if name != "flash fp32"]
    yield from _group(folder, ["device", *alone], 1, findings)
    if processes == 1:
        yield Check("ranks", "skipped", "this is one process; --nproc-per-node N checks DDP, FSDP and ZeRO")
    elif findings.checks[0].status == "failed":
        yield Check("ranks", "skipped", "the check 'device' failed")
    else:
        yield from _group(folder, ["ranks", *_in_each_precision(TOGETHER)], processes, findings)


def _in_each_precision(kinds: Sequence[str]) -> list[str]:
    return [f"{kind} {precision}" for precision in PRECISIONS for kind in kinds]


def _group(folder: Path, names: Sequence[str], processes: int, findings: Findings) -> Iterator[Check]:
    """The first check is one that all the others need. After a crash, new processes go on with the next check."""
    pending = list(names)
    while pending:
        with closing(_messages(folder, list(pending), processes)) as messages:
            for message in messages:
                if "versions" in message:
                    findings.versions |= message["versions"]
                    findings.devices = message["devices"]
                    continue
                check = Check(pending.pop(0), message["status"], message["detail"])
                yield check
                if check.name == names[0] and check.status == "failed":
                    yield from (Check(name, "skipped", f"the check {check.name!r} failed") for name in pending)
                    return
                if message.get("last"):
                    break


def _messages(folder: Path, names: Sequence[str], processes: int) -> Generator[dict[str, Any], None, None]:
    """What one start of the workers reports. If they end or freeze too soon, the last message says so."""
    place = Path(tempfile.mkdtemp(dir=folder))
    (place / "messages").touch()
    with ExitStack() as stack, (place / "messages").open(encoding="utf-8") as messages:
        workers = _start(place, names, processes, stack)
        checks_left = len(names)
        line = ""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while checks_left:
            statuses = [worker.poll() for worker in workers]  # Before reading, or a last message could be missed.
            line += messages.readline()
            if line.endswith("\n"):
                message = json.loads(line)
                yield message
                if "status" in message:
                    checks_left -= 1
                line = ""
                deadline = time.monotonic() + PATIENCE_SECONDS
            elif None not in statuses or time.monotonic() > deadline:
                yield {"status": "failed", "detail": _how_it_ended(place, statuses), "last": True}
                return
            else:
                if any(statuses):
                    deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
                time.sleep(0.05)


def _start(place: Path, names: Sequence[str], processes: int, stack: ExitStack) -> list[subprocess.Popen[bytes]]:
    """They run in an empty folder, where there is no tunerhub.yaml, and none outlives the stack."""
    python = os.environ.get("PYTHON_EXEC", sys.executable)  # As under torchrun.
    shared = _environment(place, processes)
    workers = []
    for rank in range(processes):
        with (place / f"log-{rank}").open("wb") as log:
            worker = subprocess.Popen(
                [python, "-m", "tunerhub.doctor.worker", *names],
                cwd=place,
                env=shared | {"RANK": str(rank)} | ({"LOCAL_RANK": str(rank)} if processes > 1 else {}),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        stack.callback(worker.wait)
        stack.callback(worker.kill)
        workers.append(worker)
    return workers


def _environment(place: Path, processes: int) -> dict[str, str]:
    """The user's own, which may be what is wrong, but for a launcher's variables and where caches go."""
    variables = {name: value for name, value in os.environ.items() if not re.match("TORCHELASTIC_|LOCAL_RANK$", name)}
    variables |= dict.fromkeys(_CACHES, str(place))
    variables |= {"WORLD_SIZE": str(processes), "LOCAL_WORLD_SIZE": str(processes), "HF_HUB_OFFLINE": "1"}
    variables["PYTHONPATH"] = os.pathsep.join(str(Path(folder).absolute()) for folder in sys.path)
    variables.setdefault("OMP_NUM_THREADS", "1")  # Tiny models gain nothing from threads.
    if processes > 1:
        with socket.create_server(("127.0.0.1", 0)) as server:
            variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1])}
    return variables


def _how_it_ended(place: Path, statuses: Sequence[int | None]) -> str:
    """A rank that a signal ended is the likeliest cause of the others' end."""
    failures = [(status, rank) for rank, status in enumerate(statuses) if status]
    status, rank = min(failures) if failures else (statuses[0], 0)
    if status is None:
        how = f"gave no result within {PATIENCE_SECONDS:g} s"
    else:
        how = f"was ended by a signal ({signal.strsignal(-status)})" if status < 0 else f"ended with status {status}"
    lines = (place / f"log-{rank}").read_text(encoding="utf-8", errors="replace").strip().splitlines()
    last_words = next((line for line in reversed(lines) if re.match(r"[\w.]*[Ee]rror: ", line)), "".join(lines[-1:]))
    who = f"rank {rank}" if len(statuses) > 1 else "the process"
    return f"{who} {how}" + (f"; it said: {last_words}" if last_words else "")


def _versions() -> dict[str, str | None]:
    """Those that need no import, so that they are known even where torch can't be loaded."""
    versions = {"tunerhub": tunerhub.__version__, "python": platform.python_version(), "platform": platform.platform()}
    return {**versions, "driver": _driver(), **{name: libraries.version(name) for name in _PACKAGES}}


def _driver() -> str | None:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.run(query, capture_output=True, text=True, timeout=20, check=True).stdout.split()[0]
    except (OSError, subprocess.SubprocessError, IndexError):
        return None
