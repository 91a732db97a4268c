"""A row's prompt is what training puts before its last answer, whether or not the row holds that answer."""

import copy

import numpy as np
import pytest
from pages import blocks
from public_templates import TERMINATORS, tokenizer_for
from support import chat, prepared

import tunerhub
from tunerhub.preprocessors.encoding import DataEncoder
from tunerhub.preprocessors.prompts import prompt_of
from tunerhub.testing import tiny_model, tiny_tokenizer

ANSWER = "the lazy dog"
ASKED = chat("one", "two", "three", system="Hello")["messages"]
WHOLE = [*ASKED, {"role": "assistant", "content": ANSWER}]
OTHER = [*ASKED, {"role": "assistant", "content": "no"}]
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}]
CALL = {"role": "assistant", "tool_calls": [{"id": "call00001", "function": {"name": "add", "arguments": {"a": 1}}}]}
CALLED = [ASKED[-1], CALL, {"role": "tool", "content": "2", "tool_call_id": "call00001"}]
TEXT = {"preprocessor.type": "text", "preprocessor.src_txt": "Q: {q}\nA: ", "preprocessor.tgt_txt": "a"}
DPO = {"trainer.type": "dpo"}
PAIR = {"chosen": ANSWER, "rejected": "no"}

# The question's columns, the answer's columns, and the run's settings.
IN_COLUMNS = {
    "prompt": ({"Prompt": "one"}, {"completion": ANSWER}, {"preprocessor.system": "Be brief"}),
    "alpaca": ({"instruction": "one", "input": "two", "system": "Hello"}, {"output": ANSWER}, {}),
    "history": ({"query": "one", "history": [["a", "b"]]}, {"response": ANSWER, "reasoning": "well"}, {}),
    "messages in columns": ({"prompt": ASKED}, {"completion": WHOLE[-1:]}, {}),
    "format": ({"t": "one", "input": 2}, {"y": [ANSWER]}, {"preprocessor": {"src_txt": "{t}!", "tgt_txt": "{y[0]}"}}),
    "format, usual answer": ({"text": "one"}, {"target": ANSWER}, {"preprocessor.src_txt": "Say: {text}"}),
    "reversed": ({"output": "one"}, {"query": ANSWER}, {"preprocessor": {"src_txt": "output", "tgt_txt": "query"}}),
    "ignored": ({"question": "one", "context": "two"}, {"answer": ANSWER}, {"preprocessor.ignore": ["context"]}),
    "tools": ({"prompt": "one", "tools": TOOLS}, {"completion": [CALL]}, {}),
    "text that ends in a space": ({"q": "one"}, {"a": ANSWER}, TEXT),
    "pair": ({"prompt": "one", "system": "Hello"}, PAIR, DPO),
    "pair under sft": ({"messages": ASKED}, PAIR, {"trainer.type": "sft"}),
    "pair after messages": ({"messages": ASKED}, PAIR, DPO),
    "ms-swift's pair": ({"query": "one"}, {"response": ANSWER, "rejected_response": "no"}, DPO),
    "transcript": ({"prompt": "\n\nHuman: one\n\nAssistant: two\n\nHuman: three\n\nAssistant:"}, PAIR, DPO),
    "named pair": (
        {"q": "one"},
        {"good": ANSWER, "bad": "no"},
        {"preprocessor": {"src_txt": "q", "tgt_txt": "good", "rejected_txt": "bad"}},
    ),
    "OpenAI's pair": (
        {"input": {"messages": ASKED}},
        {"preferred_output": WHOLE[-1:], "non_preferred_output": OTHER[-1:]},
        DPO,
    ),
}
GEMINI = [{"role": "user", "parts": [{"text": "one"}]}, {"role": "model", "parts": [{"text": ANSWER}]}]
TEMPLATE = (
    "{{ mood }}{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}{% if add_generation_prompt %}{% endif %}"
)
# A whole row, the same row without its answer, and the settings.
IN_ONE_COLUMN = {
    "messages": ({"messages": WHOLE}, {"messages": ASKED}, {}),
    "null content": ({"messages": WHOLE}, {"messages": [*ASKED, {"role": "assistant", "content": None}]}, {}),
    "a call": ({"messages": CALLED[:2], "tools": TOOLS}, {"messages": CALLED[:1], "tools": TOOLS}, {}),
    "after a call": ({"messages": [*CALLED, WHOLE[-1]], "tools": TOOLS}, {"messages": CALLED, "tools": TOOLS}, {}),
    "Gemini": ({"contents": GEMINI}, {"contents": GEMINI[:1]}, {}),
    "variables": (
        {"messages": WHOLE},
        {"messages": ASKED},
        {"preprocessor": {"chat_template": TEMPLATE, "template_kwargs": {"mood": "well"}}},
    ),
    "whole sides": ({"chosen": WHOLE, "rejected": OTHER}, {"chosen": ASKED}, DPO),
    "the prompt inside the sides": ({"prompt": "three", "chosen": WHOLE, "rejected": OTHER}, {"prompt": ASKED}, DPO),
    "labels": ({"input_ids": [5, 6, 7, 8, 9], "labels": [-100, 6, -100, 8, 9]}, {"input_ids": [5, 6, 7]}, {}),
    "one token": ({"input_ids": [5, 6, 7], "seq_len": 1}, {"input_ids": [5], "labels": ""}, {}),
    "padding": (
        {"input_ids": [0, 5, 6, 7, 0], "attention_mask": [0, 1, 1, 1, 0], "completion_mask": [0, 0, 0, 1, 0]},
        {"input_ids": [0, 5, 6], "attention_mask": [0, 1, 1], "labels": [-100] * 3},
        {"preprocessor.type": "tokenized"},
    ),
}


def trained_on(model, row, cfg=None, tokenizer=None):
    """The run's encoder, and the tokens that it put before the row's last answer."""
    data = prepared(model, [copy.deepcopy(row)], cfg, tokenizer)
    sequence = data.train[len(data.train) - 1].sequences[0]
    labels = sequence.labels.tolist()
    while labels[-1] == -100:
        labels.pop()
    while labels[-1] != -100:
        labels.pop()
    before = sequence.encoder_ids if len(sequence.encoder_ids) else sequence.input_ids[: len(labels)]
    return DataEncoder(data.preprocessor, data.plugins, skip_bad=False), before.tolist()


def with_and_without(question, answer):
    return [question | answer, question, question | dict.fromkeys(answer), question | dict.fromkeys(answer, "")]


@pytest.mark.parametrize(("question", "answer", "cfg"), IN_COLUMNS.values(), ids=IN_COLUMNS)
def test_an_answer_may_be_there_or_missing_or_null_or_empty(llama, question, answer, cfg):
    encoder, expected = trained_on(llama, question | answer, cfg)
    assert [prompt_of(encoder, row).ids for row in with_and_without(question, answer)] == [expected] * 4


@pytest.mark.parametrize(("whole", "asking", "cfg"), IN_ONE_COLUMN.values(), ids=IN_ONE_COLUMN)
def test_an_answer_may_be_the_end_of_a_column(llama, whole, asking, cfg):
    encoder, expected = trained_on(llama, whole, cfg)
    assert prompt_of(encoder, whole).ids == prompt_of(encoder, asking).ids == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", TERMINATORS)
def test_under_the_public_templates(llama, public_data, name):
    rows = [{"messages": WHOLE}, {"messages": [*CALLED, WHOLE[-1]], "tools": TOOLS}]
    for row in rows:
        cfg = {"preprocessor": {"train_on": "last", "sequence_length": 4096}}
        encoder, expected = trained_on(llama, row, cfg, tokenizer_for(name, public_data))
        assert prompt_of(encoder, row).ids == expected


@pytest.mark.parametrize("kind", ["chat", "text"])
def test_a_space_that_joins_the_answers_first_word_is_left_to_the_model(llama, kind):
    template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    cfg = TEXT if kind == "text" else {"preprocessor": {"chat_template": template, "src_txt": "q", "tgt_txt": "a"}}
    encoder, expected = trained_on(llama, {"q": "one", "a": "quick fox"}, cfg)
    prompt = prompt_of(encoder, {"q": "one"})
    assert (prompt.ids, prompt.opening) == (expected, " ")
    assert encoder.preprocessor.tokenizer.decode(prompt.ids).endswith(":")


def test_a_pair_of_plain_texts_asks_what_its_sides_share(llama):
    row = {"chosen": "the quick brown fox", "rejected": "the quick dog"}
    encoder, expected = trained_on(llama, row, DPO)
    assert prompt_of(encoder, row).ids == expected == encoder.preprocessor.tokenizer.encode("the quick")


def test_a_document_is_continued_whole_and_has_no_end_token(llama):
    data = prepared(llama, [{"title": "one two"}], {"preprocessor.src_txt": "# {title}"})
    prompt = prompt_of(DataEncoder(data.preprocessor, {}, False), {"title": "one two", "answer": "no"})
    assert prompt.is_document and prompt.ids == data.train[0].input_ids[:-1].tolist()


def test_loss_on_the_whole_conversation_does_not_put_the_answer_in_the_prompt(llama):
    _, expected = trained_on(llama, {"messages": WHOLE})
    data = prepared(llama, [{"messages": WHOLE}], {"preprocessor.train_on": "all"})
    assert prompt_of(DataEncoder(data.preprocessor, {}, False), {"messages": WHOLE}).ids == expected


def test_an_encoder_decoder_gets_its_source_and_says_when_it_is_cut():
    model = tiny_model("t5", "t5")
    cfg = {"preprocessor": {"source_prefix": "answer: ", "system": "Hello", "sequence_length": 40}}
    for question, answer in (({"query": "one"}, {"response": ANSWER}), ({"input_ids": [5, 6]}, {"labels": [7]})):
        encoder, expected = trained_on(model, question | answer, cfg)
        assert [prompt_of(encoder, row).ids for row in with_and_without(question, answer)] == [expected] * 4
    assert len(prompt_of(encoder, {"query": "z" * 99}).ids) == 40
    assert ("incomplete", "the source is cut to 40 tokens") in encoder.preprocessor.findings


def test_a_causal_prompt_is_never_cut(llama):
    encoder, _ = trained_on(llama, chat("one", "two"), {"preprocessor.sequence_length": 32})
    assert "z" * 99 in encoder.preprocessor.tokenizer.decode(prompt_of(encoder, {"prompt": "z" * 99}).ids)


def test_other_columns_are_named_and_a_part_of_a_prompt_is_never_left_out(llama):
    encoder, expected = trained_on(llama, {"prompt": "one", "completion": ANSWER})
    prompt = prompt_of(encoder, {"id": 7, "prompt": "one", "customer": "Ann", "label": 0, "solution": "a", "answer": 1})
    assert (prompt.ids, prompt.unused) == (expected, ["customer", "label"])
    for row, message in (
        ({"messages": ASKED, "input": "a table"}, "would lack the column 'input'"),
        ({"prompt": "one", "imput": "a table"}, "Did you mean 'input'"),
        ({"prompt": "one", "question": "two"}, "can't tell the prompt"),
        ({"body": "one", "answer": "two"}, "can't tell the prompt from the columns body, answer"),
        ({"instruction": None, "text": "one two"}, "instruction has no value"),
        ({"prompt": " ", "completion": ANSWER}, "the prompt is empty"),
        ({"prompt": "one<|im_end|>"}, "would start or end a turn"),
        ({"prompt": "\ud83d"}, "half of a character"),
    ):
        with pytest.raises(tunerhub.RowError, match=message):
            prompt_of(encoder, row)


def test_a_message_that_the_template_would_drop_is_refused(llama):
    template = "{% for m in messages[-3:] %}{{ m.content }}<|im_end|>{% endfor %}"
    encoder, _ = trained_on(llama, chat("one", "two"), {"preprocessor.chat_template": template})
    with pytest.raises(tunerhub.RowError, match="leaves out message 1"):
        prompt_of(encoder, chat("story", "two", "three", "four", "five"))


def test_plugins_edit_a_prompt_as_they_edit_an_example(llama):
    @tunerhub.register("preprocessors", "framing")
    class Framing(tunerhub.PreprocessorPlugin):
        def edit_rows(self, rows):
            for row in rows:
                row["prompt"] += "?"
                if "skip" not in row["prompt"]:
                    yield row

        def edit_example(self, example, preprocessor):
            places = [0, int(np.argmax(example.labels != -100))]
            ids = np.insert(example.input_ids, places, [7, 8])
            return tunerhub.Example(ids, np.insert(example.labels, places, -100))

    cfg = {"preprocessor.plugins": {"framing": {}, "dedupe": {"columns": ["completion"]}}}
    encoder, expected = trained_on(llama, {"prompt": "one", "completion": ANSWER}, cfg)
    row = {"prompt": "one"}
    assert prompt_of(encoder, row).ids == prompt_of(encoder, row).ids == expected
    assert (expected[0], expected[-1], row) == (7, 8, {"prompt": "one"})
    with pytest.raises(tunerhub.RowError, match="the plugin framing removes the row"):
        prompt_of(encoder, {"prompt": "skip"})


def test_a_preprocessor_without_prompt_of_needs_rows_with_answers(llama):
    @tunerhub.register("preprocessors", "shouting")
    class Shouting(tunerhub.Chat):
        def encode(self, row):
            return super().encode({"messages": [m | {"content": m["content"].upper()} for m in row["messages"]]})

    encoder, expected = trained_on(llama, {"messages": WHOLE}, {"preprocessor.type": "shouting"})
    assert prompt_of(encoder, {"messages": WHOLE}).ids == expected
    for row in ({"messages": ASKED}, {"messages": ASKED[:2]}, {"prompt": "one"}):
        with pytest.raises(tunerhub.RowError, match="Shouting needs a prompt_of method"):
            prompt_of(encoder, row)

    @tunerhub.register("preprocessors", "shouting")
    class Asking(Shouting):
        def prompt_of(self, row):
            return tunerhub.RowPrompt(self.prompt_ids([m | {"content": m["content"].upper()} for m in row["messages"]]))

    encoder, _ = trained_on(llama, {"messages": WHOLE}, {"preprocessor.type": "shouting"})
    assert prompt_of(encoder, {"messages": ASKED}).ids == expected


def test_the_prompt_of_that_the_docs_show(llama):
    names = {}
    exec(blocks("extras.md", "python")[0] + blocks("predictions.md", "python")[0], names)
    names["WeightedRows"].prompt_of = names["prompt_of"]
    row = {"prompt": "one", "completion": ANSWER, "weight": 2}
    encoder, expected = trained_on(llama, row, {"trainer.type": "weighted_loss"})
    assert prompt_of(encoder, {"prompt": "one"}).ids == expected


def test_a_model_without_a_template_takes_only_a_bare_question():
    model = tiny_model("base", tokenizer=tiny_tokenizer(chat_template=None))
    data = prepared(model, [{"text": "one two"}])
    encoder = DataEncoder(data.preprocessor, {}, False)
    assert prompt_of(encoder, {"prompt": "one two", "answer": "no"}).ids == data.train[0].input_ids[:-1].tolist()
    with pytest.raises(tunerhub.RowError, match="no chat template"):
        prompt_of(encoder, {"messages": ASKED})
