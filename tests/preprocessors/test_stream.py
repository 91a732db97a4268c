"""Which examples a stream serves. No weights are loaded here."""

import json
import random
from collections import Counter
from pathlib import Path

import pytest
from image_support import picture_rows
from sampled_support import grpo, prompts
from stream_support import numbered, places, planned, served, shards
from support import WORDS, chat, conversations, pairs, prepared, write_rows

import tunerhub
from tunerhub.errors import UserError
from tunerhub.preprocessors.stream import sample, strand
from tunerhub.testing import tiny_model

SMALL_BUFFER = {"dataset.shuffle_buffer": 25}


@pytest.fixture(autouse=True)
def small_portions(monkeypatch):
    monkeypatch.setattr(sample, "PORTION_ROWS", 16)
    monkeypatch.setattr(strand, "PORTION_ROWS", 16)


def updates(plan, steps):
    return list(served(plan.feed, range(1, steps + 1)))


def examples(found):
    return [example for rows, _ in found for example in rows]


def story(words, seed=0):
    return " ".join(random.Random(seed).choices(WORDS, k=words))


def test_unshuffled_it_gives_the_stored_examples_in_order_and_goes_round(llama):
    """The first rows share a system prompt, which must not reach the others."""
    rows = [chat(f"sum {number}", "two", system="well") for number in range(20)] + conversations(23)
    data = [write_rows("a.jsonl", rows), write_rows("b.jsonl", [{"text": story(200, seed)} for seed in range(3)])]
    cfg = {"preprocessor.sequence_length": 128}
    stored = pairs(prepared(llama, data, cfg).train)
    found = updates(planned(llama, data, cfg, SMALL_BUFFER, {"train.shuffle": False}), 30)
    assert len(stored) > 46 and pairs(examples(found)) == (stored * 3)[:120]


def test_each_pass_has_every_row_once_in_an_order_that_the_seed_decides(llama):
    data = shards("corpus", 10, 12)
    found = places(updates(planned(llama, data, SMALL_BUFFER), 60))
    assert len(set(found[:120])) == 120 and sorted(found[:120]) == sorted(found[120:]) and found[:120] != found[120:]
    assert len({place.partition(",")[0] for place in found[:16]}) >= 6
    assert places(updates(planned(llama, data, SMALL_BUFFER, {"train.max_steps": 99}), 10)) == found[:40]
    assert places(updates(planned(llama, data, SMALL_BUFFER, {"train.seed": 1}), 10)) != found[:40]


def test_an_update_follows_from_its_position_alone(llama):
    Path("a.txt").write_text(story(900), "utf-8")
    data = [{"name": shards("corpus", 3, 15), "weight": 3}, "a.txt"]
    settings = SMALL_BUFFER, {"preprocessor.sequence_length": 64, "preprocessor.concatenate": True}
    found = updates(planned(llama, data, *settings), 24)
    other = planned(llama, data, *settings).feed
    for step in random.Random(0).sample(range(1, 22), 12):
        again, expected = list(served(other, range(step + 1, step + 4), found[step - 1][1])), found[step : step + 3]
        assert pairs(examples(again)) == pairs(examples(expected))
        assert again[-1][1].stats() == expected[-1][1].stats()


def test_a_weight_is_a_share_of_the_examples_and_a_small_source_goes_round(llama, capsys):
    large, small = write_rows("large.jsonl", numbered(200)), write_rows("small.jsonl", numbered(10, 200))
    found = updates(planned(llama, [{"name": large, "weight": 0.7}, {"name": small, "weight": 0.3}]), 25)
    counts = Counter(places(found))
    assert sorted(count for place, count in counts.items() if "small" in place) == [3] * 10
    assert [count for place, count in counts.items() if "large" in place] == [1] * 70
    assert all(1 <= sum("small" in place for place in places([update])) <= 2 for update in found)
    assert capsys.readouterr().err.count("small.jsonl has come to its end, and is read again") == 1
    assert len(set(places(updates(planned(llama, [large, small], {"train.batch_size": 10}), 21)))) == 210


def test_a_long_texts_windows_are_shuffled_and_joined_ones_lose_no_token(llama):
    Path("a.txt").write_text(story(3000), "utf-8")
    cfg = {"preprocessor.sequence_length": 32, "train.batch_size": 1}
    stored = pairs(prepared(llama, "a.txt", cfg).train)
    found = pairs(examples(updates(planned(llama, "a.txt", cfg), len(stored))))
    assert sorted(found) == sorted(stored) and found != stored

    data = write_rows("a.jsonl", [{"text": story(5 + 3 * seed, seed)} for seed in range(40)])
    cfg["preprocessor.concatenate"] = True
    tokens = Counter(token for ids, _ in pairs(prepared(llama, data, cfg).train) for token in ids)
    first_pass = []
    for rows, position in served(planned(llama, data, cfg).feed, range(1, 999)):
        first_pass.append(rows[0].input_ids.tolist())
        if position.strands[0].bookmark.passes:
            break
    assert Counter(token for ids in first_pass for token in ids) == tokens
    assert sum(len(ids) != 32 for ids in first_pass) <= 2 * 3  # Only at the end of a portion.


@pytest.mark.parametrize("size", [5, 0.1])
def test_held_out_prompts_are_never_trained_on(llama, size):
    again = [chat(row["messages"][0]["content"], "well") for row in numbered(150)]
    data = write_rows("a.jsonl", numbered(150) + again)
    plan = planned(llama, data, SMALL_BUFFER, {"dataset.val_size": size})
    val = plan.data.val
    assert len(val) == (5 if size == 5 else 13)
    found = updates(plan, 150)
    trained = {example.prompt_digest() for example in examples(found)}
    assert len(trained) == 150 - len(val) and trained.isdisjoint(val.records["prompt"].tolist())
    assert list(found[-1][1].stats().dropped().values()) == [2 * len(val)]
    other = planned(llama, data, {"dataset.val_size": size, "train.seed": 1, "train.shuffle": False})
    assert other.data.val.fingerprint() == val.fingerprint()


def test_held_out_documents_are_in_no_joined_window(llama):
    data = write_rows("a.jsonl", [{"text": f"<{number}> {story(30, number)} <{number}>"} for number in range(40)])
    plan = planned(
        llama, data, {"dataset.val_size": 3, "preprocessor.concatenate": True, "preprocessor.sequence_length": 24}
    )

    def documents(windows):
        text = "".join(plan.data.preprocessor.tokenizer.decode(window.input_ids) for window in windows)
        return {number for number in range(40) if f"<{number}>" in text}

    held, trained = documents(plan.data.val), documents(examples(updates(plan, 150)))
    assert len(held) == 3 and trained == set(range(40)) - held


def test_named_validation_rows_are_never_trained_on(llama):
    data = write_rows("a.jsonl", numbered(60))
    plan = planned(llama, data, {"dataset.val": write_rows("val.jsonl", numbered(10, 55))})
    trained = {example.digest() for example in examples(updates(plan, 30))}
    assert (len(plan.data.val), len(trained)) == (10, 55) and trained.isdisjoint(
        plan.data.val.records["digest"].tolist()
    )
    for val in (data, write_rows("copy.jsonl", numbered(60))):
        with pytest.raises(UserError, match=r"dataset\.val has the rows of dataset\.train"):
            planned(llama, data, {"dataset.val": val})
        assert len(planned(llama, data, {"dataset.val": val, "dataset.val_fallback": 4}).data.val) == 4


def test_one_json_file_may_hold_both_splits(llama):
    Path("a.json").write_text(json.dumps({"train": numbered(30), "validation": numbered(5, 30)}))
    assert len(planned(llama, "a.json", {"dataset.val": "a.json"}).data.val) == 5


def test_what_is_cut_or_dropped_is_counted_once_as_for_a_stored_set(llama):
    rows = [*numbered(40), chat("one", story(90)), chat(story(90), "two"), {"messages": 7}, {}, *numbered(40, 40)]
    data = write_rows("a.jsonl", rows)
    cfg = {"preprocessor.sequence_length": 64, "dataset.bad_rows": "skip", "dataset.max_dropped": 0.2}
    stored = prepared(llama, data, cfg).stats
    stats = updates(planned(llama, data, cfg, SMALL_BUFFER), 50)[-1][1].stats()
    assert (stats.rows, stats.lost) == (stored.rows, stored.lost) == (83, 3)
    assert sorted(map(repr, stats.of("dropped", "incomplete"))) == sorted(map(repr, stored.of("dropped", "incomplete")))
    with pytest.raises(UserError, match=r"rows would be dropped.*dataset\.max_dropped = 0\.01"):
        updates(planned(llama, data, cfg, {"dataset.max_dropped": 0.01}), 50)


def test_a_row_of_another_kind_is_refused_in_a_later_buffer_too(llama):
    data = write_rows("a.jsonl", numbered(25) + [{"text": "one two"}] * 25)
    with pytest.raises(UserError, match=r"a\.jsonl, line 26: the row is plain text"):
        updates(planned(llama, data, SMALL_BUFFER, {"train.shuffle": False}), 10)


def test_rows_that_the_run_was_not_built_for_are_refused_with_their_place(llama, seeing):
    pictures = write_rows("pictures.jsonl", numbered(30) + picture_rows()[:1])
    with pytest.raises(UserError, match=r"pictures\.jsonl, line 31 has images, unlike the first rows"):
        updates(planned(seeing("llava"), pictures), 10)
    rows = [{"question": f"sum {number}", "answer": "two"} for number in range(30)]
    matching = {"trainer": {"type": "grpo", "rewards": {"exact_match": {}}}}
    with pytest.raises(UserError, match=r"a\.jsonl, line 31: the reward 'exact_match' can't judge the row"):
        updates(planned(llama, write_rows("a.jsonl", [*rows, {"question": "one"}]), matching), 10)


def test_a_batch_that_makes_several_updates_is_served_again(llama):
    data = write_rows("a.jsonl", prompts(40))
    once = [places([update]) for update in updates(planned(llama, data, grpo(), {"train.batch_size": 2}), 3)]
    twice = updates(planned(llama, data, grpo(updates_per_batch=2), {"train.batch_size": 2}), 6)
    assert [places([update]) for update in twice] == [batch for batch in once for _ in range(2)]


def test_memory_is_planned_for_the_longest_row_that_may_come(llama):
    plan = planned(llama, write_rows("a.jsonl", numbered(5)), {"preprocessor.sequence_length": 100})
    assert (
        plan.data.train.longest
        == plan.builder.at_their_largest(plan.builder.trainer, plan.data.sets)[1][0].largest
        == 100
    )


class Whole(tunerhub.Trainer):
    def prepare(self, examples, score):
        self.examples = list(examples)


@pytest.mark.parametrize(
    ("cfg", "message"),
    [
        ({"train.max_steps": None}, r"dataset\.streaming needs train\.max_steps"),
        ({"preprocessor.plugins.dedupe": {}}, r"preprocessor\.plugins\.dedupe needs all the rows"),
        ({"trainer.type": "classify"}, "'classify' takes its labels from all the rows"),
        ({"trainer.type": f"{__file__}:Whole"}, "goes through all its rows before the first step"),
        ({"dataset.train": [{"name": "a.jsonl", "columns": {"q": "prompt"}}]}, "has no column 'q' to rename"),
        ({"dataset.train": "empty.jsonl"}, r"empty\.jsonl has no rows"),
    ],
)
def test_what_cannot_work_is_refused_by_name(llama, cfg, message):
    Path("empty.jsonl").touch()
    with pytest.raises(UserError, match=message):
        planned(llama, write_rows("a.jsonl", numbered(5)), cfg)


def test_rows_in_python_and_a_model_with_no_limit_are_refused(llama):
    with pytest.raises(UserError, match=r"dataset\.streaming needs files"):
        prepared(llama, numbered(3), {"dataset.streaming": True})
    with pytest.raises(UserError, match=r"dataset\.streaming needs preprocessor\.sequence_length"):
        planned(tiny_model("t5", "t5"), write_rows("a.jsonl", numbered(5)))


def test_preview_and_plan_go_by_the_first_rows(cli, llama):
    arguments = "--model", llama, "--data", write_rows("a.jsonl", numbered(40)), "--cfg", "dataset.streaming=true"
    status, out, err = cli("preview", *arguments, "--json")
    shown = [tuple(json.loads(line).values()) for line in out.splitlines()]
    assert (status, shown) == (0, pairs(prepared(llama, numbered(16)).train)) and "of its first 16 rows" in err
    assert "of its first 16 rows" in cli("preview", *arguments)[1]
    status, out, err = cli("plan", *arguments, "train.max_steps=500", "--json")
    assert (status, json.loads(out)["steps"]) == (0, 500), err


def test_plan_counts_the_longest_row_that_may_come(cli, llama):
    def activations(data, *nodes):
        cfg = "train.batch_size=1", "train.max_steps=2", "preprocessor.sequence_length=500", *nodes
        status, out, err = cli("plan", "--model", llama, "--data", data, "--gpu-memory=24GB", "--json", "--cfg", *cfg)
        assert status == 0, err
        return json.loads(out)["bytes"]["activations"]

    short, long = write_rows("a.jsonl", [{"text": "one"}]), write_rows("b.jsonl", [{"text": story(900)}])
    assert activations(short) < activations(long) == activations(short, "dataset.streaming=true")
    status, _, err = cli("plan", "--model", llama, "--data", short, "--cfg", "dataset.streaming=true")
    assert status == 2 and "needs train.max_steps" in err
