"""Telling quantised layers from others, and what they store, without importing bitsandbytes."""

from torch import nn

from tunerhub.errors import UserError

_BITS = {"Linear4bit": 4, "Linear8bitLt": 8}
_SKETCHED = "sketched_bits"


def bits_of(module: nn.Module) -> int | None:
    return _BITS.get(type(module).__name__) or vars(module).get(_SKETCHED)


def protect_four_bits(model: nn.Module) -> None:
    """On CPUs with AVX-512's bf16, a pass in eval mode would repack the weights, and all else then misread them."""
    for module in model.modules():
        if bits_of(module) != 4:
            continue
        if getattr(getattr(module.weight, "quant_state", None), "packing_format_for_cpu", False):
            raise UserError(
                "the 4-bit model that was passed has already run in eval mode, and on this CPU bitsandbytes then "
                "repacks its weights for inference alone. Load it anew, and pass it before you run it."
            )
        vars(module)["support_avx512bf16_for_cpu"] = False


def sketch(layer: nn.Module, bits: int) -> None:
    """Let a layer without weights stand for a quantised one."""
    setattr(layer, _SKETCHED, bits)


def bytes_a_weight(bits: int) -> float:
    """NF4 has a byte of scale for 64 weights, and four more for 256 of those. int8's one scale a row is negligible."""
    return 1 / 2 + 1 / 64 + 4 / 64 / 256 if bits == 4 else bits / 8


def weights_in(layer: nn.Module) -> int:
    """Two 4-bit weights share a byte, so the tensor's own size doesn't tell."""
    sides = vars(layer)
    return sides["in_features"] * sides["out_features"] if "in_features" in sides else sides["nx"] * sides["nf"]
