import sys
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from reward_support import flags, judge, sample
from sampled_support import prompts, talkative_model
from support import load, train, weight_gap, write_rows

import tunerhub
from tunerhub import RunError
from tunerhub.errors import Stopped

SAMPLES = [sample(text, place=f"rows.jsonl, line {1 + at // 2}", step=7) for at, text in enumerate("abcdef")]


def verdicts(function):
    tunerhub.register("rewards", "mine")(function)
    return [verdict["mine"] for verdict in judge(mine={}).verdicts(SAMPLES)]


@pytest.mark.parametrize(
    "values",
    [
        torch.tensor([1, 0, 1, 0, 1, 0.0], requires_grad=True),
        np.array([1, 0, 1, 0, 1, 0], bool),
        (True, np.bool_(False), torch.ones(1, dtype=torch.bfloat16), np.float16(0), Decimal(1), Fraction(0)),
        iter([torch.tensor(1), np.int8(0), 1, 0, 1, 0]),
    ],
)
def test_any_numbers_will_do(values):
    given = verdicts(lambda: values)
    assert given == [1, 0] * 3 and {type(value) for value in given} == {float}


@pytest.mark.parametrize("bad", [float("nan"), -np.inf, torch.tensor(torch.nan), 1e39, 10**400, "1", [1], 1j], ids=type)
def test_a_value_that_is_no_finite_number_names_its_row(bad):
    with pytest.raises(RunError, match=r"^step 7: rows.jsonl, line 2: the reward 'mine' returned .* the sample 'd', "):
        verdicts(lambda: [0, None, 0, bad, 0, 0])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda completions: [1 for text in completions if text != "e"], "line 3: .* 5 values for 6 samples"),
        (lambda completions: [1] * (len(completions) + 1), "line 1: .* 7 values for 6 samples"),
        (lambda: None, "line 1: the reward 'mine' returned None, not a list"),
        (lambda: 0.5, "returned 0.5, not a list"),
        (lambda: "101010", "returned '101010', not a list"),
        (lambda: dict.fromkeys(range(6), 1), "not a list"),
        (lambda completions: [1 / (text != "c") for text in completions], r"line 2: .*Zero.*test_judging.py, line \d+"),
        (lambda completions: (1 / (text != "f") for text in completions), "line 3: .* raised ZeroDivisionError"),
        (lambda completions: [sys.exit(0) for text in completions], "line 1: .* raised SystemExit: 0"),
        (lambda completions: [1 / (6 - len(completions))] * 2, "No single row makes it .* rows.jsonl, line 1, "),
    ],
)
def test_a_failure_names_the_reward_the_row_and_the_cause(function, message):
    with pytest.raises(RunError, match=message):
        verdicts(function)


@pytest.mark.parametrize("error", [KeyboardInterrupt(), Stopped(15)])
def test_a_signal_is_not_the_rewards_fault(error):
    def function():
        raise error

    with pytest.raises(type(error)):
        verdicts(function)


def test_a_reward_changes_nothing_for_the_next_one_or_for_training(capsys):
    @tunerhub.register("rewards", "careless")
    def careless(samples):
        print("debugging")
        torch.set_grad_enabled(False)
        for given in samples:
            given.ids.clear(), given.row["tags"].clear(), given.prompt[0].clear()
        return [0]

    tunerhub.register("rewards", "next")(lambda samples: [samples == [sample("a", row={"tags": [1]})]])
    own = sample("a", row={"tags": [1]})
    assert judge(careless={}, next={}).verdicts([own]) == [{"careless": 0, "next": 1}]
    assert own == sample("a", row={"tags": [1]}) and torch.is_grad_enabled()
    assert capsys.readouterr() == ("", "debugging\n")


CODE = """
import tunerhub
def needs(completions, citty): ...
def each(prompt, completion): ...
class Broken(tunerhub.Reward):
    def __init__(self, options):
        open("gone.txt")
"""
ROWS = [{"prompt": "Where?", "city": "Lima", "tags": ["a"]}, {"prompt": "And now?", "tags": ["b"]}]


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (
            "{type: exact_match, column: citty}",
            "trainer.rewards.mine: no row has the column 'citty'. Did you mean 'city'",
        ),
        ("exact_match", "line 1: the reward 'mine' can't judge the row: it has no answer to compare with"),
        ("{type: exact_match, column: city}", "line 2: the reward 'mine' can't judge the row: it has no value in the"),
        ("{type: exact_match, column: tags}", "its column 'tags' is a list, not text"),
        ("mine.py:needs", "the function needs 'citty', which is no column of the rows. Did you mean 'city'"),
        ("mine.py:each", "the function needs 'prompt', which is never passed. Did you mean 'prompts'"),
        ("mine.py:Broken", "mine.py, line 7)"),
    ],
)
def test_what_a_reward_cannot_judge_is_refused_before_weights_load(node, message, llama, cli, monkeypatch):
    Path("mine.py").write_text(CODE)
    monkeypatch.setattr("tunerhub.build.builder.Builder.load_model", None)
    arguments = flags(llama, write_rows("rows.jsonl", ROWS), f"trainer.rewards.mine={node}")
    for command in (["train", *arguments], ["preview", *arguments], ["eval", *arguments[1:]]):
        status, _, said = cli(*command)
        assert status == 2 and message in said, said


def test_a_row_that_another_reward_judges_is_a_warning(llama, cli):
    nodes = ["trainer.rewards.exact_match.column=city", "trainer.rewards.length={}"]
    status, _, said = cli("preview", *flags(llama, write_rows("rows.jsonl", ROWS), *nodes))
    assert status == 0 and "line 2: the reward 'exact_match' can't" in said and "to 1 of the 2 rows" in said


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["1 / 0", "float('nan')"])
def test_a_run_resumes_with_the_mended_reward_as_if_it_had_not_stopped(fault, tmp_path):
    model, rows = talkative_model(tmp_path / "model"), prompts(6)
    data = write_rows("rows.jsonl", [row | {"number": number} for number, row in enumerate(rows, 1)])
    code = "def mine(samples): return [{} if s.row['number'] == 6 else sum(s.ids) % 5 for s in samples]"
    trainer = {"type": "grpo", "rewards": {"mine": "mine.py:mine"}, "group_size": 4, "max_new_tokens": 6}
    nodes = {"trainer": trainer, "train": {"batch_size": 2, "shuffle": False, "max_steps": 4, "optimizer.lr": 0.01}}
    Path("mine.py").write_text(code.format(fault))
    with pytest.raises(RunError, match=r"step 3: .*rows.jsonl, line 6: the reward 'mine'"):
        train(model, data, nodes)
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-000002"]
    Path("mine.py").write_text(code.format("sum(s.ids) % 5"))
    resumed, whole = train(model, data, nodes, resume=True), train(model, data, nodes, work_dir="whole")
    assert weight_gap(load(resumed.model_dir), load(whole.model_dir)) == 0
    assert any(weight.any() for name, weight in load(whole.model_dir).state_dict().items() if "lora_B" in name)
