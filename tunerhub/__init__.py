"""Fine-tune language models exactly, with no wasted work.

The names in `__all__` are the public API. Each is imported on first use, so that `import tunerhub` doesn't load torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from tunerhub.build.saved_model import load_model as load_model
    from tunerhub.commands.predict.in_memory import predict as predict
    from tunerhub.commands.train import Training as Training
    from tunerhub.commands.train import build_trainer as build_trainer
    from tunerhub.commands.train import load_config as load_config
    from tunerhub.commands.train import train as train
    from tunerhub.component import Mark as Mark
    from tunerhub.config.editable import Config as Config
    from tunerhub.config.schema import Settings as Settings
    from tunerhub.console import say as say
    from tunerhub.console import warn as warn
    from tunerhub.data.examples import Example as Example
    from tunerhub.data.examples import TokenSequence as TokenSequence
    from tunerhub.data.stats import DataStats as DataStats
    from tunerhub.data.store import Examples as Examples
    from tunerhub.errors import RowError as RowError
    from tunerhub.errors import RunError as RunError
    from tunerhub.errors import UserError as UserError
    from tunerhub.forward.readout import Scores as Scores
    from tunerhub.generation.samples import Decoding as Decoding
    from tunerhub.generation.samples import Prompt as Prompt
    from tunerhub.generation.samples import Sample as Sample
    from tunerhub.hub import Location as Location
    from tunerhub.metrics.base import Answer as Answer
    from tunerhub.metrics.base import Evaluation as Evaluation
    from tunerhub.metrics.base import Metric as Metric
    from tunerhub.models.family import ModelFamily as ModelFamily
    from tunerhub.models.labels import Labels as Labels
    from tunerhub.models.layout import Layout as Layout
    from tunerhub.models.pieces import SentencePieces as SentencePieces
    from tunerhub.models.placement import Placement as Placement
    from tunerhub.models.ported import PortedFamily as PortedFamily
    from tunerhub.models.source import ModelSource as ModelSource
    from tunerhub.optim.optimizers import Optimizer as Optimizer
    from tunerhub.optim.schedules import Schedule as Schedule
    from tunerhub.preprocessors.base import Encoded as Encoded
    from tunerhub.preprocessors.base import Preprocessor as Preprocessor
    from tunerhub.preprocessors.base import PreprocessorPlugin as PreprocessorPlugin
    from tunerhub.preprocessors.base import RowPrompt as RowPrompt
    from tunerhub.preprocessors.chat import Chat as Chat
    from tunerhub.preprocessors.conversations import ChatEncoder as ChatEncoder
    from tunerhub.preprocessors.messages import Conversation as Conversation
    from tunerhub.preprocessors.pipeline import Data as Data
    from tunerhub.preprocessors.reading import read_conversation as read_conversation
    from tunerhub.registry import register as register
    from tunerhub.rewards.base import Completion as Completion
    from tunerhub.rewards.base import Reward as Reward
    from tunerhub.runs.saved import Result as Result
    from tunerhub.runs.state import Update as Update
    from tunerhub.samplers.base import RolloutSampler as RolloutSampler
    from tunerhub.samplers.policy import Policy as Policy
    from tunerhub.trainers.base import Prepared as Prepared
    from tunerhub.trainers.base import Trainer as Trainer
    from tunerhub.trainers.rollouts import Rollout as Rollout
    from tunerhub.training.hook import Hook as Hook
    from tunerhub.training.run import Run as Run
    from tunerhub.tuners.base import Tuner as Tuner

_NAMES_BY_MODULE = {
    "build.saved_model": ["load_model"],
    "commands.predict.in_memory": ["predict"],
    "commands.train": ["Training", "build_trainer", "load_config", "train"],
    "component": ["Mark"],
    "config.editable": ["Config"],
    "config.schema": ["Settings"],
    "console": ["say", "warn"],
    "data.examples": ["Example", "TokenSequence"],
    "data.stats": ["DataStats"],
    "data.store": ["Examples"],
    "errors": ["RowError", "RunError", "UserError"],
    "forward.readout": ["Scores"],
    "generation.samples": ["Decoding", "Prompt", "Sample"],
    "hub": ["Location"],
    "metrics.base": ["Answer", "Evaluation", "Metric"],
    "models.family": ["ModelFamily"],
    "models.labels": ["Labels"],
    "models.layout": ["Layout"],
    "models.pieces": ["SentencePieces"],
    "models.placement": ["Placement"],
    "models.ported": ["PortedFamily"],
    "models.source": ["ModelSource"],
    "optim.optimizers": ["Optimizer"],
    "optim.schedules": ["Schedule"],
    "preprocessors.base": ["Encoded", "Preprocessor", "PreprocessorPlugin", "RowPrompt"],
    "preprocessors.chat": ["Chat"],
    "preprocessors.conversations": ["ChatEncoder"],
    "preprocessors.reading": ["read_conversation"],
    "preprocessors.messages": ["Conversation"],
    "preprocessors.pipeline": ["Data"],
    "registry": ["register"],
    "rewards.base": ["Completion", "Reward"],
    "runs.saved": ["Result"],
    "runs.state": ["Update"],
    "samplers.base": ["RolloutSampler"],
    "samplers.policy": ["Policy"],
    "trainers.base": ["Prepared", "Trainer"],
    "trainers.rollouts": ["Rollout"],
    "training.hook": ["Hook"],
    "training.run": ["Run"],
    "tuners.base": ["Tuner"],
}
_MODULES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}

__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'tunerhub' has no attribute {name!r}")
    return getattr(import_module(f"tunerhub.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
