"""Which layers get an adapter."""

from collections.abc import Collection, Iterable, Sequence

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from tunerhub.distributed.sharded import whole_shape
from tunerhub.errors import UserError, suggest
from tunerhub.models import embeddings, parts
from tunerhub.models.layout import Layout

ALL_LINEAR = "all-linear"
_ROUTERS = {"gate", "router", "shared_expert_gate"}
_OF_EXPERTS = {"experts", "gate_up_proj", "gate_proj", "up_proj", "down_proj", "w1", "w2", "w3"}


def linear_layers(model: PreTrainedModel) -> list[str]:
    """The language model's linear layers: no head, router, fused experts or vision tower."""
    inside = parts.language_model(model) - {model.get_output_embeddings()}
    decoder = model.get_decoder()
    if not (model.config.is_encoder_decoder or isinstance(decoder, nn.Linear)):  # In BERT's family that is the head.
        inside &= set(decoder.modules())
    for module in model.modules():
        children = dict(module.named_children())
        if "experts" in children or "router" in children:
            inside -= {part for name in children.keys() & _ROUTERS for part in children[name].modules()}
        if "conv1d" in children and hasattr(module, "D"):  # A Mamba mixer reads these weights without calling them.
            inside -= {children.get(name) for name in ("out_proj", "dt_proj")}
    return [name for name, module in model.named_modules() if module in inside and _is_linear(module)]


def resolve(
    model: PreTrainedModel,
    wanted: Sequence[str],
    layout: Layout | None = None,
    whole: Sequence[str] = (),
    also: Collection[nn.Module] = (),
) -> list[str]:
    """peft's `target_modules` for the user's and the linear layers in `also`, less those in modules that train `whole`.

    peft itself is silent about a name that matches nothing.
    """
    names = [name for name, module in model.named_modules() if _can_adapt(module)]
    layers = linear_layers(model)
    layout = layout or Layout()
    chosen = []
    for target in layout.names(*wanted):
        matches = layers if target == ALL_LINEAR else matching(layers, target) or matching(names, target)
        if not matches:
            known = dict.fromkeys([*(name.rpartition(".")[2] for name in names), *layout.fused, ALL_LINEAR])
            hint = _hint(model, target, known)
            raise UserError(f"tuner.target_modules: {target!r} matches no layer of the model. {hint}")
        chosen += matches
    # torch's own attention reads its layer's weights without calling it.
    unread = {module.out_proj for module in also if isinstance(module, nn.MultiheadAttention)}
    linear = {module for module in also if isinstance(module, nn.Linear)} - unread
    chosen += [name for name, module in model.named_modules() if module in linear]
    left = outside(list(dict.fromkeys(chosen)), whole)
    if not left:
        raise UserError("tuner.modules_to_save holds every layer of tuner.target_modules, so no adapter is left.")
    return _shortened(model, left)


def whole_modules(model: PreTrainedModel, wanted: Sequence[str], layout: Layout) -> list[str]:
    """peft's `modules_to_save`, as whole names, since to peft `norm` would also mean `input_layernorm`.

    A classifier's head is always among them.
    """
    modules = {name: module for name, module in model.named_modules() if name and list(module.parameters())}
    chosen = set(parts.head_modules(model))
    for target in layout.names(*wanted):
        matches = matching(list(modules), target)
        if not matches:
            known = dict.fromkeys(name.rpartition(".")[2] for name in modules)
            raise UserError(f"tuner.modules_to_save: {target!r} matches no module. {suggest(target, known)}")
        for module in (modules[name] for name in matches):
            if isinstance(module, nn.ModuleList | nn.ModuleDict):
                raise UserError(f"tuner.modules_to_save: {target!r} is a list. Name its items, as in {target}.0.")
            if any(type(weight).__module__.startswith("bitsandbytes") for weight in module.parameters()):
                raise UserError(f"tuner.modules_to_save: {target!r} is quantised, so it can't train. Use lora.")
        chosen.update(matches)
    if embeddings.is_tied(model) and has_embeddings(model, chosen):  # They are one matrix, and stay one.
        chosen.update(name for name in modules if has_embeddings(model, [name]))
    return sorted(name for name in chosen if not any(name.startswith(f"{outer}.") for outer in chosen))


def unadaptable_projectors(model: PreTrainedModel) -> list[str]:
    """Gemma 3's is a bare matrix, with no layer to put an adapter on, so it trains whole."""
    projector = parts.projector(model) - {model, model.base_model}
    if any(isinstance(module, nn.Linear) for module in projector):
        return []
    return [name for name, module in model.named_modules() if module in projector and list(module.parameters())]


def has_embeddings(model: PreTrainedModel, names: Iterable[str]) -> bool:
    both = model.get_input_embeddings(), model.get_output_embeddings()
    return any(model.get_submodule(name) in both for name in names)


def matching(names: Sequence[str], target: str) -> list[str]:
    return [name for name in names if name == target or name.endswith(f".{target}")]


def outside(names: Sequence[str], modules: Sequence[str]) -> list[str]:
    return [name for name in names if not any(f".{outer}." in f".{name}." for outer in modules)]


def _hint(model: PreTrainedModel, target: str, known: Collection[str]) -> str:
    if target.rpartition(".")[2] in _OF_EXPERTS and parts.fused_experts(model):
        return "Its experts are fused, and get adapters with tuner.experts=true."
    return suggest(target, known)


def _can_adapt(module: nn.Module) -> bool:
    return _is_linear(module) or isinstance(module, nn.Embedding | nn.Conv1d)


def _is_linear(module: nn.Module) -> bool:
    """A grouped layer, as DeepSeek-V4 has, is a row of blocks that each read other inputs."""
    return isinstance(module, nn.Linear | Conv1D) and not hasattr(module, "n_groups")


def _shortened(model: PreTrainedModel, chosen: list[str]) -> list[str]:
    """`q_proj` where that means the same as all the full names. peft would also match it to fused experts."""
    everything = [name for name, _ in [*model.named_modules(), *model.named_parameters()]]
    fused = any(len(whole_shape(weight)) == 3 and "expert" in name for name, weight in model.named_parameters())
    result = []
    for short in dict.fromkeys(name.rpartition(".")[2] for name in chosen):
        full = matching(chosen, short)
        risky = fused and any("mlp" in name or "expert" in name for name in full)
        result += [short] if len(full) == len(matching(everything, short)) and not risky else full
    return result
