"""Labelled rows as people save them, and what the audit says of their labels."""

import json
from pathlib import Path

import pytest
from head_support import encoder, labelled
from pair_support import preference_rows
from support import chat, prepared, write_rows
from transformers import AutoTokenizer

import tunerhub
from tunerhub import UserError
from tunerhub.preprocessors import audit

CLASSIFY = {"trainer.type": "classify"}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return encoder(tmp_path_factory.mktemp("bert"))


def read(model, rows, cfg=None):
    data = prepared(model, rows, CLASSIFY | (cfg or {}))
    return [(data.preprocessor.tokenizer.decode(example.input_ids), example.extras["label"]) for example in data.train]


def findings(model, rows, cfg=None):
    return "\n".join(map(audit.describe, audit.findings(prepared(model, rows, cfg))))


ONE, TWO = "[CLS] the fox [SEP]", "[CLS] the fox [SEP] one [SEP]"


@pytest.mark.parametrize(
    ("row", "cfg", "text"),
    [
        ({"text": "the fox"}, {}, ONE),
        ({"Sentence": "the fox", "idx": 3}, {}, ONE),
        ({"complaint": "the fox", "id": 3}, {}, ONE),
        ({"premise": "the fox", "hypothesis": "one"}, {}, TWO),
        ({"question": "the fox", "answer": "one"}, {}, TWO),
        (chat("the fox", "one"), {}, TWO),
        ({"a": "the fox", "b": "one"}, {"preprocessor.src_txt": "a", "preprocessor.pair_txt": "b"}, TWO),
        ({"a": "the", "b": "fox"}, {"preprocessor.src_txt": "{a} {b}"}, ONE),
    ],
)
@pytest.mark.parametrize("column", ["label", "Category"])
def test_the_text_and_the_label_are_found(bert, row, cfg, text, column):
    assert read(bert, [row | {column: "x"}, row | {column: "y"}], cfg) == [(text, "x"), (text, "y")]


def test_a_labels_name_wins_over_its_number_and_any_lone_column_is_the_label(bert):
    rows = [{"text": "the fox", "label": at, "label_text": name} for at, name in enumerate("yx")]
    assert (
        read(bert, rows) == read(bert, [{"text": "the fox", "team": name} for name in "yx"]) == [(ONE, "y"), (ONE, "x")]
    )


@pytest.mark.parametrize(
    ("cells", "cfg", "labels"),
    [
        (["1.0", "2", "007"], {}, ["1", "2", "007"]),
        (['"[""b"", ""a""]"', "['a']", "[]"], {}, [["a", "b"], ["a"], []]),
        (["b; a", "a", ""], {"preprocessor.label_separator": ";"}, [["a", "b"], ["a"], []]),
        (["[urgent]", "NA", "None"], {}, ["[urgent]", "NA", "None"]),
    ],
)
def test_a_tables_labels_are_the_users_words(bert, cells, cfg, labels):
    Path("rows.csv").write_text("text,label\n" + "".join(f"the fox,{cell}\n" for cell in cells))
    assert [label for _, label in read(bert, "rows.csv", cfg)] == labels


@pytest.mark.parametrize(
    ("second", "cfg", "message"),
    [
        ({"text": "one", "label": None}, {}, "line 2: label has no value"),
        ({"text": "one", "label": " "}, {}, "line 2: label is empty"),
        ({"text": "", "label": "y"}, {}, "line 2: text is empty"),
        ({"text": "one"}, {}, "line 2: can't tell the label from the columns text"),
        ({"prompt": "one", "completion": "y"}, {}, "line 2: can't tell the label"),
        ({"prompt": "one", "target": "y"}, {}, "line 2: can't tell the label"),
        ({"text": "one", "category": "y", "sentiment": "z"}, {}, "line 2: can't tell the label"),
        ({"text": "one", "title": "two", "label": "y"}, {}, "has no use for the column 'title'"),
        ({"premise": "one", "label": "y"}, {}, "only one of the columns premise and hypothesis"),
        ({"text": "one", "label": [0, 1, 0]}, {}, "repeats an item"),
        ({"text": "one", "label": "x"}, {}, "the training rows have 1: 'x'"),
        ({"text": "one", "label": ["y"]}, {"trainer.problem": "single_label"}, "line 2: the label is a list"),
        (
            {"text": "one", "label": 2},
            {"trainer.problem": "regression"},
            "line 1: the label 'x' is not plainly a number",
        ),
        (chat("one", "two", "three") | {"label": "y"}, {}, "Set preprocessor.chat_template=plain"),
        ({"text": "one " * 99, "label": "y"}, {"preprocessor.overflow": "error"}, "line 2: the example has 101 tokens"),
    ],
)
def test_a_wrong_row_is_named(bert, second, cfg, message):
    with pytest.raises(UserError) as caught:
        read(bert, write_rows("rows.jsonl", [{"text": "the fox", "label": "x"}, second]), cfg)
    assert message in str(caught.value)


def test_fractions_are_numbers_to_predict_and_a_stray_word_among_them_is_named(bert):
    rows = [{"text": "one " * at, "label": label} for at, label in enumerate([1, 2.5, 0.25], 1)]
    assert "numbers to predict, from 0.25 to 2.5" in findings(bert, rows)
    with pytest.raises(UserError, match="line 4: the label 'n/a' is not plainly a number"):
        prepared(bert, write_rows("rows.jsonl", [*rows, {"text": "two", "label": "n/a"}]))


def test_a_decimal_comma_is_asked_about_and_then_read(bert):
    Path("rows.csv").write_text("text;score\none;1,25\ntwo;3\nthree;-0,125\n")
    with pytest.raises(UserError, match="line 2: is the label '1,25' a number, a list or a name"):
        prepared(bert, "rows.csv")
    data = prepared(bert, "rows.csv", {"trainer.problem": "regression"})
    assert [data.labels.target(example.extras["label"]) for example in data.train] == [1.25, 3, -0.125]
    with pytest.raises(UserError, match="'1,250' is not plainly a number"):
        prepared(bert, [{"text": "one", "label": "1,250"}], {"trainer.problem": "regression"})


def test_large_numbers_get_a_warning(bert):
    assert "Scale them" in findings(bert, [{"text": "one", "label": 250000.5}])
    assert "Scale them" not in findings(bert, [{"text": "one", "label": 4.5}])


def test_each_label_may_have_a_column(bert):
    Path("rows.csv").write_text("id,comment,Toxic,spam\n1,the fox,1,0\n2,the fox,TRUE,1.0\n3,the fox,0,0\n")
    with pytest.raises(UserError, match="list those in label_columns"):
        read(bert, "rows.csv")
    labels = [label for _, label in read(bert, "rows.csv", {"preprocessor.label_columns": ["spam", "Toxic"]})]
    assert labels == [["Toxic"], ["Toxic", "spam"], []]


def test_the_audit_counts_the_labels_and_flags_look_alikes_and_contradictions(bert):
    labels = ["lost card", "lost card", "Lost Card", "lost  card ", "fee", "fee", "fee", "fee, lost card"]
    rows = [{"text": "one " * (1 + at), "label": label} for at, label in enumerate(labels)]
    said = findings(bert, write_rows("rows.jsonl", [*rows, {"text": "one one", "label": "fee"}]))
    assert "5 labels, one for each row: 'fee' 4, 'lost card' 2, " in said
    assert "2 rows: the labels 'lost card' and 'Lost Card' and 'lost  card ' differ only in case or spacing" in said
    assert "set preprocessor.label_separator to ','" in said
    [contradiction] = [line for line in said.splitlines() if line.startswith("1 row: one text with two labels")]
    assert "line 9 has 'fee', and " in contradiction and "line 2 has 'lost card'" in contradiction
    assert "differ only" not in findings(bert, rows[:2] + rows[4:6]) and "two labels" not in findings(bert, rows)


@pytest.mark.parametrize("other", ["cafe\u0301", "café.", "ｃａｆé"])
def test_labels_that_look_alike_are_flagged(bert, other):
    assert "look alike" in findings(bert, [{"text": "one", "label": "café"}, {"text": "two", "label": other}])


def test_a_validation_label_that_training_lacks_is_named(bert):
    val = write_rows("val.jsonl", [{"text": "one", "label": label} for label in ("Billing", "Biling", "fees")])
    with pytest.raises(UserError, match="line 2: the training data does not have the label 'Biling', nor 'fees'"):
        prepared(bert, labelled(6), {"dataset.val": val})
    rows = [{"text": "one " * (1 + at), "label": f"n{at}"} for at in range(4)]
    assert "were held out for validation, so the model can't learn it" in findings(bert, rows, {"dataset.val_size": 1})


def test_a_text_or_a_pairs_prompt_stays_on_one_side_of_a_split(llama):
    texts = [{"text": "one " * (1 + at % 6), "label": f"n{at // 6}"} for at in range(18)]
    pairs = [{"prompt": "one " * (1 + at % 6), "chosen": f"a {at}" * at, "rejected": "a 1"} for at in range(2, 20)]
    for rows, trainer in ((texts, "classify"), (pairs, "reward")):
        data = prepared(llama, rows, {"trainer.type": trainer, "dataset.val_size": 6})
        decode = data.preprocessor.tokenizer.decode
        sides = [{decode(example.sequences[0].input_ids).count("one") for example in side} for side in data.sets]
        assert [len(side) for side in sides] == [4, 2] and sides[0].isdisjoint(sides[1])


@pytest.mark.parametrize(
    ("row", "nodes", "trainer"),
    [
        ({"text": "one", "label": "x"}, [], "classify"),
        ({"sentence1": "one", "sentence2": "two", "label": 0.5}, [], "classify"),
        (chat("one") | {"label": True}, [], "classify"),
        (chat("one", "two") | {"label": True}, [], "kto"),
        ({"text": "one", "label": "x"}, ["preprocessor.ignore=[label]"], "auto"),
        ({"text": "one", "label": "x"}, ["preprocessor.src_txt=text"], "auto"),
        ({"input_ids": [3, 4], "labels": [3, 4]}, [], "auto"),
        (preference_rows(1)[0], [], "dpo"),
    ],
)
def test_the_rows_choose_the_trainer(cli, llama, row, nodes, trainer):
    flags = [f"--cfg={node}" for node in nodes]
    _, out, _ = cli("config", "--json", "--model", llama, "--data", write_rows("rows.jsonl", [row]), *flags)
    assert json.loads(out)["trainer"]["type"] == trainer


def test_a_few_repeated_answers_stay_with_sft_and_the_audit_mentions_classify(llama, chats):
    rows = [{"prompt": row["text"], "completion": row["label"]} for row in labelled(20)]
    assert prepared(llama, rows).labels is None and "trainer.type=classify" in findings(llama, rows)
    assert "classify" not in findings(llama, [{"prompt": f"{at}?", "completion": f"{at}"} for at in range(20)])


def test_preview_prints_the_stock_tokens_and_the_labels_number(cli, bert):
    rows = [{"text": "the fox", "label": "b"}, {"text": "one two", "label": "a"}]
    arguments = ("preview", "--model", bert, "--data", write_rows("rows.jsonl", rows))
    ids = AutoTokenizer.from_pretrained(bert)([row["text"] for row in rows])["input_ids"]
    expected = [{"input_ids": ids[0], "label": 1}, {"input_ids": ids[1], "label": 0}]
    assert list(map(json.loads, cli(*arguments, "--json")[1].splitlines())) == expected
    assert f"text: {ONE}\nlabel: 'b'" in cli(*arguments)[1]


def test_long_texts_are_cut_as_the_tokenizer_cuts_and_are_not_lost(bert):
    rows = [{"text": "one " * 99, "label": "x"}, {"text": "🦊 two", "label": "y"}]
    assert read(bert, rows) == [(f"[CLS] {'one ' * 62}[SEP]", "x"), ("[CLS] [UNK] two [SEP]", "y")]
    assert "1 row: cut to 64 tokens" in findings(bert, rows)


class Tickets(tunerhub.Preprocessor):
    """A plugin's, which knows nothing of pooling."""

    def encode(self, row):
        return [tunerhub.Example(self.tokenizer.encode(row["ticket"]), extras={"label": row.get("queue")})]


def test_any_preprocessor_can_write_a_classifiers_tokens(llama):
    tunerhub.register("preprocessors", "tickets")(Tickets)
    rows, scores = labelled(6), []
    tickets = [{"ticket": row["text"], "queue": row["label"]} for row in rows]
    for name, data in (("auto", rows), ("tickets", tickets)):
        cfg = CLASSIFY | {"preprocessor.type": name, "train.hooks.report": None}
        result = tunerhub.train(model=llama, data=data, work_dir=name, cfg=cfg)
        scores.append([row["scores"] for row in tunerhub.predict(result, data)])
    assert scores[0] == scores[1]
