"""Asking a model for answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import GenerationConfig

from tunerhub.errors import UserError
from tunerhub.forward import sdpa
from tunerhub.models.family import length_limit
from tunerhub.preprocessors.base import Preprocessor
from tunerhub.preprocessors.messages import Message

# All that is taken from a model's generation config. None of it changes which token is chosen.
_MODELS_OWN = (
    *("bos_token_id", "eos_token_id", "decoder_start_token_id"),
    *("use_cache", "cache_implementation", "cache_config", "transformers_version", "_from_model_config"),
)


class Prompt(NamedTuple):
    ids: Sequence[int]
    decoder: Sequence[int] = ()
    """For an encoder-decoder, what the decoder is given. `ids` then go to the encoder."""

    @property
    def continued(self) -> Sequence[int]:
        return self.decoder or self.ids


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int
    temperature: float = 0.0
    """0 is greedy."""
    top_p: float = 1.0

    def arguments(self) -> dict[str, Any]:
        """Unsets the penalties, bans, stop strings and all else that `generate` would take from the model's config."""
        unset = {key: None for key in GenerationConfig().to_dict() if key not in _MODELS_OWN}
        sampling = {"temperature": self.temperature, "top_p": self.top_p, "top_k": 0} if self.temperature else {}
        return unset | {"do_sample": bool(sampling), "num_beams": 1, "num_return_sequences": 1, **sampling}


class Reply(NamedTuple):
    text: str
    finished: bool
    """False if a limit on length ended it."""


def stop_ids(model: Any) -> list[int]:
    ids = model.generation_config.eos_token_id
    return [ids] if isinstance(ids, int) else list(ids or ())


def room(model: Any, tokenizer: Any, prompt: Prompt, wanted: int) -> int:
    """How many of the new tokens fit in the model's positions."""
    limit = length_limit(model.config, tokenizer)
    return wanted if limit is None else min(wanted, limit + 1 - len(prompt.continued))


@torch.no_grad()
@sdpa.steered()
def continuations(
    model: Any, tokenizer: Any, prompts: Sequence[Prompt], decoding: Decoding, streamer: Any = None
) -> list[list[int]]:
    """The new tokens for each prompt, up to and with the first stop token. The decoders' prompts are equally long."""
    stops = stop_ids(model)
    pad = next((token for token in (tokenizer.pad_token_id, *stops) if token is not None), 0)
    width = max(len(prompt.ids) for prompt in prompts)
    ids = torch.full((len(prompts), width), pad)
    mask = torch.zeros_like(ids)
    for row, prompt in enumerate(prompts):
        columns = slice(len(prompt.ids)) if prompt.decoder else slice(width - len(prompt.ids), width)
        ids[row, columns] = torch.tensor(prompt.ids)
        mask[row, columns] = 1
    inputs = {"input_ids": ids, "attention_mask": mask}
    if prompts[0].decoder:
        inputs["decoder_input_ids"] = torch.tensor([prompt.decoder for prompt in prompts])
    most = min(room(model, tokenizer, prompt, decoding.max_new_tokens) for prompt in prompts)
    options = decoding.arguments() | {"max_new_tokens": most, "pad_token_id": pad, "return_dict_in_generate": False}
    # The rows that pad a vocabulary stand for no token, so that ban holds.
    spare = [token for token in model.generation_config.suppress_tokens or () if token >= len(tokenizer)]
    options["suppress_tokens"] = spare or None
    output = model.generate(
        **{name: tensor.to(model.device) for name, tensor in inputs.items()}, **options, streamer=streamer
    )
    rows = output[:, len(prompts[0].decoder) or width :].tolist()
    return [_up_to_stop(row, stops) for row in rows]


def _up_to_stop(ids: list[int], stops: list[int]) -> list[int]:
    end = next((position for position, token in enumerate(ids) if token in stops), len(ids))
    return ids[: end + 1]


def reply(
    model: Any,
    preprocessor: Preprocessor,
    messages: list[Message],
    decoding: Decoding,
    show: Callable[[str], None] | None = None,
) -> Reply:
    """The next answer, asked with the template and system prompt of training. `show` gets it piece by piece."""
    tokenizer = preprocessor.tokenizer
    prompt = Prompt(preprocessor.prompt_ids(messages), preprocessor.decoder_start)
    if not prompt.ids:
        raise UserError("the prompt is empty.")
    if room(model, tokenizer, prompt, 1) < 1:
        limit = length_limit(model.config, tokenizer)
        raise UserError(f"the prompt has {len(prompt.ids):,} tokens, but the model was made for {limit:,}.")
    stops = stop_ids(model)

    def text_of(ids: list[int]) -> str:
        return preprocessor.answer_text([token for token in ids if token not in stops])

    stream = show and _Stream(text_of, show)
    [ids] = continuations(model, tokenizer, [prompt], decoding, stream)
    return Reply(text_of(ids), bool(ids) and ids[-1] in stops)


class _Stream:
    """What transformers' `generate` takes as a streamer."""

    def __init__(self, text_of: Callable[[list[int]], str], show: Callable[[str], None]) -> None:
        self.text_of, self.show = text_of, show
        self.shown = 0
        self.ids: list[int] | None = None

    def put(self, tokens: Tensor) -> None:
        self.ids = [] if self.ids is None else self.ids + tokens.flatten().tolist()  # The prompt comes first.
        # The next token may complete a character, or make the tokenizer tidy a space away.
        self._show(self.text_of(self.ids).rstrip("\ufffd '"))

    def end(self) -> None:
        self._show(self.text_of(self.ids or []))

    def _show(self, text: str) -> None:
        if len(text) > self.shown:
            self.show(text[self.shown :])
            self.shown = len(text)
