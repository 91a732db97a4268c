"""The batch, the optimizer and the schedule. ModelScope counts micro-batches and epochs, and tunerhub updates."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveInt

from tunerhub import registry
from tunerhub.compat.modelscope.leaves import Leaf, Leaves
from tunerhub.config import values
from tunerhub.config.layers import DELETED

_OPTIMIZER, _SCHEDULER = "train.optimizer", "train.lr_scheduler"
_OPTIMIZERS = {"AdamW": "adamw", "SGD": "sgd", "Adafactor": "adafactor"} | dict.fromkeys(
    ("Adadelta", "Adagrad", "Adam", "Adamax", "ASGD", "Muon", "NAdam", "RAdam", "RMSprop", "Rprop"), "torch"
)
_SCHEDULERS = {"CosineAnnealingLR": "cosine", "StepLR": "step"} | dict.fromkeys(
    (
        *("ConstantLR", "CosineAnnealingWarmRestarts", "CyclicLR", "ExponentialLR"),
        *("LinearLR", "MultiStepLR", "OneCycleLR", "PolynomialLR"),
    ),
    "torch",
)
_CURVES = {"ConstantWarmup": "constant", "LinearWarmup": "linear", "ExponentialWarmup": "exponential"}

Strategy = Literal["by_epoch", "by_step", "no"]


@dataclass(frozen=True)
class Unit:
    """What one of ModelScope's counts stands for."""

    strategy: Strategy
    accumulation: int
    because: tuple[Leaf | None, ...] = ()

    def span(self, count: int) -> int | str:
        if self.strategy == "by_epoch" and count:
            return f"{count} epochs" if count > 1 else "epoch"
        return -(-count // self.accumulation)


def unit_of(leaves: Leaves, node: str, key: str, accumulation: int) -> Unit:
    """The stronger of a strategy and the older `by_epoch` decides, where ModelScope always prefers the latter."""
    if (leaf := leaves.take(f"{node}.{key}", f"{node}.by_epoch")) and leaf.node.endswith("by_epoch"):
        return Unit("by_epoch" if leaves.read(leaf, bool, True) else "by_step", accumulation, (leaf,))
    return Unit(leaves.read(leaf, Strategy, "by_epoch"), accumulation, (leaf,))


def batch(leaves: Leaves, ranks: int) -> int:
    """Returns how many of ModelScope's iterations make an update."""
    each, times = (
        leaves.take("train.dataloader.batch_size_per_gpu"),
        leaves.take(f"{_OPTIMIZER}.options.cumulative_iters"),
    )
    accumulation = leaves.read(times, PositiveInt, 1)
    if times and not each and (own := leaves.peek("train.batch_size")):
        leaves.put("train.batch_size", leaves.read(own, PositiveInt, 16) * accumulation, own, times)
    else:
        leaves.put("train.batch_size", leaves.read(each, PositiveInt, 16) * accumulation * ranks, each, times)
    leaves.move("train.shuffle", "train.dataloader.shuffle")
    leaves.move("train.drop_last", "train.dataloader.drop_last")
    if count := leaves.read(leaf := leaves.take("train.train_iters_per_epoch"), PositiveInt):
        leaves.put("train.steps_per_epoch", Unit("by_step", accumulation).span(count), leaf)
    return accumulation


def optimizer(leaves: Leaves) -> None:
    clip = f"{_OPTIMIZER}.options.grad_clip"
    leaves.move("train.max_grad_norm", f"{clip}.max_norm", clip, "train.clip_grad")
    if (norm := leaves.take(f"{clip}.norm_type")) and leaves.read(norm, float, 2) != 2:
        leaves.refuse(norm, "can't be used: tunerhub clips by the Euclidean norm, whose norm_type is 2.")
    for key in ("warmup_steps", "warmup_ratio"):
        leaf = leaves.take(f"{_OPTIMIZER}.options.warmup.{key}")
        if (count := leaves.read(leaf, float)) or (count == 0 and key == "warmup_ratio"):
            leaves.put(f"train.{key}", count, leaf)
    first, second, epsilon = (leaves.take(f"{_OPTIMIZER}.adam_{key}") for key in ("beta1", "beta2", "epsilon"))
    name = None
    for name, named, options in _by_type(leaves, _OPTIMIZER, _OPTIMIZERS):
        if _OPTIMIZERS.get(name) == "torch":
            own = [leaf for leaf in options if _key(leaf) not in ("lr", "weight_decay")]
            _as_torch(leaves, _OPTIMIZER, name, named, own)
    if name == "AdamW":
        leaves.put(f"{_OPTIMIZER}.weight_decay", 0.01, named, weakly=True)
    home = f"{_OPTIMIZER}.arguments" if _OPTIMIZERS.get(str(name)) == "torch" else _OPTIMIZER
    leaves.put(f"{home}.betas", [leaves.read(first, float, 0.9), leaves.read(second, float, 0.999)], first, second)
    leaves.put(f"{home}.eps", leaves.read(epsilon, float, 1e-8), epsilon)


def schedule(leaves: Leaves, accumulation: int) -> None:
    unit = unit_of(leaves, f"{_SCHEDULER}.options", "lr_strategy", accumulation)
    name = None
    types = list(_by_type(leaves, _SCHEDULER, _SCHEDULERS))
    if unit.strategy == "no" and types and leaves.beats(types[-1][1], *unit.because):
        unit = Unit("by_epoch", accumulation)
    for name, named, options in types:
        if unit.strategy == "no" and name in _SCHEDULERS:
            for leaf in options:
                leaf.claimed = True
            continue
        if _SCHEDULERS.get(name) == "torch":
            _as_torch(leaves, _SCHEDULER, name, named, options)
            leaves.put(f"{_SCHEDULER}.pace", "epoch" if unit.strategy == "by_epoch" else accumulation, named)
        for leaf in options:
            if _key(leaf) == "eta_min" and name in ("cosine", "CosineAnnealingLR"):
                leaves.put(f"{_SCHEDULER}.min_lr", leaves.read(leaf, float), leaf)
            elif _key(leaf) == "T_max" and name in ("cosine", "CosineAnnealingLR"):
                leaves.put(f"{_SCHEDULER}.length", unit.span(leaves.read(leaf, PositiveInt, 1)), leaf)
            elif _key(leaf) == "step_size" and name == "StepLR":
                leaves.put(f"{_SCHEDULER}.step_size", unit.span(leaves.read(leaf, PositiveInt, 1)), leaf)
    if name in _SCHEDULERS:
        leaves.put("train.warmup_ratio", 0, named, weakly=True)
    if unit.strategy == "no":
        leaves.put(f"{_SCHEDULER}.type", "constant", *unit.because, *([named] if name in _SCHEDULERS else []))
    _warmup(leaves, unit)


def _warmup(leaves: Leaves, unit: Unit) -> None:
    node = f"{_SCHEDULER}.options.warmup"
    kind, length, start = (leaves.take(f"{node}.{key}") for key in ("type", "warmup_iters", "warmup_ratio"))
    if not (given := kind or length or start):
        return
    if not (kind and length):
        leaves.refuse(given, "needs both a type and warmup_iters under the warm-up.")
    elif (shape := _CURVES.get(str(kind.value))) is None:
        leaves.refuse(kind, f"is not one of {', '.join(_CURVES)}.")
    elif unit.strategy != "no":
        leaves.put("train.warmup_steps", unit.span(leaves.read(length, NonNegativeInt, 0)), length)
        leaves.put("train.warmup_curve", {"shape": shape, "start": start.value if start else 0.1}, kind, start)


def _by_type(leaves: Leaves, node: str, known: dict[str, str]) -> Iterator[tuple[str, Leaf, list[Leaf]]]:
    """Each type that the layers gave a node in turn, with the options that were given while it held."""
    kind = "optimizers" if node == _OPTIMIZER else "lr_schedulers"
    runs: list[tuple[str, Leaf, list[Leaf]]] = []
    for leaf in leaves.under(node):
        if leaf.node not in (node, f"{node}.type"):
            if runs and not leaf.node.startswith(f"{node}.options"):
                runs[-1][2].append(leaf)
            continue
        if not isinstance(name := leaf.value, str) or values.is_null(name):
            continue
        if name in known and name not in registry.names(kind):
            leaf.claimed = True
            leaves.put(f"{node}.type", known[name], leaf)
        elif name == "ReduceLROnPlateau":
            leaves.refuse(
                leaf, "can't be used: a schedule here depends on the step alone. early_stop follows a metric."
            )
        same = bool(runs) and runs[-1][0] == name
        runs.append((str(name), leaf, runs.pop()[2] if same else []))
    return iter(runs)


def _as_torch(leaves: Leaves, node: str, name: str, named: Leaf, options: list[Leaf]) -> None:
    causes: list[Any] = [named, *options]
    leaves.put(f"{node}.name", name, named)
    leaves.put(f"{node}.arguments", DELETED, min(causes, key=leaves.all.index))
    for leaf in options:
        leaf.claimed = True
        leaves.put(f"{node}.arguments.{_key(leaf)}", leaf.value, leaf)


def _key(leaf: Leaf) -> str:
    return leaf.node.rpartition(".")[2]
