"""What is done with a saved classifier or reward model, against transformers' pipeline and formulas."""

import csv
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from head_support import NAMES, base, encoder, labelled, sides, stock_pipeline, stock_scores, with_head
from pages import ROOT
from pair_support import preference_rows
from support import PLAIN_SGD, load, train, write_rows
from transformers import BitsAndBytesConfig

import tunerhub
from tunerhub.testing import tiny_model, tiny_tokenizer

SGD = PLAIN_SGD | {"train.optimizer.lr": 0.05, "train.max_epochs": 2}
FULL = {"tuner.type": "full"}
# A template that ends with the end token, which these tokenizers also pad with.
ENDS_WITH_EOS = "{% for m in messages %}{{ m.role + ': ' + m.content + eos_token }}{% endfor %}"
BASES = {
    "llama": lambda: tiny_model("base"),
    "pads with eos": lambda: tiny_model(
        "base", tokenizer=tiny_tokenizer(pad_token="<|im_end|>", chat_template=ENDS_WITH_EOS)
    ),
    "no padding token": lambda: tiny_model(
        "base", tokenizer=tiny_tokenizer(pad_token=None, bos_token="<s>", chat_template=None)
    ),
    "the config pads otherwise": lambda: tiny_model(
        "base", pad_token_id=1, tokenizer=tiny_tokenizer(chat_template=ENDS_WITH_EOS)
    ),
    "stored in bf16": lambda: in_bf16(tiny_model("base")),
    "gpt2, padding left": lambda: padding_left(base("base", "gpt2")),
    **{kind: lambda kind=kind: encoder("base", kind) for kind in ("bert", "modernbert", "roberta", "distilbert")},
}


def padding_left(folder):
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"padding_side": "left"}))
    return folder


def in_bf16(folder):
    load(folder).bfloat16().save_pretrained(folder)
    return folder


def ours(model, rows):
    found = tunerhub.predict(model, rows)
    return [row.get("scores") or {"value": row["prediction"]} for row in found]


def assert_same_scores(expected, folder, rows, **options):
    classify = stock_pipeline(folder, **options)
    for batch_size in (1, len(rows)):
        found = [list(map(scores.get, sorted(scores))) for scores in stock_scores(classify, rows, batch_size)]
        assert found == [pytest.approx(list(map(scores.get, sorted(scores))), abs=1e-5) for scores in expected]


@pytest.mark.parametrize(
    ("name", "problem", "form", "nodes"),
    [
        ("llama", "single", "text", {}),
        ("llama", "multi", "pair", FULL),
        ("pads with eos", "single", "chat", {}),
        ("no padding token", "number", "chat", {"train.optimizer.lr": 0.005}),
        ("no padding token", "single", "text", {"preprocessor.sequence_length": 9}),
        ("the config pads otherwise", "single", "chat", {}),
        ("stored in bf16", "single", "text", {}),
        ("gpt2, padding left", "single", "text", {}),
        ("bert", "single", "pair", {}),
        ("bert", "number", "pair", FULL | {"preprocessor.sequence_length": 9}),
        ("bert", "single", "text", {"tuner": {"type": "freeze", "last_layers": 1}}),
        ("modernbert", "multi", "text", {}),
        ("roberta", "single", "text", {"tuner.dora": True}),
        ("distilbert", "single", "text", {}),
    ],
)
def test_the_stock_pipeline_gives_our_scores_alone_and_padded(cli, name, problem, form, nodes):
    rows = labelled(8, problem, form)
    train(BASES[name](), rows, SGD, {"trainer.type": "classify"}, nodes)
    expected = ours("run", rows)
    assert len({json.dumps(scores) for scores in expected}) > 4
    assert_same_scores(expected, "run/model", rows)
    for folder, flags in (("adapter", []), ("merged", ["--merge"])):
        status, _, err = cli("export", "run", "--to", folder, *flags)
        assert status == 0, err
        assert_same_scores(expected, folder, rows)
    assert ours("merged", rows) == [pytest.approx(scores, abs=1e-5) for scores in expected]


@pytest.mark.parametrize("name", ["llama", "pads with eos", "no padding token"])
def test_the_stock_pipeline_gives_a_reward_models_numbers(cli, name):
    pairs = preference_rows(4)
    result = train(BASES[name](), pairs, SGD, {"trainer.type": "reward"}, val=preference_rows(5, seed=4))
    rows = [side for pair in pairs for side in sides(pair)]
    expected = ours("run", rows)
    assert cli("export", "run", "--to", "merged", "--merge")[0] == 0
    for folder in ("run/model", "merged"):
        assert_same_scores(expected, folder, rows)
        both = [score for row in tunerhub.predict(folder, pairs) for score in row["scores"].values()]
        assert both == pytest.approx([scores["value"] for scores in expected], abs=1e-5)
    held_out = write_rows("held.jsonl", preference_rows(5, seed=4))
    margins = [np.subtract(*row["scores"].values()) for row in tunerhub.predict("merged", held_out)]
    by_formula = {"loss": np.log1p(np.exp(np.negative(margins))).mean(), "reward_margin": np.mean(margins)}
    by_formula["reward_accuracy"] = np.mean(np.greater(margins, 0))
    assert json.loads(cli("eval", "merged", "--data", held_out, "--json")[1])["metrics"] == pytest.approx(
        by_formula, abs=1e-5
    )
    assert result.metrics["eval_reward_margin"] == pytest.approx(by_formula["reward_margin"], abs=1e-5)
    assert (
        "no answer for the reward model to score"
        in tunerhub.predict("run", [rows[0], {"messages": pairs[0]["prompt"]}])[1]["error"]
    )


@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_a_head_on_a_quantised_base_is_not_quantised(cli, kind):
    rows = labelled(8)
    train(base("base", kind), rows, SGD, {"tuner.type": "qlora"})
    for folder, flags in (("adapter", []), ("merged", ["--merge"])):
        status, _, err = cli("export", "run", "--to", folder, *flags)
        assert status == 0, err
    scope = {"BitsAndBytesConfig": BitsAndBytesConfig}
    exec(re.search("^bits = .*", Path("adapter/README.md").read_text(), re.MULTILINE)[0], scope)
    assert_same_scores(ours("run", rows), "adapter", rows, quantization_config=scope["bits"])
    assert_same_scores(ours("run", rows), "merged", rows)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["baichuan-7b", "baichuan2-7b", "chatglm3-6b"])
def test_a_plugins_family_can_be_a_classifier(cli, name):
    [folder] = ROOT.glob(f"plugins/*/tests/data/{name}")
    rows = labelled(8)
    train(folder, rows, SGD)
    status, _, err = cli("export", "run", "--to", "merged", "--merge")
    assert status == 0, err
    assert ours("merged", rows) == [pytest.approx(scores, abs=1e-5) for scores in ours("run", rows)]


def test_added_tokens_are_trained_and_merged(cli, llama):
    rows = [row | {"text": f"<new> {row['text']}"} for row in labelled(8)]
    train(llama, rows, SGD, {"preprocessor.plugins.special_tokens.add": ["<new>"]})
    for folder, flags in (("adapter", []), ("merged", ["--merge"])):
        assert cli("export", "run", "--to", folder, *flags)[0] == 0
        assert_same_scores(ours("run", rows), folder, rows)


@pytest.mark.slow
def test_the_cards_code_runs_without_tunerhub(cli, llama):
    train(encoder("bert"), labelled(8), SGD, work_dir="labels")
    train(llama, preference_rows(4), SGD, {"trainer.type": "reward"}, work_dir="reward")
    code, expected = ["import sys; sys.modules['tunerhub'] = None"], []
    for run, row in (("labels", {"text": "Hello!"}), ("reward", {"prompt": "Hello!", "completion": "Hi."})):
        [found] = tunerhub.predict(run, [row])
        for folder, flags in ((f"{run}-adapter", []), (f"{run}-merged", ["--merge"])):
            assert cli("export", run, "--to", folder, *flags)[0] == 0
            card = Path(folder, "README.md").read_text()
            assert "pipeline_tag: text-classification" in card
            code += re.findall("```python\n(.*?)```", card, re.DOTALL)
            expected += sorted(found["scores"].values(), reverse=True) if run == "labels" else [found["prediction"]]
    finished = subprocess.run([sys.executable, "-c", "\n".join(code)], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    assert list(map(float, re.findall(r"'score': ([^}]+)}", finished.stdout))) == pytest.approx(expected, abs=1e-5)


def shares(true, predicted):
    """Precision, recall and F1 of one label, from two lists of truth values."""
    both = sum(first and second for first, second in zip(true, predicted, strict=True))
    return both / max(1, sum(predicted)), both / max(1, sum(true)), 2 * both / (sum(true) + sum(predicted))


@pytest.mark.parametrize("problem", ["single", "multi"])
def test_eval_has_the_formulas_numbers_for_the_pipelines_predictions(cli, problem):
    folder, rows = with_head("base", "bert", problem), labelled(40, problem)
    scores = stock_scores(stock_pipeline(folder), rows)
    said = [{max(row, key=row.get)} if problem == "single" else {n for n in row if row[n] > 0.5} for row in scores]
    true = [{row["label"]} if problem == "single" else set(row["label"]) for row in rows]
    by_label = {name: shares([name in row for row in true], [name in row for row in said]) for name in NAMES}
    expected = dict(zip(("precision", "recall", "f1"), np.mean(list(by_label.values()), 0), strict=True))
    expected["accuracy"] = np.mean([first == second for first, second in zip(true, said, strict=True)])

    data = write_rows("rows.jsonl", rows)
    found = json.loads(cli("eval", folder, "--data", data, "--json", "--predictions", "said.jsonl")[1])
    assert {name: found["metrics"][name] for name in expected} == pytest.approx(expected)
    supports = {name: sum(name in row for row in true) for name in NAMES}
    assert {name: tuple(row.values()) for name, row in found["labels"].items()} == {
        name: pytest.approx((*by_label[name], supports[name])) for name in NAMES
    }
    written = list(map(json.loads, Path("said.jsonl").read_text().splitlines()))
    assert [row["scores"] for row in written] == [pytest.approx(row, abs=1e-5) for row in scores]
    assert re.search(
        rf"^lost card +{by_label['lost card'][0]:.4f}", cli("eval", folder, "--data", data)[1], re.MULTILINE
    )


def test_eval_has_the_error_and_the_correlations_of_numbers(cli):
    folder, rows = with_head("base", "llama", "number"), labelled(30, "number", "pair")
    rows = [row | {"label": row["label"] + at / 1e4} for at, row in enumerate(rows)]
    said = np.array([row["value"] for row in stock_scores(stock_pipeline(folder), rows)])
    true = np.array([row["label"] for row in rows])
    squares = ((said - true) ** 2).mean()
    expected = {"loss": squares, "rmse": squares**0.5, "mae": abs(said - true).mean()}
    expected["pearson"] = np.corrcoef(said, true)[0, 1]
    expected["spearman"] = np.corrcoef(said.argsort().argsort(), true.argsort().argsort())[0, 1]
    found = json.loads(cli("eval", folder, "--data", write_rows("rows.jsonl", rows), "--json")[1])
    assert found["metrics"] == pytest.approx(expected, abs=1e-5)


def test_eval_names_a_label_that_the_model_lacks(cli):
    data = write_rows("rows.jsonl", [*labelled(3), {"text": "one", "label": "billing"}])
    status, _, err = cli("eval", with_head("base", "bert"), "--data", data, "--metrics", "accuracy")
    assert status == 2 and "line 4: the model does not have the label 'billing'. Did you mean 'Billing'?" in err


def test_a_head_without_names_takes_rows_with_numbers_and_a_users_label_0_stays_that(cli):
    names, rows = [f"LABEL_{number}" for number in range(3)], labelled(9)
    folder, found = with_head("base", "bert", names=names), []
    for spelling in (range(3), names):
        data = write_rows("rows.jsonl", [row | {"label": spelling[NAMES.index(row["label"])]} for row in rows])
        found.append(json.loads(cli("eval", folder, "--data", data, "--json")[1]))
    assert found[0] == found[1] and list(found[0]["labels"]) == names
    train(encoder("bert"), data, SGD, {"dataset.val_size": 2})
    assert list(ours("run", rows)[0]) == names


def test_a_baseline_needs_a_head_for_the_same_labels(cli):
    data, val = write_rows("rows.jsonl", labelled(8)), write_rows("val.jsonl", labelled(6, seed=5))
    train(encoder("base"), data, SGD, FULL, work_dir="first", val=val)
    status, _, err = cli("eval", "first", "--baseline")
    assert status == 2 and "began with a new head" in err
    train("first", data, SGD, val=val)
    found = json.loads(cli("eval", "run", "--baseline", "--json")[1])
    assert found["baseline"]["metrics"] == json.loads(cli("eval", "first", "--json")[1])["metrics"] != found["metrics"]


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "jsonl"])
def test_predict_writes_each_rows_label_and_scores(cli, suffix):
    folder = with_head("base", "bert")
    texts = ["the fox", "=one two", "", "the lazy dog " * 40]
    Path("new.csv").write_text("id,text\n" + "".join(f"{at},{text}\n" for at, text in enumerate(texts)))
    status, _, err = cli("predict", folder, "--data", "new.csv", "--to", f"out.{suffix}")
    assert status == 0 and "1 of 3 texts are longer than the model reads" in err
    if suffix == "csv":
        rows = list(csv.DictReader(Path("out.csv").read_text("utf-8-sig").splitlines()))
    elif suffix == "xlsx":
        header, *cells = openpyxl.load_workbook("out.xlsx").active.values
        rows = [dict(zip(header, row, strict=False)) for row in cells]
    else:
        rows = list(map(json.loads, Path("out.jsonl").read_text().splitlines()))
    assert "text" in rows.pop(2)["error"] and rows[2]["truncated"] and not rows[0].get("truncated")
    expected = stock_scores(stock_pipeline(folder), [{"text": text} for text in texts if text])
    for row, scores in zip(rows, expected, strict=True):
        assert row["prediction"] == max(scores, key=scores.get)
        assert (row["scores"] if suffix == "jsonl" else json.loads(row["scores"])) == pytest.approx(scores, abs=1e-5)
    again = tunerhub.predict(folder, f"out.{suffix}")
    assert again[1]["text"] == "=one two" and again[1]["scores_2"] == pytest.approx(expected[1], abs=1e-5)


def test_new_rows_are_read_by_the_columns_of_training_or_the_difference_is_named(cli, capsys):
    train(encoder("base"), [{"review": row["text"], "team": row["label"]} for row in labelled(8)], SGD)
    train("base", labelled(8, form="pair"), SGD, work_dir="pairs")
    assert cli("export", "run", "--to", "merged", "--merge")[0] == 0
    [expected] = ours("run", [{"review": "the fox"}])
    capsys.readouterr()
    assert ours("merged", [{"text": "one", "review": "the fox", "team": "x"}]) == [pytest.approx(expected, abs=1e-5)]
    assert "which are only copied: text." in " ".join(capsys.readouterr().err.split())
    ours("merged", [{"customer": "one two"}])
    assert "trained on a text (review), and is now given a text (customer)" in " ".join(capsys.readouterr().err.split())
    with pytest.raises(tunerhub.UserError, match=r"read as a text \(text\), but the model was trained on a pair"):
        ours("pairs", ["the fox"])
    with pytest.raises(tunerhub.UserError, match="read as a pair of texts"):
        ours("run", [{"premise": "one", "hypothesis": "two"}])


def test_an_export_reads_the_columns_that_training_read(cli, llama):
    rows = [{"prompt": row["text"], "completion": row["label"]} for row in labelled(8)]
    train(
        llama,
        rows,
        SGD,
        {"trainer.type": "classify", "preprocessor.tgt_txt": "completion"},
        {"train.hooks.checkpoint.interval": 4},
    )
    assert cli("export", "run", "--to", "merged", "--merge")[0] == 0
    expected = [pytest.approx(scores, abs=1e-5) for scores in ours("run", [row["prompt"] for row in rows])]
    assert ours("merged", rows) == expected and ours(next(Path("run/checkpoints").iterdir()), rows) == expected


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (
            ["chat", "base", "--prompt", "Hi"],
            "of no use to chat. For a file of rows, use `tunerhub predict base --data",
        ),
        (["serve", "base"], "of no use to serve"),
        (["export", "base", "--to", "out", "--format", "gguf"], "this one scores texts"),
        (
            ["predict", "base", "--data", "rows.jsonl", "--to", "a.csv", "--temperature", 1],
            "a temperature is for sampling",
        ),
        (["predict", "bert", "--data", "rows.jsonl", "--to", "a.csv"], "bert has no head that scores texts"),
    ],
)
def test_what_needs_a_model_that_writes_says_what_to_use(cli, command, message):
    with_head("base", "llama"), encoder("bert"), write_rows("rows.jsonl", labelled(3))
    status, _, err = cli(*command)
    assert status == 2 and message in " ".join(err.split())


@pytest.mark.slow
@pytest.mark.parametrize("problem", ["single", "multi", "number"])
def test_the_report_has_the_confusions_and_the_most_confident_mistakes(problem):
    def marked(rows):
        return [row | {"label": f"<b>{row['label']}"} if problem == "single" else row for row in rows]

    rows, val = marked(labelled(8, problem)), marked(labelled(20, problem, "pair", seed=2))
    train(encoder("base"), rows, SGD, FULL, {"train.hooks.report": {"mistakes": 3}}, val=val)
    scores = stock_scores(stock_pipeline("run/model"), val)
    sizes = []
    for row, found in zip(val, scores, strict=True):
        if problem == "number":
            sizes.append(abs(found["value"] - row["label"]))
        else:
            wrong = [abs(score - (name in row["label"])) for name, score in found.items()]
            is_right = max(found, key=found.get) == row["label"] if problem == "single" else max(wrong) < 0.5
            sizes.append(0 if is_right else max(found.values() if problem == "single" else wrong))
    shown, page = json.loads(Path("run/answers.json").read_text())["classifier"], Path("run/report.html").read_text()
    assert [row["size"] for row in shown["mistakes"]] == pytest.approx(sorted(sizes)[:-4:-1], abs=1e-5)
    assert shown["mistakes"][0]["text"] in page and "have loss" not in page
    assert ("Confusion matrix" in page) == (problem == "single")
    if problem == "single":
        names = shown["confusions"]["names"]
        said = [(row["label"], max(found, key=found.get)) for row, found in zip(val, scores, strict=True)]
        assert shown["confusions"]["counts"] == [[said.count((true, other)) for other in names] for true in names]
        assert "&lt;b&gt;Billing" in page and "<b>Billing" not in page
