import pytest
from sentencepiece import SentencePieceProcessor

import tunerhub

START = [422, 424]


@pytest.fixture
def tiny(miniature):
    return miniature("chatglm3-6b")


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_logits_are_the_publishers(tiny, attention):
    assert tiny.logit_gap(tiny.load({"model.attn_implementation": attention})[0]) < 1e-5


def test_ids_are_those_that_the_publisher_gives_a_message(tiny):
    tokenizer, texts = tiny.load()[1], tiny.expected["texts"]
    bare = [one["ids_in_chat_message"] for one in texts]
    assert [tokenizer.encode(one["text"]) for one in texts] == [START + ids for ids in bare]
    assert [tokenizer.decode(ids) for ids in bare] == [one["text"] for one in texts]
    shown = tiny.preview([{"text": one["text"]} for one in texts[:7]])
    assert [ids for ids, _ in shown] == [[*START, *ids, 2] for ids in bare[:7]]


@pytest.mark.parametrize("key", ["chat", "chat_with_system"])
def test_the_chat_is_the_publishers(tiny, key):
    encode = SentencePieceProcessor(model_file=str(tiny.folder / "tokenizer.model")).encode
    assert tiny.preview_answer(key) == (tiny.expected[key]["ids"], [*encode("\n"), *encode("No"), 2])


def test_it_stops_where_the_next_role_starts(tiny):
    ids = tiny.expected["special_ids"]
    assert tiny.load()[0].generation_config.eos_token_id == [ids["eos"], ids["<|user|>"], ids["<|observation|>"]]


def test_chatglm2_writes_rounds(tiny):
    tiny.edit("config.json", _name_or_path="THUDM/chatglm2-6b")
    tiny.edit("tokenizer_config.json", added_tokens_decoder=None, chat_template=None)
    encode = SentencePieceProcessor(model_file=str(tiny.folder / "tokenizer.model")).encode
    prompt = START + encode("[Round 1]\n\n问：你好\n\n答：Good day.\n\n[Round 2]\n\n问：Who is he?\n\n答：")
    [(ids, labels)] = tiny.preview(
        [{"messages": [*tiny.expected["chat"]["messages"], {"role": "assistant", "content": "No"}]}]
    )
    assert ids == [*prompt, *encode("No"), 2]
    model, tokenizer = tiny.load()
    assert tokenizer.decode([label for label in labels if label >= 0]) == "Good day.<|endoftext|> No<|endoftext|>"
    assert tiny.logit_gap(model) < 1e-5


def test_the_generation_is_asked_for_where_no_file_shows_it(tiny):
    tiny.edit("config.json", _name_or_path="mine")
    tiny.edit("tokenizer_config.json", added_tokens_decoder=None, chat_template=None)
    with pytest.raises(tunerhub.UserError, match=r"Set model\.type to chatglm2 or chatglm3"):
        tiny.load()
    assert len(tiny.load({"model.type": "chatglm2"})[1]) == 426
    (tiny.folder / "tokenization_chatglm.py").write_text("raise SystemExit('<|user|>')")
    assert len(tiny.load()[1]) == 430


def test_another_network_is_refused(tiny):
    tiny.edit("config.json", rmsnorm=False)
    with pytest.raises(tunerhub.UserError, match="rmsnorm = False, and only True is covered"):
        tiny.load()
