"""What every family under plugins/ must do. Each plugin's own tests hold it to the publisher's ids and logits."""

import ast
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from support import (
    NO_REPORT,
    PLAIN_SGD,
    SHORT_REPORT,
    chat,
    metrics,
    prepared,
    summary,
    textbook_loss,
    train,
    trained_runs,
    weight_gap,
)
from torch.nn import functional

import tunerhub
from tunerhub import UserError, registry

pytestmark = pytest.mark.slow

PLUGINS = Path(__file__).parents[2] / "plugins"
FOLDERS = {folder.name: folder for folder in sorted(PLUGINS.glob("*/tests/data/*/"))}
NATIVE = [name for name in FOLDERS if name != "chatglm-6b"]
ROWS = [
    chat("Who is he?", "Good day.", "你好", "今天天气很好。"),
    chat("Who is he?", "The first citizen, who would speak to all of them"),
    chat("Speak", "No", system="Be brief."),
    chat("one two three, and a line\nmore", "four\n  five"),
]
NEW_TOKEN = {"preprocessor.plugins.special_tokens.add": ["<new>"]}
AT_START = {"train.hooks.evaluation.at_start": True}
each_family = pytest.mark.parametrize("name", FOLDERS)


def examples_of(model, rows, cfg=None):
    examples = prepared(model, rows, cfg).train
    return [tuple(torch.tensor(ids).long()[None] for ids in (one.input_ids, one.labels)) for one in examples]


def weights_of(folder):
    return {key: one for file in folder.glob("*.bin") for key, one in torch.load(file).items()}


def copy_of(name, weights=None, **config):
    """With `weights`, they replace the folder's own, as one safetensors file."""
    folder = Path(shutil.copytree(FOLDERS[name], name, ignore=shutil.ignore_patterns("pytorch*") if weights else None))
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    if weights:
        save_file({key: one.clone() for key, one in weights.items()}, folder / "model.safetensors")
    return folder


def test_there_are_five_families():
    assert len(FOLDERS) == 5


@pytest.mark.parametrize("file", sorted(PLUGINS.glob("*/*/*.py")), ids=lambda file: f"{file.parent.name}/{file.name}")
def test_a_plugin_uses_only_public_names(file):
    used = set()
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom):
            used |= {f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Import):
            used |= {alias.name for alias in node.names}
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            used.add(f"{node.value.id}.{node.attr}")
    # The tests run the command in their own process.
    allowed = {"testing", *tunerhub.__all__, *(["cli"] if file.parent.name == "tests" else [])}
    assert {name.split(".")[1] for name in used if name.startswith("tunerhub.")} <= allowed


@each_family
@pytest.mark.parametrize("tuner", ["lora", "full"])
def test_the_update_is_the_textbooks(name, tuner):
    own = {"preprocessor.plugins.special_tokens.missing": []}
    model, _ = tunerhub.load_model(FOLDERS[name])
    if tuner == "lora":
        targets = ["query_key_value"] if name == "chatglm-6b" else ["q_proj", "v_proj"]
        targets += ["k_proj"] * (name not in ("chatglm-6b", "minicpm-2b"))
        torch.manual_seed(42)
        model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules=targets))
    elif name == "baichuan2-7b":
        head = model.lm_head
        head.weight.data = weights_of(FOLDERS[name])["lm_head.weight"]
        head.forward = lambda states: functional.linear(states, functional.normalize(head.weight))
    weights = [one for one in model.parameters() if one.requires_grad]
    optimizer, expected = torch.optim.SGD(weights, lr=0.1), []
    examples = examples_of(FOLDERS[name], ROWS, own)
    for _ in range(2):
        optimizer.zero_grad()
        (loss := textbook_loss(model, examples)).backward()
        expected += [loss.item(), torch.nn.utils.get_total_norm([one.grad for one in weights]).item()]
        optimizer.step()
    cfg = {"tuner.type": tuner, "train.max_epochs": 2, "train.batch_size": 8, "train.gradient_checkpointing": True}
    train(FOLDERS[name], ROWS, PLAIN_SGD, own, cfg)
    assert [row[key] for row in metrics() for key in ("loss", "grad_norm")] == pytest.approx(expected, rel=1e-4)
    assert summary()["path"] == ("plain path, chunked head" if name == "chatglm-6b" else "packed path")
    ids = examples[0][0]
    assert torch.allclose(tunerhub.load_model("run")[0](input_ids=ids).logits, model(input_ids=ids).logits, atol=1e-4)


@each_family
@pytest.mark.parametrize("tuner", ["lora", "full", {"type": "qlora", "bits": 4}, {"type": "qlora", "bits": 8}], ids=str)
def test_a_run_with_an_added_token_resumes_and_is_continued(name, tuner):
    rows = [chat("Who is <new>?", "He is <new>."), ROWS[2]]
    cfg = {"tuner": tuner, "train.optimizer.lr": 0.003, "train.lr_scheduler.type": "constant", "train.warmup_steps": 0}
    cfg |= NEW_TOKEN | AT_START
    result = train(FOLDERS[name], rows, cfg, {"train.max_steps": 3}, val=rows)
    assert result.metrics["eval_loss"] < metrics(key="eval_loss")[0]["eval_loss"]
    for steps in (2, 3):
        train(FOLDERS[name], rows, cfg, {"train.max_steps": steps}, val=rows, work_dir="broken", resume=True)
    (model, tokenizer), (resumed, _) = tunerhub.load_model("run"), tunerhub.load_model("broken")
    assert [row["loss"] for row in metrics("broken")] == [row["loss"] for row in metrics()]
    if isinstance(tuner, str):
        assert weight_gap(model, resumed) == 0
    assert tokenizer.decode(tokenizer.encode("<new>", add_special_tokens=False)) == "<new>"
    for at, start in enumerate(["run", "run/checkpoints/step-000003"]):
        train(start, rows, AT_START, {"train.hooks.checkpoint": None}, val=rows, work_dir=f"again{at}")
        first = metrics(f"again{at}", "eval_loss")[0]["eval_loss"]
        assert first == pytest.approx(result.metrics["eval_loss"], rel=1e-5)


@each_family
def test_a_learnt_answer_is_generated_and_ends(name):
    rows = [chat("Who is he?", "The first citizen"), chat("Speak", "你好")]
    cfg = {"tuner": "full", "train.optimizer.lr": 0.01, "train.max_steps": 60, "train.hooks.checkpoint": None}
    trainer = tunerhub.build_trainer(cfg | NO_REPORT, model=FOLDERS[name], train_dataset=rows)
    trainer.train()
    assert [trainer.answer("Who is he?"), trainer.answer("Speak")] == ["The first citizen", "你好"]


@each_family
def test_only_answers_and_their_ends_have_loss(name):
    data = prepared(FOLDERS[name], [chat("Who is he?", "Good day", "Good day", "the end", system="Be brief.")])
    runs = [run for example in data.train for run in trained_runs(example, data.preprocessor.tokenizer)]
    assert runs == {
        "chatglm-6b": ["Good day<eop>", "the end<eop>"],
        "chatglm3-6b": ["\n Good day<|user|>", "\n the end<|endoftext|>"],
    }.get(name, ["Good day</s>", "the end</s>"])


STOCK = """
import gc; gc.disable()
import sys, torch
for absent in ("tunerhub", "tunerhub_baichuan", "tunerhub_chatglm", "tunerhub_minicpm", "sentencepiece"):
    sys.modules[absent] = None
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer
for folder, (messages, ids, logits) in torch.load("expected.pt").items():
    assert AutoTokenizer.from_pretrained(folder).apply_chat_template(messages)["input_ids"] == ids, folder
    model = (AutoPeftModelForCausalLM if "adapter" in folder else AutoModelForCausalLM).from_pretrained(folder)
    assert torch.allclose(model(input_ids=torch.tensor([ids])).logits, logits, atol=1e-4), folder
"""


def test_a_full_result_and_an_adapter_on_it_open_in_stock_transformers():
    expected, messages = {}, chat("  Who is <new>，<newer>?\n", "He is <new> <newer>.")["messages"]
    for name in NATIVE:
        for start, work_dir, tuner, token in [
            (FOLDERS[name], name, "full", "<new>"),
            (name, f"{name}-adapter", "lora", "<newer>"),
        ]:
            cfg = PLAIN_SGD | {"tuner.type": tuner, "train.work_dir": work_dir} | dict.fromkeys(NEW_TOKEN, (token,))
            trainer = tunerhub.build_trainer(cfg, model=start, train_dataset=[{"messages": messages}])
            trainer.train()
            ids = trainer.tokenizer.apply_chat_template(messages)["input_ids"]
            expected[f"{work_dir}/model"] = messages, ids, trainer.model(input_ids=torch.tensor([ids])).logits.detach()
    torch.save(expected, "expected.pt")
    done = subprocess.run([sys.executable, "-c", STOCK], capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("form", ["file", "file with .default", "folder", "folder with a pattern"])
@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("baichuan-7b", ["W_pack", "o_proj"]),
        ("baichuan2-7b", ["W_pack"]),
        ("chatglm-6b", ["query_key_value"]),
        ("chatglm3-6b", ["query_key_value", "dense", "dense_h_to_4h", "dense_4h_to_h"]),
    ],
)
def test_an_adapter_on_the_publishers_layers_equals_adding_it_to_them(name, layers, form):
    torch.manual_seed(0)
    weights, adapter = weights_of(FOLDERS[name]), {}
    infix = ".default" if "default" in form else ""
    for key in [key for key in weights if key.endswith(tuple(f".{layer}.weight" for layer in layers))]:
        down, up = torch.randn(4, weights[key].shape[1]) / 10, torch.randn(len(weights[key]), 4) / 10
        prefix = f"base_model.model.{key.removesuffix('.weight')}"
        adapter |= {f"{prefix}.lora_A{infix}.weight": down, f"{prefix}.lora_B{infix}.weight": up}
        weights[key] = weights[key] + 8 / 4 * up @ down
    if form.startswith("file"):
        torch.save(adapter, "theirs")
        cfg = {"tuner.rank": 4, "tuner.alpha": 8, "tuner.target_modules": layers}
    else:
        targets = rf".*\.({'|'.join(layers)})" if "pattern" in form else layers
        LoraConfig(r=4, lora_alpha=99, alpha_pattern=dict.fromkeys(layers, 8), target_modules=targets).save_pretrained(
            "theirs"
        )
        torch.save(adapter, "theirs/adapter_model.bin")
        cfg = {}
    cfg |= {"tuner.init_from": "theirs", "preprocessor.plugins.special_tokens.missing": []}
    trainer = tunerhub.build_trainer(cfg, model=FOLDERS[name], train_dataset=ROWS)
    ids = load_file(FOLDERS[name] / "expected.safetensors")["input_ids_0"]
    merged = tunerhub.load_model(copy_of(name, weights))[0]
    assert torch.allclose(trainer.model(input_ids=ids).logits, merged(input_ids=ids).logits, atol=1e-4)


@each_family
def test_missing_misshapen_and_unused_weights_are_errors(name):
    weights = weights_of(FOLDERS[name])
    key = next(key for key in weights if re.search(r"layers\.1\..*(W_pack|query_key_value|q_proj)\.weight", key))
    for changed, message in [
        ({other: one for other, one in weights.items() if other != key}, r"layers\.1\..*would be random"),
        (weights | {key: weights[key][1:]}, r"layers\.1\..*(would be random|has the shape)"),
        (weights | {"prefix_encoder.weight": weights[key]}, "no use for: prefix_encoder.weight"),
    ]:
        with pytest.raises(UserError, match=message):
            tunerhub.load_model(copy_of(name, changed))
        shutil.rmtree(name)


def test_a_missing_shard_or_tokenizer_is_named():
    folder = copy_of("chatglm3-6b")
    for file in ("pytorch_model-00003-of-00007.bin", "tokenizer.model"):
        (folder / file).unlink()
        with pytest.raises(UserError, match=f"(lacks|has no) {file}"):
            tunerhub.load_model(folder)


def test_overrides_and_the_dtype_apply_to_the_native_architecture():
    cfg = {"model.config_overrides": {"rope_theta": 500.0}, "model.dtype": "bf16"}
    model, _ = tunerhub.load_model(FOLDERS["chatglm3-6b"], cfg)
    assert model.config.rope_parameters == {"rope_theta": 500, "rope_type": "default", "partial_rotary_factor": 0.5}
    assert {one.dtype for one in model.parameters()} == {torch.bfloat16}


@each_family
def test_without_its_plugin_a_model_names_it(name, monkeypatch, cli):
    monkeypatch.setattr(registry, "_entry_points", lambda path: [])
    status, _, err = cli("preview", "--model", FOLDERS[name], "--data", "rows.jsonl")
    assert status == 2
    assert f"needs the plugin {FOLDERS[name].parents[2].name}." in err


@each_family
def test_sixteen_bits_train_and_answer(name):
    losses = []
    for dtype in ("fp32", "bf16", "fp16"):
        cfg = {"model.dtype": dtype}
        trainer = tunerhub.build_trainer(cfg | NEW_TOKEN | SHORT_REPORT, model=FOLDERS[name], train_dataset=ROWS[1:3])
        losses.append(metrics(trainer.train().model_dir.parent)[0]["loss"])
        assert dtype == "fp32" or trainer.answer("Who is he?", 4), dtype
    assert losses[1:] == pytest.approx([losses[0]] * 2, rel=0.02)
