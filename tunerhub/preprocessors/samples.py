"""Made-up conversations of each kind, each waiting for an answer."""

from tunerhub.preprocessors.adapting import TOOL
from tunerhub.preprocessors.messages import Conversation, Message

_QUESTION: Message = {"role": "user", "content": "What is 17 × 23? Réponds en français, 谢谢。"}
_ANSWER: Message = {"role": "assistant", "content": "C'est 391."}
_WHY: Message = {"role": "user", "content": "Why?"}
_CALL = {"id": "call00001", "type": "function", "function": {"name": "look_up", "arguments": {"key": "17 × 23"}}}
_EXCHANGE: list[Message] = [
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "391", "tool_call_id": _CALL["id"]},
]

KINDS = {
    "one question": Conversation([_QUESTION]),
    "earlier turns": Conversation([_QUESTION, _ANSWER, _WHY]),
    "a system prompt": Conversation([{"role": "system", "content": "Be brief."}, _QUESTION]),
    "reasoning": Conversation([_QUESTION, _ANSWER | {"reasoning_content": "340 and 51."}, _WHY]),
    "tools": Conversation([_QUESTION], [TOOL]),
    "a call and its result": Conversation([_QUESTION, *_EXCHANGE]),
    "tools, a call and its result": Conversation([_QUESTION, *_EXCHANGE], [TOOL]),
}
