"""Adapters on fused experts, against a textbook loop on stock transformers and peft."""

import copy
import json
import re
from pathlib import Path

import pytest
import torch
from expert_support import MIXTURES, ON_EXPERTS, logits, mixture, stock_adapters
from local_serve import serving
from pair_support import judged, preference_rows
from safetensors.torch import load_file
from support import (
    PLAIN_SGD,
    behind_one_prefix,
    chat,
    load,
    stock_answer,
    textbook,
    textbook_example,
    textbook_loss,
    train,
    weight_gap,
    write_rows,
)
from torch.optim import SGD
from transformers import AutoConfig, AutoTokenizer

import tunerhub
from tunerhub import UserError
from tunerhub.commands.export import Request, export
from tunerhub.models import parts
from tunerhub.testing import tiny_tokenizer

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
GO_ON = {"train.hooks.stop": None}
ROUTER = re.compile(r"\.(gate|router|shared_expert_gate)\.")


def sgd(weights):
    return SGD(weights, ON_EXPERTS["train.optimizer.lr"])


def whole(folder, **options):
    return parts.auto_class(AutoConfig.from_pretrained(folder)).from_pretrained(folder, **options)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", MIXTURES)
def test_the_update_is_the_textbooks_and_the_result_opens_in_stock_peft_and_merges(chats, kind):
    base, rows, tokenizer = mixture("base", kind), chats[:4], tiny_tokenizer()
    cfg = ON_EXPERTS | {"train.batch_size": 2, "train.work_dir": "run"}
    trainer = tunerhub.build_trainer(cfg, model=base, tokenizer=tokenizer, train_dataset=rows)
    stock = stock_adapters(whole(base), list(trainer.model.peft_config["default"].target_modules))
    trainer.train()
    textbook(base, rows, batch_size=2, model=stock, tokenizer=tokenizer, optimizer=sgd)
    assert weight_gap(trainer.model, stock) < 1e-5

    saved = load_file("run/model/adapter_model.safetensors")
    assert not any(map(ROUTER.search, saved))
    assert all(tensor.any() for tensor in saved.values())
    expected = logits(stock)
    assert (expected - logits(whole(base))).abs().max() > 1e-2
    assert_close(logits(type(stock).from_pretrained(whole(base), "run/model")), expected)

    export(Request("run", Path("merged"), merge=True))
    assert load_file("merged/model.safetensors").keys() == load_file(base / "model.safetensors").keys()
    assert weight_gap(whole("merged"), stock.merge_and_unload()) < 1e-6


@pytest.mark.parametrize(
    ("cfg", "options"),
    [
        ({"train.packing": "off"}, {}),
        ({"train.gradient_checkpointing": True, "train.micro_batch_tokens": 64}, {}),
        ({"tuner.rslora": True, "tuner.init": "gaussian"}, {"use_rslora": True, "init_lora_weights": "gaussian"}),
        ({"tuner.lora_plus": 4}, {}),
        ({"model.device_map": "cpu"}, {}),
    ],
    ids=lambda given: next(iter(given), ""),
)
def test_other_paths_and_variants_make_the_textbooks_update(chats, cfg, options):
    base = mixture("base")
    train(base, chats[:8], ON_EXPERTS, cfg)
    stock = stock_adapters(load(base), ATTENTION, **options)
    rates = {"lora_A": 0.05, "lora_B": 0.05 * cfg.get("tuner.lora_plus", 1)}
    groups = [
        {"params": [weight for name, weight in stock.named_parameters() if side in name], "lr": rate}
        for side, rate in rates.items()
    ]
    textbook(base, chats[:8], model=stock, optimizer=lambda _: SGD(groups))
    assert weight_gap(load("run/model"), stock) < 1e-5
    export(Request("run", Path("adapter")))
    assert_close(logits(load("adapter")), logits(stock))
    assert "on fused experts" in Path("adapter/README.md").read_text()


def test_threads_behind_a_shared_prefix_make_the_textbooks_update(chats, divided):
    base, rows = mixture("base"), behind_one_prefix(chats[:8])
    train(base, rows, ON_EXPERTS, {"train.micro_batch_tokens": 200})
    assert all(len(plan.queues) == 2 and plan.prefix for plan in divided)
    stock, _ = textbook(base, rows, model=stock_adapters(load(base), ATTENTION), optimizer=sgd)
    assert weight_gap(load("run/model"), stock) < 1e-5


def test_dpo_compares_with_the_model_without_its_adapters():
    base, rows = mixture("base"), preference_rows(8)
    train(base, rows, ON_EXPERTS, {"trainer.type": "dpo"})
    stock, tokenizer = stock_adapters(load(base), ATTENTION), AutoTokenizer.from_pretrained(base)
    optimizer = sgd([weight for weight in stock.parameters() if weight.requires_grad])
    for start in (0, 4):
        judged(stock, load(base), tokenizer, rows[start : start + 4])[0].mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert weight_gap(load("run/model"), stock) < 1e-5


def test_qlora_leaves_the_experts_unquantised_and_adapts_them(chats):
    base = mixture("base", hidden_size=64)
    cfg = ON_EXPERTS | {"tuner.type": "qlora", "train.work_dir": "run"}
    trainer = tunerhub.build_trainer(cfg, model=base, train_dataset=chats[:8])
    quantised = whole(base, quantization_config=copy.deepcopy(trainer.model.config.quantization_config))
    stock = stock_adapters(quantised, ATTENTION)
    trainer.train()
    textbook(base, chats[:8], model=stock, optimizer=sgd)
    assert weight_gap(trainer.model, stock) < 1e-5
    export(Request("run", Path("merged"), merge=True))
    assert_close(logits(load("merged")), logits(trainer.model))


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_16_bits_follow_fp32(chats, dtype):
    base = mixture("base", num_experts_per_tok=4)  # So that rounding sends no token elsewhere.
    for name in ("fp32", dtype):
        train(base, chats[:8], ON_EXPERTS, {"model.dtype": name}, work_dir=name)
    exact, rounded = (load_file(f"{name}/model/adapter_model.safetensors") for name in ("fp32", dtype))
    for key in [key for key in exact if "experts" in key and "lora_B" in key]:
        assert rounded[key].dtype == torch.float32
        assert (rounded[key] - exact[key]).norm() < 0.05 * exact[key].norm()


def stop_after_one_step(model, rows, cfg):
    @tunerhub.register("hooks", "stop")
    class Stop(tunerhub.Hook):
        def after_step(self, run):
            if run.step == 2:
                raise SystemExit

    with pytest.raises(SystemExit):
        train(model, rows, cfg, {"train.hooks.stop": {}, "train.hooks.checkpoint.interval": 1})


def test_a_resume_and_a_continued_adapter_go_on_where_the_run_was(chats):
    base, rows = mixture("base", "glm4_moe"), chats[:8]
    unbroken = tunerhub.load_model(train(base, rows, ON_EXPERTS, work_dir="unbroken").model_dir)[0]
    stop_after_one_step(base, rows, ON_EXPERTS)
    plain = PLAIN_SGD | {"train.optimizer.lr": 0.05}
    continued = train("run/checkpoints/step-000001", rows[4:], plain, work_dir="continued").model_dir
    resumed = train(base, rows, ON_EXPERTS, GO_ON, resume=True).model_dir
    assert weight_gap(tunerhub.load_model(resumed)[0], unbroken) == 0
    assert weight_gap(tunerhub.load_model(continued)[0], unbroken) < 1e-6
    with pytest.raises(UserError, match=r"tuner\.experts = False, but the adapter being continued has True"):
        train(resumed, rows, {"tuner.experts": False}, work_dir="other")


@pytest.mark.parametrize("start", ["base", "an adapter", "an adapter on experts"])
def test_a_checkpoint_from_before_the_option_resumes(chats, start):
    model = mixture("base")
    if start != "base":
        model = train(model, chats[:4], {"tuner.experts": "experts" in start}, work_dir="first").model_dir
    stop_after_one_step(model, chats[:8], PLAIN_SGD)
    file = Path("run/checkpoints/step-000001/state.json")
    older, count = re.subn(r'"tuner\.experts": \w+,', "", file.read_text())
    assert count == 1
    file.write_text(older)
    if "experts" in start:  # Otherwise the config is as an earlier resume would have left it.
        config = Path("run/config.yaml")
        config.write_text(config.read_text().replace("  experts: true\n", ""))
    if start == "base":
        with pytest.raises(UserError, match=r"tuner\.experts.*can't change on resume"):
            train(model, chats[:8], PLAIN_SGD, GO_ON, {"tuner.experts": True}, resume=True)
    assert train(model, chats[:8], PLAIN_SGD, GO_ON, resume=True).status == "finished"


def test_eval_predict_and_serve_use_the_adapters_and_share_the_base(cli, chats, capsys):
    base, question = mixture("base"), chat("the quick fox")
    tuned = train(base, chats[:8], ON_EXPERTS, {"train.optimizer.lr": 0.5}).model_dir
    tokenizer = AutoTokenizer.from_pretrained(base)
    answers = [stock_answer(load(folder), tokenizer, question["messages"], 8) for folder in (base, tuned)]
    assert answers[0] != answers[1]
    assert tunerhub.predict(tuned, [question], max_new_tokens=8)[0]["prediction"] == answers[1]
    with serving(base, tuned) as served:
        ask = served.client.chat.completions.create
        replies = [ask(model=name, temperature=0, max_tokens=8, **question) for name in ("base", "model")]
    assert [reply.choices[0].message.content for reply in replies] == answers
    assert "shares its base" in capsys.readouterr().err
    _, out, err = cli("eval", "run", "--json", "--data", write_rows("val.jsonl", chats[:2]))
    expected = textbook_loss(load(tuned), [textbook_example(tokenizer, row) for row in chats[:2]])
    assert json.loads(out)["metrics"]["loss"] == pytest.approx(expected.item(), abs=1e-5), err


def test_a_run_without_the_option_says_how_much_it_leaves_out(chats, capsys, llama):
    base = mixture("base", intermediate_size=256)
    sizes = {name: weight.numel() for name, weight in load(base).named_parameters()}
    share = sum(size for name, size in sizes.items() if "experts" in name) / sum(sizes.values())
    note = f"{share:.0%} of the weights are fused experts, which get no adapter unless tuner.experts=true."
    for model, cfg, is_said in ((base, {}, True), (base, ON_EXPERTS, False), (llama, {}, False)):
        tunerhub.build_trainer(cfg, model=model, train_dataset=chats[:2])
        said = " ".join(capsys.readouterr().err.split())
        assert (note in said, "fused experts" in said) == (is_said, is_said)


def test_experts_that_train_whole_get_no_adapter(chats):
    train(mixture("base"), chats[:4], ON_EXPERTS, {"tuner.modules_to_save": ["layers.0.mlp"]})
    saved = load_file("run/model/adapter_model.safetensors")
    assert {key.split(".")[4] for key in saved if "experts" in key and "lora_" in key} == {"1"}
    assert_close(logits(load("run/model")), logits(tunerhub.load_model("run")[0]))


@pytest.mark.parametrize(
    ("cfg", "message"),
    [
        ({"tuner.dropout": 0.1}, "peft has no dropout for adapters on fused experts"),
        ({"tuner.dora": True}, "peft has no dora for adapters on fused experts"),
        ({"tuner.modules_to_save": ["experts"]}, "tuner.modules_to_save holds every expert"),
        ({"tuner.target_modules": ["gate_up_proj"]}, "get adapters with tuner.experts=true"),
    ],
)
def test_what_cannot_work_is_refused(chats, cfg, message):
    with pytest.raises(UserError, match=message):
        train(mixture("base"), chats[:2], ON_EXPERTS, cfg)


def test_experts_that_a_quantiser_has_replaced_are_refused(chats):
    from transformers.integrations.mxfp4 import Mxfp4GptOssExperts

    model = load(mixture("base", "gpt_oss"))
    model.model.layers[0].mlp.experts = Mxfp4GptOssExperts(model.config)
    with pytest.raises(UserError, match="experts are stored quantised"):
        tunerhub.build_trainer(ON_EXPERTS, model=model, tokenizer=tiny_tokenizer(), train_dataset=chats[:2])
