import json

import pytest
from support import chat, prepared, write_rows
from tokenizers import processors

from tunerhub import UserError
from tunerhub.testing import tiny_model, tiny_tokenizer

AFFIXES = {"source_prefix": "[_S_]", "source_suffix": "<SPAN#0>", "decoder_prefix": "<SPAN#0>"}


def tokenizer_with(edges):
    tokenizer = tiny_tokenizer(["[_S_]", "<SPAN#0>"], eos_token="</s>", bos_token="<s>", chat_template=None)
    ids = [(token, tokenizer.convert_tokens_to_ids(token)) for token in ("<s>", "</s>")]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(single=edges, special_tokens=ids)
    return tokenizer


@pytest.fixture
def shown(cli):
    """What `preview --json` gives, as text: the encoder's input, the decoder's, and the labels."""

    def run(kind, edges, rows, **options):
        tokenizer = tokenizer_with(edges)
        nodes = ["dataset.max_dropped=1", *(f"preprocessor.{key}={value}" for key, value in options.items())]
        model, data = tiny_model("model", kind, tokenizer), write_rows("a.jsonl", rows)
        status, out, err = cli("preview", "--json", "--model", model, "--data", data, "--cfg", *nodes)
        assert status == 0, err
        found = [json.loads(line) for line in out.splitlines()]
        assert all(len(one["labels"]) == len(one["decoder_input_ids"]) for one in found)
        return [
            tuple("".join("_" if at == -100 else tokenizer.decode([at]) for at in ids) for ids in one.values())
            for one in found
        ]

    return run


@pytest.mark.parametrize(
    ("kind", "edges", "expected"),
    [
        ("t5", "$A </s>", ("one two</s>", "<pad>three", "three</s>")),
        ("bart", "<s> $A </s>", ("<s>one two</s>", "</s><s>three", "<s>three</s>")),
        ("t5gemma", "<s> $A", ("<s>one two", "<s>three", "three</s>")),
    ],
)
def test_without_affixes_the_tokenizer_decides(shown, kind, edges, expected):
    assert shown(kind, edges, [chat("one two", "three")]) == [expected]


def test_affixes_take_the_place_of_the_tokenizers_own(shown):
    row = {"instruction": "sum", "input": "one two", "output": "three"}
    expected = ("[_S_]sum\n\none two<SPAN#0>", "<s><SPAN#0>three", "_three</s>")
    assert shown("t5gemma", "<s> $A </s>", [row], **AFFIXES) == [expected]


def test_words_in_an_affix_join_the_source(shown):
    [(source, _, _)] = shown("t5", "$A </s>", [chat("one", "x")], source_prefix="sum: ", source_suffix=" =")
    assert source == "sum: one =</s>"


def test_a_cut_keeps_the_suffix_and_adds_no_end_token(shown):
    rows = [chat("123456789", "1234"), chat("1", "12345"), chat("1", "123456")]
    assert shown("t5gemma", "<s> $A", rows, sequence_length=6, target_length=6, **AFFIXES) == [
        ("[_S_]1234<SPAN#0>", "<s><SPAN#0>1234", "_1234</s>"),
        ("[_S_]1<SPAN#0>", "<s><SPAN#0>1234", "_12345"),
        ("[_S_]1<SPAN#0>", "<s><SPAN#0>1234", "_12345"),
    ]


def test_each_answer_of_a_conversation_is_a_target(shown):
    found = shown("t5", "$A </s>", [chat("a", "b", "c", "d", system="s")])
    assert [(source, labels) for source, _, labels in found] == [
        ("s\n\na</s>", "b</s>"),
        ("s\n\nUser: a\n\nAssistant: b\n\nUser: c</s>", "d</s>"),
    ]


def test_pre_tokenized_rows_lose_their_padding():
    row = {"input_ids": [7, 8, 0], "attention_mask": [1, 1, 0], "labels": [9, 1, -100]}
    [example] = prepared(tiny_model("t5", "t5"), [row]).train
    assert (example.encoder_ids.tolist(), example.input_ids.tolist()) == ([7, 8], [0, 9, 1])


@pytest.mark.parametrize(
    ("kind", "cfg", "message"),
    [
        ("t5", {"preprocessor.decoder_prefix": "<SPAN#1>"}, "decoder_prefix has '<SPAN#1>', which is not one of"),
        ("t5", {"preprocessor": {"overflow": "error", "target_length": 2}}, "preprocessor.target_length is 2"),
        ("t5", {"preprocessor": {"overflow": "drop", "sequence_length": 2}}, "1 longer than 2 tokens"),
        ("t5", {"preprocessor.type": "chat"}, "gives its encoder nothing to read"),
        ("llama", {"preprocessor.type": "seq2seq"}, "the model is a causal one"),
    ],
)
def test_refusals(kind, cfg, message):
    with pytest.raises(UserError, match=message):
        prepared(tiny_model("model", kind), [chat("12345", "12345")], cfg)
