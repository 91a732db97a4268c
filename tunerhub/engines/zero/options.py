"""Choosing DeepSpeed's ZeRO as the engine."""

from typing import Annotated, Any, Literal

from tunerhub import console
from tunerhub.compat.deepspeed_json import ZeroConfig
from tunerhub.component import MaybePath
from tunerhub.config.schema import Settings
from tunerhub.distributed import ranks
from tunerhub.engines.base import Engine, EngineChoice
from tunerhub.engines.footprint import Sharding
from tunerhub.engines.replicated import Replicated
from tunerhub.errors import UserError, some


class DeepSpeed(EngineChoice):
    """DeepSpeed's ZeRO, which spreads the optimizer's state, the gradients and the weights over the ranks."""

    class Options(EngineChoice.Options):
        stage: Literal[0, 1, 2, 3] = 2
        """1 partitions the optimizer's state, 2 also the gradients, and 3 also the weights. 0 is plain DDP."""
        offload_optimizer: bool = False
        """Keep the optimizer's state in the host's memory, and update there."""
        offload_param: bool = False
        """At stage 3, keep the weights there too."""
        config: Annotated[str | dict[str, Any] | None, MaybePath()] = None
        """A DeepSpeed JSON file, or its content. It sets what your config leaves unset."""

    options: Options

    def sharding(self, settings: Settings, ranks: int, per_node: int = 1) -> Sharding:
        options, optimizer = self.options, settings.train.optimizer
        for key, least in (("offload_optimizer", 1), ("offload_param", 3)):
            if getattr(options, key) and options.stage < least:
                raise UserError(f"train.hooks.deepspeed.{key} needs stage {least}, but the stage is {options.stage}.")
        if options.stage == 0:
            return Sharding(ranks)
        if not optimizer.build().elementwise:
            raise UserError(
                f"train.optimizer.type = {optimizer.name!r} looks at whole tensors or blocks of them, which ZeRO cuts "
                "up, so its updates would differ. Use adamw or sgd, or remove train.hooks.deepspeed."
            )
        return Sharding(ranks, options.stage, options.offload_optimizer, options.offload_param)

    def engine(self, settings: Settings) -> Engine:
        config = ZeroConfig(self.options.config)
        sharding = self.sharding(settings, ranks.size())
        keys = config.overruled(settings.model.dtype)
        if keys:
            console.warn(f"{config.name}: not used, because tunerhub's own config decides that: {some(keys, 8)}.")
        if not sharding.stage:
            return Replicated(settings)
        from tunerhub.engines.zero.engine import Zero  # `tunerhub config` works without DeepSpeed.

        return Zero(settings, config, sharding)
