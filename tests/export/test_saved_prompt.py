"""What a run saves writes the prompts that it trained on, in stock transformers."""

import json
from pathlib import Path

import pytest
from public_templates import NARROW_CALLS, TERMINATORS, tokenizer_for
from support import chat, load, prepared, train, trained_runs, write_rows
from transformers import AutoTokenizer

from tunerhub import RunError, UserError
from tunerhub.export import prompting
from tunerhub.preprocessors.chat import Chat
from tunerhub.preprocessors.templates import BUILT_IN
from tunerhub.testing import tiny_model, tiny_tokenizer

LONG = {"preprocessor.sequence_length": 4096}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}}
TOOLS = [{"type": "function", "function": {"name": "sky", "description": "Reads the sky.", "parameters": PARAMETERS}}]


def calls(*cities, **others):
    asked = [
        {"id": f"call{city:05}", "type": "function", "function": {"name": "sky", "arguments": {"city": f"C{city}"}}}
        for city in cities
    ]
    results = [{"role": "tool", "content": f"R{city}", "tool_call_id": f"call{city:05}"} for city in cities]
    return [{"role": "assistant", "content": "", "tool_calls": asked, **others}, *results]


def conversation(*between, system=None, **answer):
    *opening, first, question, last = chat("Q1", "A1", "Q2", "A2", system=system)["messages"]
    return [*opening, *between, first | answer, question, last | answer]


ROWS = {
    "plain": {"messages": conversation()},
    "system": {"messages": conversation(system="Be brief.")},
    "reasoning": {"messages": conversation(system="Be brief.", reasoning_content="Hmm.")},
    "tools": {"messages": conversation(), "tools": TOOLS},
    "call": {"messages": conversation(*calls(1), system="Be brief."), "tools": TOOLS},
    "calls in turn": {"messages": conversation(*calls(1), *calls(2)), "tools": TOOLS},
    "all": {"messages": conversation(*calls(1, reasoning_content="So."), reasoning_content="Hmm."), "tools": TOOLS},
}
TWO_CALLS = {"messages": conversation(*calls(1, 2, content="Looking."), system="Be brief."), "tools": TOOLS}


def assert_prompts_are_trained_on(examples, stock, row):
    for at in [at for at, message in enumerate(row["messages"]) if message["role"] == "assistant"]:
        asked = stock.apply_chat_template(row["messages"][:at], row.get("tools"), add_generation_prompt=True)
        prompt, size = asked["input_ids"], len(asked["input_ids"])
        follow = [example for example in examples if example.input_ids[:size].tolist() == prompt]
        assert any(example.labels[size - 1 : size + 1].tolist()[-1] != -100 for example in follow), stock.decode(prompt)
        assert all(example.labels[size - 1] == -100 for example in follow)


@pytest.mark.parametrize("name", [*TERMINATORS, *BUILT_IN])
@pytest.mark.parametrize("options", [{}, {"system": "Classify.", "tool_format": "text"}], ids=["default", "as text"])
def test_each_answer_follows_the_saved_templates_generation_prompt(llama, request, name, options):
    rows = [*ROWS.values(), *([TWO_CALLS] if options or name not in NARROW_CALLS else [])]
    if name in BUILT_IN:
        tokenizer, options = tiny_tokenizer(), options | {"chat_template": name}
    else:
        tokenizer = tokenizer_for(name, request.getfixturevalue("public_data"))
    data = prepared(llama, rows, LONG | {f"preprocessor.{key}": value for key, value in options.items()}, tokenizer)
    data.preprocessor.tokenizer.save_pretrained("saved")
    prompting.check_saved(Path("saved"), data.preprocessor)
    stock = AutoTokenizer.from_pretrained("saved")
    for number, row in enumerate(rows, 1):
        own = [example for at, example in enumerate(data.train) if data.train.place(at).number == number]
        assert_prompts_are_trained_on(own, stock, row)


@pytest.mark.slow
def test_the_model_a_checkpoint_an_export_and_a_second_tuning_all_write_the_same_prompts(cli, llama):
    rows = [*ROWS.values(), TWO_CALLS]
    cfg = LONG | {"preprocessor.chat_template": "chatml", "preprocessor.system": "Classify.", "train.max_steps": 1}
    train(llama, rows, cfg)
    assert cli("export", "run", "--to", "merged", "--merge")[0] == 0
    train("merged", rows, LONG, {"train.max_steps": 1}, work_dir="again")
    examples = list(prepared(llama, rows, cfg).train)
    for folder in ("run/model", "run/checkpoints/step-000001", "merged", "again/model"):
        stock = AutoTokenizer.from_pretrained(folder)
        for row in rows:
            assert_prompts_are_trained_on(examples, stock, row)
        asked = stock.apply_chat_template(chat("Q")["messages"], TOOLS, tokenize=False)
        assert (asked.count("Classify."), asked.count("Reads the sky.")) == (1, 1)
    assert Path("again/model/chat_template.jinja").read_text() == Path("run/model/chat_template.jinja").read_text()


def test_a_run_on_plain_chats_saves_the_template_unchanged(llama, chats):
    assert prepared(llama, chats).preprocessor.tokenizer.chat_template == tiny_tokenizer().chat_template


def test_a_result_that_would_write_other_prompts_is_not_called_good(llama, monkeypatch):
    finish = Chat.finish

    def forgetting_the_tools(preprocessor, stats):
        finish(preprocessor, stats)
        preprocessor.tokenizer.chat_template = BUILT_IN["chatml"]

    monkeypatch.setattr(Chat, "finish", forgetting_the_tools)
    with pytest.raises(RunError, match="tools"):
        train(llama, [ROWS["tools"]], LONG)
    assert not Path("run/model").exists()


def test_the_date_is_not_saved(llama, public_data):
    tokenizer = tokenizer_for("llama3_2", public_data)
    data = prepared(llama, [ROWS["system"]], {"preprocessor.date": "2020-02-09", "preprocessor.system": "S"}, tokenizer)
    assert "09 Feb 2020" in tokenizer.decode(data.train[0].input_ids)
    assert "2020" not in tokenizer.apply_chat_template(chat("Q")["messages"], tokenize=False)


def test_arguments_keep_their_spelling_and_may_be_given_as_text(llama):
    asked = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"function": {"name": "f", "arguments": '{"x": 1.50}'}}],
    }
    data = prepared(llama, [{"messages": [*chat("Q")["messages"], asked]}])
    tokenizer = data.preprocessor.tokenizer
    [said] = trained_runs(data.train[0], tokenizer)
    assert '{"x": 1.50}' in said
    assert said in tokenizer.apply_chat_template([*chat("Q")["messages"], asked], tokenize=False)


def test_a_template_that_is_only_in_the_processors_file_is_used():
    folder = tiny_model("model", tokenizer=tiny_tokenizer(chat_template=None))
    template = "Own. " + BUILT_IN["chatml"]
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    assert AutoTokenizer.from_pretrained(train(folder, [chat("Q", "A")]).model_dir).chat_template == template


@pytest.mark.slow
def test_a_base_with_other_weights_is_refused_unless_it_is_named(cli, chats):
    base, data = tiny_model("base"), write_rows("a.jsonl", chats)
    train(base, data)
    model = load(base)
    model.lm_head.weight.data += 1
    model.save_pretrained(base)
    for command in (
        ("export", "run", "--to", "out", "--merge"),
        ("chat", "run", "--prompt", "Q", "--max-new-tokens", 1),
        ("eval", "run", "--data", data),
        ("train", "--model", "run", "--data", data, "--work-dir", "next"),
    ):
        status, _, err = cli(*command)
        assert status == 2 and "has other weights than those" in err
        assert not Path("out" if command[0] == "export" else "next").exists()
        assert cli(*command, "--base", base)[0] == 0
    with pytest.raises(UserError, match="has other weights than those"):
        train(base, data, {"tuner.init_from": "run"}, work_dir="third")
