"""What tests share: small data, and a textbook training loop on stock transformers that uses none of tunerhub."""

import copy
import json
import random
from pathlib import Path

import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import tunerhub
from tunerhub.build.builder import Builder
from tunerhub.build.facts import Objects
from tunerhub.build.job import configure
from tunerhub.build.peek import peek
from tunerhub.compat.modelscope.translation import translate
from tunerhub.config.layers import from_python
from tunerhub.config.merge import merge
from tunerhub.testing import tiny_tokenizer

WORDS = "the quick brown fox lazy dog sum of one two three story about you well thank answer 42 ça 猫".split()  # noqa: SIM905
LINEAR = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
NO_REPORT = {"train.hooks.report": None}
SHORT_REPORT = {"train.hooks.report": {"max_new_tokens": 4}}
PLAIN_SGD = NO_REPORT | {
    "train.optimizer": {"type": "sgd", "lr": 0.1},
    "train.lr_scheduler.type": "constant",
    "train.warmup_steps": 0,
    "train.max_grad_norm": None,
    "train.shuffle": False,
    "train.batch_size": 4,
}


def chat(*texts, system=None):
    turns = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    return {"messages": ([{"role": "system", "content": system}] if system else []) + turns}


def conversations(count, seed=0):
    """Rows of very different lengths, some with several turns, a shared system prompt, or the same question."""
    rng = random.Random(seed)

    def words(most):
        return " ".join(rng.choices(WORDS, k=rng.randint(1, most)))

    rows = []
    for number in range(count):
        texts = [words(most) for _ in range(rng.choice((1, 1, 2))) for most in (6, rng.choice((2, 16)))]
        if number % 4 == 2:
            texts[0] = rows[-1]["messages"][-2]["content"]
        rows.append(chat(*texts, system="Tell me a story about the fox." if number % 3 else None))
    return rows


def behind_one_prefix(rows):
    system = {"role": "system", "content": "Tell me a story about the fox. " * 3}
    return [{"messages": [system, *(one for one in row["messages"] if one["role"] != "system")]} for row in rows]


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return str(path)


def train(model, data, *settings, work_dir="run", resume=False, val=None):
    """Without a report, whose charts take longer than a tiny run, unless the settings ask for one."""
    cfg = {node: value for one in (NO_REPORT, *settings) for node, value in one.items()}
    return tunerhub.train(model=model, data=data, val_data=val, work_dir=work_dir, cfg=cfg, resume=resume)


def prepared(model, data, cfg=None, tokenizer=None):
    """The encoded data of a run, with no weights loaded."""
    in_memory = isinstance(data, list) and not all(isinstance(one, str) or "name" in one for one in data)
    nodes = {"model.name": model, **({} if in_memory or data is None else {"dataset.train": data}), **(cfg or {})}
    objects = Objects(tokenizer=tokenizer, train_rows=data if in_memory else None)
    return Builder(configure(peek([from_python("cfg", nodes)]), objects)).training_data()


def merged_alone(layers):
    """Without a model's layers beneath."""
    translated = translate(layers, ranks=1)
    return merge(translated.layers, translated.refused)


def pairs(examples):
    return [(example.input_ids.tolist(), example.labels.tolist()) for example in examples]


def trained_runs(example, tokenizer):
    """The text of each unbroken run of labels."""
    runs = [[]]
    for label in example.labels.tolist():
        runs[-1].append(label) if label != -100 else runs.append([])
    return [tokenizer.decode(run) for run in runs if run]


def metrics(work_dir="run", key="loss"):
    rows = map(json.loads, Path(work_dir, "metrics.jsonl").read_text().splitlines())
    return [row for row in rows if key in row]


def summary(work_dir="run"):
    return json.loads(Path(work_dir, "summary.json").read_text())


def load(folder):
    auto = AutoPeftModelForCausalLM if Path(folder, "adapter_config.json").exists() else AutoModelForCausalLM
    return auto.from_pretrained(str(folder)).eval()


def unrepacked(model):
    """On CPUs with AVX-512's bf16, stock 4-bit layers would infer in bf16, and fail if they are tiny."""
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False
    return model


def weight_gap(first, second):
    first, second = first.state_dict(), second.state_dict()
    assert first.keys() == second.keys()
    return max(float((first[name].float() - second[name].float()).abs().max()) for name in first)


def textbook_example(tokenizer, row):
    """For ChatML: the answer and its <|im_end|> have loss."""
    messages = row["messages"]

    def encode(turns, prompt=False):
        return tokenizer.apply_chat_template(turns, add_generation_prompt=prompt)["input_ids"]

    ids = encode(messages)
    labels = [-100] * len(ids)
    for at, message in enumerate(messages):
        if message["role"] == "assistant":
            start, end = len(encode(messages[:at], prompt=True)), len(encode(messages[: at + 1])) - 1
            labels[start:end] = ids[start:end]
    return torch.tensor([ids]), torch.tensor([labels])


def textbook_loss(model, examples):
    """The mean over the target tokens, from one unpadded example at a time."""
    total = 0
    for ids, labels in examples:
        logits = model(input_ids=ids, use_cache=False).logits
        total = total + torch.nn.functional.cross_entropy(logits[0, :-1].float(), labels[0, 1:], reduction="sum")
    return total / sum(int((labels[0, 1:] != -100).sum()) for _, labels in examples)


def textbook(folder, rows, epochs=1, batch_size=4, lora=False, model=None, tokenizer=None, optimizer=None, clip=None):
    """The trained model, and each step's loss and gradient norm."""
    tokenizer = tokenizer or AutoTokenizer.from_pretrained(folder)
    model = model or AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    if lora:
        torch.manual_seed(42)
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules=LINEAR))
    weights = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = optimizer(weights) if optimizer else torch.optim.SGD(weights, lr=0.1)
    examples, history = [textbook_example(tokenizer, row) for row in rows], []
    model.train()
    for start in list(range(0, len(rows), batch_size)) * epochs:
        loss = textbook_loss(model, examples[start : start + batch_size])
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(weights, clip or float("inf"))
        optimizer.step()
        optimizer.zero_grad()
        history.append((loss.item(), norm.item()))
    return model.eval(), history


def stock_answer(model, tokenizer, messages, tokens):
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=tokens, do_sample=False)
    return tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def beside_the_textbook(make_model, rows, *settings, tuner="lora"):
    """Trains one model object, and another by the textbook. Returns the trainer and the largest gap in a weight."""
    cfg = {node: value for one in (PLAIN_SGD, {"tuner": tuner}, *settings) for node, value in one.items()}
    tokenizer = tiny_tokenizer()
    trainer = tunerhub.build_trainer(cfg, model=make_model(), tokenizer=tokenizer, train_dataset=rows)
    stock = make_model()
    if tuner == "lora":
        stock = get_peft_model(stock, copy.deepcopy(trainer.model.peft_config["default"]))
        stock.load_state_dict(trainer.model.state_dict())
    before = copy.deepcopy(stock)
    trainer.train()
    textbook(None, rows, model=stock, tokenizer=tokenizer)
    assert weight_gap(before, stock) > 1e-3
    return trainer, weight_gap(trainer.model.cpu(), stock)
