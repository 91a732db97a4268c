"""FSDP on four ranks and on two, against one process. tests/training/test_fsdp_alone.py holds it to the textbook."""

import json
from pathlib import Path

import pytest
from distributed.test_engines import (
    ADAMW,
    ALL,
    ANSWERS,
    AS_TRAINER,
    BF16,
    BY_HAND,
    CLASSIFY,
    CLIPPED,
    FAMILIES,
    FEW,
    FINISH,
    FULL,
    GENTLE,
    KTO,
    LORA,
    MANY_PASSES,
    RECOMPUTED,
    REUSED,
    STILL,
    TAUGHT,
    VARIANTS,
    alone,
    case,
    column,
    gap,
    make_data,
    make_models,
    mishap,
    rounding,
    said,
    share_of_the_update,
    zero,
)
from launching import ON_RANKS, launch_folder, run_cases
from support import load, summary, weight_gap

import tunerhub
from tunerhub.testing import tiny_model

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("fsdp")]

ON_SHARDS = ON_RANKS.with_name("on_shards.py")
FSDP = {"train.hooks.fsdp": {}}
OFFLOAD = {"train.hooks.fsdp": {"offload": True}}
SLOWLY = {"train.optimizer.lr": 0.02}
FROZEN_EMBEDDINGS = {"preprocessor.plugins.special_tokens.add": []}
HOLDING = {"train.hooks.holding.type": f"{ON_SHARDS}:Holding"}


def on_two_nodes(first):
    nodes = {"type": f"{ON_SHARDS}:OnTwoNodes", "first": first}
    return {"train.hooks.nodes": nodes, "train.hooks.fsdp": {"shard_over": "node"}}


# By name: the model, what both runs share, and what only the ranks get.
ON_TWO = {
    "lora": ("llama", LORA | FINISH, FSDP),
    "tied-full": ("tied", FULL | CLIPPED | RECOMPUTED | ANSWERS, FSDP),
    "tied-lora": ("tied", FEW | RECOMPUTED, OFFLOAD),
    "variants": ("llama", VARIANTS, FSDP),
    "continued": ("adapter", {"train.max_steps": 2}, FSDP),
    "new-end-token": ("other-end", FEW, FSDP),
    "freeze": ("llama", {"tuner": {"type": "freeze", "last_layers": 1}, "train.packing": "off"}, FSDP),
    "idle": ("llama", ADAMW | {"tuner.type": f"{ON_RANKS}:Spare"}, FSDP),
    "used-by-some": ("llama", ADAMW | {"tuner.type": f"{ON_SHARDS}:Picky", "train.micro_batch_tokens": 1}, FSDP),
    "scalar": ("llama", {"tuner.type": f"{ON_SHARDS}:WithScalar", "train.max_steps": 1}, FSDP),
    "fused-experts": ("mixtral", FULL, FSDP),
    "adapted-experts": ("mixtral", LORA | {"tuner.experts": True}, FSDP),
    "hybrid-full": ("hybrid", FULL | {"train.micro_batch_tokens": 200}, FSDP),
    "hybrid-lora": ("hybrid", FEW | ANSWERS | RECOMPUTED, FSDP),
    "listed-experts": ("switch_transformers", FULL | ADAMW, FSDP),
    "encoder-decoder": ("t5", FULL | ANSWERS, FSDP),
    "tower": ("sees-llava", FULL | ALL | RECOMPUTED | ADAMW, FSDP),
    "tower-lora": ("sees-qwen2_5_vl", FEW | ALL | SLOWLY | FROZEN_EMBEDDINGS, FSDP),
    "frozen-tower": ("sees-smolvlm", FEW | SLOWLY, FSDP),
    "dpo": ("llama", FULL | SLOWLY | {"trainer.type": "dpo"}, FSDP),
    "kto": ("llama", FEW | KTO, FSDP),
    "grpo": ("talkative", REUSED | FULL, OFFLOAD),
    "distill": ("talkative", TAUGHT | FEW, FSDP),
    "classify": ("bert", CLASSIFY | FULL, FSDP),
    "classify-lora": ("llama", CLASSIFY | FEW, FSDP),
    "best": (
        "llama",
        FULL | {"train.optimizer.lr": 1.0, "train.hooks.checkpoint.best": "loss", "train.hooks.evaluation.interval": 1},
        FSDP,
    ),
    **{f"ported-{folder.name}": (str(folder), FULL | GENTLE, FSDP) for folder in FAMILIES[:1]},
}
# The model is 33 wide, which four ranks don't divide, and of an adapter's three rows the last rank has none.
ON_FOUR = {
    "four": ("odd", FULL | CLIPPED, FSDP | HOLDING),
    "four-lora": ("odd", FEW | ADAMW | {"tuner.rank": 3}, FSDP),
    "two-nodes": ("odd", FULL | CLIPPED | ADAMW, on_two_nodes(2) | HOLDING),
}
ROUNDED = {
    "bf16": ("llama", FULL | BF16, FSDP),
    "bf16-lora": ("llama", FEW | BF16, FSDP),
    "fp16": ("llama", FULL | {"model.dtype": "fp16"}, OFFLOAD),
}
DORA = {"tuner": {"dora": True, "rank": 1, "target_modules": ["q_proj"]}}
WATCHED = {"watched-ddp": DORA, "watched-dora": DORA | FSDP, "watched-full": FULL | FSDP}
DROPOUT = FEW | ADAMW | {"tuner.dropout": 0.2} | FSDP
MOVED = FULL | ADAMW | AS_TRAINER | {"train.max_steps": 6}
SAME_ROWS = {"data": "same.jsonl", "val_data": None}
REFUSED = {
    "by-hand": ("llama", FEW | FSDP | BY_HAND, "under FSDP a rank holds only a part of the model"),
    "missing": ("lacking", FSDP, "no weights of the right shape for model.norm.weight"),
    "trained-scalar": (
        "llama",
        FSDP | {"tuner": {"type": f"{ON_SHARDS}:WithScalar", "trains": True}},
        "can't train model.layers.0.mlp.scale",
    ),
    "layerdrop": ("skipping", FSDP, "Set model.config_overrides.decoder_layerdrop=0"),
    "infinite": ("llama", FULL | FSDP | {"train.optimizer.lr": 1e30}, "is not finite"),
}


def cases_on_four():
    watching = {"train.hooks.a.type": f"{ON_SHARDS}:Watching", "train.max_steps": 1, "train.batch_size": 4}
    return {
        **{name: case(name, *parts) for name, parts in ON_FOUR.items()},
        "moved-4": case("moved", "odd", MOVED, FSDP, mishap(step=2, rank=3)),
        **{name: case(name, "deep", watching, nodes, **SAME_ROWS) for name, nodes in WATCHED.items()},
        "uneven-nodes": case("uneven-nodes", "odd", on_two_nodes(3)),
    }


def cases_on_two():
    again = {"train.hooks.fsdp": None, "train.hooks.mishap.step": 4, "train.hooks.mishap.rank": 1}
    return {
        **{name: case(name, *parts) for name, parts in (ON_TWO | ROUNDED).items()},
        **{name: case(name, model, nodes) for name, (model, nodes, _) in REFUSED.items()},
        "moved-2": case("moved", "odd", MOVED, zero(3), again, resume=True),
        "from-one": case("from-one", "odd", FEW, ADAMW, OFFLOAD, resume=True),
        "unbroken": case("unbroken", "llama", DROPOUT),
        "broken-stop": case("broken", "llama", DROPOUT, mishap()),
        "broken": case("broken", "llama", DROPOUT, resume=True),
        "sum": case("sum", "small", MANY_PASSES, FSDP, {"train.batch_size": 200, "train.max_steps": 1}, **SAME_ROWS),
    }


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    with launch_folder(tmp_path_factory) as folder:
        make_models()
        make_data()
        tiny_model(
            "deep", "mixtral", hidden_size=128, intermediate_size=1024, num_local_experts=4, num_hidden_layers=24
        )
        tiny_model("skipping", "bart", decoder_layerdrop=0.1)
        tunerhub.train(**case("adapter", "tied", FEW, {"tuner.dora": True}))
        with pytest.raises(SystemExit):
            tunerhub.train(**case("from-one", "odd", FEW, ADAMW, mishap()))
        run_cases(cases_on_four(), 4, 900, MALLOC_MMAP_THRESHOLD_=1 << 15)  # What is freed is no longer resident.
        Path("moved", "mishap").unlink(missing_ok=True)
        run_cases(cases_on_two(), 2, 900)
    return folder


@pytest.fixture(autouse=True)
def inside(isolated, launched, monkeypatch):
    monkeypatch.chdir(launched)


def of_each_rank(pattern):
    return [json.loads(path.read_text()) for path in sorted(Path().glob(pattern))]


def outcomes(name):
    return [one["outcome"] for one in of_each_rank(f"{name}.?.json")]


@pytest.mark.parametrize("name", ON_TWO | ON_FOUR)
def test_the_weights_and_the_numbers_are_those_of_one_process(name):
    count = 4 if name in ON_FOUR else 2
    assert outcomes(name) == ["finished"] * count and said(name, rank=1) == ""
    model, shared, _ = (ON_TWO | ON_FOUR)[name]
    one = alone(name, model, shared)
    assert gap(name, one) < 1e-5
    for key in ("step", "lr", "loss", "grad_norm", "eval_loss"):
        assert column(name, key) == pytest.approx(column(one, key), rel=2e-5, abs=rounding(name)), key
    for key in ("reward_margin", "reward", "kl", "eval_f1", "eval_rouge1"):
        assert column(name, key) == pytest.approx(column(one, key), abs=2e-5), key
    for key in ("examples", "tokens", "path", "model_step"):
        assert summary(name)[key] == summary(one)[key]
    assert (summary(name)["engine"], summary(name)["world_size"]) == ("FSDP", count)
    for answers in one.glob("answers*"):
        assert Path(name, answers.name).read_text() == answers.read_text()
    for file in (one / "model").glob("*config.json"):
        assert json.loads(Path(name, "model", file.name).read_text()) == json.loads(file.read_text())
    if name == "lora":
        assert weight_gap(load("lora/export"), load(one / "export")) < 1e-5 and Path("lora", "report.html").exists()


def test_ranks_hold_their_rows_and_nodes_hold_copies():
    size = load("odd").model.layers[0].self_attn.q_proj.weight.numel()
    flat, nodes = of_each_rank("four/held.?"), of_each_rank("two-nodes/held.?")
    assert len({start for start, *_ in flat}) == 4 and sum(count for _, count, _ in flat) == size
    assert nodes[:2] == nodes[2:] and nodes[0][1] == nodes[1][0] == size - nodes[1][1]


def test_a_run_moves_from_fsdp_on_four_ranks_to_zero_3_on_two_to_one_process():
    assert outcomes("moved-4") == ["Stopped: 138"] * 4 and outcomes("moved-2") == ["Stopped: 138"] * 2
    assert "FSDP on 4 ranks" in said("moved-4") and "ZeRO-3 on 2 ranks" in said("moved-2")
    assert "resuming from" in said("moved-2") and summary("moved")["steps"] == 4
    tunerhub.train(**case("moved", "odd", MOVED, {"train.hooks.deepspeed": None}, resume=True))
    one = alone("moved", "odd", MOVED)
    assert summary("moved")["engine"] == "one process" and gap("moved", one) < 1e-5
    assert column("moved", "loss") == pytest.approx(column(one, "loss"), rel=1e-5)


def test_a_run_of_one_process_goes_on_with_its_optimizer_state():
    assert "resuming from" in said("from-one") and gap("from-one", alone("from-one", "odd", FEW, ADAMW)) < 1e-5


def test_on_the_same_layout_a_resume_is_exact_even_with_dropout():
    assert "resuming from" in said("broken") and gap("broken", "unbroken") == 0


@pytest.mark.parametrize("name", ["watched-full", "watched-dora"])
def test_no_rank_holds_the_whole_model_while_loading_or_writing(name):
    """Its experts are fused as they load, and it gains a token. DDP shows that the whole would be seen."""
    whole = Path("deep", "model.safetensors").stat().st_size
    assert all(rises["loading"] > whole for rises in of_each_rank("watched-ddp/rises.?"))
    found = of_each_rank(f"{name}/rises.?")
    assert len(found) == 4, outcomes(name)
    for rises in found:
        assert rises["planned"] == pytest.approx(whole / 4, rel=0.05)
        assert rises["planned"] < rises["loading"] < whole * 2 / 3 and rises["writing"] < 0.25 * whole, found
        if name == "watched-full":
            assert rises["training"] == pytest.approx(rises["planned_peak"], rel=0.25)
        else:
            assert rises["training"] < whole * 2 / 3


@pytest.mark.parametrize("name", ROUNDED)
def test_in_lower_precision_the_numbers_agree_to_its_rounding(name):
    assert outcomes(name) == ["finished"] * 2
    one = alone(name, *ROUNDED[name][:2])
    for key in ("loss", "grad_norm", "eval_loss"):
        assert column(name, key) == pytest.approx(column(one, key), rel=0.03 if key == "grad_norm" else 0.005), key
    assert share_of_the_update(name, one, alone(f"{name}-start", *ROUNDED[name][:2], STILL)) < 0.1


def test_bf16_gradients_are_summed_in_fp32():
    once = MANY_PASSES | {"train.micro_batch_tokens": 64, "train.batch_size": 200, "train.max_steps": 1}
    one, start = alone("sum", "small", once, **SAME_ROWS), alone("start", "small", once, STILL, **SAME_ROWS)
    assert summary("sum")["computed_tokens"] == 200 * 2 and share_of_the_update("sum", one, start) < 0.02


@pytest.mark.parametrize("name", REFUSED)
def test_all_ranks_end_with_the_reason(name):
    assert [REFUSED[name][2] in outcome for outcome in outcomes(name)] == [True] * 2, outcomes(name)
    assert not Path(name, "model").exists()


def test_nodes_of_different_sizes_are_refused():
    assert ["the nodes have 3, 1" in outcome for outcome in outcomes("uneven-nodes")] == [True] * 4
