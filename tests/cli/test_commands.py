import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import chat, summary, write_rows

import tunerhub
from tunerhub.models.family import ModelFamily
from tunerhub.testing import tiny_model


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr(ModelFamily, "load_model", lambda *arguments: pytest.fail("weights were loaded"))


def test_help_version_and_list_do_not_import_torch():
    script = """
import sys
from tunerhub.cli import main
for arguments in (["--help"], ["train", "--help"], ["--version"], ["list"], ["list", "--json"]):
    try:
        assert main(arguments) == 0
    except SystemExit as done:
        assert done.code == 0
assert "torch" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert f"tunerhub {tunerhub.__version__}" in done.stdout


@pytest.mark.slow
def test_train_writes_the_run_folder_and_only_results_to_stdout(llama, chats, cli):
    data = [write_rows("a.jsonl", chats[:4]), write_rows("b,c.jsonl", chats[4:8])]
    Path("tunerhub.yaml").write_text(f"model: {{name: {llama}}}")
    status, out, err = cli(
        *("train", "--data", *data, "--val-data", write_rows("v.jsonl", chats[8:])),
        *("--cfg", "train.batch_size=4", "tuner.rank=2", "--cfg", "train.max_epochs=2"),
    )
    [run] = Path("runs").iterdir()
    assert status == 0
    assert out.startswith("finished after 4 steps\n") and f"\nmodel: {run}/model" in out and "step 1/4" in err
    assert {path.name for path in run.glob("[!.]*")} == {
        *("config.yaml", "metrics.jsonl", "summary.json", "checkpoints", "model", "report.html", "answers.json"),
        "trained_examples.bin",
    }
    assert summary(run).keys() >= {
        *("status", "steps", "examples", "tokens", "target_tokens", "computed_tokens", "train_seconds"),
        *("peak_memory_bytes", "dropped", "model_step", "metrics", "versions"),
    }
    assert len({file.stat().st_mode for file in (run / "model").iterdir()}) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--model MODEL", "no training data. Name it with --data"),
        ("--data a.jsonl", "no model. Name one with --model"),
        ("--cfg model.nmae=x", "Did you mean 'name'?"),
        ("nope.yaml", "nope.yaml: there is no such config file"),
        ("train.seed=1", "put --cfg before it"),
        ("--model ./nope --data a.jsonl", "model.name = './nope': there is no such folder"),
        ("--model . --data a.jsonl", "is not a model: it has no config.json"),
        ("--model MODEL --data a.json", "there is no file 'a.json'. Did you mean 'a.jsonl'?"),
        ("--model MODEL --data bad.jsonl", "bad.jsonl, line 2: message 2 has the role 'asistant'; expected system"),
        ("--model MODEL --data a.jsonl --cfg tuner.rnak=1", "Did you mean 'rank'?"),
        ("--model MODEL --data a.jsonl --cfg train.device=gpu", "train.device = 'gpu' can't be used"),
        ("--model MODEL --data a.jsonl --work-dir a.jsonl/run", "is not a folder that can be written to"),
        ("--model MODEL --data a.jsonl --cfg model.config_overrides.hiden_size=1", "Did you mean 'hidden_size'?"),
        ("--model MODEL --data a.jsonl --cfg preprocessor.chat_template=chatlm", "Did you mean 'chatml'?"),
        ("--model MODEL --data a.jsonl --cfg preprocessor.chat_template={%if", "preprocessor.chat_template"),
        ("--model MODEL --data a.jsonl --cfg dataset.val_size=1", "leaving none to train on"),
    ],
)
def test_wrong_input_is_one_message_and_status_2_before_weights_load(llama, cli, no_weights, arguments, message):
    write_rows("a.jsonl", [chat("one", "two")])
    Path("bad.jsonl").write_text(Path("a.jsonl").read_text() + Path("a.jsonl").read_text().replace("ass", "as"))
    status, out, err = cli("train", *arguments.replace("MODEL", str(llama)).split())
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert err.startswith("error: ") and message in err
    assert not Path("runs").exists()


def test_a_failed_run_is_status_1(chats, cli):
    model = tiny_model("model")
    weights = load_file(model / "model.safetensors")
    save_file(weights | {"model.norm.weight": torch.full((32,), torch.nan)}, "nan.safetensors")
    shutil.move("nan.safetensors", model / "model.safetensors")
    status, _, err = cli("train", "--model", model, "--data", write_rows("a.jsonl", chats))
    assert status == 1 and "error: step 1: the loss is not finite" in err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_hidden_layers": 3}, "has no weights of the right shape for model.layers.2"),
        ({"intermediate_size": 8}, "has no weights of the right shape for model.layers.0.mlp"),
        ({"model_type": "mine", "auto_map": {"AutoConfig": "code.Config"}}, "only with model.trust_remote_code=true"),
        ({"model_type": "t5", "decoder_start_token_id": 0}, "has no weights of the right shape for decoder."),
    ],
)
def test_a_model_that_would_be_partly_random_or_run_its_own_code_is_refused(chats, cli, change, message):
    config = tiny_model("model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    Path("model/code.py").write_text("open('imported', 'w')")
    status, _, err = cli("train", "--model", "model", "--data", write_rows("a.jsonl", chats))
    assert status == 2 and message in err
    assert not Path("imported").exists()


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_a_model_with_no_tokenizer_is_refused(chats, cli, model_type):
    for file in tiny_model("model", model_type).glob("tokenizer*"):
        file.unlink()
    status, _, err = cli("train", "--model", "model", "--data", write_rows("a.jsonl", chats))
    assert status == 2 and "tokenizer" in err


def test_half_a_launch_is_refused_rather_than_left_unsynchronised(llama, chats, cli, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    status, _, err = cli("train", "--model", llama, "--data", write_rows("a.jsonl", chats))
    assert status == 2 and "WORLD_SIZE is 2, and each would train alone" in err


def test_rope_overrides_keep_what_they_do_not_name(chats):
    model = tiny_model("model", rope_parameters={"rope_type": "default", "rope_theta": 777.0})

    def rope(overrides):
        cfg = {"model.config_overrides": overrides}
        return tunerhub.build_trainer(cfg, model=model, train_dataset=chats).model.config.rope_parameters

    scaling = {"rope_type": "linear", "factor": 2.0}
    assert rope({"rope_scaling": scaling}) == scaling | {"rope_theta": 777.0}
    assert rope({"rope_theta": 5.0, "rope_scaling": scaling}) == scaling | {"rope_theta": 5.0}


def test_preview_marks_the_trained_tokens_and_audits_the_set(llama, cli, no_weights):
    rows = [chat("one", "two"), chat("one", "two"), chat("[bold]\x1b[2J", "x" * 50), chat("y" * 99, "z")]
    arguments = ["--model", llama, "--data", write_rows("a.jsonl", rows), "--val-data", write_rows("v.jsonl", rows[:1])]
    status, out, _ = cli("preview", *arguments, "--cfg", "preprocessor.sequence_length=40", "dataset.max_dropped=0.5")
    assert status == 0
    assert "<|im_start|>user\none<|im_end|>\n<|im_start|>assistant\n⟦two<|im_end|>⟧" in out
    assert "[bold]\\x1b[2J" in out
    for line in (
        "5 rows gave 3 training examples, and 1 for validation.",
        "1 row: dropped, longer than 40 tokens (first: a.jsonl, line 4)",
        "1 row: cut to 40 tokens, so an answer or its end is lost (first: a.jsonl, line 3)",
        "1 row: duplicate of an earlier training example",
        "1 row: validation example is also in the training data",
        "have loss",
        "of the tokens go through the model",
        "length in tokens",
    ):
        assert line in out


def test_preview_json_is_a_line_for_each_example_in_file_order(llama, cli, no_weights):
    data = write_rows("a.jsonl", [{"input_ids": [n, 7, 8], "labels": [-100, -100, 8]} for n in range(9, 15)])
    lines = cli("preview", "--json", "--model", llama, "--data", data)[1].splitlines()
    assert lines == Path(data).read_text().splitlines()
    assert cli("preview", "--json", "--rows", "2", "--model", llama, "--data", data)[1].splitlines() == lines[:2]


@pytest.mark.parametrize(("model_type", "status", "label"), [("gpt2", 2, "error"), ("llama", 0, "warning")])
def test_examples_past_the_models_limit(cli, model_type, status, label):
    model, data = (
        tiny_model("model", model_type, max_position_embeddings=20),
        write_rows("a.jsonl", [{"text": "z" * 29}]),
    )
    found, _, err = cli("train", "--model", model, "--data", data, "--cfg", "preprocessor.sequence_length=99")
    assert found == status and f"{label}: the longest example has 30 tokens, but the model was made for 20" in err
