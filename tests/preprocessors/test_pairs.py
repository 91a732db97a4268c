import csv
import json

import pytest
from support import chat, prepared, trained_runs, write_rows
from transformers import AutoTokenizer

import tunerhub

DPO = {"trainer.type": "dpo"}
ASKED = ("Q0", "A0", "Q")
PROMPT, GOOD, BAD = (chat(*ASKED, *last)["messages"] for last in ((), ["good"], ["bad"]))
HH = "\n\nHuman: Q0\n\nAssistant: A0\n\nHuman: Q\n\nAssistant:"
SHARE_GPT = [{"from": ("human", "gpt")[at % 2], "value": text} for at, text in enumerate(ASKED)]
HISTORY, TEXTS = {"history": [["Q0", "A0"]]}, {"chosen": "good", "rejected": "bad"}
SHAPES = {
    "messages": {"prompt": PROMPT, "chosen": GOOD[-1:], "rejected": BAD[-1:]},
    "messages and texts": {"prompt": PROMPT, **TEXTS},
    "implicit": {"chosen": GOOD, "rejected": BAD},
    "ultrafeedback": {"prompt": "Q", "chosen": GOOD, "rejected": BAD, "messages": GOOD, "score_chosen": 8},
    "repeated prompt": {"prompt": "Q", "chosen": GOOD, "rejected": BAD},
    "hh": {"chosen": f"{HH} good", "rejected": f"{HH} bad"},
    "hh with a prompt": {"prompt": HH, "chosen": " good", "rejected": " bad"},
    "hh beside its question": {"prompt": "Q", "chosen": f"{HH} good", "rejected": f"{HH} bad"},
    "stray space": {"prompt": "Q ", "chosen": GOOD, "rejected": BAD},
    "alpaca": {"instruction": "Q", "input": "", **HISTORY, **TEXTS, "reasoning": "the judge's"},
    "argilla": {"Instruction": "Q", **HISTORY, "chosen_response": "good", "rejected_response": "bad"},
    "sharegpt": {"conversations": SHARE_GPT, **{key: {"from": "gpt", "value": one} for key, one in TEXTS.items()}},
    "swift": {"messages": GOOD, "rejected_response": "bad"},
    "swift whole": {"messages": GOOD, "rejected_messages": BAD},
    "swift query": {"query": "Q", "response": "good", "rejected_response": "bad", **HISTORY},
}


def sides(data, at=0):
    tokenizer = data.preprocessor.tokenizer
    return [(tokenizer.decode(one.input_ids), trained_runs(one, tokenizer)) for one in data.train[at].sides]


@pytest.fixture(scope="module")
def expected(llama):
    render = AutoTokenizer.from_pretrained(llama).apply_chat_template
    return [(render(side, tokenize=False), [side[-1]["content"] + "<|im_end|>"]) for side in (GOOD, BAD)]


@pytest.mark.parametrize("name", SHAPES)
def test_each_shape_is_found_with_no_settings_and_only_the_last_answers_have_loss(llama, expected, name):
    assert sides(prepared(llama, write_rows("rows.jsonl", [SHAPES[name]]))) == expected


def test_messages_in_a_tables_cells_and_columns_of_other_names(llama, expected):
    with open("rows.csv", "w", newline="") as file:  # noqa: PTH123
        csv.writer(file).writerows([["chosen", "rejected"], [json.dumps(GOOD), json.dumps(BAD)]])
    assert sides(prepared(llama, "rows.csv")) == expected
    named = {"preprocessor": {"src_txt": "a", "tgt_txt": "b", "rejected_txt": "{c}d"}}
    assert sides(prepared(llama, [{"a": PROMPT, "b": "good", "c": "ba"}], named)) == expected


def test_all_answers_after_the_sides_part_have_loss(llama):
    row = {"chosen": chat("Q0", "A0", "Q", "good", "and?", "more")["messages"], "rejected": BAD}
    assert [runs for _, runs in sides(prepared(llama, [row], DPO))] == [
        ["good<|im_end|>", "more<|im_end|>"],
        ["bad<|im_end|>"],
    ]


def test_an_answer_of_no_weight_has_no_loss(llama):
    row = {"chosen": [*PROMPT, GOOD[-1] | {"weight": 0}, *chat("and?", "more")["messages"]], "rejected": BAD}
    assert sides(prepared(llama, [row], DPO))[0][1] == ["more<|im_end|>"]


def test_a_missing_side_never_changes_the_objective_silently(llama):
    with pytest.raises(tunerhub.UserError, match="row 1: the row has no rejected answer"):
        prepared(llama, [{"prompt": "Q", "chosen": "good"}, {"prompt": "Q", **TEXTS}])
    with pytest.raises(tunerhub.UserError, match=r"'rejcted' = 'bad'. Did you mean 'rejected'\?"):
        prepared(llama, [{"prompt": "Q", "chosen": "good", "rejcted": "bad"}])
    [shape] = prepared(llama, [{"prompt": "Q", "chosen": "good"}]).stats.of("shape")
    assert "training on chosen" in shape.message


def test_plain_texts_have_loss_from_where_they_part(llama):
    found = sides(prepared(llama, [{"chosen": "the quick fox", "rejected": "the quick dog"}], DPO))
    assert found == [(f"the quick {end}<|im_end|>", [f" {end}<|im_end|>"]) for end in ("fox", "dog")]


def test_a_row_with_a_third_answer_is_no_pair_unless_a_trainer_asks(llama):
    path = write_rows("rows.jsonl", [{"instruction": "Q", "output": "plain", **TEXTS}])
    for nodes, answers in (({}, ["plain"]), (DPO, ["good", "bad"])):
        assert [runs for _, runs in sides(prepared(llama, path, nodes))] == [[f"{one}<|im_end|>"] for one in answers]
    path = write_rows("plain.jsonl", [{"prompt": "Q", **TEXTS}])
    assert [runs for _, runs in sides(prepared(llama, path, {"trainer": "sft"}))] == [["good<|im_end|>"]]


def test_the_preview_shows_both_sides_and_flags_equal_ones(cli, llama):
    answers = [("good", "bad"), ("same", "same"), ("z" * 60 + "a", "z" * 60 + "b")]
    path = write_rows("rows.jsonl", [{"prompt": "Q", "chosen": one, "rejected": other} for one, other in answers])
    command = ("preview", "--model", llama, "--data", path, "--cfg", "preprocessor.sequence_length=40")
    assert "2 of 3 rows would be dropped or incomplete" in cli(*command)[2]
    command += ("dataset.max_dropped=1",)
    out = cli(*command)[1]
    assert out.index("chosen:") < out.index("⟦good<|im_end|>⟧") < out.index("rejected:") < out.index("⟦bad<|im_end|>⟧")
    assert "are equal, so there is no preference (first: rows.jsonl, line 2)" in out
    assert "are equal after cutting, so there is no preference (first: rows.jsonl, line 3)" in out
    last = json.loads(cli(*command, "--json")[1].splitlines()[-1])
    assert {key: len(one) for key, one in last.items()} == dict.fromkeys(
        ("input_ids", "labels", "rejected_input_ids", "rejected_labels"), 40
    )


def test_a_pair_is_dropped_whole(llama):
    rows = [{"prompt": "Q", **TEXTS}, {"prompt": "Q", "chosen": "good", "rejected": "z" * 60}]
    data = prepared(
        llama, rows, DPO | {"preprocessor": {"sequence_length": 40, "overflow": "drop"}, "dataset.max_dropped": 0.5}
    )
    assert (len(data.train), data.dropped()) == (1, {"longer than 40 tokens": 1})


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "Q", "chosen": "good", "rejected": None}, "row 1: rejected has no value"),
        ({"chosen": GOOD, "rejected": chat("other", "bad")["messages"]}, "differ or end at message 1"),
        ({"chosen": GOOD, "rejected": PROMPT}, "differ or end at message 3"),
        ({"chosen": GOOD, "rejected": []}, "rejected is no conversation"),
        ({"prompt": None, "chosen": "a b", "rejected": "a c"}, "prompt has no value"),
        ({"prompt": "other", "chosen": GOOD, "rejected": BAD}, "the row's prompt is not in it"),
        (TEXTS, "its sides don't start alike"),
    ],
)
def test_a_wrong_pair_is_named(llama, row, message):
    with pytest.raises(tunerhub.UserError, match=message):
        prepared(llama, [row], DPO)


@pytest.mark.parametrize(
    "name", ["alpaca_preference_rasbt.json", "hh_prompt_chosen_rejected.jsonl", "hh_messages_tiny.json"]
)
def test_public_pairs_train_on_their_own_answers(llama, public_data, name):
    text, rows = (public_data / "real" / name).read_text().strip(), []
    while text:
        value, end = json.JSONDecoder().raw_decode(text)
        rows, text = rows + (value if isinstance(value, list) else [value]), text[end:].lstrip()
    data = prepared(llama, str(public_data / "real" / name), DPO | {"preprocessor.sequence_length": 20_000})
    assert len(data.train) == len(rows)
    for at, row in enumerate(rows):
        for (_, runs), answer in zip(sides(data, at), (row["chosen"], row["rejected"]), strict=True):
            answer = answer if isinstance(answer, str) else answer[-1]["content"]
            assert runs[-1].removesuffix("<|im_end|>").strip() == answer.rpartition("\n\nAssistant:")[2].strip()
