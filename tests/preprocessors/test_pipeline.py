"""Mixing, splitting, the cache and the workers."""

import os
import pkgutil
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import datasets
import pandas as pd
import pytest
from support import chat, conversations, pairs, prepared, write_rows

import tunerhub
from tunerhub import UserError
from tunerhub.preprocessors import audit, encoding, pipeline, row_stream, workers
from tunerhub.preprocessors.templates import BUILT_IN
from tunerhub.testing import tiny_tokenizer


def numbered(name, numbers):
    return write_rows(name, [{"input_ids": [5, number]} for number in numbers])


def numbers(examples):
    return [int(example.input_ids[1]) for example in examples]


@pytest.fixture
def encodings(monkeypatch):
    """How many times rows were really encoded."""
    calls, write = [], encoding.DataEncoder.write
    monkeypatch.setattr(encoding.DataEncoder, "write", lambda *arguments: calls.append(1) or write(*arguments))
    return calls


def test_weights_repeat_and_thin_and_no_row_is_on_both_sides(llama):
    sources = [
        {"name": numbered("a.jsonl", range(10, 50)), "weight": 2.5},
        {"name": numbered("b.jsonl", range(50, 150)), "weight": 0.5, "limit": 40},
    ]
    data = prepared(llama, sources, {"dataset.val_size": 0.25})
    seen, held = Counter(numbers(data.train)), numbers(data.val)
    assert len(set(held)) == len(held) == 20 and not seen.keys() & set(held)
    first, second = ([n for n in group if n not in held] for group in (range(10, 50), range(50, 90)))
    assert sum(seen[n] for n in first) == pytest.approx(2.5 * len(first), abs=0.5)
    assert sum(seen[n] for n in second) == pytest.approx(0.5 * len(second), abs=0.5)
    assert {seen[n] for n in first} == {2, 3} and max(seen) < 90
    assert [finding for finding in audit.findings(data) if "duplicate" in finding.message] == []


def test_the_held_out_rows_do_not_depend_on_the_seed(llama):
    data = numbered("a.jsonl", range(10, 50))
    held = [numbers(prepared(llama, data, {"dataset.val_size": 5, "train.seed": seed}).val) for seed in (1, 2)]
    assert held[0] == held[1] != list(range(10, 15)) and len(held[0]) == 5


def test_a_rows_windows_stay_on_one_side_but_a_text_files_may_part(llama):
    cfg = {"dataset.val_size": 1, "preprocessor.sequence_length": 10}
    assert len(prepared(llama, [{"text": letter * 29} for letter in "qz"], cfg).val) == 3
    Path("a.txt").write_text("q" * 29)
    assert len(prepared(llama, "a.txt", cfg).val) == 1


def test_rows_in_memory_come_in_any_container(llama, chats):
    expected = pairs(prepared(llama, chats).train)
    for rows in (datasets.Dataset.from_list(chats), pd.DataFrame(chats), iter(chats), tuple(chats)):
        trainer = tunerhub.build_trainer(model=llama, train_dataset=rows)
        assert pairs(trainer._run.data.train) == expected


def test_a_second_start_reads_the_cache_with_the_same_findings(llama, chats, encodings):
    data, cfg = write_rows("a.jsonl", chats), {"preprocessor.sequence_length": 40, "dataset.max_dropped": 1}
    first, second = (
        prepared(llama, data, cfg),
        prepared(llama, data, cfg | {"train.seed": 1, "preprocessor.date": "2020-01-01"}),
    )
    assert len(encodings) == 1
    assert (pairs(first.train), first.stats) == (pairs(second.train), second.stats)
    assert first.stats.of("incomplete")


@pytest.mark.parametrize(
    "change",
    [
        {"preprocessor.chat_template": "plain"},
        {"preprocessor.sequence_length": 60, "dataset.max_dropped": 1},
        {"preprocessor.train_on": "all"},
        {"preprocessor.system": "S"},
        {"preprocessor.plugins.special_tokens.words": ["lazy dog", "猫"]},
        {"model.tokenizer": "other"},
        "file bytes",
        "template file",
    ],
    ids=str,
)
def test_the_cache_misses_when_anything_that_matters_changes(llama, chats, encodings, change):
    tiny_tokenizer(bos_token="<s>").save_pretrained("other")
    Path("t.jinja").write_text(BUILT_IN["chatml"])
    data, cfg = Path(write_rows("a.jsonl", chats)), {"preprocessor.chat_template": "t.jinja"}
    before, stamp = pairs(prepared(llama, data, cfg).train), data.stat()
    if change == "file bytes":
        data.write_text(data.read_text().replace("fox", "dog"))
        os.utime(data, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    elif change == "template file":
        Path("t.jinja").write_text("!" + BUILT_IN["chatml"])
    assert pairs(prepared(llama, data, cfg | (change if isinstance(change, dict) else {})).train) != before
    assert len(encodings) == 2


@pytest.mark.parametrize("package", [tunerhub.data, tunerhub.preprocessors], ids=["data", "preprocessors"])
def test_the_cache_key_reads_every_module_and_template_where_python_finds_it(package):
    modules = pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    sources = {Path(find_spec(module.name).origin) for module in modules}
    templates = {template for source in sources for template in source.parent.glob("*.jinja")}
    assert sources and (templates or package is tunerhub.data)
    assert sources | templates <= set(pipeline._own_code())
    assert all(file.is_file() for file in pipeline._own_code())


def test_a_plugin_that_does_not_promise_to_be_cacheable_is_not_cached(llama, chats, encodings):
    tunerhub.register("preprocessors", "mine")(type("Mine", (tunerhub.PreprocessorPlugin,), {}))
    for _ in range(2):
        prepared(llama, write_rows("a.jsonl", chats), {"preprocessor.plugins.mine": {}})
    assert len(encodings) == 2


def test_a_damaged_entry_is_rebuilt_and_a_failed_one_leaves_nothing(llama, chats):
    data, cfg = write_rows("a.jsonl", chats), {"dataset.cache_dir": "cache"}
    expected = pairs(prepared(llama, data, cfg).train)
    [ids] = Path("cache").glob("*/ids")
    ids.write_bytes(ids.read_bytes()[:-4])
    assert pairs(prepared(llama, data, cfg).train) == expected
    with pytest.raises(UserError):
        prepared(llama, write_rows("b.jsonl", [*chats, {"what": 1}]), cfg)
    assert [path for path in Path("cache").iterdir() if path.is_dir()] == [ids.parent]


def test_a_cache_that_cannot_be_written_is_only_a_note(llama, chats, capsys):
    data = write_rows("a.jsonl", chats)
    assert len(prepared(llama, data, {"dataset.cache_dir": "a.jsonl/cache"}).train) == 9
    assert "the examples are not cached" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:.*fork")
def test_workers_give_what_one_process_gives(llama, monkeypatch):
    rows, cfg = conversations(60), {"preprocessor.sequence_length": 50, "dataset.max_dropped": 1}
    alone = prepared(llama, rows, cfg)
    monkeypatch.setattr(row_stream, "BATCH_ROWS", 3)
    monkeypatch.setattr(workers, "SERIAL_BATCHES", 0)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1, 2})
    together = prepared(llama, rows, cfg)
    assert (pairs(together.train), together.stats) == (pairs(alone.train), alone.stats)
    with pytest.raises(UserError, match="train_dataset, row 41: "):
        prepared(llama, [*rows[:40], {"what": 1}, *rows[40:], {"what": 2}], cfg)


def test_dedupe_removes_repeats_across_sources_without_counting_as_a_loss(llama):
    first = write_rows("a.jsonl", [chat("Q", "A") | {"id": 1}, chat("Q", "B"), chat("Q", "A") | {"id": 2}])
    data = prepared(llama, [first, write_rows("b.jsonl", [chat("Q", "B")])], {"preprocessor.plugins.dedupe": {}})
    assert (len(data.train), data.dropped()) == (2, {"removed by dedupe": 2})
    assert data.stats.of("removed")[0].first == "a.jsonl, line 3"
    rows = [{"prompt": "Q", "completion": answer} for answer in "AB"]
    assert len(prepared(llama, rows, {"preprocessor.plugins.dedupe.columns": "prompt"}).train) == 1


def test_a_readers_choices_are_shown_on_every_start(llama, capsys):
    Path("a.csv").write_bytes("My title\nprompt,completion\ncafé,thé\n".encode("cp1252"))
    for _ in range(2):
        audit.announce(audit.findings(prepared(llama, "a.csv")))
        shown = capsys.readouterr().err
        assert "note: a.csv is not UTF-8, and was read as cp1252" in shown and "'My title' above it is skipped" in shown


def test_a_frame_read_from_parquet_gives_the_files_examples(llama):
    calls = [[{"name": "f", "arguments": arguments}] for arguments in ({"tags": ["a", "b"]}, {"city": "X"})]
    rows = [{"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "tool_calls": one}]} for one in calls]
    pd.DataFrame(rows).to_parquet("a.parquet")
    trainer = tunerhub.build_trainer(model=llama, train_dataset=pd.read_parquet("a.parquet"))
    assert pairs(trainer._run.data.train) == pairs(prepared(llama, rows).train)
