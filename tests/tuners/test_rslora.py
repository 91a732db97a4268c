"""An exported rsLoRA adapter has its scale in `lora_alpha`, for the tools that know only alpha over the rank."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from support import NO_REPORT, chat, load, train

import tunerhub
from tunerhub.testing import tiny_model

pytestmark = pytest.mark.slow

ROWS, IDS = [chat("one", "two")], torch.tensor([[5, 6, 7, 8]])
RSLORA = NO_REPORT | {"tuner.rslora": True, "tuner.rank": 8, "train.optimizer.lr": 0.01}


def test_the_scale_is_folded_and_the_adapter_continues_under_either_spelling(cli, llama):
    expected = load(train(llama, ROWS, RSLORA).model_dir)(IDS).logits
    assert cli("export", "run", "--to", "out")[0] == cli("export", "out", "--to", "again")[0] == 0
    config = json.loads(Path("out/adapter_config.json").read_text())
    assert config == json.loads(Path("again/adapter_config.json").read_text())
    assert not config["use_rslora"] and config["lora_alpha"] / config["r"] == pytest.approx(32 / 8**0.5)
    assert "vLLM" not in Path("out/README.md").read_text()
    torch.testing.assert_close(load("out")(IDS).logits, expected)

    shutil.copytree("out", "bare", ignore=shutil.ignore_patterns("tunerhub.json"))
    folded, original = {"tuner.rslora": False, "tuner.alpha": config["lora_alpha"]}, RSLORA | {"tuner.alpha": 32}
    for name, cfg in (("out", {}), ("out", RSLORA), ("out", original), ("out", folded), ("bare", original)):
        torch.testing.assert_close(
            tunerhub.build_trainer(cfg, model=name, train_dataset=ROWS).model(IDS).logits, expected
        )
    with pytest.raises(tunerhub.UserError, match="being continued"):
        tunerhub.build_trainer({"tuner.rslora": False, "tuner.alpha": 32}, model="out", train_dataset=ROWS)


def test_ranks_and_alphas_by_pattern_keep_each_layers_scale(cli):
    patterns = {"rank_pattern": {"q_proj": 2, "experts.down_proj": 3}, "alpha_pattern": {r"layers\.0\..*_proj": 3}}
    targets = {
        "target_modules": ["q_proj", "v_proj"],
        "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
    }
    config = LoraConfig(r=4, use_rslora=True, init_lora_weights=False, task_type="CAUSAL_LM", **targets, **patterns)
    tuned = get_peft_model(load(tiny_model("base", "mixtral", num_local_experts=4)), config)
    tuned.save_pretrained("adapter")
    for flags in (["--to", "out"], ["--to", "merged", "--merge"]):
        status, _, err = cli("export", "adapter", *flags)
        assert status == 0, err
        torch.testing.assert_close(load(flags[1])(IDS).logits, tuned(IDS).logits, atol=1e-4, rtol=0)
    assert not load("out").peft_config["default"].use_rslora and "differs by layer" in Path("out/README.md").read_text()
