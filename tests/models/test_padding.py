"""A vocabulary that grows is padded to a multiple of 64, and nothing that stock libraries compute changes by it."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import NO_REPORT, PLAIN_SGD, chat, load, textbook, train, weight_gap, write_rows
from transformers import AutoTokenizer, GenerationConfig

import tunerhub
from tunerhub.build.saved_model import SavedModel
from tunerhub.generation.samples import Decoding, Prompt, Sample
from tunerhub.runs.signature import Signature
from tunerhub.testing import tiny_model, tiny_tokenizer

ADD = "preprocessor.plugins.special_tokens.add"
ADDED = NO_REPORT | PLAIN_SGD | {ADD: ["<new>"]}
ROWS = [chat("a <new> one", "<new> two"), chat("the fox", "a <new> dog")]
TOKENS = len(tiny_tokenizer()) + 1
IDS = torch.tensor([[5, TOKENS - 1, 9]])
WHOLE = {"tuner.modules_to_save": ["embed_tokens", "lm_head"]}


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(
    "cfg",
    [{}, WHOLE, {"tuner.modules_to_save": ["embed_tokens"]}, {"model.device_map": {"model": "cpu", "lm_head": "cpu"}}],
    ids=str,
)
def test_an_adapter_trains_on_padded_matrices_and_has_all_of_stock_pefts_logits(cfg, tied):
    base = tiny_model("base", tie_word_embeddings=tied)
    trainer = tunerhub.build_trainer(ADDED | cfg, model=base, train_dataset=ROWS)
    result, model = trainer.train(), trainer.model
    assert len(model.get_output_embeddings().weight) == len(model.get_input_embeddings().weight) == 384
    model.load_state_dict(model.state_dict())
    expected = load(result.model_dir)(IDS).logits
    assert expected.shape[-1] == TOKENS
    torch.testing.assert_close(model(IDS).logits, expected)
    [checkpoint] = (result.work_dir / "checkpoints").glob("step-*")
    torch.testing.assert_close(tunerhub.load_model(checkpoint)[0](IDS).logits, expected)
    model.merge_and_unload().save_pretrained("merged")
    torch.testing.assert_close(load("merged")(IDS).logits, expected, atol=1e-4, rtol=0)


def test_full_tuning_is_the_textbooks_on_a_stock_model_of_the_padded_size(llama):
    saved, stock = train(llama, ROWS, ADDED, {"tuner.type": "full"}).model_dir, load(llama)
    stock.resize_token_embeddings(TOKENS, pad_to_multiple_of=64)
    for layer in (stock.get_input_embeddings(), stock.get_output_embeddings()):
        layer.weight.data[TOKENS - 1 :] = layer.weight[: TOKENS - 1].mean(0)
    textbook(llama, ROWS, model=stock, tokenizer=AutoTokenizer.from_pretrained(saved))
    assert weight_gap(load(saved), stock) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("tuner", ["lora", "full"])
def test_padding_is_never_generated_until_it_becomes_a_token(cli, llama, tuner):
    train(llama, ROWS, ADDED, {"tuner.type": tuner})
    assert cli("export", "run", "--to", "out", "--merge")[0] == 0
    model = load("out")
    assert model.config.vocab_size == 384
    # At this temperature every row is as likely as another, so 1 draw in 11 would be padding.
    stock = model.generate(IDS.expand(300, -1), do_sample=True, temperature=99.0, top_k=0, max_new_tokens=1)
    ours = [Sample(Prompt([5]), Decoding(1, temperature=99.0), [seed]) for seed in range(300)]
    ours = [sample.ids for sample in SavedModel("out").sampler(model).as_completed(ours)]
    assert stock.max() < TOKENS and max(map(max, ours)) < TOKENS
    more = train("out", ROWS, ADDED, {"tuner.type": tuner, ADD: ["<more>"]}, work_dir="more").model_dir
    assert GenerationConfig.from_pretrained(more).suppress_tokens == list(range(TOKENS + 1, 384))


@pytest.mark.slow
@pytest.mark.parametrize("cfg", [{"tuner.type": "full"}, WHOLE], ids=str)
def test_a_run_that_began_without_padding_resumes_without_it(llama, monkeypatch, cfg):
    data = write_rows("rows.jsonl", ROWS)
    with monkeypatch.context() as patch:
        patch.setattr("tunerhub.build.run.Signature", lambda **own: Signature(**own | {"pads_vocabulary": False}))
        train(llama, data, ADDED, cfg, {"train.max_steps": 1})
    state = Path("run/checkpoints/step-000001/state.json")
    stored = json.loads(state.read_text())
    assert stored["pins"].pop("pads_vocabulary") is False
    state.write_text(json.dumps(stored))
    assert train(llama, data, ADDED, cfg, {"train.max_steps": 2}, resume=True).steps == 2
    weights = load_file("run/checkpoints/step-000002/weights-00001.safetensors")
    assert {len(one) for name, one in weights.items() if "lm_head" in name} == {TOKENS}
