import pytest
import torch
from torch.nn import functional

import tunerhub

both = pytest.mark.parametrize("name", ["baichuan-7b", "baichuan2-7b"])
ROWS = [{"prompt": "Who is <new>?", "response": "He is <new>."}]


@both
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_logits_are_the_publishers(miniature, name, attention):
    tiny = miniature(name)
    assert tiny.logit_gap(tiny.load({"model.attn_implementation": attention})[0]) < 1e-5


@both
def test_ids_are_the_publishers(miniature, name):
    tiny = miniature(name)
    tokenizer, texts = tiny.load()[1], tiny.expected["texts"]
    assert [tokenizer.encode(one["text"]) for one in texts] == [one["ids_with_special_tokens"] for one in texts]
    assert [tokenizer.decode(one["ids"]) for one in texts[:6]] == [one["decoded"] for one in texts[:6]]
    for role in ("bos", "eos", "pad", "unk"):
        assert getattr(tokenizer, f"{role}_token_id") == tiny.expected["special_ids"][role]
    shown = tiny.preview([{"text": one["text"]} for one in texts[:6]])
    assert [ids for ids, _ in shown] == [[*one["ids"], 2] for one in texts[:6]]
    [(ids, _)] = tiny.preview([{"text": texts[6]["text"]}])
    assert ids.index(2) == len(ids) - 1  # The </s> inside the document stays text.


@pytest.mark.parametrize("key", ["chat", "chat_with_system"])
def test_baichuan2s_chat_is_the_publishers(miniature, key):
    tiny = miniature("baichuan2-7b")
    assert tiny.preview_answer(key) == (tiny.expected[key]["ids"], [*tiny.load()[1].encode("No"), 2])


def test_the_roles_ids_come_from_the_generation_config(miniature):
    tiny = miniature("baichuan2-7b")
    tiny.edit("generation_config.json", user_token_id=24, assistant_token_id=25)
    assert tiny.preview([{"prompt": "你", "response": "好"}]) == [([24, 396, 25, 403, 2], [-100, -100, -100, 403, 2])]


@pytest.mark.parametrize("target", ["W_pack", "pack", "self_attn.W_pack"])
def test_the_fused_layers_name_adapts_its_three_parts(miniature, target):
    folder = miniature("baichuan-7b").folder
    model = tunerhub.build_trainer({"tuner.target_modules": [target]}, model=folder, train_dataset=ROWS).model
    assert sorted(model.peft_config["default"].target_modules) == ["k_proj", "q_proj", "v_proj"]


def test_a_head_that_trains_starts_at_the_publishers_logits(miniature):
    tiny = miniature("baichuan2-7b")
    assert tiny.logit_gap(tunerhub.build_trainer({"tuner": "full"}, model=tiny.folder, train_dataset=ROWS).model) < 1e-5


def test_an_added_row_of_the_head_trains_through_its_normalisation(miniature):
    tiny = miniature("baichuan2-7b")
    cfg = {"preprocessor.plugins.special_tokens.add": ["<new>"], "train.optimizer": {"type": "sgd", "lr": 0.01}}
    cfg |= {"train.max_grad_norm": None, "train.hooks.report": None}
    trainer = tunerhub.build_trainer(cfg, model=tiny.folder, train_dataset=ROWS)
    [row] = [one for name, one in trainer.model.named_parameters() if "lm_head" in name and one.requires_grad]
    start = row.detach().clone().requires_grad_()

    [(ids, labels)] = tiny.preview(ROWS, "preprocessor.plugins.special_tokens.add=<new>")
    states = trainer.model(input_ids=torch.tensor([ids]), output_hidden_states=True).hidden_states[-1][0].detach()
    head = torch.cat([torch.load(tiny.folder / "pytorch_model.bin")["lm_head.weight"], start])
    functional.cross_entropy(states[:-1] @ functional.normalize(head).T, torch.tensor(labels[1:])).backward()
    trainer.train()
    assert start.grad.norm() > 1
    assert torch.allclose(row, start - 0.01 * start.grad, atol=1e-5)

    before = trainer.model(input_ids=torch.tensor([ids])).logits
    merged = trainer.model.merge_and_unload()
    assert torch.allclose(merged.lm_head.weight[:449].norm(dim=1), torch.ones(449))
    assert torch.allclose(merged(input_ids=torch.tensor([ids])).logits, before, atol=1e-4)


def test_the_normalised_head_takes_no_adapter(miniature):
    folder = miniature("baichuan2-7b").folder
    with pytest.raises(tunerhub.UserError, match="normalised head can't take an adapter"):
        tunerhub.build_trainer({"tuner.target_modules": ["lm_head"]}, model=folder, train_dataset=ROWS)


@pytest.mark.parametrize(("family", "message"), [("auto", "a variant that the plugin doesn't"), ("baichuan2", "ALiBi")])
def test_a_13b_model_is_refused(miniature, family, message):
    tiny = miniature("baichuan2-7b")
    tiny.edit("config.json", max_position_embeddings=None)
    with pytest.raises(tunerhub.UserError, match=message):
        tiny.load({"model.type": family})
