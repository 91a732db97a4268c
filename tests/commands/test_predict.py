import datetime
import json
import signal
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from launching import completed
from row_support import shown
from support import chat, load, stock_answer, train, write_rows
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import tunerhub
from tunerhub import disk
from tunerhub.build.saved_model import SavedModel
from tunerhub.commands.predict.predictor import Answering, Sampling, open_predictor
from tunerhub.commands.predict.progress import Progress
from tunerhub.data import writers
from tunerhub.testing import tiny_model, tiny_tokenizer

FEW = ("--max-new-tokens", 5)
SAMPLED = (*FEW, "--temperature", 2)
ONE_STEP = {"train.max_steps": 1, "train.optimizer.lr": 0.01}
ROWS = [{"id": number, "prompt": "one " * (1 + number % 3)} for number in range(9)]


def lines(path="out.jsonl"):
    return [json.loads(line) for line in Path(path).read_text().split("\n")[:-1]]


def stock(folder, *texts, system=None):
    return stock_answer(load(folder), AutoTokenizer.from_pretrained(folder), chat(*texts, system=system)["messages"], 5)


def leftovers():
    return sorted(path.name for path in Path().glob(".*out*"))


@pytest.fixture
def predict(cli, llama):
    write_rows("rows.jsonl", ROWS)
    return lambda *flags, model=llama, data="rows.jsonl", to="out.jsonl": cli(
        "predict", model, "--data", data, "--to", to, *flags
    )


@pytest.fixture
def no_weights(monkeypatch):
    return lambda: monkeypatch.setattr(SavedModel, "load", lambda self: pytest.fail("the weights were loaded"))


@pytest.fixture
def answered(monkeypatch):
    """The numbers of the rows that were answered. The first command is interrupted after four."""
    numbers, real = [], Answering.answers

    def answers(*arguments):
        for number, outcome in real(*arguments):
            numbers.append(number)
            yield number, outcome
            if len(numbers) == 4:
                raise KeyboardInterrupt

    monkeypatch.setattr(Answering, "answers", answers)
    return numbers


def test_each_row_gets_stock_transformers_answer_or_its_error_in_order(predict, llama):
    rows = [
        {"id": "007", "prompt": "one two three " * 9, "completion": "the fox"},
        {"prompt": "", "late": {"a": [1.5]}},
        chat("one", "two", "three"),
        {"prompt": "z" * 600},
    ]
    Path("some.jsonl").write_text(Path(write_rows("some.jsonl", rows)).read_text() + '{"prompt": oops}\n{}\n')
    status, out, err = predict(*FEW, data="some.jsonl")
    first, empty, third, long, broken, blank = lines()
    assert (status, out, leftovers()) == (0, "", [])
    assert first == rows[0] | {"prediction": stock(llama, rows[0]["prompt"]), "truncated": True}
    assert third["prediction"] == stock(llama, "one", "two", "three")
    assert empty == rows[1] | {"error": "the prompt is empty"}
    assert "was made for 512" in long["error"] and "line 5: not valid JSON" in broken["error"] and blank["error"]
    assert "4 of 6 rows can't be answered. some.jsonl, line 2" in err and "2 of 2 answers had not ended" in err
    assert "only copied" not in err


@pytest.mark.slow
def test_a_run_asks_as_it_was_trained_and_so_does_its_export(predict, cli, llama):
    rows = [{"title": text, "tag": "the fox"} for text in ("one", "one", "two")]
    preprocessor = {"src_txt": "Tag: {title}", "tgt_txt": "tag", "system": "Be brief", "plugins": {"dedupe": {}}}
    result = train(llama, rows, ONE_STEP, {"preprocessor": preprocessor})
    Path("new.csv").write_text("title,tag,owner\none,,Ann\none,,Ann\ntwo,no,Bo\n")
    status, _, err = predict(*FEW, model="run", data="new.csv")
    expected = [stock("run/model", f"Tag: {row['title']}", system="Be brief") for row in rows]
    assert [row["prediction"] for row in lines()] == expected
    assert status == 0 and "only copied: owner." in err
    assert cli("export", "run", "--to", "exported")[0] == 0
    for model in (result, "exported"):
        made = tunerhub.predict(model, ["one", "one", "two"], max_new_tokens=5)
        assert [row["title"] for row in made] == ["one", "one", "two"]
        assert [row["prediction"] for row in made] == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("row", "asked", "cfg", "prompt"),
    [
        ({"a": "one", "target": "two"}, {"a": "one"}, {"preprocessor.src_txt": "Say {a}"}, chat("Say one")),
        ({"a": "one"}, {"a": "one"}, {"preprocessor.src_txt": "Say {a}"}, "Say one"),
        (
            {"q": "one", "good": "two", "bad": "no"},
            {"q": "one", "bad": "no"},
            {"preprocessor": {"src_txt": "q", "tgt_txt": "good", "rejected_txt": "bad"}},
            chat("one"),
        ),
        (
            {"question": "one", "passage": "two", "answer": "no"},
            {"question": "one", "passage": "two"},
            {"dataset.train": [{"name": "train.jsonl", "columns": {"passage": "input"}}]},
            chat("one\n\ntwo"),
        ),
    ],
    ids=["chat", "documents", "pairs", "renamed"],
)
def test_what_only_the_run_knows_decides_the_prompt(llama, row, asked, cfg, prompt):
    train(llama, None, ONE_STEP, {"dataset.train": write_rows("train.jsonl", [row])}, cfg)
    tokenizer = AutoTokenizer.from_pretrained(llama)
    if isinstance(prompt, dict):
        prompt = tokenizer.apply_chat_template(prompt["messages"], add_generation_prompt=True, tokenize=False)
    made = open_predictor("run", (), Sampling(tunerhub.Decoding(1))).prompt(asked)
    assert (made.ids, made.unused) == (tokenizer.encode(prompt), [])


@pytest.mark.slow
def test_a_learnt_answer_stops_and_has_no_space_of_the_prompts(llama):
    cfg = {"preprocessor": {"type": "text", "src_txt": "{q} is ", "tgt_txt": "a"}, "tuner.type": "full"}
    result = train(llama, [{"q": "one", "a": "the fox"}], cfg, {"train.optimizer.lr": 5e-3, "train.max_steps": 40})
    assert tunerhub.predict(result, [{"q": "one"}]) == [{"q": "one", "prediction": "the fox"}]


def test_an_encoder_decoder_answers():
    folder = tiny_model("t5", "t5")
    model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    output = model.generate(**tokenizer("say: one", return_tensors="pt"), max_new_tokens=5)
    [row] = tunerhub.predict(folder, ["one"], max_new_tokens=5, cfg={"preprocessor.source_prefix": "say: "})
    assert row["prediction"] == tokenizer.decode(output[0], skip_special_tokens=True)


def test_python_takes_rows_of_any_kind_and_leaves_them_as_they_are(llama):
    rows = [{"prompt": "one", "error": "E42"}, {"prompt": None, "error": "E7"}]
    expected = [
        rows[0] | {"prediction": stock(llama, "one"), "truncated": True},
        rows[1] | {"error_2": "prompt has no value. Fill it in, or remove the row"},
    ]
    for given in (iter(rows), pd.DataFrame(rows, dtype=object), Path(write_rows("rows.jsonl", rows))):
        assert tunerhub.predict(llama, given, max_new_tokens=5) == expected
    assert "prediction" not in rows[0] and tunerhub.predict(llama, []) == []
    for model, given, options, message in (
        (llama, rows[0], {}, "must be rows"),
        (object(), rows, {}, "model must be a name"),
        (llama, rows, {"max_new_tokens": 0}, "at least 1"),
        (llama, rows, {"temperature": -1}, "from 0 to 100"),
    ):
        with pytest.raises(tunerhub.UserError, match=message):
            tunerhub.predict(model, given, **options)


@pytest.mark.parametrize("to", ["out.csv", "out.xlsx"])
def test_a_table_has_the_columns_of_all_rows_and_keeps_an_earlier_prediction(predict, to):
    write_rows("some.jsonl", [{"prompt": "one", "prediction": "007"}, {"prompt": "", "late": [1, "a"]}])
    assert predict(*FEW, data="some.jsonl", to=to)[0] == 0
    table = (pd.read_csv if to.endswith("csv") else pd.read_excel)(to, dtype=str).fillna("")
    assert list(table) == ["prompt", "prediction", "late", "prediction_2", "truncated_2", "error_2"]
    assert table.drop(columns=["prediction_2", "truncated_2"]).values.tolist() == [
        ["one", "007", "", ""],
        ["", "", '[1, "a"]', "the prompt is empty"],
    ]


def test_parquets_types_come_through(predict):
    when = datetime.datetime(2024, 1, 2, 3, 4)
    pq.write_table(pa.table({"prompt": ["one"], "at": [when], "x": [float("nan")], "v": [[1, 2]]}), "rows.parquet")
    assert predict(*FEW, data="rows.parquet")[0] == 0
    assert lines()[0].items() >= {"at": "2024-01-02T03:04:00", "x": None, "v": [1, 2]}.items()


def test_a_prediction_too_long_for_a_cell_goes_on_in_the_next(predict, monkeypatch):
    text = "🙂a\x1b" * 9000
    monkeypatch.setattr(tunerhub.Chat, "answer_text", lambda self, ids: text)
    assert "too long for a cell" in predict(*FEW, data=write_rows("one.jsonl", ROWS[:1]), to="out.xlsx")[2]
    parts = pd.read_excel("out.xlsx").filter(like="prediction").iloc[0]
    assert "".join(parts).replace("_x001B_", "\x1b") == text


def test_a_resume_does_only_the_other_rows_and_gives_the_same_file(predict, answered):
    status, _, err = predict(*SAMPLED)
    assert status == 130 and "4 answers are kept" in err and not Path("out.jsonl").exists()
    with Path(".progress-out.jsonl").open("a") as file:
        file.write('{"row": 8, "outcome": {"prediction": "half of a line' + "." * 999)
    assert predict(*SAMPLED, "--resume")[0] == 0
    assert sorted(answered) == list(range(9)) and leftovers() == []
    assert predict(*SAMPLED, "--resume", to="whole.jsonl")[0] == 0
    assert Path("out.jsonl").read_bytes() == Path("whole.jsonl").read_bytes()
    assert len({row["prediction"] for row in lines()}) == 9
    predict(*SAMPLED, "--seed", 1, to="other.jsonl")
    assert lines("other.jsonl") != lines()


def test_a_resume_refuses_any_change(predict, answered, no_weights):
    predict(*SAMPLED)
    before = Path(".progress-out.jsonl").read_bytes()
    no_weights()
    other_rows = write_rows("other.jsonl", [*ROWS[:-1], ROWS[-1] | {"id": 99}])
    for flags, options, message in (
        ((), {}, "Go on with --resume"),
        (("--resume", "--seed", 1), {}, "--seed changed from 0 to 1"),
        (("--resume", "--max-new-tokens", 6), {}, "--max-new-tokens changed from 5 to 6"),
        (("--resume", "--cfg", "preprocessor.system=Hi"), {}, "the way that prompts are written changed"),
        (("--resume", "--cfg", "model.dtype=bf16"), {}, "model.dtype changed"),
        (("--resume",), {"data": other_rows}, "the data changed"),
        (("--resume",), {"model": tiny_model("other", seed=1)}, "the model changed"),
    ):
        status, _, err = predict(*SAMPLED, *flags, **options)
        assert status == 2 and message in err
    assert Path(".progress-out.jsonl").read_bytes() == before


def test_a_resume_on_another_day_keeps_the_first_days_date(predict, answered):
    template = "{{ strftime_now('%Y') }}" + tiny_tokenizer().chat_template
    model = tiny_model("dated", tokenizer=tiny_tokenizer(chat_template=template))
    predict(*FEW, "--cfg", "preprocessor.date=2001-02-03", model=model)
    assert predict(*FEW, "--resume", model=model)[0] == 0


def test_a_file_that_appears_meanwhile_is_kept_and_so_are_the_answers(predict, monkeypatch, no_weights):
    def write(path, columns, rows):
        path.write_text("ours")
        Path("out.jsonl").write_text("theirs")

    with monkeypatch.context() as patched:
        patched.setitem(writers.WRITERS, ".jsonl", write)
        assert "Move it elsewhere" in predict(*FEW)[2]
    no_weights()
    assert predict(*FEW, "--resume")[0] == 2 and Path("out.jsonl").read_text() == "theirs"
    Path("out.jsonl").unlink()
    assert predict(*FEW, "--resume")[0] == 0 and len(lines()) == 9


def test_a_kill_just_after_the_file_appears_needs_only_tidying(predict, monkeypatch):
    def interrupt(self):
        raise KeyboardInterrupt

    with monkeypatch.context() as patched:
        patched.setattr(Progress, "delete", interrupt)
        assert predict(*FEW)[0] == 130
    assert predict(*FEW, "--resume")[0] == 0 and len(lines()) == 9 and leftovers() == []


def test_mistakes_are_refused_before_the_weights_load(predict, no_weights, monkeypatch):
    no_weights()
    monkeypatch.setattr(writers, "SHEET_ROWS", 9)
    Path("taken.csv").write_text("mine")
    Path(".progress-notes.csv").write_text("mine")
    Path("twice.csv").write_text("prompt,note,note\none,a,b\n")
    long = write_rows("long.jsonl", [{"prompt": "one", "note": "z" * 32_768}])
    for flags, options, message in (
        ((), {"to": "out.json"}, "must end in .jsonl, .csv or .xlsx"),
        ((), {"to": "nowhere/out.csv"}, "a folder that exists"),
        (("--resume",), {"to": "taken.csv"}, "is never replaced"),
        (("--resume",), {"to": "notes.csv"}, "did not write it"),
        (("--top-p", 0.5), {}, "Set a temperature"),
        ((), {"data": write_rows("odd.jsonl", [{"body": "one"}] * 3)}, "no row can be answered. odd.jsonl, line 1"),
        ((), {"data": "twice.csv"}, "2 columns are named 'note'"),
        ((), {"data": long, "to": "out.xlsx"}, "line 1 doesn't fit a workbook: a cell holds 32,767"),
        ((), {"to": "out.xlsx"}, "line 9 doesn't fit a workbook"),
    ):
        status, _, err = predict(*flags, **options)
        assert status == 2 and message in err
    with disk.claimed(Path("out.jsonl")):
        assert "another process is writing" in predict()[2]
    assert leftovers() == [] and Path("taken.csv").read_text() == Path(".progress-notes.csv").read_text() == "mine"


@pytest.mark.slow
def test_sigkill_loses_no_answer(predict, python, llama):
    write_rows("many.jsonl", [{"prompt": f"one {number}"} for number in range(300)])
    killed_at_an_answer = (
        "import os, sys\nimport tunerhub.cli\nfrom tunerhub import Chat\n"
        "real, calls = Chat.answer_text, iter(range(999))\n"
        "Chat.answer_text = lambda *given: os.kill(os.getpid(), 9) if next(calls) == 100 else real(*given)\n"
        "tunerhub.cli.main(sys.argv[1:])\n"
    )
    Path("killed.py").write_text(killed_at_an_answer)
    command = [python, "killed.py", "predict", llama, "--data", "many.jsonl", "--to", "out.csv", *SAMPLED]
    assert completed(command)[0] in (-signal.SIGKILL, 128 + signal.SIGKILL)
    status, _, err = predict(*SAMPLED, "--resume", data="many.jsonl", to="out.csv")
    assert status == 0 and "100 of 300 rows are already answered" in err
    predict(*SAMPLED, data="many.jsonl", to="whole.csv")
    assert Path("out.csv").read_bytes() == Path("whole.csv").read_bytes() and leftovers() == []


@pytest.mark.parametrize("kind", ["auto", "text"])
def test_a_format_string_whose_columns_are_all_empty_asks_nothing(llama, kind):
    cfg = {"preprocessor": {"type": kind, "src_txt": "Which {{team}}? {title}: {body}", "tgt_txt": "team"}}
    rows = [{"title": "", "body": "one"}, {"title": " ", "body": None}, {"title": "one", "text": "two"}]
    answered, blank, misnamed = tunerhub.predict(llama, rows, max_new_tokens=1, cfg=cfg)
    assert "prediction" in answered and blank["error"] == "all the columns of the prompt are empty"
    assert "names 'body', which the row lacks" in misnamed["error"] and "output" not in misnamed["error"]


def test_training_counts_such_a_row_as_incomplete(llama):
    rows = [{"body": "one", "team": "a"}, {"body": "", "team": "b"}]
    with pytest.raises(tunerhub.UserError, match="1 all the columns of the prompt are empty"):
        train(llama, rows, {"preprocessor.src_txt": "Which? {body}", "preprocessor.tgt_txt": "team"})


def test_chats_end_in_the_models_answers_and_train_on_those(predict, llama):
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": {}}}}]
    rows = [
        {"id": 7, "instruction": "one", "input": "two", "output": "negative", "system": "story"},
        {"query": "one", "response": "own", "history": [["two", "three"]]},
        chat("one", "own") | {"tools": tools},
        chat("two"),
        {"prompt": "", "response": "own"},
    ]
    assert predict("--chats", *FEW, data=write_rows("mixed.jsonl", rows))[0] == 0
    *answered, failed = lines()
    asked = [chat("one\n\ntwo", system="story"), chat("two", "three", "one"), chat("one"), chat("two")]
    for row, question in zip(answered, asked, strict=True):
        assert row["messages"] == [*question["messages"], {"role": "assistant", "content": row["response"]}]
    assert answered[0]["response"] == stock(llama, "one\n\ntwo", system="story")
    assert [row["labels"] for row in answered] == ["negative", "own", "own", None]
    assert answered[0].keys() == {"id", "messages", "response", "labels", "truncated"} and answered[2]["tools"] == tools
    assert failed == {"row": rows[-1], "error": "the prompt is empty"}

    written = chat("one", "two") | {"response": "two", "labels": "negative"}
    assert shown(llama, written) == shown(llama, chat("one", "two"))
    assert "must end in .jsonl" in predict("--chats", to="out.csv")[2]
