import pytest
from sampled_support import Recording, grpo, prompts, stock, talkative_model, textbook_grpo
from support import PLAIN_SGD, load, metrics, train, weight_gap
from transformers import AutoTokenizer

import tunerhub

ROWS = prompts(6)
SMALL = PLAIN_SGD | {"train.batch_size": 3}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return talkative_model(tmp_path_factory.mktemp("talkative"))


@pytest.fixture
def recorded():
    tunerhub.register("hooks", "recording")(Recording)
    return {"train.hooks.recording": {}}


def textbook(model, nodes, lora=True, rows=ROWS, **others):
    expected = stock(model, lora)
    history = textbook_grpo(expected, AutoTokenizer.from_pretrained(model), rows, nodes["trainer"], 3, **others)
    return expected, history


CASES = {
    "dapo": {},
    "grpo": {"loss": "grpo", "temperature": 0.7, "scale": "batch"},
    "dr_grpo": {"loss": "dr_grpo", "scale": "none", "beta": 0.3},
    "gspo": {"loss": "gspo", "updates_per_batch": 2, "epsilon": 0.05, "beta": 0.1},
    "clipped": {"updates_per_batch": 3, "epsilon": 0.1, "epsilon_high": 0.28},
}


@pytest.mark.parametrize("case", CASES)
def test_a_run_is_the_textbook_loop_on_stock_transformers(model, recorded, case):
    nodes = grpo(**CASES[case])
    result = train(model, ROWS, SMALL, nodes, recorded)
    expected, history = textbook(model, nodes)
    for ours, theirs in zip(Recording.steps, history, strict=True):
        assert [(line["prompt_ids"], line["completion_ids"]) for line in ours] == theirs["samples"]
        assert [line["advantage"] for line in ours] == pytest.approx(theirs["advantages"], abs=1e-9)
    assert [row["loss"] for row in metrics()] == pytest.approx([step["loss"] for step in history], abs=1e-5)
    assert weight_gap(load(result.model_dir), expected) < 1e-5
    assert weight_gap(expected, stock(model, lora=True)) > 1e-3
    assert {line["finished"] for step in Recording.steps for line in step} == {True, False}
    if "updates_per_batch" in CASES[case]:
        first, second, *_ = (row["clipped"] for row in metrics())
        assert first == 0 < second
