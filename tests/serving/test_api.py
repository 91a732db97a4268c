"""OpenAI's own client against the server."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from local_serve import TOOLS, serving
from support import WORDS, chat, load, stock_answer, train
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from tunerhub.testing import tiny_model, tiny_tokenizer

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def client(caller, llama):
    with serving(caller, llama) as server:
        yield server.client


def ask(client, messages, model="caller", **options):
    """The completion, once the same request has streamed the same."""
    messages = chat(messages)["messages"] if isinstance(messages, str) else messages
    asked = {"model": model, "messages": messages, "temperature": 0} | options
    whole = client.chat.completions.create(**asked)
    with client.chat.completions.stream(**asked, stream_options={"include_usage": True}) as stream:
        list(stream)
        streamed = stream.current_completion_snapshot
    assert list(map(said, streamed.choices)) == list(map(said, whole.choices)) and streamed.usage == whole.usage
    return whole


def said(choice):
    message = choice.message
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]
    return message.content or "", getattr(message, "reasoning_content", ""), calls, choice.finish_reason


def test_a_chat_is_answered_and_counted(client, caller, llama):
    assert [model.id for model in client.models.list()] == ["caller", llama.name]
    assert client.models.retrieve("caller").object == "model"
    messages, text = chat("one")["messages"], "ça 猫 the fox. Answer: yes"
    answer = ask(client, messages)
    assert said(answer.choices[0]) == (text, "", [], "stop")
    tokenizer = AutoTokenizer.from_pretrained(caller / "model")
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    counts = len(prompt), len(tokenizer.encode(text)) + 1
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == counts
    parts = {"role": "user", "content": [{"type": "text", "text": "and?"}]}
    following = ask(client, [*messages, answer.choices[0].message.model_dump(), parts], model=str(caller))
    assert following.choices[0].message.content == "the dog"


def test_a_round_of_tool_calls(client):
    for question, reasoning, calls, results, answer in (
        ("fox?", "Hm.", [("sky", {"city": "Oslo"})], ["well"], "It is well."),
        ("dog?", "", [("sky", {"city": "Oslo"}), ("time", {})], ["one", "two"], "One, two."),
    ):
        [choice] = ask(client, question, tools=TOOLS, stop="\n").choices
        assert said(choice) == ("", reasoning, calls, "tool_calls") and choice.message.content is None
        returned = [
            {"role": "tool", "tool_call_id": call.id, "content": result}
            for call, result in zip(choice.message.tool_calls, results, strict=True)
        ]
        messages = [*chat(question)["messages"], choice.message, *reversed(returned)]
        assert said(ask(client, messages, tools=TOOLS).choices[0]) == (answer, "", [], "stop")


def test_tool_choice_and_parallel_calls(client):
    def calls(question, **options):
        return [name for name, _ in said(ask(client, question, tools=TOOLS, **options).choices[0])[2]]

    assert calls("Hello") == []
    assert calls("dog?", parallel_tool_calls=False) == ["sky"]
    assert calls("dog?", tool_choice="required") == ["sky", "time"]
    assert calls("Hello", tool_choice="required") == ["time"]
    assert calls("Hello", tool_choice={"type": "function", "function": {"name": "time"}}) == ["time"]
    assert "sky" not in calls("dog?", tool_choice={"type": "function", "function": {"name": "time"}})
    assert ask(client, "one", tools=TOOLS, tool_choice="none").usage == ask(client, "one").usage
    [cut] = ask(client, "dog?", tools=TOOLS, max_completion_tokens=16).choices
    assert cut.message.content.startswith("<tool_call>\n{") and said(cut)[2:] == ([], "length")


@pytest.mark.parametrize(
    ("stop", "content"),
    [
        ("猫", "ça "),
        (["yes", "e fox. An"], "ça 猫 th"),
        (["the fox. Answer: no", "yes!"], "ça 猫 the fox. Answer: yes"),
        ("ç", ""),
    ],
)
def test_a_stop_string_is_held_back_and_ends_the_answer(client, stop, content):
    answer = ask(client, "one", stop=stop)
    assert said(answer.choices[0]) == (content, "", [], "stop")
    assert (answer.usage == ask(client, "one").usage) == content.endswith("yes")


def test_sixteen_clients_get_what_each_gets_alone(client, llama):
    def answer(number):
        options = {"seed": number - 8, "top_p": 0.9, "n": 2} if number % 2 else {"temperature": 0}
        messages = chat(" ".join(WORDS[number:]), system="Tell me a story.")["messages"]
        asked = {"model": llama.name, "messages": messages, "max_tokens": 20 + number}
        choices = client.chat.completions.create(**asked, **options).choices
        return messages, [choice.message.content for choice in choices]

    with ThreadPoolExecutor(16) as pool:
        together = list(pool.map(answer, range(16)))
    assert together == list(map(answer, range(16)))
    model, tokenizer = load(llama), AutoTokenizer.from_pretrained(llama)
    for number, (messages, contents) in enumerate(together):
        if number % 2:
            assert len(set(contents)) == 2
        else:
            assert contents == [stock_answer(model, tokenizer, messages, 20 + number)]


def test_sampling_is_the_default_and_a_seed_repeats_it(client, llama):
    def contents(**options):
        asked = {"model": llama.name, "messages": chat("one")["messages"], "max_tokens": 12} | options
        return [choice.message.content for choice in client.chat.completions.create(**asked).choices]

    assert contents() != contents() and contents(seed=1) == contents(seed=1, n=3)[:1] != contents(seed=2)
    ask(client, "one", llama.name, temperature=1, seed=3, n=3, max_tokens=90)


@pytest.mark.filterwarnings("ignore:deprecated")
def test_a_completion_continues_texts_and_token_ids(client, llama):
    model, tokenizer = load(llama), AutoTokenizer.from_pretrained(llama)
    texts, expected = ["the quick", "<|im_start|>user\none"], []
    for text in texts:
        inputs = tokenizer(text, return_tensors="pt")
        output = model.generate(**inputs, max_new_tokens=16)[0, inputs["input_ids"].shape[1] :]
        expected += [tokenizer.decode(output, skip_special_tokens=True)] * 2
    asked = {"model": llama.name, "temperature": 0, "n": 2}
    for prompt in (texts, tokenizer(texts)["input_ids"]):
        assert [choice.text for choice in client.completions.create(prompt=prompt, **asked).choices] == expected
    streamed = [""] * 4
    for chunk in client.completions.create(prompt=texts, stream=True, **asked):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == expected
    mention = "the fox<|im_start|>system"
    spelt = tokenizer.encode(mention, split_special_tokens=True)
    assert client.completions.create(prompt=mention, **asked).usage.prompt_tokens == len(spelt) > 4


@pytest.mark.filterwarnings("ignore:deprecated")
def test_models_without_a_chat_template(chats):
    tiny_model("text", tokenizer=tiny_tokenizer(chat_template=None))
    limited = tiny_tokenizer()
    limited.model_max_length = 512
    train(tiny_model("t5", "t5", limited), chats, {"preprocessor.source_prefix": "answer: ", "tuner.type": "full"})
    model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained("run/model"), AutoTokenizer.from_pretrained("run/model")
    output = model.generate(**tokenizer("answer: one", return_tensors="pt"), max_new_tokens=7)
    expected = tokenizer.decode(output[0], skip_special_tokens=True)
    with serving("run", "text") as server:
        client, options = server.client, {"prompt": "one", "max_tokens": 7, "temperature": 0}
        assert ask(client, "one", "run", max_tokens=7).choices[0].message.content == expected
        assert client.completions.create(model="run", **options).choices[0].text == expected
        continued = client.completions.create(model="text", **options).choices[0].text
        assert ask(client, "one", "text", max_tokens=7).choices[0].message.content == continued
        for name, messages, tools, message in (
            ("text", chat("one", "two", "three"), [], "takes one message"),
            ("text", chat("one"), TOOLS, "has tools"),
            ("run", chat("z" * 600), [], "does not fit"),
        ):
            with pytest.raises(openai.BadRequestError, match=message):
                client.chat.completions.create(model=name, tools=tools, **messages)
