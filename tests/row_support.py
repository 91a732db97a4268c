"""Single messages, and what one row comes to."""

from itertools import pairwise

from support import prepared

from tunerhub.testing import tiny_tokenizer


def message(role):
    return lambda content, **keys: {"role": role, "content": content, **keys}


system, user, assistant = map(message, ("system", "user", "assistant"))
CALL = {"role": "tool_call", "content": '{"name": "add", "arguments": {"a": 1}}'}


def row_of(*messages, **columns):
    return {"messages": list(messages), **columns}


def marked(sequence, tokenizer):
    """Its text, with «» around each run of tokens that has loss."""
    ids, has_loss = sequence.input_ids.tolist(), (sequence.labels != -100).tolist()
    edges = [at for at in range(len(ids) + 1) if at in (0, len(ids)) or has_loss[at] != has_loss[at - 1]]
    runs = [(tokenizer.decode(ids[start:end]), has_loss[start]) for start, end in pairwise(edges)]
    return "".join(f"«{text}»" if trained else text for text, trained in runs)


def shown(model, row, cfg=None, tokenizer=None):
    """Each of the row's sequences, `marked`, with ChatML's markers shortened."""
    full = {"tuner.type": "full"}  # An adapter would also learn the end token of `model`'s own tokenizer.
    data = prepared(model, [row], full | (cfg or {}), tokenizer or tiny_tokenizer())
    texts = [marked(part, data.preprocessor.tokenizer) for example in data.train for part in example.sequences]
    return [text.replace("<|im_start|>", "<").replace("<|im_end|>", ">") for text in texts]


def warnings_of(data):
    return [finding.message for finding in data.stats.of("warning")]
