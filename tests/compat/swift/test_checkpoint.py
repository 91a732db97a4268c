"""A checkpoint as ms-swift 4.6 saves it: peft's files and args.json, with no tokenizer."""

import json
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from support import LINEAR, chat, load, stock_answer, write_rows
from transformers import AutoTokenizer

import tunerhub

SYSTEM = "Tell me a story about ${the} fox."
QUESTION = "the sum of one?"


@pytest.fixture
def saved(llama):
    def save(**changes):
        torch.manual_seed(0)
        config = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=256, target_modules=LINEAR, init_lora_weights=False)
        get_peft_model(load(llama), config).save_pretrained("checkpoint-6")
        arguments = {"model": str(llama), "template": "chatml", "system": SYSTEM, "use_chat_template": True}
        arguments |= {"task_type": "causal_lm", "quant_method": None, "bnb_4bit_quant_type": "nf4", "use_hf": False}
        Path("checkpoint-6/args.json").write_text(json.dumps(arguments | changes))
        return str(Path("checkpoint-6").absolute())

    return save


def answer(cli, model, *flags):
    status, out, err = cli("chat", model, "--prompt", QUESTION, "--max-new-tokens", 8, *flags)
    assert status == 0, err
    return out.removesuffix("\n")


def continued(folder, llama, text):
    tokenizer = AutoTokenizer.from_pretrained(llama)
    inputs = tokenizer(text, add_special_tokens=False, return_tensors="pt")
    output = load(folder).generate(**inputs, max_new_tokens=8, do_sample=False)
    return tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def test_chat_and_an_export_have_the_system_prompt_of_training(cli, saved, llama):
    folder, tokenizer = saved(), AutoTokenizer.from_pretrained(llama)
    with_it, without = (
        stock_answer(load(folder), tokenizer, chat(QUESTION, system=system)["messages"], 8) for system in (SYSTEM, None)
    )
    assert answer(cli, folder) == with_it != without == answer(cli, folder, "--cfg", "model.use_config=false")
    assert cli("export", folder, "--to", "merged", "--merge")[0] == 0
    assert (
        stock_answer(load("merged"), AutoTokenizer.from_pretrained("merged"), chat(QUESTION)["messages"], 8) == with_it
    )


@pytest.mark.parametrize(
    ("changes", "prompt"),
    [
        (
            {"template": "default", "system": None},
            f"You are a helpful assistant.\n\n### Human:\n{QUESTION}\n\n### Assistant:\n",
        ),
        ({"use_chat_template": False}, QUESTION),
    ],
)
def test_the_template_is_that_of_training(cli, saved, llama, changes, prompt):
    folder = saved(**changes)
    assert answer(cli, folder) == continued(folder, llama, prompt)


def test_the_base_is_found_where_the_cache_of_training_is_gone(cli, saved):
    folder = saved()
    before, config = answer(cli, folder), Path(folder, "adapter_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": "/gone/hub/models/a/b"}))
    assert answer(cli, folder) == before
    Path(folder, "args.json").write_text(json.dumps({"model": "a/b", "template": "chatml", "system": None}))
    assert "'modelscope://a/b'" in cli("chat", folder)[2]


def test_a_base_that_was_quantised_is_so_again(saved):
    tuner = tunerhub.load_config(cfg={"model.name": saved(quant_method="bnb", quant_bits=8)})["tuner"]
    assert (tuner["type"], tuner["bits"], tuner["rank"]) == ("qlora", 8, 8)


@pytest.mark.parametrize(
    ("changes", "warning"),
    [
        ({"template": "llama3"}, "'llama3' is not the model's own"),
        ({"external_plugins": ["evil.py"]}, "external_plugins = ['evil.py'] is not used"),
        ({"new_special_tokens": ["<a>"]}, "no tokenizer that holds them"),
    ],
)
def test_what_cannot_be_honoured_is_named(cli, saved, changes, warning):
    assert warning in cli("config", "--model", saved(**changes))[2]


def test_the_file_cannot_name_another_file_or_be_another_tools(saved):
    Path("secret.txt").write_text("{{ secret }}")
    preprocessor = tunerhub.load_config(cfg={"model.name": saved(system="secret.txt", template="secret.txt")})[
        "preprocessor"
    ]
    assert (preprocessor["system"], preprocessor["chat_template"]) == ("secret.txt", None)
    Path("checkpoint-6/args.json").write_text('{"system": "linux"}')
    assert tunerhub.load_config(cfg={"model.name": "checkpoint-6"})["preprocessor"]["system"] is None


def test_an_adapter_is_trained_further_but_not_resumed(swift, refused, saved, llama):
    folder = saved()
    Path(folder, "trainer_state.json").write_text("{}")
    line = f"sft --model {llama} --dataset {write_rows('rows.jsonl', [chat('a', 'b')])} --max_steps 1 --report_to none"
    assert "is ms-swift's own" in refused(f"{line} --resume_from_checkpoint {folder}")
    swift(
        f"{line} --adapters {folder} --lora_rank 4 --output_dir run --add_version false --cfg train.hooks.report=null"
    )
    config = tunerhub.load_config("run/config.yaml")
    assert (config["tuner"]["rank"], config["tuner"]["alpha"], config["preprocessor"]["system"]) == (8, 256, None)
