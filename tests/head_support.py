"""Tiny classifiers, labelled rows, and what stock transformers makes of them."""

import json
import random
from pathlib import Path

import torch
from peft import AutoPeftModelForSequenceClassification, LoraConfig, get_peft_model
from support import WORDS, conversations, unrepacked
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    BertTokenizer,
    pipeline,
)

from tunerhub.testing import tiny_model

NAMES = ["Billing", "lost card", "ça va"]
PROBLEMS = {"single": "single_label_classification", "multi": "multi_label_classification", "number": "regression"}
_SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.15}
_ENCODERS = {
    "bert": {"intermediate_size": 48, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    "roberta": {"intermediate_size": 48, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    "deberta-v2": {"intermediate_size": 48, "pooler_hidden_size": 32, "hidden_dropout_prob": 0.0}
    | {"attention_probs_dropout_prob": 0.0},
    "distilbert": {"hidden_dim": 48, "dropout": 0.0, "attention_dropout": 0.0, "seq_classif_dropout": 0.0},
    "modernbert": {"intermediate_size": 48, "classifier_pooling": "mean", "local_attention": 4}
    | {"bos_token_id": 2, "cls_token_id": 2, "eos_token_id": 3, "sep_token_id": 3},
}


def encoder(folder, kind="bert", **config):
    """A base with no head. Only BERT is told which text of a pair a token is in."""
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    inputs = ["input_ids", *(["token_type_ids"] if kind == "bert" else []), "attention_mask"]
    tokenizer = BertTokenizer(
        {word: index for index, word in enumerate(words)}, strip_accents=False, model_input_names=inputs
    )
    tokenizer.model_max_length = 64
    settings = _SHAPE | _ENCODERS[kind] | {"vocab_size": len(words), "pad_token_id": 0, "max_position_embeddings": 66}
    torch.manual_seed(0)
    AutoModel.from_config(AutoConfig.for_model(kind, **settings | config)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return Path(folder)


def base(folder, kind):
    no_dropout = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0) if kind == "gpt2" else {}
    return encoder(folder, kind) if kind in _ENCODERS else tiny_model(folder, kind, **no_dropout)


def with_head(folder, kind, problem="single", names=None):
    """As stock transformers would save a classifier."""
    names = names or (["value"] if problem == "number" else NAMES)
    base(folder, kind)
    torch.manual_seed(1)
    labels = {"id2label": dict(enumerate(names)), "problem_type": PROBLEMS[problem]}
    AutoModelForSequenceClassification.from_pretrained(folder, **labels).save_pretrained(folder)
    return Path(folder)


def labelled(count, problem="single", form="text", seed=0):
    """Of very different lengths. Some texts are one word, and some begin with the whole of another."""
    rng, rows = random.Random(seed), []
    for number, row in enumerate(conversations(count, seed)):
        text = " ".join(rng.choices(WORDS, k=rng.choice((1, 4, 20))))
        if form == "text":
            row = {"text": f"{rows[-1]['text']} {text}" if number % 4 == 3 else text}
        elif form == "pair":
            row = {"text": text, "text_pair": " ".join(rng.choices(WORDS, k=rng.randint(1, 6)))}
        label = {
            "single": NAMES[number if number < 3 else rng.choice((0, 0, 1, 2))],
            "multi": [name for at, name in enumerate(NAMES) if at == number or rng.random() < 0.3],
            "number": round(rng.uniform(-1, 2), 2),
        }
        rows.append(row | {"label": label[problem]})
    return rows


def stock_inputs(tokenizer, row):
    if "messages" in row:
        return tokenizer.apply_chat_template(row["messages"], return_tensors="pt")
    return tokenizer(row["text"], row.get("text_pair"), return_tensors="pt")


def stock_logits(model, tokenizer, rows):
    """A row at a time, unpadded."""
    return torch.cat([model(**stock_inputs(tokenizer, row)).logits for row in rows])


def stock_targets(rows, problem):
    labels = [row["label"] for row in rows]
    if problem == "multi":
        return torch.tensor([[float(name in label) for name in NAMES] for label in labels])
    return torch.tensor(labels if problem == "number" else list(map(NAMES.index, labels)))


def sides(row):
    return [{"messages": row["prompt"] + row[side]} for side in ("chosen", "rejected")]


def descend(model, rows, loss_of, epochs=2, lr=0.02):
    """Plain SGD on updates of four rows. Gives each one's loss and gradient norm."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer, history = torch.optim.SGD(weights, lr=lr), []
    for start in list(range(0, len(rows), 4)) * epochs:
        loss = loss_of(rows[start : start + 4])
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(weights, float("inf"))
        optimizer.step()
        optimizer.zero_grad()
        history.append((loss.item(), norm.item()))
    return history


def like_the_adapter(model, folder):
    """A new adapter from stock peft, on the layers that the one in the folder has."""
    saved = json.loads(Path(folder, "adapter_config.json").read_text())
    layers = {key: saved[key] for key in ("target_modules", "modules_to_save", "fan_in_fan_out")}
    torch.manual_seed(42)
    return get_peft_model(model, LoraConfig(task_type="SEQ_CLS", r=16, lora_alpha=32, **layers))


def stock_pipeline(folder, **options):
    """As the docs say to open a result."""
    if not Path(folder, "adapter_config.json").exists():
        return pipeline("text-classification", str(folder))
    config = AutoConfig.from_pretrained(folder)
    head = {key: getattr(config, key) for key in ("id2label", "problem_type", "pad_token_id", "dtype")}
    model = AutoPeftModelForSequenceClassification.from_pretrained(str(folder), **head, **options)
    return pipeline("text-classification", unrepacked(model), tokenizer=str(folder))


def stock_scores(classify, rows, batch_size=1):
    """By label, for each row."""
    options = {"top_k": None, "batch_size": batch_size, "truncation": True}
    if "messages" in rows[0]:
        inputs = [classify.tokenizer.apply_chat_template(row["messages"], tokenize=False) for row in rows]
        options["add_special_tokens"] = False
    else:
        inputs = [{key: row[key] for key in ("text", "text_pair") if key in row} for row in rows]
    return [{found["label"]: found["score"] for found in scores} for scores in classify(inputs, **options)]


def opened(folder):
    return stock_pipeline(folder).model, AutoTokenizer.from_pretrained(folder)
