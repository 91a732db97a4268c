"""Text-only tuning of checkpoints that also have a vision tower."""

import json

import pytest
import torch
from peft import AutoPeftModel, AutoPeftModelForCausalLM
from safetensors.torch import load_file
from support import PLAIN_SGD, textbook, textbook_example, textbook_loss, train, weight_gap
from transformers import AutoModelForImageTextToText, AutoTokenizer

from tunerhub import UserError
from tunerhub.models import parts
from tunerhub.preprocessors import unshown
from tunerhub.testing import tiny_model

LINEAR_ATTENTION = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
KINDS = {
    "gemma3": {"vision_config": {"image_size": 32}, "mm_tokens_per_image": 4},
    "qwen3_5": {
        "text_config": {
            "layer_types": ["linear_attention", "full_attention"],
            "linear_num_value_heads": 4,
            "vocab_size": 360,
            **LINEAR_ATTENTION,
        }
    },
}
PROCESSOR = '{"image_processor_type": "Any", "size": 32}'


@pytest.fixture(params=KINDS)
def base(request):
    folder = tiny_model("base", request.param, **KINDS[request.param])
    (folder / "preprocessor_config.json").write_text(PROCESSOR)
    return folder


def test_full_tuning_keeps_the_architecture_the_names_and_the_tower(base, chats):
    result = train(
        base, chats, PLAIN_SGD, {"tuner": "full", "train.optimizer.lr": 0.01, "train.optimizer.weight_decay": 0.1}
    )
    before, after = load_file(base / "model.safetensors"), load_file(result.model_dir / "model.safetensors")
    assert before.keys() == after.keys()
    moved = {name for name in before if not torch.equal(before[name], after[name])}
    assert moved == {name for name in before if "language_model" in name or "lm_head" in name} != before.keys()
    configs = [json.loads((folder / "config.json").read_text()) for folder in (base, result.model_dir)]
    assert len({(config["model_type"], *config["architectures"]) for config in configs}) == 1
    assert (result.model_dir / "preprocessor_config.json").read_text() == PROCESSOR
    stock = AutoModelForImageTextToText.from_pretrained(base)
    expected, _ = textbook(base, chats, model=stock, optimizer=lambda all: torch.optim.SGD(all, 0.01, weight_decay=0.1))
    for folder in (result.model_dir, "run/checkpoints/step-000003"):
        assert weight_gap(AutoModelForImageTextToText.from_pretrained(folder), expected) < 1e-5


def test_an_adapter_is_on_the_language_model_under_the_sources_names(base, chats):
    cfg = {"preprocessor.plugins.special_tokens.add": ["fox"], "preprocessor.plugins.special_tokens.words": ["ça"]}
    result = train(base, chats, PLAIN_SGD, cfg, val=chats)
    names = load_file(result.model_dir / "adapter_model.safetensors")
    assert names and all("model.language_model." in name or "lm_head" in name for name in names)
    auto = AutoPeftModelForCausalLM if "gemma" in (base / "config.json").read_text() else AutoPeftModel
    model, tokenizer = auto.from_pretrained(str(result.model_dir)), AutoTokenizer.from_pretrained(result.model_dir)
    loss = textbook_loss(model, [textbook_example(tokenizer, row) for row in chats])
    assert loss.item() == pytest.approx(result.metrics["eval_loss"], rel=1e-5)
    assert (result.model_dir / "preprocessor_config.json").read_text() == PROCESSOR


def test_a_checkpoint_may_leave_a_tower_out():
    model = AutoModelForImageTextToText.from_pretrained(tiny_model("base", "gemma3", **KINDS["gemma3"]))
    model.model.audio_tower = None  # As in Gemma 4's larger sizes.
    assert model.lm_head in parts.language_model(model)


def test_text_that_mentions_an_image_stops_a_new_run_but_not_one_that_has_begun(base, chats, monkeypatch):
    rows = [row | {"image_url": "https://example.org/a.png"} for row in chats]
    with pytest.raises(UserError, match="its column 'image_url' names one"):
        train(base, rows)
    with monkeypatch.context() as before_images:
        before_images.setattr(unshown, "check", lambda *_: None)
        train(base, rows, {"train.max_steps": 1})
    assert train(base, rows, {"train.max_steps": 2}, resume=True).steps == 2
