"""Keeping the libraries' chatter out of a run's output."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from transformers.utils import logging as transformers_logging

from tunerhub import console

# Where DeepSpeed is installed, saving any model imports it, and it greets on stdout. A level would be reset then.
logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """What their warnings would say that matters, such as missing weights, is checked and reported by us."""
    shows_bars = console.stderr.is_terminal and not console.stderr.quiet
    with warnings.catch_warnings(), ExitStack() as undo:
        warnings.filterwarnings("ignore", module=r"(peft|bitsandbytes|transformers|huggingface_hub|deepspeed)\.")
        warnings.filterwarnings("ignore", category=FutureWarning, module=r"torch\.distributed\.")
        for logger in map(logging.getLogger, ("transformers", "bitsandbytes", "matplotlib")):
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        if transformers_logging.is_progress_bar_enabled() and not shows_bars:
            transformers_logging.disable_progress_bar()
            undo.callback(transformers_logging.enable_progress_bar)
        yield
