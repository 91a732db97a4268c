"""FSDP in one process, against the textbook. On a GPU that is over NCCL, with its streams and pinned memory."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from support import PLAIN_SGD, SHORT_REPORT, conversations, load, metrics, summary, textbook, train, weight_gap

import tunerhub
from tunerhub import registry
from tunerhub.engines.fsdp.engine import FullySharded
from tunerhub.models.family import ModelFamily
from tunerhub.testing import tiny_model, tiny_tokenizer

pytestmark = pytest.mark.usefixtures("true_fp32")

ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")]
DEVICES = ["cpu", pytest.param("cuda", marks=ON_GPU)]
ROWS = conversations(8)
FSDP = PLAIN_SGD | {"train.hooks.fsdp": {}, "train.micro_batch_tokens": 64, "model.dtype": "fp32"}
FULL = {"tuner.type": "full"}
ADAMW = {"lr": 1e-3, "eps": 1e-4, "weight_decay": 0.1}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("tuner", "offload", "recomputes"), [("full", 0, 1), ("full", 1, 0), ("lora", 0, 0), ("lora", 1, 1)]
)
def test_the_weights_are_the_textbooks(device, tuner, offload, recomputes):
    base = tiny_model("base", tie_word_embeddings=bool(recomputes))
    nodes = {"train.hooks.fsdp": {"offload": bool(offload)}, "train.gradient_checkpointing": bool(recomputes)}
    train(base, ROWS, FSDP, nodes, {"tuner.type": tuner, "train.device": device, "train.max_grad_norm": 0.1})
    expected, history = textbook(base, ROWS, lora=tuner == "lora", clip=0.1)
    assert summary()["engine"] == "FSDP" and weight_gap(load("run/model"), expected) < 1e-5
    assert [(row["loss"], row["grad_norm"]) for row in metrics()] == [pytest.approx(one, rel=1e-4) for one in history]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("offload", [False, True])
def test_a_run_resumes_with_adamws_state_and_answers_for_its_report(llama, device, offload):
    nodes = {"train.hooks.fsdp": {"offload": offload}, "train.optimizer": {"type": "adamw", **ADAMW}}
    nodes |= FULL | {"train.device": device}
    train(llama, ROWS, FSDP, nodes, {"train.max_steps": 1}, val=ROWS[:2])
    train(llama, ROWS, FSDP, nodes, SHORT_REPORT, {"train.max_steps": 2}, resume=True, val=ROWS[:2])
    expected, _ = textbook(llama, ROWS, optimizer=partial(torch.optim.AdamW, **ADAMW))
    assert weight_gap(load("run/model"), expected) < 1e-5 and Path("run/answers.json").exists()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("tuner", "dtype", "offload"), [("full", "bf16", 0), ("full", "fp16", 1), ("lora", "bf16", 1)])
def test_16_bits_compute_with_fp32_masters(llama, device, tuner, dtype, offload, monkeypatch):
    seen, step = set(), FullySharded.step

    def noting(engine, factor):
        seen.update((weight.dtype, weight.grad.dtype, weight.device.type) for weight in engine.trained.values())
        return step(engine, factor)

    monkeypatch.setattr(FullySharded, "step", noting)
    nodes = {"tuner.type": tuner, "model.dtype": dtype, "train.hooks.fsdp": {"offload": bool(offload)}}
    train(llama, ROWS, FSDP, nodes, {"train.device": device})
    _, history = textbook(llama, ROWS, lora=tuner == "lora")
    assert [(row["loss"], row["grad_norm"]) for row in metrics()] == [pytest.approx(one, rel=0.03) for one in history]
    assert seen == {(torch.float32, torch.float32, "cpu" if offload else device)}


def test_an_update_that_overflows_fp16_is_made_again_at_a_lower_scale(llama, monkeypatch):
    monkeypatch.setattr("tunerhub.engines.base.FIRST_LOSS_SCALE", 2.0**22)
    scales, step = [], FullySharded.step
    monkeypatch.setattr(FullySharded, "step", lambda one, factor: (scales.append(one.loss_scale), step(one, factor))[1])
    train(llama, ROWS, FSDP, FULL, {"model.dtype": "fp16", "train.device": "cpu"})
    _, history = textbook(llama, ROWS)
    assert len(scales) > 2 and scales[1] == scales[0] / 2
    assert [(row["loss"], row["grad_norm"]) for row in metrics()] == [pytest.approx(one, rel=0.01) for one in history]


@pytest.mark.parametrize("device", DEVICES)
def test_a_new_end_token_is_fitted_and_dora_starts_as_without_it(device):
    base = tiny_model("base", tokenizer=tiny_tokenizer(["<|im_start|>", "<|im_end|>"], "</s>"))
    nodes = {"tuner.dora": True, "train.device": device, "train.max_steps": 1}
    train(base, ROWS, FSDP, nodes)
    train(base, ROWS, FSDP, nodes, {"train.hooks.fsdp": None}, work_dir="plain")
    assert weight_gap(load("run/model"), load("plain/model")) < (1e-5 if device == "cpu" else 1e-3)


def test_a_model_object_is_sharded_too(llama):
    tunerhub.train(
        model=load(llama), tokenizer=llama, data=ROWS, work_dir="run", cfg=FSDP | FULL | {"train.device": "cpu"}
    )
    assert weight_gap(load("run/model"), textbook(llama, ROWS)[0]) < 1e-5


def test_a_tuner_that_saves_for_itself_gets_ordinary_tensors(llama):
    @tunerhub.register("tuners", "own")
    class Own(registry.resolve("tuners", "full")):
        def save(self, model, folder):
            model.config.save_pretrained(folder)
            save_file(model.state_dict(), folder / "model.safetensors", {"format": "pt"})

    train(llama, ROWS, FSDP, {"tuner.type": "own", "train.device": "cpu"})
    assert weight_gap(load("run/model"), textbook(llama, ROWS)[0]) < 1e-5


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ({"train.hooks.deepspeed": {}}, "each name an engine"),
        ({"train.optimizer": {"type": "adafactor"}}, "'adafactor' looks at whole tensors"),
        ({"train.optimizer": {"type": "adamw_bf16"}}, "which FSDP cuts up"),
        ({"train.optimizer": {"type": "Muon"}}, "which FSDP cuts up"),
        ({"tuner.type": "qlora"}, "'qlora' quantises the base, but train.hooks.fsdp can't shard quantised weights"),
        ({"model.name": "quantised"}, "the model is quantised, but"),
        ({"model.device_map": "auto"}, "both place the weights"),
        ({"train.hooks.fsdp": {"shard_over": 2}}, "doesn't divide the 1 ranks"),
    ],
)
def test_what_cannot_work_is_refused_before_weights_load(llama, nodes, message, monkeypatch):
    file = tiny_model("quantised") / "config.json"
    stored = {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}}
    file.write_text(json.dumps(json.loads(file.read_text()) | stored))
    monkeypatch.setattr(ModelFamily, "load_model", lambda *_: pytest.fail("the weights were loaded"))
    with pytest.raises(tunerhub.UserError, match=message):
        tunerhub.train(data=ROWS, work_dir="run", cfg={"model.name": str(llama)} | FSDP | nodes)
