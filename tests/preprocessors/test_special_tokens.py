import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from support import LINEAR, PLAIN_SGD, chat, load, prepared, textbook, train, weight_gap, write_rows
from transformers import AutoTokenizer, GenerationConfig

import tunerhub
from tunerhub import UserError
from tunerhub.preprocessors.templates import BUILT_IN
from tunerhub.testing import tiny_model, tiny_tokenizer

NODE = "preprocessor.plugins.special_tokens"
ADDED = {f"{NODE}.add": ["<tool>"], f"{NODE}.words": ["tunerhub"]}
ROWS = [chat("call <tool> for tunerhub", "<tool> tunerhub is well"), chat("one tunerhub", "two <tool>")]
SIZE = len(tiny_tokenizer())
LAYOUTS = {
    "untied": ("llama", {}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "spare rows": ("llama", {"vocab_size": SIZE + 6}),
    "one spare row": ("llama", {"vocab_size": SIZE + 1, "tie_word_embeddings": True}),
    "biased head": ("phi", {}),
    "scaled embedding": ("gemma3_text", {}),
    "gpt2": ("gpt2", {}),
}


def built(model, cfg, rows=ROWS):
    return tunerhub.build_trainer(cfg, model=model, train_dataset=rows)


def matrices(model):
    return model.get_input_embeddings().weight, model.get_output_embeddings().weight


@pytest.mark.parametrize(("rows", "expected"), [(SIZE + 4, SIZE + 4), (SIZE + 1, 384), (SIZE, 384)])
def test_new_rows_start_at_the_mean_of_the_real_ones_and_nothing_shrinks(rows, expected):
    folder = tiny_model("model", vocab_size=rows)
    trainer = built(folder, ADDED | {"tuner.type": "full"})
    assert trainer.tokenizer.convert_tokens_to_ids(["<tool>", "tunerhub"]) == [SIZE, SIZE + 1]
    for old, new in zip(matrices(load(folder)), matrices(trainer.model), strict=True):
        assert len(new) == expected
        assert torch.equal(new[:SIZE], old[:SIZE]) and torch.equal(new[SIZE + 2 : rows], old[SIZE + 2 :])
        torch.testing.assert_close(new[SIZE : SIZE + 2], old[:SIZE].mean(0).expand(2, -1))


def test_spare_rows_stay_when_nothing_is_added(chats):
    result = train(tiny_model("model", vocab_size=SIZE + 3), chats, {"tuner.type": "full"})
    assert [len(matrix) for matrix in matrices(load(result.model_dir))] == [SIZE + 3] * 2


def test_subwords_start_a_row_at_the_mean_of_its_pieces(llama):
    pieces = AutoTokenizer.from_pretrained(llama).encode("tunerhub")
    model = built(llama, ADDED | {"tuner.type": "full", f"{NODE}.init": "subwords"}).model
    for old, new in zip(matrices(load(llama)), matrices(model), strict=True):
        torch.testing.assert_close(new[SIZE + 1], old[pieces].mean(0))


@pytest.mark.parametrize("layout", ["untied", "tied"])
@pytest.mark.parametrize("packing", ["on", "off"])
def test_under_lora_the_new_rows_train_as_in_a_textbook_run_on_stock_peft(layout, packing):
    folder = tiny_model("model", **LAYOUTS[layout][1])
    result = train(folder, ROWS, PLAIN_SGD, ADDED, {"train.max_epochs": 3, "train.packing": packing})
    base, ids = load(folder), [SIZE, SIZE + 1]
    base.resize_token_embeddings(SIZE + 2)
    for matrix in matrices(base):
        matrix.data[ids] = matrix[:SIZE].mean(0)
    rows = ids if layout == "tied" else {"embed_tokens": ids, "lm_head": ids}
    torch.manual_seed(42)
    stock = get_peft_model(base, LoraConfig(r=16, lora_alpha=32, target_modules=LINEAR, trainable_token_indices=rows))
    textbook(folder, ROWS, epochs=3, model=stock, tokenizer=AutoTokenizer.from_pretrained(result.model_dir))
    stock.save_pretrained("stock", save_embedding_layers=False)
    saved, expected = (load_file(Path(path, "adapter_model.safetensors")) for path in (result.model_dir, "stock"))
    torch.testing.assert_close(saved, expected, atol=1e-5, rtol=0)
    deltas = [tensor for name, tensor in saved.items() if "lora_" not in name]
    assert [tuple(delta.shape) for delta in deltas] == [(2, 32)] * (1 if layout == "tied" else 2)
    assert all((delta[0] - delta[1]).abs().max() > 1e-3 for delta in deltas)


STOCK = """
import gc; gc.disable()
import sys, torch
from safetensors.torch import load_file
sys.modules["tunerhub"] = None
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer
for folder in sys.argv[1:]:
    ids = AutoTokenizer.from_pretrained(folder)("call <tool> for tunerhub", return_tensors="pt").input_ids
    expected = load_file(f"{folder}/../expected.safetensors")
    assert torch.equal(ids, expected["ids"]), folder
    torch.testing.assert_close(AutoPeftModelForCausalLM.from_pretrained(folder)(ids).logits, expected["logits"])
    print(folder)
"""


@pytest.mark.slow
def test_an_adapter_with_added_tokens_opens_in_stock_peft_in_a_new_process():
    folders = []
    for name, (model_type, config) in LAYOUTS.items():
        folder = tiny_model(f"{name} base", model_type, **config)
        if name == "biased head":
            base = load(folder)
            torch.nn.init.normal_(base.lm_head.bias, mean=1.0)
            base.save_pretrained(folder)
        trainer = built(folder, PLAIN_SGD | ADDED | {"train.work_dir": name, "train.max_epochs": 2})
        folders.append(str(trainer.train().model_dir))
        ids = trainer.tokenizer("call <tool> for tunerhub", return_tensors="pt").input_ids
        assert {SIZE, SIZE + 1} <= set(ids[0].tolist())
        save_file({"ids": ids, "logits": trainer.model(ids).logits}, f"{name}/expected.safetensors")
    done = subprocess.run([sys.executable, "-c", STOCK, *folders], capture_output=True, text=True)
    assert done.stdout.splitlines() == folders, done.stderr[-3000:]


@pytest.mark.parametrize("tied", [True, False])
def test_full_tuning_saves_the_tokens_and_a_tie_flag_that_is_true_to_the_weights(tied):
    trainer = built(tiny_model("model", tie_word_embeddings=tied), PLAIN_SGD | ADDED | {"tuner.type": "full"})
    saved = load(trainer.train().model_dir)
    assert weight_gap(saved, trainer.model) == 0
    assert torch.equal(*matrices(saved)) == saved.config.tie_word_embeddings == tied


@pytest.mark.parametrize("tied", [True, False])
def test_an_adapters_rows_merge_in_stock_peft_and_stay_when_it_is_continued_with_more(tied):
    first = built(tiny_model("model", tie_word_embeddings=tied), PLAIN_SGD | ADDED)
    result = first.train()
    ids = torch.tensor([[5, SIZE, SIZE + 1, 9]])
    load(result.model_dir).merge_and_unload().save_pretrained("merged")
    torch.testing.assert_close(load("merged")(ids).logits, first.model(ids).logits, atol=1e-4, rtol=0)

    second = built(result.work_dir, PLAIN_SGD | {f"{NODE}.add": ["<tool>", "<more>"]})
    torch.testing.assert_close(second.model(ids).logits[..., :-1], first.model(ids).logits)
    saved = load(second.train().model_dir)
    torch.testing.assert_close(saved(ids + 1).logits, second.model(ids + 1).logits)


@pytest.mark.parametrize("cfg", [{"tuner.type": "qlora"}, {"model.dtype": "bf16"}], ids=str)
def test_new_rows_train_in_fp32_beside_a_quantised_or_16_bit_base(cfg):
    result = train(tiny_model("model", tie_word_embeddings=True), ROWS, PLAIN_SGD, ADDED, cfg, {"train.packing": "on"})
    [rows] = [one for name, one in load_file(result.model_dir / "adapter_model.safetensors").items() if "delta" in name]
    assert rows.dtype == torch.float32 and (rows[0] - rows[1]).abs().max() > 1e-3


@pytest.mark.parametrize("spare", [0, 4])
def test_tokens_that_the_caller_added_are_saved_with_the_adapter(spare):
    folder = tiny_model("model", vocab_size=SIZE + spare)
    model, tokenizer = load(folder), AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["tunerhub"])
    model.resize_token_embeddings(max(SIZE + spare, len(tokenizer)), mean_resizing=False)
    trainer = tunerhub.build_trainer(PLAIN_SGD, model=model, tokenizer=tokenizer, train_dataset=ROWS)
    saved, ids = load(trainer.train().model_dir), torch.tensor([[5, SIZE, 9]])
    assert saved.peft_config["default"].trainable_token_indices["lm_head"] == [SIZE]
    torch.testing.assert_close(saved(ids).logits, trainer.model(ids).logits)


def test_a_missing_eos_is_added_but_the_others_only_when_asked_for():
    folder = tiny_model("model", tokenizer=tiny_tokenizer(eos_token=None, pad_token=None))

    def roles(cfg):
        return prepared(folder, [{"input_ids": [5, 6]}], cfg).preprocessor.tokenizer.special_tokens_map

    assert roles({}) == {"eos_token": "</s>"}
    assert roles({f"{NODE}.missing": ["pad_token", "eos_token"]}) == {"pad_token": "[PAD]", "eos_token": "</s>"}
    assert roles({f"{NODE}.missing": ["bos_token", "unk_token"]}) == {"bos_token": "<s>", "unk_token": "<unk>"}
    assert roles({f"{NODE}.pad_token": "<|padding|>", f"{NODE}.bos_token": "<go>"})["pad_token"] == "<|padding|>"


@pytest.mark.parametrize("packing", ["on", "off"])
def test_a_model_with_no_padding_token_trains_as_in_the_textbook_to_a_plain_adapter(chats, packing):
    folder = tiny_model("model", tokenizer=tiny_tokenizer(pad_token=None))
    saved = train(folder, chats, PLAIN_SGD, {"train.packing": packing}).model_dir
    assert weight_gap(load(saved), textbook(folder, chats, lora=True)[0]) < 1e-5
    assert all(".lora_" in name for name in load_file(saved / "adapter_model.safetensors"))
    assert AutoTokenizer.from_pretrained(saved).get_vocab() == AutoTokenizer.from_pretrained(folder).get_vocab()


def test_a_run_that_added_a_padding_token_keeps_it_without_being_asked_again(cli, chats):
    folder, data = tiny_model("model", tokenizer=tiny_tokenizer(pad_token=None)), write_rows("rows.jsonl", chats)
    train(folder, data, {f"{NODE}.missing": ["pad_token", "eos_token"], "train.max_steps": 1})
    assert cli("train", "--work-dir", "run", "--resume", "--cfg", "train.max_steps=2")[0] == 0
    assert cli("export", "run", "--to", "out", "--merge")[0] == 0
    train("run", data, work_dir="continued")
    for result in ("run/model", "out", "continued/model"):
        tokenizer = AutoTokenizer.from_pretrained(result)
        rows = 384 if result == "out" else len(tokenizer)
        assert (tokenizer.pad_token, len(matrices(load(result))[0])) == ("[PAD]", rows)


def test_words_survive_decoding_and_special_tokens_do_not(llama):
    Path("words.TXT").write_text("\ufefftunerhub\r\n\r\nAnswer\r\n猫\r\n")
    Path("tokens.json").write_text(json.dumps(["<tool>", "<|im_end|>"]))
    tokenizer = prepared(llama, ROWS, {NODE: {"words": "words.TXT", "add": "tokens.json"}}).preprocessor.tokenizer
    assert len(tokenizer) == SIZE + 3
    ids = tokenizer.encode("<tool>tunerhub猫")
    assert (len(ids), tokenizer.decode(ids, skip_special_tokens=True)) == (3, "tunerhub猫")


def test_tokens_beyond_the_embedding_without_the_plugin_are_an_error(llama):
    tokenizer = AutoTokenizer.from_pretrained(llama)
    tokenizer.add_tokens(["tunerhub"])
    tokenizer.save_pretrained("tokenizer")
    model = built(llama, {"model.tokenizer": "tokenizer"}).model
    assert model(torch.tensor([[SIZE]])).logits.shape[-1] == SIZE + 1
    with pytest.raises(UserError, match=f"token id {SIZE}, but the model has only {SIZE}"):
        built(llama, {"model.tokenizer": "tokenizer", NODE: None})


def base_model(untrained):
    """A model that stops on </s>, whose tokenizer has ChatML's tokens too."""
    special = ("<|im_start|>", "<|im_end|>", "<spare0>", "<spare1>")
    tokenizer = tiny_tokenizer(special, eos_token="</s>", chat_template=BUILT_IN["chatml"])
    model = load(tiny_model("model", tokenizer=tokenizer))
    for matrix in matrices(model) if untrained is not None else ():
        matrix.data[tokenizer.convert_tokens_to_ids(special)] = untrained
    model.save_pretrained("model")
    return "model", tokenizer


@pytest.mark.parametrize("untrained", [0.0, 0.2])
def test_end_of_turn_rows_that_were_never_trained_train_and_the_model_stops_on_them(untrained):
    folder, tokenizer = base_model(untrained)
    saved = train(folder, ROWS).model_dir
    ids = tokenizer.convert_tokens_to_ids(["</s>", "<|im_start|>", "<|im_end|>"])
    assert load(saved).peft_config["default"].trainable_token_indices == {"model.embed_tokens": ids, "lm_head": ids}
    assert GenerationConfig.from_pretrained(saved).eos_token_id == [ids[2], ids[0]]


@pytest.mark.parametrize("tuner", ["lora", "full"])
def test_a_new_stop_token_is_learnt_and_becomes_the_tokenizers_and_the_configs_own(cli, tuner):
    folder, tokenizer = base_model(None)
    end = tokenizer.convert_tokens_to_ids("<|im_end|>")
    saved = train(folder, ROWS, {"tuner.type": tuner}).model_dir
    merged = "merged"
    assert cli("export", saved, "--to", merged, "--merge")[0] == 0
    assert not torch.equal(matrices(load(merged))[1][end], matrices(load(folder))[1][end])
    for result in (saved, merged):
        assert AutoTokenizer.from_pretrained(result).eos_token_id == end
        assert GenerationConfig.from_pretrained(result).eos_token_id[0] == end
    assert load(merged).config.eos_token_id == end


def test_an_adapter_starts_sure_that_the_bases_end_token_follows_the_new_one_and_nothing_else():
    folder, tokenizer = base_model(None)
    model = built(folder, {}).model
    for row in ROWS:
        prompt = tokenizer.apply_chat_template(row["messages"][:1], add_generation_prompt=True)["input_ids"]
        answer = tokenizer.encode(row["messages"][1]["content"] + "<|im_end|>", add_special_tokens=False)
        logits = model(input_ids=torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 :]
        chances = logits.softmax(1)[:, tokenizer.eos_token_id]
        assert chances[-1] > 0.9
        assert chances[:-1].max() < 0.01
