"""A job's progress in OpenAI's shapes, whole or as server-sent events. Both are made of the same parts."""

import json
import secrets
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any

from tunerhub.generation.reading import Part
from tunerhub.generation.replies import Reply
from tunerhub.preprocessors.calls import Call
from tunerhub.preprocessors.cells import as_json
from tunerhub.serving.failures import ApiError
from tunerhub.serving.worker import Job, Progress

Json = dict[str, Any]


class TextResponse:
    prefix, kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, job: Job) -> None:
        self.job, self.choices = job, job.order.choices
        name = job.order.model.name
        self._head = {"id": f"{self.prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": name}

    async def whole(self) -> Json:
        parts: list[list[Part]] = [[] for _ in self.choices]
        async for progress in self.job.progress():
            parts[progress.choice] += progress.parts
        choices = [
            _choice(number, self._answer(Reply.of(parts[number])), choice.finish_reason)
            for number, choice in enumerate(self.choices)
        ]
        return self._head | {"object": self.kind, "choices": choices, "usage": self._usage()}

    async def events(self, with_usage: bool) -> AsyncIterator[str]:
        head: Json = self._head | {"object": self.chunk_kind} | ({"usage": None} if with_usage else {})
        for choice in self._openings():
            yield _event(head | {"choices": [choice]})
        try:
            async for progress in self.job.progress():
                for choice in self._pieces(progress):
                    yield _event(head | {"choices": [choice]})
        except ApiError as error:
            yield _event(error.body())
            return
        if with_usage:
            yield _event(head | {"choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    def _usage(self) -> Json:
        prompt, completion = self.job.order.prompt_tokens, sum(len(choice.sample.ids) for choice in self.choices)
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}

    def _answer(self, reply: Reply) -> Json:
        return {"text": reply.content}

    def _openings(self) -> list[Json]:
        return []

    def _pieces(self, progress: Progress) -> Iterator[Json]:
        yield _choice(progress.choice, self._answer(Reply.of(progress.parts)), progress.finish_reason)


class ChatResponse(TextResponse):
    prefix, kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _answer(self, reply: Reply) -> Json:
        message = reply.as_message() | {"refusal": None}
        if reply.tool_calls:
            message |= {"content": reply.content or None, "tool_calls": list(map(_call, reply.tool_calls))}
        return {"message": message}

    def _openings(self) -> list[Json]:
        return [_choice(number, {"delta": {"role": "assistant", "content": ""}}) for number in range(len(self.choices))]

    def _pieces(self, progress: Progress) -> Iterator[Json]:
        reply = Reply.of(progress.parts)
        # A choice's calls all come with its last token, so their numbers here are those in the message.
        calls = [{"index": number} | _call(call) for number, call in enumerate(reply.tool_calls)]
        for key, value in {"reasoning_content": reply.reasoning, "content": reply.content, "tool_calls": calls}.items():
            if value:
                yield _choice(progress.choice, {"delta": {key: value}})
        if progress.finish_reason:
            yield _choice(progress.choice, {"delta": {}}, progress.finish_reason)


def _choice(number: int, body: Json, finish_reason: str | None = None) -> Json:
    return {"index": number, **body, "logprobs": None, "finish_reason": finish_reason}


def _call(call: Call) -> Json:
    function = {"name": call["function"]["name"], "arguments": as_json(call["function"]["arguments"])}
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}


def _event(value: Json) -> str:
    return f"data: {json.dumps(value)}\n\n"
