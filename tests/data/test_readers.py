"""However a file was saved, its rows come back as they were typed."""

import csv
import datetime
import gzip
import io
import json
import random
from pathlib import Path

import datasets
import fsspec
import openpyxl
import pandas as pd
import pytest

from tunerhub import UserError
from tunerhub.config.schema import Source
from tunerhub.data import rows as row_limits
from tunerhub.data.readers import json_rows, plain_text
from tunerhub.data.sources import open_source
from tunerhub.preprocessors import cells, shapes

TRICKY = ["None", "NA", "007", "1.50", "4", "2024-01-05", "true", "null", " lead", "trail ", "=1+1", "a,b;c\td|e"]
TRICKY += ['"quoted"', 'say "hi", then', "two\nlines", "{x}", "[1]", "back\\slash", "prompt", "#1", "it's"]
WESTERN, CHINESE = ["café", "“naïve” – €5", "ação", "Größe"], ["你好，世界。", "今天天气很好", "请问这是什么？"]


def read(name, side="train", **options):
    found = []
    for row in open_source(Source(name=str(name), **options), side, shapes.KNOWN).rows():
        assert row.problem is None, row
        found.append(row.data)
    return found


def texts(name, **options):
    return [{key: cells.text(value, key) for key, value in cells.by_key(row).items()} for row in read(name, **options)]


def table(seed, extra=()):
    rng = random.Random(seed)

    def cell():
        return " ".join(rng.choices([*TRICKY, *extra], k=rng.choice((1, 1, 3))))

    return [{"prompt": " ".join(extra) or "Q", "completion": "A"}] + [
        {"prompt": cell(), "completion": cell()} for _ in range(rng.randint(1, 8))
    ]


def as_csv(rows, header=("prompt", "completion"), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows([header, *(row.values() for row in rows)])
    return text.getvalue()


def as_lines(rows, **options):
    return "".join(json.dumps(row, ensure_ascii=False, **options) + "\n" for row in rows)


def as_workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, records in sheets.items():
        sheet = book.create_sheet(title)
        for record in records:
            sheet.append(list(record))
            for cell in sheet[sheet.max_row]:
                cell.data_type = "s" if cell.data_type == "f" else cell.data_type
    book.save(content := io.BytesIO())
    return content.getvalue()


def by_pandas(method, **options):
    def write(rows):
        getattr(pd.DataFrame(rows), method)(content := io.BytesIO(), **options)
        return content.getvalue()

    return write


def records(rows):
    return [("prompt", "completion"), *(row.values() for row in rows)]


WAYS = {
    "lines.jsonl": as_lines,
    "lines under another name.json": as_lines,
    "lines under a text name.txt": as_lines,
    "pretty objects in a row.json": lambda rows: as_lines(rows, indent=2),
    "blank lines and CRLF.jsonl": lambda rows: "\r\n" + as_lines(rows).replace("\n", "\r\n\r\n"),
    "joined files with marks.jsonl": lambda rows: "".join("\ufeff" + as_lines([row]) for row in rows),
    "array.json": json.dumps,
    "array under another name.csv": lambda rows: json.dumps(rows, indent=4),
    "wrapped.json": lambda rows: json.dumps({"version": 1.0, "meta": {"a": 1}, "data": rows}),
    "wrapped twice.json": lambda rows: json.dumps({"result": {"items": rows}}),
    "splits.json": lambda rows: json.dumps({"test": rows[:1], "train": rows}),
    "PowerShell.json": lambda rows: json.dumps({"value": rows, "Count": len(rows)}, indent=4).encode("utf-16"),
    "lists of cells.json": lambda rows: json.dumps(pd.DataFrame(rows).to_dict("list")),
    **{f"{way}.json": by_pandas("to_json", orient=way) for way in ("columns", "index", "split", "records")},
    "table.json": by_pandas("to_json", orient="table", index=False),
    "gzipped.jsonl.gz": lambda rows: gzip.compress(as_lines(rows).encode()),
    "gzipped unannounced.csv": lambda rows: gzip.compress(as_csv(rows).encode()),
    "plain.csv": as_csv,
    "Excel UTF-8.csv": lambda rows: as_csv(rows, lineterminator="\r\n").encode("utf-8-sig"),
    "all CRLF.csv": lambda rows: as_csv(rows).replace("\n", "\r\n"),
    "old Mac.csv": lambda rows: as_csv(rows).replace("\n", "\r"),
    "semicolons.csv": lambda rows: as_csv(rows, delimiter=";"),
    "declared.csv": lambda rows: "sep=|\n" + as_csv(rows, delimiter="|"),
    "tabs.tsv": lambda rows: as_csv(rows, delimiter="\t"),
    "Excel Unicode.txt": lambda rows: as_csv(rows, delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "no mark.csv": lambda rows: as_csv(rows).encode("utf-16-le"),
    "PowerShell.csv": lambda rows: "#TYPE System.Object\n" + as_csv(rows, quoting=csv.QUOTE_ALL),
    "title.csv": lambda rows: "Support answers,\nExported Monday, by hand\n,\n" + as_csv(rows) + ",\n\n",
    "headers.csv": lambda rows: as_csv(rows, header=(" Prompt", "COMPLETION ")),
    "joined.csv": lambda rows: as_csv(rows[:1]) + as_csv(rows[1:]),
    "with an index.csv": by_pandas("to_csv"),
    "book.xlsx": lambda rows: as_workbook(Notes=[["Read me"]], Data=[["A title"], [], *records(rows)]),
    "book under another name.csv": lambda rows: as_workbook(test=records(rows[:1]), train=records(rows)),
    "frame.parquet": by_pandas("to_parquet"),
    "frame.arrow": by_pandas("to_feather"),
}


def save(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


@pytest.mark.parametrize("name", WAYS)
def test_every_way_of_saving_gives_the_rows_as_typed(name):
    for seed in range(25):
        rows = table(seed, [(), WESTERN + CHINESE + ["😀", "\u2028"]][seed % 2])
        indexes = [{"unnamed: 0": str(number)} if name == "with an index.csv" else {} for number in range(len(rows))]
        assert texts(save(name, WAYS[name](rows))) == list(map(dict.__or__, indexes, rows)), seed


@pytest.mark.parametrize(("encoding", "words"), [("cp1252", WESTERN), ("gb18030", CHINESE), ("utf-32", CHINESE)])
@pytest.mark.parametrize("write", [as_csv, as_lines])
def test_older_encodings_are_recognised(encoding, words, write):
    for seed in range(25):
        rows = table(seed, random.Random(seed).sample(words, 2))
        assert texts(save("a.csv", write(rows).encode(encoding))) == rows


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("shift_jis", "これは日本語の文章です。ありがとう"),
        ("euc_jp", "これは日本語の文章です。ありがとう"),
        ("cp1250", "Dzień dobry, to był miły człowiek"),
        ("cp1254", "Bugün hava nasıl? Çok güzel, güneşli ve sıcak. İyi günler"),
        ("cp1253", "Καλημέρα, τι κάνεις;"),
        ("cp1251", "Это русский текст, и он довольно длинный"),
        ("big5", "這是一段繁體中文的文字，請問您今天好嗎"),
        ("euc_kr", "이것은 한국어 문장입니다 오늘 날씨가 정말 좋습니다 감사합니다"),
    ],
)
def test_other_encodings_are_read_rightly(encoding, text):
    rows = [{"prompt": "Q", "completion": text}]
    assert read(save("a.csv", as_csv(rows).encode(encoding))) == rows


@pytest.mark.parametrize("english", ["It is the capital of France. ", "It’s the capital of France – or Paris. "])
def test_an_encoding_that_the_text_does_not_settle_is_asked_for(english):
    rows = [{"prompt": "What is that?", "completion": english * 9}] * 9 + [{"prompt": "Q", "completion": CHINESE[0]}]
    save("a.csv", as_csv(rows).encode("gb18030"))
    with pytest.raises(UserError, match=r"a.csv is not UTF-8, and its text fits several .* name a data file's"):
        read("a.csv")
    assert read("a.csv", encoding="gb18030") == rows


def test_a_damaged_utf8_file_is_not_taken_for_another_encoding():
    with pytest.raises(UserError, match="line 3: the byte 0xe9 is not UTF-8"):
        read(save("a.csv", "prompt,completion\ncafé,thé\n".encode() + b"caf\xe9,x\n"))


def test_json_values_keep_their_spelling():
    values = ['"four"', "4", '"4"', '"2024-01-05"', "1.50", "1e3", "true"]
    save("a.jsonl", "".join(f'{{"prompt": "Q", "completion": {value}}}\n' for value in values))
    assert [row["completion"] for row in texts("a.jsonl")] == [value.strip('"') for value in values]


def test_values_that_straddle_the_readers_blocks(monkeypatch):
    rows = table(3, CHINESE) * 3
    for block in range(1, 40):
        monkeypatch.setattr(json_rows, "_BLOCK", block)
        assert read(save("a.json", json.dumps(rows, indent=1))) == read(save("b.jsonl", as_lines(rows))) == rows


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [{"role": "user", "content": "Q"}], "tools": [{"name": "f"}]},
        {"conversations": [{"from": "human", "value": "Q"}]},
        {"question": "Q", "answer": "A", "sources": [{"text": "a"}]},
        {"input_ids": [1, 2], "labels": [1, 2]},
        {"text": "a"},
        {"text": "the document", "entities": [{"start": 1, "text": "doc"}]},
        {"prompt": {"text": "q"}, "response": {"text": "a"}},
    ],
)
def test_a_file_of_one_row_is_not_taken_for_a_wrapper(row):
    assert read(save("a.json", json.dumps(row, indent=2))) == [row]


def test_a_line_may_be_a_bare_list_of_messages():
    messages = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
    messages = [dict(reversed(message.items())) for message in messages]
    for content in (as_lines([messages] * 2, indent=2), json.dumps([messages] * 2), json.dumps({"a": [messages] * 2})):
        assert read(save("a.json", content)) == [{"messages": messages}] * 2


def test_a_tsv_that_does_not_quote_keeps_its_quotes():
    assert read(save("a.tsv", 'prompt\tcompletion\n"Hi" he said\t5" nails\n')) == [
        {"prompt": '"Hi" he said', "completion": '5" nails'}
    ]


def test_a_space_after_every_comma_belongs_to_the_delimiter():
    assert read(save("a.csv", 'prompt, completion\nQ, "A, B"\n')) == [{"prompt": "Q", "completion": "A, B"}]
    rows = read(save("a.csv", 'prompt, completion\n"Q\nR,S","A"\nQ, 007\n'))
    assert [row["completion"] for row in rows] == ["A", "007"]
    rows = read(save("a.csv", "prompt, completion\nQ,A\nQ, indented\n"))
    assert [row["completion"] for row in rows] == ["A", " indented"]


def test_a_workbooks_numbers_and_dates_read_as_shown():
    book = openpyxl.Workbook()
    book.active.append(["text"])
    shown = [(7, "000", "007"), (1.5, "0.00", "1.50"), (0.25, "0%", "25%"), (4.0, "General", "4")]
    shown += [(2.5, "0", "3"), (0.125, "0.00", "0.13"), (1234.5, "#,##0.00", "1,234.50")]
    shown += [(0.1 + 0.2, "General", "0.3"), (datetime.datetime(2024, 1, 5), "yyyy-mm-dd", "2024-01-05")]
    for value, style, _ in shown:
        book.active.append([value])
        book.active.cell(book.active.max_row, 1).number_format = style
    book.save("a.xlsx")
    assert read("a.xlsx") == [{"text": text} for *_, text in shown]


def test_a_formula_that_was_never_calculated_is_an_error():
    book = openpyxl.Workbook()
    for record in (["prompt", "completion"], ["Q", "=1+1"]):
        book.active.append(record)
    book.save("a.xlsx")
    with pytest.raises(UserError, match="row 2: the cell B2 is a formula with no stored result"):
        read("a.xlsx")


def test_several_sheets_of_data_need_a_choice():
    save("a.xlsx", as_workbook(First=records(table(1)), Second=records(table(2))))
    with pytest.raises(UserError, match=r"several sheets: First, Second.*subset: First"):
        read("a.xlsx")
    assert read("a.xlsx", subset="Second") == table(2)


def test_tool_calls_keep_their_own_argument_keys():
    rows = [{"messages": [{"tool_calls": [{"arguments": arguments}]}]} for arguments in ({"a": 1}, {"b": "2"})]
    pd.DataFrame(rows).to_parquet("a.parquet")
    datasets.Dataset.from_list(rows).save_to_disk("saved")
    assert read(save("a.jsonl", as_lines(rows))) == read("a.parquet") == read("saved") == rows
    assert read(next(Path("saved").glob("*.arrow"))) == rows


def test_a_saved_dict_of_splits_gives_each_side_its_own():
    parts = {"train": table(1), "test": table(2)}
    datasets.DatasetDict({name: datasets.Dataset.from_list(rows) for name, rows in parts.items()}).save_to_disk("d")
    assert (read("d"), read("d", side="val"), read("d", split="test")) == (table(1), table(2), table(2))
    with pytest.raises(UserError, match="has no split 'dev', but has train, test"):
        read("d", split="dev")


def test_folders_and_globs_are_read_in_order_and_test_files_are_not_trained_on():
    for name, seed in (
        ("d/b.csv", 2),
        ("d/a.jsonl", 1),
        ("d/.hidden.jsonl", 3),
        ("d/README.md", 3),
        ("d/sub/c.json", 4),
    ):
        save(name, (as_csv if name.endswith("csv") else as_lines)(table(seed)))
    assert (read("d"), read("d/**/*.json*")) == (table(1) + table(2) + table(4), table(1) + table(4))
    for name, seed in (("s/train-0.jsonl", 1), ("s/train-1.jsonl", 2), ("s/my_test.jsonl", 3)):
        save(name, as_lines(table(seed)))
    assert (read("s"), read("s", side="val")) == (table(1) + table(2), table(3))
    save("d/test.jsonl", as_lines(table(5)))
    with pytest.raises(UserError, match="mixes files of a named split with others"):
        read("d")


def test_columns_rename_and_limit_stops_reading():
    columns = {"frage": "prompt", "Antwort": "completion"}
    save("b.jsonl", as_lines([{"Frage": "Q", "Antwort": "A"}]) + "oops")
    assert read("b.jsonl", columns=columns, limit=1) == [{"prompt": "Q", "completion": "A"}]
    save("a.csv", "A title\nFrage;Antwort\nQ;A\nQ2;A2\n")
    assert read("a.csv", columns=columns, limit=1) == [{"prompt": "Q", "completion": "A"}]
    with pytest.raises(UserError, match="no column 'frag' to rename"):
        read("a.csv", columns={"frag": "prompt"})


@pytest.mark.parametrize(
    "text",
    [
        "[Chapter 1]\n\nOnce, upon; a time",
        "{not json}\n",
        "a,b\nc,d\n",
        '["Hello," she said]',
        "Notes\nRoles: tool, system, user, assistant\nFirst, we read, we write, we stop\n",
    ],
)
def test_plain_text_is_one_document_as_it_stands(text):
    assert read(save("a.txt", text)) == [{"text": text}]


def test_a_long_text_file_is_cut_at_paragraphs_and_loses_nothing(monkeypatch):
    monkeypatch.setattr(plain_text, "DOCUMENT_CHARACTERS", 50)
    text = "".join(f"Paragraph {number}.\n\n" for number in range(20))
    documents = [row["text"] for row in read(save("a.txt", text))]
    assert "".join(documents) == text and len(documents) > 5
    assert all(document.endswith(".\n\n") for document in documents)


def test_a_bad_line_is_named_and_the_rest_is_still_read():
    save("a.jsonl", '{"text": "a"}\n\n{"text": "cut\n{"text": "b"}\n7\n{"text": oops}\n{"text": "c"}\n{"text": ')
    rows = list(open_source("a.jsonl", "train", shapes.KNOWN).rows())
    assert [(row.place.number, row.data.get("text")) for row in rows] == [
        *((1, "a"), (3, None), (4, "b"), (5, None), (6, None), (7, "c"), (8, None))
    ]
    assert rows[4].problem == "not valid JSON (Expecting value, at column 10)"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", "", "a.jsonl has no rows"),
        ("a.json", "[]", "a.json has no rows"),
        ("a.csv", "prompt,completion\n", "a.csv has no rows"),
        ("a.json", '[\n{"text": "a"},\n{"text": oops}\n]', "a.json, line 3: not valid JSON"),
        ("a.json", '[\n{"text": "a"},\n', "the file ends before its array does"),
        ("a.csv", 'prompt,completion\nQ,A\nQ,"open\nQ,A\n', "a.csv, line 3: a quoted cell is not closed"),
        ("a.csv", "prompt,completion,Prompt\nQ,A,R\n", "two columns are named 'prompt'"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n' * 999)[:-20], "can't be read"),
        ("a.parquet", b"PAR1\x15\x00broken", "damaged or cut short"),
        ("a.xlsx", b"PK\x03\x04broken", "not a readable workbook"),
        ("a.xls", b"\xd0\xcf\x11\xe0....", "Save it as .xlsx or CSV"),
        ("a.png", b"\x89PNG\r\n\x1a\n\x00\x00", "a.png"),
        ("a.yaml", "model: x", "name its format"),
        ("a.jsonl", '{"text": ' + "[" * 100_000, "nested deeper than the limit of 100"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_broken_file_is_named_with_its_cause(name, content, message):
    with pytest.raises(UserError, match=message):
        read(save(name, content))


def test_a_csv_row_with_too_many_cells_is_a_bad_row():
    [row] = open_source(save("a.csv", "prompt,completion\nHello, you,A\n"), "train", shapes.KNOWN).rows()
    assert "more cells than the header's 2" in row.problem


def test_rows_past_the_limits_are_refused():
    place, nested = row_limits.Place("a.jsonl, line", 2), {}
    for _ in range(row_limits.MAX_DEPTH - 1):
        nested = {"a": nested}
    row_limits.check_limits(nested, place)
    with pytest.raises(UserError, match="line 2: the row is nested deeper"):
        row_limits.check_limits({"a": {"a": nested}}, place)
    huge = "x" * (2 * row_limits.MAX_ROW_CHARACTERS + 2**21)
    for name, content in (("a.jsonl", f'{{"text": "a"}}\n{{"text": "{huge}"}}'), ("a.csv", f"text\n{huge}")):
        with pytest.raises(UserError, match="line 2: the row is longer than the limit of 16,000,000"):
            read(save(name, content))


@pytest.mark.parametrize(
    "write",
    [
        lambda row: " " + json.dumps(row),
        lambda row: json.dumps([{"role": "user", "content": row["text"]}]),
        lambda row: json.dumps(row | {"more": [{"a": 1}]}, indent=2),
    ],
)
def test_a_malformed_row_takes_no_other_with_it(write):
    lines = [write({"text": f"row {number}"}) for number in range(6)]
    lines[2] = lines[2].replace('"row 2"', "oops")
    rows = list(open_source(save("a.jsonl", "\n".join(lines)), "train", shapes.KNOWN).rows())
    assert [row.problem is None for row in rows] == [True, True, False, True, True, True]


def test_rows_with_a_column_called_role_or_from_are_still_rows():
    rows = [{"role": "teacher", "from": "wiki", "question": "Q", "answer": "A"}] * 2
    assert read(save("a.json", json.dumps(rows))) == read(save("b.json", json.dumps({"data": rows}))) == rows


def test_a_wrapper_loses_neither_a_second_list_nor_its_system_prompt():
    rows = [{"question": "Q", "answer": "A"}]
    save("a.json", json.dumps({"cats": {"data": rows}, "dogs": {"data": rows * 2}}))
    with pytest.raises(UserError, match="has cats, dogs"):
        read("a.json")
    assert read("a.json", split="dogs") == rows * 2
    assert read(save("b.json", json.dumps({"system": "S", "data": rows}))) == [{"system": "S"} | rows[0]]
    assert read(save("c.json", json.dumps({"data": ["one", "two"]}))) == [{"text": "one"}, {"text": "two"}]


def test_a_known_word_among_the_data_is_not_the_header():
    assert len(read(save("a.csv", "sentence\nfirst one\nsecond one\ncontent\nlast one\n"))) == 4
    assert len(read(save("a.csv", "text\nfirst\ntext\nlast\n"))) == 3
    assert len(read(save("a.csv", "speaker,text\nx,hello\nuser,content\ny,bye\n"))) == 3


def test_quotes_that_no_writer_would_need_are_text_unless_the_format_says_otherwise():
    save("a.tsv", 'prompt\tcompletion\nq0\t"Hi"\nq1\t"Hello\nq2\tbye"\n')
    assert [row["completion"] for row in read("a.tsv")] == ['"Hi"', '"Hello', 'bye"']
    assert [row["completion"] for row in read("a.tsv", format="csv")] == ["Hi", "Hello\nq2\tbye"]


def test_a_blank_last_cell_is_empty_text_and_a_missing_one_a_bad_row():
    expected = [{"prompt": "Q", "completion": ""}]
    assert read(save("a.xlsx", as_workbook(Data=[["prompt", "completion"], ["Q"]]))) == expected
    assert read(save("a.csv", b'\xef\xbb\xbf"prompt",completion\nQ,\n'), encoding="utf-8") == expected
    [row] = open_source(save("a.csv", "prompt,completion\nQ\n"), "train", shapes.KNOWN).rows()
    assert row.problem == "the row ends before its 'completion' cell"


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zst"])
@pytest.mark.parametrize(("kind", "write"), [("csv", as_csv), ("jsonl", as_lines)])
def test_compressed_files_are_read(suffix, kind, write):
    rows = table(0)
    with fsspec.open(f"a.{kind}.{suffix}", "wb", compression="infer") as file:
        file.write(write(rows).encode())
    assert texts(f"a.{kind}.{suffix}") == rows


@pytest.mark.parametrize("text", ['{"text": "a", "text": "b"}\n', '[{"messages": [{"role": "a", "role": "b"}]}]'])
def test_a_key_that_is_given_twice_is_a_bad_row(text):
    [row] = open_source(save("a.json", text), "train", shapes.KNOWN).rows()
    assert "is given twice" in row.problem


def test_one_row_of_an_unknown_shape_is_read_as_two_would_be():
    row = {"dialog": [{"speaker": "a", "said": "Q"}, {"speaker": "b", "said": "A"}]}
    assert read(save("one.jsonl", as_lines([row]))) * 2 == read(save("two.jsonl", as_lines([row, row])))
