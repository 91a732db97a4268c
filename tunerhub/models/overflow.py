"""Models whose activations outgrow fp16: those that are known to, and finding out of any other as it is loaded."""

import gc
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from tunerhub import console
from tunerhub.distributed import ranks
from tunerhub.errors import UserError

# Trained in bf16, and reported to overflow on some texts or all. Each stands for its variants too, as gemma3_text.
_KNOWN = (
    *("gemma2", "gemma3", "gemma3n", "gemma4", "glm4", "gpt_oss", "plamo2"),
    *("t5", "mt5", "umt5", "longt5", "t5gemma", "t5gemma2"),
)
_WIDENING = (
    "so model.dtype=auto is fp32 here. That is slower, and takes twice the memory for weights that aren't quantised."
)
_TOKENS = 48
SAMPLE = "Hello there. What is the sum of one and two?\n\nThe answer is three."
"""A text to try, where there is no data."""


def is_expected(config: Mapping[str, Any]) -> bool:
    """By a config.json. If so, a note says what follows from it."""
    for kind in (config.get("model_type"), (config.get("text_config") or {}).get("model_type")):
        if any(f"{kind}_".startswith(f"{known}_") for known in _KNOWN):
            console.note(f"{kind} models overflow in fp16, and this device has no bf16, {_WIDENING}")
            return True
    return False


def loaded_without(
    load: Callable[[torch.dtype], Any],
    dtype: torch.dtype,
    sample: Sequence[int],
    running: Callable[[Any], AbstractContextManager[object]],
    may_widen: bool,
) -> Any:
    """What `load` gives for `dtype`, or for fp32 if the model overflows on the sample's tokens. All ranks call it.

    `running` surrounds a forward pass of the model.
    """
    model = load(dtype)
    if dtype != torch.float16:
        return model
    with running(model):
        is_finite = _is_finite(model.eval(), sample)
    if all(ranks.gather(is_finite)):
        return model
    if not may_widen:
        raise UserError(
            "model.dtype comes to fp16, in which this model's output is not finite: fp16 ends at 65,504, and a model "
            "that was trained in bf16 may go beyond. Use model.dtype=bf16 where the device has it, or else fp32. "
            "A model that is passed as an object must have been loaded so too."
        )
    console.note(f"the model overflows in fp16, {_WIDENING}")
    del model
    gc.collect()  # A model holds its memory until its cycles are found.
    return load(torch.float32)


@torch.no_grad()
def _is_finite(model: Any, sample: Sequence[int]) -> bool:
    ids = torch.tensor([list(sample[:_TOKENS])], dtype=torch.int64, device=model.device)
    decoder = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    logits = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False, **decoder).logits
    return bool(logits.amax(-1).isfinite().all())  # A model may rule tokens out with -inf.
