"""What a row's other columns, and the run's options, add to its messages."""

from collections.abc import Collection
from dataclasses import replace

from tunerhub.errors import RowError
from tunerhub.preprocessors import cells, joining, pictures, variables
from tunerhub.preprocessors.keys import account
from tunerhub.preprocessors.messages import Conversation, Message, read_text

SYSTEMS = ("system", "system_prompt")


def add_system_prompt(messages: list[Message], row: cells.Columns, used: Collection[str]) -> Collection[str]:
    """Returns the columns that this accounts for."""
    options = account().options
    system = next((read_text(row[key], key) for key in SYSTEMS if key in row and key not in used), None)
    if system is None or not (system.strip() or options.empty_system == "omit"):
        return SYSTEMS
    if not any(message["role"] == "system" for message in messages[:1]):
        messages.insert(0, {"role": "system", "content": system if system.strip() else ""})
    elif system.strip() and messages[0]["content"] != system:
        if options.unused_columns == "error":
            raise RowError("the row has both a system column and a different system message")
        return ()
    return SYSTEMS


def completed(conversation: Conversation, row: cells.Columns) -> Conversation:
    """With the row's images in their places, its turns joined if that is asked for, and its template's variables."""
    messages = pictures.placed(conversation.messages, row)
    if account().options.repeated_roles == "join":
        messages = joining.joined(messages)
    return replace(conversation, messages=messages, template_kwargs=variables.of_row(row))
