"""Which of a folder's files make up a split, against `datasets`."""

import datasets
import pytest
from support import write_rows

from tunerhub import UserError
from tunerhub.config.schema import Source
from tunerhub.data.sources import open_source
from tunerhub.preprocessors import shapes

SHARD = "-00000-of-00001.jsonl"


def folder(tmp_path, *names):
    for name in names:
        (tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        write_rows(f"set/{name}", [{"text": name}])


def read(side="train", **options):
    return [row.data["text"] for row in open_source(Source(name="set", **options), side, shapes.KNOWN).rows()]


@pytest.mark.parametrize(
    "names",
    [
        ["training.jsonl", "testing.jsonl", "evaluation.jsonl"],
        ["en/train.jsonl", "fr/train.jsonl", "en/dev.jsonl"],
        ["train/a.jsonl", "train/b.jsonl", "valid/a.jsonl"],
        [f"data/train_sft{SHARD}", f"data/train_gen{SHARD}", f"data/test_sft{SHARD}"],
        ["pretraining.jsonl", "contest.jsonl"],
    ],
    ids=lambda names: names[0],
)
def test_the_splits_are_those_of_datasets(tmp_path, names):
    folder(tmp_path, *names)
    stock = datasets.load_dataset(str(tmp_path / "set"), cache_dir=str(tmp_path / "cache"))
    for split, rows in stock.items():
        assert read(split=split if len(stock) > 1 else None) == sorted(rows["text"])
    assert "train" not in stock or read() == sorted(stock["train"]["text"])


@pytest.mark.parametrize(
    ("names", "question"),
    [
        ([f"train_sft{SHARD}", f"train_gen{SHARD}"], "has no split 'train', but has train_gen, train_sft"),
        (["test.jsonl"], "has no split 'train', but has test"),
        (["train.jsonl", "more.jsonl"], "mixes files of a named split with others"),
        (["a.jsonl", "b.xls", "make.py", "logo.png"], r"files of no known format \(b.xls\)"),
    ],
)
def test_a_folder_that_leaves_a_doubt_is_asked_about(tmp_path, names, question):
    folder(tmp_path, *names)
    with pytest.raises(UserError, match=question):
        read()


def test_a_split_may_be_named_as_its_files_are(tmp_path):
    folder(tmp_path, "Train.jsonl", "dev.jsonl", "val.jsonl")
    assert (read(), read("val"), read(split="dev")) == (["Train.jsonl"], ["dev.jsonl", "val.jsonl"], ["dev.jsonl"])
