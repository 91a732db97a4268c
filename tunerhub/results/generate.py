"""Asking a model for an answer."""

from typing import Any

import torch

from tunerhub.errors import UserError
from tunerhub.preprocessors.base import Preprocessor
from tunerhub.preprocessors.chat import Chat


@torch.no_grad()
def answer(model: Any, preprocessor: Preprocessor, prompt: str, max_new_tokens: int) -> str:
    """The greedy answer to a user's message, asked with the template and system prompt of training."""
    if not isinstance(preprocessor, Chat):
        raise UserError("answering needs a chat template, but preprocessor.type is not chat or auto.")
    ids = torch.tensor([preprocessor.prompt_ids([{"role": "user", "content": prompt}])], device=model.device)
    output = model.generate(
        input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_new_tokens, do_sample=False
    )
    return preprocessor.tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)
