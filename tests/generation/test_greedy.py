"""An answer is the likeliest token, again and again, whatever generation_config.json asks for."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from support import chat, load, train, write_rows
from transformers import AutoTokenizer

from tunerhub.testing import tiny_model

ROW, TOKENS = chat("one two three", "42"), 12


@torch.no_grad()
def likeliest(folder):
    model, tokenizer = load(folder), AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.apply_chat_template(ROW["messages"][:1], add_generation_prompt=True)["input_ids"]
    for _ in range(TOKENS):
        ids.append(int(model(input_ids=torch.tensor([ids])).logits[0, -1].argmax()))
    return ids[-TOKENS:], tokenizer.decode(ids[-TOKENS:]).strip()


def configured(folder, settings):
    path = Path(shutil.copytree(folder, "model"), "generation_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | settings | {"_from_model_config": False}))
    return path.parent


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tiny_model(tmp_path_factory.mktemp("plain"), tie_word_embeddings=True)
    return folder, *likeliest(folder)


@pytest.mark.parametrize(
    "settings",
    [
        lambda ids: {"repetition_penalty": 5.0, "no_repeat_ngram_size": 1, "encoder_repetition_penalty": 0.1},
        lambda ids: {"stop_strings": ["\n", "the"], "max_time": 1e-9, "max_length": 3, "token_healing": True},
        lambda ids: {"suppress_tokens": ids, "begin_suppress_tokens": ids, "bad_words_ids": [ids[:1]]},
        lambda ids: {"sequence_bias": [[[7], 50.0]], "forced_eos_token_id": 7, "guidance_scale": 3.0},
        lambda ids: {"do_sample": True, "temperature": 9.0, "min_p": 0.1, "num_beams": 3, "num_return_sequences": 2},
        lambda ids: {"penalty_alpha": 0.6, "top_k": 4, "exponential_decay_length_penalty": [1, 9.0]},
    ],
    ids=["penalties", "stops", "bans", "biases", "sampling", "search"],
)
def test_chat_and_eval_are_greedy(cli, plain, settings):
    folder, ids, expected = plain
    model, limit = configured(folder, settings(ids)), ("--max-new-tokens", TOKENS)
    assert cli("chat", model, "--prompt", ROW["messages"][0]["content"], *limit)[1].strip() == expected != ""
    assert cli("eval", model, "--data", write_rows("a.jsonl", [ROW]), "--predictions", "out.jsonl", *limit)[0] == 0
    assert json.loads(Path("out.jsonl").read_text())["prediction"] == expected


def test_an_adapter_is_greedy_and_its_saved_config_keeps_the_settings(cli, plain):
    settings = {"repetition_penalty": 5.0, "stop_strings": ["\n"]}
    train(configured(plain[0], settings), [ROW], {"train.hooks.report.max_new_tokens": TOKENS})
    [answer], expected = json.loads(Path("run/answers.json").read_text())["answers"], likeliest("run/model")[1]
    assert (answer["before"], answer["after"]) == (f"{plain[2]}…", f"{expected}…")
    assert settings.items() <= json.loads(Path("run/model/generation_config.json").read_text()).items()
