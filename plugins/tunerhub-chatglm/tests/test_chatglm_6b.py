import pytest
import torch
from transformers import AutoModelForCausalLM, Cache
from tunerhub_chatglm import positions

import tunerhub

GMASK, SOP, EOP, NONE = 161, 164, 165, -100


@pytest.fixture
def tiny(miniature):
    return miniature("chatglm-6b")


def test_logits_positions_and_mask_are_the_publishers(tiny):
    model = tiny.load()[0]
    assert tiny.logit_gap(model) < 1e-5
    for at in (0, 1):
        found = positions.locate(tiny.tensors[f"input_ids_{at}"], None, model.config)
        assert torch.equal(found, tiny.tensors[f"position_ids_{at}"])
        assert torch.equal(~positions.visible(found, None, 0), tiny.tensors[f"attention_blocked_{at}"])


def test_ids_are_the_publishers(tiny):
    tokenizer, texts = tiny.load()[1], tiny.expected["texts"]
    assert [tokenizer.encode(one["text"]) for one in texts] == [one["ids_with_special_tokens"] for one in texts]
    assert [tokenizer.decode(one["ids"], skip_special_tokens=True) for one in texts] == [t["decoded"] for t in texts]
    shown = tiny.preview([{"text": one["text"]} for one in texts[:6]])
    assert [ids for ids, _ in shown] == [[GMASK, SOP, *one["ids"], EOP] for one in texts[:6]]
    with pytest.raises(tunerhub.UserError, match="the text holds <eop>"):
        tiny.preview([{"text": texts[6]["text"]}])


@pytest.mark.parametrize("preprocessor", ["chat", "text"])
def test_a_pair_is_its_two_texts_encoded_apart(tiny, preprocessor):
    texts = tiny.expected["texts"][:6]
    # Plain text is joined as it stands, so there the answer brings its own space.
    pairs = zip(texts, reversed(texts), strict=True) if preprocessor == "chat" else [(texts[0], texts[1])]
    for prompt, answer in pairs:
        row = {"a": prompt["text"], "b": " " * (preprocessor == "text") + answer["text"]}
        nodes = [f"preprocessor.{node}" for node in (f"type={preprocessor}", "src_txt=a", "tgt_txt=b")]
        context, said = prompt["ids_with_special_tokens"], [*answer["ids"], EOP]
        assert tiny.preview([row], *nodes) == [(context + said, [NONE] * len(context) + said)]


def test_each_round_of_a_chat_is_an_example_behind_the_publishers_prompt(tiny):
    prompt, answer = tiny.preview_answer("chat")
    assert (prompt, tiny.load()[1].decode(answer)) == (tiny.expected["chat"]["ids"], "No<eop>")
    messages = [{"role": ("user", "assistant")[at % 2], "content": "the same"} for at in range(8)]
    shown = tiny.preview([{"messages": messages}])
    assert len(shown) == 4
    assert all(labels == [NONE] * (start := ids.index(SOP) + 1) + ids[start:] for ids, labels in shown)


def test_no_token_of_the_prompt_has_loss(tiny):
    ids = [9, 10, 11, GMASK, SOP, 12, EOP]
    assert tiny.preview([{"input_ids": ids}]) == [(ids, [NONE] * 4 + ids[4:])]
    assert tiny.preview([{"input_ids": [9, 10, 11, 12, EOP], "seq_len": 3}]) == [(ids, [NONE] * 5 + ids[5:])]
    [(ids, labels)] = tiny.preview([{"prompt": "Who is he?", "response": "No"}], "preprocessor.train_on=all")
    assert set(labels[: ids.index(SOP)]) == {NONE}
    with pytest.raises(tunerhub.UserError, match=r"line 1: there is no \[gMASK\] or \[MASK\] before"):
        tiny.preview([{"input_ids": [9, SOP, 12, EOP]}])


def test_a_long_document_loses_no_token_to_the_frame(tiny):
    text = tiny.expected["texts"][0]
    shown = tiny.preview([{"text": text["text"]}], "preprocessor.sequence_length=12")
    assert all(len(ids) <= 12 and ids[:2] == [GMASK, SOP] for ids, _ in shown)
    assert [token for ids, _ in shown for token in ids[2:]] == [*text["ids"], EOP]
    assert all(labels == [NONE] * 3 + ids[3:] for ids, labels in shown)


def test_packing_is_refused(tiny):
    with pytest.raises(tunerhub.UserError, match="can't use packed attention: it does not use transformers' attention"):
        tunerhub.build_trainer({"train.packing": "on"}, model=tiny.folder, train_dataset=[{"text": "Good day."}])


def test_a_padded_batch_generates_with_a_cache_what_whole_passes_give(tiny):
    model, tokenizer = tiny.load()
    prompts = ["First Citizen: speak, speak.", "你好"]
    batch = tokenizer(prompts, padding=True, return_tensors="pt")
    output = model.generate(
        **batch, max_new_tokens=6, min_new_tokens=6, output_logits=True, return_dict_in_generate=True
    )
    [cache] = [value for value in output.values() if isinstance(value, Cache)]
    assert cache.get_seq_length() == output.sequences.shape[1] - 1
    for row, prompt in enumerate(prompts):
        ids = torch.tensor([tokenizer.encode(prompt) + output.sequences[row, -6:-1].tolist()])
        assert torch.allclose(torch.stack(output.logits)[:, row], model(input_ids=ids).logits[0, -6:], atol=1e-5)


def test_a_head_that_differs_from_the_embedding_is_kept_through_saving(tiny):
    file = tiny.folder / "pytorch_model-00008-of-00008.bin"
    weights = torch.load(file)
    torch.save(weights | {"lm_head.weight": 2 * weights["lm_head.weight"]}, file)
    cfg = {"tuner": "full", "train.optimizer.lr": 1e-12}
    result = tunerhub.train(model=tiny.folder, data=[{"text": "Good day."}], cfg=cfg | {"train.hooks.report": None})
    logits = AutoModelForCausalLM.from_pretrained(result.model_dir)(tiny.tensors["input_ids_0"]).logits
    assert torch.allclose(logits, 2 * tiny.tensors["logits_0"], atol=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"quantization_bit": 4}, "own 4 or 8 bits"), ({"pre_seq_len": 8}, "P-Tuning"), ({"num_layers": None}, "lacks")],
)
def test_another_release_is_refused(tiny, change, message):
    tiny.edit("config.json", **change)
    with pytest.raises(tunerhub.UserError, match=message):
        tiny.load()
