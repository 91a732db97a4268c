"""Which tokens have loss, under real chat templates and made-up ones."""

import json
import random
import re
from functools import partial
from pathlib import Path

import pytest
from public_templates import EOS, IM_END, NARROW_CALLS, TERMINATORS, tokenizer_for
from support import chat, pairs, prepared, train, trained_runs
from transformers import AutoTokenizer, ByT5Tokenizer

from tunerhub import RowError, UserError
from tunerhub.preprocessors.chat import Chat
from tunerhub.preprocessors.templates import BUILT_IN
from tunerhub.testing import tiny_model, tiny_tokenizer

# Those whose generation prompt is not how they write an earlier answer, and what an answer must then start with.
PROMPTS_OTHERWISE = {"deepseek_r1": "</think>\n\n", "deepseek_v3": "</think>\n\n", "baichuan2": ""}
EMPTY_THINKING = re.compile(r"^\s*<think>\s*</think>")
TOOL = {"name": "weather", "description": "Reads the sky.", "parameters": {"type": "object", "properties": {}}}


def encoder(tokenizer, **options):
    preprocessor = Chat(Chat.Options(**options))
    preprocessor.prepare(tokenizer, 10_000)
    return preprocessor


@pytest.fixture
def stock(public_data):
    return partial(tokenizer_for, public_data=public_data)


def trained_text(examples, tokenizer):
    return "|".join(run for example in examples for run in trained_runs(example, tokenizer))


def random_conversation(rng):
    def text():
        words = ["yes", "The answer", "is", "猫", "😀", "a\nb", "<b>", "user", "assistant", "{}", "1.", "Answer:", "é"]
        return " ".join(rng.choices(words, k=rng.choice((1, 1, 2, 6))))

    return chat(*(text() for _ in range(2 * rng.randint(1, 4))))


def test_the_table_covers_every_public_template(public_data):
    assert {path.stem for path in (public_data / "templates").glob("*.jinja")} == TERMINATORS.keys()


@pytest.mark.parametrize("name", PROMPTS_OTHERWISE)
def test_an_answer_goes_on_from_a_generation_prompt_that_the_template_does_not_repeat(stock, name):
    tokenizer, rng = stock(name), random.Random(name)
    preprocessor, lead, end = encoder(tokenizer), PROMPTS_OTHERWISE[name], TERMINATORS[name] or EOS
    for _ in range(40):
        messages = random_conversation(rng)["messages"]
        expected = []
        for at in range(1, len(messages), 2):
            prompt = tokenizer.apply_chat_template(messages[:at], add_generation_prompt=True, tokenize=False)
            answer = lead + messages[at]["content"] + end
            expected.append((prompt + answer, [answer]))
        examples = preprocessor.encode({"messages": messages})
        assert [(tokenizer.decode(found.input_ids), trained_runs(found, tokenizer)) for found in examples] == expected


@pytest.mark.parametrize("name", [name for name in TERMINATORS if name not in PROMPTS_OTHERWISE])
def test_ids_are_the_templates_and_labels_are_the_answers_with_their_terminators(stock, name):
    tokenizer, rng, terminator = stock(name), random.Random(name), TERMINATORS[name]
    preprocessor = encoder(tokenizer)
    for _ in range(40):
        row = random_conversation(rng)
        [example] = preprocessor.encode(row)
        expected = tokenizer.apply_chat_template(row["messages"])["input_ids"]
        assert example.input_ids.tolist() == expected + ([] if terminator else [tokenizer.eos_token_id])
        answers = [message["content"] for message in row["messages"][1::2]]
        between = terminator or ("<|user|>" if name.startswith("glm") else EOS)
        ends = [between] * (len(answers) - 1) + [terminator or EOS]
        runs = [EMPTY_THINKING.sub("", run).lstrip() for run in trained_runs(example, tokenizer)]
        assert runs == [answer + end for answer, end in zip(answers, ends, strict=True)]
    assert tokenizer.convert_tokens_to_ids(terminator or EOS) in preprocessor.stop_ids


@pytest.mark.parametrize("name", TERMINATORS)
def test_a_system_prompt_is_in_front_of_every_answer_and_never_trained(stock, name):
    tokenizer = stock(name)
    examples = encoder(tokenizer).encode(chat("Q1", "A1", "Q2", "A2", system="Be brief."))
    assert all(tokenizer.decode(example.input_ids).count("Be brief.") == 1 for example in examples)
    assert re.findall(r"Q\d|A\d|brief", trained_text(examples, tokenizer)) == ["A1", "A2"]


@pytest.mark.parametrize("name", TERMINATORS)
@pytest.mark.parametrize("inline", [False, True])
def test_the_reasoning_of_every_turn_is_trained_once(stock, name, inline):
    tokenizer, row = stock(name), chat("Q1", "A1", "Q2", "A2", "Q3", "A3")
    for number, message in enumerate(row["messages"][1::2], 1):
        tagged = {"content": f"<think>\nR{number}\n</think>\n\nA{number}"}
        message.update(tagged if inline else {"reasoning_content": f"R{number}"})
    examples = encoder(tokenizer).encode(row)
    assert re.findall(r"[QRA]\d", trained_text(examples, tokenizer)) == ["R1", "A1", "R2", "A2", "R3", "A3"]
    if name in ("qwen3", "glm4_moe", "deepseek_r1", "deepseek_v3"):
        for turn, example in enumerate(examples):
            prompt = tokenizer.apply_chat_template(
                row["messages"][: 2 * turn + 1], add_generation_prompt=True, tokenize=False
            )
            assert tokenizer.decode(example.input_ids[example.labels == -100]).startswith(prompt)
            assert (
                tokenizer.decode(example.input_ids).removeprefix(prompt.removesuffix("<think>\n")).count("<think>") == 1
            )
        assert len(examples) == 3


@pytest.mark.parametrize("name", TERMINATORS)
@pytest.mark.parametrize("calls", [1, 2])
def test_schemas_are_in_the_prompt_calls_are_trained_and_results_are_not(stock, name, calls):
    tokenizer = stock(name)
    asked = [{"function": {"name": "weather", "arguments": {f"city{n}": f"Oslo{n}"}}} for n in range(calls)]
    messages = [
        {"role": "user", "content": "Q1"},
        {"role": "assistant", "content": "Checking.", "tool_calls": asked},
        *({"role": "tool", "content": f"RESULT{n}"} for n in range(calls)),
        *chat("-", "A1", "Q2", "A2")["messages"][1:],
    ]
    row = {"messages": messages, "tools": [TOOL]}
    if name in NARROW_CALLS:
        with pytest.raises(RowError, match=r"preprocessor\.tool_format=text"):
            encoder(tokenizer).encode(row)
    examples = encoder(tokenizer, tool_format="text" if name in NARROW_CALLS else "auto").encode(row)
    assert all("Reads the sky." in tokenizer.decode(example.input_ids) for example in examples)
    assert f"RESULT{calls - 1}" in tokenizer.decode(examples[-1].input_ids)
    found = re.findall(r"Checking|Oslo\d|[QA]\d|RESULT|sky", trained_text(examples, tokenizer))
    assert sorted(found) == ["A1", "A2", "Checking", *(f"Oslo{n}" for n in range(calls))]


def test_mistral_gets_its_system_prompt_where_it_will_be_at_inference(stock):
    tokenizer, row = stock("mistral_v0_3"), chat("Q1", "A1", "Q2", "A2", system="S")
    assert [tokenizer.decode(example.input_ids) for example in encoder(tokenizer).encode(row)] == [
        "<s>[INST] S\n\nQ1[/INST] A1</s>",
        "<s>[INST] Q1[/INST] A1</s>[INST] S\n\nQ2[/INST] A2</s>",
    ]


def test_what_the_generation_prompt_supplies_is_not_trained(stock):
    tokenizer, row = stock("qwen3"), chat("Q1", "<b>", "Q2", "A2")
    [thinking] = encoder(tokenizer).encode(row)
    not_thinking = encoder(tokenizer, template_kwargs={"enable_thinking": False}).encode(row)
    assert trained_runs(thinking, tokenizer) == [f"<b>{IM_END}", f"<think>\n\n</think>\n\nA2{IM_END}"]
    assert trained_text(not_thinking, tokenizer) == f"<b>{IM_END}|A2{IM_END}"


def test_llama_3_2_writes_the_runs_date(stock):
    tokenizer = stock("llama3_2")
    [example] = encoder(tokenizer, date="2020-02-29").encode(chat("Q", "A"))
    assert "Today Date: 29 Feb 2020" in tokenizer.decode(example.input_ids)


@pytest.mark.parametrize(
    "texts", [("Say yes", "yes"), ("a", "a"), ("Q", "ends in a space "), ("Q", "\nstarts so"), ("Q", "")]
)
def test_only_the_assistants_own_span_has_labels_when_pad_is_eos(texts):
    tokenizer = tiny_tokenizer(pad_token=IM_END)
    [example] = encoder(tokenizer).encode(chat(*texts, *texts))
    assert [run.lstrip("\n") for run in trained_runs(example, tokenizer)] == [texts[1].lstrip("\n") + IM_END] * 2
    assert example.labels[-2:].tolist() == [tokenizer.eos_token_id, -100]


@pytest.mark.parametrize("template", ["{{ bos_token }}" + BUILT_IN["chatml"], "plain"])
def test_there_is_one_bos_in_training_and_in_a_prompt(template):
    tokenizer = tiny_tokenizer(bos_token="<s>")
    preprocessor = encoder(tokenizer, chat_template=template)
    ids, prompt = (
        preprocessor.encode(chat("Q", "A"))[0].input_ids.tolist(),
        preprocessor.prompt_ids(chat("Q")["messages"]),
    )
    assert ids.count(tokenizer.bos_token_id) == 1 and ids[0] == tokenizer.bos_token_id
    assert ids[: len(prompt)] == prompt


def test_a_token_that_merges_across_the_join_is_trained(llama):
    tokenizer = tiny_tokenizer()
    assert tokenizer.tokenize("Answer: yes")[-1] == "Ġyes"
    template = (
        "{% for m in messages %}{{ 'Answer: ' + m.content + eos_token if m.role == 'assistant' else m.content + ' ' }}"
        "{% endfor %}{{ 'Answer: ' if add_generation_prompt }}"
    )
    [example] = encoder(tokenizer, chat_template=template).encode(chat("Q", "yes"))
    [raw] = prepared(
        llama, [{"p": "Answer: ", "a": "yes"}], {"preprocessor": {"type": "text", "src_txt": "p", "tgt_txt": "a"}}
    ).train
    assert trained_runs(example, tokenizer) == trained_runs(raw, tokenizer) == [f" yes{IM_END}"]


@pytest.mark.parametrize(("train_on", "expected"), [("assistant", ["A1", "A3"]), ("last", ["A3"]), ("all", None)])
def test_train_on_and_a_messages_weight(train_on, expected):
    tokenizer, row = tiny_tokenizer(), chat("Q1", "A1", "Q2", "A2", "Q3", "A3", "Q4")
    row["messages"][3]["weight"] = 0
    [example] = encoder(tokenizer, train_on=train_on).encode(row)
    everything = [tokenizer.decode(example.input_ids[1:])]
    assert trained_runs(example, tokenizer) == ([text + IM_END for text in expected] if expected else everything)


def test_a_tokenizer_without_offsets_gives_the_same_mask():
    tokenizer = ByT5Tokenizer()
    assert not tokenizer.is_fast
    [example] = encoder(tokenizer, chat_template="plain").encode(chat("Q1", "猫 A1", "Q2", "A2"))
    assert trained_runs(example, tokenizer) == ["猫 A1</s>", "A2</s>"]


def test_a_template_that_ends_only_the_last_answer_differently_trains_each_as_generated():
    template = (
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
        "{{ '<|return|>' if loop.last and m.role == 'assistant' else '<|end|>' }}{% endfor %}"
        "{{ '<|assistant|>' if add_generation_prompt }}"
    )
    tokenizer = tiny_tokenizer(["<|user|>", "<|assistant|>", "<|end|>", "<|return|>"], chat_template=template)
    assert (
        trained_text(encoder(tokenizer).encode(chat("Q1", "A1", "Q2", "A2")), tokenizer) == "A1<|return|>|A2<|return|>"
    )


def test_a_template_may_respell_text_but_not_leave_a_message_out():
    tokenizer = tiny_tokenizer()
    shouting = encoder(
        tokenizer, chat_template=BUILT_IN["chatml"].replace("message.content", "message.content | upper")
    )
    row = chat("one", "two", "three", "four")
    assert trained_text(shouting.encode(row), tokenizer) == f"TWO{IM_END}|FOUR{IM_END}"
    forgetful = BUILT_IN["chatml"].replace(
        "in messages", "in messages if message.role != 'system' or message == messages[0]"
    )
    row["messages"].insert(2, {"role": "system", "content": "Now in French."})
    with pytest.raises(RowError, match="leaves out message 3, whose role is system"):
        encoder(tokenizer, chat_template=forgetful).encode(row)


def test_a_terminator_that_is_not_a_token_is_refused(chats):
    model = tiny_model("model", tokenizer=tiny_tokenizer([], EOS))
    with pytest.raises(UserError, match=re.escape("ends answers with <|im_end|>, which is not a token")):
        prepared(model, chats)
    assert not prepared(model, chats, {"preprocessor.plugins.special_tokens.add": [IM_END]}).stats.of("warning")


def test_a_base_model_gets_a_template_that_is_saved_only_if_it_was_used(chats):
    model = tiny_model("model", tokenizer=tiny_tokenizer([], EOS, chat_template=None))
    saved = AutoTokenizer.from_pretrained(train(model, [chat("Q", "A")]).model_dir)
    assert saved.apply_chat_template(chat("Q", "A")["messages"], tokenize=False) == "User:\nQ\n\nAssistant:\nA</s>\n\n"
    assert not AutoTokenizer.from_pretrained(train(model, [{"text": "a b"}], work_dir="text").model_dir).chat_template


def test_a_template_file_is_used_and_saved(llama, chats):
    Path("mine.jinja").write_text("Mine. " + BUILT_IN["chatml"])
    saved = train(llama, chats, {"preprocessor.chat_template": "mine.jinja"}).model_dir
    assert (saved / "chat_template.jinja").read_text() == Path("mine.jinja").read_text()


@pytest.mark.parametrize("bos", [None, "<s>"])
@pytest.mark.parametrize("text", ["a b", f"a b{IM_END}", f"a b{IM_END}\n", "BOSa b"])
def test_text_gets_exactly_one_trained_eos_and_at_most_one_bos(text, bos):
    tokenizer = tiny_tokenizer(bos_token=bos, pad_token=IM_END)
    [example] = prepared(tiny_model("model", tokenizer=tokenizer), [{"text": text.replace("BOS", bos or "")}]).train
    expected = [*tokenizer.encode("a b"), tokenizer.eos_token_id]
    assert pairs([example]) == [(expected, [-100, *expected[1:]])]


def test_a_cut_answer_gets_no_eos_and_a_prompt_that_fills_the_length_is_dropped(llama):
    rows = [chat("one", "two")] * 7 + [chat("q" * 40, "two")] * 2 + [chat("one", "z" * 40)]
    with pytest.raises(UserError, match=r"3 of 10 rows would be dropped or incomplete, more than dataset.max_dropped"):
        prepared(llama, rows, {"preprocessor.sequence_length": 16})
    cfg = {"preprocessor.sequence_length": 16, "dataset.max_dropped": 0.3}
    data = prepared(llama, rows, cfg)
    assert (len(data.train), len(data.train[7])) == (8, 16)
    assert set(trained_runs(data.train[7], data.preprocessor.tokenizer)[0]) == {"z"}
    dropping = train(llama, rows, cfg, {"preprocessor.overflow": "drop"})
    assert json.loads((dropping.work_dir / "summary.json").read_text())["dropped"] == {"longer than 16 tokens": 3}
    with pytest.raises(UserError, match=r"train_dataset, row 8: the example has 5\d tokens"):
        prepared(llama, rows, cfg | {"preprocessor.overflow": "error"})


@pytest.mark.parametrize("size", [15, 16, 17, 31, 32, 33])
def test_long_text_is_split_into_windows_that_lose_nothing(llama, size):
    data = prepared(llama, [{"text": "z" * size}], {"preprocessor.sequence_length": 16})
    tokenizer = data.preprocessor.tokenizer
    assert "".join(tokenizer.decode(example.input_ids) for example in data.train) == "z" * size + IM_END
    assert data.train.longest == 16 or size == 16
    assert data.train[-1].labels[-1] == tokenizer.eos_token_id


@pytest.mark.parametrize("seed", range(5))
def test_concatenated_text_fills_every_window_but_the_last(llama, seed):
    rng = random.Random(seed)
    texts = [rng.choice("qzj") * rng.choice((1, 3, 15, 40)) for _ in range(300)]
    data = prepared(
        llama, [{"text": text} for text in texts], {"preprocessor": {"sequence_length": 16, "concatenate": True}}
    )
    tokenizer = data.preprocessor.tokenizer
    assert "".join(tokenizer.decode(example.input_ids) for example in data.train) == IM_END.join([*texts, ""])
    assert {(len(example), example.targets) for example in list(data.train)[:-2]} == {(16, 15)}


def calling(*cities):
    calls = [
        {"id": f"call_{city}_0123456789", "function": {"name": "weather", "arguments": {"city": city}}}
        for city in cities
    ]
    return {"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "tool_calls": calls}], "tools": [TOOL]}


def test_a_template_that_writes_only_the_first_call_loses_none():
    first = "message.content + (message.tool_calls[0].function | tojson if message.tool_calls else '')"
    tokenizer = tiny_tokenizer(chat_template=BUILT_IN["chatml"].replace("message.content", first))
    assert "<tool_call>" not in trained_text(encoder(tokenizer).encode(calling("X")), tokenizer)
    with pytest.raises(RowError, match=r"leaves out a tool call of message 2. With preprocessor.tool_format=text"):
        encoder(tokenizer).encode(calling("X", "Y"))
    as_text = encoder(tokenizer, tool_format="text")
    one, two = (trained_text(as_text.encode(calling(*cities)), tokenizer) for cities in ("X", "XY"))
    assert (one.count("<tool_call>"), two.count("<tool_call>"), re.findall("[XY]", two)) == (1, 2, ["X", "Y"])


def test_mistral_keeps_its_own_call_syntax_whatever_the_ids(stock):
    tokenizer = stock("mistral_v0_3")
    assert trained_text(encoder(tokenizer).encode(calling("X")), tokenizer).startswith("[TOOL_CALLS]")


def test_any_call_of_the_clock_gets_the_runs_date():
    template = "{% set style = '%A %-d %B %Y' %}{{ strftime_now(format=style) }}." + BUILT_IN["chatml"]
    tokenizer = tiny_tokenizer(chat_template=template)
    [example] = encoder(tokenizer, date="2020-02-09").encode(chat("Q", "A"))
    assert tokenizer.decode(example.input_ids).startswith("Sunday 9 February 2020.<|im_start|>")


@pytest.mark.parametrize("name", TERMINATORS)
def test_real_rows_with_reasoning_and_tools_train_every_answer_under_every_template(stock, public_data, name):
    tokenizer = stock(name)
    # MiniCPM3's template recurses without end on these rows' schemas, whose types are Python's.
    preprocessor = encoder(tokenizer, tool_format="text" if name in (*NARROW_CALLS, "minicpm3_tools") else "auto")
    for line in (public_data / "real" / "messages_parts_reason_tools.jsonl").read_text().splitlines()[:8]:
        row = json.loads(line)
        trained = trained_text(preprocessor.encode(row), tokenizer)
        for message in (message for message in row["messages"] if message["role"] == "assistant"):
            for part in message["content"]:
                text = json.loads(part["value"])["name"] if part["type"] == "tool_call" else part["value"]
                assert all(piece.strip() in trained for piece in re.split("</?think>", text))
