"""The three public steps: a row to a conversation, and that to a prompt or to labelled sequences."""

import re
from pathlib import Path

import pytest
from public_templates import IM_END, tokenizer_for
from support import chat, prepared, summary, train, trained_runs
from transformers import AutoTokenizer, GenerationConfig

import tunerhub
from tunerhub import ChatEncoder, Conversation, RowError, UserError, read_conversation
from tunerhub.preprocessors.templates import BUILT_IN
from tunerhub.testing import check_preprocessor, tiny_model, tiny_tokenizer

PAGE = Path(__file__).parents[2] / "docs" / "templates.md"
STEPS, SUBCLASS = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
SCHEMA = {"name": "weather", "description": "Reads the sky.", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": SCHEMA}]
WRITES_TOOLS = "{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}" + BUILT_IN["chatml"]


def stock_prompt(tokenizer, messages, tools=TOOLS):
    return tokenizer.apply_chat_template(messages, tools, add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize("name", ["made up", "qwen2_5"])
def test_the_pages_steps_give_the_tokens_of_stock_transformers(request, name):
    if name == "made up":
        tokenizer = tiny_tokenizer(chat_template=WRITES_TOOLS)
    else:
        tokenizer = tokenizer_for(name, request.getfixturevalue("public_data"))
    template = tokenizer.chat_template
    names = {"tokenizer": tokenizer}
    exec(STEPS, names)
    assert tokenizer.chat_template == template

    messages = chat("Is it raining?", "No.", system="Be brief.")["messages"]
    assert names["prompt"] == stock_prompt(tokenizer, messages[:-1])
    assert "Reads the sky." in tokenizer.decode(names["prompt"])
    [example] = names["encoded"].examples
    assert example.input_ids.tolist() == tokenizer.apply_chat_template(messages, TOOLS)["input_ids"]
    assert trained_runs(example, tokenizer) == [f"No.{IM_END}"]
    assert names["encoded"].stop_ids == {tokenizer.convert_tokens_to_ids(IM_END)}
    assert names["encoded"].findings == {("shape", "question/answer")}


def test_the_pages_subclass_has_its_extras_findings_stop_ids_and_template_kept():
    exec(SUBCLASS, {"__name__": "notebook", "tunerhub": tunerhub})
    model = tiny_model("model", tokenizer=tiny_tokenizer(eos_token="</s>"))
    rows = [chat("Q", "A") | {"rating": 0.5, "tools": TOOLS}, chat("Q", "B") | {"rating": 2, "id": 7}]
    cfg = {"preprocessor.type": "rated"}
    data = prepared(model, rows, cfg)
    assert [example.extras for example in data.train] == [{"rating": 0.5}, {"rating": 2}]

    result = train(model, rows, cfg)
    audit = str(summary()["audit"]["findings"])
    assert "metadata, not used: id" in audit and "their schemas go in the system prompt" in audit
    saved = AutoTokenizer.from_pretrained(result.model_dir)
    assert saved.convert_tokens_to_ids(IM_END) in GenerationConfig.from_pretrained(result.model_dir).eos_token_id
    prompt = stock_prompt(saved, chat("Q")["messages"])
    assert "Reads the sky." in saved.decode(prompt)
    assert data.train[0].input_ids[: len(prompt)].tolist() == prompt


def test_chat_keeps_the_contract_that_its_subclasses_inherit():
    class Same(tunerhub.Chat):
        """Adds nothing."""

    tunerhub.register("preprocessors", "same")(Same)
    check_preprocessor("same")


def test_a_result_holds_what_its_own_row_gave_and_nothing_of_an_earlier_one():
    encoder = ChatEncoder(tiny_tokenizer())
    noted = {"messages": [message | {"id": "m1", "remark": "See above."} for message in chat("Q", "")["messages"]]}
    first = encoder.encode(read_conversation(noted | {"hint": "H"}, ignore=["hint", "messages.remark"]))
    assert first.findings == {
        ("shape", "OpenAI messages"),
        ("note", "metadata of messages, not used: id"),
        ("incomplete", "a message of the assistant is empty"),
    }
    context = chat("Q", "A")["messages"]
    context[1]["weight"] = 0
    assert encoder.encode(Conversation(context)) == tunerhub.Encoded([], set(), set())
    with pytest.raises(RowError, match="remark"):
        read_conversation(noted)


@pytest.mark.parametrize("kind", ["auto", "chat", "preference"])
def test_a_preprocessors_prompt_has_the_tools_as_its_examples_do(llama, kind):
    row = {"prompt": "Q", "chosen": "A", "rejected": "B", "tools": [SCHEMA]}
    trainer = "dpo" if kind == "preference" else "sft"
    data = prepared(llama, [row], {"preprocessor.type": kind, "trainer.type": trainer})
    prompt = data.preprocessor.prompt_ids(chat("Q")["messages"], [SCHEMA])
    assert prompt == stock_prompt(data.preprocessor.tokenizer, chat("Q")["messages"])
    assert prompt == data.train[0].input_ids[: len(prompt)].tolist()


def test_plain_text_refuses_the_tools_that_it_would_leave_out(llama):
    preprocessor = prepared(llama, [{"text": "a b"}], {"preprocessor.type": "text"}).preprocessor
    with pytest.raises(RowError, match="tools"):
        preprocessor.prompt_ids(chat("Q")["messages"], TOOLS)


def test_a_calls_weight_is_not_written_in_a_prompt():
    whole = "message.content + (message.tool_calls | tojson if message.tool_calls else '')"
    tokenizer = tiny_tokenizer(chat_template=BUILT_IN["chatml"].replace("message.content", whole))
    call = {"role": "assistant", "content": "Wait.", "tool_calls": [{"name": "weather", "weight": 0}]}
    conversation = read_conversation({"messages": [*chat("Q")["messages"], call, {"role": "tool", "content": "R"}]})
    prompt = tokenizer.decode(ChatEncoder(tokenizer).prompt_ids(conversation))
    assert "weather" in prompt and "weight" not in prompt


def test_among_named_templates_it_chooses_as_transformers_does():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = {"default": BUILT_IN["chatml"], "tool_use": WRITES_TOOLS}
    messages = chat("Q")["messages"]
    for tools in ([], TOOLS):
        expected = stock_prompt(tokenizer, messages, tools or None)
        assert ChatEncoder(tokenizer).prompt_ids(Conversation(messages, tools)) == expected
    del tokenizer.chat_template["default"]
    with pytest.raises(UserError, match="no default"):
        ChatEncoder(tokenizer)
