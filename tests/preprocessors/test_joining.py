"""Messages of one role in a row. The joined texts and their loss are those that ms-swift 4.6's encoder gave."""

import pytest
from public_templates import TERMINATORS, tokenizer_for
from row_support import CALL, assistant, marked, row_of, shown, user
from sampled_support import grpo
from support import chat, pairs, prepared

from tunerhub import UserError

JOIN = {"preprocessor.repeated_roles": "join"}
ASKED = "<user\nQ>\n<assistant\n"
THOUGHT = "<think>\nHm\n</think>\n\n"


def test_by_default_they_stay_apart(llama):
    assert shown(llama, row_of(user("Q"), assistant("1"), assistant("2"))) == [f"{ASKED}«1>»\n<assistant\n«2>»\n"]


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        ([("Hel", None), ("lo", None)], "«Hello>»"),
        ([("one ", False), ("two", True)], "one« two>»"),
        ([("one\n", False), ("two", None)], "one\n«two>»"),
        ([("one", True), (" two", False)], "«one» two«>»"),
        ([("one", True), (" one", False), (" one", False), (" one", True)], "«one» one one« one>»"),
        ([("", False), ("two", True)], "«two>»"),
    ],
)
def test_answers_are_one_turn_in_which_each_keeps_its_loss(llama, answers, expected):
    row = row_of(user("Q"), *(assistant(text, loss=loss) for text, loss in answers))
    assert shown(llama, row, JOIN) == [f"{ASKED}{expected}\n"]


def test_questions_are_one_turn_and_answers_without_loss_stay_so(llama):
    row = row_of(
        user("Q"), assistant("1", loss=False), assistant("2", loss=False), user("3"), user("4"), assistant("5")
    )
    assert shown(llama, row, JOIN) == [f"{ASKED}12>\n<user\n34>\n<assistant\n«5>»\n"]


@pytest.mark.parametrize("name", TERMINATORS)
def test_every_template_writes_the_joined_text_and_only_the_marked_part_loses_its_loss(llama, public_data, name):
    row = row_of(user("Q"), assistant("@"), assistant("#", loss=False), assistant("%"))
    data = prepared(llama, [row], JOIN, tokenizer_for(name, public_data))
    [whole] = prepared(llama, [chat("Q", "@#%")], tokenizer=tokenizer_for(name, public_data)).train
    tokenizer = data.preprocessor.tokenizer
    assert marked(data.train[0], tokenizer) == marked(whole, tokenizer).replace("@#%", "@»#«%")


@pytest.mark.parametrize("first", [assistant(THOUGHT, loss=False), assistant("", reasoning="Hm", loss=False)])
def test_reasoning_may_be_context_for_its_answer(llama, public_data, first):
    row = row_of(user("Q"), first, assistant("A"))
    assert shown(llama, row, JOIN, tokenizer_for("qwen3", public_data)) == [f"{ASKED}{THOUGHT}«A>»\n"]


def test_a_call_joins_the_answers_before_it(llama):
    row = row_of(user("Q"), assistant("1", loss=False), assistant("2"), CALL)
    assert shown(llama, row, JOIN) == [f"{ASKED}1«2\n<tool_call>\n{CALL['content']}\n</tool_call>>»\n"]


def test_pairs_verdicts_and_prompts_take_the_joined_answer_as_the_last(llama):
    row, whole = row_of(user("Q"), user("?"), assistant("1"), assistant("2")), chat("Q?", "12")
    for columns, cfg in [({"rejected_response": "3"}, {}), ({"chosen": "3", "rejected": "4"}, {}), ({}, grpo())]:
        assert shown(llama, row | columns, cfg | JOIN) == shown(llama, whole | columns, cfg)
    verdicts = [{"label": True}, {"label": False}]
    joined, expected = (prepared(llama, [one | label for label in verdicts], JOIN).train for one in (row, whole))
    assert pairs(joined) == pairs(expected)


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([user("Q"), CALL, assistant("A")], "text after a call"),
        ([user("Q"), assistant("A"), assistant("B", reasoning="Hm")], "reasoning after text"),
        ([user("Q", name="Al"), user("R", name="Bo"), assistant("A")], "the names Al, Bo"),
    ],
)
def test_what_one_turn_cannot_hold_is_refused(llama, messages, cause):
    with pytest.raises(UserError, match=f"row 1: .*{cause}.*repeated_roles=keep"):
        shown(llama, row_of(*messages), JOIN)
