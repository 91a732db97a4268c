import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from support import LINEAR, PLAIN_SGD, load, metrics, summary, textbook, train, unrepacked, weight_gap
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import tunerhub
from tunerhub import UserError
from tunerhub.testing import check_tuner, tiny_model
from tunerhub.tuners import targets

pytestmark = pytest.mark.slow

IDS = torch.tensor([[5, 40, 300, 7, 99, 120]])
WEIGHTS = "adapter_model.safetensors"


def adapter_config(folder):
    return json.loads(Path(folder, "adapter_config.json").read_text())


def adapted(folder):
    return {key.split(".lora_")[0].removeprefix("base_model.model.") for key in load_file(Path(folder, WEIGHTS))}


def opened(model, chats, cfg=None):
    return tunerhub.build_trainer(cfg, model=model, train_dataset=chats)


def test_the_defaults_adapt_every_linear_layer_but_the_head(llama, chats):
    config = adapter_config(train(llama, chats).model_dir)
    assert (config["r"], config["lora_alpha"], sorted(config["target_modules"])) == (16, 32, sorted(LINEAR))
    assert config["base_model_name_or_path"] == str(llama)


def test_gaussian_init_is_pefts(llama, chats):
    ours = opened(llama, chats, {"tuner": {"init": "gaussian", "rank": 4, "target_modules": "q_proj"}}).model
    base = load(llama)
    torch.manual_seed(42)
    stock = get_peft_model(base, LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights="gaussian"))
    assert weight_gap(ours, stock) == 0


def test_a_target_that_matches_nothing_is_an_error_even_beside_one_that_does(llama, chats):
    with pytest.raises(UserError, match=r"'v_prj' matches no layer.*Did you mean 'v_proj'"):
        train(llama, chats, {"tuner.target_modules": ["q_proj", "v_prj"]})


@pytest.mark.parametrize(
    ("model_type", "config", "expected"),
    [
        ("mixtral", {"num_local_experts": 4}, set(LINEAR[:4])),
        ("qwen2_moe", {"num_experts": 4, "moe_intermediate_size": 16, "num_hidden_layers": 4}, set(LINEAR)),
        ("gpt2", {}, {"c_attn", "c_proj", "c_fc"}),
        ("mamba", {"state_size": 4}, {"in_proj", "x_proj"}),
    ],
)
def test_all_linear_leaves_out_routers_and_experts_and_reloads_in_stock_peft(chats, model_type, config, expected):
    trainer = opened(tiny_model("model", model_type, **config), chats[:2], PLAIN_SGD)
    folder = trainer.train().model_dir
    assert {name.rpartition(".")[2] for name in adapted(folder)} == expected
    assert all(tensor.any() for tensor in load_file(folder / WEIGHTS).values())
    stock = load(folder)
    assert weight_gap(stock, trainer.model) == 0
    assert torch.equal(stock(IDS).logits, trainer.model(IDS).logits)


def test_all_linear_leaves_out_a_vision_tower():
    small = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = AutoConfig.for_model("gemma3", text_config=small | {"vocab_size": 64}, vision_config=small)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    tuned = get_peft_model(model, LoraConfig(target_modules=targets.resolve(model, ["all-linear"])))
    assert len(tuned.targeted_module_names) == 7
    assert all("language_model" in name for name in tuned.targeted_module_names)


@pytest.mark.parametrize("how", ["init_from", "model", "run", "checkpoint", "file"])
def test_continuing_an_adapter_equals_an_unbroken_run(llama, chats, how):
    shape = {"tuner": {"rank": 4, "alpha": 12, "target_modules": ["q_proj", "up_proj"]}}
    whole = train(llama, chats[:8], PLAIN_SGD, shape, work_dir="whole")
    trainer = opened(llama, chats[:4], PLAIN_SGD | shape | {"train.work_dir": "first"})
    trainer.train()
    torch.save({name: one for name, one in trainer.model.named_parameters() if one.requires_grad}, "lora.pt")
    model, cfg = {
        "init_from": (llama, {"tuner.init_from": "first/model"}),
        "model": ("first/model", {}),
        "run": ("first", {}),
        "checkpoint": ("first/checkpoints/step-000001", {}),
        "file": (llama, shape | {"tuner.init_from": "lora.pt"}),
    }[how]
    assert weight_gap(load(train(model, chats[4:8], PLAIN_SGD, cfg).model_dir), load(whole.model_dir)) == 0


def test_a_full_checkpoint_opens_as_a_model(chats):
    result = train(tiny_model("model", tie_word_embeddings=True), chats, PLAIN_SGD, {"tuner.type": "full"})
    assert weight_gap(load("run/checkpoints/step-000003"), load(result.model_dir)) == 0
    again = opened("run/checkpoints/step-000003", chats, {"tuner.type": "full"})
    assert weight_gap(again.model, load(result.model_dir)) == 0


def test_an_adapter_brings_its_shape_template_and_prompt_but_no_training_settings(llama, chats):
    cfg = {"tuner": {"type": "qlora", "bits": 8, "rank": 2}, "train.batch_size": 5, "train.optimizer.lr": 0.1}
    cfg |= {
        "preprocessor": {"system": "Say ${x}", "chat_template": "plain"},
        "model.config_overrides.rms_norm_eps": 0.1,
    }
    train(llama, chats, cfg)
    again = tunerhub.load_config(cfg={"model.name": "run"})
    assert (again.tuner.type, again.tuner.bits, again.tuner.rank) == ("qlora", 8, 2)
    assert (again.preprocessor.system, again.model.config_overrides) == ("Say ${x}", {"rms_norm_eps": 0.1})
    assert (again.train.batch_size, again.train.optimizer.lr) == (16, 2e-4)
    assert "Assistant:" in opened("run", chats).tokenizer.chat_template


def test_a_shape_that_contradicts_the_adapter_is_refused(llama, chats):
    train(llama, chats)
    opened("run", chats, {"tuner.target_modules": "all-linear"})
    for node, value in (("rank", 8), ("alpha", 1), ("target_modules", ["q_proj"])):
        with pytest.raises(UserError, match=f"tuner.{node} = .* but the adapter being continued has"):
            opened("run", chats, {f"tuner.{node}": value})
    with pytest.raises(UserError, match=r"is an adapter, which tuner\.type = 'full' can't continue"):
        opened("run", chats, {"tuner.type": "full"})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: {f"x.{key}": one for key, one in tensors.items()}, "lacks .* fit no layer"),
        (lambda tensors: dict(list(tensors.items())[1:]), "it lacks base_model"),
        (lambda tensors: tensors | {"extra.lora_A.weight": torch.ones(1)}, "fit no layer: extra"),
        (lambda tensors: {key: one[:2].clone() for key, one in tensors.items()}, "wrong shape"),
    ],
)
def test_an_adapter_with_a_missing_or_unused_key_is_an_error(llama, chats, change, message):
    file = train(llama, chats).model_dir / WEIGHTS
    save_file(change(load_file(file)), "changed.safetensors")
    shutil.move("changed.safetensors", file)
    with pytest.raises(UserError, match=message):
        opened(llama, chats, {"tuner.init_from": "run"})


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": r".*\.1\..*proj", "use_rslora": True, "use_dora": True},
        {"target_modules": ["v_proj"], "modules_to_save": ["norm"], "rank_pattern": {"layers.0.self_attn.v_proj": 2}},
        {"target_modules": ["v_proj"], "resized": True},
        {"target_modules": ["v_proj"], "trainable_token_indices": [5, 7]},
    ],
    ids=str,
)
def test_an_adapter_made_by_stock_peft_is_continued_from_its_own_logits(chats, options, tied):
    folder = tiny_model("model", tie_word_embeddings=tied)
    base, tokenizer, options = load(folder), AutoTokenizer.from_pretrained(folder), dict(options)
    if resized := options.pop("resized", False):
        tokenizer.add_tokens(["<new>"])
        base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    stock = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", **options)).eval()
    for parameter in stock.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    stock.save_pretrained("theirs", save_embedding_layers=resized)
    tokenizer.save_pretrained("theirs")
    trainer = opened("theirs", chats, PLAIN_SGD)
    torch.testing.assert_close(trainer.model(IDS).logits, stock(IDS).logits)
    saved = load(trainer.train().model_dir)
    torch.testing.assert_close(saved(IDS).logits, trainer.model(IDS).logits)


def test_a_moved_base_is_named_with_base(llama, chats):
    train(shutil.copytree(llama, "old"), chats)
    shutil.move("old", "new")
    with pytest.raises(UserError, match="name it with --base"):
        opened("run", chats)
    result = train("run", chats, {"model.base": "new"}, work_dir="next")
    assert adapter_config(result.model_dir)["base_model_name_or_path"] == str(Path("new").resolve())


def test_an_adapter_cannot_make_peft_import_a_module(llama, chats):
    folder = train(llama, chats).model_dir
    config = adapter_config(folder) | {"megatron_config": {"a": 1}, "megatron_core": "this"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match="import a module"):
        opened("run", chats)


def test_four_bits_equal_a_textbook_run_on_stock_nf4(llama, chats, capsys):
    result = train(llama, chats, PLAIN_SGD, {"tuner.type": "qlora", "train.packing": "on"})
    assert "99% of the weights outside the embeddings are in 4 bits" in capsys.readouterr().err

    def quantised():
        nf4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": torch.float32}
        bits = BitsAndBytesConfig(load_in_4bit=True, **nf4)
        return unrepacked(AutoModelForCausalLM.from_pretrained(llama, quantization_config=bits))

    expected, history = textbook(llama, chats, lora=True, model=quantised())
    assert weight_gap(PeftModel.from_pretrained(quantised(), result.model_dir), expected) < 1e-5
    assert metrics()[0]["loss"] == pytest.approx(history[0][0], abs=1e-5)
    assert abs(history[0][0] - textbook(llama, chats, lora=True)[1][0][0]) > 1e-4


def test_four_bits_export_and_keep_the_contract_on_a_cpu_that_would_repack_them(cli, monkeypatch, llama, chats):
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    monkeypatch.setattr("bitsandbytes.nn.modules._convert_weight_packed_for_cpu", lambda *_: pytest.fail("repacked"))
    train(llama, chats, PLAIN_SGD, {"tuner.type": "qlora"})
    status, out, err = cli("export", "run", "--to", "adapter")
    assert status == 0 and "Reopened with stock transformers and peft" in out, err
    check_tuner("qlora")


def test_four_bits_that_were_repacked_for_inference_are_refused(chats):
    from bitsandbytes.functional import _convert_weight_packed_for_cpu

    folder, bits = tiny_model("wide", hidden_size=64), BitsAndBytesConfig(load_in_4bit=True)
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=bits)
    weight = model.model.layers[0].self_attn.q_proj.weight
    weight.data, _ = _convert_weight_packed_for_cpu(weight.data, weight.quant_state)
    with pytest.raises(UserError, match="has already run in eval mode"):
        opened(model, chats, {"tuner.type": "qlora"})


def test_eight_bits_train_on_the_packed_path(llama, chats):
    cfg = {"tuner": {"type": "qlora", "bits": 8}, "train.max_steps": 6, "train.optimizer.lr": 0.01}
    trainer = opened(llama, chats[:4], cfg | {"train.work_dir": "run", "train.packing": "on"})
    trainer.train()
    assert sum(parameter.dtype == torch.int8 for parameter in trainer.model.parameters()) == 14
    assert summary()["metrics"]["loss"] < 0.9 * metrics()[0]["loss"]


def test_qlora_makes_no_fp32_copy_of_frozen_weights(llama, chats):
    model = opened(llama, chats, {"tuner.type": "qlora", "model.dtype": "bf16"}).model
    assert {one.dtype for one in model.parameters() if not one.requires_grad} == {torch.uint8, torch.bfloat16}


def test_little_quantised_is_a_warning_and_nothing_an_error(llama, chats, capsys):
    opened(tiny_model("experts", "mixtral"), chats, {"tuner.type": "qlora"})
    assert "warning: only 8% of the weights outside the embeddings are in 4 bits" in capsys.readouterr().err
    with pytest.raises(UserError, match="none of the model's weights are in 4 bits"):
        opened(load(llama), chats, {"tuner.type": "qlora"})
