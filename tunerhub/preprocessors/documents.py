"""A row of messages, or of a prompt and its answer, as a document: its texts, with no template."""

from typing import Any, NamedTuple

from tunerhub.data.stats import Level
from tunerhub.errors import RowError
from tunerhub.preprocessors import accounting, cells, joining, keys, questions, reading, shapes, variables
from tunerhub.preprocessors.messages import Conversation, Message
from tunerhub.preprocessors.row_options import RowOptions

_ASKING = {*shapes.PROMPTS, "input"}
_JOINED = (
    "the prompt and the answer are one plain text, with nothing between them and loss on both. preprocessor.src_txt "
    "and tgt_txt can lay them out, and train only the answer"
)
_USE_CHAT = "which plain text has no place for. Set preprocessor.type=chat"


class Document(NamedTuple):
    text: str
    findings: set[tuple[Level, str]]


class Opening(NamedTuple):
    """The text for a model to go on from."""

    text: str
    is_document: bool
    unused: list[str]


def is_conversation(row: cells.Columns) -> bool:
    """A `text` beside a conversation is the document, and so is a `response` that has its prompt in it."""
    column = cells.first_of(shapes.TEXTS, row)
    if column is None:
        return not row.keys().isdisjoint((*shapes.MESSAGES, *_ASKING)) and row.nulls.isdisjoint(("text", "content"))
    if column != "response":
        return False
    others = accounting.left_out(row, [column], "a document", are_named=True)
    return not (_ASKING - {"user", "human"}).isdisjoint(others)  # Those may name the text's author.


def read(row: dict[str, Any], options: RowOptions) -> Document:
    conversation = reading.read(row, None, None, options, "all")
    turns = _turns(conversation, options)
    if not turns or turns[-1]["role"] != "assistant":
        raise RowError("the row has no message of the assistant, which is where a document's text goes")
    findings = {*conversation.findings, *variables.unread(conversation.template_kwargs)}
    if len(turns) > 1 and turns[0]["content"]:
        findings.add(("warning", _JOINED))
    if _has_system_prompt(conversation):
        findings.add(("warning", keys.not_used(["the system prompt"])))
    return Document("".join(turn["content"] for turn in turns), findings)


def opening(row: dict[str, Any], options: RowOptions) -> Opening:
    """The row's question, or the whole document where it has none."""
    asked = questions.read(row, None, None, options, "all")
    turns = [turn for turn in _turns(asked.whole, options) if turn["content"]]
    if not turns:
        raise RowError("the prompt is empty")
    unused = asked.unused + ["system"] * _has_system_prompt(asked.whole)
    return Opening(turns[0]["content"], turns[0]["role"] == "assistant", unused)


def _turns(conversation: Conversation, options: RowOptions) -> list[Message]:
    """At most a question and an answer."""
    if _has_system_prompt(conversation) and options.unused_columns == "error":
        raise RowError(f"the row has a system prompt, {_USE_CHAT}, or unused_columns=warn to train without it")
    conversation.refuse_images("plain text")
    messages = conversation.messages
    turns = joining.joined(messages[1:] if messages and messages[0]["role"] == "system" else messages)
    if conversation.tools or any(turn.keys() & {"tool_calls", "reasoning_content"} for turn in turns):
        raise RowError(f"the row has tools or reasoning, {_USE_CHAT}")
    if [turn["role"] for turn in turns] not in ([], ["user"], ["assistant"], ["user", "assistant"]):
        raise RowError(f"the row has more turns than a question and its answer, {_USE_CHAT}")
    if any(turn.keys() & {"weight", "text_weights"} for turn in turns):
        raise RowError(f"the row has an answer without loss, {_USE_CHAT}")
    return turns


def _has_system_prompt(conversation: Conversation) -> bool:
    return any(message["role"] == "system" and message["content"] for message in conversation.messages[:1])
