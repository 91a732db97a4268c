"""What would keep a run from sampling on a vLLM server, as far as it shows before the weights load."""

import json
from typing import Any

from tunerhub.config.schema import Settings
from tunerhub.data.examples import last_answer
from tunerhub.errors import UserError, some
from tunerhub.models.family import length_limit
from tunerhub.preprocessors.base import Preprocessor
from tunerhub.preprocessors.pipeline import Data
from tunerhub.samplers.vllm_server import Failure, Server
from tunerhub.tuners.lora import Lora

COLDEST, HOTTEST = 0.01, 2.0


def cannot_take(what: str) -> UserError:
    return UserError(f"trainer.sampler.type = 'vllm' can't be used with {what}. Change that, or sample with local.")


def check_settings(settings: Settings, data: Data) -> None:
    tuner, preprocessor = settings.tuner.options, data.preprocessor
    if not isinstance(tuner, Lora.Options):
        raise cannot_take(f"tuner.type = {settings.tuner.name!r}, since the server is sent only LoRA adapters")
    for key in ("dora", "modules_to_save"):
        if getattr(tuner, key):
            raise cannot_take(f"tuner.{key}, which vLLM can't load")
    for target in tuner.target_modules:
        if target.endswith(("embed_tokens", "lm_head")):
            raise cannot_take(f"{target!r} in tuner.target_modules, whose adapter vLLM skips by default")
    new_ends = data.stats.stop_ids.difference(preprocessor.base_stop_ids)
    tokens = preprocessor.tokenizer.convert_ids_to_tokens(sorted({*preprocessor.added_ids, *new_ends}))
    if "special_tokens" in data.plugins:
        tokens += getattr(data.plugins["special_tokens"].options, "train", [])
    if tokens:
        raise cannot_take(f"trained embedding rows ({some(map(repr, tokens))}), which vLLM can't load")
    trainer: Any = settings.trainer.options
    if not COLDEST <= trainer.temperature <= HOTTEST:
        raise cannot_take(f"trainer.temperature = {trainer.temperature:g}: vLLM takes {COLDEST:g} to {HOTTEST:g}")


def check_server(server: Server, settings: Settings, data: Data) -> None:
    try:
        base = next(card for card in json.loads(server.ask("models"))["data"] if not card.get("parent"))
        _check_context(server, base["max_model_len"], settings, data)
        _check_loading(server)
        _check_log_probs(server, base["id"], settings, data)
    except Failure as error:
        raise UserError(str(error)) from None
    except (ValueError, LookupError, TypeError, AttributeError, StopIteration) as error:
        raise UserError(str(server.failure(f"does not answer as vLLM does ({error!r})."))) from None


def _check_context(server: Server, context: int, settings: Settings, data: Data) -> None:
    trainer: Any = settings.trainer.options
    longest = max(last_answer(row.labels)[0] for row in data.train)
    needed = longest + room(longest, trainer.max_new_tokens, data.preprocessor)
    if context < needed:
        raise server.failure(
            f"has a context of {context:,} tokens, but the longest prompt and its sample may have {needed:,}. "
            "Raise its --max-model-len, or lower trainer.max_new_tokens."
        )


def room(prompt_tokens: int, max_new_tokens: int, preprocessor: Preprocessor) -> int:
    """How many tokens a sample may have. vLLM counts the last one against the model's positions too."""
    limit = length_limit(preprocessor.model_config, preprocessor.tokenizer)
    return max(1, min(max_new_tokens, limit - prompt_tokens)) if limit else max_new_tokens


def _check_loading(server: Server) -> None:
    try:
        server.ask("load_lora_adapter", {"lora_name": "", "lora_path": ""})  # Where the route exists, this is a 400.
    except Failure as error:
        if error.status == 404:
            flags = "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 and --enable-lora"
            raise server.failure(f"has no /v1/load_lora_adapter. Start it with {flags}.") from None
        if error.status != 400:
            raise


def _check_log_probs(server: Server, model: str, settings: Settings, data: Data) -> None:
    """By default vLLM gives them at a temperature of 1, whatever the token was drawn at."""
    nonsense = [len(data.preprocessor.tokenizer) // part for part in (2, 3, 5)]  # No model is sure what follows.
    request = {"model": model, "prompt": nonsense, "max_tokens": 1, "logprobs": 1, "top_k": 0, "top_p": 1, "min_p": 0}
    replies = [json.loads(server.ask("completions", request | {"temperature": each})) for each in (COLDEST, HOTTEST)]
    cold, hot = (max(reply["choices"][0]["logprobs"]["top_logprobs"][0].values()) for reply in replies)
    trainer: Any = settings.trainer.options
    if cold > 1e-3 or (trainer.temperature != 1 and cold - hot < 0.5):
        raise server.failure(
            f"does not give the log-probabilities that it samples with at trainer.temperature = "
            f"{trainer.temperature:g}. Start it with --logprobs-mode processed_logprobs."
        )
