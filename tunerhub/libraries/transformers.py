"""What differs between transformers' releases."""

from typing import Any

from transformers import PreTrainedModel

# The methods of gradient checkpointing have been renamed, and the old names warn.
_CHECKPOINTING = "activation" if hasattr(PreTrainedModel, "activation_checkpointing_enable") else "gradient"


def enable_checkpointing(model: Any, options: dict[str, Any]) -> None:
    getattr(model, f"{_CHECKPOINTING}_checkpointing_enable")(options)


def disable_checkpointing(model: Any) -> None:
    getattr(model, f"{_CHECKPOINTING}_checkpointing_disable")()


def keep_soft_caps(model: Any) -> None:
    """Older releases load Gemma 2 with SDPA, which leaves out the cap on its attention scores without a word."""
    config = model.config.get_text_config()
    if getattr(config, "attn_logit_softcapping", None) and config._attn_implementation == "sdpa":
        model.set_attn_implementation("eager")
