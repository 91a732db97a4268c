"""`tunerhub plan`, on folders that have no weights. tests/forward/test_large.py holds its figures to traces."""

import json
from pathlib import Path

import pytest
import torch
import tracing
from support import NO_REPORT, conversations, summary, train, write_rows
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig

from tunerhub.testing import tiny_model
from tunerhub.training import memory

WEIGHTS = 8_030_261_248  # Llama 3 8B's, by its model card.
SMALL = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 2, "vocab_size": 32000}


@pytest.fixture
def plan(cli):
    def run(model, *arguments, data=None):
        data = write_rows("rows.jsonl", data or conversations(40))
        status, out, err = cli("plan", "--model", model, "--data", data, "--json", *arguments)
        assert status == 0, err
        found = json.loads(out)
        assert sum(found["bytes"].values()) == 2 * found["bytes"]["total"]
        return found

    return run


@pytest.fixture(scope="module")
def eight(tmp_path_factory):
    return tracing.without_weights(tmp_path_factory.mktemp("eight"), **tracing.SIZES["8B"])


def long_rows(*lengths):
    return [{"input_ids": [3 + at % 300] * length} for at, length in enumerate(lengths)]


def assert_advice_fits(plan, model, *arguments, data=None):
    found = plan(model, *arguments, data=data)
    assert not found["fits"] and found["advice"]
    for advice in found["advice"]:
        assert plan(model, *arguments, "--cfg", *advice.split(), data=data)["fits"], advice
    return found["advice"]


@pytest.mark.slow
def test_llama_3_8b_fits_24_gb_with_lora_and_12_with_qlora_and_neither_in_full(plan, eight):
    lora, qlora = plan(eight, "--gpu-memory", "24GB"), plan(eight, "--gpu-memory", "12GB", "--cfg", "tuner.type=qlora")
    assert lora["fits"] and qlora["fits"] and lora["advice"] == [] and lora["steps"] == 3
    assert lora["bytes"]["weights"] == 2 * WEIGHTS + lora["bytes"]["gradients"]
    full = ("--cfg", "tuner.type=full", "--gpu-memory")
    assert assert_advice_fits(plan, eight, *full, "24GB") == ["tuner.type=lora", "tuner.type=qlora"]
    assert assert_advice_fits(plan, eight, *full, "12GB") == ["tuner.type=qlora"]
    assert not Path("runs").exists()


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return tracing.without_weights(tmp_path_factory.mktemp("small"), **SMALL, max_position_embeddings=65536)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "rows", "first"),
    [
        (["5GB", "--cfg", "tuner.type=full"], None, "train.optimizer.type=adamw_8bit"),
        (["5GB", "--gpus", "8", "--cfg", "tuner.type=full"], None, "train.hooks.deepspeed.stage=2"),
        (["3GB", "--cfg", "train.micro_batch_tokens=16000"], [1000] * 16, "train.micro_batch_tokens=auto"),
        (["4GB"], [100] * 40 + [60000], "preprocessor.sequence_length=8192"),
    ],
)
def test_advice_begins_with_what_changes_the_result_least(plan, small, arguments, rows, first):
    assert assert_advice_fits(plan, small, "--gpu-memory", *arguments, data=rows and long_rows(*rows))[0] == first


@pytest.mark.slow
def test_experts_that_qlora_cannot_shrink_are_spread_instead(plan):
    shape = SMALL | {"num_local_experts": 64, "num_hidden_layers": 4}
    model = tracing.without_weights("experts", "mixtral", **shape)
    arguments = ("--gpu-memory", "24GB", "--gpus", "4", "--cfg", "tuner.type=qlora")
    assert assert_advice_fits(plan, model, *arguments) == ["tuner.type=lora train.hooks.deepspeed.stage=3"]


@pytest.mark.slow
def test_a_frozen_base_that_does_not_fit_is_sharded(plan):
    model = tracing.without_weights("wide", **tracing.SIZES["70B"] | {"num_hidden_layers": 12})
    assert assert_advice_fits(plan, model, "--gpu-memory", "24GB", "--gpus", "8")[0] == "train.hooks.fsdp={}"


def test_fsdp_shares_the_state_among_the_ranks_of_a_copy_or_moves_it_to_the_host(plan):
    model = tracing.without_weights("model", **SMALL | {"num_hidden_layers": 4})
    with torch.device("meta"):
        weights = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model)).num_parameters()

    def with_fsdp(options, *ranks):
        return plan(model, "--gpu-memory", "80GB", *ranks, "--cfg", "tuner.type=full", f"train.hooks.fsdp={options}")

    def held(found):
        return found["bytes"]["total"] - found["bytes"]["activations"]

    offloaded = with_fsdp("{offload: true}", "--gpus", 16)
    assert offloaded["offloaded_bytes"] == 16 * weights // 16 and offloaded["bytes"]["optimizer"] == 0
    assert held(with_fsdp("{}", "--gpus", 16)) - held(offloaded) == 16 * weights // 16
    assert held(with_fsdp("{shard_over: node}", "--gpus", 16)) - held(offloaded) == 16 * weights // 8
    assert held(with_fsdp("{shard_over: node}", "--nnodes", 4, "--nproc-per-node", 4)) - held(offloaded) == 4 * weights


def test_fsdp_gives_a_rank_no_less_than_one_of_a_layers_experts(plan):
    model = tracing.without_weights("experts", "mixtral", **SMALL, num_local_experts=8)
    found = plan(model, "--gpu-memory", "80GB", "--gpus", 32, "--cfg", "tuner.type=full", "train.hooks.fsdp={}")
    assert found["bytes"]["optimizer"] == pytest.approx(8 * 2 * 3 * 2048 * 8192, rel=0.06)


@pytest.mark.slow
def test_under_fsdp_advice_spreads_the_copies_first(plan, small):
    nodes = ("tuner.type=full", "train.hooks.fsdp.shard_over=1")
    advice = assert_advice_fits(plan, small, "--gpu-memory", "5GB", "--gpus", "8", "--cfg", *nodes)
    assert advice[0] == "train.hooks.fsdp.shard_over=all" and "tuner.type=qlora train.hooks.fsdp=null" in advice


def test_no_advice_is_what_training_would_refuse(plan, small):
    """Cutting every row loses more than dataset.max_dropped allows."""
    found = plan(small, "--gpu-memory", "4GB", data=long_rows(60000, 60000))
    assert (found["fits"], found["advice"]) == (False, [])


@pytest.mark.parametrize(("model_type", "bits"), [("llama", 4), ("gpt2", 4), ("llama", 8)])
def test_quantised_weights_count_as_bitsandbytes_stores_them(plan, model_type, bits):
    model = tiny_model("model", model_type, hidden_size=256)
    config = {"load_in_4bit": True, "bnb_4bit_use_double_quant": True} if bits == 4 else {"load_in_8bit": True}
    real = AutoModelForCausalLM.from_pretrained(
        model, quantization_config=BitsAndBytesConfig(**config), dtype="bfloat16"
    )
    states = [state for one in real.parameters() if (state := getattr(one, "quant_state", None))]
    stored = sum(one.nbytes for one in real.parameters()) + sum(state.absmax.nbytes for state in states)
    found = plan(model, "--gpu-memory", "8GB", "--cfg", "tuner.type=qlora", f"tuner.bits={bits}")["bytes"]
    assert found["weights"] - found["gradients"] == pytest.approx(stored, rel=0.002)


def test_it_chooses_the_passes_and_counts_the_steps_that_training_does(cli, llama, monkeypatch, capsys):
    data, cfg = write_rows("rows.jsonl", long_rows(*[40] * 20, 500)), {"train.max_epochs": 2, "train.batch_size": 8}
    chosen, choose = [], memory.plan
    monkeypatch.setattr(
        memory, "plan", lambda options, needs, _, *more: chosen.append(choose(options, needs, 2e7, *more)) or chosen[-1]
    )
    status, out, err = cli("plan", "--model", llama, "--data", data, "--cfg", *(f"{k}={v}" for k, v in cfg.items()))
    train(llama, data, cfg)
    assert chosen[0] == chosen[1] and str(chosen[0]) in out and str(chosen[0]) in capsys.readouterr().err
    assert status == 0 and "this machine's CPU" in err and f"lora: {summary()['steps']} steps in" in out


@pytest.mark.parametrize("model_type", ["t5", "mixtral", "gemma3", "mamba"])
def test_other_kinds_of_model_and_added_tokens(plan, model_type):
    model = tiny_model("model", model_type)
    found = plan(model, "--gpu-memory", "8GB", "--cfg", "preprocessor.plugins.special_tokens.add=<new>")
    assert found["fits"] and found["bytes"]["optimizer"] == 2 * found["bytes"]["gradients"] > 0


def test_an_adapter_is_planned_at_its_own_rank(plan, llama, chats):
    adapter = train(llama, chats, NO_REPORT, {"tuner.rank": 4}).model_dir
    assert 4 * plan(adapter, "--gpu-memory", "8GB")["bytes"]["gradients"] == plan(llama)["bytes"]["gradients"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(
            (["--gpu-memory", size], "not the size of a GPU")
            for size in ("24", "lots", "24GB!", "0GB", "24MB", "2x24GB")
        ),
        (["--gpus", "2"], "no GPU here"),
        (["--gpu-memory", "24GB", "--gpus", "2", "--nproc-per-node", "4"], "the launch flags start 4 ranks"),
        (["--gpu-memory", "24GB", "--cfg", "train.hooks.deepspeed={}", "train.optimizer=adafactor"], "ZeRO cuts"),
        (["--gpu-memory", "24GB", "--cfg", "train.hooks.fsdp={}", "tuner=qlora"], "can't shard quantised weights"),
    ],
)
def test_bad_arguments(cli, llama, chats, arguments, message):
    job = ["--model", llama, "--data", write_rows("rows.jsonl", chats), "--cfg", "train.device=cpu"]
    status, out, err = cli("plan", *job, *arguments)
    assert (status, out) == (2, "") and message in err


@pytest.mark.parametrize("size", ["24GB", "24gb", "24 GB", "24G", "24000MB", "22.35GiB"])
def test_sizes_as_people_type_them(cli, llama, chats, size):
    status, out, _ = cli("plan", "--model", llama, "--data", write_rows("rows.jsonl", chats), "--gpu-memory", size)
    assert status == 0 and "of the 23.3 GB usable on the GPU" in out
