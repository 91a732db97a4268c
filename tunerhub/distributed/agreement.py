"""What ranks must have in common before they train together."""

import os
import time
import uuid
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from torch import nn

from tunerhub.distributed import ranks
from tunerhub.errors import UserError, brief, some

# A network file system may take this long to show a new file to another node.
SEEN_WITHIN = 10.0


def check_same(facts: Mapping[str, object], advice: str) -> None:
    first, *others = ranks.gather(dict(facts))
    for rank, theirs in enumerate(others, 1):
        differences = [
            f"{key} is {brief(theirs.get(key))} there and {brief(first.get(key))} on rank 0"
            for key in first | theirs
            if first.get(key) != theirs.get(key)
        ]
        if differences:
            raise UserError(f"rank {rank} differs from rank 0: {some(differences, 4)}. {advice}")


def check_same_weights(model: nn.Module) -> None:
    """For a model object, which has no files to compare. A sample of each tensor stands for it."""
    if ranks.size() > 1:
        digests = {}
        for name, weight in model.named_parameters():
            sample = weight.detach().flatten()[:: weight.numel() // 64 + 1]
            digests[f"the digest of {name}"] = zlib.crc32(sample.float().cpu().numpy().tobytes())
        check_same(digests, "Give every rank the same model.")


def check_shared(folder: Path) -> None:
    """Every rank must see the very folder that rank 0 writes to."""
    if ranks.size() == 1:
        return
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    marker = folder / ranks.on_main(lambda: _leave_marker(folder))
    try:
        blind = [str(rank) for rank, seen in enumerate(ranks.gather(appears(marker))) if not seen]
    finally:
        if ranks.is_main():
            marker.unlink()
            for path in made:
                with suppress(OSError):
                    path.rmdir()
    if blind:
        raise UserError(
            f"rank {some(blind, 8)} can't see what rank 0 writes to {folder}, and so could not resume. "
            "Put train.work_dir on a disk that all nodes share."
        )


def _leave_marker(folder: Path) -> str:
    name = f".seen-{uuid.uuid4().hex}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    except OSError as error:
        raise UserError(f"train.work_dir = {str(folder)!r} can't be used: {error.strerror}.") from error
    return name


def appears(path: Path) -> bool:
    """Whether this node sees what another has just made."""
    deadline = time.monotonic() + SEEN_WITHIN
    while not path.exists() and time.monotonic() < deadline:
        for parent in path.parents:
            with suppress(OSError):
                os.scandir(parent).close()  # Opening a folder makes NFS ask its server again.
        time.sleep(0.2)
    return path.exists()
