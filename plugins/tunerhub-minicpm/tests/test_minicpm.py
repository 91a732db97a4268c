import pytest
import torch

import tunerhub


@pytest.fixture
def tiny(miniature):
    return miniature("minicpm-2b")


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_logits_are_the_publishers(tiny, attention):
    assert tiny.logit_gap(tiny.load({"model.attn_implementation": attention})[0]) < 1e-5


def test_a_model_type_and_a_stored_head_change_nothing(tiny):
    tiny.edit("config.json", model_type="minicpm")
    weights = torch.load(tiny.folder / "pytorch_model.bin")
    torch.save(weights | {"lm_head.weight": weights["model.embed_tokens.weight"]}, tiny.folder / "pytorch_model.bin")
    model = tiny.load()[0]
    assert tiny.logit_gap(model) < 1e-5
    assert model.lm_head.weight is model.get_input_embeddings().weight


def test_ids_are_the_publishers(tiny):
    tokenizer, texts = tiny.load()[1], tiny.expected["texts"]
    assert [tokenizer.encode(one["text"]) for one in texts] == [one["ids_with_special_tokens"] for one in texts]
    assert [tokenizer.decode(one["ids"]) for one in texts] == [one["decoded"] for one in texts]
    shown = tiny.preview([{"text": one["text"]} for one in texts[:6]])
    assert [ids for ids, _ in shown] == [[*one["ids_with_special_tokens"], 2] for one in texts[:6]]
    [(ids, _)] = tiny.preview([{"text": texts[6]["text"]}])
    assert ids.index(2) == len(ids) - 1  # The </s> inside the document stays text.


@pytest.mark.parametrize("own_template", [True, False])
def test_the_chat_is_the_publishers(tiny, own_template):
    if not own_template:
        tiny.edit("tokenizer_config.json", chat_template=None)
    prompt, answer = tiny.preview_answer("chat")
    assert (prompt, tiny.load()[1].decode(answer)) == (tiny.expected["chat"]["ids"], "No</s>")


def test_padding_adds_no_row(tiny):
    trainer = tunerhub.build_trainer(model=tiny.folder, train_dataset=[{"text": "Good day."}])
    assert (len(trainer.tokenizer), trainer.tokenizer.pad_token) == (449, "</s>")


def test_a_mixture_of_experts_is_not_taken(tiny):
    tiny.edit("config.json", num_experts=8)
    with pytest.raises(tunerhub.UserError, match="a variant that the plugin doesn't cover"):
        tiny.load()
