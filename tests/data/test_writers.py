import csv
import datetime
import decimal
import json
import zipfile
from pathlib import Path
from xml.etree import ElementTree

import openpyxl
import pytest

from tunerhub.data.rows import Number
from tunerhub.data.sources import open_source
from tunerhub.data.writers import WRITERS

COLUMNS = ["prompt", "prediction", "truncated", "error"]
FORMULAS = ["=1+1", "+1+1", "- a list", "@SUM(A1)", "\t=1+1", "-2+3", "'=1+1", "''=1"]
TEXTS = [
    *FORMULAS,
    *("007", "12345678901234567890", "-5", "1e5", "#N/A", "TRUE", "2024-01-02", "'tis", " padded ", "ça 猫 🙂"),
    *('a "quote", and\na line', "CR\rand CRLF\r\n", "\x00\x0b\x1b[0m\ufffe\uffff", "_x000D_ _x005F_x0041_ _x0041\x1b"),
]


def written(suffix, rows, columns=COLUMNS):
    path = Path(f"out{suffix}")
    WRITERS[suffix](path, columns, rows)
    return path


def read_back(path):
    return [row.data for row in open_source(str(path), "val", frozenset(["prompt"])).rows()]


@pytest.mark.parametrize("suffix", WRITERS)
def test_any_text_reads_back(suffix):
    rows = [{"prompt": "a", "prediction": text, "truncated": "", "error": ""} for text in TEXTS]
    assert read_back(written(suffix, rows)) == rows


def test_a_workbook_has_text_as_text_and_is_valid_xml():
    path = written(".xlsx", [{"prompt": text} for text in [*TEXTS, "\ud83d"]])
    cells = [row[0] for row in openpyxl.load_workbook(path).active.iter_rows(min_row=2)]
    assert {(cell.data_type, cell.number_format) for cell in cells} == {("s", "@")}
    sheet = ElementTree.fromstring(zipfile.ZipFile(path).read("xl/worksheets/sheet1.xml"))
    assert not sheet.findall(".//{*}f")


def test_a_csv_file_opens_as_utf8_and_has_no_formula():
    path = written(".csv", [{"prompt": text} for text in [*FORMULAS, "-5", "'tis"]])
    assert path.read_bytes().startswith(b"\xef\xbb\xbf")
    with path.open(encoding="utf-8-sig", newline="") as file:
        assert [row["prompt"] for row in csv.DictReader(file)] == [*(f"'{text}" for text in FORMULAS), "-5", "'tis"]


def test_an_apostrophe_stays_in_any_other_csv_file():
    Path("other.csv").write_text("prompt,prediction\n'=1+1,a\n")
    assert read_back("other.csv")[0]["prompt"] == "'=1+1"


def test_values_that_are_not_text():
    row = {
        **{"count": 7, "id": 2**63, "price": Number("1.50"), "sum": 0.1 + 0.2, "exact": decimal.Decimal("2.10")},
        **{"nan": float("nan"), "far": float("inf"), "day": datetime.date(2024, 1, 2), "raw": b"\xff", "ok": True},
        "nested": {"a": [1, None, float("nan")]},
    }
    line = written(".jsonl", [row]).read_text()
    assert json.loads(line, parse_float=str, parse_constant=pytest.fail) == {
        **{"count": 7, "id": 2**63, "price": "1.50", "sum": "0.30000000000000004", "exact": "2.10"},
        **{"nan": None, "far": "inf", "day": "2024-01-02", "raw": "/w==", "ok": True, "nested": {"a": [1, None, None]}},
    }
    texts = ["7", str(2**63), "1.50", "0.30000000000000004", "2.10", "", "inf", "2024-01-02", "/w=="]
    nested = '{"a": [1, null, null]}'
    assert list(read_back(written(".csv", [row], list(row)))[0].values()) == [*texts, "true", nested]
    assert list(read_back(written(".xlsx", [row], list(row)))[0].values()) == [*texts, "TRUE", nested]
    assert [cell.value for cell in openpyxl.load_workbook("out.xlsx").active[2]][:3] == [7, str(2**63), 1.5]


def test_a_workbooks_numbers_and_dates_stay_so():
    book = openpyxl.Workbook()
    book.active.append(["prompt", "share", "when", "code"])
    book.active.append(["a", 0.12345, datetime.datetime(2024, 1, 2, 3, 4), "007"])
    book.active["B2"].number_format = "0%"
    book.save("in.xlsx")
    [row] = read_back("in.xlsx")
    copied = openpyxl.load_workbook(written(".xlsx", [row], list(row))).active
    assert [cell.value for cell in copied[2]] == [cell.value for cell in book.active[2]]
    assert copied["B2"].number_format == "0%"
