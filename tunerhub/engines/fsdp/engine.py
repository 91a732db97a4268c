"""FSDP2, on `fully_shard` directly. Each layer is a unit, and all that is outside the layers is one more."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from tunerhub.config.schema import Settings
from tunerhub.distributed import ranks
from tunerhub.distributed.sharded import is_sharded, note_gathered_as, refuse_partial_state_dict
from tunerhub.engines import pieces
from tunerhub.engines.base import Engine, Rates, Stepped, Value
from tunerhub.engines.footprint import Sharding
from tunerhub.engines.fsdp import in_step, loading, state
from tunerhub.engines.fsdp.mesh import Mesh
from tunerhub.engines.fsdp.options import NODE, check_model, quantised
from tunerhub.engines.pieces import Piece, Stored
from tunerhub.errors import UserError, some
from tunerhub.models import layers, parts
from tunerhub.models.placement import Placement
from tunerhub.optim.optimizers import Optimizer
from tunerhub.tuners.base import Tuner


class _Root(nn.Module):
    """Whatever uses the model runs inside this module's forward pass, in which the embeddings and head are whole."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], Value]) -> tuple[Value | None, BaseException | None]:
        try:
            return work(), None
        except BaseException as error:  # Raised through FSDP's hooks, it would leave them in the middle of a pass.
            return None, error


class FullySharded(Engine):
    """Between calls, and after a backward pass, all of the model's weights are shards."""

    name = "FSDP"
    lockstep = holds_masters = True

    def __init__(self, settings: Settings, sharding: Sharding) -> None:
        super().__init__(settings, sharding)
        self.mesh = Mesh(self.device, sharding.ranks)
        self._trains_base = self._awaits_backward = False

    def load_model(self, load: Callable[[Placement], Any], where: Placement, config: Any) -> Any:
        check_model(config, ranks.size())
        if where.quantization:
            raise quantised("the tuner quantises the base")
        self._trains_base = where.trains_base
        return loading.load_deferred(load, where)

    @contextmanager
    def running_as_loaded(self, model: nn.Module) -> Iterator[None]:
        rounded = self.dtype if self._trains_base else None
        gathering = loading.gathering_each_layer(model, self.mesh, self.sharding.offload_param, rounded)
        with super().running_as_loaded(model), gathering:
            yield

    def prepare(self, model: Any, tuner: Tuner, optimizer: Optimizer, max_grad_norm: float | None) -> None:
        self._shard(model)
        super().prepare(model, tuner, optimizer, max_grad_norm)
        refuse_partial_state_dict(model, self.name)
        # The optimizer works on plain tensors, so it needs to know nothing of shards.
        self._shards = {name: nn.Parameter(_own(weight)) for name, weight in self.trained.items()}
        self.optimizer = self.build_optimizer(optimizer, self._shards)
        self.max_grad_norm = max_grad_norm
        self._rates = Rates(self.optimizer)
        in_blocks = {weight for block in parts.expert_blocks(model) for weight in block.parameters()}
        self._experts = {name for name, weight in self.trained.items() if weight in in_blocks}
        self._same_gradients = in_step.SameGradients(self._units) if ranks.size() > 1 else None
        in_step.differentiate_text_as_images(model)

    def call(self, work: Callable[[], Value]) -> Value:
        value, error = self._root(lambda: Engine.call(self, work))
        if error or not self._awaits_backward:
            self._release()
        if error:
            raise error
        return value

    def begin_pass(self, is_last: bool) -> None:
        self._awaits_backward = True

    def backward(self, loss: Tensor) -> None:
        if self._same_gradients:
            self._same_gradients.before_backward(loss)
        try:
            (loss * self.loss_scale).backward()
        finally:
            self._release()

    def step(self, factor: float) -> Stepped:
        for name, shard in self._shards.items():
            summed = self.trained[name].grad
            if summed is not None:
                shard.grad = _own(summed)
            elif name in self._experts:  # As under the other engines, an expert that got no token has a zero.
                shard.grad = torch.zeros_like(shard)
        gradients = [shard.grad for shard in self._shards.values() if shard.grad is not None]
        if self.loss_scale != 1 and gradients:
            torch._foreach_div_(gradients, self.loss_scale)
        own_norm = float(nn.utils.get_total_norm(gradients))
        norm = math.hypot(*ranks.gather(own_norm)[: self.sharding.ranks])  # Of one copy.
        rate = self._rates.set(factor)
        if math.isfinite(norm):
            if self.max_grad_norm is not None:
                nn.utils.clip_grads_with_norm_(self._shards.values(), self.max_grad_norm, torch.tensor(norm))
            self.optimizer.step()
            self.count_update()
        self.forget_gradients()
        return Stepped(rate, norm)

    def forget_gradients(self) -> None:
        super().forget_gradients()
        self.optimizer.zero_grad()

    def whole(self, tensor: Tensor) -> Tensor:
        return self.mesh.joined(_own(tensor), tensor.shape) if is_sharded(tensor) else tensor

    def own_weights(self) -> list[Tensor]:
        return [shard.data for shard in self._shards.values()]

    def piece(self, tensor: Tensor) -> Piece:
        if not is_sharded(tensor):
            return Piece.whole(tensor)
        return Piece(tensor.shape, self.mesh.own_rows(len(tensor)).start * tensor.shape[1:].numel(), _own(tensor))

    def optimizer_state(self) -> Iterator[tuple[str, Any]]:
        yield from super().optimizer_state()
        yield from state.in_whole(pieces.of_optimizer(self.optimizer, self._shards, Piece.whole), self.weight_pieces())

    def load_optimizer_state(self, saved: Stored) -> None:
        super().load_optimizer_state(saved)
        pieces.load_optimizer(self.optimizer, self._shards, Piece.whole, state.OwnRows(saved, self.weight_pieces()))

    def _shard(self, model: Any) -> None:
        check_model(model.config, ranks.size())  # It may have been passed as an object.
        scalars = [name for name, weight in model.named_parameters() if not weight.ndim and weight.requires_grad]
        if scalars:
            raise UserError(f"{NODE} can't train {some(scalars)}: torch's fully_shard takes no scalar parameters.")
        rounded = self.dtype if self.sharding.rounds_weights(model, self.dtype) else None
        precision = MixedPrecisionPolicy(rounded, reduce_dtype=torch.float32, cast_forward_inputs=False)
        offload = OffloadPolicy()
        if self.sharding.offload_param:
            offload = CPUOffloadPolicy(pin_memory=self.device.type != "cpu")
        # It would matter if such an output were changed in place. T5's position bias is one, and so may a loss be.
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")
        self._root = cast(Any, _Root(model))  # fully_shard adds methods to its class.
        self._units: list[Any] = [*layers.separable(model), self._root]
        loading.move_buffers(model, self.device)
        for unit in self._units:
            loading.make_ready(unit, [weight for weight in unit.parameters() if not is_sharded(weight)], self.device)
            sharded = fully_shard(
                unit,
                mesh=self.mesh.for_torch,
                reshard_after_forward=unit is not self._root,
                mp_policy=precision,
                offload_policy=offload,
                ignored_params={weight for weight in unit.parameters() if not weight.ndim},
            )
            sharded.set_gradient_divide_factor(1.0)  # The ranks' gradients are summed, not averaged.
            sharded.set_force_sum_reduction_for_comms(True)
        # The probe makes a backward pass within a call, and goes on using the model.
        self._root.set_reshard_after_backward(False, recurse=False)
        self.call(lambda: None)  # FSDP settles where the shards lie as it first runs.
        if rounded:
            note_gathered_as(model, rounded)

    def _release(self) -> None:
        """A layer too is still whole if it has raised an error."""
        self._awaits_backward = False
        for unit in self._units:
            unit.reshard()


def _own(tensor: Any) -> Tensor:
    """This rank's rows of a sharded tensor, in their own memory."""
    return tensor.detach().to_local()
