"""The three steps from layers to settings, and what a trainer declares."""

import json
import re
import sys
from pathlib import Path

import pytest
from support import chat, prepared, train, write_rows

import tunerhub
from tunerhub import UserError, registry
from tunerhub.build import job, peek
from tunerhub.testing import tiny_model

PAIR = {"prompt": "one", "chosen": "two", "rejected": "three"}
TOUCHED = []
"""While it holds a list, that gets every path that Python opens or lists."""


def note_files(event, arguments):
    if TOUCHED and event in ("open", "os.listdir", "os.scandir"):
        TOUCHED[0].append(arguments[0])


@pytest.fixture(scope="session")
def watching_files():
    sys.addaudithook(note_files)


def test_settings_are_resolved_without_reading_a_file(watching_files, monkeypatch):
    model = tiny_model("model")
    Path(model, "configuration.json").write_text(json.dumps({"train": {"dataloader": {"batch_size_per_gpu": 3}}}))
    Path("zero.json").write_text(json.dumps({"zero_optimization": {"stage": 1}}))
    cfg = {"model.name": model, "dataset.train": write_rows("pairs.jsonl", [PAIR]), "deepspeed": "zero.json"}
    resolve, calls = job.resolve, []
    monkeypatch.setattr(job, "resolve", lambda *given: calls.append(given) or resolve(*given))
    first = tunerhub.load_config(cfg=cfg)  # This also imports the components.
    assert (first.trainer.type, first.train.batch_size, first.train.hooks.deepspeed.stage) == ("dpo", 3, 1)

    for name in ("model", "zero.json", "pairs.jsonl"):
        Path(name).rename(f"moved-{name}")
    TOUCHED.append([])
    try:
        Path("moved-zero.json").read_text()
        again = resolve(*calls[0])[1].as_dict()
    finally:
        touched = TOUCHED.pop()
    assert again == first and list(map(str, touched)) == ["moved-zero.json"]


def test_a_run_merges_the_users_layers_once_to_peek_and_once_to_resolve(llama, monkeypatch):
    merge, forgiving = job.merge, []
    for module in (job, peek):
        monkeypatch.setattr(module, "merge", lambda *given, **how: forgiving.append(bool(how)) or merge(*given, **how))
    train(llama, write_rows("pairs.jsonl", [PAIR]))
    assert forgiving == [True, False]


def test_an_error_in_the_rows_that_are_looked_at_is_not_lost(llama):
    def rows():
        yield chat("a", "b")
        raise UserError("the source broke")

    with pytest.raises(UserError, match="the source broke"):
        train(llama, rows())


def test_two_engines_are_refused(llama):
    with pytest.raises(UserError, match=r"train.hooks.deepspeed and train.hooks.other each name an engine"):
        train(llama, [chat("a", "b")], {"train.hooks": {"deepspeed": {}, "other": {"type": "deepspeed"}}})


def test_a_trainer_refuses_a_kind_of_model_that_it_does_not_declare():
    with pytest.raises(UserError, match=r"'orpo' is for causal models only, but this is a seq2seq model"):
        prepared(tiny_model("t5", "t5"), [PAIR], {"trainer.type": "orpo"})


def test_pairs_among_other_examples_are_refused(llama):
    @tunerhub.register("preprocessors", "both")
    class Both(tunerhub.Preprocessor):
        def encode(self, row):
            return [tunerhub.Example([5, 6]), tunerhub.Example.pair(tunerhub.Example([5, 6]), tunerhub.Example([5, 7]))]

    with pytest.raises(UserError, match=r"needs preference pairs, but .* makes other examples too"):
        prepared(llama, [PAIR], {"trainer.type": "dpo", "preprocessor.type": "both"})


def test_a_reward_metric_is_refused_early_for_a_trainer_without_rewards(llama):
    @tunerhub.register("trainers", "plain_pairs")
    class PlainPairs(tunerhub.Trainer):
        compares = True

    cfg = {"trainer.type": "plain_pairs", "train.hooks.evaluation.metrics": ["reward_accuracy"]}
    with pytest.raises(UserError, match=r"'reward_accuracy' needs rewards, but trainer.type = 'plain_pairs' has none"):
        train(llama, [PAIR], cfg, val=[PAIR | {"prompt": "four"}])


def test_a_runs_plugin_that_is_gone_is_asked_for(llama, cli, monkeypatch):
    tunerhub.register("preprocessors", "gone")(type("Gone", (tunerhub.Chat,), {}))
    train(llama, [chat("a", "b")], {"preprocessor.type": "gone"})
    monkeypatch.setattr(registry, "_registered", {})
    status, _, err = cli("chat", "run", "--prompt", "a")
    assert status == 2 and "'gone'. It is not installed. Install its package" in err


def test_only_engines_and_distributed_know_how_deepspeed_marks_a_weight():
    package = Path(tunerhub.__file__).parent
    knowing = [path for path in package.rglob("*.py") if re.search(r"\bds_(id|shape)\b", path.read_text("utf-8"))]
    assert knowing and {path.relative_to(package).parts[0] for path in knowing} <= {"engines", "distributed"}
