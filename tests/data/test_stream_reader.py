"""Reading a corpus from any bookmark on gives the rows that reading it whole does."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
from pathlib import Path

import datasets
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from stream_support import Disk
from support import WORDS

from tunerhub.config.schema import Source
from tunerhub.data.readers import delimited, json_rows, plain_text
from tunerhub.data.sources import open_source
from tunerhub.data.stream import reader
from tunerhub.data.stream.corpus import open_corpus
from tunerhub.data.stream.position import Bookmark
from tunerhub.data.stream.reader import Reader
from tunerhub.errors import RunError, UserError
from tunerhub.preprocessors import shapes

try:
    from compression import zstd
except ImportError:
    from backports import zstd


def some_rows(count):
    rng = random.Random(0)
    texts = (" ".join(rng.choices([*WORDS, "\n", '"', ",", "🙂"], k=rng.randint(1, 30))) for _ in range(count))
    return [{"prompt": f"{number} {text}", "completion": "ça"} for number, text in enumerate(texts)]


def as_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def as_table(rows, **options):
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), **options)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def as_columns(write, **options):
    def content(rows):
        write(pyarrow.Table.from_pylist(rows), file := io.BytesIO(), **options)
        return file.getvalue()

    return content


FORMATS = {
    "a.jsonl": lambda rows: as_lines(rows).encode(),
    "crlf.jsonl": lambda rows: as_lines(rows).replace("\n", "\r\n").encode("utf-8-sig"),
    "wide.jsonl": lambda rows: as_lines(rows).encode("utf-16"),
    "broken.jsonl": lambda rows: (as_lines(rows[:70]) + '{"prompt": \n\n7\n' + as_lines(rows[70:])).encode(),
    "a.jsonl.gz": lambda rows: gzip.compress(as_lines(rows).encode()),
    "a.jsonl.zst": lambda rows: zstd.compress(as_lines(rows).encode()),
    "a.jsonl.xz": lambda rows: lzma.compress(as_lines(rows).encode()),
    "array.json": lambda rows: json.dumps(rows).encode(),
    "pretty.json": lambda rows: json.dumps(rows, indent=2).encode(),
    "wrapped.json": lambda rows: json.dumps({"data": rows}).encode(),
    "a.csv": lambda rows: as_table(rows).encode(),
    "titled.csv": lambda rows: ("Export\n\n" + as_table(rows, delimiter=";", lineterminator="\n")).encode("utf-8-sig"),
    "a.tsv.bz2": lambda rows: bz2.compress(as_table(rows, delimiter="\t").encode()),
    "a.txt": lambda rows: "\n\n".join(row["prompt"] for row in rows).replace("\n", "\r\n").encode(),
    "a.parquet": as_columns(pyarrow.parquet.write_table, row_group_size=30),
    "a.arrow": as_columns(pyarrow.feather.write_feather, chunksize=30),
}


def corpus_of(*entries, retries=0):
    return open_corpus(entries, "train", shapes.KNOWN, "huggingface", None, retries)


def plain(rows):
    return [(row.place, row.data, row.problem) for row in rows]


def one_pass(corpus, size, seed=None, anew=True, start=None):
    """With `anew`, each buffer comes from a reader that knows only the bookmark."""
    bookmark, rows, reading = start or Bookmark(), [], None
    passes = bookmark.passes
    while bookmark.passes == passes:
        reading = Reader(corpus, range(len(corpus.sources)), seed) if anew or not reading else reading
        buffer = reading.read(bookmark, size)
        rows += plain(row for _, row in buffer.rows)
        bookmark = buffer.end
    return rows


@pytest.mark.parametrize("name", FORMATS)
def test_each_buffer_can_be_read_from_its_bookmark(name, monkeypatch):
    monkeypatch.setattr(json_rows, "_BLOCK", 333)
    monkeypatch.setattr(plain_text, "DOCUMENT_CHARACTERS", 400)
    monkeypatch.setattr(delimited, "_RECORDS_A_MARK", 9)
    Path(name).write_bytes(FORMATS[name](some_rows(150)))
    whole = plain(open_source(name, "train", shapes.KNOWN).rows())
    assert len(whole) > 25
    assert one_pass(corpus_of(name), 13) == whole


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_each_buffer_of_lines_can_be_read_from_its_bookmark(encoding, end, monkeypatch):
    monkeypatch.setattr(plain_text, "_BLOCK", 37)
    lines = "\n".join(row["prompt"] for row in some_rows(60)).split("\n")
    Path("a.txt").write_bytes(end.join(lines).encode(encoding))
    expected = [(f"a.txt, line {at}", {"text": line}) for at, line in enumerate(lines, 1) if line.strip()]
    found = one_pass(corpus_of(Source(name="a.txt", format="lines")), 7)
    assert [(str(place), data) for place, data, _ in found] == expected


@pytest.mark.parametrize("name", ["a.jsonl", "array.json", "a.csv", "a.txt", "a.parquet"])
def test_neither_the_start_nor_the_end_of_a_large_file_needs_the_rest(name, monkeypatch):
    monkeypatch.setattr(plain_text, "DOCUMENT_CHARACTERS", 2000)
    rng = random.Random(0)
    rows = [{"prompt": rng.randbytes(1000).hex(), "completion": "A"} for _ in range(3000)]
    Path("corpus").mkdir()
    size = Path("corpus", name).write_bytes(FORMATS[name](rows))
    corpus, disk = corpus_of("corpus"), Disk(monkeypatch, "corpus")
    reading = Reader(corpus, [0], None)
    bookmark = reading.read(Bookmark(), 20).end
    assert 0 < disk.read[name] < size / 6
    for _ in range(4):
        bookmark = reading.read(bookmark, 700).end
    expected = plain(row for _, row in reading.read(bookmark, 20).rows)
    disk.read.clear()
    assert plain(row for _, row in Reader(corpus, [0], None).read(bookmark, 20).rows) == expected
    assert len(expected) == 20 and 0 < disk.read[name] < size / 6


def test_files_are_read_side_by_side_and_each_pass_in_another_order():
    for number in range(20):
        Path(f"{number:02}.jsonl").write_text(as_lines(some_rows(3 + number)), "utf-8")
    corpus = corpus_of("*.jsonl")
    whole = plain(open_source("*.jsonl", "train", shapes.KNOWN).rows())
    first, second = (one_pass(corpus, 16, [1], start=Bookmark(passes)) for passes in (0, 1))
    assert sorted(first) == sorted(second) == whole and first != second
    assert len({place.origin for place, _, _ in first[:16]}) == reader.FILES_AT_ONCE
    assert one_pass(corpus, 16, [1], anew=False) == first != one_pass(corpus, 16, [2])


def test_a_limit_takes_the_first_rows_whatever_the_order():
    for number in range(4):
        Path(f"{number}.jsonl").write_text(as_lines(some_rows(5)), "utf-8")
    source = Source(name="*.jsonl", limit=12)
    assert one_pass(corpus_of(source), 5, [1]) == plain(open_source(source, "train", shapes.KNOWN).rows())


def test_a_saved_data_set_is_streamed_from_its_files():
    rows = some_rows(20)
    datasets.DatasetDict(train=datasets.Dataset.from_list(rows)).save_to_disk("set", num_shards={"train": 2})
    assert [data for _, data, _ in one_pass(corpus_of("set"), 7)] == rows


def test_a_buffer_is_also_limited_by_the_size_of_its_rows():
    Path("a.jsonl").write_text(as_lines([{"text": "a" * 500_000}] * 9))
    Path("b.jsonl").write_text(as_lines([{"input_ids": [1] * 40_000}] * 9))
    assert [len(Reader(corpus_of(name), [0], None).read(Bookmark(), 9).rows) for name in ("a.jsonl", "b.jsonl")] == [
        4,
        4,
    ]


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.csv", "a.parquet"])
def test_a_failed_read_is_tried_again_and_no_row_is_lost_or_repeated(name, monkeypatch):
    rng = random.Random(0)
    Path("corpus").mkdir()
    Path("corpus", name).write_bytes(FORMATS[name]([{"text": rng.randbytes(1000).hex()} for _ in range(600)]))
    expected = one_pass(corpus_of("corpus"), 1000)
    disk, waits = Disk(monkeypatch, "corpus"), []
    monkeypatch.setattr(reader.time, "sleep", waits.append)
    reading, bookmark, found = Reader(corpus_of("corpus", retries=3), [0], None), Bookmark(), []
    while not bookmark.passes:
        failures = iter([True, False, True])
        disk.fails = lambda failures=failures: next(failures, False)
        rows, _, bookmark = reading.read(bookmark, 170)
        found += plain(row for _, row in rows)
    assert found == expected and waits[:2] == [1, 2] and len(waits) >= 6

    waits.clear()
    disk.fails = lambda: True
    with pytest.raises(RunError, match=f"{name} can't be read: Input/output error. That was attempt 4, and dataset"):
        reading.read(bookmark, 10)
    assert waits == [1, 2, 4]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl.gz", lambda: gzip.compress(as_lines(some_rows(5000)).encode())[:-50], "a.jsonl.gz can't be read"),
        ("a.jsonl", lambda: b'{"text": "a"}\n' * 20_000 + b'{"text": "\xe7a"}\n', "line 20001: the byte 0xe7 is not"),
        ("a.json", lambda: json.dumps({"data": [{"text": "a" * 999}] * 17_000}).encode(), "can't be streamed. Write"),
    ],
)
def test_a_fault_in_the_file_itself_is_not_tried_again(name, content, message, monkeypatch):
    monkeypatch.setattr(reader.time, "sleep", pytest.fail)
    Path(name).write_bytes(content())
    with pytest.raises(UserError, match=message):
        one_pass(corpus_of(name, retries=3), 50_000)


def test_a_file_that_changes_during_the_run_is_noticed():
    Path("a.jsonl").write_text(as_lines(some_rows(5)), "utf-8")
    corpus = corpus_of("a.jsonl")
    is_open = Reader(corpus, [0], None)
    bookmark = is_open.read(Bookmark(), 2).end
    Path("a.jsonl").write_text(as_lines(some_rows(4)), "utf-8")
    for reading in (is_open, Reader(corpus, [0], None)):
        with pytest.raises(RunError, match=r"a\.jsonl has changed while it was being streamed"):
            reading.read(bookmark, 10)


def test_a_tsvs_late_quotes_are_text_and_the_user_is_told():
    Path("a.tsv").write_text("prompt\tcompletion\n" + "Q\tA\n" * 1500 + '"Hi" he said\t"Hello"\n')
    buffer = Reader(corpus_of("a.tsv"), [0], None).read(Bookmark(), 2000)
    assert plain(row for _, row in buffer.rows) == plain(open_source("a.tsv", "train", shapes.KNOWN).rows())
    assert buffer.rows[-1][1].data["completion"] == '"Hello"' and "kept as text" in buffer.stats.findings[0].message
