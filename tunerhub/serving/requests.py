"""What a client may ask for. A parameter is honoured, changes nothing, or is refused by name."""

import json
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from tunerhub.errors import brief, did_you_mean
from tunerhub.generation.asking import texts_in
from tunerhub.serving.failures import ApiError
from tunerhub.textfile import unique_keys

MOST_CHOICES = 128
_MOST_MESSAGES = 2048
_MOST_TOOLS = 128

# These label a request, and have no say in its answer.
_LABELS = {"user", "metadata", "safety_identifier", "prompt_cache_key", "prompt_cache_retention"}
_NEUTRAL: dict[str, list[Any]] = {
    **{name: [0] for name in ("frequency_penalty", "presence_penalty", "min_p", "top_logprobs")},
    **{name: [False] for name in ("store", "echo")},
    **{name: [1] for name in ("repetition_penalty", "best_of")},
    "top_k": [-1, 0],
    "logit_bias": [{}],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "service_tier": ["auto", "default"],
    "functions": [[]],
    "suffix": [""],
}


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _prompts(value: Any) -> Any:
    """A text, token ids, or a list of either."""
    is_single = not isinstance(value, list) or all(type(item) is int for item in value)
    prompts = [value] if is_single else value
    for prompt in prompts:
        if not (isinstance(prompt, str) or (isinstance(prompt, list) and all(type(item) is int for item in prompt))):
            raise ValueError("expected a text, token ids, or a list of either")
    return prompts


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class StreamOptions(_Strict):
    include_usage: bool | None = None
    include_obfuscation: Annotated[bool, Field(le=False)] | None = None


class Asked(_Strict):
    neutral: ClassVar[dict[str, list[Any]]] = _NEUTRAL

    model: str
    max_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Annotated[list[Annotated[str, Field(min_length=1, max_length=256)]], BeforeValidator(_listed)] = Field(
        default_factory=list, max_length=16
    )
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)

    @classmethod
    def read(cls, body: bytes) -> Self:
        given = {name: value for name, value in _json_object(body).items() if value is not None and name not in _LABELS}
        for name in [name for name in given if name not in cls.model_fields]:
            if given.pop(name) not in cls.neutral.get(name, ()):
                raise cls._unsupported(name)
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            first = error.errors()[0]
            name = ".".join(map(str, first["loc"]))
            problem = first["msg"].removeprefix("Value error, ")
            shown = "" if first["type"] == "missing" else f" = {brief(first['input'], 60)}"
            raise ApiError(f"{name}{shown}: {problem[0].lower()}{problem[1:]}.", name) from error

    @classmethod
    def _unsupported(cls, name: str) -> ApiError:
        name = name[:80]
        if name in ("functions", "function_call"):
            message = f"{name} is not supported. Send tools and tool_choice, which took its place."
        elif name in cls.neutral:
            message = f"{name} is not supported, except as {json.dumps(cls.neutral[name][0])}."
        else:
            message = f"{name} is not supported. {did_you_mean(name, cls.model_fields)}".strip()
        return ApiError(message, name, code="unsupported_parameter")


class ChatRequest(Asked):
    neutral = _NEUTRAL | {"logprobs": [False]}

    messages: list[dict[str, Any]] = Field(min_length=1, max_length=_MOST_MESSAGES)
    max_completion_tokens: int | None = Field(None, ge=1)
    tools: list[dict[str, Any]] = Field(default_factory=list, max_length=_MOST_TOOLS)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True


class TextRequest(Asked):
    prompt: Annotated[list[Any], BeforeValidator(_prompts)]
    max_tokens: int | None = Field(16, ge=1)


def _json_object(body: bytes) -> dict[str, Any]:
    try:
        given = json.loads(body, object_pairs_hook=unique_keys)
        for text in texts_in(given):
            text.encode()  # An escape may stand for half a character, which no tokenizer takes.
    except (ValueError, RecursionError) as error:
        raise ApiError(f"the body is not valid JSON in Unicode: {error}.") from error
    if not isinstance(given, dict):
        raise ApiError("the body must be a JSON object.")
    return given
