import json
from pathlib import Path

import pytest
from support import chat, pairs, prepared, trained_runs
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from tunerhub import UserError

QA, TWO_TURNS = chat("Q", "A"), chat("Q0", "A0", "Q", "A", system="S")
CALL = {"name": "f", "arguments": {"x": 1}}
TOOL = {"name": "f", "parameters": {}}
WITH_CALL = {
    "messages": [
        {"role": "user", "content": "Q"},
        {"role": "assistant", "tool_calls": [{"type": "function", "function": CALL}]},
        {"role": "tool", "content": "R"},
        {"role": "assistant", "content": "A"},
    ],
    "tools": [{"type": "function", "function": TOOL}],
}


def sharegpt(*turns):
    return [{"from": role, "value": value} for role, value in turns]


def replacing(row, index, message):
    return row | {"messages": [*row["messages"][:index], message, *row["messages"][index + 1 :]]}


def last_only(row):
    return {"messages": [*({**one, "weight": 0} for one in row["messages"][:-1]), row["messages"][-1]]}


@pytest.mark.parametrize(
    ("row", "same_as"),
    [
        ({"instruction": "Q", "input": "", "output": "A", "text": "Below is...\nQ\n### Response:\nA"}, QA),
        ({"instruction": "Q", "input": "I", "output": "A"}, chat("Q\n\nI", "A")),
        ({"instruction": "Q", "input": None, "output": "A", "system": "S", "history": [["Q0", "A0"]]}, TWO_TURNS),
        ({"instruction": "Q", "context": "C", "response": "A", "category": "x"}, chat("Q\n\nC", "A")),
        ({"query": "Q", "response": "A", "system": "S", "history": '[["Q0", "A0"]]'}, TWO_TURNS),
        ({"prompt": "Q", "completion": "A"}, QA),
        ({"input": "Q", "output": "A"}, QA),
        ({" Question ": "Q", "ANSWER": "A"}, QA),
        ({"question": "Q", "answer": 4}, chat("Q", "4")),
        ({"question": "Q", "answer": {"a": "é"}}, chat("Q", '{"a": "é"}')),
        ({"prompt": TWO_TURNS["messages"][:-1], "completion": TWO_TURNS["messages"][-1:]}, last_only(TWO_TURNS)),
        (
            {"conversations": sharegpt(("system", "S"), ("human", "Q0"), ("gpt", "A0"), (" User", "Q"), ("GPT", "A"))},
            TWO_TURNS,
        ),
        (
            {"system": "S", "conversation": [{"human": "Q0", "assistant": "A0"}, {"human": "Q", "assistant": "A"}]},
            TWO_TURNS,
        ),
        ({"messages": json.dumps(QA["messages"])}, QA),
        ({"messages": repr(QA["messages"])}, QA),
        (replacing(QA, 0, {"role": "user", "content": [{"type": "text", "text": "Q"}]}), QA),
        (
            replacing(
                QA,
                1,
                {"role": "assistant", "content": [{"type": "reasoning", "value": "R"}, {"type": "text", "value": "A"}]},
            ),
            chat("Q", "<think>\nR\n</think>\n\nA"),
        ),
        (
            replacing(WITH_CALL, 1, {"role": "assistant", "function_call": {"name": "f", "arguments": '{"x": 1}'}}),
            WITH_CALL,
        ),
        (
            {
                "conversations": sharegpt(
                    ("human", "Q"), ("function_call", json.dumps(CALL)), ("observation", "R"), ("gpt", "A")
                ),
                "tools": json.dumps([TOOL]),
            },
            WITH_CALL,
        ),
        *(
            (
                {
                    "conversations": sharegpt(
                        ("human", "Q"), ("function-call", json.dumps(CALL)), (result, "R"), ("gpt", "A")
                    ),
                    "tools": [TOOL],
                },
                WITH_CALL,
            )
            for result in ("function-response", "observations")
        ),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, QA),
        ({"instruction": "Q", "output": "A", "chosen": "C", "rejected": "B"}, QA),
        ({"chosen": QA["messages"], "rejected": []}, QA),
        ({"prompt": "Q", "chosen": QA["messages"], "rejected": []}, QA),
        (
            {"prompt": "\n\nHuman: Q0\n\nAssistant: A0\n\nHuman: Q\n\nAssistant:", "chosen": " A"},
            last_only(chat("Q0", "A0", "Q", "A")),
        ),
        (
            {"prompt": chat("Q0")["messages"], "completion": chat("Q0", "A0", "Q", "A")["messages"][1:]},
            chat("Q0", "A0", "Q", "A"),
        ),
        ({"prompt": "Q", "chosen": TWO_TURNS["messages"]}, last_only(TWO_TURNS)),
        ({"response": "some text"}, {"text": "some text"}),
    ],
    ids=lambda row: ",".join(row),
)
def test_a_shape_gives_the_examples_of_its_plain_twin(llama, row, same_as):
    supervised = {"trainer.type": "sft"} if "rejected" in row and "output" not in row else {}
    assert pairs(prepared(llama, [row], supervised).train) == pairs(prepared(llama, [same_as]).train)


@pytest.mark.parametrize(
    ("row", "source", "target", "same_as"),
    [
        ({"question": "Q", "query": "A"}, "question", "query", QA),
        ({"question": "Q", "query": "A"}, None, "Query", QA),
        ({"Topic name": "x", "n": 1, "a": "A"}, "{{on}} {Topic name}: {n}", "a", chat("{on} x: 1", "A")),
        ({"s": ["One.", "Two."], "t": ["A", "B"]}, "{s}", "{t[0]}", chat("One. Two.", "A")),
        ({"i": "Q", "all": [{"out": "A"}]}, "i", '{"a": "{all[0].out}"}', chat("Q", '{"a": "A"}')),
        ({"q": "{a} ${b}", "a": "A"}, "{q}", "a", chat("{a} ${b}", "A")),
        ({"q": "Q", "c": None, "a": "A"}, "{q}{c}", '{"x": {"y": "{a}"}}', chat("Q", '{"x": {"y": "A"}}')),
        ({"body": "some text"}, "body", None, {"text": "some text"}),
    ],
)
def test_other_columns_go_through_src_txt_and_tgt_txt(llama, row, source, target, same_as):
    found = prepared(llama, [row], {"preprocessor": {"src_txt": source, "tgt_txt": target}})
    assert pairs(found.train) == pairs(prepared(llama, [same_as]).train)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "Q", "query": "A"}, "columns question, query. Set preprocessor.src_txt and preprocessor.tgt_txt"),
        ({"question": "Q", "answer": "4", "solution": "2+2"}, "can't tell the prompt and the answer"),
        ({"instruction": "Q", "output": None}, "output has no value"),
        ({"prompt": "Q", "text": "A"}, "can't tell the prompt and the answer"),
        ({"question": "Q", "answer": ["A", "B"]}, "'{answer[0]}' takes the first"),
        ({"prompt": None, "response": "A"}, "prompt has no value"),
        ({"role": "user", "content": "Q"}, "the row is a single message"),
        (chat("Q"), "has no assistant message"),
        ({"messages": []}, "the conversation is empty"),
        ({"messages": "hello"}, "messages is not valid JSON"),
        ({"messages": ["hello"]}, "message 1 must have a role and content"),
        (replacing(QA, 1, {"role": "assistant", "contnet": "A"}), "message 2 has no content"),
        (replacing(QA, 1, {"role": "assistant", "content": "A", "weight": 0.5}), "the weight 0.5; expected 0 or 1"),
        (replacing(QA, 0, {"role": "user", "content": [{"type": "input_audio"}]}), "no video, audio"),
        (QA | {"images": ["a.png"]}, "the model reads only text"),
        (TWO_TURNS | {"system": "other"}, "both a system column and a different system message"),
        (chat("Q", "\ud83d"), "half of a character"),
        ({"input_ids": [1, 2, 9999]}, "input_ids holds 9999"),
        ({"input_ids": [1, 2], "labels": [1]}, "labels has 1 items, but input_ids has 2"),
        ({"input_ids": [1, 2.5]}, "must be a list of integers"),
    ],
    ids=lambda value: str(value)[:30].encode("ascii", "replace").decode(),
)
def test_a_bad_or_ambiguous_row_is_named_with_its_cause_or_skipped_on_request(llama, row, message):
    good = {"input_ids": [5, 6]} if "input_ids" in row else QA
    with pytest.raises(UserError, match="train_dataset, row 2: ") as error:
        prepared(llama, [good, row])
    assert message in str(error.value)
    skipping = prepared(llama, [good, row], {"dataset": {"bad_rows": "skip", "max_dropped": 0.5}})
    assert (len(skipping.train), skipping.dropped()) == (1, {"bad row": 1})


@pytest.mark.parametrize(
    ("row", "labels"),
    [
        ({}, [-100, 6, 7, 8]),
        ({"labels": [-100, -100, 9, 8]}, [-100, -100, 9, 8]),
        ({"seq_len": 3}, [-100, -100, -100, 8]),
        ({"completion_mask": [0, 0, 1, 0]}, [-100, -100, 7, -100]),
        ({"attention_mask": [1, 1, 1, 0]}, [-100, 6, 7]),
    ],
)
def test_tokenized_rows_honour_their_labels_and_lose_their_padding(llama, row, labels):
    assert pairs(prepared(llama, [{"input_ids": [5, 6, 7, 8]} | row]).train) == [([5, 6, 7, 8][: len(labels)], labels)]


def test_numbers_keep_their_spelling_inside_an_object_and_for_dedupe(llama):
    Path("a.jsonl").write_text("".join(f'{{"prompt": "Q", "completion": {{"a": [{n}]}}}}\n' for n in ("1.50", "1.5")))
    found = prepared(llama, "a.jsonl", {"preprocessor.plugins.dedupe": {}})
    assert pairs(found.train) == pairs(prepared(llama, [chat("Q", '{"a": [1.50]}'), chat("Q", '{"a": [1.5]}')]).train)


def test_text_that_becomes_unk_counts_as_lost(llama):
    words = Tokenizer(models.WordLevel({"a": 0, "</s>": 1, "<unk>": 2}, "<unk>"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>", unk_token="<unk>")
    with pytest.raises(UserError, match=r"1 the tokenizer can't spell some of the text.*train_dataset, row 2"):
        prepared(llama, [{"text": "a"}, {"text": "猫"}], tokenizer=tokenizer)


def test_the_default_system_prompt_is_only_for_rows_without_one(llama):
    found = prepared(llama, [QA, TWO_TURNS], {"preprocessor.system": "D"})
    assert pairs(found.train) == pairs(prepared(llama, [chat("Q", "A", system="D"), TWO_TURNS]).train)


def test_the_shape_and_the_unused_columns_are_reported(llama):
    rows = [{"instruction": "Q", "output": "A", "chosen": "C"}, {"text": "a b", "id": 1}]
    assert [finding.message for row in rows for finding in prepared(llama, [row]).stats.of("shape")] == [
        "Alpaca, training on output and not on chosen (for another trainer, not used: chosen)",
        "text (metadata, not used: id)",
    ]


AMBIGUOUS = {
    **dict.fromkeys(["banking77_train.csv", "banking77_test.csv"], ("text", "category")),
    "question_query_northwind.jsonl": ("question", "query"),
    "scitldr_dev.jsonl": ("{source}", "{target[0]}"),
    "selfinstruct_seed_tasks.jsonl": ("{instruction}\n\n{instances[0].input}", "{instances[0].output}"),
}
# The rows that each file has, and how its first trained text starts, both read from the file itself.
PUBLIC = {
    "alpaca_en_rasbt.json": (1100, "The spelling of the given"),
    "alpaca_identity.json": (91, "Hello! I am {{name}}"),
    "alpaca_preference_rasbt.json": (1100, "The spelling of the given"),
    "banking77_test.csv": (3080, "card_arrival"),
    "banking77_train.csv": (10003, "card_arrival"),
    "dolly_sample.jsonl": (100, "Virgin Australia commenced"),
    "gsm8k_train.jsonl": (7473, "Natalia sold 48/2"),
    "hh_messages_tiny.json": (1, "Fix the hole."),
    "hh_prompt_chosen_rejected.jsonl": (100, "Yes, you can do that"),
    "messages_parts_reason_tools.jsonl": (50, "<think>\nOkay, the user is asking for schools"),
    "openai_function_call_stock.jsonl": (96, '<tool_call>\n{"name": "get_last_nday_stock_price"'),
    "prompt_completion_mlx.jsonl": (144, "Patrick Mahomes threw"),
    "question_query_northwind.jsonl": (41, "SELECT category_name"),
    "scitldr_dev.jsonl": (619, "We devise adaptive loss scaling"),
    "selfinstruct_seed_tasks.jsonl": (175, "Yes, you can have 1 oatmeal"),
    "sharegpt_fastchat.json": (500, "I am Vicuna"),
    "sharegpt_toolcall_en.json": (300, "Of course! I can help"),
    "text_tinyshakespeare.txt": (1, "irst Citizen:\nBefore we proceed"),
    "text_wikisql.jsonl": (1000, "able: 1-1000181-1"),
    "swift_fixtures/alpaca.csv": (3, "3.3"),
    "swift_fixtures/alpaca.jsonl": (3, "bbbbb"),
    "swift_fixtures/swift_pre.jsonl": (3, "1111<"),
    **{f"swift_fixtures/swift_multi.{kind}": (3, "66666") for kind in ("json", "jsonl")},
    **{
        f"swift_fixtures/{name}.jsonl": (3, "22222") for name in ("chatml", "conversations", "sharegpt", "swift_single")
    },
    "swift_fixtures/swift_single.csv": (3, "22222"),
}


def test_the_table_covers_every_public_file(public_data):
    folder = public_data / "real"
    assert {str(path.relative_to(folder)) for path in folder.rglob("*.*")} - {"SOURCES.md"} == PUBLIC.keys()


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (rows > 400)) for name, (rows, _) in PUBLIC.items()]
)
def test_a_public_file_is_read_whole_or_asks_for_its_columns(llama, public_data, name):
    path, cfg = str(public_data / "real" / name), {"preprocessor.sequence_length": 100_000}
    if name in AMBIGUOUS:
        with pytest.raises(UserError, match=r"line [12]: .*preprocessor\.src_txt"):
            prepared(llama, path, cfg)
        cfg |= dict(zip(("preprocessor.src_txt", "preprocessor.tgt_txt"), AMBIGUOUS[name], strict=True))
    data, (rows, start) = prepared(llama, path, cfg), PUBLIC[name]
    assert (data.stats.rows, data.dropped()) == (rows, {})
    assert len(data.train) == rows or name.endswith(".txt")
    assert trained_runs(data.train[0], data.preprocessor.tokenizer)[0].startswith(start)
