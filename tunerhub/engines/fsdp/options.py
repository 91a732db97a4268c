"""Choosing PyTorch's FSDP2 as the engine."""

from typing import Any, Literal

from pydantic import PositiveInt

from tunerhub.config.schema import Settings
from tunerhub.distributed import joining, ranks
from tunerhub.engines.base import Engine, EngineChoice
from tunerhub.engines.footprint import Sharding
from tunerhub.errors import UserError

NODE = "train.hooks.fsdp"


class Fsdp(EngineChoice):
    """PyTorch's FSDP2, which spreads the weights, the gradients and the optimizer's state over the ranks."""

    class Options(EngineChoice.Options):
        shard_over: Literal["all", "node"] | PositiveInt = "all"
        """The ranks that share one copy of the model: all, those of a node, or this many neighbours."""
        offload: bool = False
        """Keep the weights, the gradients and the optimizer's state in the host's memory, and update there."""

    options: Options

    def sharding(self, settings: Settings, ranks: int, per_node: int) -> Sharding:
        optimizer, offload = settings.train.optimizer, self.options.offload
        if not optimizer.build().elementwise:
            raise UserError(
                f"train.optimizer.type = {optimizer.name!r} looks at whole tensors or blocks of them, which FSDP cuts "
                f"up, so its updates would differ. Use adamw or sgd, or remove {NODE}."
            )
        if settings.model.device_map:
            raise UserError(f"model.device_map and {NODE} both place the weights. Set one to null.")
        if getattr(settings.tuner.options, "bits", None):
            raise quantised(f"tuner.type = {settings.tuner.name!r} quantises the base")
        wanted = self.options.shard_over
        shared_by = wanted if isinstance(wanted, int) else {"all": ranks, "node": per_node}[wanted]
        if ranks % shared_by:
            raise UserError(f"{NODE}.shard_over = {wanted!r} doesn't divide the {ranks} ranks into equal groups.")
        return Sharding(shared_by, 3, offload_optimizer=offload, offload_param=offload, by_layer=True)

    def check_model(self, config: Any, ranks: int) -> None:
        check_model(config, ranks)

    def engine(self, settings: Settings) -> Engine:
        from tunerhub.engines.fsdp.engine import FullySharded

        per_node = _ranks_per_node() if self.options.shard_over == "node" else ranks.size()
        return FullySharded(settings, self.sharding(settings, ranks.size(), per_node))


def check_model(config: Any, ranks: int) -> None:
    if getattr(config, "quantization_config", None):
        raise quantised("the model is quantised")
    skipping = _layer_drops(config.to_dict())
    if skipping and ranks > 1:
        raise UserError(
            f"the model's config has {skipping[0]}, by which each rank would skip other layers, while under "
            f"{NODE} all must call the same. Set model.config_overrides.{skipping[0]}=0."
        )


def quantised(what: str) -> UserError:
    return UserError(
        f"{what}, but {NODE} can't shard quantised weights: torch's fully_shard puts plain parameters in place of the "
        "quantising library's own, which hold the scales, and in torch 2.11 it takes no integer weights at all. Use "
        f"tuner.type=lora on an unquantised model, or remove {NODE}, so that each rank holds the quantised base."
    )


def _layer_drops(config: dict[str, Any]) -> list[str]:
    found = [key for key, value in config.items() if str(key).endswith("layerdrop") and value]
    for key, part in config.items():
        if isinstance(part, dict) and "audio" not in key:  # That tower never runs.
            found += [f"{key}.{name}" for name in _layer_drops(part)]
    return found


def _ranks_per_node() -> int:
    nodes = ranks.gather(joining.node())
    different = list(dict.fromkeys(nodes))
    each = len(nodes) // len(different)
    if nodes != [node for node in different for _ in range(each)]:
        counts = ", ".join(str(nodes.count(node)) for node in different)
        raise UserError(
            f"{NODE}.shard_over = 'node' needs as many ranks on each node, numbered node by node, but the nodes have "
            f"{counts}. Launch them so, or set it to all."
        )
    return each
