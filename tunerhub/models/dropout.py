"""Turning a model's dropout off, for a loss that compares its passes with others that have none."""

from torch import nn

# transformers' layers keep the rates that they give to torch's functions under such names.
_RATES = ("dropout", "pdrop", "layerdrop", "jitter_noise")


def turn_off(model: nn.Module) -> bool:
    """Whether there was any. Eval mode would do it too, but would also end gradient checkpointing."""
    had_any = False
    for module in model.modules():
        for name, value in list(vars(module).items()):
            is_rate = name == "p" if isinstance(module, nn.Dropout) else any(word in name for word in _RATES)
            if is_rate and isinstance(value, float) and value > 0:
                setattr(module, name, 0.0)
                had_any = True
    return had_any
