"""Libraries that only some runs use. They are imported where they are needed, so that the others run without them."""

import functools
import importlib
from importlib import metadata
from types import ModuleType

from tunerhub.errors import UserError, cause

_TOP_MODULES = ("bitsandbytes", "datasets", "nltk", "openpyxl", "pyarrow", "rouge_score", "sacrebleu")


def require(module: str, subject: str) -> ModuleType:
    """Import a module. `subject` opens the error message, and says what needs it."""
    try:
        return importlib.import_module(module)
    except Exception as error:  # A build for another CUDA or NumPy raises more than ImportError.
        raise _unusable(module, subject, error) from error


def explain(error: BaseException, subject: str) -> UserError | None:
    """The same error as `require` raises, if this one says that such a library is missing."""
    module = (error.name or "") if isinstance(error, ImportError) else ""
    return _unusable(module, subject, error) if module.partition(".")[0] in _TOP_MODULES else None


@functools.cache
def version(package: str) -> str | None:
    """None if the package is not installed. Nothing is imported."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _unusable(module: str, subject: str, error: BaseException) -> UserError:
    package = module.partition(".")[0].replace("_", "-")
    return UserError(
        f"{subject} needs {package}, which can't be imported ({cause(error)}). "
        f"Install it with `pip install --upgrade {package}`."
    )
