"""What one rank's device holds from update to update: weights, gradients and the optimizer's state."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from tunerhub import console
from tunerhub.distributed.sharded import used_itemsize, whole_shape
from tunerhub.models import layers, quantised
from tunerhub.models.placement import Placement
from tunerhub.optim.optimizers import Optimizer
from tunerhub.tuners.base import Tuner

_FP32 = 4
# DeepSpeed's default for stage3_max_live_parameters.
_MOST_GATHERED = 10**9


@dataclass(frozen=True)
class Sharding:
    """What an engine spreads over the ranks, in ZeRO's terms."""

    ranks: int = 1
    """Those that share one copy of what is spread."""
    stage: int = 0
    offload_optimizer: bool = False
    offload_param: bool = False
    by_layer: bool = False
    """At stage 3: a layer's weights are gathered together, as by FSDP, and not each when its own module is called."""

    @property
    def splits_weights(self) -> bool:
        """Whether any pass needs the other ranks, for their parts of the weights."""
        return self.stage == 3

    @property
    def sums_each_pass(self) -> bool:
        """Whether a backward pass needs the other ranks, since gradients are summed as they come."""
        return self.stage > 0

    @property
    def needs_each_module_called(self) -> bool:
        """Whether a weight is missing to code that reads it past its module."""
        return self.splits_weights and not self.by_layer

    def rounds_weights(self, model: nn.Module, dtype: torch.dtype) -> bool:
        """The libraries' 16-bit modes round every weight, adapters too, so they serve only where the base trains."""
        is_narrow = dtype != torch.float32 if self.by_layer else dtype == torch.bfloat16
        return self.stage > 0 and is_narrow and not hasattr(model, "peft_config")


@dataclass(frozen=True)
class Footprint:
    """In bytes."""

    weights: int
    gradients: int
    optimizer: int
    to_come: int
    """How much of all that is allocated only once training starts."""
    offloaded: int = 0
    """What the host holds besides, in the device's place."""

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer


def trained_as(stored: torch.dtype, optimizer: Optimizer, computed: torch.dtype) -> torch.dtype:
    """Most updates are smaller than a 16-bit weight's last digit, so for most optimizers a trained weight is fp32."""
    return stored if optimizer.updates_bf16 and stored == computed == torch.bfloat16 else torch.float32


def placed(where: Placement, tuner: Tuner, optimizer: Optimizer) -> Placement:
    """How the base is loaded. `where` has the precision of the computation."""
    wanted = tuner.place(where)
    stays_narrow = wanted.trains_base and trained_as(where.dtype, optimizer, where.dtype) != torch.float32
    if wanted.trains_base and optimizer.updates_bf16 and not stays_narrow:
        console.note("the weights train in fp32, since the computation is not in bf16. model.dtype=bf16 halves them.")
    return replace(wanted, dtype=where.dtype) if stays_narrow else wanted


def footprint(model: Any, optimizer: Optimizer, sharding: Sharding, dtype: torch.dtype) -> Footprint:
    """For a model whose weights have the precision that they train in, whether or not they are partitioned yet."""
    if sharding.by_layer:
        return _by_layer(model, optimizer.state_bytes, sharding)
    packed, whole = stored_bytes(model)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    count = sum(whole_shape(weight).numel() for weight in trained)
    in_own_precision = sum(map(_size, trained))
    state = count * optimizer.state_bytes
    stage = sharding.stage
    if not stage:
        return Footprint(packed + whole, in_own_precision, state, in_own_precision + state)

    rounded = sharding.rounds_weights(model, dtype)
    share = 1 / sharding.ranks
    on_device = 0 if sharding.offload_optimizer else share
    fp32_shard = count * _FP32 * on_device  # Of the master weights, and of the summed gradients.
    masters = fp32_shard if rounded or stage < 3 else 0  # Stage 3 updates fp32 weights in place.
    weights = float(packed + whole)
    gathered = 0
    if stage == 3:
        weights *= 0 if sharding.offload_param else share
        # bitsandbytes holds on to each layer that it has multiplied by, until the backward pass.
        gathered = packed + _gathered(model, whole)
        gradients, at_start = fp32_shard, fp32_shard
    elif stage == 2:
        gradients, at_start = fp32_shard, 0
    elif rounded:  # Every rank has a pass's whole gradients, and their whole sums in fp32.
        gradients, at_start = in_own_precision + count * _FP32, count * _FP32
    else:
        gradients, at_start = in_own_precision + fp32_shard, 0
    to_come = gathered + gradients - at_start + state * on_device
    offloaded = (2 * count * _FP32 + state) * (share - on_device) + (packed + whole) * share * sharding.offload_param
    return Footprint(*map(int, (weights + gathered, gradients, masters + state * on_device, to_come, offloaded)))


def _by_layer(model: nn.Module, state_bytes: int, sharding: Sharding) -> Footprint:
    """Beside the shards, a pass has what is outside the layers whole, and a layer or two at a time."""
    outside = layers.weights_outside(model)
    each_layer = [list(layer.parameters()) for layer in layers.separable(model)]

    def share(weight: Tensor) -> int:
        """Ranks have whole rows, and are padded to the most. Of a stack of experts, a row is an expert."""
        return math.ceil(len(weight) / sharding.ranks) * weight.shape[1:].numel() if weight.ndim else 1

    def gathered(weights: list[nn.Parameter]) -> int:
        return sharding.ranks * sum(share(weight) * used_itemsize(weight) for weight in weights)

    def gradients(weights: list[nn.Parameter]) -> int:
        return sum(weight.numel() * used_itemsize(weight) for weight in weights if weight.requires_grad)

    def summed(weights: list[nn.Parameter]) -> int:
        return sharding.ranks * sum(share(weight) * _FP32 for weight in weights if weight.requires_grad)

    # The layer that runs, the buffer that it came in, and the next one's.
    in_use = gathered(outside) + 3 * max(map(gathered, each_layer), default=0)
    # Gradients are copied to a buffer to be summed, which lasts until the next layer's are ready.
    of_a_layer = max((gradients(layer) + summed(layer) for layer in each_layer), default=0)
    in_flight = gradients(outside) + max(of_a_layer, summed(outside))
    weights = sum(share(weight) * weight.itemsize for weight in model.parameters())
    trained = sum(share(weight) for weight in model.parameters() if weight.requires_grad)
    sums, state = trained * _FP32, trained * state_bytes
    if sharding.offload_param:
        return Footprint(in_use, in_flight, 0, in_use + in_flight, offloaded=weights + sums + state)
    return Footprint(weights + in_use, sums + in_flight, state, in_use + in_flight + sums + state)


def stored_bytes(model: nn.Module) -> tuple[int, int]:
    """The bytes of the quantised layers, and of all other weights."""
    narrow = {module: bits for module in model.modules() if (bits := quantised.bits_of(module))}
    packed = sum(quantised.weights_in(layer) * quantised.bytes_a_weight(bits) for layer, bits in narrow.items())
    others = set(model.parameters()) - {layer.get_parameter("weight") for layer in narrow}
    return int(packed), sum(map(_size, others))


def _gathered(model: Any, whole: int) -> int:
    """The head is whole throughout a pass, and the layers that ZeRO-3 expects to use again soon stay so."""
    matrix = next(model.get_input_embeddings().parameters())
    return min(whole, _size(matrix) + _MOST_GATHERED * matrix.itemsize)


def _size(tensor: Tensor) -> int:
    return whole_shape(tensor).numel() * tensor.itemsize
