"""`unused_columns: warn`, and the names and separators by which ms-swift 4.6 reads a row."""

import re

import pytest
from row_support import assistant, row_of, shown, system, user, warnings_of
from sampled_support import grpo
from support import chat, pairs, prepared

from tunerhub import UserError
from tunerhub.testing import tiny_model

WARN = {"preprocessor.unused_columns": "warn"}
DISTILL = {"trainer": {"type": "distill", "teacher": "unused"}}
CHAT, PAIR = chat("Q", "A"), chat("Q", "A") | {"rejected_response": "B"}
ROWS = {
    "sft": ([CHAT], {}),
    "text": ([{"text": "one two"}], {}),
    "tokens": ([{"input_ids": [5, 6, 7]}], {}),
    "dpo": ([PAIR], {}),
    "reward": ([PAIR], {"trainer.type": "reward"}),
    "kto": ([CHAT | {"label": True}, chat("Q", "B") | {"label": False}], {}),
    "classify": ([chat("Q") | {"label": 1}, chat("R") | {"label": 0}], {}),
    "distill": ([chat("Q"), CHAT], DISTILL),
    "seq2seq": ([CHAT], {}),
}


def tokens(data):
    return [pairs(example.sequences) for example in data.train]


@pytest.mark.parametrize("name", ROWS)
def test_columns_that_nothing_reads_are_named_and_change_no_token(llama, name):
    model, (rows, cfg) = tiny_model("t5", "t5") if name == "seq2seq" else llama, ROWS[name]
    wider = [row | {"channel": "math", "remark": "It is hard."} for row in rows]
    with pytest.raises(UserError, match="channel"):
        prepared(model, wider, cfg)
    data = prepared(model, wider, cfg | WARN)
    assert tokens(data) == tokens(prepared(model, rows, cfg))
    assert [warning for warning in warnings_of(data) if warning.endswith("warn allows: channel, remark")]


@pytest.mark.parametrize(
    ("row", "names"),
    [
        (row_of(user("Q", loss=True), assistant("A", mood="glad", id=3)), "messages.loss, messages.mood"),
        (CHAT | {"label": True, "rating": 2, "sentiment": "negative"}, "label, rating, sentiment"),
        (CHAT | {"solution": "4"}, "solution"),
    ],
)
def test_so_are_keys_and_marks_that_find_no_fault(llama, row, names):
    data = prepared(llama, [row], WARN | {"trainer.type": "sft"})
    assert tokens(data) == tokens(prepared(llama, [CHAT])) and warnings_of(data)[0].endswith(f": {names}")


def test_a_system_message_wins_over_the_column(llama):
    row = row_of(system("Own"), user("Q"), assistant("A"))
    assert shown(llama, row | {"system": "Other"}, WARN) == shown(llama, row)


@pytest.mark.parametrize(
    ("row", "cfg", "cause"),
    [
        *((CHAT | {name: ["a.x"]}, {}, name) for name in ("videos", "audios", "images", "teacher_images")),
        (CHAT | {"objects": {"bbox": [[1, 2]]}}, {}, "objects"),
        (chat("Q") | {"objects": {"ref": ["cat"]}}, grpo(), "objects"),
        (chat("Q") | {"teacher_prompt": "Hint"}, DISTILL, "teacher_prompt"),
        (CHAT | {"teacher_prompt": "Hint"}, DISTILL, "teacher_prompt"),
        (CHAT | {"prediction": "B"}, {}, "predict --chats"),
        (PAIR | {"margin": 0.5}, {"trainer.type": "reward"}, "margin"),
        (PAIR | {"rejected_images": ["a.png"]}, {}, "rejected_images"),
        *((CHAT | {"label": value}, {"trainer.type": "sft"}, "label") for value in (False, 0, "bad", "👎")),
        *(
            (CHAT | {name: value}, {}, name)
            for name, value in [("is_correct", "false"), ("toxic", True), ("weight", 0)]
        ),
        (CHAT | {"tag": "rejected"}, {}, "tag"),
        (CHAT | {"meta": {"correct": False}}, {}, "meta"),
        (row_of(user("Q"), assistant("A", rating=-1)), {}, "rating"),
        (row_of(user("Q", video="a.mp4"), assistant("A")), {}, "video"),
        (row_of(user("Q"), assistant("A", loss_scale=2)), {}, "loss_scale"),
        ({"query": "Q", "system": "Be brief.", "label": 1}, {"trainer.type": "classify"}, "system"),
        ({"input_ids": [5, 6], "my_mask": [0, 1]}, {}, "my_mask"),
    ],
)
def test_what_changes_a_rows_meaning_or_finds_fault_still_stops_the_run(llama, row, cfg, cause):
    with pytest.raises(UserError, match=f"row 1: .*{re.escape(cause)}"):
        prepared(llama, [row], cfg | WARN)


def test_a_prompt_does_without_columns_that_look_like_its_parts(llama):
    row = chat("Q") | {"problem": "Another", "solution": "3"}
    for cfg in (grpo(), DISTILL):
        assert shown(llama, row, cfg | WARN) == ["<user\nQ>\n<assistant\n"]


@pytest.mark.parametrize(
    ("answer", "cfg"),
    [
        ({"output": "A"}, {}),
        ({"chosen": "A", "rejected": "B"}, {}),
        ({"output": "A", "rejected_response": "B"}, {"trainer.type": "reward"}),
        ({"output": "A", "label": True}, {"trainer.type": "kto"}),
        ({"output": "A", "label": "x"}, {"trainer.type": "classify"}),
        ({}, grpo()),
        ({"output": "A"}, None),
    ],
)
def test_the_separator_stands_between_an_instruction_and_its_input(llama, answer, cfg):
    model = tiny_model("t5", "t5") if cfg is None else llama
    others = [{"instruction": "R", **answer, "label": not answer["label"]}] if "label" in answer else []

    def encoded(columns, nodes):
        examples = prepared(model, [columns | answer, *others], (cfg or {}) | nodes).train
        return [example.digest() if cfg is None else pairs(example.sequences) for example in examples]

    apart = {"instruction": "one", "input": "two"}
    assert encoded(apart, {}) == encoded({"instruction": "one\n\ntwo"}, {})
    assert encoded(apart, {"preprocessor.input_separator": "\n"}) == encoded({"instruction": "one\ntwo"}, {})


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Q", "targets": "A"},
        {"problem": "Q", "answer_key": "A"},
        {"input": "Q", "output": "A", "targets": "A"},
        {"conversation": [{"human": "Q", "gpt": "A"}]},
    ],
)
def test_rarer_names_are_read(llama, row):
    assert shown(llama, row) == shown(llama, row, DISTILL) == shown(llama, CHAT)
