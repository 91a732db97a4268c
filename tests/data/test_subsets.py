"""Several subsets as one source, and a text file as lines."""

from pathlib import Path

import openpyxl
import pytest
from support import pairs, prepared, write_rows

from tunerhub import UserError
from tunerhub.config.schema import Source
from tunerhub.data.readers import plain_text
from tunerhub.data.sources import open_source
from tunerhub.data.stream.corpus import open_corpus
from tunerhub.data.stream.reader import first_rows
from tunerhub.preprocessors import shapes

TEXTS = {"en": ["a", "b"], "zh": ["猫"], "fr": ["ça", "où"]}


def stored(source):
    return [row.data["text"] for row in open_source(source, "train", shapes.KNOWN).rows()]


def streamed(source):
    corpus = open_corpus([source], "train", shapes.KNOWN, "huggingface", None, 0)
    return [row.data["text"] for row in first_rows(corpus, 0, 100).rows()]


def folders():
    for name, texts in TEXTS.items():
        Path("set/data", name).mkdir(parents=True)
        write_rows(f"set/data/{name}/train.jsonl", [{"text": text} for text in texts])
        write_rows(f"set/data/{name}/test.jsonl", [{"text": "held"}])
    return "set"


def carded():
    Path("set").mkdir()
    for number, texts in enumerate(TEXTS.values()):
        write_rows(f"set/{number}.jsonl", [{"text": text} for text in texts])
    listed = "".join(f"- config_name: {name}\n  data_files: {number}.jsonl\n" for number, name in enumerate(TEXTS))
    Path("set/README.md").write_text(f"---\nconfigs:\n{listed}---\n")
    return "set"


def workbook(path="a.xlsx"):
    book = openpyxl.Workbook()
    for name, texts in TEXTS.items():
        sheet = book.create_sheet(name)
        for text in ("text", *texts):
            sheet.append([text])
    book.save(path)
    return path


def folder_of_workbooks():
    Path("set/en").mkdir(parents=True)
    workbook("set/en/a.xlsx")
    return "set"


LAYOUTS = [folders, carded, workbook, folder_of_workbooks]


@pytest.mark.parametrize("read", [stored, streamed])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_subsets_are_read_in_the_lists_order_within_one_limit(layout, read):
    name = layout()
    assert read(Source(name=name, subset=["fr", "en"])) == ["ça", "où", "a", "b"]
    assert read(Source(name=name, subset=["fr", "en"], limit=3)) == ["ça", "où", "a"]
    assert read(Source(name=name, subset="zh")) == read(Source(name=name, subset=["zh"])) == ["猫"]
    with pytest.raises(UserError, match=r"has no (subset|sheet) 'frr'\. Did you mean 'fr'"):
        read(Source(name=name, subset=["en", "frr"]))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_sample_is_drawn_over_all_the_subsets(llama, layout):
    data = prepared(llama, [{"name": layout(), "subset": ["zh", "en"], "sample": 6}])
    assert pairs(data.train) == pairs(prepared(llama, [{"text": text} for text in "猫ab猫ab"]).train)


def test_a_change_in_a_later_subset_is_not_served_from_the_cache(llama):
    data = [{"name": folders(), "subset": ["en", "zh"]}]
    assert len(prepared(llama, data).train) == 3
    write_rows("set/data/zh/train.jsonl", [{"text": "one"}, {"text": "two"}])
    assert len(prepared(llama, data).train) == 4


def test_a_readers_note_on_a_subset_is_kept_within_a_limit():
    folders()
    Path("set/data/fr/train.jsonl").write_text('{"text": "Le café est très bon à Noël, déjà."}\n' * 9, "cp1252")
    opened = open_source(Source(name="set", subset=["zh", "fr"], limit=2), "train", shapes.KNOWN)
    assert len(list(opened.rows())) == 2 and "cp1252" in opened.findings[0][1]


@pytest.mark.parametrize("read", [stored, streamed])
@pytest.mark.parametrize(
    ("name", "subset", "message"),
    [
        ("a.jsonl", ["en", "zh"], "a.jsonl has no subsets"),
        ("*.jsonl", ["en"], "has no subsets"),
        ("set/data/en", ["en", "zh"], "has no subsets"),
        ("set", ["en", "en"], "each once"),
        ("set", [], "one or more"),
    ],
)
def test_a_list_never_gives_the_same_rows_again(read, name, subset, message):
    folders()
    write_rows("a.jsonl", [{"text": "a"}])
    with pytest.raises(UserError, match=message):
        read(Source(name=name, subset=subset))


def test_a_single_name_that_a_folder_lacks_is_warned_of(capsys):
    assert len(stored(Source(name=folders(), subset="frr"))) == 5
    assert "has no subset 'frr', so all of it is read" in capsys.readouterr().err


@pytest.mark.parametrize("read", [stored, streamed])
def test_only_line_ends_part_lines_and_their_text_stays(read):
    lines = ['{"text": "no JSON"}', "prompt,completion", "  007 ", "a\u2028b\x0cc\x85d", "last"]
    Path("a.txt").write_bytes(("\r\n".join(lines[:2]) + "\n\n \t\n\ufeff" + "\n".join(lines[2:])).encode("utf-8-sig"))
    assert read(Source(name="a.txt", format="lines")) == lines


def test_a_line_is_an_example_and_a_row_to_hold_out(llama):
    Path("a.txt").write_text("one\ntwo\nthree\n")
    data = prepared(llama, [{"name": "a.txt", "format": "lines", "val_size": 1}])
    expected = prepared(llama, [{"text": text} for text in ("one", "two", "three")], {"dataset.val_size": 1})
    assert (pairs(data.train), pairs(data.val)) == (pairs(expected.train), pairs(expected.val))


def test_an_endless_line_is_refused_with_its_place(monkeypatch):
    monkeypatch.setattr(plain_text, "MAX_ROW_CHARACTERS", 100)
    Path("a.txt").write_text("one\n" + "x" * 200)
    with pytest.raises(UserError, match=r"a\.txt, line 2: the row is longer"):
        stored(Source(name="a.txt", format="lines"))
