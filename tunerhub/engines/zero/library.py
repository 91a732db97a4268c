"""Importing and starting DeepSpeed without its chatter or its compiler."""

import io
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

from torch import distributed

from tunerhub.distributed import ranks
from tunerhub.errors import UserError

try:
    with redirect_stdout(io.StringIO()):
        import deepspeed
except ModuleNotFoundError as error:
    raise UserError("train.hooks.deepspeed needs DeepSpeed. Install tunerhub's extra `deepspeed`.") from error

__all__ = ["deepspeed", "started"]

deepspeed.utils.logger.setLevel(logging.ERROR)
deepspeed.utils.logger.handlers = [logging.StreamHandler(sys.stderr)]
# Not public. This op only serves inference, and would take minutes and a C++ compiler to build.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


@contextmanager
def started() -> Iterator[None]:
    """DeepSpeed's set-up prints to stdout, and it wants a process group and a local rank even in a single process."""
    os.environ.setdefault("LOCAL_RANK", "0")
    if not distributed.is_initialized():
        ranks.start_backend(distributed.HashStore(), 0, 1)
    with redirect_stdout(io.StringIO()):
        deepspeed.init_distributed(verbose=False)
        yield
