"""A source's `sample`, and the seed and the rounding of what is held out."""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from stream_support import STREAMED, numbered
from support import PLAIN_SGD, chat, metrics, prepared, train, write_rows

from tunerhub import UserError
from tunerhub.commands.predict import to_file
from tunerhub.commands.predict.predictor import Sampling
from tunerhub.config.schema import Source
from tunerhub.data.readers import json_rows
from tunerhub.generation.samples import Decoding
from tunerhub.preprocessors import audit
from tunerhub.preprocessors.encoding import DataEncoder

DOWN = {"dataset.val_rounding": "down"}


def source(rows, name="a.jsonl", **options):
    return {"name": write_rows(name, numbered(rows) if isinstance(rows, int) else rows), **options}


def lines(examples):
    return [examples.place(at).number for at in range(len(examples or ()))]


def said(data):
    return list(map(audit.describe, audit.findings(data)))


# The sizes are those that ms-swift 4.6's load_dataset gave for `FILE#sample` and that split_dataset_ratio.
@pytest.mark.parametrize(
    ("rows", "sample", "share", "trained", "held"),
    [
        (100, 30, 0, 30, 0),
        (100, 30, 0.19, 25, 5),
        (100, 30, 0.01, 29, 1),
        (100, 100, 0.29, 72, 28),
        (100, 250, 0.1, 240, 10),
        (7, 21, 0, 21, 0),
        (7, 23, 0.5, 20, 3),
        (108, 500, 0.01, 499, 1),
        (39, None, 0.1, 36, 3),
    ],
)
def test_a_sample_has_its_size_and_repeats_only_trained_rows(llama, rows, sample, share, trained, held):
    data = prepared(llama, [source(rows, sample=sample, val_size=share)], DOWN)
    seen, validated = Counter(lines(data.train)), lines(data.val)
    assert (seen.total(), len(validated), len(set(validated))) == (trained, held, held)
    assert not seen.keys() & validated and len(seen) + held == min(rows, sample or rows)
    assert max(seen.values()) - min(seen.values()) <= 1
    assert not any("duplicate" in finding for finding in said(data))


def test_a_share_of_all_sources_counts_within_each_ones_sample(llama):
    small, large = source(10, sample=35), source(numbered(90, 10), "b.jsonl", sample=20)
    data = prepared(llama, [small, large], {"dataset.val_size": 0.3})
    assert len(data.val) == 9 and np.bincount((data.train + data.val).records["source"]).tolist() == [35, 20]
    assert not data.val.among(data.train).any()


def test_only_the_drawn_rows_are_encoded_and_a_second_start_only_peeks(llama, monkeypatch):
    counts = Counter()
    encode, as_row = DataEncoder.encode_row, json_rows.as_row
    monkeypatch.setattr(DataEncoder, "encode_row", lambda *given: counts.update(["encoded"]) or encode(*given))
    monkeypatch.setattr(json_rows, "as_row", lambda *given: counts.update(["read"]) or as_row(*given))
    entry = source(3000, sample=40)
    first = prepared(llama, [entry])
    assert counts["encoded"] == 40 and Counter((line - 1) // 1000 for line in lines(first.train)).keys() == {0, 1, 2}
    counts.clear()
    again = prepared(llama, [entry])
    assert counts == {"read": 20} and lines(again.train) == lines(first.train) == sorted(set(lines(first.train)))
    assert "a.jsonl has 3,000 rows, and its sample takes 40 at random" in said(again)


def test_a_cached_source_is_still_repeated(llama):
    assert [len(prepared(llama, [source(4, sample=sample)]).train) for sample in (9, 9, 3)] == [9, 9, 3]


@pytest.mark.parametrize("options", [{"sample": 9}, {"sample": 40}, {"weight": 0.5}, {"val_size": 9}])
def test_the_datas_seed_decides_the_picks_and_the_runs_does_not(llama, options):
    usual, other_run, other_data = (
        lines(prepared(llama, [source(30, **options)], cfg).train)
        for cfg in ({}, {"train.seed": 1}, {"dataset.seed": 1})
    )
    assert usual == other_run != other_data and len(usual) == len(other_data)


@pytest.mark.parametrize("streaming", [{}, STREAMED])
def test_a_share_is_rounded_as_asked_and_drawn_by_the_seed(llama, streaming):
    def held(cfg):
        return [
            line - 1 for line in lines(prepared(llama, [source(19)], {"dataset.val_size": 0.2} | streaming | cfg).val)
        ]

    assert held({}) == sorted(np.random.RandomState(0).permutation(19)[:4])
    assert held(DOWN | {"dataset.seed": 5}) == sorted(np.random.RandomState(5).permutation(19)[:3])


@pytest.mark.parametrize(
    ("options", "cfg", "count", "among"),
    [
        ({"sample": 4, "limit": 10}, {}, 4, 10),
        ({"sample": 25, "limit": 10}, {}, 25, 10),
        ({"sample": 25}, {"dataset.limit": 10}, 10, 10),
        ({"sample": 6, "weight": 2}, {}, 12, 40),
        ({"sample": 100, "weight": 0.5}, {}, 50, 40),
    ],
)
def test_a_sample_beside_limits_and_weights(llama, options, cfg, count, among):
    found = lines(prepared(llama, [source(40, **options)], cfg).train)
    assert len(found) == count and max(found) <= among


def test_dropped_rows_count_and_blank_ones_do_not(llama):
    rows = [*numbered(8), {"messages": None}, {}, chat("fox " * 99, "A"), {"messages": 7}]
    cfg = {"preprocessor.sequence_length": 60, "preprocessor.overflow": "drop", "dataset.max_dropped": 1}
    cfg["dataset.bad_rows"] = "skip"
    assert sorted(lines(prepared(llama, [source(rows, sample=30)], cfg).train)) == sorted([*range(1, 9)] * 3)
    assert prepared(llama, [source(rows, sample=9)], cfg).stats.rows == 9


def test_a_drawn_row_is_renamed_once(llama):
    rows = [{"completion": f"Q{at}", "prompt": "A"} for at in range(9)]
    swapped = source(rows, sample=3, columns={"prompt": "completion", "completion": "prompt"})
    data = prepared(llama, [swapped])
    expected = prepared(llama, [chat(f"Q{line - 1}", "A") for line in lines(data.train)])
    assert data.train.fingerprint() == expected.train.fingerprint()


def test_a_text_files_held_out_windows_are_not_repeated(llama):
    Path("a.txt").write_text(" ".join(map(str, range(300))))
    cfg = {"preprocessor.sequence_length": 32}
    windows = len(prepared(llama, "a.txt", cfg).train)
    data = prepared(llama, [{"name": "a.txt", "sample": 3, "val_size": 2}], cfg)
    assert (len(data.train), len(data.val)) == (3 * windows - 2, 2) and not data.val.among(data.train).any()


@pytest.mark.parametrize("streaming", [{}, STREAMED])
@pytest.mark.parametrize("sample", [5, 26])
def test_the_validation_data_has_samples_too(llama, streaming, sample):
    val = source(numbered(20, 50), "b.jsonl", sample=sample)
    found = lines(prepared(llama, [source(9)], {"dataset.val": [val]} | streaming).val)
    assert (len(found), len(set(found))) == (sample, min(sample, 20))


def test_the_two_sides_draw_apart_from_one_file(llama):
    data = prepared(llama, [source(200, sample=20)], {"dataset.val": [source(200, sample=10)]})
    assert len(data.val) > 5 and not data.val.among(data.train).any()


def test_a_stream_refuses_a_sample(llama):
    with pytest.raises(UserError, match=r"a\.jsonl has a `sample`.*dataset\.streaming.*`limit`"):
        prepared(llama, [source(9, sample=3)], STREAMED)


def test_a_run_finds_its_sample_again_without_the_cache(llama, cli):
    data = [source(40, sample=8, val_size=2), source(numbered(3, 40), "b.jsonl", sample=7)]
    cfg = PLAIN_SGD | {"dataset.seed": 3, "dataset.cache_dir": "cache"}
    train(llama, data, cfg, {"train.max_steps": 4}, work_dir="whole")
    train(llama, data, cfg, {"train.max_steps": 2})
    shutil.rmtree("cache")
    with pytest.raises(UserError, match=r"dataset\.seed"):
        train(llama, data, cfg, {"train.max_steps": 4, "dataset.seed": 4}, resume=True)
    train(llama, data, cfg, {"train.max_steps": 4}, resume=True)
    assert [row["loss"] for row in metrics()] == pytest.approx([row["loss"] for row in metrics("whole")])
    status, out, err = cli("eval", "run", "--json")
    assert (status, json.loads(out)["examples"]) == (0, 2), err


@pytest.mark.parametrize("sample", [3, 14])
def test_predict_answers_a_sample(llama, sample):
    entry = source([{"prompt": f"sum {line}", "completion": "A"} for line in range(1, 7)], sample=sample)
    to_file.predict(to_file.Request(llama, [Source(**entry)], Path("to.jsonl"), Sampling(Decoding(1, 0.0, 1.0), 0)))
    answered = [int(json.loads(line)["prompt"][4:]) for line in Path("to.jsonl").read_text().splitlines()]
    if sample == 3:
        assert answered == lines(prepared(llama, numbered(2), {"dataset.val": [entry]}).val)
    else:
        assert answered[:12] == [*range(1, 7)] * 2 and len(answered[12:]) == len(set(answered[12:])) == 2
