"""Fine-tune language models exactly, with no wasted work.

The names in `__all__` are the public API. Each is imported on first use, so that `import tunerhub` doesn't load torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from tunerhub.commands.load import load_model
    from tunerhub.commands.train import build_trainer, load_config, train
    from tunerhub.component import Mark
    from tunerhub.console import say, warn
    from tunerhub.data.examples import Example
    from tunerhub.errors import RowError, RunError, UserError
    from tunerhub.hub import Location
    from tunerhub.metrics.base import Metric
    from tunerhub.models.family import ModelFamily
    from tunerhub.models.layout import Layout
    from tunerhub.models.pieces import SentencePieces
    from tunerhub.models.placement import Placement
    from tunerhub.models.ported import PortedFamily
    from tunerhub.models.source import ModelSource
    from tunerhub.optim.optimizers import Optimizer
    from tunerhub.optim.schedules import Schedule
    from tunerhub.preprocessors.base import Preprocessor, PreprocessorPlugin
    from tunerhub.registry import register
    from tunerhub.trainers.base import Trainer
    from tunerhub.training.hook import Hook
    from tunerhub.training.run import Run
    from tunerhub.training.summary import Result
    from tunerhub.tuners.base import Tuner

_HOMES = {
    "Example": "data.examples",
    "Hook": "training.hook",
    "Layout": "models.layout",
    "Location": "hub",
    "Mark": "component",
    "Metric": "metrics.base",
    "ModelFamily": "models.family",
    "ModelSource": "models.source",
    "Optimizer": "optim.optimizers",
    "Placement": "models.placement",
    "PortedFamily": "models.ported",
    "Preprocessor": "preprocessors.base",
    "PreprocessorPlugin": "preprocessors.base",
    "Result": "training.summary",
    "RowError": "errors",
    "Run": "training.run",
    "RunError": "errors",
    "Schedule": "optim.schedules",
    "SentencePieces": "models.pieces",
    "Trainer": "trainers.base",
    "Tuner": "tuners.base",
    "UserError": "errors",
    "build_trainer": "commands.train",
    "load_config": "commands.train",
    "load_model": "commands.load",
    "register": "registry",
    "say": "console",
    "train": "commands.train",
    "warn": "console",
}

__all__ = [
    "Example",
    "Hook",
    "Layout",
    "Location",
    "Mark",
    "Metric",
    "ModelFamily",
    "ModelSource",
    "Optimizer",
    "Placement",
    "PortedFamily",
    "Preprocessor",
    "PreprocessorPlugin",
    "Result",
    "RowError",
    "Run",
    "RunError",
    "Schedule",
    "SentencePieces",
    "Trainer",
    "Tuner",
    "UserError",
    "build_trainer",
    "load_config",
    "load_model",
    "register",
    "say",
    "train",
    "warn",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tunerhub' has no attribute {name!r}")
    return getattr(import_module(f"tunerhub.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
