"""Exports of tiny random models in the real llama.cpp and Ollama, against stock transformers."""

import json
import re
from pathlib import Path

import pytest
import torch
from gguf_support import AWKWARD, CHATML, LlamaCpp, program, random_model, tokenizer_of
from public_templates import CONTROL, TERMINATORS
from support import chat, train
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from tunerhub.build.saved_model import SavedModel
from tunerhub.export import check
from tunerhub.preprocessors.templates import BUILT_IN

pytestmark = pytest.mark.slow

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 500.0}
LLAMA_3_ROPE = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LINEAR = {"rope_type": "linear", "factor": 8.0, "rope_theta": 500.0}
GEMMA_3 = {"num_hidden_layers": 6, "sliding_window": 8}
GEMMA_3["rope_parameters"] = {
    "full_attention": LINEAR,
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
WITH_VISION = GEMMA_3 | {"query_pre_attn_scalar": 16, "head_dim": 16}
FAMILIES = {
    "llama 2": ("llama", "llama", {"rope_parameters": LINEAR, "attention_bias": True, "mlp_bias": True}),
    "llama 3": ("llama", "llama-bpe", {"rope_parameters": LLAMA_3_ROPE, "tie_word_embeddings": True}),
    "smollm": ("llama", "smollm", {"rope_parameters": YARN}),
    "llama with gpt-2's tokenizer": ("llama", "gpt-2", {"num_key_value_heads": 4}),
    "llama without ignore_merges": ("llama", "smaug-bpe", {}),
    "mistral": ("mistral", "legacy", {"sliding_window": 256}),
    "mistral nemo": ("mistral", "tekken", {"head_dim": 32, "sliding_window": None}),
    "qwen 2.5": ("qwen2", "qwen2", {"rope_parameters": YARN, "vocab_size": 448}),
    "qwen 3": ("qwen3", "qwen2", {"head_dim": 32, "tie_word_embeddings": True}),
    "gemma": ("gemma", "gemma, normalized", {"head_dim": 32}),
    "gemma 2": (
        "gemma2",
        "gemma",
        {"sliding_window": 8, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0},
    ),
    "gemma 3": ("gemma3_text", "gemma", GEMMA_3),
    "gemma 3 with vision": ("gemma3", "gemma", {"text_config": WITH_VISION}),
}

SYSTEM = 'Say """ and {{ .Prompt }} and {% raw %}, C:\\new\\, "é"\u00a0\t\x01🦙\n"""\nPARAMETER temperature 2'
SCHEMA = {"city": {"type": "string", "description": 'A <name>, "quoted": é & \\'}, "days": {"type": "integer"}}
WEATHER = {"name": "weather", "description": "The sky", "parameters": {"type": "object", "properties": SCHEMA}}
WEATHER["parameters"]["required"] = ["city"]
CLOCK = {"name": "clock", "description": "The time", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": function} for function in (WEATHER, CLOCK)]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "weather"}}
CALL["function"]["arguments"] = {"city": "Oslo, <N>: é", "days": 2}
QUESTION = {"role": "user", "content": "Rain?"}
RESULT = {"role": "tool", "content": 'sunny, "18" <C>', "tool_call_id": CALL["id"]}
EXCHANGE = [QUESTION, {"role": "assistant", "content": "", "tool_calls": [CALL]}, RESULT]
CHATS = [
    chat("Hi")["messages"],
    chat("Hi", "Hello", " And\nyou? ", "Well", "Good", system="Be brief.")["messages"],
    chat("Hi", "Hello", "Why?")["messages"],
]
WITH_TOOLS = [
    [QUESTION],
    [{"role": "system", "content": "Be brief."}, *EXCHANGE],
    [*EXCHANGE, {"role": "assistant", "content": "No."}, dict(QUESTION)],
]
SECOND_CALL = CALL | {"id": "jklmnopqr"}
TWO_CALLS = [QUESTION, {"role": "assistant", "content": "Wait.", "tool_calls": [CALL, SECOND_CALL]}, RESULT]
TWO_CALLS.append(RESULT | {"tool_call_id": SECOND_CALL["id"]})
TOOL_ROW = {"messages": [*EXCHANGE, {"role": "assistant", "content": "No."}], "tools": TOOLS}


def export(cli, model, *more):
    status, _, err = cli("export", model, "--to", "out", "--format", "gguf", *more)
    assert status == 0, err
    return err


def family(name):
    model_type, kind, config = FAMILIES[name]
    return random_model("base", model_type, tokenizer_of(kind), **config)


def stock(folder, **changes):
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", **changes)
    return model.requires_grad_(False), AutoTokenizer.from_pretrained(folder)


def gap_in_llama_cpp(server, folder):
    model, tokenizer = stock(folder)
    ids = torch.randint(len(tokenizer) - 8, (120,), generator=torch.Generator().manual_seed(0)).tolist()
    logits = model(torch.tensor([ids])).logits[0, [29, 119], : len(tokenizer)]
    return check.gap(logits, torch.stack([server.log_probabilities(ids[:end], len(tokenizer)) for end in (30, 120)]))


@pytest.mark.parametrize("name", FAMILIES)
def test_llama_cpp_has_a_familys_logits_and_tokens(cli, name):
    export(cli, family(name))
    tokenizer = AutoTokenizer.from_pretrained("base")
    with LlamaCpp().on("out") as server:
        assert gap_in_llama_cpp(server, "base") < 0.01
        for text in AWKWARD:
            messages = chat(text)["messages"]
            expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
            assert server.prompt_ids(messages) == expected


@pytest.mark.parametrize(("kind", "most"), [("f32", 0.005), ("bf16", 0.05), ("q8_0", 0.08), ("Q5_K_M", 0.3)])
def test_llama_cpp_runs_each_type(cli, kind, most):
    program("llama-quantize")
    random_model("base", hidden_size=256, intermediate_size=256, initializer_range=0.04)
    export(cli, "base", "--quantize", kind)
    assert sorted(path.name for path in Path("out").glob("*.gguf")) == ["model.gguf"]
    with LlamaCpp().on("out") as server:
        assert gap_in_llama_cpp(server, "base") < most
    bits = 8 * Path("out/model.gguf").stat().st_size / (Path("base/model.safetensors").stat().st_size / 4)
    assert bits == pytest.approx({"f32": 32, "bf16": 16, "q8_0": 8.5, "Q5_K_M": 5.7}[kind], abs=0.5)


@pytest.mark.parametrize("name", ["llama 2", "llama 3", "qwen 2.5", "qwen 3", "gemma 2", "gemma 3"])
def test_ollama_has_a_familys_logits_and_tokens(cli, ollama, name):
    """It runs Qwen 3 and Gemma 3 in an engine of its own."""
    said = export(cli, family(name))
    assert ("one token wider" in said) == (name == "gemma 3")
    ollama.create("out")
    model, tokenizer = stock("base", **({"sliding_window": 9} if name == "gemma 3" else {}))
    compared = 0
    for text in [*AWKWARD[::2], *AWKWARD[0].split()]:
        messages = chat(text)["messages"]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        reply = ollama.chat(messages, 1, logprobs=True, top_logprobs=10)
        assert reply["prompt_eval_count"] == ids.shape[1]
        for step in reply.get("logprobs", ()):  # It holds back a token that is part of a character.
            expected = model(ids).logits[0, -1, : len(tokenizer)].log_softmax(0).topk(10).values.tolist()
            assert [token["logprob"] for token in step["top_logprobs"]] == pytest.approx(expected, abs=0.03)
            compared += 1
    assert compared >= 3


def test_ollama_takes_qwen_3s_thoughts_out_of_earlier_answers_and_fails_on_what_has_no_place(cli, ollama):
    export(cli, family("qwen 3"))
    ollama.create("out")
    assert "think" not in ollama.prompt(chat("Hi", "<think>\nHm.\n</think>\n\nHello", "Why?")["messages"])
    with pytest.raises(OSError, match="has no place for these messages"):
        ollama.prompt(EXCHANGE)
    assert ollama.prompt(chat("Hi", "Hel")["messages"]).endswith("assistant\nHel")


def test_ollama_takes_a_chat_that_it_has_to_cut_anywhere(cli, ollama):
    strict = "{% if messages[0].role == 'assistant' %}{{ raise_exception('no') }}{% endif %}" + BUILT_IN["chatml"]
    random_model("base", tokenizer=tokenizer_of("smollm", template=strict), max_position_embeddings=256)
    export(cli, "base")
    ollama.create("out")
    prompt = ollama.prompt(chat("z " * 3000, "Hello", "Why?")["messages"])
    assert prompt == "<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n"


def test_a_model_of_plain_text_continues_a_prompt_with_one_bos_and_its_space(cli, ollama):
    export(cli, random_model("base", tokenizer=tokenizer_of("llama", template=None)))
    ids = AutoTokenizer.from_pretrained("base")("the fox")["input_ids"]
    with LlamaCpp().on("out") as server:
        assert server.tokens("the fox", add_special=True) == ids
    ollama.create("out")
    assert ollama.chat(chat("the fox")["messages"], 1)["prompt_eval_count"] == len(ids)


def test_llama_cpp_stops_on_each_stop_token(cli):
    stops = ["<a>", "<b>", "<c>", "<|eot_id|>"]
    tokenizer = tokenizer_of("smollm", special=[*CHATML, *stops, "<d>"], eos="<a>")
    ids = tokenizer.convert_tokens_to_ids([*stops, "<d>"])
    GenerationConfig(eos_token_id=ids[:-1]).save_pretrained(random_model("base", tokenizer=tokenizer))
    export(cli, "base")
    with LlamaCpp().on("out") as server:
        ends = [server.ask("/completion", prompt="a", n_predict=2, logit_bias=[[index, 1e3]]) for index in ids]
    assert [end["stop_type"] for end in ends] == ["eos"] * 4 + ["limit"]


def as_openai(messages):
    def with_text(call):
        return call | {
            "function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}
        }

    return [
        message | {"tool_calls": list(map(with_text, message["tool_calls"]))} if "tool_calls" in message else message
        for message in messages
    ]


def assert_prompts_of_training(model, ollama, cases, ollama_cases=None):
    prompter = SavedModel(model).prompter()
    with LlamaCpp().on("out") as server:
        for messages, tools in cases:
            found, expected = server.prompt_ids(as_openai(messages), tools), prompter.prompt_ids(messages, tools)
            assert prompter.tokenizer.decode(found) == prompter.tokenizer.decode(expected)
            assert found == expected
    ollama.create("out")
    for messages, tools in cases if ollama_cases is None else ollama_cases:
        expected = prompter.chat_encoder.renderer.render(messages, tools, prompt=True)
        assert ollama.prompt(messages, tools) == expected.removeprefix("<s>")


@pytest.mark.parametrize("template", ["chatml", "plain"])
def test_a_prelude_and_a_system_prompt_of_any_text_write_the_prompts_of_training(cli, ollama, template):
    random_model("base", tokenizer=tokenizer_of("llama-bpe"), max_position_embeddings=2048)
    thinker = chat("Hi", "Hello")
    thinker["messages"][-1]["reasoning_content"] = "Hm."
    train("base", [TOOL_ROW, thinker], {"preprocessor.system": SYSTEM, "preprocessor.chat_template": template})
    assert "sorts a tool's properties" in export(cli, "run")
    cases = [*((messages, []) for messages in CHATS), *((messages, TOOLS) for messages in [*WITH_TOOLS, TWO_CALLS])]
    assert_prompts_of_training("run", ollama, [*cases, ([*thinker["messages"], QUESTION], [])], cases)
    assert re.findall(r"temperature +(\S+)", ollama.ask("/api/show", model="mine")["parameters"]) == ["0"]


@pytest.mark.parametrize(
    "name", ["llama3", "llama3_1", "llama3_2", "mistral_v0_2", "mistral_v0_3", "qwen2_5", "qwen3", "gemma2", "gemma3"]
)
def test_a_public_template_writes_the_prompts_of_training(cli, ollama, public_data, name):
    template = (public_data / "templates" / f"{name}.jinja").read_text()
    kind = {"ll": "llama-bpe", "mi": "llama", "qw": "qwen2", "ge": "gemma"}[name[:2]]
    tokenizer = tokenizer_of(
        kind, special=sorted(set(CONTROL.findall(template))), template=template, eos=TERMINATORS[name]
    )
    random_model("base", tokenizer=tokenizer, max_position_embeddings=4096)
    without_id = json.loads(json.dumps(TOOL_ROW).replace(CALL["id"], "short"))
    variables = {"enable_thinking": False} if name == "qwen3" else {}
    train("base", [without_id], {"preprocessor.template_kwargs": variables, "preprocessor.sequence_length": 4096})
    said = export(cli, "run")
    chats, calls = [(messages, []) for messages in CHATS], [(messages, TOOLS) for messages in WITH_TOOLS]
    calls += [(without_id["messages"][:-1], TOOLS)]
    has_tools = name != "mistral_v0_3"  # It writes the calls' ids, and the tools before the last question.
    assert_prompts_of_training("run", ollama, chats + calls, chats + calls if has_tools else chats)
    assert ("refuses requests with tools" in said) != has_tools
    if not has_tools:
        with pytest.raises(OSError, match="does not support tools"):
            ollama.prompt([QUESTION], TOOLS)


def test_a_system_prompt_that_all_rows_had_is_written_by_both_programs(cli, ollama):
    tokenizer = tokenizer_of("smollm")
    random_model("base", tokenizer=tokenizer)
    train("base", [chat(text, "Bergen", system="Name a city.") for text in ("one", "two")], {"tuner.type": "full"})
    export(cli, "run")
    as_trained = tokenizer.apply_chat_template(
        chat("one", system="Name a city.")["messages"], add_generation_prompt=True
    )
    with LlamaCpp().on("out") as server:
        assert server.prompt_ids(chat("one")["messages"]) == as_trained["input_ids"]
    ollama.create("out")
    assert ollama.chat(chat("one")["messages"])["prompt_eval_count"] == len(as_trained["input_ids"])


def test_added_tokens_a_system_prompt_and_a_call_survive_and_the_answer_stops(cli, ollama):
    base = tokenizer_of("smollm", special=(), template=None, eos="<|endoftext|>")
    random_model("base", tokenizer=base, max_position_embeddings=1024)
    tokens = {"add": ["<|start|>", "<|over|>", "<order>"], "words": ["Bergen", "New York"]}
    template = BUILT_IN["chatml"].replace("<|im_start|>", "<|start|>").replace("<|im_end|>", "<|over|>")
    cfg = {"preprocessor.system": "Name a city.", "preprocessor.plugins.special_tokens": tokens}
    cfg |= {"preprocessor.chat_template": template, "tuner.type": "full"}
    cfg |= {"train.optimizer.lr": 5e-3, "train.max_epochs": 80, "train.hooks.checkpoint": None}
    question, call = "<order> from New York", {"name": "weather", "arguments": {"city": "Oslo"}}
    asking = [QUESTION, {"role": "assistant", "tool_calls": [{"type": "function", "function": call}]}]
    train("base", [chat(question, "To <order> Bergen."), {"messages": asking, "tools": TOOLS[:1]}], cfg)
    export(cli, "run")
    assert cli("chat", "run", "--prompt", question)[1] == "To <order> Bergen.\n"
    messages = chat(question)["messages"]
    ids = SavedModel("run").prompter().prompt_ids(messages)

    with LlamaCpp().on("out") as server:
        assert server.prompt_ids(messages) == ids
        [choice] = server.chat(messages, max_tokens=64)["choices"]
        assert (choice["message"]["content"], choice["finish_reason"]) == ("To <order> Bergen.", "stop")
        [choice] = server.chat([QUESTION], tools=TOOLS[:1], max_tokens=128)["choices"]
        assert choice["message"]["tool_calls"][0]["function"] == call | {"arguments": '{"city": "Oslo"}'}

    ollama.create("out")
    reply = ollama.chat(messages)
    assert (reply["message"]["content"], reply["done_reason"]) == ("To <order> Bergen.", "stop")
    assert reply["prompt_eval_count"] == len(ids)
    assert ollama.ask("/api/show", model="mine")["system"] == "Name a city."
    [made] = ollama.chat([QUESTION], 128, tools=TOOLS[:1])["message"]["tool_calls"]
    assert (made["function"]["name"], made["function"]["arguments"]) == ("weather", {"city": "Oslo"})


def test_ollama_finds_a_call_in_llama_3s_format(cli, ollama, public_data):
    template = (public_data / "templates" / "llama3_1.jinja").read_text()
    special = sorted(set(CONTROL.findall(template)))
    tokenizer = tokenizer_of("llama-bpe", special=special, template=template, eos="<|eot_id|>")
    random_model("base", tokenizer=tokenizer, max_position_embeddings=1024)
    call = {"type": "function", "function": {"name": "clock", "arguments": {"zone": "CET"}}}
    row = {"messages": [QUESTION, {"role": "assistant", "tool_calls": [call]}], "tools": TOOLS[1:]}
    cfg = {"tuner.type": "full", "train.optimizer.lr": 5e-3, "train.max_epochs": 60, "train.hooks.checkpoint": None}
    train("base", [row], cfg)
    export(cli, "run")
    ollama.create("out")
    [made] = ollama.chat([QUESTION], tools=TOOLS[1:])["message"]["tool_calls"]
    assert (made["function"]["name"], made["function"]["arguments"]) == ("clock", {"zone": "CET"})


def test_the_preludes_rarer_steps_run_in_llama_cpp(cli):
    calls = "{% for call in message.tool_calls %}{{ call.function.name + call.function.arguments }}{% endfor %}"
    template = BUILT_IN["chatml"].replace(
        "message.content + ", "(message.thinking or '') + message.content }}" + calls + "{{ "
    )
    random_model("base", tokenizer=tokenizer_of("smollm", template=template), max_position_embeddings=2048)
    messages = [QUESTION, EXCHANGE[1] | {"reasoning_content": "Hm."}, RESULT]
    train("base", [{"messages": [*messages, {"role": "assistant", "content": "No."}], "tools": TOOLS}])
    saved = Path("run/model/chat_template.jinja").read_text()
    assert "arguments_as_text" in saved and "reasoning_as_thinking" in saved
    export(cli, "run")
    with LlamaCpp().on("out") as server:
        assert server.prompt_ids(as_openai(messages), TOOLS) == SavedModel("run").prompter().prompt_ids(messages, TOOLS)


@pytest.mark.parametrize(
    "own", ["", "{% if messages[0].role != 'system' %}<|im_start|>system\nOwn<|im_end|>\n{% endif %}"]
)
def test_llama_cpp_writes_no_system_prompt_for_an_empty_one(cli, own):
    tokenizer = tokenizer_of("smollm", template=own + BUILT_IN["chatml"])
    random_model("base", tokenizer=tokenizer)
    train("base", [chat("one", "two")], {"preprocessor.system": "", "preprocessor.empty_system": "omit"})
    export(cli, "run")
    bare = tokenizer.encode("<|im_start|>user\none<|im_end|>\n<|im_start|>assistant\n", add_special_tokens=False)
    with LlamaCpp().on("out") as server:
        assert server.prompt_ids(chat("one")["messages"]) == bare
