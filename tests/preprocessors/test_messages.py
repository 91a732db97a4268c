"""Flags of loss, joined turns, and which call a result answers."""

import json
from itertools import permutations

import pytest
from support import chat, pairs, prepared, trained_runs

from tunerhub import RowError
from tunerhub.preprocessors.calls import read_tools
from tunerhub.preprocessors.messages import read_messages

U, A = chat("Q", "A")["messages"]
LOOK = {"role": "assistant", "content": "Look."}


def call(name, **keys):
    return {**keys, "type": "function", "function": {"name": name, "arguments": {"x": 1}}}


def calling(*calls, **keys):
    return {"role": "assistant", "content": "", "tool_calls": list(calls), **keys}


def call_message(name, **keys):
    return {"role": "tool_call", "content": json.dumps({"name": name, "arguments": {"x": 1}}), **keys}


def result(text, **keys):
    return {"role": "tool", "content": text, **keys}


def read(*messages):
    found = read_messages(list(messages), "messages")
    assert read_messages(found, "messages") == found  # A pair's prompt is read twice.
    return found


@pytest.mark.parametrize("flag", ["weight", "loss", "loss_weight", "train", "loss_mask", "loss_scale", "lossMask"])
def test_an_answer_has_no_loss_if_any_flag_says_so(flag):
    for off, on in ((0, 1), (0.0, 1.0), (False, True), ("0", "1"), ("false", "True")):
        assert read(U | {flag: off}, A | {flag: off}, U, A | {flag: on}) == [U, A | {"weight": 0}, U, A]
    assert read(U, A | {"weight": 1, "loss": True} | {flag: 0}) == [U, A | {"weight": 0}]


@pytest.mark.parametrize("flag", ["loss_mask", "loss_scale"])
def test_a_masked_answer_is_not_trained(llama, flag):
    data = prepared(llama, [{"messages": [U, {"role": "assistant", "content": "BAD", flag: 0}, U, A]}])
    assert trained_runs(data.train[0], data.preprocessor.tokenizer) == ["A<|im_end|>"]


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([U, A | {"loss_scale": 2}], "message 2 has the loss_scale 2; expected 0 or 1"),
        ([U, A | {"loss_mask": [1, 0]}], r"the loss_mask \[1, 0\]; expected 0 or 1"),
        ([U, A | {"loss_scale": "last_round"}], "expected 0 or 1"),
        ([U, calling(call("f", weight=0.5))], "the tool call of message 2 has the weight 0.5"),
        ([U | {"loss_mask": 1}, A], "message 1 has the loss_mask 1, but only the assistant's"),
        (
            [U, A | {"content": [{"type": "text", "text": "a", "train": False}, {"type": "text", "text": "b"}]}],
            "only some of the text and reasoning of message 2 has loss",
        ),
    ],
)
def test_a_weight_that_cannot_be_honoured_is_refused(messages, cause):
    with pytest.raises(RowError, match=cause):
        read(*messages)


@pytest.mark.parametrize(
    ("given", "joined"),
    [
        ([LOOK, call_message("f")], calling(call("f")) | LOOK),
        ([LOOK, call_message("f", loss=False)], calling(call("f", weight=0)) | LOOK),
        ([LOOK | {"loss": False}, call_message("f")], calling(call("f"), text_weight=0) | LOOK),
        ([LOOK | {"loss": False}, call_message("f", loss=False)], calling(call("f"), weight=0) | LOOK),
        ([call_message("f", loss=False), call_message("g")], calling(call("f", weight=0), call("g"))),
        ([call_message("f"), call_message("g", loss=False)], calling(call("f"), call("g", weight=0))),
        ([call_message("f", loss=False)], calling(call("f"), weight=0)),
        ([calling(call("f"), weight=0), call_message("g")], calling(call("f", weight=0), call("g"))),
        ([LOOK | {"content": "", "loss": False}, call_message("f")], calling(call("f"))),
        ([LOOK | {"content": ""}, call_message("f", loss=False)], calling(call("f"), weight=0)),
        (
            [
                LOOK
                | {
                    "content": [
                        {"type": "text", "text": "Look.", "loss": 0},
                        {"type": "tool_call", **call("f")["function"]},
                    ]
                }
            ],
            calling(call("f"), text_weight=0) | LOOK,
        ),
    ],
)
def test_each_part_of_a_joined_turn_keeps_its_own_flag(given, joined):
    assert read(U, *given) == [U, joined]


def test_results_are_put_in_the_order_of_their_calls(llama):
    asked = calling(*(call("f", id=name) for name in "abc"))
    results = [result(name.upper(), tool_call_id=name) for name in "abc"]
    for shuffled in permutations(results):
        assert read(U, asked, *shuffled, A) == [U, asked, *results, A]
    data = prepared(llama, [{"messages": [U, asked, *results[::-1], A]}])
    text = data.preprocessor.tokenizer.decode(data.train[0].input_ids)
    assert text.index("\nA\n") < text.index("\nB\n") < text.index("\nC\n")


FG = calling(call("f", id="a"), call("g", id="b"))


@pytest.mark.parametrize(
    ("asked", "second", "first"),
    [
        ([FG], {"tool_call_id": "b"}, {}),
        ([FG], {}, {"tool_call_id": "a"}),
        ([FG], {"toolCallId": "b"}, {"call_id": "a"}),
        ([FG], {"id": "b"}, {"id": "a"}),
        ([FG], {"tool_call_ids": ["b"]}, {"tool_call_ids": ["a"]}),
        ([FG], {"name": "g"}, {"name": "f"}),
        ([calling(call("f"), call("g"))], {"tool_name": "g"}, {"tool_name": "f"}),
        ([calling(call("f", id="a")), calling(call("g", id="b"))], {"tool_call_id": "b"}, {"tool_call_id": "a"}),
        ([call_message("f", id="a"), call_message("f", tool_call_id="b")], {"tool_call_id": "b"}, {"id": "a"}),
    ],
)
def test_whatever_tells_a_results_call_is_used(asked, second, first):
    found = read(U, *asked, result("2", **second), result("1", **first), A)
    assert [message["content"] for message in found[-3:]] == ["1", "2", "A"]


@pytest.mark.parametrize(
    "messages",
    [
        [FG, result("1"), result("2")],
        [FG, result("both")],
        [FG, result("1", tool_call_id="a"), LOOK, result("2", tool_call_id="b")],
        [calling(call("f"), call("g")), result("1", tool_call_id="z"), result("2", tool_call_id="y")],
        [calling(call("f", id="0"), call("g", id="0")), result("1", tool_call_id="0"), result("2", tool_call_id="0")],
        [calling(call("f", id="a")), result("1", tool_call_id="a"), result("more", tool_call_id="a")],
        [LOOK, result("1", tool_call_id="z")],
    ],
)
def test_results_stay_in_the_files_order_where_nothing_says_otherwise(messages):
    assert read(U, *messages, A) == [U, *messages, A]


@pytest.mark.parametrize(
    ("ids", "cause"),
    [
        ("az", "message 4 answers the call 'z', but the calls before it are 'a', 'b'"),
        ("aa", "message 4 is a second result of the call 'a'"),
        ("b", r"message 3 answers call 2 of its turn, but call 1 \(f\) has no result"),
    ],
)
def test_a_result_that_would_answer_the_wrong_call_is_refused(ids, cause):
    with pytest.raises(RowError, match=cause):
        read(U, FG, *(result("R", tool_call_id=name) for name in ids), A)


@pytest.mark.parametrize("template", ["{}", "\n\n{}", "\n\n<tool_call>\n{}\n</tool_call>"])
def test_a_call_may_begin_with_a_thought(llama, template):
    written = "<think>\nHmm.\n</think>" + template.format(call_message("f")["content"])
    given = {"conversations": [{"from": "human", "value": "Q"}, {"from": "function_call", "value": written}]}
    plain = {"messages": [U, calling(call("f"), reasoning_content="Hmm.")]}
    assert pairs(prepared(llama, [given]).train) == pairs(prepared(llama, [plain]).train)


def test_a_tools_records_are_json_and_its_pictures_are_images():
    records = [{"type": "video", "title": "T"}, {"text": "t"}]
    assert read(result(records)) == [result(json.dumps(records))]
    parts = [{"type": "text", "text": "t"}, {"type": "image_url", "image_url": {"url": "a.png"}}]
    assert read(result(parts)) == [result("t<image>") | {"images": ["a.png"]}]


def test_a_tools_schema_is_kept_whole_and_a_built_in_tool_is_refused():
    schema = {"name": "f", "parameters": {}, "returns": {"type": "string"}}
    wrapped = {"type": "function", "function": schema}
    assert (
        read_tools([schema, wrapped, {"type": "function", **schema}, wrapped | {"id": 3, "x": None}]) == [wrapped] * 4
    )
    for tool in ({"type": "web_search_20250305", "name": "web_search"}, {"googleSearch": {}}):
        with pytest.raises(RowError, match="tool 1 is no function with a schema"):
            read_tools([tool])
