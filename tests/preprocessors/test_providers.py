"""A provider's row gives the examples of the same conversation in OpenAI's shape."""

import csv
import json
import re
from pathlib import Path

import pytest
from support import chat, pairs, prepared, write_rows

from tunerhub import UserError

CITY = {"type": "object", "properties": {"cityName": {"type": "array", "items": {"type": "string"}}}}
ROME, OSLO = ({"cityName": [name]} for name in ("Rome", "Oslo"))
NAMED = {"name": "weather", "description": "Looks outside."}
TOOLS = [{"type": "function", "function": NAMED | {"parameters": CITY}}]
PLAIN = {
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Q"},
        {
            "role": "assistant",
            "reasoning_content": "Hmm.",
            "content": "Look.",
            "tool_calls": [
                {"id": name, "type": "function", "function": {"name": "weather", "arguments": json.dumps(city)}}
                for name, city in (("a", ROME), ("b", OSLO))
            ],
        },
        {"role": "tool", "tool_call_id": "a", "content": '{"sky": "sun"}'},
        {"role": "tool", "tool_call_id": "b", "content": '{"sky": "snow"}'},
        {"role": "user", "content": "And?"},
        {"role": "assistant", "content": "A"},
    ],
    "tools": TOOLS,
}
CACHED = {"cache_control": {"type": "ephemeral"}}
ANTHROPIC = {
    "system": [{"type": "text", "text": "Be "}, {"type": "text", "text": "brief.", **CACHED}],
    "messages": [
        {"role": "user", "content": "Q"},
        {
            "id": "msg_1",
            "type": "message",
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Hmm.", "signature": "c2ln" * 100},
                {"type": "redacted_thinking", "data": "c2VjcmV0"},
                {"type": "text", "text": "Look.", "citations": None},
                {"type": "tool_use", "id": "a", "name": "weather", "input": ROME},
                {"type": "tool_use", "id": "b", "name": "weather", "input": OSLO, **CACHED},
            ],
            "stop_reason": "tool_use",
            "usage": {"input_tokens": 3},
        },
        {
            "role": "user",
            "content": [
                {"type": "tool_result", "tool_use_id": "b", "content": [{"type": "text", "text": '{"sky": "snow"}'}]},
                {"type": "tool_result", "tool_use_id": "a", "content": '{"sky": "sun"}', "is_error": False},
                {"type": "text", "text": "And?"},
            ],
        },
        {"role": "assistant", "content": [{"type": "text", "text": "A"}]},
    ],
    "tools": [{"input_schema": CITY, **NAMED, **CACHED}],
}
IN_CAPITALS = {"type": "OBJECT", "properties": {"cityName": {"type": "ARRAY", "items": {"type": "STRING"}}}}
GEMINI = {
    "systemInstruction": {"role": "user", "parts": [{"text": "Be brief."}]},
    "contents": [
        {"parts": [{"text": "Q"}]},
        {
            "role": "model",
            "parts": [
                {"text": "Hmm.", "thought": True},
                {"text": "Look."},
                {"functionCall": {"id": "a", "name": "weather", "args": ROME}, "thoughtSignature": "c2ln"},
                {"functionCall": {"id": "b", "name": "weather", "args": OSLO}},
            ],
        },
        {
            "role": "function",
            "parts": [
                {"functionResponse": {"id": "b", "name": "weather", "response": {"sky": "snow"}}},
                {"functionResponse": {"id": "a", "name": "weather", "response": {"sky": "sun"}}},
            ],
        },
        {"role": "user", "parts": {"text": "And?"}},
        {"role": "model", "parts": ["A"]},
    ],
    "tools": [{"functionDeclarations": [NAMED | {"parameters": IN_CAPITALS}]}],
    "generationConfig": {"temperature": 0},
}
GEMINI_IN_SNAKE_CASE = json.loads(
    re.sub(r"(system|function|thought|generation)([A-Z])", lambda m: f"{m[1]}_{m[2].lower()}", json.dumps(GEMINI))
)
BEDROCK = {
    "schemaVersion": "bedrock-conversation-2024",
    "system": [{"text": "Be brief."}, {"cachePoint": {"type": "default"}}],
    "messages": [
        {"role": "user", "content": [{"text": "Q"}]},
        {
            "role": "assistant",
            "content": [
                {"reasoningContent": {"reasoningText": {"text": "Hmm.", "signature": "c2ln"}}},
                {"text": "Look."},
                {"toolUse": {"toolUseId": "a", "name": "weather", "input": ROME}},
                {"toolUse": {"toolUseId": "b", "name": "weather", "input": OSLO}},
            ],
        },
        {
            "role": "user",
            "content": [
                {"toolResult": {"toolUseId": "b", "content": [{"json": {"sky": "snow"}}], "status": "success"}},
                {"toolResult": {"toolUseId": "a", "content": [{"text": '{"sky": "sun"}'}]}},
                {"text": "And?"},
            ],
        },
        {"role": "assistant", "content": [{"text": "A"}]},
    ],
    "toolConfig": {"tools": [{"toolSpec": NAMED | {"inputSchema": {"json": CITY}}}], "toolChoice": {"auto": {}}},
}
WHOLE = {"anthropic": ANTHROPIC, "gemini": GEMINI, "gemini_snake": GEMINI_IN_SNAKE_CASE, "bedrock": BEDROCK}

LONG = {"preprocessor.sequence_length": 4096}


def examples(model, data, cfg=None):
    return pairs(prepared(model, data, LONG | (cfg or {})).train)


@pytest.fixture(scope="module")
def plain(llama):
    return examples(llama, [PLAIN])


@pytest.mark.parametrize("name", WHOLE)
def test_a_whole_conversation_in_a_file_of_one_row_or_in_a_table(llama, plain, name):
    row = WHOLE[name]
    assert examples(llama, write_rows("one.jsonl", [row])) == plain
    Path("one.json").write_text(json.dumps(row, indent=1))
    assert examples(llama, "one.json") == plain
    with Path("one.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [row, [cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values()]]
        )
    assert examples(llama, "one.csv") == plain


def test_geminis_results_without_ids_are_matched_by_name(llama):
    def row(*names):
        asked = [{"functionCall": {"name": name, "args": {}}} for name in "fg"]
        results = [{"functionResponse": {"name": name, "response": {"of": name}}} for name in names]
        turns = zip(("user", "model") * 2, (["Q"], asked, results, ["A"]), strict=True)
        return {"contents": [{"role": role, "parts": parts} for role, parts in turns]}

    assert examples(llama, [row("g", "f")]) == examples(llama, [row("f", "g")])


ASKED = chat("Q0", "A0", "Q")["messages"]
GOOD, BAD = ([{"role": "assistant", "content": text}] for text in ("good", "bad"))
PAIRS = {
    "openai": {
        "input": {"messages": ASKED, "tools": TOOLS, "parallel_tool_calls": True},
        "preferred_output": GOOD,
        "non_preferred_output": BAD,
    },
    "gemini": {
        "contents": [{"role": turn["role"], "parts": [{"text": turn["content"]}]} for turn in ASKED],
        "tools": GEMINI["tools"],
        "completions": [
            {"score": score, "completion": {"role": "model", "parts": [{"text": text}]}}
            for score, text in enumerate(("bad", "good"))
        ],
    },
    "bedrock": {
        "messages": [
            *({"role": turn["role"], "content": [{"text": turn["content"]}]} for turn in ASKED),
            {
                "role": "assistant",
                "candidates": [
                    {"content": [{"text": "bad"}], "preferenceLabel": "non-preferred"},
                    {"content": [{"text": "good"}], "preferenceLabel": "preferred"},
                ],
            },
        ],
        "toolConfig": BEDROCK["toolConfig"],
    },
}


@pytest.mark.parametrize("cfg", [{}, {"trainer.type": "sft"}], ids=["dpo", "sft"])
@pytest.mark.parametrize("name", PAIRS)
def test_preference_pairs(llama, name, cfg):
    data = prepared(llama, write_rows("pairs.jsonl", [PAIRS[name]]), cfg)
    assert data.train.are_pairs == (not cfg)
    assert pairs(data.train) == examples(
        llama, [{"prompt": ASKED, "chosen": GOOD, "rejected": BAD, "tools": TOOLS}], cfg
    )


@pytest.mark.parametrize("content", [{}, {"content": None}, {"content": ""}, {"content": "No."}])
def test_a_refusal_is_the_answer(llama, content):
    row = {"messages": [ASKED[-1], {"role": "assistant", "refusal": "No.", **content}]}
    assert examples(llama, [row]) == examples(llama, [chat("Q", "No.")])


def test_named_columns_are_those_of_the_file(llama):
    named = {"preprocessor": {"src_txt": "{contents[0].parts[0].text}", "tgt_txt": "{contents[1].parts[0].text}"}}
    row = {"contents": PAIRS["gemini"]["contents"]}
    assert examples(llama, [row], named) == examples(llama, [chat("Q0", "A0")])


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        ({"fileData": {"mimeType": "image/png", "fileUri": "a.png"}}, "the model reads only text"),
        ({"fileData": {"mimeType": "video/mp4", "fileUri": "a.mp4"}}, "video/mp4, but tunerhub takes text and images"),
        ({"image": {"format": "png"}}, "the row has 0 images"),
        ({"type": "tool_result", "content": [{"type": "image", "source": {"data": "AA"}}]}, "reads only text"),
        ({"toolResult": {"content": [{"image": {"source": {"bytes": "AA"}}}]}}, "reads only text"),
        ({"toolResult": {"content": [{"video": {"format": "mp4"}}]}}, "a result with video, but"),
        ({"executableCode": {"code": "1"}}, "is not a part with a type"),
        ({"type": "document", "source": {"data": "text"}}, "a part of type 'document'"),
        ({"type": "thinking", "thinking": "Hmm."}, "expected text, image or tool_result"),
        ({"functionResponse": {"name": "f", "response": {}, "scheduling": "SILENT"}}, "the key 'scheduling'"),
    ],
)
def test_what_a_translation_does_not_know_is_refused(llama, part, cause):
    with pytest.raises(UserError, match=cause):
        prepared(llama, [{"messages": [{"role": "user", "content": [part]}, *GOOD]}])
