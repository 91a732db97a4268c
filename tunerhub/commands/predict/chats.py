"""`predict --chats`: a row as the conversation that ends in its prediction, with the columns that ms-swift writes."""

from collections.abc import Collection
from typing import Any

from tunerhub.commands.predict.predictor import PREDICTION, Outcome
from tunerhub.commands.predict.survey import Asked
from tunerhub.data.rows import column_key
from tunerhub.preprocessors.base import RowPrompt
from tunerhub.preprocessors.messages import Conversation


def as_chat(asked: Asked, outcome: Outcome, names: dict[str, str], read: Collection[str]) -> dict[str, Any]:
    """`read` are the columns that a conversation may come from. Training must find the row's own answer in none."""
    prompt = asked.prompt
    marks = {names[usual]: value for usual, value in outcome.items() if usual != PREDICTION}
    others = {name: value for name, value in asked.row.items() if column_key(name) not in read}
    if prompt is None or PREDICTION not in outcome:
        return others | {"row": asked.row} | marks
    answers = {"response": outcome[PREDICTION], "labels": next(iter(prompt.answers), asked.row.get("label"))}
    if not (prompt.messages and isinstance(outcome[PREDICTION], str)):
        return asked.row | answers | marks
    unused = {name: value for name, value in asked.row.items() if column_key(name) in prompt.unused}
    return others | unused | _conversation(prompt, outcome[PREDICTION]) | answers | marks


def _conversation(prompt: RowPrompt, answer: str) -> dict[str, Any]:
    messages = [{key: value for key, value in message.items() if key != "images"} for message in prompt.messages]
    beside = {"tools": list(prompt.tools), "images": Conversation(list(prompt.messages)).images}
    columns = {"messages": [*messages, {"role": "assistant", "content": answer}]}
    return columns | {name: value for name, value in beside.items() if value}
