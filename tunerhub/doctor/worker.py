"""`python -m tunerhub.doctor.worker CHECK...` makes the checks in turn, and rank 0 adds their results to ./messages."""

import json
import os
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from tunerhub.doctor import checks, hardware
from tunerhub.errors import RunError, UserError, cause


def main(names: Sequence[str]) -> None:
    if "device" in names:
        _send({"versions": hardware.versions(), "devices": hardware.devices()})
    for name in names:
        try:
            _send(asdict(checks.make(name, Path.cwd())))
        except Exception as error:
            detail = str(error) if isinstance(error, UserError | RunError) else cause(error)
            last = os.environ["WORLD_SIZE"] != "1" or not _device_answers()  # Ranks may be out of step by now.
            _send({"status": "failed", "detail": detail, "last": last})
            if last:
                raise


def _device_answers() -> bool:
    """After an illegal access in one kernel, CUDA refuses all further work in that process."""
    try:
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
    except RuntimeError:
        return False
    return True


def _send(message: dict[str, Any]) -> None:
    if os.environ["RANK"] == "0":
        with Path("messages").open("a", encoding="utf-8") as file:
            file.write(json.dumps(message) + "\n")


if __name__ == "__main__":
    main(sys.argv[1:])
