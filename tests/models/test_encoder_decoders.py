"""Encoder-decoders against transformers' own loss, which shifts the labels into the decoder's input by itself."""

import pytest
import torch
from peft import AutoPeftModelForCausalLM, AutoPeftModelForSeq2SeqLM
from safetensors.torch import load_file, save_file
from support import PLAIN_SGD, chat, metrics, summary, train, weight_gap
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import tunerhub
from tunerhub.testing import tiny_model, tiny_tokenizer

pytestmark = pytest.mark.slow

PAIRS = [("one two", "three"), ("the quick brown fox and the dog", "a"), ("sum", "the lazy dog ça"), ("one two", "42")]
KINDS = {"t5": {"dropout_rate": 0.0}, "bart": {"dropout": 0.0}, "t5gemma": {}}
FLAN = "google/flan-t5-small"


@pytest.fixture(params=KINDS)
def base(request):
    return tiny_model("base", request.param, tiny_tokenizer(bos_token="<s>"), **KINDS[request.param])


def stock_loss(model, tokenizer, pairs):
    total = count = 0
    for source, target in pairs:
        labels = tokenizer(text_target=target)["input_ids"]
        labels = labels[1:] if model.config.model_type == "t5gemma" else labels  # Its decoder starts with that BOS.
        labels = labels if labels[-1] == tokenizer.eos_token_id else [*labels, tokenizer.eos_token_id]
        ids = torch.tensor([tokenizer(source)["input_ids"]])
        total, count = (
            total + model(input_ids=ids, labels=torch.tensor([labels])).loss * len(labels),
            count + len(labels),
        )
    return total / count


@pytest.mark.parametrize(
    "cfg", [{}, {"train.micro_batch_tokens": 8, "train.gradient_checkpointing": True}, {"train.packing": "off"}]
)
def test_full_tuning_equals_the_textbook(base, cfg):
    result = train(base, [chat(*pair) for pair in PAIRS], PLAIN_SGD, {"tuner": "full", "train.max_steps": 2}, cfg)
    model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(base), AutoTokenizer.from_pretrained(base)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for row in metrics():
        (loss := stock_loss(model, tokenizer, PAIRS)).backward()
        optimizer.step()
        optimizer.zero_grad()
        assert row["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert weight_gap(AutoModelForSeq2SeqLM.from_pretrained(result.model_dir), model) < 1e-5
    assert ("chunked head" in summary()["path"]) == ("train.packing" not in cfg)


# For a run whose first evaluation is all that counts.
ONLY_THE_START = {"train.hooks.evaluation.at_start": True, "train.optimizer": "sgd", "train.hooks.checkpoint": None}


def check_reopened(base, tuner, count=1):
    """The saved model's loss in stock libraries is the run's own last evaluation, and the new rows have moved."""
    words = [f"<new{number}>" for number in range(count)]
    pairs = [(f"{words[-1]} {source}", f"{target} {words[-1]}") for source, target in PAIRS]
    cfg = {"tuner": tuner, "preprocessor.plugins.special_tokens.add": words, "train.max_steps": 2}
    rows = [chat(*pair) for pair in pairs]
    cfg |= {"train.hooks.evaluation.at_start": True, "train.optimizer.lr": 0.002 if base == FLAN else 0.1}
    result = train(base, rows, PLAIN_SGD, cfg, val=rows)
    auto = AutoModelForSeq2SeqLM if tuner == "full" else AutoPeftModelForSeq2SeqLM
    model, tokenizer = auto.from_pretrained(str(result.model_dir)), AutoTokenizer.from_pretrained(result.model_dir)
    assert stock_loss(model, tokenizer, pairs).item() == pytest.approx(result.metrics["eval_loss"], rel=1e-5)
    assert result.metrics["eval_loss"] < metrics(key="eval_loss")[0]["eval_loss"]
    train("run", rows, {"tuner.type": tuner}, ONLY_THE_START, work_dir="again", val=rows)
    assert metrics("again", "eval_loss")[0]["eval_loss"] == pytest.approx(result.metrics["eval_loss"], rel=1e-5)
    return model


@pytest.mark.parametrize("tuner", ["lora", "full"])
def test_added_tokens_train_and_reopen(base, tuner):
    model = check_reopened(base, tuner)
    adapters = {name: one for name, one in model.named_parameters() if "lora_B" in name}
    assert all(one.any() for one in adapters.values())
    assert tuner == "full" or all(any(half in name for name in adapters) for half in ("encoder", "decoder"))


@pytest.mark.parametrize(("kind", "count"), [("t5", 1), ("t5", 2), ("llama", 1)])
def test_a_head_of_its_own_stays_so_though_the_config_claims_a_tie(kind, count):
    base = tiny_model("base", kind, vocab_size=352, tie_word_embeddings=True)
    weights = load_file(base / "model.safetensors")
    save_file(weights | {"lm_head.weight": torch.randn(352, 32)}, base / "model.safetensors", {"format": "pt"})
    added = "preprocessor.plugins.special_tokens.add"
    cfg = {added: [f"<new{at}>" for at in range(count)], "train.optimizer.lr": 1e-9}
    result, size = train(base, [chat("one", "<new0>")], cfg), len(AutoTokenizer.from_pretrained(base))
    auto = AutoPeftModelForSeq2SeqLM if kind == "t5" else AutoPeftModelForCausalLM
    own = load_file(base / "model.safetensors")["lm_head.weight"]
    own[size : size + count] = own[:size].mean(0)
    assert torch.allclose(auto.from_pretrained(str(result.model_dir)).lm_head.weight, own, atol=1e-6)
    with pytest.raises(tunerhub.UserError, match="ruins this model's head"):
        train(base, [chat("one", "two")], {added: [f"<new{at}>" for at in range(9)]}, work_dir="more")


def test_a_vocabulary_in_a_nested_config_grows_too():
    base = tiny_model("base", "t5gemma2", tiny_tokenizer(bos_token="<s>"))
    result = train(
        base, [chat("one", "<new>")], {"tuner": "full", "preprocessor.plugins.special_tokens.add": ["<new>"]}
    )
    assert len(AutoTokenizer.from_pretrained(base)) == 350  # One more, and then up to a multiple of 64.
    assert len(AutoModelForSeq2SeqLM.from_pretrained(result.model_dir).get_input_embeddings().weight) == 384


def test_qlora_lowers_the_loss(base):
    train(base, [chat(*pair) for pair in PAIRS], PLAIN_SGD, {"tuner": "qlora", "train.max_steps": 3})
    assert metrics()[-1]["loss"] < metrics()[0]["loss"]


def test_an_answer_starts_behind_the_decoders_prefix():
    base = tiny_model("base", "t5gemma", tiny_tokenizer(bos_token="<s>"))
    cfg = {"preprocessor.decoder_prefix": "<|im_start|>", "tuner": "full", "train.optimizer.lr": 0.01}
    trainer = tunerhub.build_trainer(cfg | {"train.max_steps": 30}, model=base, train_dataset=[chat("one", "two")])
    trainer.train()
    assert trainer.answer("one") == "two"


@pytest.mark.parametrize(("tuner", "count"), [("lora", 1), ("full", 30)])  # It has 28 spare rows.
def test_flan_t5_has_transformers_loss_and_keeps_its_head_as_it_grows(tuner, count):
    rows = [chat(*pair) for pair in PAIRS]
    train(FLAN, rows, {"tuner": tuner}, ONLY_THE_START, val=rows, work_dir="plain")
    stock = AutoModelForSeq2SeqLM.from_pretrained(FLAN)
    expected = stock_loss(stock, AutoTokenizer.from_pretrained(FLAN), PAIRS).item()
    assert metrics("plain", "eval_loss")[0]["eval_loss"] == pytest.approx(expected, rel=1e-5)
    head, new = check_reopened(FLAN, tuner, count).lm_head.weight, 32099 + count
    assert torch.allclose(head[5000:6000], stock.lm_head.weight[5000:6000], atol=1e-2)
    assert torch.allclose(head[new], stock.lm_head.weight[:32100].mean(0), atol=1e-2)


def test_flan_t5_trains_in_four_bits():
    rows = [chat(*pair) for pair in PAIRS]
    cfg = {"tuner": "qlora", "train.optimizer.lr": 1e-3, "train.max_steps": 3, "train.hooks.evaluation.at_start": True}
    assert train(FLAN, rows, cfg, val=rows).metrics["eval_loss"] < metrics(key="eval_loss")[0]["eval_loss"]
