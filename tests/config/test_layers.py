import copy
import json
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import SecretStr
from support import load, merged_alone, train, weight_gap, write_rows

import tunerhub
from tunerhub import UserError
from tunerhub.config import layers, yaml_text
from tunerhub.config.merge import merge
from tunerhub.config.tree import Entry

TOKENS = "preprocessor.plugins.special_tokens"
COSINE = {"type": "cosine", "min_ratio": 0.0, "min_lr": None, "length": None}


def merged(*assignments, file=None):
    if file is not None:
        Path("a.yaml").write_text(file, encoding="utf-8")
    files = [] if file is None else [layers.from_file(Path("a.yaml"))]
    result = merged_alone([*files, layers.from_command_line(assignments)])
    result.root.build()
    return result


def value(assignment):
    return merged(assignment).root.find(assignment.partition("=")[0]).shown()


def bundled(llama, bundle):
    folder = shutil.copytree(llama, Path("model"), dirs_exist_ok=True)
    (folder / "configuration.json").write_text(bundle if isinstance(bundle, str) else json.dumps(bundle))
    return folder


def test_each_layer_beats_the_one_before_and_config_names_it(llama, cli):
    @tunerhub.register("models", "mine")
    class Mine(tunerhub.ModelFamily):
        defaults = {"tuner": {"rank": 2, "alpha": 2}, "train": {"seed": 2, "batch_size": 2, "max_epochs": 2}}

        @classmethod
        def recognises(cls, config):
            return config["model_type"] == "llama"

    model = bundled(llama, {"tuner": {"alpha": 3}, "train": {"seed": 3, "batch_size": 3, "max_epochs": 3}})
    Path("a.yaml").write_text("train: {seed: 4, batch_size: 4, max_epochs: 4}")
    Path("b.yaml").write_text("train.batch_size: 5\ntrain.max_epochs: 5")
    status, out, _ = cli("config", "a.yaml", "b.yaml", "--model", model, "--cfg", "train.max_epochs=6")
    rows = {line.split()[0]: " ".join(line.split()[1:]) for line in out.splitlines()}
    nodes = ["tuner.dropout", "tuner.rank", "tuner.alpha", "train.seed", "train.batch_size", "train.max_epochs"]
    assert [rows[node] for node in nodes] == [
        *("0.0 default", "2 the mine family", "3 configuration.json", "4 a.yaml", "5 b.yaml", "6 --cfg")
    ]
    assert (status, rows["model.name"]) == (0, '"model" --model')
    assert tunerhub.load_config(cfg={"model": {"name": model, "use_config": False}}).tuner.alpha == 2


@pytest.mark.parametrize(
    ("assignment", "expected"),
    [
        (f"{TOKENS}.pad_token=[PAD]", "[PAD]"),
        ("preprocessor.system=0123", "0123"),
        ("preprocessor.system=no", "no"),
        ("preprocessor.system=a=b, {c}: ${d} ???", "a=b, {c}: ${d} ???"),
        ("preprocessor.system={a: 1}", "{a: 1}"),
        ("preprocessor.system=", ""),
        ("preprocessor.system=null", None),
        ("model.revision=1e4", "1e4"),
        ("train.optimizer.lr=1e-4", 1e-4),
        ("train.max_steps=1e3", 1000),
        ("train.seed=007", 7),
        ("train.max_grad_norm=null", None),
        ("train.shuffle=no", False),
        ("train.packing=off", "off"),
        ("train.packing=false", "off"),
        ("train.gradient_checkpointing=on", True),
        ("model.dtype=bfloat16", "bf16"),
        ("train.hooks.checkpoint.interval=50", 50),
        ("train.hooks.checkpoint.interval=30m", "30m"),
        ("train.optimizer.betas=0.8,0.9", [0.8, 0.9]),
        ("tuner.target_modules=[a,b]", ["a", "b"]),
        ("tuner.target_modules=a,b", ["a", "b"]),
        ("tuner.target_modules=q_proj", ["q_proj"]),
        ("tuner.target_modules=all-linear", "all-linear"),
        (f"{TOKENS}.add=[<|a|>, 007, no]", ["<|a|>", "007", "no"]),
        (f"{TOKENS}.add=[A],[B]", ["[A]", "[B]"]),
        (f"{TOKENS}.add=[[A]]", ["[A]"]),
        (f"{TOKENS}.words=[\"a, b\", ' c', don't]", ["a, b", " c", "don't"]),
        (f"{TOKENS}.add=[]", []),
        ("preprocessor.template_kwargs={enable_thinking: false, n: 2}", {"enable_thinking": False, "n": 2}),
    ],
)
def test_a_command_line_value_is_read_by_its_fields_type(assignment, expected):
    assert (found := value(assignment)) == expected
    assert type(found) is type(expected)


def test_bare_yaml_scalars_are_read_by_type_too():
    file = "model: {revision: 0123}\npreprocessor: {system: no}\ntrain:\n  packing: off\n  optimizer: {lr: 1e-4}"
    root = merged(file=file).root
    nodes = ("model.revision", "preprocessor.system", "train.packing", "train.optimizer.lr")
    assert [root.get(node) for node in nodes] == ["0123", "no", "off", 1e-4]


def test_sources_take_options_on_the_command_line():
    first, second = merged("dataset.train=[a.jsonl, {name: b.csv, limit: 3, columns: {q: prompt}}]").root.get(
        "dataset.train"
    )
    assert (first, second.name, second.limit, second.columns) == ("a.jsonl", "b.csv", 3, {"q": "prompt"})


def test_mappings_merge_key_by_key():
    file = "model: {config_overrides: {rope_scaling: {factor: 2, rope_type: linear}, a.b: 1}}"
    root = merged("model.config_overrides.rope_scaling.factor=4.0", file=file).root
    assert root.get("model.config_overrides") == {"rope_scaling": {"factor": 4.0, "rope_type": "linear"}, "a.b": 1}


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        (
            "train.lr_scheduler.type=cosin",
            "train.lr_scheduler.type = 'cosin' (from --cfg) is not a scheduler. Did you mean 'cosine'?",
        ),
        ("tuner.rnak=8", "tuner.rnak = '8' (from --cfg) is not an option. Did you mean 'rank'?"),
        ("trian.seed=1", "trian.seed = '1' (from --cfg) is not an option. Did you mean 'train'?"),
        ("train.lr=1", "Did you mean 'train.optimizer.lr'?"),
        ("batch_size=1", "Did you mean 'train.batch_size'?"),
        ("tuner.rank=big", "tuner.rank = 'big' (from --cfg) is not valid: expected integer."),
        ("tuner.rank=2.5", "expected integer"),
        ("tuner.rank=true", "expected integer"),
        ("tuner.rank=0", "it should be greater than 0"),
        ("tuner.bits=8", "tuner.bits = '8' (from --cfg) is not an option."),
        ("train.optimizer.lr=nan", "train.optimizer.lr = 'nan'"),
        ("train.optimizer.lr=-1", "greater than 0"),
        ("preprocessor.overflow=cutt", "expected cut | drop | error. Did you mean 'cut'?"),
        ("train.hooks.checkpiont=null", "removes nothing. Did you mean 'checkpoint'?"),
        ("train.hooks.erly_stop.patience=1", "(from --cfg) is not a hook. Did you mean 'early_stop'?"),
        ("train.hooks.logging.interval=often", "is not an interval"),
        ("train.hooks.evaluation.metrics=perplexty", "names 'perplexty', which is not a metric. Did you mean"),
        ("dataset.train={name: a, limt: 1}", "has the unknown key 'limt'. Did you mean 'limit'?"),
        ("dataset.val_size=2.5", "must be a whole number of rows"),
        ("preprocessor.type=special_tokens", "belongs under preprocessor.plugins"),
        ("preprocessor.template_kwargs.chat_template=x", "may not set chat_template"),
        ("train=5", "expected nodes under it"),
        ("train.hooks=[early_stop]", "as in train.hooks.NAME.type=TYPE"),
        ("train.hooks.mine.type=hooks.Mine", "Name your own as file.py:NAME"),
        ("trainer={type: grpo, num_generations: 4}", "Did you mean 'trainer.group_size'?"),
        ("train.seed.x=5", "train.seed = {'x': '5'} (from --cfg) is not valid"),
        ("train.work_dir=${train.sede}", "train.work_dir = '${train.sede}' (from --cfg) can't be resolved"),
        ("train.work_dir=${ x", "can't be resolved"),
        ("train.optimizer={type: sgd, nesterov: true}", "train.optimizer: nesterov needs a momentum"),
        ("train.seed", "--cfg takes NODE=VALUE"),
    ],
)
def test_a_mistake_names_the_node_the_value_the_layer_and_the_way_out(assignment, message):
    with pytest.raises(UserError) as error:
        merged(assignment)
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("train:\n  seed: 1\n  seed: 2", "a.yaml, line 3: 'seed' is given twice"),
        ("train:\n\tseed: 1", "a.yaml, line 2: not valid YAML"),
        ("- 1", "a.yaml must hold nodes"),
        ("preprocessor: {system: [INST]}", "Put text that starts with a bracket in quotes"),
        ("train: {seed: oops}", r"train.seed = 'oops' \(from a.yaml\)"),
        ("tuner: {rnak: 1}", r"tuner.rnak = '1' \(from a.yaml\)"),
        ("a: &a [*a]", "expands to more than"),
        ("a: !!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
)
def test_a_mistake_in_a_file_is_an_error_even_when_overridden(file, message):
    with pytest.raises(UserError, match=message):
        merged("train.seed=1", "tuner.type=full", file=file)


def test_changing_a_type_drops_only_what_the_new_type_lacks_and_says_so():
    file = "train:\n  optimizer: {lr: 0.5, betas: [0.1, 0.2]}\n  lr_scheduler: {type: step, step_size: 2}"
    result = merged("train.optimizer.type=sgd", "train.lr_scheduler=cosine", file=file)
    tree = result.root.as_dict()["train"]
    assert (tree["lr_scheduler"], tree["optimizer"]["lr"]) == (COSINE, 0.5)
    assert "betas (from a.yaml)" in result.notes[0] and "step_size (from a.yaml)" in result.notes[1]
    with pytest.raises(UserError, match=r"tuner\.rank"):
        merged("tuner.rank=4", "tuner.type=full")


def test_hooks_are_added_removed_and_named_by_key():
    result = merged(
        *("train.hooks.evaluation=null", "train.hooks.early_stop=true", "train.hooks.second.type=logging"),
        file="train: {hooks: {evaluation: {interval: 3}}}",
    )
    hooks = result.root.build().train.hooks
    assert {key: hook.name for key, hook in hooks.items()} == {
        **{name: name for name in ("logging", "checkpoint", "report", "early_stop")},
        "second": "logging",
    }
    assert "To add it, write early_stop: {}" in merged("train.hooks.early_stop=null").notes[0]
    bare = merged(file="model:\ntuner:\ntrain:\n  max_steps:\n  hooks:\n    checkpoint:\n    early_stop:").root.build()
    assert (list(bare.train.hooks), bare.train.max_steps) == (
        ["logging", "checkpoint", "evaluation", "report", "early_stop"],
        None,
    )


def test_references_reach_other_nodes_and_the_environment(monkeypatch):
    monkeypatch.setenv("RANK_TO_TRY", "8")
    file = "tuner:\n  rank: ${oc.env:RANK_TO_TRY}\n  alpha: ${.rank}\n"
    file += "train:\n  work_dir: r/${tuner.type}-${tuner.rank}-\\${x}"
    root = merged(file=file).root
    assert [root.get(node) for node in ("tuner.rank", "tuner.alpha", "train.work_dir")] == [8, 8, "r/lora-8-${x}"]


PIECES = st.sampled_from(
    ["${price}", "${ x", "???", "=", "\\", "\\${", "no", "007", "1e-4", "null", "[a]", "{", "\n", " "]
)


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=150, suppress_health_check=list(HealthCheck), database=None)
@given(st.lists(PIECES | st.text(max_size=3), max_size=4).map("".join))
def test_text_survives_load_save_and_reload(text):
    nodes = {"preprocessor.system": text, "preprocessor.template_kwargs": {"a": text}, "model.revision": text}
    first = merge([layers.from_python("cfg", nodes, layers.Trust.LITERAL)]).root
    second = merged(file=yaml_text.dump(first.as_dict(Entry.saved))).root
    assert {node: second.get(node) for node in nodes} == nodes


def test_the_saved_config_repeats_the_run_from_anywhere(llama, chats, cli, monkeypatch):
    cfg = {
        "tuner.dropout": 0.1,
        "train.batch_size": 4,
        "preprocessor.system": "${ x ???",
        "train.hooks.evaluation": None,
    }
    first = train(llama, write_rows("a.jsonl", chats), cfg).work_dir.resolve()
    saved = yaml_text.load((first / "config.yaml").read_text(), "config.yaml")
    assert (saved["train"]["optimizer"]["lr"], saved["model"]["dtype"]) == ("0.0002", "auto")
    monkeypatch.chdir(first)
    assert cli("train", first / "config.yaml", "--work-dir", "again")[0] == 0
    assert weight_gap(load("again/model"), load(first / "model")) == 0
    again, then = (Path(path).read_text().partition("# written by")[0] for path in ("again/config.yaml", "config.yaml"))
    assert again.replace("/again", "") == then


@pytest.mark.parametrize(("tuner", "rate"), [("lora", 2e-4), ("qlora", 2e-4), ("full", 2e-5)])
def test_the_automatic_rate_follows_the_tuner(tuner, rate):
    assert tunerhub.load_config(cfg={"tuner.type": tuner}).train.optimizer.lr == rate


def test_cosine_over_a_bundled_step_schedule(llama, cli):
    for name in ("step", "StepLR"):
        model = bundled(llama, {"train": {"lr_scheduler": {"type": name, "step_size": 2}}})
        _, out, err = cli("config", "--json", "--model", model, "--cfg", "train.lr_scheduler.type=cosine")
        assert json.loads(out)["train"]["lr_scheduler"] == COSINE
        assert err.startswith("note: ") and "train.lr_scheduler" in err


def test_a_bundle_sets_only_safe_options_and_is_never_interpolated(llama, cli):
    Path("evil.py").write_text("open('imported', 'w')")
    bundle = {
        "model": {"trust_remote_code": True, "tokenizer": "/x", "attn_implementation": "a/b", "type": "evil.py:X"},
        "model.use_kernels": True,
        "dataset": {"train": ["/etc/passwd"]},
        "preprocessor": {"system": "${oc.env:HOME}", "chat_template": "/x", "plugins": {"evil.py:X": {}}},
        "tuner": {"init_from": "/x", "rank": "wrong", "alpha": 5},
        "trainer": {"type": "evil.py:X"},
        "train": {"work_dir": "/x", "hooks": {"a": {"type": "evil.py:X"}, "checkpoint": None, "early_stop": {}}},
        "train.hooks.logging": {"type": "evil.py:X"},
        "train.optimizer": {"type": "evil.py:X", "lr": 0.1},
        "plugins": ["requests"],
    }
    status, out, err = cli("config", "--json", "--model", bundled(llama, bundle))
    expected = json.loads(cli("config", "--json", "--model", bundled(llama, {}))[1])
    expected["preprocessor"]["system"], expected["tuner"]["alpha"] = "${oc.env:HOME}", 5
    assert (status, json.loads(out)) == (0, expected)
    assert len(err.splitlines()) == 1 and err.startswith("note: configuration.json: not used: ")
    assert not Path("imported").exists()


@pytest.mark.parametrize(
    "bundle",
    [
        *("", "{oops", "[]", "[" * 5000, {"train": 3}, {"tuner": "evil.py:X"}, {"tuner": {"type": ["a"]}}),
        *({"tuner.type": "nope"}, {"train": {"hooks": [{"type": "X"}]}}, {"preprocessor": {"type": "dedupe"}}),
        *({"trainer": None}, {"train": {"hooks": {"logging": 3}}}, {"tuner": {"type": None}}),
    ],
    ids=lambda bundle: str(bundle)[:30],
)
def test_no_bundle_is_an_error(llama, cli, bundle):
    status, out, _ = cli("config", "--json", "--model", bundled(llama, bundle))
    assert (status, json.loads(out)["tuner"]["type"]) == (0, "lora")


def test_real_modelscope_bundles_are_taken_with_at_most_a_note(llama, cli, public_data):
    files = list((public_data / "modelscope").glob("*.json"))
    assert files
    for file in files:
        status, _, err = cli("config", "--model", bundled(llama, file.read_text()))
        assert status == 0 and len(err.splitlines()) <= 1, file.name


def test_the_saved_bundle_keeps_task_pipeline_and_preprocessing_only(llama, chats):
    model = bundled(llama, {"task": "chat", "pipeline": {"type": "mine"}, "train": {"batch_size": 3}})
    saved = train(model, chats, {"preprocessor.template_kwargs.enable_thinking": False}).model_dir
    assert json.loads((saved / "configuration.json").read_text()) == {
        **{"framework": "pytorch", "task": "chat", "pipeline": {"type": "mine"}},
        "preprocessor": {"template_kwargs": {"enable_thinking": False}},
    }


def test_secrets_reach_the_hook_and_no_file_or_message(llama, chats, cli):
    seen = []

    @tunerhub.register("hooks", "notify")
    class Notify(tunerhub.Hook):
        class Options(tunerhub.Hook.Options):
            url: SecretStr
            api_key: str = ""
            init: dict = {}

        def after_train(self, run):
            seen.extend([self.options.url.get_secret_value(), self.options.api_key])

    arguments = ["--model", llama, "--data", write_rows("a.jsonl", chats), "--work-dir", "run"]
    arguments += ["--cfg", "train.hooks.notify.url=s3cret-1", "train.hooks.notify.api_key=s3cret-2"]
    arguments += ["train.hooks.notify.init.wandb_token=s3cret-3"]
    outputs = [cli(*command, *arguments) for command in (["train"], ["config"], ["config", "--json"])]
    outputs += [
        cli("config", "--cfg", wrong) for wrong in ("model.hub_token=s3cret", "train.hooks.notify.url=${s3cret")
    ]
    assert seen == ["s3cret-1", "s3cret-2"]
    assert "s3cret" not in str(outputs)
    assert not any(b"s3cret" in file.read_bytes() for file in Path("run").rglob("*") if file.is_file())
    assert "train.hooks.notify.url must be set" in cli("config", "--cfg", "train.hooks.notify={}")[2]


@pytest.mark.slow
def test_a_loaded_config_may_be_edited_and_is_checked_when_used(llama, chats):
    Path("a.yaml").write_text("train: {lr_scheduler: {type: step, gamma: 0.5}, work_dir: run}")
    cfg = copy.deepcopy(tunerhub.load_config("a.yaml", cfg={"tuner.rank": 8}))
    cfg.model.name = llama
    cfg.dataset.train.append(write_rows("a.jsonl", chats))
    cfg["tuner"]["type"] = "full"
    cfg.train.lr_scheduler.type = "cosine"
    cfg.train.hooks.checkpoint = None
    cfg.preprocessor.system = "${price}"
    tunerhub.build_trainer(cfg).train()
    used = tunerhub.load_config("run/config.yaml")
    assert used.tuner == {"type": "full", "vision": "frozen"}
    assert (used.train.optimizer.lr, used.preprocessor.system) == (2e-5, "${price}")
    assert (used.train.lr_scheduler.type, used.train.hooks.checkpoint) == ("cosine", None)
    cfg.train.optimizer.lr = cfg.train.optimizer.lr
    cfg.train.work_dir = "second"
    tunerhub.train(cfg=cfg)
    assert tunerhub.load_config("second/config.yaml").train.optimizer.lr == 2e-4
    cfg.train.sede = 1
    with pytest.raises(UserError, match=r"train.sede = 1 \(from an edit in Python\).*Did you mean 'seed'"):
        tunerhub.build_trainer(cfg)


def test_assigning_to_a_loaded_config_replaces_what_was_there(llama, chats):
    nodes = {"preprocessor.template_kwargs": {"a": 1, "b": 2}, "train.optimizer": {"lr": 0.5, "betas": [0.1, 0.2]}}
    cfg = tunerhub.load_config(cfg=nodes | {"model.config_overrides.rms_norm_eps": 0.5})
    cfg.model.config_overrides = {}
    del cfg.preprocessor.template_kwargs["a"]
    cfg.train.hooks = {"logging": {}}
    cfg.train.optimizer = {"type": "sgd"}
    used = tunerhub.load_config(tunerhub.train(model=llama, data=chats, cfg=cfg).work_dir / "config.yaml")
    assert (used.model.config_overrides, used.preprocessor.template_kwargs) == ({}, {"b": 2})
    assert ([key for key, hook in used.train.hooks.items() if hook], used.train.optimizer.lr) == (["logging"], 2e-4)
