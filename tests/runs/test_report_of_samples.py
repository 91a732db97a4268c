"""The report, the ranking and the terminal, for the trainers that sample."""

import json
import shlex
from pathlib import Path

import pytest
import yaml
from report_support import HOSTILE, Page
from rich.console import Console
from sampled_support import Recording, grpo, prompts, talkative_model
from support import SHORT_REPORT, metrics, train, write_rows

import tunerhub
from tunerhub import console
from tunerhub.runs.report import history, samples
from tunerhub.trainers.rollouts import Rollout

ROWS, VAL = prompts(6), prompts(3, seed=1)
SMALL = {"train.batch_size": 2}


class Never(tunerhub.Reward):
    def score(self, samples):
        return [None] * len(samples)


class Meddling(tunerhub.Hook):
    """Makes every sample hostile, and fails once at step 2."""

    phase = "measure"

    def after_step(self, run):
        for number, rollout in enumerate(run.rollouts):
            rollout.completion = f"{HOSTILE}\ud83d{number}"
        if run.step == 2 and not Path("failed").exists():
            Path("failed").touch()
            raise tunerhub.RunError("on purpose")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return talkative_model(tmp_path_factory.mktemp("talkative"))


def stored(work_dir="run"):
    return json.loads(Path(work_dir, "answers.json").read_text("utf-8"))


@pytest.mark.slow
def test_the_page_and_the_terminal_lead_with_the_reward(cli, model):
    for hook in (Never, Recording):
        tunerhub.register(hook.kind, hook.__name__.lower())(hook)
    hooks = {"recording": {}, "report": {"max_new_tokens": 4}, "evaluation": {"at_start": True}}
    job = grpo(max_new_tokens=3) | {"train": {"batch_size": 2, "hooks": hooks}}
    Path("job.json").write_text(json.dumps(job))
    data = ("--data", write_rows("rows.jsonl", ROWS), "--val-data", write_rows("val.jsonl", VAL))
    more = ("--work-dir", "run", "--cfg", "trainer.rewards.never={}")
    status, out, err = cli("train", "job.json", "--model", model, *data, *more)
    assert status == 0, err
    rows, page = metrics(key="reward"), Page()
    assert f"step 1/3  reward {rows[0]['reward']:.4f}  ids" in err and "loss" not in out
    assert "eval_loss" not in err and out.splitlines()[1].split()[0] == "eval_reward"
    assert page.after("Training reward") == [f"{rows[-1]['reward']:#.4g}"] and "Validation loss" not in page.texts
    curves = {"Training reward: ids", "Validation reward: ids", "Share of groups that teach nothing"}
    assert curves < {*page.texts} and "Training reward: never" not in page.texts
    assert {"Before", "After"} < {*page.texts} and "Reference" not in page.texts
    suggested = shlex.split(out.partition("next:\n")[2].splitlines()[0])[1:]
    assert suggested[0] == "eval" and cli(*suggested)[0] == 0
    share = f"{sum(row['truncated'] for row in rows) / 3:.0%} of the samples hit the limit"
    assert share in err and any(share in text for text in page.texts)
    for shown, drawn in zip(stored()["samples"], Recording.steps[::2], strict=True):
        for end, choose in (("best", max), ("worst", min)):
            sample, reward = shown[end][0], choose(line["reward"] for line in drawn)
            assert sample["each"] == {"ids": reward, "never": None} and "story about the fox" in sample["prompt"]
            assert sample["text"].removesuffix("…") in [
                line["completion"] for line in drawn if line["reward"] == reward
            ]
            assert f"{end.capitalize()}: reward {reward:#.4g}" in page.texts


@pytest.mark.slow
def test_samples_stay_text_and_survive_a_failure_and_a_resume(model):
    tunerhub.register("hooks", "meddling")(Meddling)
    nodes = grpo(), SMALL, SHORT_REPORT, {"train.hooks.meddling": {}, "train.hooks.checkpoint.interval": 1}
    with pytest.raises(tunerhub.RunError):
        train(model, ROWS, *nodes)
    assert {"failed", "Best and worst samples, early"} < {*Page().texts} and not {"script", "img"} & {*Page().tags}
    assert any(text.startswith(f"{HOSTILE}\\ud83d") for text in Page().texts)
    train(model, ROWS, *nodes, resume=True)
    train(model, ROWS, *nodes, work_dir="whole")
    assert stored() == stored("whole") and [part["step"] for part in stored()["samples"]] == [1, 3]


@pytest.mark.slow
def test_a_report_without_samples_quotes_no_row(model):
    train(model, ROWS[:2], grpo(), {"train.hooks.report.samples": 0})
    assert "fox" not in Path("run/report.html").read_text() and not Path("run/answers.json").exists()


@pytest.mark.slow
def test_a_distilled_runs_page_has_its_loss_and_answers_to_prompts_alone(model):
    rows = [{"prompt": row["question"]} for row in ROWS]
    train(model, rows, SMALL, SHORT_REPORT, {"trainer": {"type": "distill", "teacher": model, "max_new_tokens": 4}})
    texts = {*Page().texts}
    assert {"Training loss", "Completion length, in tokens", "Before", "After"} < texts
    assert not {"Reference", "Training reward", "Best and worst samples, early"} & texts


def test_the_bar_has_the_reward_and_takes_in_the_count_of_answers(model, monkeypatch):
    class Counting(tunerhub.Hook):
        def after_step(self, run):
            with monkeypatch.context() as patch, console.counting("generating") as show:
                patch.setattr("time.monotonic", lambda: float("inf"))
                show(7)
                shown.append(run.hooks["logging"].bar.tasks[0].description)

    shown = []
    tunerhub.register("hooks", "counting")(Counting)
    with Path("terminal").open("w") as terminal:
        monkeypatch.setattr(console, "stderr", Console(file=terminal, force_terminal=True, width=100))
        train(model, ROWS[:2], grpo(max_new_tokens=2), {"train.hooks.counting": {}})
    reward = f"reward {metrics()[0]['reward']:.4f}"
    assert shown == [f"{reward}  generating: 7"] and reward in Path("terminal").read_text()


@pytest.mark.parametrize(
    ("rewards", "best", "worst"),
    [([0, 1, 0, 0, 0, None], [1], [0, 0]), ([3, 1, 6, 2, 5, 4], [6, 5], [1, 2]), ([1, 1, 0, 1], [1, 1], [0])],
)
def test_no_sample_is_among_the_best_with_the_worst_reward(rewards, best, worst):
    drawn = [Rollout(1, "row", 0, [], [], str(number), True, {}, reward) for number, reward in enumerate(rewards)]
    found = samples.extremes(drawn, 2, str)
    assert [[sample["reward"] for sample in found[end]] for end in ("best", "worst")] == [best, worst]


def recorded(name, trainer, rows):
    """A run's folder, as far as a ranking reads it."""
    Path(name).mkdir()
    Path(name, "config.yaml").write_text(yaml.safe_dump({"trainer": trainer}))
    Path(name, "summary.json").write_text(json.dumps({"run_digest": name, "higher_is_better": {"loss": False}}))
    write_rows(Path(name, "metrics.jsonl"), [{"step": step} | row for step, row in enumerate(rows, 1)])
    return history.History.read(Path(name))


MATH = {"type": "math", "weight": 1.0, "column": "answer"}
GRPO = {"type": "grpo", "rewards": {"math": MATH}, "temperature": 1.0}
DISTILL = {"type": "distill", "teacher": "a/b", "divergence": "forward", "temperature": 1.0, "on_policy": "auto"}


@pytest.mark.parametrize(
    ("trainer", "change", "metric", "obstacle"),
    [
        (GRPO, {"temperature": 0.7, "loss": "gspo", "beta": 0.1}, None, None),
        (GRPO, {"temperature": 0.7}, "loss", None),
        (GRPO, {"rewards": {"math": MATH | {"weight": 2.0}}}, None, "trainer.rewards.math.weight"),
        (GRPO, {"rewards": {"math": MATH | {"weight": 2.0}}}, "loss", "trainer.rewards.math.weight"),
        (GRPO, {"rewards": {"math": MATH | {"weight": 2.0}}}, "math", None),
        (GRPO, {"rewards": {"math": MATH | {"column": "other"}}}, "math", "trainer.rewards.math.column"),
        (GRPO, {"rewards": {"math": MATH, "json": {"type": "json"}}}, None, "trainer.rewards.json.type"),
        (GRPO, {"type": "sft", "rewards": None}, None, "different trainers"),
        (GRPO, {"type": "sft", "rewards": None}, "math", "trainer.rewards.math."),
        (DISTILL, {"on_policy": 0.5}, None, None),
        (DISTILL, {"teacher": "a/c"}, None, "trainer.teacher"),
        (DISTILL, {"teacher_bits": 4}, None, "trainer.teacher_bits"),
        (DISTILL, {"divergence": "jsd"}, None, "trainer.divergence"),
        (DISTILL, {"temperature": 2.0}, None, "trainer.temperature"),
    ],
)
def test_runs_are_ranked_only_by_numbers_that_compare(trainer, change, metric, obstacle):
    runs = [
        recorded(name, options, [{"eval_loss": -value, "eval_reward": value, "eval_math": value}])
        for name, options, value in (("worse", trainer, 0.2), ("better", trainer | change, 0.6))
    ]
    ranking = history.rank(runs, metric)
    assert ranking.runs[0].name == ("worse" if obstacle else "better")
    assert obstacle in ranking.caution if obstacle else ranking.caution is None
    assert ranking.key == f"eval_{metric or ('reward' if runs[1].rewards else 'loss')}"


def test_training_rewards_are_shown_but_not_ranked():
    ranking = history.rank([recorded(name, GRPO, [{"loss": 0.0, "reward": 0.5}]) for name in "ab"])
    assert ranking.key == "reward" and "training rewards are of different batches" in ranking.caution


@pytest.mark.slow
def test_real_runs_with_other_options_are_ranked_by_their_reward(cli, model):
    results = {
        name: train(model, ROWS, grpo(**options), {"train.optimizer.lr": 0.05}, work_dir=name, val=VAL)
        for name, options in (("usual", {}), ("other", {"loss": "gspo", "temperature": 0.6, "group_size": 2}))
    }
    found = json.loads(cli("report", *results, "--json")[1])
    rewards = sorted((result.metrics["eval_reward"] for result in results.values()), reverse=True)
    assert found["ranked_by"] == "eval_reward" and [run["value"] for run in found["runs"]] == rewards


@pytest.mark.parametrize(
    ("tied", "said"),
    [([1.0] * 20, "Over the run, 100%"), ([0.5] * 15 + [1.0] * 5, "From step 16, 100%"), ([0.5] * 19 + [1.0], None)],
)
def test_it_is_said_when_nearly_all_groups_taught_nothing(tied, said):
    run = recorded("run", GRPO, [{"tied_groups": share, "truncated": None} for share in tied])
    assert [message.partition(" of the groups")[0] for message in samples.troubles(run)] == ([said] if said else [])
