"""The last layer runs at the targets alone, unless the model reads its other positions."""

import pytest
import torch
from support import behind_one_prefix, beside_the_textbook, load, textbook_example

from tunerhub.libraries.transformers import enable_checkpointing
from tunerhub.testing import tiny_model, tiny_tokenizer

FALL_BACK = "doing without a last layer that runs at the targets alone"


def counting_rows(layer, counts):
    """In training passes."""
    layer.register_forward_pre_hook(lambda module, given: counts.append(given[0].shape[1]) if module.training else None)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("tuner", ["lora", "full"])
def test_its_mlp_gets_a_row_for_each_target_and_the_update_is_the_textbooks(llama, chats, tuner, recompute):
    counts = []

    def watched():
        model = load(llama)
        if not counts:  # The textbook's model comes second.
            counts.append(0)
            counting_rows(model.model.layers[-1].mlp.act_fn, counts)
        enable_checkpointing(model, {"use_reentrant": False})  # The user's own knows nothing of the positions.
        return model

    rows, cfg = [chats[1]], {"train.gradient_checkpointing": recompute, "train.device": "cpu"}
    assert beside_the_textbook(watched, rows, cfg, tuner=tuner)[1] < 1e-5
    ids, labels = textbook_example(tiny_tokenizer(), rows[0])
    targets = int((labels != -100).sum())
    assert targets < ids.numel() / 2 and counts[-1 - recompute :] == [targets] * (1 + recompute)


def test_so_it_is_in_threads_behind_a_prefix(llama, chats, divided):
    assert beside_the_textbook(lambda: load(llama), behind_one_prefix(chats[:8]), {"train.device": "cpu"})[1] < 1e-5
    assert all(plan.prefix and len(plan.queues) == 2 for plan in divided)
    assert {len(plan.prefix.predictors) for plan in divided} == {1}


@pytest.mark.parametrize("strength", [1, 1e-9])
def test_a_model_whose_last_listed_layer_is_not_the_last_to_run_falls_back(llama, chats, strength, capsys):
    class Backwards(torch.nn.ModuleList):
        def __getitem__(self, index):
            return list(self)[::-1][index]

    def backwards():
        model = load(llama)
        model.model.layers = Backwards(model.model.layers)
        for layer in (model.model.layers[0].mlp.down_proj, model.model.layers[0].self_attn.o_proj):
            layer.weight.data *= strength  # So faint that no tolerance would show it.
        return model

    assert beside_the_textbook(backwards, chats[:8], {"train.device": "cpu"})[1] < 1e-5
    assert FALL_BACK in capsys.readouterr().err


def test_a_router_still_sees_every_token(chats, capsys):
    folder, counts = tiny_model("model", "mixtral", num_local_experts=4), []

    def watched():
        model = load(folder)
        if not counts:
            counts.append(0)
            model.model.layers[-1].mlp.register_forward_hook(lambda _, given, output: counts.append(given[0].shape[1]))
        return model

    trainer, gap = beside_the_textbook(watched, [chats[1]], {"train.device": "cpu"}, tuner="full")
    assert gap < 1e-5 and FALL_BACK not in capsys.readouterr().err
    assert counts[-1] == trainer.train().summary["computed_tokens"]
