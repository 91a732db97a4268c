import json
import math

import pytest
import torch
import tracing
from launching import ON_RANKS
from sampled_support import (
    all_log_probs,
    prompt_ids,
    prompts,
    stock,
    stock_sample,
    talkative_model,
    textbook_divergence,
)
from support import (
    PLAIN_SGD,
    behind_one_prefix,
    chat,
    conversations,
    load,
    metrics,
    summary,
    textbook_example,
    textbook_loss,
    train,
    weight_gap,
    write_rows,
)
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import tunerhub
from tunerhub.build.builder import Builder
from tunerhub.forward import head
from tunerhub.testing import tiny_model, tiny_tokenizer

ROWS = conversations(8)
PROMPTS = [{"system": row["system"], "question": row["question"]} for row in prompts(8)]
WIDER = {"hidden_size": 64, "intermediate_size": 64, "seed": 1}


@pytest.fixture(scope="module")
def student(tmp_path_factory):
    return talkative_model(tmp_path_factory.mktemp("student"))


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("teacher"), **WIDER)


def distill(teacher, **options):
    return {"trainer": {"type": "distill", "teacher": str(teacher), "max_new_tokens": 8} | options}


def mean_divergence(student, teacher, examples, kind="forward", temperature=1.0, width=None):
    total = count = 0
    for ids, labels in examples:
        trained = labels[0, 1:] != -100
        ours, theirs = (model(input_ids=ids, use_cache=False).logits[0, :-1][trained] for model in (student, teacher))
        ours, theirs = ((logits[:, :width] / temperature).log_softmax(1) for logits in (ours, theirs.detach()))
        total, count = total + textbook_divergence(ours, theirs, kind), count + len(ours)
    return total / count


def textbook(folder, teacher, lora=True, rows=ROWS, **options):
    model, tokenizer = stock(folder, lora), AutoTokenizer.from_pretrained(folder)
    optimizer = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], lr=0.1)
    losses = []
    for start in range(0, len(rows), 4):
        loss = mean_divergence(
            model, teacher, [textbook_example(tokenizer, row) for row in rows[start : start + 4]], **options
        )
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return model, losses


def assert_matches(result, expected, losses):
    assert [row["loss"] for row in metrics(result.work_dir)] == pytest.approx(losses, abs=1e-5)
    assert weight_gap(load(result.model_dir), expected) < 1e-5
    assert min(losses) > 0.01


@pytest.mark.parametrize(
    ("kind", "temperature", "nodes"),
    [
        ("forward", 1.0, {}),
        ("reverse", 2.0, {"train.micro_batch_tokens": 1}),
        ("jsd", 0.7, {"tuner.type": "full", "train.micro_batch_tokens": 64}),
        ("forward", 2.0, {"tuner.type": "full", "train.packing": "off"}),
        ("reverse", 1.0, {"train.gradient_checkpointing": True}),
    ],
)
def test_a_run_is_the_textbook_loop_on_stock_transformers(student, teacher, monkeypatch, kind, temperature, nodes):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 5000)
    result = train(student, ROWS, PLAIN_SGD, distill(teacher, divergence=kind, temperature=temperature), nodes)
    lora = "tuner.type" not in nodes
    assert_matches(result, *textbook(student, stock(teacher), lora, kind=kind, temperature=temperature))


def test_threads_and_a_prefix_that_is_computed_apart_give_the_same_weights(student, teacher, divided):
    rows = behind_one_prefix(ROWS)
    result = train(student, rows, PLAIN_SGD, distill(teacher))
    assert all(len(plan.queues) == 2 and plan.prefix for plan in divided)
    assert_matches(result, *textbook(student, stock(teacher), rows=rows))


@pytest.mark.parametrize("model_type", ["gemma2", "mamba"])
def test_a_teacher_takes_its_own_path_and_keeps_its_own_soft_cap(student, model_type):
    config = {"final_logit_softcapping": 1.0} if model_type == "gemma2" else {"state_size": 4}
    other = tiny_model("other", model_type, **config)
    result = train(student, ROWS, PLAIN_SGD, distill(other))
    eager = AutoModelForCausalLM.from_pretrained(other, attn_implementation="eager")
    assert_matches(result, *textbook(student, eager))


def test_vocabularies_that_are_padded_differently_are_compared_on_their_tokens():
    small, large = tiny_model("small", vocab_size=360), tiny_model("large", vocab_size=384, **WIDER)
    result = train(small, ROWS, PLAIN_SGD, distill(large))
    assert_matches(result, *textbook(small, stock(large), width=len(tiny_tokenizer())))


def test_a_sample_ends_at_padding_that_the_teacher_has_no_row_for(teacher):
    train(tiny_model("wide", vocab_size=640), PROMPTS, PLAIN_SGD, distill(teacher))
    assert all(row["completion_length"] < 4 and row["loss"] > 0 for row in metrics())


def test_a_teacher_with_too_few_positions_for_the_samples_is_refused(student):
    short = tiny_model("short", "gpt2", max_position_embeddings=64)
    with pytest.raises(tunerhub.UserError, match=r"trainer\.teacher = 'short': .* has no more positions"):
        train(student, [{"prompt": "one"}], distill(short, max_new_tokens=100))


def test_eval_refuses_a_teacher_whose_weights_have_changed(student, cli):
    train(student, ROWS, PLAIN_SGD, distill(tiny_model("teacher", seed=1)))
    tiny_model("teacher", seed=2)
    command = ["eval", "run", "--data", write_rows("val.jsonl", conversations(2, seed=1))]
    status, _, err = cli(*command)
    assert status == 2 and "has other weights than the teacher that the run had" in err
    assert cli(*command, "--cfg", "trainer.teacher=teacher")[0] == 0


def test_the_teacher_may_be_a_run_with_an_adapter(student, teacher):
    tuned = train(teacher, ROWS, PLAIN_SGD, work_dir="tuned")
    result = train(student, ROWS, PLAIN_SGD, distill("tuned"))
    assert_matches(result, *textbook(student, load(tuned.model_dir)))


def test_a_quantised_teacher_is_the_one_that_stock_transformers_quantises(student, teacher):
    result = train(student, ROWS, PLAIN_SGD, distill(teacher, teacher_bits=4))
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    quantised = AutoModelForCausalLM.from_pretrained(teacher, quantization_config=nf4, dtype=torch.float32)
    expected, losses = textbook(student, quantised.train())  # In eval mode it may repack its weights for bf16.
    assert_matches(result, expected, losses)
    assert abs(losses[0] - textbook(student, stock(teacher))[1][0]) > 1e-3


def on_own_samples(model, teacher, tokenizer, rows, seed, kind):
    total = count = 0
    for group, row in enumerate(rows):
        prompt = prompt_ids(tokenizer, row)
        ids = stock_sample(model, prompt, (*seed, group, 0), 8)
        theirs = all_log_probs(teacher, prompt, ids).detach()
        total, count = total + textbook_divergence(all_log_probs(model, prompt, ids), theirs, kind), count + len(ids)
    return total / count


@pytest.mark.parametrize("share", ["auto", 0.5])
def test_the_student_learns_on_its_own_samples(student, teacher, share):
    """All the time for prompts alone, and with answers in every second update."""
    rows = PROMPTS if share == "auto" else [row | {"answer": "the lazy dog"} for row in PROMPTS]
    nodes = distill(teacher, divergence="reverse", on_policy=share)
    result = train(student, rows, PLAIN_SGD, nodes)
    model, taught, tokenizer = stock(student, lora=True), stock(teacher), AutoTokenizer.from_pretrained(student)
    optimizer, losses = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], 0.1), []
    for step, some in enumerate((rows[:4], rows[4:]), 1):
        if share == "auto" or step == 2:
            loss = on_own_samples(model, taught, tokenizer, some, (42, step), "reverse")
        else:
            chats = [chat(row["question"], row["answer"], system=row["system"]) for row in some]
            loss = mean_divergence(model, taught, [textbook_example(tokenizer, row) for row in chats], "reverse")
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert_matches(result, model, losses)
    assert ["completion_length" in row for row in metrics()] == [share == "auto", True]


def test_no_tensor_is_tokens_by_vocabulary(monkeypatch):
    small, large = (tiny_model(name, vocab_size=1001, seed=seed) for seed, name in enumerate(("small", "large")))
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 16 * 1001)
    cfg = PLAIN_SGD | distill(large, divergence="jsd") | {"train.work_dir": "run", "train.max_steps": 1}
    rows = [{"input_ids": list(range(first, first + 100))} for first in (5, 6, 7, 8)]
    training = tunerhub.build_trainer(cfg, model=small, train_dataset=rows)
    with tracing.Watch() as watch:
        training.train()
    rows_of_logits = {math.prod(shape) // 1001 for shape, _ in watch.made if shape[-1:] == (1001,)}
    assert summary()["target_tokens"] == 396 and max(rows_of_logits) == 8


def test_eval_gives_the_divergence_of_any_model_and_of_the_baseline(student, teacher, cli):
    held_out = conversations(3, seed=1)
    data, val = write_rows("rows.jsonl", ROWS), write_rows("val.jsonl", held_out)
    result = train(student, data, PLAIN_SGD, distill(teacher), val=val)
    examples = [textbook_example(AutoTokenizer.from_pretrained(student), row) for row in held_out]
    with torch.no_grad():
        before = mean_divergence(load(student), stock(teacher), examples).item()
        after = mean_divergence(load(result.model_dir), stock(teacher), examples).item()
        perplexity = textbook_loss(load(result.model_dir), examples).exp().item()
    assert after < before and result.metrics["eval_loss"] == pytest.approx(after, abs=1e-5)

    shown = json.loads(cli("eval", "run", "--baseline", "--json")[1])
    assert (shown["baseline"]["metrics"]["loss"], shown["metrics"]["loss"]) == pytest.approx((before, after), abs=1e-5)
    assert shown["metrics"]["perplexity"] == pytest.approx(perplexity, rel=1e-4)
    nodes = ["trainer.type=distill", f"trainer.teacher={teacher}"]
    shown = json.loads(cli("eval", student, "--data", val, "--json", "--cfg", *nodes)[1])
    assert shown["metrics"]["loss"] == pytest.approx(before, abs=1e-5)
    _, out, err = cli("eval", "run", "--json", "--metrics", "perplexity")
    assert list(json.loads(out)["metrics"]) == ["perplexity"] and "teacher:" not in err


def test_held_out_prompts_are_evaluated_on_the_students_samples(student, teacher):
    result = train(student, PROMPTS[:4], PLAIN_SGD, distill(teacher), val=PROMPTS[4:])
    tokenizer = AutoTokenizer.from_pretrained(student)
    with torch.no_grad():
        expected = on_own_samples(load(result.model_dir), stock(teacher), tokenizer, PROMPTS[4:], (0, 0), "forward")
    assert result.metrics["eval_loss"] == pytest.approx(expected.item(), abs=1e-5)


def test_a_run_resumes_to_the_same_bits_with_a_teacher_that_has_moved_but_not_with_another(student):
    teacher = tiny_model("teacher", **WIDER)
    rows = [row | {"answer": "the lazy dog"} for row in PROMPTS]
    nodes = distill(teacher, on_policy=0.5) | {"train.batch_size": 2, "tuner.dropout": 0.1}
    whole = train(student, rows, nodes, work_dir="whole")
    with pytest.raises(SystemExit):
        train(student, rows, nodes, {"train.hooks.stop": {"type": f"{ON_RANKS}:Mishap", "step": 1}})
    other = tiny_model("other", **WIDER | {"seed": 2})
    with pytest.raises(tunerhub.UserError, match=r"trainer\.teacher now gives other weights"):
        train(student, rows, nodes, {"trainer.teacher": str(other)}, resume=True)
    resumed = train(student, rows, nodes, {"trainer.teacher": str(teacher.rename("moved"))}, resume=True)
    weights = "adapter_model.safetensors"
    assert (resumed.model_dir / weights).read_bytes() == (whole.model_dir / weights).read_bytes()


def test_a_teacher_that_runs_out_of_memory_takes_smaller_passes(student, teacher):
    cfg = PLAIN_SGD | distill(teacher) | {"train.work_dir": "run"}
    training = tunerhub.build_trainer(cfg, model=student, train_dataset=ROWS)
    refused = []

    def check(norm, arguments):
        if arguments[0].shape[1] > 150:
            refused.append(True)
            raise torch.OutOfMemoryError("CUDA out of memory")

    training._run.executor.readout.teacher.executor.model.model.norm.register_forward_pre_hook(check)
    assert_matches(training.train(), *textbook(student, stock(teacher)))
    assert refused


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr(Builder, "load_model", None)


def test_a_teacher_with_another_tokenizer_is_refused_by_name(student, no_weights):
    tiny_model("foreign", tokenizer=tiny_tokenizer(["<|im_start|>", "<|im_end|>"], pad_token="<blank>"))
    message = "trainer.teacher = 'foreign' has another tokenizer .* is '<blank>' for the teacher and '<pad>' for the"
    with pytest.raises(tunerhub.UserError, match=message):
        train(student, ROWS, distill("foreign"))


@pytest.mark.parametrize(
    ("rows", "nodes", "message"),
    [
        (ROWS, {"preprocessor.plugins.special_tokens.add": ["<new>"]}, "missing for the teacher and '<new>'"),
        (ROWS, {"trainer.teacher": "./nowhere"}, "trainer.teacher = './nowhere'"),
        (PROMPTS, {"trainer.on_policy": 0.5}, "train_dataset, row 1 has none"),
        ([{"text": "the quick fox"}], {"trainer.on_policy": 1}, "every token of train_dataset, row 1 has loss"),
        ([{"prompt": "one", "complition": "two"}], {}, "row 1: .*complition"),
    ],
)
def test_what_cannot_work_is_refused_before_the_weights_load(student, teacher, no_weights, rows, nodes, message):
    with pytest.raises(tunerhub.UserError, match=message):
        train(student, rows, distill(teacher), nodes)


def test_a_teacher_must_be_named(student):
    with pytest.raises(tunerhub.UserError, match=r"trainer\.teacher must be set"):
        train(student, ROWS, {"trainer.type": "distill"})
