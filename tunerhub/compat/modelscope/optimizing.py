"""The batch, the optimizer and the schedule. ModelScope counts micro-batches and epochs, and tunerhub updates."""

from dataclasses import dataclass
from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from tunerhub import registry
from tunerhub.compat.modelscope.leaves import Leaf, Leaves
from tunerhub.config import values
from tunerhub.config.layers import DELETED

_OPTIMIZER = "train.optimizer"
_SCHEDULER = "train.lr_scheduler"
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
        return -(-count // self.accumulation)  # Rounds up. A bundle's count may be too large for a float.


def unit_of(leaves: Leaves, node: str, key: str, accumulation: int) -> Unit:
    """The stronger of a strategy and the older `by_epoch` decides, where ModelScope always prefers the latter."""
    leaf = leaves.take(f"{node}.{key}", f"{node}.by_epoch")
    if leaf and leaf.node.endswith("by_epoch"):
        return Unit("by_epoch" if leaves.read(leaf, bool, True) else "by_step", accumulation, (leaf,))
    return Unit(leaves.read(leaf, Strategy, "by_epoch"), accumulation, (leaf,))


def move_iterations(leaves: Leaves, new: str, old: str, accumulation: int) -> None:
    """Move a count of ModelScope's iterations to a node that counts updates."""
    leaf = leaves.take(old)
    count = leaves.read(leaf, PositiveInt)
    if count:
        leaves.put(new, Unit("by_step", accumulation).span(count), leaf)


def batch(leaves: Leaves, ranks: int) -> int:
    """Returns how many of ModelScope's iterations make an update."""
    per_gpu = leaves.take("train.dataloader.batch_size_per_gpu")
    iterations = leaves.take(f"{_OPTIMIZER}.options.cumulative_iters")
    total = leaves.peek("train.batch_size") if iterations and not per_gpu else None
    accumulation = leaves.read(iterations, PositiveInt, 1)
    if total:
        leaves.put("train.batch_size", leaves.read(total, PositiveInt, 16) * accumulation, total, iterations)
    else:
        size = leaves.read(per_gpu, PositiveInt, 16) * accumulation * ranks
        leaves.put("train.batch_size", size, per_gpu, iterations)
    leaves.move("train.shuffle", "train.dataloader.shuffle")
    leaves.move("train.drop_last", "train.dataloader.drop_last")
    move_iterations(leaves, "train.steps_per_epoch", "train.train_iters_per_epoch", accumulation)
    return accumulation


def optimizer(leaves: Leaves) -> None:
    clip = f"{_OPTIMIZER}.options.grad_clip"
    leaves.move("train.max_grad_norm", f"{clip}.max_norm", clip, "train.clip_grad")
    norm = leaves.take(f"{clip}.norm_type")
    if norm and leaves.read(norm, float, 2) != 2:
        leaves.refuse(norm, "can't be used: tunerhub clips by the Euclidean norm, whose norm_type is 2.")
    for key in ("warmup_steps", "warmup_ratio"):
        leaf = leaves.take(f"{_OPTIMIZER}.options.warmup.{key}")
        count = leaves.read(leaf, float)
        if count or (count == 0 and key == "warmup_ratio"):
            leaves.put(f"train.{key}", count, leaf)
    first, second, epsilon = (leaves.take(f"{_OPTIMIZER}.adam_{key}") for key in ("beta1", "beta2", "epsilon"))
    name = None
    for name, named, options in _by_type(leaves, _OPTIMIZER, _OPTIMIZERS):
        if _OPTIMIZERS.get(name) == "torch":
            arguments = [leaf for leaf in options if _key(leaf) not in ("lr", "weight_decay")]
            _as_torch(leaves, _OPTIMIZER, name, named, arguments)
    if name == "AdamW":
        leaves.put(f"{_OPTIMIZER}.weight_decay", 0.01, named, weakly=True)
    home = f"{_OPTIMIZER}.arguments" if _OPTIMIZERS.get(str(name)) == "torch" else _OPTIMIZER
    leaves.put(f"{home}.betas", [leaves.read(first, float, 0.9), leaves.read(second, float, 0.999)], first, second)
    leaves.put(f"{home}.eps", leaves.read(epsilon, float, 1e-8), epsilon)


def schedule(leaves: Leaves, accumulation: int) -> None:
    unit = unit_of(leaves, f"{_SCHEDULER}.options", "lr_strategy", accumulation)
    name = None
    types = _by_type(leaves, _SCHEDULER, _SCHEDULERS)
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
        leaves.put(f"{_SCHEDULER}.type", "constant", *unit.because, named if name in _SCHEDULERS else None)
    _warmup(leaves, unit)


def _warmup(leaves: Leaves, unit: Unit) -> None:
    node = f"{_SCHEDULER}.options.warmup"
    kind, length, start = (leaves.take(f"{node}.{key}") for key in ("type", "warmup_iters", "warmup_ratio"))
    given = kind or length or start
    if not given:
        return
    if not (kind and length):
        leaves.refuse(given, "needs both a type and warmup_iters under the warm-up.")
    elif str(kind.value) not in _CURVES:
        leaves.refuse(kind, f"is not one of {', '.join(_CURVES)}.")
    elif unit.strategy != "no":
        leaves.put("train.warmup_steps", unit.span(leaves.read(length, NonNegativeInt, 0)), length)
        curve = {"shape": _CURVES[str(kind.value)], "start": start.value if start else 0.1}
        leaves.put("train.warmup_curve", curve, kind, start)


def _by_type(leaves: Leaves, node: str, known: dict[str, str]) -> list[tuple[str, Leaf, list[Leaf]]]:
    """Each type that the layers gave a node in turn, with the options that were given while it held."""
    kind = "optimizers" if node == _OPTIMIZER else "lr_schedulers"
    types: list[tuple[str, Leaf, list[Leaf]]] = []
    options: list[Leaf] = []
    for leaf in leaves.under(node):
        if leaf.node not in (node, f"{node}.type"):
            if not leaf.node.startswith(f"{node}.options"):
                options.append(leaf)
            continue
        name = leaf.value
        if not isinstance(name, str) or values.is_null(name):
            continue
        if name in known and name not in registry.names(kind):
            leaf.claimed = True
            leaves.put(f"{node}.type", known[name], leaf)
        elif name == "ReduceLROnPlateau":
            leaves.refuse(
                leaf, "can't be used: a schedule here depends on the step alone. early_stop follows a metric."
            )
        if types and types[-1][0] == name:  # Naming a type again keeps its options.
            types.pop()
        else:
            options = []
        types.append((str(name), leaf, options))
    return types


def _as_torch(leaves: Leaves, node: str, name: str, named: Leaf, options: list[Leaf]) -> None:
    leaves.put(f"{node}.name", name, named)
    leaves.put(f"{node}.arguments", DELETED, min([named, *options], key=leaves.all.index))
    for leaf in options:
        leaf.claimed = True
        leaves.put(f"{node}.arguments.{_key(leaf)}", leaf.value, leaf)


def _key(leaf: Leaf) -> str:
    return leaf.node.rpartition(".")[2]
