"""Functions in the styles that TRL's users write, and the ways to name one."""

import asyncio
import copy
import functools
import json
import re
import sys
from pathlib import Path

import pytest
import yaml
from pages import write_files
from reward_support import flags, judge, sample, scores
from support import metrics, train, write_rows

import tunerhub
from tunerhub import UserError
from tunerhub.testing import ContractError, check_reward

MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]


def asked(function, *samples):
    tunerhub.register("rewards", "function")(function)
    return scores("function", *samples)


def of_text(text, **row):
    return sample(text, row={"question": "Why?", **row}, prompt=MESSAGES)


@pytest.mark.parametrize(
    ("each", "expected"),
    [
        (lambda prompt, completion: len(completion), [3, 0]),
        (lambda prompt, completion: bool(re.match(r"A\w", completion)), [1, 0]),
        (lambda prompt, completion: completion[0] == "A", [1, 0]),
        (lambda prompt, completion: completion[-1] == "c" and completion[1] == "b" and completion[1:] == "bc", [1, 0]),
        (lambda prompt, completion: prompt + completion == "Why?Abc", [1, 0]),
        (lambda prompt, completion: len(completion[0]["content"]), [3, 0]),
        (lambda prompt, completion: completion[-1].get("role") == "assistant", [1, 1]),
        (lambda prompt, completion: (prompt[0]["role"], prompt[-1]["content"]) == ("system", "Why?"), [1, 1]),
        (lambda prompt, completion: len(copy.deepcopy(completion)[0]["content"]), [3, 0]),
    ],
)
def test_a_prompt_from_a_text_column_suits_functions_of_strings_and_of_messages(each, expected):
    def function(prompts, completions, **kwargs):
        return list(map(each, prompts, completions))

    assert asked(function, of_text("Abc"), of_text("")) == expected


@pytest.mark.parametrize("column", ["prompt", "Messages"])
def test_a_prompt_of_messages_gives_lists(column):
    given = {}
    asked(lambda **kwargs: given.update(kwargs) or [0], sample("So.", row={column: MESSAGES}, prompt=MESSAGES))
    assert (given["prompts"], given["completions"]) == ([MESSAGES], [[{"role": "assistant", "content": "So."}]])


def test_a_function_gets_only_what_it_names():
    def function(completion_ids, level, *, samples, log_metric, bonus=10):
        log_metric("level", 1)
        return [len(completion_ids[0]) + level[0] + bonus + samples[0].finished]

    assert asked(function, of_text("ab", LEVEL=100, other=1)) == [114]


def test_callable_objects_and_partials():
    class Scaled:
        def __call__(self, completions, factor=2):
            return [factor * len(completion) for completion in completions]

    assert asked(Scaled(), of_text("abc")) == [6]
    tunerhub.register("rewards", "partial")(functools.partial(Scaled(), factor=3))
    assert scores("partial", of_text("abc")) == [9]


def test_async_functions_keep_one_loop_even_inside_another():
    loops = []

    async def function(completions, **kwargs):
        loops.append(asyncio.get_running_loop())
        return await asyncio.gather(*(asyncio.sleep(0, len(completion)) for completion in completions))

    async def notebook():
        return asked(function, of_text("abc"))

    assert asked(function, of_text("a")) == [1] and asyncio.run(notebook()) == [3]
    assert loops[0] is loops[1]

    async def leaves(completions):
        sys.exit(3)

    with pytest.raises(tunerhub.RunError, match="SystemExit: 3"):
        asked(leaves, of_text("a"))
    assert asked(function, of_text("ab")) == [2]


def test_a_run_passes_the_columns_of_all_files_and_its_state(llama):
    calls = []

    @tunerhub.register("rewards", "looking")
    def looking(prompts, completions, trainer_state, **kwargs):
        calls.append((prompts, kwargs["city"], kwargs["size"], tuple(trainer_state), sorted(kwargs)))
        return [1, 0]

    first = write_rows("a.jsonl", [{"prompt": "Where?", "City": "Lima"}])
    second = write_rows("b.jsonl", [{"prompt": MESSAGES, "size": 1.5}])
    trainer = {"type": "grpo", "rewards": {"looking": {}}, "group_size": 2, "max_new_tokens": 1}
    train(
        llama,
        [first, second],
        {"trainer": trainer, "train.batch_size": 1, "train.shuffle": False, "train.max_steps": 2},
    )
    others = ["City", "city", "completion_ids", "log_extra", "log_metric", "size"]
    assert calls == [
        (["Where?"] * 2, ["Lima"] * 2, [None] * 2, (0, 2, 0.0), others),
        ([MESSAGES] * 2, [None] * 2, [1.5] * 2, (1, 2, 0.5), others),
    ]
    assert [row["looking"] for row in metrics()][-1] == 0.5


@pytest.fixture
def package(monkeypatch):
    """An installed package that leaves a file behind when it is imported."""
    Path("site/grading-1.0.dist-info").mkdir(parents=True)
    Path("site/grading-1.0.dist-info/METADATA").write_text("Name: grading\nVersion: 1.0\n")
    Path("site/grading-1.0.dist-info/entry_points.txt").write_text("[tunerhub.rewards]\nsize = grading.rewards:size\n")
    Path("site/grading").mkdir()
    code = "open('imported', 'w').close()\ndef size(completions): return list(map(len, completions))\n"
    Path("site/grading/rewards.py").write_text(code)
    monkeypatch.syspath_prepend(Path("site").resolve())
    yield
    for name in ("grading", "grading.rewards"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("name", ["size", "grading.rewards:size", "site/grading/rewards.py:size"])
def test_the_ways_to_name_a_function(package, name):
    assert scores({"type": name, "weight": 2}, of_text("abc")) == [3]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("grading.rewards:sise", "could not be loaded from grading.rewards: AttributeError"),
        ("grading.gone:size", "could not be loaded from grading.gone: ModuleNotFoundError"),
        ("site/grading/rewards.py:sise", "Did you mean 'size'"),
        ("pathlib:Path", "doesn't subclass the base class of rewards"),
    ],
)
def test_a_wrong_name(package, name, message):
    with pytest.raises(UserError, match=message):
        judge(mine=name)


def test_only_rewards_may_be_functions():
    with pytest.raises(UserError, match="doesn't subclass"):
        tunerhub.register("hooks", "mine")(lambda run: None)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["grading.rewards:size", "site/grading/rewards.py:size"])
def test_opening_a_model_imports_nothing_that_its_run_names(package, name, llama, cli):
    data = write_rows("rows.jsonl", [{"prompt": "Hi", "completion": "Hello"}])
    train(llama, data, {"trainer": {"type": "grpo", "rewards": {"length": {}}, "group_size": 2, "max_new_tokens": 1}})
    saved = yaml.safe_load(Path("run/config.yaml").read_text())

    def evaluate(change, *nodes):
        Path("run/config.yaml").write_text(yaml.safe_dump(saved | {"trainer": saved["trainer"] | change}))
        return cli("eval", "run", "--data", data, *(["--cfg", *nodes] if nodes else []))

    named = {"rewards": {"mine": {"type": name, "weight": 2}}}
    status, _, said = evaluate(named)
    assert status == 2 and f"--cfg trainer.rewards.mine.type={name}" in said
    assert ("never runs a file" if ".py" in name else "never imports a module") in said
    assert cli("predict", "run", "--data", data, "--to", "out.jsonl", "--max-new-tokens", 1)[0] == 0
    assert evaluate(named, "trainer.rewards.mine={weight: 1}")[0] == 2
    for change in ({"rewards": {"mine": name}}, {"rewards.mine.type": name}, {"sampler.type": name}):
        assert evaluate(change)[0] == 2
    with_option = {"rewards": {"mine": {"type": name, "level": 2}}}
    assert evaluate(with_option, "trainer.rewards.mine.type=exact_match")[0] == 0
    assert not Path("imported").exists()
    assert evaluate(named, f"trainer.rewards.mine.type={name}")[0] == 0
    assert Path("imported").exists()


def test_a_bundle_imports_nothing(package, llama, cli):
    folder = tunerhub.testing.tiny_model(Path("bundled"))
    name = "grading.rewards:size"
    hooks = [{"type": "BestCkptSaverHook", "metric_key": name, "rule": "max"}, {"type": name}]
    bundle = {"trainer": {"type": "grpo", "rewards": {"mine": {"type": name}}}, "train": {"hooks": hooks}}
    Path(folder, "configuration.json").write_text(json.dumps(bundle))
    data = write_rows("rows.jsonl", [{"prompt": "Hi", "completion": "Hello"}])
    assert cli("preview", *flags(folder, data, "trainer.rewards.length={}"))[0] == 0
    assert not Path("imported").exists()


def test_the_pages_examples_keep_the_contract(llama):
    write_files("rewards.md")
    check_reward("rewards.py:Short", model=llama)
    check_reward("rewards.py:names_city", model=llama, rows=[{"prompt": "Where?", "city": "Lima"}])
    assert scores("rewards.py:names_city", of_text("In Lima.", city="Lima"), of_text("No.", city="Lima")) == [1, 0]


CALLS = iter(range(10**6))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda completions: [1 / len(text) for text in completions], "ZeroDivisionError"),
        (lambda completions: [None for _ in completions], "None to every sample"),
        (lambda completions: [next(CALLS) for _ in completions], "other values when asked again"),
        (lambda completions: [len(completions) for _ in completions], "depends on the other rows"),
    ],
)
def test_check_reward_catches(function, message, llama):
    function.__doc__ = "A faulty reward."
    tunerhub.register("rewards", "faulty")(function)
    with pytest.raises(ContractError, match=message):
        check_reward("faulty", model=llama)
