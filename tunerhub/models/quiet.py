"""Keeping the libraries' chatter out of a run's output."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from transformers.utils import logging as transformers_logging

from tunerhub import console

# Where DeepSpeed is installed, saving any model imports it, and it greets on stdout. A level would be reset then.
logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """What their warnings would say that matters, such as missing weights, is checked and reported by us."""
    loggers = {one: one.level for one in map(logging.getLogger, ("transformers", "bitsandbytes", "matplotlib"))}
    hide_bars = transformers_logging.is_progress_bar_enabled() and (
        console.stderr.quiet or not console.stderr.is_terminal
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"(peft|bitsandbytes|transformers|huggingface_hub|deepspeed)\.")
        warnings.filterwarnings("ignore", category=FutureWarning, module=r"torch\.distributed\.")
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        if hide_bars:
            transformers_logging.disable_progress_bar()
        try:
            yield
        finally:
            for logger, level in loggers.items():
                logger.setLevel(level)
            if hide_bars:
                transformers_logging.enable_progress_bar()
