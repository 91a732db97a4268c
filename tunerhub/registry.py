"""Names to classes: from the built-in table, entry points, `register`, `file.py:Class` and `module:Class`."""

import functools
import hashlib
import importlib.util
import pkgutil
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import TypeGuard, TypeVar

from tunerhub import libraries
from tunerhub.component import Component
from tunerhub.errors import Stopped, UserError, cause, suggest

NOUNS = {
    "models": "a model family",
    "preprocessors": "a preprocessor",
    "tuners": "a tuner",
    "trainers": "a trainer",
    "hooks": "a hook",
    "optimizers": "an optimizer",
    "lr_schedulers": "a scheduler",
    "metrics": "a metric",
    "rewards": "a reward",
    "samplers": "a sampler",
}

BUILT_IN = {
    "models": {"transformers": "models.family:ModelFamily"},
    "preprocessors": {
        "auto": "preprocessors.auto:Auto",
        "chat": "preprocessors.chat:Chat",
        "text": "preprocessors.text:Text",
        "seq2seq": "preprocessors.seq2seq:Seq2Seq",
        "preference": "preprocessors.preference:Preference",
        "feedback": "preprocessors.feedback:Feedback",
        "labelled": "preprocessors.labelled:Labelled",
        "reward_pairs": "preprocessors.reward_pairs:RewardPairs",
        "tokenized": "preprocessors.tokenized:Tokenized",
        "special_tokens": "preprocessors.special_tokens:SpecialTokens",
        "dedupe": "preprocessors.dedupe:Dedupe",
        "placeholders": "preprocessors.placeholders:Placeholders",
    },
    "tuners": {
        "lora": "tuners.lora:Lora",
        "qlora": "tuners.qlora:QLora",
        "full": "tuners.full:Full",
        "freeze": "tuners.freeze:Freeze",
    },
    "trainers": {
        "sft": "trainers.sft:Sft",
        "seq2seq": "trainers.sft:Seq2Seq",
        "dpo": "trainers.preference:Dpo",
        "orpo": "trainers.preference:Orpo",
        "simpo": "trainers.preference:Simpo",
        "kto": "trainers.kto:Kto",
        "reward": "trainers.preference:RewardModel",
        "classify": "trainers.classify:Classify",
        "grpo": "trainers.grpo:Grpo",
        "distill": "trainers.distill:Distill",
    },
    "hooks": {
        "logging": "hooks.logging:Logging",
        "checkpoint": "hooks.checkpoint:Checkpointing",
        "evaluation": "hooks.evaluation:Evaluating",
        "early_stop": "hooks.early_stop:EarlyStop",
        "deepspeed": "engines.zero.options:DeepSpeed",
        "fsdp": "engines.fsdp.options:Fsdp",
        "report": "hooks.report:Reporting",
        "rollouts": "hooks.rollouts:Rollouts",
        "export": "hooks.export:Exporting",
        "tensorboard": "hooks.trackers:TensorBoard",
        "wandb": "hooks.trackers:WeightsAndBiases",
    },
    "optimizers": {
        "adamw": "optim.optimizers:AdamW",
        "sgd": "optim.optimizers:Sgd",
        "adafactor": "optim.optimizers:Adafactor",
        "adamw_bf16": "optim.rounding:AdamWBf16",
        "adamw_8bit": "optim.eight_bit:AdamW8bit",
        "paged_adamw_8bit": "optim.eight_bit:PagedAdamW8bit",
        "torch": "optim.by_name:TorchOptimizer",
    },
    "lr_schedulers": {
        "linear": "optim.schedules:Linear",
        "cosine": "optim.schedules:Cosine",
        "constant": "optim.schedules:Constant",
        "step": "optim.schedules:Step",
        "wsd": "optim.schedules:WarmupStableDecay",
        "torch": "optim.by_name:TorchSchedule",
    },
    "metrics": {
        "loss": "metrics.likelihood:Loss",
        "perplexity": "metrics.likelihood:Perplexity",
        "token_accuracy": "metrics.likelihood:TokenAccuracy",
        "exact_match": "metrics.answers:ExactMatch",
        "valid_json": "metrics.answers:ValidJson",
        "rouge": "metrics.rouge:RougeL",
        "rouge1": "metrics.rouge:Rouge1",
        "rouge2": "metrics.rouge:Rouge2",
        "bleu": "metrics.bleu:Bleu",
        "reward_margin": "metrics.preference:RewardMargin",
        "reward_accuracy": "metrics.preference:RewardAccuracy",
        "preference_accuracy": "metrics.preference:PreferenceAccuracy",
        "reward": "metrics.reward:MeanReward",
        "accuracy": "metrics.classification:Accuracy",
        "precision": "metrics.classification:Precision",
        "recall": "metrics.classification:Recall",
        "f1": "metrics.classification:F1",
        "rmse": "metrics.classification:Rmse",
        "mae": "metrics.classification:Mae",
        "pearson": "metrics.classification:Pearson",
        "spearman": "metrics.classification:Spearman",
    },
    "rewards": {
        "math": "rewards.maths:Math",
        "exact_match": "rewards.matching:ExactMatch",
        "regex": "rewards.matching:Regex",
        "json": "rewards.valid_json:Json",
        "length": "rewards.length:Length",
        "model": "build.model_reward:ModelReward",
    },
    "samplers": {"local": "samplers.local:Local", "vllm": "samplers.vllm:Vllm"},
}

# The kinds for which a plain function will do, each with what makes a class of one.
FROM_FUNCTION = {"rewards": "rewards.functions:as_reward"}

_IN_MODULE = re.compile(r"\w+(\.\w+)*:\w+(\.\w+)*")
Registered = TypeVar("Registered", bound=Callable[..., object])


@dataclass(frozen=True)
class Claim:
    """One package's claim to a name. Nothing is imported until `load` is called."""

    name: str
    package: str
    load: Callable[[], object]


_registered: dict[tuple[str, str, str], Claim] = {}


def register(kind: str, name: str) -> Callable[[Registered], Registered]:
    """Give a class, or a reward's function, a name. Registering the name again from the same package replaces it."""
    check_kind(kind)

    def decorate(cls: Registered) -> Registered:
        if not (_is_of_kind(cls, kind) or _is_function_for(cls, kind)):
            raise UserError(f"{cls!r} can't be registered as {name!r}: it doesn't subclass the base class of {kind}.")
        package = cls.__module__.partition(".")[0]
        _registered[kind, name, package] = Claim(name, package, lambda: cls)
        return cls

    return decorate


def check_kind(kind: str) -> None:
    if kind not in NOUNS:
        raise UserError(f"{kind!r} is not a kind of component. {suggest(kind, NOUNS)}")


def claims(kind: str) -> list[Claim]:
    """Every name of a kind, with the package behind it."""
    check_kind(kind)
    built_in = [
        Claim(name, "tunerhub", functools.partial(pkgutil.resolve_name, f"tunerhub.{target}"))
        for name, target in BUILT_IN[kind].items()
    ]
    points = _entry_points(tuple(sys.path))
    group = f"tunerhub.{kind}"
    installed = [Claim(point.name, package, point.load) for point, package, _ in points if point.group == group]
    return built_in + installed + [claim for key, claim in _registered.items() if key[0] == kind]


def names(kind: str) -> list[str]:
    return list(dict.fromkeys(claim.name for claim in claims(kind)))


def is_file(name: str) -> bool:
    return name.rpartition(":")[0].endswith(".py")


def is_path(name: str) -> bool:
    """Whether a name says itself what to import. Only the user may give one, never a model or a saved run."""
    return is_file(name) or bool(_IN_MODULE.fullmatch(name))


def resolve(kind: str, name: str, subject: str | None = None) -> type[Component]:
    """The class behind a name. `subject` opens any error message, and says where the name came from."""
    subject = subject or repr(name)
    candidates = [claim for claim in claims(kind) if claim.name == name]
    if is_path(name) and not candidates:
        candidates = [Claim(name, name.rpartition(":")[0], functools.partial(_at_path, name))]
    if not candidates:
        own = " Name your own as file.py:NAME or module:NAME." if "." in name else ""
        raise UserError(f"{subject} is not {NOUNS[kind]}. {suggest(name, names(kind))}{own}")
    loaded = [_attempt(claim) for claim in candidates]
    # A package that has an entry point and also calls `register` claims the name twice for one class.
    if any(other is not loaded[0] for other in loaded):
        packages = " and ".join(claim.package for claim in candidates)
        raise UserError(f"{subject} is claimed by {packages}. Uninstall one, or name the class as file.py:Class.")
    result = loaded[0]
    package = candidates[0].package
    if isinstance(result, BaseException):
        failed = UserError(f"{subject} could not be loaded from {package}: {cause(result)}")
        raise libraries.explain(result, subject) or failed from result
    if _is_function_for(result, kind):
        result = pkgutil.resolve_name(f"tunerhub.{FROM_FUNCTION[kind]}")(result)
    if not _is_of_kind(result, kind):
        raise UserError(f"{subject} is {result!r} in {package}, which doesn't subclass the base class of {kind}.")
    return result


def plugin_versions() -> dict[str, str]:
    """The installed packages that offer components."""
    return {package: version for _, package, version in _entry_points(tuple(sys.path)) if version}


def package_of(cls: type) -> str:
    """The plugin that a class comes from. For one with no entry point, its top module or its file."""
    top = cls.__module__.partition(".")[0]
    for point, package, _ in _entry_points(tuple(sys.path)):
        if point.module.partition(".")[0] == top:
            return package
    file = Path(getattr(sys.modules.get(top), "__file__", None) or top)
    return top if file.name == "__init__.py" else file.name


def _is_of_kind(cls: object, kind: str) -> TypeGuard[type[Component]]:
    return isinstance(cls, type) and issubclass(cls, Component) and getattr(cls, "kind", None) == kind


def _is_function_for(function: object, kind: str) -> bool:
    return kind in FROM_FUNCTION and callable(function) and not isinstance(function, type)


def _attempt(claim: Claim) -> object:
    try:
        return claim.load()
    except Stopped:
        raise
    except (Exception, SystemExit) as error:
        return error


@functools.lru_cache(maxsize=1)
def _entry_points(search_path: tuple[str, ...]) -> list[tuple[metadata.EntryPoint, str, str | None]]:
    """Each with its package and version. Scanning reads files, so it is repeated only when `sys.path` changes."""
    points = (point for kind in NOUNS for point in metadata.entry_points(group=f"tunerhub.{kind}"))
    return [
        (point, point.dist.name, point.dist.version) if point.dist else (point, point.module, None) for point in points
    ]


def _at_path(name: str) -> object:
    if not is_file(name):
        return pkgutil.resolve_name(name)
    file, _, class_name = name.rpartition(":")
    path = Path(file).expanduser().resolve()
    module = _import_file(path, path.read_bytes())
    if not hasattr(module, class_name):
        classes = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        raise LookupError(f"the file has no {class_name!r}. {suggest(class_name, classes)}")
    return getattr(module, class_name)


@functools.cache
def _import_file(path: Path, content: bytes) -> ModuleType:
    """Import a file once for each content it has had."""
    name = f"{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # Its neighbours can be imported, but hide nothing. Later, a folder such as `wandb` would pass for a library.
    sys.path.append(str(path.parent))
    try:
        exec(compile(content, path, "exec", dont_inherit=True), vars(module))
    finally:
        del sys.path[-1 - sys.path[::-1].index(str(path.parent))]
    return module
