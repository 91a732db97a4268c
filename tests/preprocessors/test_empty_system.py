"""An empty system prompt as none at all, which is what ms-swift 4.6 wrote for Qwen 2.5."""

import pytest
from public_templates import TERMINATORS, tokenizer_for
from row_support import assistant, row_of, shown, system, user, warnings_of
from support import chat, prepared, train
from transformers import AutoTokenizer

from tunerhub.preprocessors import no_system, prelude
from tunerhub.preprocessors.templates import BUILT_IN
from tunerhub.testing import tiny_model, tiny_tokenizer

OMIT = {"preprocessor.empty_system": "omit"}
DEFAULT = {"preprocessor.system": "Ours"}
OWN = "{% if messages[0].role != 'system' %}{{ '<|im_start|>system\nOwn<|im_end|>\n' }}{% endif %}"
WITH_DEFAULT = OWN + BUILT_IN["chatml"] + "\n"
BARE = "<user\nQ>\n<assistant\n«A>»\n"
IN_MESSAGES, IN_COLUMN = row_of(system(""), user("Q"), assistant("A")), {"system": "", "query": "Q", "response": "A"}


def test_by_default_the_message_is_written_and_the_column_is_as_if_missing(llama):
    assert shown(llama, IN_MESSAGES, DEFAULT) == [f"<system\n>\n{BARE}"]
    assert shown(llama, IN_COLUMN, DEFAULT) == [f"<system\nOurs>\n{BARE}"]


@pytest.mark.parametrize("template", [BUILT_IN["chatml"], WITH_DEFAULT])
@pytest.mark.parametrize("start", [None, "<|im_start|>"])
def test_no_default_takes_its_place_but_other_rows_keep_theirs(llama, template, start):
    def text(row, cfg):
        return shown(llama, row, OMIT | cfg, tiny_tokenizer(chat_template=template, bos_token=start))

    for row in (IN_MESSAGES, IN_COLUMN, chat("Q", "A") | {"system": " "}):
        assert text(row, {}) == text(row, DEFAULT) == [BARE]
    assert text(IN_COLUMN | {"system": None}, DEFAULT) == [f"<system\nOurs>\n{BARE}"]
    assert text(chat("Q", "A"), {}) == ["<system\nOwn>\n" * (template == WITH_DEFAULT) + BARE]
    assert text(chat("Q", "A"), {"preprocessor.system": ""}) == [BARE]


@pytest.mark.parametrize("name", TERMINATORS)
def test_a_public_template_writes_what_it_would_for_no_system_message_without_its_default(llama, public_data, name):
    data = prepared(llama, [IN_MESSAGES], OMIT, tokenizer_for(name, public_data))
    [without] = prepared(llama, [chat("Q", "A")], tokenizer=tokenizer_for(name, public_data)).train
    tokenizer = data.preprocessor.tokenizer
    expected = tokenizer.decode(without.input_ids)
    if name.startswith("qwen2_5"):
        expected = expected[expected.index("<|im_start|>user") :]
    assert tokenizer.decode(data.train[0].input_ids) == expected and not warnings_of(data)


def test_a_default_that_cannot_be_taken_out_is_warned_of(llama):
    template = "{{ messages[0].content if messages[0].role == 'system' and messages[0].content else 'Own ' * 9 }}"
    template += BUILT_IN["chatml"].replace("in messages", "in messages if message.role != 'system'")
    data = prepared(llama, [IN_MESSAGES], OMIT, tiny_tokenizer(chat_template=template))
    assert warnings_of(data) == [no_system.STAYS]


def test_the_saved_template_writes_the_same_and_is_changed_only_where_needed():
    base = tiny_model("base", tokenizer=tiny_tokenizer(chat_template=WITH_DEFAULT))
    assert prepared(base, [chat("Q", "A")], OMIT).preprocessor.tokenizer.chat_template == WITH_DEFAULT
    train(base, [chat("Q", "A")], OMIT | {"preprocessor.system": "", "tuner.type": "full"})
    saved = AutoTokenizer.from_pretrained("run/model")
    prompt = saved.apply_chat_template([user("Q")], add_generation_prompt=True, tokenize=False)
    assert prompt == "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
    assert prelude.split(saved.chat_template)[1] == WITH_DEFAULT
    for cfg in ({}, OMIT):
        assert prepared("run/model", [chat("Q", "A")], cfg).preprocessor.tokenizer.chat_template == saved.chat_template
