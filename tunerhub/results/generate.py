"""Asking a model for an answer."""

from typing import Any

import torch

from tunerhub.errors import UserError
from tunerhub.preprocessors.base import Preprocessor
from tunerhub.preprocessors.chat import Chat
from tunerhub.preprocessors.seq2seq import Seq2Seq


@torch.no_grad()
def answer(model: Any, preprocessor: Preprocessor, prompt: str, max_new_tokens: int) -> str:
    """The greedy answer to a user's message, asked with the template and system prompt of training."""
    if not isinstance(preprocessor, Chat | Seq2Seq):
        raise UserError("answering needs a way to write the prompt, but preprocessor.type is not chat or seq2seq.")
    ids = torch.tensor([preprocessor.prompt_ids([{"role": "user", "content": prompt}])], device=model.device)
    inputs, given = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, ids
    if isinstance(preprocessor, Seq2Seq):
        given = inputs["decoder_input_ids"] = ids.new_tensor([preprocessor.decoder_start])
    output = model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False, num_beams=1)
    if isinstance(preprocessor, Chat):
        return preprocessor.answer_text(output[0, given.shape[1] :].tolist())
    return preprocessor.tokenizer.decode(output[0, given.shape[1] :], skip_special_tokens=True)
