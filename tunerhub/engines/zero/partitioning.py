"""What ZeRO-3 needs of a model: to be cut up as it loads, and to know who reads which weight."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from unittest import mock

from peft.utils.other import AuxiliaryTrainingWrapper
from torch import Tensor, nn
from transformers.integrations.deepspeed import HfDeepSpeedConfig, set_hf_deepspeed_config, unset_hf_deepspeed_config

from tunerhub.distributed.sharded import is_sharded, swap_weights
from tunerhub.engines.zero.library import deepspeed
from tunerhub.models import embeddings
from tunerhub.models.parts import head_modules


def known_to_transformers(config: dict[str, Any]) -> Callable[[], AbstractContextManager[None]]:
    """Gives blocks within which it is known. The setting is process-wide, and would cut up the next model loaded."""
    held = HfDeepSpeedConfig(config)  # This reads two packages' metadata, which is too slow for every pass.
    unset_hf_deepspeed_config()

    @contextmanager
    def known() -> Iterator[None]:
        set_hf_deepspeed_config(held)
        try:
            yield
        finally:
            unset_hf_deepspeed_config()

    return known


def gathering_for_dora() -> AbstractContextManager[object]:
    """DoRA starts from each weight's norm. peft's own switch for gathering also turns on code that needs CUDA."""
    return mock.patch("peft.tuners.lora.dora.gather_params_ctx", deepspeed.zero.GatheredParameters)


def gathered(parameter: Tensor) -> Tensor:
    with deepspeed.zero.GatheredParameters([parameter]):
        return parameter.detach().clone()


def keep_key_names(model: Any) -> None:
    """On saving, transformers undoes the renamings in this private list. Under ZeRO-3 it lists unused ones too."""
    conversions = getattr(model, "_weight_conversions", None) or ()
    model._weight_conversions = [conversion for conversion in conversions if conversion.was_used()]


def make_embeddings_whole(model: Any) -> None:
    """Until the engine starts, plugins and peft can then read, grow and edit their rows as in one process.

    So it is with a classifier's head, which may be new.
    """
    layers = [*embeddings.layers(model), model.get_output_embeddings(), *head_modules(model).values()]
    parts = dict.fromkeys(weight for layer in layers if layer is not None for weight in layer.parameters())
    wholes = {part: nn.Parameter(gathered(part), part.requires_grad) for part in parts if is_sharded(part)}
    swap_weights(model, wholes)


def hold_borrowed_weights(root: nn.Module, model: Any) -> None:
    """ZeRO-3 gathers a weight when its own module is called. These are read from further out."""
    holders = {module: module for module in model.modules() if isinstance(module, AuxiliaryTrainingWrapper)}
    head = model.get_output_embeddings()
    if head is not None:
        holders[head] = root
    for module, holder in holders.items():
        for parameter in module.parameters():
            deepspeed.zero.register_external_parameter(holder, parameter)


@contextmanager
def gathering_each_layer(model: nn.Module) -> Iterator[None]:
    """Lets a partitioned model run before DeepSpeed's engine has it. A layer's weights are whole while it runs."""
    layers = {layer for stack in model.modules() if isinstance(stack, nn.ModuleList) for layer in stack}
    held: list[ExitStack] = []

    def gather(module: nn.Module, inputs: object) -> None:
        absent = [weight for weight in module.parameters(recurse=module in layers) if not weight.numel()]
        held.append(ExitStack())
        held[-1].enter_context(deepspeed.zero.GatheredParameters(absent, enabled=bool(absent)))

    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(gather))
            hooks.enter_context(module.register_forward_hook(lambda *_: held.pop().close()))
        yield
