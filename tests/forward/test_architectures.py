"""Whatever path the probe picks, the update is the textbook's."""

import pytest
from architectures import ALONE, CASES, PACKED, PLAIN
from support import PLAIN_SGD, load, summary, textbook, train, weight_gap
from transformers import AutoModelForCausalLM, AutoTokenizer

import tunerhub
from tunerhub.testing import tiny_model


@pytest.mark.parametrize("case", CASES)
def test_the_update_equals_the_textbooks(chats, case, capsys):
    model_type, config, path = CASES[case]
    model = tiny_model("model", model_type, **config)
    cfg = {"tuner.type": "full", "train.gradient_checkpointing": True, "train.micro_batch_tokens": 200}
    result = train(model, chats[:8], PLAIN_SGD, cfg)
    assert summary()["path"] == path
    assert ("taking the plain path" in capsys.readouterr().err) == (path != PACKED)
    stock = AutoModelForCausalLM.from_pretrained(model, attn_implementation="eager" if case == "soft caps" else None)
    assert weight_gap(load(result.model_dir), textbook(model, chats[:8], model=stock)[0]) < 1e-5


def test_a_model_with_soft_caps_passes_the_exports_check(cli, chats):
    train(tiny_model("model", "gemma2", **CASES["soft caps"][1]), chats[:2])
    assert cli("export", "run", "--to", "adapter")[0] == cli("export", "run", "--to", "merged", "--merge")[0] == 0


def test_packing_on_makes_a_fall_back_an_error(chats):
    with pytest.raises(tunerhub.UserError, match=r"train\.packing is on, but the model can't use packed attention"):
        train(tiny_model("model", "bloom"), chats, {"train.packing": "on"})


def _train_object(model, llama, chats):
    cfg = {**PLAIN_SGD, "tuner.type": "full"}
    return tunerhub.train(model=model, tokenizer=AutoTokenizer.from_pretrained(llama), data=chats, cfg=cfg)


def test_a_head_that_is_not_scaled_or_capped_falls_back_alone(llama, chats):
    def bent():
        model = load(llama)
        model.register_forward_hook(lambda module, arguments, output: setattr(output, "logits", output.logits.relu()))
        return model

    model = bent()
    assert _train_object(model, llama, chats).summary["path"] == "packed path, whole head"
    assert weight_gap(model, textbook(llama, chats, model=bent())[0]) < 1e-5


def test_a_leak_too_faint_for_the_tolerance_is_still_caught(llama, chats, capsys):
    model = load(llama)
    model.model.layers[0].mlp.register_forward_hook(lambda module, arguments, output: output + 1e-9 * output.cumsum(1))
    assert _train_object(model, llama, chats).summary["path"] == PLAIN
    assert "one example's tokens reach another's" in capsys.readouterr().err


def test_a_model_that_ignores_positions_is_caught(llama, chats, capsys):
    model = load(llama)
    model.register_forward_pre_hook(
        lambda module, args, kwargs: (args, kwargs | {"position_ids": None}), with_kwargs=True
    )
    assert _train_object(model, llama, chats).summary["path"] == PLAIN
    assert "its logits differ" in capsys.readouterr().err


def test_a_model_that_padding_disturbs_gets_a_pass_for_each_example(llama, chats):
    def leaky():
        model = load(llama)
        model.model.layers[0].mlp.register_forward_hook(lambda module, arguments, output: output + output.mean(1, True))
        return model

    model = leaky()
    assert _train_object(model, llama, chats).summary["path"] == ALONE
    assert weight_gap(model, textbook(llama, chats, model=leaky())[0]) < 1e-5


def test_outside_a_step_the_model_has_its_own_attention(llama, chats):
    seen = []

    @tunerhub.register("hooks", "look")
    class Look(tunerhub.Hook):
        def after_step(self, run):
            seen.append((run.model.config._attn_implementation, run.model.training))

    train(llama, chats, {"train.hooks.look": {}, "model.attn_implementation": "eager", "train.packing": "on"})
    assert seen == [("eager", False)]


def test_kernels_come_from_the_hub_only_on_request(llama, chats):
    assert not tunerhub.load_model(llama)[0].use_kernels
    pytest.importorskip("kernels", reason="older releases of transformers don't bring this package")
    assert tunerhub.load_model(llama, {"model.use_kernels": True})[0].use_kernels
    result = train(llama, chats, PLAIN_SGD, {"model.use_kernels": True})
    assert weight_gap(load(result.model_dir), textbook(llama, chats, lora=True)[0]) < 1e-5
