"""What training writes for an answer is read back as that answer, whole and token by token."""

import json
import re
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from public_templates import NARROW_CALLS, TERMINATORS, tokenizer_for
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tunerhub.generation import asking
from tunerhub.generation.reading import ReplyReader
from tunerhub.generation.replies import Reply, TextStream, read_reply
from tunerhub.generation.samples import Decoding, Prompt, Sample
from tunerhub.preprocessors.cells import as_json
from tunerhub.preprocessors.chat import Chat
from tunerhub.preprocessors.messages import Conversation, read_messages
from tunerhub.testing import tiny_tokenizer

ARGUMENTS = {"city": 'Zürich, "Ost": 猫\n  x', "zip": "8000", "days": 3, "more": {"at": [1.5, None]}, "hot": True}
TYPES = {"city": "string", "zip": "string", "days": "integer", "more": "object", "hot": "boolean"}
PROPERTIES = {name: {"type": kind, "description": name} for name, kind in TYPES.items()}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}}
    for name, parameters in {
        "weather": {"type": "object", "properties": PROPERTIES, "required": ["city"]},
        "time": {"type": "object", "properties": {}, "required": []},
    }.items()
]
QUESTION = {"role": "user", "content": "Rain?"}


def call(name, arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


WEATHER, TIME = call("weather", ARGUMENTS), call("time", {})
ANY_TEMPLATE = [Reply("No.\n\n  {Ça} <b", "", []), Reply("No.", "Hm,\n\nwell.", []), Reply("", "", [WEATHER])]
SEVERAL_CALLS = [Reply("", "", [WEATHER, TIME]), Reply("One moment.", "Hm.", [TIME, WEATHER])]

# Formats that the folder of public templates lacks, in templates of our own: the Jinja for reasoning, and for a call.
OWN = {
    "qwen3_coder": (
        "<think>\n{{ why }}\n</think>\n\n",
        "\n<tool_call>\n<function={{ name }}>\n{% for key, value in arguments | items %}<parameter={{ key }}>\n"
        "{{ value }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
    ),
    "mistral_3": ("[THINK]{{ why }}[/THINK]", "[TOOL_CALLS]{{ name }}[ARGS]{{ arguments | tojson }}"),
    "deepseek_v3_1": (
        "<think>{{ why }}</think>",
        "{% if loop.first %}<｜tool▁calls▁begin｜>{% endif %}<｜tool▁call▁begin｜>{{ name }}<｜tool▁sep｜>"
        "{{ arguments | tojson }}<｜tool▁call▁end｜>{% if loop.last %}<｜tool▁calls▁end｜>{% endif %}",
    ),
    "lfm": (
        "<think>{{ why }}</think>",
        "<|tool_call_start|>[{{ name }}({% for key, value in arguments | items %}{{ key }}={{ value | tojson }}, "
        "{% endfor %})]<|tool_call_end|>",
    ),
    "unknown": ("<think>{{ why }}</think>", "<|do|>{{ name }} with {{ arguments | tojson }}<|done|>"),
}
MARKERS = re.compile(r"<\|[\w\"]+\|?>|<\w+\|>|<｜[^｜]+｜>|\[/?[A-Z_]{4,}\]|</?think>|</?tool_call>")


def own_tokenizer(name):
    reasoning, written = OWN[name]
    template = (
        "{{ tools | tojson }}{% for message in messages %}<|im_start|>{{ message.role }}\n"
        "{% set why = message.reasoning_content %}{% if why %}" + reasoning + "{% endif %}{{ message.content }}"
        "{% for call in message.tool_calls %}{% set name, arguments = call.function.name, call.function.arguments %}"
        + written
        + "{% endfor %}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    return tiny_tokenizer(MARKERS.findall(template), chat_template=template)


def prompter(tokenizer, **options):
    preprocessor = Chat(Chat.Options(**options))
    preprocessor.prepare(tokenizer, 4096)
    return preprocessor


def read(preprocessor, prompt, ids, tools=TOOLS):
    """The last id is the stop token. The stream must add up to the whole."""
    sample = Sample(Prompt(prompt), Decoding(len(ids)))
    sample.room = len(ids)
    stream, reader, parts = TextStream(preprocessor), ReplyReader(preprocessor, prompt, tools), []
    for number, token in enumerate(ids, 1):
        sample.append(token, is_stop=number == len(ids))
        parts += reader.feed(stream.new_text(sample), is_last=bool(sample.end))
    assert Reply.of(parts) == read_reply(preprocessor, sample, tools)
    return Reply.of(parts)


def read_back(preprocessor, reply):
    [example] = preprocessor.encode({"messages": [QUESTION, reply.as_message()], "tools": TOOLS})
    return read(preprocessor, preprocessor.prompt_ids([QUESTION], TOOLS), example.labels[example.labels >= 0].tolist())


@pytest.fixture(scope="module")
def plain():
    """Its markers are special tokens."""
    special = "<|im_start|> [TOOL_CALLS] <|channel|> <|message|> <|end|> <|start|> <|constrain|> <|python_tag|>"
    return prompter(tiny_tokenizer([*special.split(), "<think>", "</think>", "<|tool_call>", "<tool_call|>", '<|"|>']))


def read_text(preprocessor, text, tools=TOOLS):
    return read(preprocessor, [0], preprocessor.tokenizer.encode(f"{text}<|im_end|>"), tools)


@pytest.mark.slow
@pytest.mark.parametrize("tool_format", ["auto", "text"])
@pytest.mark.parametrize("name", TERMINATORS)
def test_what_a_public_template_trains_is_read_back(name, tool_format, public_data):
    preprocessor = prompter(tokenizer_for(name, public_data), tool_format=tool_format)
    is_narrow = name in NARROW_CALLS and tool_format == "auto"
    several = SEVERAL_CALLS[:1] if name == "mistral_v0_3" else []
    for reply in ANY_TEMPLATE + (several if is_narrow else SEVERAL_CALLS):
        assert read_back(preprocessor, reply) == reply


@pytest.mark.parametrize("name", [None, *sorted(OWN.keys() - {"unknown"})], ids=str)
def test_what_other_templates_train_is_read_back(name):
    preprocessor = prompter(own_tokenizer(name) if name else tiny_tokenizer())
    for reply in ANY_TEMPLATE + SEVERAL_CALLS:
        assert read_back(preprocessor, reply) == reply


def test_an_unknown_format_is_warned_of_unless_the_tokenizer_declares_it(capsys):
    asking.warn_of_unread_calls(prompter(own_tokenizer("unknown")), "mine")
    assert "tool_format=text" in capsys.readouterr().err
    tokenizer = own_tokenizer("unknown")
    transform = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    field = {"open_pattern": r"<\|do\|>(?P<name>\w+) with ", "close": "<|done|>", "content": "json", "repeats": True}
    tokenizer.response_template = {"fields": {"tool_calls": field | {"transform": transform}}}
    preprocessor = prompter(tokenizer)
    asking.warn_of_unread_calls(preprocessor, "mine")
    assert not capsys.readouterr().err
    assert read_back(preprocessor, SEVERAL_CALLS[1]) == SEVERAL_CALLS[1]
    assert read_text(preprocessor, "<|do|>time with {<|done|>") == Reply("time with {", "", [])


OSLO = call("weather", {"city": "Oslo"})
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{ANALYSIS}<|channel|>final<|message|>No.", Reply("No.", "Hm.", [])),
        (
            ANALYSIS + '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Oslo"}',
            Reply("", "Hm.", [OSLO]),
        ),
        (' to=functions.weather<|channel|>commentary json<|message|>{"city": "Oslo"}', Reply("", "", [OSLO])),
        (
            '<|channel>thought\nHm.\n<channel|><|tool_call>call:weather{city:<|"|>a:b<|"|>,days:3}<tool_call|>',
            Reply("", "Hm.", [call("weather", {"city": "a:b", "days": 3})]),
        ),
        (
            '<|python_tag|>{"name": "weather", "parameters": {"city": "Oslo"}}; {"name": "time", "parameters": {}}',
            Reply("", "", [OSLO, TIME]),
        ),
        ('weather\n{"city": "Oslo"}', Reply("", "", [OSLO])),
        ('A <tool_call>{"name": "time", "arguments": "{}"}</tool_call> B', Reply("A\nB", "", [TIME])),
        (
            '<tool_call>{"name": "weather", "arguments": {"city": "</tool_call>"}}</tool_call>',
            Reply("", "", [call("weather", {"city": "</tool_call>"})]),
        ),
        (
            '<tool_call>{</tool_call><tool_call>{"name": "time"}</tool_call>',
            Reply("<tool_call>{</tool_call>", "", [TIME]),
        ),
        ('[TOOL_CALLS][{"name": "time", ', Reply('[{"name": "time", ', "", [])),
        ("<think>\nHm, <tool_call>", Reply("", "Hm, <tool_call>", [])),
        ("<think></think>\n\n    indented", Reply("    indented", "", [])),
    ],
)
def test_what_models_write_by_themselves(plain, text, expected):
    assert read_text(plain, text) == expected


@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}\n</tool_call>',
        'Wait.\n<tool_call>\n{"name": "weather", "arguments": {"city": "Os',
        '<tool_call>{"name": "wether", "arguments": {}}</tool_call>',
        '<tool_call>{"name": ["time"], "arguments": {}}</tool_call>',
        '<tool_call>{"name": "weather", "arguments": ["Oslo"]}</tool_call>',
        '<tool_call>{"name": "weather", "city": "Oslo"}</tool_call>',
        '<tool_call>{"name": "weather", "arguments": {"days": NaN}}</tool_call>',
        '<tool_call>{"name": "weather", "arguments": {"days": 1, "days": 2}}</tool_call>',
        '<tool_call>{"name": "weather", "arguments": {"city": "\\ud83d"}}</tool_call>',
        "<tool_call><function=weather><parameter=city>Oslo</function></tool_call>",
        "<function_calls>weather(city=open('x'))</function_calls>",
        '{"name": "weather"}',
        'Send {"name": "time", "parameters": {}} or <think>x</think>.\n',
        "  weather\n",
    ],
)
def test_a_malformed_call_and_other_text_stay_content_to_the_letter(plain, text):
    assert read_text(plain, text) == Reply(text, "", [])


def test_without_tools_nothing_is_a_call_and_numbers_keep_their_spelling(plain):
    text = '<tool_call>{"name": "weather", "arguments": {"days": 1.50}}</tool_call>'
    assert read_text(plain, text, tools=()) == Reply(text, "", [])
    assert as_json(read_text(plain, text).tool_calls[0]["function"]["arguments"]) == '{"days": 1.50}'


@pytest.mark.slow
def test_the_parts_do_not_depend_on_where_the_text_is_cut(plain):
    pieces = [
        *("<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", ANALYSIS, "<|channel|>", "<|message|>"),
        *(
            "final",
            " to=functions.time",
            json.dumps({"name": "time", "arguments": {}}),
            "time",
            "{}",
            "\n",
            " ",
            "<",
            "a",
        ),
    ]

    @settings(max_examples=150, deadline=None, database=None, derandomize=True)
    @given(st.lists(st.sampled_from(pieces), max_size=8).map("".join), st.integers(1, 9))
    def check(text, size):
        reader = ReplyReader(plain, [0], TOOLS)
        parts = [part for at in range(0, len(text), size) for part in reader.feed(text[at : at + size], False)]
        whole = ReplyReader(plain, [0], TOOLS).feed(text, True)
        assert Reply.of(parts + reader.feed("", True)) == Reply.of(whole)

    check()


@pytest.mark.parametrize("continues", [False, True])
def test_a_long_stream_of_sentencepiece_keeps_its_spaces_and_characters(continues):
    pieces = ["<unk>", "▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    backend.decoder = decoders.Sequence(steps)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)
    text = "ab a " * 30 + "猫" * 50 + " " * 70 + "b"
    sample, streamed = Sample(Prompt([0]), Decoding(1)), []
    sample.room = len(tokenizer.encode(text))
    stream = TextStream(SimpleNamespace(tokenizer=tokenizer, answer_text=tokenizer.decode), continues=continues)
    for token in tokenizer.encode(text):
        sample.append(token, is_stop=False)
        streamed.append(stream.new_text(sample))
    assert "".join(streamed) == (f" {text}" if continues else text) and sum("猫" in piece for piece in streamed) == 50


@pytest.mark.slow
@pytest.mark.parametrize("name", TERMINATORS)
def test_a_required_call_is_begun_as_in_training(name, public_data):
    preprocessor = prompter(tokenizer_for(name, public_data))
    [example] = preprocessor.encode({"messages": [QUESTION, Reply("", "", [OSLO]).as_message()], "tools": TOOLS})
    for names in (["weather"], ["weather", "time"]):
        prompt, answer, _ = asking.begun_call(preprocessor, Conversation([QUESTION], TOOLS), names)
        assert answer and example.input_ids[: len(prompt + answer)].tolist() == prompt + answer
        assert ("weather" in preprocessor.answer_text(answer)) == (names == ["weather"])


@pytest.mark.slow
@pytest.mark.parametrize("name", TERMINATORS)
def test_a_clients_result_is_asked_about_as_in_training(name, public_data):
    preprocessor = prompter(tokenizer_for(name, public_data))
    sent = {"id": "call_0123456789abcdef", **call("weather", '{"city": "Oslo"}')}
    messages = [{"role": "system", "content": "Be brief."}, QUESTION]
    messages.append({"role": "assistant", "content": None, "refusal": None, "tool_calls": [sent]})
    messages.append({"role": "tool", "tool_call_id": sent["id"], "content": "sunny"})
    ids = asking.checked_prompt(preprocessor, Conversation(read_messages(messages, "messages"), TOOLS)).prompt
    examples = preprocessor.encode({"messages": [*messages, {"role": "assistant", "content": "No."}], "tools": TOOLS})
    assert examples[-1].input_ids[: len(ids)].tolist() == ids
