"""ZeRO stages 1 to 3. DeepSpeed is driven directly, since under accelerate its backward pass also takes the step."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor, nn

from tunerhub.compat.deepspeed_json import ZeroConfig
from tunerhub.config.schema import Settings
from tunerhub.distributed import ranks
from tunerhub.distributed.sharded import is_sharded, refuse_partial_state_dict, whole_shape
from tunerhub.engines.base import Engine, Rates, Stepped, Value
from tunerhub.engines.footprint import Sharding
from tunerhub.engines.pieces import Piece, Stored
from tunerhub.engines.zero import experts, partitioning, state
from tunerhub.engines.zero.library import deepspeed, started
from tunerhub.errors import UserError, cause
from tunerhub.models.placement import Placement
from tunerhub.optim.optimizers import Optimizer
from tunerhub.tuners.base import Tuner


class _Root(nn.Module):
    """Whatever uses the model runs inside this module's forward pass, where ZeRO-3 gathers any weight that is read."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], Value]) -> tuple[Value]:
        return (work(),)


class Zero(Engine):
    libraries = ("deepspeed",)
    lockstep = holds_masters = True

    def __init__(self, settings: Settings, config: ZeroConfig, sharding: Sharding) -> None:
        super().__init__(settings, sharding)
        self.config, self.stage = config, sharding.stage
        self.offload = {"offload_optimizer": sharding.offload_optimizer, "offload_param": sharding.offload_param}
        self.name = f"ZeRO-{self.stage}"
        self.partitioned = self.stage == 3
        if settings.model.device_map:
            raise UserError("model.device_map and train.hooks.deepspeed both place the weights. Set one to null.")
        theirs = deepspeed.accelerator.get_accelerator().device_name()
        if theirs != self.device.type:
            raise UserError(f"train.device is {self.device}, but DeepSpeed uses {theirs}. DS_ACCELERATOR chooses that.")
        with started():
            try:
                deepspeed.DeepSpeedConfig(config.complete(self.stage, self.offload, hidden=64))
            except (ValidationError, ValueError, AssertionError, TypeError, deepspeed.DeepSpeedConfigError) as error:
                raise UserError(f"DeepSpeed refuses {config.name}: {_refusal(error)}.") from error

    def load_model(self, load: Callable[[Placement], Any], where: Placement, config: Any) -> Any:
        if not self.partitioned or where.quantization or getattr(config, "quantization_config", None):
            return load(where)
        dtype = torch.bfloat16 if self.dtype == torch.bfloat16 else where.dtype
        known = partitioning.known_to_transformers(self._completed(config, dtype))
        with started(), known():
            model = load(replace(where, dtype=dtype, partitioned=True))
        partitioning.keep_key_names(model)
        partitioning.make_embeddings_whole(model)
        return model

    @contextmanager
    def running_as_loaded(self, model: nn.Module) -> Iterator[None]:
        with super().running_as_loaded(model), partitioning.gathering_each_layer(model):
            yield

    def tuning(self) -> AbstractContextManager[object]:
        return partitioning.gathering_for_dora()

    def prepare(self, model: Any, tuner: Tuner, optimizer: Optimizer, max_grad_norm: float | None) -> None:
        super().prepare(model, tuner, optimizer, max_grad_norm)
        root = _Root(model)
        trained = list(self.trained.values())
        count = sum(whole_shape(parameter).numel() for parameter in trained)
        stored_as = torch.bfloat16 if self.sharding.rounds_weights(model, self.dtype) else torch.float32
        self._full_config = self._completed(model.config, stored_as, count)
        self._full_config["gradient_clipping"] = max_grad_norm or 0.0
        unrounded = state.Unrounded(self.trained if "bf16" in self._full_config else {})
        if "bf16" not in self._full_config:
            for parameter in trained:
                parameter.data = parameter.data.float()
        experts.keep_in_step(model, self.stage)
        with started():
            self.engine, self.zero, *_ = deepspeed.initialize(
                model=root, optimizer=self.build_optimizer(optimizer), config=self._full_config
            )
        if not self.partitioned:
            state.check_addresses(self.trained, self.config.name)
        unrounded.restore(self.zero)
        self._known = partitioning.known_to_transformers(self._full_config) if self.partitioned else nullcontext
        if self.partitioned:
            partitioning.hold_borrowed_weights(root, model)
            refuse_partial_state_dict(model, self.name)
        self._idle = state.IdleWeights(self.zero, self.trained)
        self._rates = Rates(self.zero.optimizer)

    def call(self, work: Callable[[], Value]) -> Value:
        # DeepSpeed turns off an autocast that surrounds it. Models ask transformers whether they must stay in step.
        with self._known():
            return self.engine(lambda: Engine.call(self, work))[0]

    def begin_pass(self, is_last: bool) -> None:
        self.engine.set_gradient_accumulation_boundary(is_last)

    def backward(self, loss: Tensor) -> None:
        if self.dtype == torch.float16:
            self.zero.override_loss_scale(self.loss_scale)
        if self.partitioned:
            experts.forget_probes(self.zero)
        self.engine.backward(loss * ranks.size())  # DeepSpeed averages over the ranks.

    def step(self, factor: float) -> Stepped:
        rate = self._rates.set(factor)
        with self._idle.held_still():
            self.engine.step()
        if not self.engine.was_step_applied():
            return Stepped(rate, math.nan)
        self.count_update()
        return Stepped(rate, float(self.engine.get_global_grad_norm()))

    def whole(self, tensor: Tensor) -> Tensor:
        if tensor.requires_grad:
            return deepspeed.utils.safe_get_full_fp32_param(tensor)
        value = partitioning.gathered(tensor) if is_sharded(tensor) else tensor
        return value.float() if self._is_rounded(value) else value

    def own_weights(self) -> list[Tensor]:
        if not self.partitioned:
            return super().own_weights()
        self.engine.empty_partition_cache()  # Whole copies would be read in place of the parts.
        self.zero.invalidate_secondary_tensor()
        return [getattr(weight, "ds_tensor", weight).data for weight in self.trained.values()]

    def piece(self, tensor: Tensor) -> Piece:
        if tensor.requires_grad:
            return state.piece(self.zero, tensor)
        own = state.of_partition(tensor, tensor.ds_tensor) if is_sharded(tensor) else Piece.whole(tensor)  # type: ignore[attr-defined]
        return replace(own, saved_as=torch.float32) if self._is_rounded(tensor) else own

    def load_weights(self, saved: Stored) -> None:
        super().load_weights(saved)
        if not self.partitioned:
            state.renew_copies(self.zero, self.trained)
            return
        for own, parameter in zip(self.own_weights(), self.trained.values(), strict=True):
            master = self.piece(parameter).values
            own[: len(master)].copy_(master)

    def optimizer_state(self) -> Iterator[tuple[str, Any]]:
        yield from super().optimizer_state()
        yield from state.pieces(self.zero, self.trained)

    def load_optimizer_state(self, saved: Stored) -> None:
        super().load_optimizer_state(saved)
        state.load(self.zero, self.trained, saved)

    def close(self) -> None:
        self.engine.destroy()

    def _is_rounded(self, frozen: Tensor) -> bool:
        """Such a tensor is saved in fp32, as it is under other engines."""
        return "bf16" in self._full_config and frozen.is_floating_point()

    def _completed(self, model_config: Any, dtype: torch.dtype, trained: float = math.inf) -> dict[str, Any]:
        hidden = getattr(model_config.get_text_config(), "hidden_size", None) or 1024
        config = self.config.complete(self.stage, self.offload, hidden, trained)
        precision = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(dtype)
        return config | ({precision: {"enabled": True}} if precision else {})


def _refusal(error: Exception) -> str:
    """On one line. pydantic gives the key on its second line, and the problem on its third, ahead of a bracket."""
    reason = " ".join(str(error).split("\n")[1:3]) if isinstance(error, ValidationError) else cause(error)
    return " ".join(reason.split(" [")[0].split())
