"""What the executor needs of an engine, and how a config names one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from tunerhub.component import Component
from tunerhub.config.schema import Settings
from tunerhub.distributed import ranks
from tunerhub.engines.footprint import Sharding
from tunerhub.engines.pieces import Piece, Stored
from tunerhub.errors import UserError, some
from tunerhub.models import placement
from tunerhub.models.placement import Placement
from tunerhub.optim import groups
from tunerhub.optim.optimizers import Optimizer
from tunerhub.tuners.base import Tuner

Value = TypeVar("Value")

FIRST_LOSS_SCALE = 2.0**16
LOSS_SCALE_PATIENCE = 2000


class Stepped(NamedTuple):
    lr: float
    grad_norm: float
    """Before clipping. If it isn't finite, nothing was updated."""


class Rates:
    """Scales the rate of each of an optimizer's groups from the one that it began with."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self._peaks = [group["lr"] for group in optimizer.param_groups]

    def set(self, factor: float) -> float:
        """Returns the first group's, which is the one that is logged."""
        for group, peak in zip(self._optimizer.param_groups, self._peaks, strict=True):
            group["lr"] = peak * factor
        return self._peaks[0] * factor


class Engine(ABC):
    """Exists before the model is loaded, so that it can decide how that happens. All ranks make the same calls."""

    name: str
    libraries: tuple[str, ...] = ()
    lockstep = False
    """Whether all ranks must also make the same number of passes."""
    holds_masters = False
    """Whether the true weights are the engine's, and the model's own only parts or rounded copies of them."""

    def __init__(self, settings: Settings, sharding: Sharding | None = None) -> None:
        self.sharding = sharding or Sharding(ranks.size())
        self._spares_norms = groups.spares_norms_and_biases(settings.train)
        self.device = placement.choose_device(settings.train.device)
        self.compute_in(placement.choose_dtype(settings.model.dtype, self.device, {}))

    def compute_in(self, dtype: torch.dtype) -> None:
        """Called again before the model loads, which may need more than the device's usual precision."""
        self.dtype = dtype
        """The precision of the computation."""
        # fp16 has too few small numbers for gradients, so they are computed at a multiple of their size.
        self.loss_scale = FIRST_LOSS_SCALE if self.dtype == torch.float16 else 1.0
        self.steps_at_scale = 0

    def load_model(self, load: Callable[[Placement], Any], where: Placement, config: Any) -> Any:
        return load(where)

    def running_as_loaded(self, model: nn.Module) -> AbstractContextManager[object]:
        """Surrounds forward passes before `prepare`, which all ranks must make alike."""
        return placement.autocast(self.device, self.dtype)

    def tuning(self) -> AbstractContextManager[object]:
        """Surrounds the tuner's work on the loaded model."""
        return nullcontext()

    def prepare(self, model: Any, tuner: Tuner, optimizer: Optimizer, max_grad_norm: float | None) -> None:
        """Take charge of the model."""
        self.model, self.tuner = model, tuner
        self.saved = tuner.state(model)
        parameters = {name: tensor for name, tensor in self.saved.items() if isinstance(tensor, nn.Parameter)}
        self.trained = {name: weight for name, weight in parameters.items() if weight.requires_grad}
        undecayed = groups.norms_and_biases(model) if self._spares_norms else set()
        self._groups = {
            name: groups.Group(tuner.rate_multiple(name), weight in undecayed) for name, weight in self.trained.items()
        }

    def build_optimizer(
        self, optimizer: Optimizer, shards: dict[str, nn.Parameter] | None = None
    ) -> torch.optim.Optimizer:
        """With a group for each rate, with and without weight decay. The first group's rate is the one that is logged.

        It updates the trained weights, or `shards` of them by the same names.
        """
        members: dict[groups.Group, list[nn.Parameter]] = {}
        for name, group in self._groups.items():
            members.setdefault(group, []).append((shards or self.trained)[name])
        return groups.build(optimizer, members)

    def call(self, work: Callable[[], Value]) -> Value:
        """Run anything that uses the model."""
        with placement.autocast(self.device, self.dtype):
            return work()

    def begin_pass(self, is_last: bool) -> None:  # noqa: B027 (most engines treat all passes alike)
        """Called before each micro-batch's forward and backward passes."""

    @abstractmethod
    def backward(self, loss: Tensor) -> None:
        """Add to the gradients."""

    @abstractmethod
    def step(self, factor: float) -> Stepped:
        """Update by the sum of all ranks' gradients, at this share of the peak rate, unless it is not finite."""

    def count_update(self) -> None:
        self.steps_at_scale += 1
        if self.dtype == torch.float16 and self.steps_at_scale >= LOSS_SCALE_PATIENCE:
            self.loss_scale *= 2
            self.steps_at_scale = 0

    def lower_loss_scale(self) -> bool:
        """After gradients overflowed: whether another try at the same update could succeed."""
        if self.loss_scale <= 1:
            return False
        self.loss_scale /= 2
        self.steps_at_scale = 0
        return True

    def whole(self, tensor: Tensor) -> Tensor:
        """One of the model's tensors with all its values, in fp32 if it trains."""
        return tensor

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Whole tensors by name, one at a time."""
        return ((name, self.whole(tensor)) for name, tensor in self.saved.items())

    def own_weights(self) -> list[Tensor]:
        """The tensors from which this rank's model reads its trained weights, or its part of them, between calls."""
        return [weight.data for weight in self.trained.values()]

    def piece(self, tensor: Tensor) -> Piece:
        """What this rank holds of one of the model's tensors: its master copy, if it has one."""
        return Piece.whole(tensor)

    def weight_pieces(self) -> dict[str, Piece]:
        return {name: self.piece(tensor) for name, tensor in self.saved.items()}

    @torch.no_grad()
    def load_weights(self, saved: Stored) -> None:
        """An engine whose model reads copies of its pieces goes on to renew those."""
        different = saved.outline.keys() ^ self.saved.keys()
        if different:
            raise UserError(f"the checkpoint and the model don't train the same weights: {some(sorted(different))}.")
        saved.fill(self.weight_pieces())
        self.forget_gradients()  # An update may have been abandoned half way.

    def forget_gradients(self) -> None:
        for parameter in self.trained.values():
            parameter.grad = None

    def optimizer_state(self) -> Iterator[tuple[str, Any]]:
        """This rank's pieces, and JSON values. A parameter's are named `parameter/key`."""
        yield "loss_scale", [self.loss_scale, self.steps_at_scale]

    def load_optimizer_state(self, saved: Stored) -> None:
        if self.dtype == torch.float16 and "loss_scale" in saved.outline:
            self.loss_scale, self.steps_at_scale = saved.outline["loss_scale"]

    def close(self) -> None:  # noqa: B027 (most engines hold nothing)
        """Let go of whatever would outlive the run."""


class EngineChoice(Component):
    """Stands under `train.hooks`, where ModelScope has it, but hears no events: it names the run's one engine."""

    kind = "hooks"

    def sharding(self, settings: Settings, ranks: int, per_node: int) -> Sharding:
        """What the engine would spread over this many ranks. `tunerhub plan` asks this, and builds no engine."""
        raise NotImplementedError

    def check_model(self, config: Any, ranks: int) -> None:
        """For `tunerhub plan`: refuse a model that the engine would, by its config."""

    def engine(self, settings: Settings) -> Engine:
        raise NotImplementedError
