"""What differs between transformers' releases."""

from typing import Any

from transformers import PreTrainedModel

# The methods of gradient checkpointing have been renamed, and the old names warn.
_CHECKPOINTING = "activation" if hasattr(PreTrainedModel, "activation_checkpointing_enable") else "gradient"


def is_checkpointing(model: Any) -> bool:
    return getattr(model, f"is_{_CHECKPOINTING}_checkpointing")


def enable_checkpointing(model: Any, options: dict[str, Any]) -> None:
    getattr(model, f"{_CHECKPOINTING}_checkpointing_enable")(options)


def disable_checkpointing(model: Any) -> None:
    getattr(model, f"{_CHECKPOINTING}_checkpointing_disable")()
