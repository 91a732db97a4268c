"""Classifiers and reward models against a textbook loop on stock transformers."""

import copy
import json
from collections import Counter
from pathlib import Path

import pytest
import torch
from head_support import (
    NAMES,
    base,
    descend,
    encoder,
    labelled,
    like_the_adapter,
    opened,
    sides,
    stock_inputs,
    stock_logits,
    stock_targets,
    with_head,
)
from pair_support import preference_rows
from support import PLAIN_SGD, load, metrics, summary, train, write_rows
from torch.nn import functional
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import tunerhub
from tunerhub import UserError
from tunerhub.testing import tiny_model

SGD = PLAIN_SGD | {"train.optimizer.lr": 0.02, "train.max_epochs": 2}
FULL = {"tuner.type": "full"}


def assert_textbook(folder, rows, loss_of, probes, lora):
    """`loss_of` takes the model, its tokenizer and an update's rows."""
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    before = stock_logits(model, tokenizer, probes).detach()
    model = like_the_adapter(model, "run/model") if lora else model
    history = descend(model, rows, lambda update: loss_of(model, tokenizer, update))
    assert [(row["loss"], row["grad_norm"]) for row in metrics()] == [pytest.approx(step, rel=1e-5) for step in history]
    expected = stock_logits(model, tokenizer, probes)
    assert (expected - before).abs().max() > 0.01
    torch.testing.assert_close(stock_logits(*opened("run/model"), probes), expected, atol=1e-5, rtol=1e-5)


def stock_loss(problem):
    """The model's own, which is a mean over its labels, for one row at a time."""

    def loss_of(model, tokenizer, rows):
        targets = stock_targets(rows, problem)
        losses = [
            model(**stock_inputs(tokenizer, row), labels=label[None]).loss
            for row, label in zip(rows, targets, strict=True)
        ]
        return torch.stack(losses).mean()

    return loss_of


@pytest.mark.parametrize(
    ("kind", "problem", "form", "nodes", "path"),
    [
        ("llama", "single", "text", {}, "packed"),
        ("llama", "single", "chat", FULL | {"train.micro_batch_tokens": 40}, "packed"),
        ("llama", "multi", "pair", FULL | {"train.packing": "off"}, "plain"),
        ("llama", "number", "chat", {"train.gradient_checkpointing": True}, "packed"),
        ("gpt2", "single", "text", {}, "packed"),
        ("mistral", "multi", "text", {"train.packing": "off", "train.micro_batch_tokens": 1}, "plain"),
        ("bert", "single", "pair", FULL, "plain"),
        ("bert", "multi", "pair", {"train.micro_batch_tokens": 30}, "plain"),
        ("bert", "number", "text", FULL | {"train.gradient_checkpointing": True}, "plain"),
        ("modernbert", "single", "text", {}, "plain"),
        ("modernbert", "number", "pair", FULL | {"train.micro_batch_tokens": 1}, "plain"),
        ("roberta", "single", "pair", {}, "plain"),
        ("distilbert", "multi", "text", {}, "plain"),
        ("deberta-v2", "single", "text", {}, "plain"),
    ],
)
def test_a_classifier_learns_as_in_the_textbook(kind, problem, form, nodes, path):
    folder, rows = with_head("base", kind, problem), labelled(10, problem, form)
    train(folder, rows, SGD, nodes)
    assert summary()["path"] == f"{path} path"
    assert_textbook(folder, rows, stock_loss(problem), rows, lora="tuner.type" not in nodes)


def test_threads_and_a_prefix_that_is_computed_apart_change_nothing(divided):
    rows = [row | {"text": f"Tell me a story about the fox. {row['text']}"} for row in labelled(8)]
    train(with_head("base", "llama"), rows, SGD)
    assert all(plan.prefix and len(plan.queues) == 2 for plan in divided)
    assert_textbook("base", rows, stock_loss("single"), rows, lora=True)


@pytest.mark.parametrize("problem", ["single", "multi"])
@pytest.mark.parametrize("given", ["balanced", {"lost card": 3.5}])
def test_class_weights_are_torchs_and_leave_the_validation_loss_alone(problem, given):
    folder, rows, val = with_head("base", "bert", problem), labelled(11, problem), labelled(5, problem, seed=7)
    result = train(folder, rows, SGD, FULL, {"trainer.class_weights": given, "train.micro_batch_tokens": 24}, val=val)
    counts = Counter(name for row in rows for name in NAMES if name in row["label"])
    balanced = {name: 11 / 3 / count if problem == "single" else (11 - count) / count for name, count in counts.items()}
    weights = torch.tensor([(balanced if given == "balanced" else given).get(name, 1.0) for name in NAMES])

    def loss_of(model, tokenizer, update):
        logits, targets = stock_logits(model, tokenizer, update), stock_targets(update, problem)
        if problem == "single":
            return functional.cross_entropy(logits, targets, weight=weights)
        return functional.binary_cross_entropy_with_logits(logits, targets, pos_weight=weights)

    assert_textbook(folder, rows, loss_of, rows, lora=False)
    assert result.summary["audit"]["val_examples"] == 5
    assert result.metrics["eval_loss"] == pytest.approx(stock_loss(problem)(*opened("run/model"), val).item(), rel=1e-5)


def reward_loss(model, tokenizer, rows):
    chosen, rejected = stock_logits(model, tokenizer, [side for row in rows for side in sides(row)]).view(-1, 2).T
    return -torch.log(torch.sigmoid(chosen - rejected)).mean()


@pytest.mark.parametrize("nodes", [{}, FULL | {"train.micro_batch_tokens": 1}, {"train.packing": "off"}])
def test_a_reward_model_learns_as_in_the_textbook(nodes):
    folder, rows = with_head("base", "llama", "number"), preference_rows(7)
    train(folder, rows, SGD, nodes)
    assert_textbook(folder, rows, reward_loss, [side for row in rows for side in sides(row)], "tuner.type" not in nodes)


def test_a_reward_model_computes_a_pairs_prompt_once(llama):
    row = {"prompt": "Tell me a story about the fox.", "chosen": "yes", "rejected": "no"}
    train(llama, [row], {"trainer.type": "reward"})
    tokenizer = AutoTokenizer.from_pretrained(llama)
    asked = [{"role": "user", "content": row["prompt"]}]
    prompt = len(tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"])
    assert summary()["computed_tokens"] == summary()["tokens"] - prompt


@pytest.mark.parametrize("kind", ["llama", "bert", "modernbert"])
@pytest.mark.parametrize("tuner", ["lora", "full", "freeze"])
def test_a_new_head_trains_whole_from_the_seed_and_the_rest_is_the_bases(kind, tuner):
    folder = base("base", kind)
    nodes = SGD | {"model.name": str(folder), "tuner.type": tuner, "train.work_dir": "run"}
    starts = []
    for seed in (1, 42, 42):
        torch.manual_seed(len(starts))
        training = tunerhub.build_trainer(nodes | {"train.seed": seed}, train_dataset=labelled(8))
        starts.append(copy.deepcopy(dict(training.model.named_parameters())))
    [name] = [name for name, weight in starts[0].items() if weight.shape == (3, 32) and weight.requires_grad]
    assert torch.equal(starts[1][name], starts[2][name]) and not torch.equal(starts[0][name], starts[1][name])
    training.train()
    assert not torch.equal(dict(training.model.named_parameters())[name], starts[2][name])
    model, tokenizer = opened("run/model")
    assert model.config.id2label == dict(enumerate(NAMES)) and len(tokenizer) == len(
        AutoTokenizer.from_pretrained(folder)
    )


@pytest.mark.parametrize(
    ("kind", "trainer", "tuner"),
    [("bert", "classify", "full"), ("llama", "classify", "lora"), ("llama", "reward", "lora")],
)
def test_a_resume_gives_the_same_bits(kind, trainer, tuner):
    folder = encoder("base", hidden_dropout_prob=0.1) if kind == "bert" else base("base", kind)
    rows = labelled(9) if trainer == "classify" else preference_rows(9)
    nodes = {"trainer.type": trainer, "tuner.type": tuner, "train.batch_size": 4, "train.lr_scheduler.type": "constant"}
    nodes |= {"train.warmup_steps": 0} | ({"trainer.class_weights": "balanced"} if trainer == "classify" else {})
    train(folder, rows, nodes, {"train.max_steps": 5}, work_dir="whole")
    for steps in (2, 5):
        train(folder, rows, nodes, {"train.max_steps": steps}, resume=True)
    [first], [second] = (list(Path(name, "model").glob("*.safetensors")) for name in ("whole", "run"))
    assert first.read_bytes() == second.read_bytes()


def id2label(work_dir="run"):
    return list(opened(f"{work_dir}/model")[0].config.id2label.values())


def test_a_head_that_names_the_labels_keeps_its_order_and_any_other_is_replaced(capsys):
    still = SGD | FULL | {"train.optimizer.lr": 1e-12}
    folder, rows = with_head("base", "bert", names=NAMES[::-1]), labelled(8)
    before = stock_logits(*opened(folder), rows)
    train(folder, [row for row in rows if row["label"] != "Billing"], still)
    assert id2label() == NAMES[::-1]
    torch.testing.assert_close(stock_logits(*opened("run/model"), rows), before)

    train(folder, [row | {"label": row["label"].upper()} for row in rows], still, work_dir="other")
    assert id2label("other") == sorted(map(str.upper, NAMES)) and "so it gets a new one" in capsys.readouterr().err
    assert (stock_logits(*opened("other/model"), rows) - before).abs().max() > 0.1


def test_whole_numbers_are_classes_in_their_own_order():
    rows = [row | {"label": number} for number, row in enumerate(labelled(12))]
    train(encoder("base"), rows, FULL)
    assert id2label() == list(map(str, range(12)))


@pytest.mark.parametrize("given", [[10, 2, 2, "11"], [[10, 2], [], [0], [2]], [7] * 4])
def test_with_num_labels_each_number_is_that_output_whichever_the_data_has(given):
    folder = with_head("base", "bert", names=[f"LABEL_{number}" for number in range(12)])
    rows = [row | {"label": label} for row, label in zip(labelled(4), given, strict=True)]
    train(folder, rows, SGD, FULL, {"trainer.type": "classify", "trainer.num_labels": 12})
    assert id2label() == list(map(str, range(12)))

    def loss_of(model, tokenizer, update):
        logits = stock_logits(model, tokenizer, update)
        if isinstance(given[0], list):
            targets = torch.tensor([[float(number in label) for number in range(12)] for label in given])
            return functional.binary_cross_entropy_with_logits(logits, targets)
        return functional.cross_entropy(logits, torch.tensor(list(map(int, given))))

    assert_textbook(folder, rows, loss_of, rows, lora=False)


def test_one_label_is_regression_even_for_whole_numbers():
    rows = [row | {"label": number % 2} for number, row in enumerate(labelled(4))]
    train(encoder("base"), rows, FULL, {"trainer.type": "classify", "trainer.num_labels": 1})
    assert opened("run/model")[0].config.problem_type == "regression"


@pytest.mark.parametrize(
    ("label", "options", "message"),
    [
        *((label, {}, r"line 2: the label is .* the numbers 0 to 2") for label in (3, -1, 0.5, "yes", [0, 3])),
        (1, {"problem": "regression"}, "num_labels is 3, but the problem is regression"),
        (0, {"problem": "multi_label", "num_labels": 1}, "num_labels is 1, but the problem is multi_label"),
    ],
)
def test_num_labels_refuses_any_other_label(llama, label, options, message):
    data = write_rows("a.jsonl", [{"text": "one", "label": 0}, {"text": "two", "label": label}])
    with pytest.raises(UserError, match=message):
        train(llama, data, {"trainer": {"type": "classify", "num_labels": 3} | options})


def test_num_labels_holds_for_the_validation_rows_too(llama):
    nodes = {"trainer": {"type": "classify", "num_labels": 3}}
    val = write_rows("val.jsonl", [{"text": "two", "label": 2}, {"text": "three", "label": 3}])
    with pytest.raises(UserError, match=r"val\.jsonl, line 2: the label is"):
        train(llama, [{"text": "one", "label": 0}], nodes, val=val)


def test_an_adapter_goes_on_with_its_labels_and_refuses_others(llama):
    rows = labelled(8)
    train(llama, rows, SGD, work_dir="first")
    train("first", rows, SGD, {"train.optimizer.lr": 1e-12})
    torch.testing.assert_close(stock_logits(*opened("run/model"), rows), stock_logits(*opened("first/model"), rows))
    with pytest.raises(UserError, match="whose head is for other labels"):
        train("first", [row | {"label": row["label"] + "!"} for row in rows], work_dir="other")


def test_a_reward_model_goes_on_from_the_adapter_of_a_supervised_run(chats):
    folder = tiny_model("base", tie_word_embeddings=False)
    added = {"preprocessor.plugins.special_tokens.train": ["<|im_end|>"], "train.optimizer.lr": 0.1}
    train(folder, chats, SGD, added, work_dir="sft")
    train("sft", preference_rows(4), SGD, {"trainer.type": "reward", "train.optimizer.lr": 1e-12})
    model, tokenizer = tunerhub.load_model("run")
    ids = tokenizer.apply_chat_template(chats[0]["messages"], return_tensors="pt")
    states = [
        each(**ids, output_hidden_states=True).hidden_states[-1] for each in (model, load("sft/model"), load(folder))
    ]
    assert torch.allclose(states[0], states[1], atol=1e-5) and not torch.allclose(states[0], states[2], atol=1e-2)


def test_a_model_that_is_passed_as_an_object_keeps_its_head():
    folder, rows = encoder("base"), labelled(8)
    model = AutoModelForSequenceClassification.from_pretrained(folder, num_labels=3)
    tunerhub.train(model=model, tokenizer=str(folder), data=rows, work_dir="run", cfg=SGD | FULL)
    assert model.config.id2label == dict(enumerate(NAMES))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    torch.testing.assert_close(stock_logits(*opened("run/model"), rows), stock_logits(model, tokenizer, rows))
    two = AutoModelForSequenceClassification.from_pretrained(folder)
    with pytest.raises(UserError, match="with num_labels=3"):
        tunerhub.train(model=two, tokenizer=str(folder), data=rows, work_dir="other", cfg=SGD | FULL)


@pytest.mark.parametrize(
    ("kind", "nodes", "message"),
    [
        ("bert", ["trainer.type=sft"], "but this is an encoder, which trainer.type=classify trains"),
        ("bert", ["trainer.type=reward"], "is for causal models only"),
        ("t5", ["trainer.type=classify"], "but this is a seq2seq model"),
        ("granite", [], "transformers has no sequence classifier for granite models"),
        ("bert", ["train.packing=on"], "it is an encoder"),
        ("bert", ["trainer.class_weights={Biling: 2}"], "which is no label. Did you mean 'Billing'?"),
        ("bert", ["dataset.val_size=2", "train.hooks.evaluation.metrics=[perplexity]"], "of a language model's tokens"),
        ("bert", ["dataset.val_size=2", "train.hooks.checkpoint.best=rmse"], "is for regression, not for single_label"),
        ("llama", ["preprocessor.plugins.special_tokens.pad_token=<new>"], "a token that its base already has"),
        ("llama", ["train.hooks.export.format=gguf"], "gguf is for models that write"),
    ],
)
def test_what_cannot_work_is_refused_by_name(cli, kind, nodes, message):
    data = write_rows("rows.jsonl", labelled(8))
    status, _, err = cli("train", "--model", base("base", kind), "--data", data, *(f"--cfg={node}" for node in nodes))
    assert status == 2 and message in err


def test_a_classifier_is_not_trained_to_write(cli, chats):
    arguments = ("--model", with_head("base", "llama"), "--data", write_rows("chats.jsonl", chats))
    status, _, err = cli("train", *arguments, "--cfg", "trainer.type=sft")
    assert status == 2 and "this one scores texts" in err


@pytest.mark.parametrize(("kind", "tuner"), [("bert", "full"), ("llama", "lora"), ("modernbert", "qlora")])
def test_plan_counts_the_weights_that_training_has(cli, kind, tuner):
    folder, data = base("base", kind), write_rows("rows.jsonl", labelled(8))
    status, out, err = cli(
        "plan", "--model", folder, "--data", data, "--json", "--cfg", f"tuner.type={tuner}", "train.device=cpu"
    )
    assert status == 0, err
    model = tunerhub.build_trainer({"model.name": str(folder), "dataset.train": data, "tuner.type": tuner}).model
    assert json.loads(out)["bytes"]["gradients"] == sum(
        each.nbytes for each in model.parameters() if each.requires_grad
    )
