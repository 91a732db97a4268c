"""An export works a tensor at a time, and keeps the tensors that it never loads."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import NO_REPORT, chat, load, train, weight_gap
from transformers import PreTrainedModel

from tunerhub.export import weight_files
from tunerhub.models import deferred
from tunerhub.testing import tiny_model

ROWS = [chat("a <new> one", "<new> two")]
FAST = NO_REPORT | {"train.optimizer.lr": 0.01, "train.max_steps": 2}
ADDED = {"preprocessor.plugins.special_tokens.add": ["<new>"]}
TEXT = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 2}
UNLOADED = {"mtp.fc.weight": torch.rand(32, 64).bfloat16(), "mtp.norm.weight": torch.rand(32)}


def with_tensors(folder, tensors):
    save_file(load_file(folder / "model.safetensors") | tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def written(folder):
    return {name: one for file in Path(folder).glob("*.safetensors") for name, one in load_file(file).items()}


@pytest.fixture
def loads(monkeypatch):
    """Each model that transformers loads from now on, with its device map."""
    seen, stock = [], PreTrainedModel._load_pretrained_model

    def watched(model, state, files, config, *rest):
        seen.append((model, config.device_map))
        return stock(model, state, files, config, *rest)

    monkeypatch.setattr(PreTrainedModel, "_load_pretrained_model", staticmethod(watched))
    return seen


def holds_no_matrix(model):
    matrices = [one for one in model.parameters() if one.ndim > 1]
    return all(isinstance(one, deferred.Deferred) and one.source.held is None for one in matrices)


@pytest.mark.slow
@pytest.mark.parametrize("cfg", [{}, {"tuner.dora": True, "tuner.modules_to_save": ["embed_tokens"]}], ids=str)
def test_the_hook_holds_no_matrix_of_the_merged_model_or_of_its_check(loads, cfg):
    base, hook = tiny_model("base", tie_word_embeddings=True), {"train.hooks.export": {"merge": True, "dtype": "bf16"}}
    train(base, ROWS, FAST, ADDED, hook, cfg, {"model.device_map": "cpu"})
    assert [holds_no_matrix(model) for model, _ in loads] == [False, True, True]


@pytest.mark.slow
def test_a_device_map_places_the_trained_model_and_the_reopened_one(cli, llama, loads):
    train(llama, ROWS, FAST)
    loads.clear()
    command = ("export", "run", "--merge", "--dtype", "bf16", "--to")
    assert cli(*command, "placed", "--cfg", "model.device_map={model: cpu, lm_head: cpu}")[0] == 0
    assert [set(device_map) for _, device_map in loads] == [{"model", "lm_head"}] * 2
    assert cli(*command, "streamed")[0] == 0
    torch.testing.assert_close(written("placed"), written("streamed"), atol=0, rtol=0)
    status, _, err = cli(*command, "offloaded", "--cfg", "model.device_map={model: cpu, lm_head: disk}")
    assert status == 2 and "offloaded" in err


@pytest.mark.slow
@pytest.mark.parametrize("form", ["shards", "bin"])
def test_a_bf16_base_is_merged_in_fp32_and_rounded_once_into_shards(cli, monkeypatch, form):
    base = tiny_model("base", "mixtral", num_local_experts=4)
    tensors = {name: one.bfloat16() for name, one in written(base).items()}
    model = load(base).bfloat16()
    (base / "model.safetensors").unlink()
    model.save_pretrained(base, max_shard_size="30KB")
    if form == "bin":
        for file in list(base.glob("model*")):
            file.unlink()
        torch.save(tensors, base / "pytorch_model.bin")
    train(base, ROWS, FAST)
    monkeypatch.setattr(weight_files, "SHARD_BYTES", 40_000)
    assert cli("export", "run", "--to", "out", "--merge", "--dtype", "bf16", "--tolerance", 0.08)[0] == 0
    assert len(list(Path("out").glob("model-*.safetensors"))) > 2 and written("out").keys() == tensors.keys()
    assert weight_gap(load("out"), load("run/model").float().merge_and_unload().bfloat16()) == 0


@pytest.mark.slow
@pytest.mark.parametrize("tuner", ["lora", "qlora", "full"])
def test_tensors_that_are_never_loaded_are_kept_as_they_are(cli, tuner):
    stale = {"model.language_model.layers.1.self_attn.rotary_emb.inv_freq": torch.rand(4)}
    base = with_tensors(tiny_model("base", "qwen3_5", text_config=TEXT), UNLOADED | stale)
    train(base, ROWS, FAST, {"tuner.type": tuner})
    status, _, err = cli("export", "run", "--to", "out", "--merge")
    assert status == 0 and "mtp.fc.weight" in err, err
    found = written("out")
    assert found.keys() == written(base).keys() - stale.keys()
    torch.testing.assert_close({name: found[name] for name in UNLOADED}, UNLOADED, atol=0, rtol=0)


@pytest.mark.slow
def test_they_are_kept_through_several_runs_but_not_taken_from_another_base(cli):
    base = with_tensors(tiny_model("base"), UNLOADED)
    train(base, ROWS, FAST, {"tuner.type": "full"}, work_dir="first")
    train("first", ROWS, FAST, work_dir="second")
    assert cli("export", "second", "--to", "out", "--merge")[0] == cli("export", "out", "--to", "again")[0] == 0
    assert written("again").keys() == written(base).keys()
    shutil.rmtree(base)
    with_tensors(tiny_model("base", seed=1), UNLOADED)
    status, _, err = cli("export", "first", "--to", "without")
    assert status == 0 and "no longer at hand" in err and written("without").keys().isdisjoint(UNLOADED)


@pytest.mark.slow
def test_layers_that_an_override_cut_off_do_not_come_back(cli, llama):
    train(llama, ROWS, FAST, {"model.config_overrides": {"num_hidden_layers": 1}})
    assert cli("export", "run", "--to", "out", "--merge")[0] == 0
    assert json.loads(Path("out/config.json").read_text())["num_hidden_layers"] == 1
    assert written("out").keys() == {name for name in written(llama) if ".layers.1." not in name}


@pytest.mark.slow
def test_a_base_that_is_stored_in_four_bits_merges_and_is_copied(cli):
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    base, bits = tiny_model("base"), BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    shutil.copytree(base, "four")
    AutoModelForCausalLM.from_pretrained(base, quantization_config=bits, device_map="cpu").save_pretrained("four")
    train("four", ROWS, FAST, {"tuner.type": "qlora"})
    for model, to in (("run", "merged"), ("four", "copy")):
        status, _, err = cli("export", model, "--to", to, "--merge")
        assert status == 0, err
    assert written("merged").keys() == written(base).keys() and written("copy").keys() == written("four").keys()
