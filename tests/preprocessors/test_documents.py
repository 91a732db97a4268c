"""Conversations under the `text` preprocessor. The texts are those that ms-swift 4.6 gave for `swift pt`."""

import pytest
from row_support import CALL, assistant, row_of, system, user, warnings_of
from support import chat, pairs, prepared

from tunerhub import UserError
from tunerhub.preprocessors.encoding import DataEncoder
from tunerhub.preprocessors.prompts import prompt_of

TEXT = {"preprocessor.type": "text", "preprocessor.input_separator": "\n"}
WARN = TEXT | {"preprocessor.unused_columns": "warn"}


@pytest.mark.parametrize(
    ("row", "text", "prompt"),
    [
        (row_of(assistant("one two")), "one two", "one two"),
        (row_of(assistant("one "), assistant("two")), "one two", "one two"),
        (row_of(system(""), assistant("one")), "one", "one"),
        (chat("one", "two"), "onetwo", "one"),
        ({"query": "one", "response": " two"}, "one two", "one"),
        ({"instruction": "one", "input": "two", "output": "three"}, "one\ntwothree", "one\ntwo"),
        ({"prompt": "one", "response": "one two"}, "one two", "one two"),
        ({"instruction": "one", "output": "two", "text": "Q one A two"}, "Q one A two", "Q one A two"),
    ],
)
def test_a_conversation_is_the_document_of_its_texts(llama, row, text, prompt):
    data = prepared(llama, [row], TEXT)
    tokenizer = data.preprocessor.tokenizer
    ids = [*tokenizer.encode(text), tokenizer.eos_token_id]
    assert pairs(data.train) == [(ids, [-100, *ids[1:]])]
    assert ["loss on both" in warning for warning in warnings_of(data)] == [True] * (text != prompt)
    assert prompt_of(DataEncoder(data.preprocessor, {}, False), row).ids == tokenizer.encode(prompt)


def test_it_is_split_and_joined_as_any_document_is(llama):
    texts = ["the quick brown fox " * 5, "one two"]
    for cfg in (TEXT, TEXT | {"preprocessor.concatenate": True}):
        rows = [row_of(assistant(text)) for text in texts], [{"text": text} for text in texts]
        found, expected = (prepared(llama, one, cfg | {"preprocessor.sequence_length": 8}).train for one in rows)
        assert pairs(found) == pairs(expected) and len(found) > 2


def test_a_system_prompt_is_left_out_only_with_a_warning(llama):
    row = row_of(system("Be brief."), assistant("one"))
    with pytest.raises(UserError, match="has a system prompt"):
        prepared(llama, [row], TEXT)
    data = prepared(llama, [row], WARN)
    assert pairs(data.train) == pairs(prepared(llama, [{"text": "one"}]).train)
    assert warnings_of(data)[0].endswith("the system prompt")


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (chat("1", "2", "3", "4"), "more turns"),
        (chat("1"), "no message of the assistant"),
        (row_of(), "no message of the assistant"),
        (row_of(assistant("1", loss=False)), "without loss"),
        (row_of(user("1"), CALL), "tools or reasoning"),
        (row_of(user("1"), assistant("2"), images=["a.png"]), "has images"),
        ({"prompt": "one", "text": "two"}, "no use for the column 'prompt'"),
    ],
)
def test_what_a_document_cannot_hold_is_refused(llama, row, cause):
    with pytest.raises(UserError, match=f"row 1: .*{cause}"):
        prepared(llama, [row | {"id": 1}], WARN)
