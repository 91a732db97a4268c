"""Updates that count packs: of a stored set and of a stream."""

import json
import math
import random
from collections import Counter

import pytest
import torch
from pair_support import feedback_rows, preference_rows
from sampled_support import grpo, prompts
from stream_support import STREAMED, places, planned, served
from support import (
    PLAIN_SGD,
    conversations,
    load,
    metrics,
    summary,
    textbook_example,
    textbook_loss,
    train,
    weight_gap,
    write_rows,
)
from transformers import AutoTokenizer

from tunerhub.data.packs import packs_of
from tunerhub.errors import UserError
from tunerhub.preprocessors.stream import strand

STORED = {"dataset.streaming": False, "train.max_steps": None}
BOTH = pytest.mark.parametrize("feed", [STORED, STREAMED], ids=["stored", "streamed"])


def packed(length, batch_size=1):
    return {"preprocessor.sequence_length": length, "train.pack_length": "auto", "train.batch_size": batch_size}


def of_lengths(path, count, most, seed=0):
    rng = random.Random(seed)
    return write_rows(path, [{"input_ids": [3 + at % 300] * rng.randint(2, most)} for at in range(count)])


def updates(plan, steps=None):
    return list(served(plan.feed, steps or range(1, plan.feed.total_steps + 1)))


def tokens(made):
    return [sum(map(len, rows)) for rows, _ in made]


@pytest.mark.parametrize(("length", "count"), [(512, 979), (700, 717), (4096, 123)])
def test_there_are_as_many_packs_as_ms_swift_makes(length, count):
    """The counts are those of ms-swift 4.6's PackingDataset."""
    rng = random.Random(0)
    sizes = [min(512, int(2 + rng.random() ** 2 * 600)) for _ in range(2500)]
    packs = packs_of(sizes, length)
    assert len(packs) == count
    assert sorted(index for pack in packs for index in pack) == list(range(2500))
    assert max(sum(sizes[index] for index in pack) for pack in packs) <= length


def test_each_epoch_has_the_same_packs_in_another_order_whatever_the_batch_size(llama):
    data = of_lengths("a.jsonl", 60, 64)
    plan = planned(llama, data, STORED, packed(64), {"train.max_epochs": 2})
    count, packs = plan.feed.steps_per_epoch, [places([update]) for update in updates(plan)]
    first, second = packs[:count], packs[count:]
    assert first != second and sorted(first) == sorted(second)
    assert len({place for pack in first for place in pack}) == sum(map(len, first)) == 60
    assert max(tokens(updates(plan))) <= 64 and sum(tokens(updates(plan))) > 0.9 * 64 * 2 * count

    for drops, steps in ((False, math.ceil(count / 7)), (True, count // 7)):
        made = updates(planned(llama, data, STORED, packed(64, 7), {"train.drop_last": drops}))
        assert len(made) == steps and count % 7
        assert places(made[1:2]) == [place for pack in first[7:14] for place in pack]
    assert planned(llama, data, STORED, packed(64), {"train.seed": 1}).feed.steps_per_epoch == count


@BOTH
def test_a_resumed_run_on_packs_equals_the_textbook_loop_on_their_rows(llama, feed):
    rows, nodes = conversations(24), PLAIN_SGD | feed | packed(256, 2) | {"train.shuffle": True, "tuner.type": "full"}
    data = write_rows("a.jsonl", rows)
    for steps in (1, 3):
        train(llama, data, nodes, {"train.max_steps": steps, "train.micro_batch_tokens": 100}, resume=True)

    model, tokenizer = load(llama), AutoTokenizer.from_pretrained(llama)
    optimizer, made = torch.optim.SGD(model.parameters(), lr=0.1), updates(planned(llama, data, nodes), range(1, 4))
    for update in made:
        own = [rows[int(place.split()[-1]) - 1] for place in places([update])]
        textbook_loss(model, [textbook_example(tokenizer, row) for row in own]).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert weight_gap(load("run/model"), model) < 1e-5
    assert summary()["examples"] == len(places(made)) > 3 * 2


@BOTH
@pytest.mark.parametrize("kind", ["dpo", "kto", "text"])
def test_what_an_example_takes_of_a_pack(llama, feed, kind):
    rows, multiple = {
        "dpo": (preference_rows(30), 1),
        "kto": (feedback_rows(30), 2),
        "text": ([{"text": "the quick fox " * (1 + at)} for at in range(30)], 1),
    }[kind]
    data, nodes = write_rows("a.jsonl", rows), PLAIN_SGD | feed | packed(120) | {"train.max_steps": 30}
    made = updates(planned(llama, data, nodes))
    together = [update for update in made if len(update[0]) > 1]
    assert 100 < multiple * max(tokens(together)) <= 120
    assert (multiple * max(tokens(made)) > 120) == (kind != "text")  # Each side fits, so it is a pack of its own.
    train(llama, data, nodes, {"train.max_steps": 2})
    assert summary()["examples"] == len(places(made[:2])) and len(metrics()) == 2


@pytest.mark.parametrize(("most", "portion"), [(64, 256), (4, 8)])
def test_a_streams_packs_are_full_across_portions_and_resume_anywhere(llama, monkeypatch, most, portion):
    monkeypatch.setattr(strand, "PORTION_ROWS", portion)
    data = of_lengths("a.jsonl", 300, most)
    nodes = packed(64, 2) | {"dataset.shuffle_buffer": 200, "train.max_steps": 90 if most == 64 else 9}
    made = updates(planned(llama, data, nodes))
    assert max(tokens(made)) <= 128 and sum(tokens(made)) > 0.92 * 128 * len(made)
    assert len(places(made)) > 300 and len(set(places(made)[:300])) == 300
    assert made[-1][1].rows == 300 and made[-1][1].strands[0].examples == len(places(made))

    feed = planned(llama, data, nodes).feed
    for step in range(len(made), 1, -1)[:: len(made) // 9]:
        rows, position = feed.update(step, made[step - 2][1])
        assert (places([(rows, None)]), position) == (places([made[step - 1]]), made[step - 1][1])


def test_a_streamed_sources_weight_stays_its_share_of_the_examples(llama):
    data = [{"name": of_lengths("short.jsonl", 50, 10), "weight": 3}, of_lengths("long.jsonl", 50, 60)]
    made = updates(planned(llama, data, packed(64, 4), {"train.max_steps": 30}))
    counts = Counter("short" in place for place in places(made))
    assert counts[True] / counts[False] == pytest.approx(3, rel=0.1)


def test_a_stream_looks_past_portions_that_give_no_example(llama, monkeypatch):
    monkeypatch.setattr(strand, "PORTION_ROWS", 4)
    data = write_rows("a.jsonl", [{"input_ids": [5] * (99 if 4 <= at < 12 else 6)} for at in range(16)])
    lossy = {"preprocessor.overflow": "drop", "dataset.max_dropped": 1, "train.shuffle": False, "train.max_steps": 2}
    made = updates(planned(llama, data, packed(32), lossy))
    assert [int(place.split()[-1]) for place in places(made)] == [1, 2, 3, 4, 13, 14, 15, 16, 1, 2]


@BOTH
def test_plan_counts_packs_and_their_memory(cli, llama, feed):
    data = write_rows("a.jsonl", [{"input_ids": [3 + at] * 32} for at in range(64)])
    nodes = [f"{node}={json.dumps(value)}" for node, value in (feed | {"train.batch_size": 2}).items()]

    def plan(length):
        status, out, err = cli(
            *("plan", "--model", llama, "--data", data, "--json", "--gpu-memory", "1GB"),
            *("--cfg", *nodes, "preprocessor.sequence_length=32", f"train.pack_length={length}"),
        )
        assert status == 0, err
        return json.loads(out)

    rows, packs = plan("null"), plan(256)
    assert (rows["steps"], packs["steps"]) == ((32, 4) if feed is STORED else (4, 4))
    assert packs["bytes"]["activations"] > rows["bytes"]["activations"]


@pytest.mark.parametrize(
    ("rows", "nodes", "message"),
    [
        (prompts(4), STORED | grpo(), "trainer.type = 'grpo' takes .*a.jsonl, line 1 as a prompt"),
        (prompts(4), grpo(), "trainer.type = 'grpo' takes .*a.jsonl, line . as a prompt"),
        ([{"input_ids": [5] * 64}, {"input_ids": [5] * 65}], STORED, "line 2 has 65 tokens, but train.pack_length is"),
        ([{"input_ids": [5] * 9}], {"preprocessor.sequence_length": 99}, "a later example of the stream may have 99"),
    ],
)
def test_what_cannot_be_packed_is_refused(llama, rows, nodes, message):
    with pytest.raises(UserError, match=message):
        planned(llama, write_rows("a.jsonl", rows), {"train.pack_length": 64}, nodes)
