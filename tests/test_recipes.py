"""Each file in configs/ runs as it stands on a small model and data, without the faults of any script it replaces."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from head_support import NAMES, encoder, labelled, stock_pipeline
from image_support import picture_rows
from pair_support import feedback_rows, preference_rows
from peft import AutoPeftModelForSeq2SeqLM
from safetensors.torch import load_file
from support import LINEAR, chat, load, metrics, summary, textbook_loss, train, weight_gap, write_rows
from transformers import AutoTokenizer

import tunerhub
from tunerhub.testing import tiny_model, tiny_tokenizer

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent
MINIATURES = {folder.name: folder for folder in ROOT.glob("plugins/*/tests/data/*/")}
POEMS = [{"text1": "你好，世界！" * (1 + at % 3), "text2": "今天天气很好。" * (1 + at % 2)} for at in range(20)]
BAICHUAN_SCRIPT = (
    "--trainer text-generation-trainer --work_dir ./tmp --model {model} --train_dataset_name {data} "
    "--val_dataset_name {data} --train_split train --val_split test --src_txt text1 --tgt_txt text2 "
    "--sequence_length 128 --max_epochs 2 --per_device_train_batch_size 8 --per_device_eval_batch_size 32 "
    "--train_data_worker 0 --eval_data_worker 0 --optimizer AdamW --lr 2e-5 --lr_scheduler CosineAnnealingLR "
    "--eval_strategy by_epoch --bf16 1 --use_lora 1 --use_model_config 1 --eval_metrics ppl --T_max 1 "
    "--save_strategy no --save_best true --metric_for_best_model ppl --metric_rule_for_best_model min --device_map auto"
)


@pytest.fixture
def recipe(cli):
    """Train into run/, and return the examples as `preview --json` shows them."""

    def run(name, model, data, *nodes, work_dir="run"):
        arguments = [ROOT / "configs" / f"{name}.yaml", "--model", model, "--data", data]
        arguments += [f"--cfg={node}" for node in ("train.hooks.report.max_new_tokens=4", *nodes)]
        for command in (["train", "--work-dir", work_dir], ["preview", "--json"]):
            status, out, err = cli(*command, *arguments)
            assert status == 0, err
        return [json.loads(line) for line in out.splitlines()]

    return run


def trained(example):
    return [label for label in example["labels"] if label != -100]


def adapter(work_dir="run"):
    config = json.loads(Path(work_dir, "model", "adapter_config.json").read_text())
    return config["r"], config["lora_alpha"], config["lora_dropout"], sorted(config["target_modules"])


def splits(folder, **rows):
    Path(folder).mkdir()
    for split, some in rows.items():
        Path(folder, f"{split}.json").write_text(json.dumps(some))
    return folder


@pytest.mark.parametrize(("name", "is_quantised"), [("lora", False), ("qlora", True)])
def test_lora_and_qlora(recipe, llama, chats, name, is_quantised):
    recipe(name, llama, write_rows("chats.jsonl", chats), "train.hooks.report=null")
    assert adapter() == (16, 32, 0.0, sorted(LINEAR))
    first, second = metrics()
    assert first["lr"] == 2e-4 and second["loss"] < first["loss"]
    assert summary()["model_step"] == min(metrics(key="eval_loss"), key=lambda row: row["eval_loss"])["step"]
    assert getattr(tunerhub.load_model("run")[0], "is_loaded_in_4bit", False) == is_quantised


def test_dpo_goes_on_from_a_supervised_run(recipe, llama, chats):
    train(llama, chats, {"tuner.rank": 4}, work_dir="sft")
    examples = recipe("dpo", "sft", write_rows("pairs.jsonl", preference_rows(9)), "train.hooks.report=null")
    assert all("rejected_labels" in example for example in examples)
    [step] = metrics()
    assert (step["loss"], step["lr"]) == pytest.approx((math.log(2), 1e-5))
    assert "eval_reward_accuracy" in summary()["metrics"]
    assert 0 < weight_gap(load("run/model"), load("sft/model")) < 2e-5


def test_classify(recipe):
    examples = recipe("classify", encoder("base"), write_rows("rows.jsonl", labelled(20)), "train.hooks.report=null")
    assert {example["label"] for example in examples} == {0, 1, 2} and "eval_f1" in summary()["metrics"]
    assert (
        stock_pipeline("run/model")("the fox")[0]["label"] in NAMES
        and not Path("run/model/adapter_config.json").exists()
    )


def test_reward(recipe, llama):
    examples = recipe("reward", llama, write_rows("pairs.jsonl", preference_rows(9)))
    assert all(example.keys() == {"input_ids", "rejected_input_ids"} for example in examples)
    assert metrics()[0]["lr"] == 1e-4 and "eval_reward_accuracy" in summary()["metrics"]


def test_kto(recipe, llama):
    examples = recipe("kto", llama, write_rows("feedback.jsonl", feedback_rows(9)))
    assert {example["extras"]["desirable"] for example in examples} == {True, False}
    [step] = metrics()
    assert (step["loss"], step["lr"]) == pytest.approx((0.5, 1e-5), rel=1e-5)


def test_images(recipe, seeing):
    examples = recipe("images", seeing("smolvlm"), write_rows("pictures.jsonl", picture_rows()))
    assert any("images" in example for example in examples) and math.isfinite(summary()["metrics"]["eval_loss"])
    assert not any("vision" in name for name in load_file("run/model/adapter_model.safetensors"))


def test_grpo(recipe, llama):
    rows = [{"question": f"What is one and {number}?", "answer": f"So. #### {number + 1}"} for number in range(4)]
    examples = recipe("grpo", llama, write_rows("sums.jsonl", rows), "trainer.max_new_tokens=4")
    assert [example["rewards"] for example in examples] == [{"math": 1.0}] * 3
    [step] = metrics()
    assert step["lr"] == 5e-5 and step["math"] == step["reward"] and "eval_math" in summary()["metrics"]


def test_distill(recipe, llama, chats):
    teacher = f"trainer.teacher={tiny_model('teacher', seed=1)}"
    recipe("distill", llama, write_rows("chats.jsonl", chats), teacher, "train.max_epochs=2", "train.hooks.report=null")
    first, second = metrics()
    assert first["lr"] == 2e-4 and 0 < second["loss"] < first["loss"]


def test_chatglm_lora_int8(recipe):
    base = MINIATURES["chatglm-6b"]
    tokenizer = tunerhub.load_model(base)[1]
    pairs = [("Who is he?", "The first citizen"), ("你好", "Good day, all of you"), ("Speak, speak, and speak", "No")]
    rows = [{"input_ids": tokenizer.encode(*pair), "seq_len": len(tokenizer.encode(pair[0]))} for pair in pairs]
    Dataset.from_list(rows).save_to_disk("alpaca")
    examples = recipe("chatglm-lora-int8", base, "alpaca", "train.max_epochs=2")
    assert len({len(row["input_ids"]) for row in rows}) == 3
    assert [tokenizer.decode(trained(one)) for one in examples] == [f"{answer}<eop>" for _, answer in pairs]
    assert summary()["target_tokens"] == 2 * sum(len(row["input_ids"]) - row["seq_len"] for row in rows)
    assert adapter() == (8, 32, 0.1, ["query_key_value"])
    saved = load_file("run/model/adapter_model.safetensors")
    assert all(".query_key_value.lora_" in key and one.any() for key, one in saved.items())

    model = tunerhub.load_model("run")[0]
    assert model.transformer.layers[0].attention.query_key_value.base_layer.weight.dtype == torch.int8
    torch.save({key: one for key, one in model.named_parameters() if one.requires_grad}, "chatglm-lora.pt")
    recipe(
        "chatglm-lora-int8",
        base,
        "alpaca",
        "tuner.init_from=chatglm-lora.pt",
        "train.optimizer.lr=1e-12",
        work_dir="on",
    )
    torch.testing.assert_close(load_file("on/model/adapter_model.safetensors"), saved, atol=1e-9, rtol=0)


@pytest.mark.parametrize("tuner", ["qlora", "lora", "full"])
def test_minicpm_qlora_chat(recipe, tuner):
    rows = [chat("Who is he?", "Good day", "你好", "the end", system="Be brief."), chat("Speak", "No")]
    data = splits("advertise", train=rows, dev=[chat("Who?", "The citizen")])
    examples = recipe("minicpm-qlora-chat", MINIATURES["minicpm-2b"], data, f"tuner.type={tuner}")
    tokenizer = tunerhub.load_model("run")[1]
    assert (
        tokenizer.decode(examples[0]["input_ids"])
        == "<s> Be brief.<用户>Who is he?<AI>Good day<用户>你好<AI>the end</s>"
    )
    assert tokenizer.decode(trained(examples[0])) == "Good day</s>the end</s>"
    assert summary()["computed_tokens"] < summary()["tokens"] == sum(len(one["input_ids"]) for one in examples)
    assert len(metrics(key="eval_loss")) == 1
    assert tuner == "full" or adapter() == (8, 32, 0.1, ["q_proj", "v_proj"])


def test_seq2seq_lora_alpaca(recipe):
    tokenizer = tiny_tokenizer(["[_S_]", "<SPAN#0>"], "</s>", pad_token="</s>", bos_token="<s>", chat_template=None)
    base = tiny_model("base", "t5gemma", tokenizer)
    rows = [{"instruction": "Tell me", "input": "a story" * (at % 2), "output": "the fox"} for at in range(38)]
    rows += [{"instruction": "one", "input": "", "output": "the" + " fox" * 200}]
    examples = recipe("seq2seq-lora-alpaca", base, write_rows("alpaca.jsonl", rows))
    shown = [
        tokenizer.decode(ids)
        for ids in (examples[1]["input_ids"], examples[1]["decoder_input_ids"], trained(examples[1]))
    ]
    assert shown == ["[_S_]Tell me\n\na story<SPAN#0>", "<s><SPAN#0>the fox", "the fox</s>"]
    assert len(examples[-1]["decoder_input_ids"]) <= 128
    assert len(trained(examples[-1])) >= 126
    assert tokenizer.eos_token_id not in examples[-1]["labels"]
    assert [row["lr"] for row in metrics()] == [2e-4] * 20
    assert tunerhub.load_config("run/config.yaml").train.device == "auto"
    assert adapter() == (16, 32, 0.05, ["k_proj", "o_proj", "q_proj", "v_proj"])
    model = AutoPeftModelForSeq2SeqLM.from_pretrained("run/model")
    assert all(one.any() for name, one in model.named_parameters() if "lora_B" in name)


@pytest.fixture
def baichuan():
    """With a bundle, and with spare embedding rows, as a padded vocabulary has."""
    folder = Path(shutil.copytree(MINIATURES["baichuan-7b"], "baichuan"))
    (folder / "configuration.json").write_text('{"task": "text-generation", "pipeline": {"type": "Baichuan-7B-pipe"}}')
    weights, config = torch.load(folder / "pytorch_model.bin"), json.loads((folder / "config.json").read_text())
    for key in ("model.embed_tokens.weight", "lm_head.weight"):
        weights[key] = torch.cat([weights[key], torch.zeros(8, 48)])
    torch.save(weights, folder / "pytorch_model.bin")
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": 456}))
    return folder


def check_baichuan_run(work_dir):
    assert adapter(work_dir) == (32, 32, 0.05, ["k_proj", "q_proj", "v_proj"])
    rates = [row["lr"] for row in metrics(work_dir)]
    assert (len(rates), rates[0]) == (6, 2e-5)
    assert rates == sorted(set(rates), reverse=True)
    evaluations = metrics(work_dir, "eval_perplexity")
    assert [row["step"] for row in evaluations] == [3, 6]
    assert summary(work_dir)["model_step"] == min(evaluations, key=lambda row: row["eval_perplexity"])["step"]
    assert json.loads(Path(work_dir, "model/configuration.json").read_text())["pipeline"] == {
        "type": "Baichuan-7B-pipe"
    }


def test_baichuan_lora_deepspeed(recipe, baichuan):
    data = splits("poems", train=POEMS, test=[{"text1": "世界", "text2": "你好"}])
    examples = recipe("baichuan-lora-deepspeed", baichuan, data)
    check_baichuan_run("run")
    model, tokenizer = tunerhub.load_model("run")
    assert POEMS[0]["text1"] in tokenizer.decode(examples[0]["input_ids"]).partition(POEMS[0]["text2"])[0]
    assert tokenizer.decode(trained(examples[0])) == POEMS[0]["text2"] + "</s>"
    assert (tokenizer.pad_token, tokenizer.pad_token_id, len(model.lm_head.weight)) == ("[PAD]", 448, 456)
    own, saved = torch.load(baichuan / "pytorch_model.bin"), load_file("run/model/adapter_model.safetensors")
    for layer in ("model.embed_tokens", "lm_head"):
        [row] = saved[f"base_model.model.{layer}.token_adapter.trainable_tokens_delta"]
        start = own[f"{layer}.weight"][:448].bfloat16().float().mean(0).bfloat16().float()
        assert torch.allclose(row, start, atol=2e-4)
    assert (row - start).abs().max() > 2e-5  # The head's row has a gradient, though [PAD] is in no example.


def test_the_baichuan_scripts_command_line(cli, baichuan):
    data = splits("poems", train=POEMS, test=[{"text1": "世界", "text2": "你好"}])
    status, _, err = cli("train", *BAICHUAN_SCRIPT.format(model=baichuan, data=data).split())
    assert status == 0, err
    check_baichuan_run("tmp")


def test_sft_packing_merge(recipe):
    base = tiny_model("base", "gpt_neox", tiny_tokenizer(pad_token=None, chat_template=None))
    rows = [{"query_reference_response": f"{at} is the sum" + " of one" * (at % 5)} for at in range(120)]
    data = splits("tldr", train=rows, validation=rows[:-5:-1])
    examples = recipe("sft-packing-merge", base, data, "dataset.limit=100", "train.shuffle=false")
    model, tokenizer = load("run/model"), AutoTokenizer.from_pretrained("run/model")
    assert (summary()["examples"], summary()["path"]) == (100, "packed path")
    assert (tokenizer.pad_token, tokenizer.pad_token_id + 1) == (
        "<|padding|>",
        len(model.get_input_embeddings().weight),
    )
    assert all(trained(one).index(tokenizer.eos_token_id) == len(trained(one)) - 1 for one in examples)
    alone = [
        (ids := torch.tensor([tokenizer.encode(row["query_reference_response"] + "<|im_end|>")]), ids)
        for row in rows[-4:]
    ]
    assert textbook_loss(model, alone).item() == pytest.approx(summary()["metrics"]["eval_loss"], rel=1e-5)
