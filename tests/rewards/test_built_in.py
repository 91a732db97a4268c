import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft4Validator, Draft7Validator, Draft202012Validator
from reward_support import judge, sample, scores
from support import train, write_rows

import tunerhub
from tunerhub import UserError
from tunerhub.data.rows import Number
from tunerhub.rewards import matching

EXACT = {"type": "exact_match"}


@pytest.mark.parametrize(
    ("options", "text", "answer", "expected"),
    [
        ({}, " Lima\n", "Lima ", 1),
        ({}, "lima", "Lima", 0),
        ({}, "", "Lima", 0),
        ({}, "Lima", None, None),
        ({"ignore_case": True}, "STRASSE", "straße", 1),
        ({}, "<think>Quito?</think>\n\nLima", "Lima", 1),
        ({}, "Quito?</think>Lima", "<think>Easy.</think>Lima", 1),
        ({"extract": r"\w+"}, "<think>Lima", "Lima", 0),
        ({}, "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>Lima", "Lima", 1),
        ({"extract": "<a>(.*?)</a>"}, "<a>Quito</a> No, <a>\nLima\n</a>", "Lima", 1),
        ({"extract": "<a>(.*?)</a>"}, "<a>Lima</a>", "It is <a>Lima</a>.", 1),
        ({"extract": "<a>(.*?)</a>"}, "Lima", "Lima", 0),
        ({"extract": "(.*)"}, "Lima", "Lima", 1),
        ({"extract": r"\d+"}, "2 and 3 make 5.", "#### 5", 1),
    ],
)
def test_exact_match(options, text, answer, expected):
    assert scores(EXACT | options, sample(text, answer)) == [expected]


def test_reasoning_that_the_prompt_opened_is_no_answer():
    samples = [sample(text, "Lima", starts_in_reasoning=True) for text in ("Lima", "Hm</think>Lima")]
    assert scores(EXACT, *samples) == [0, 1]


def test_a_column_matches_whatever_its_case_and_numbers_keep_their_spelling():
    cases = [("1.50", Number("1.50")), ("1.5", Number("1.50")), ("0", 0), ("true", True), ("x", None)]
    samples = [sample(text, "x", {" Price": value}) for text, value in cases]
    assert scores(EXACT | {"column": "PRICE"}, *samples) == [1, 0, 1, 1, None]


def test_regex_reads_the_whole_text_and_its_pattern_is_no_reference():
    texts = ["<think>a\nb</think> ${x}", "<think>a ${x}", "so <think></think>${x}"]
    assert scores({"type": "regex", "pattern": r"^<think>.*</think>.*\${x}"}, *map(sample, texts)) == [1, 0, 0]


def test_a_pattern_that_takes_too_long_is_no_match(monkeypatch, capsys):
    monkeypatch.setattr(matching, "PATTERN_SECONDS", 0.02)
    assert scores({"type": "regex", "pattern": "^(a|aa)+$"}, sample("a" * 80 + "b")) == [0]
    assert scores({"type": "json", "schema": {"pattern": "^(a|aa)+$"}}, sample(f'"{"a" * 80}b"')) == [0]
    assert capsys.readouterr().err.count("took too long") == 2


def test_length():
    samples = [*(sample("x" * length) for length in (0, 1, 4, 10, 40)), sample("xxxxx", finished=False)]
    assert scores({"type": "length", "min_tokens": 4, "max_tokens": 10}, *samples) == [0, 0.25, 1, 1, 0.25, 0]


def test_json_without_a_schema():
    good = ['{"a": [1, null]}', " 3\n", "<think>{</think>[]"]
    bad = ["", "NaN", '{"a": -Infinity}', "{'a': 1}", "[] []", "```json\n[]\n```", "[" * 100_000]
    assert scores("json", *map(sample, good + bad)) == [1] * len(good) + [0] * len(bad)
    assert scores({"type": "json", "extract": "```json(.*?)```"}, sample(bad[5])) == [1]


SCHEMA = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "properties": {
        "type": {"$ref": "#/$defs/kind"},
        "a.b": {"type": ["number", "null"], "multipleOf": 0.01},
        "password": {"const": "${x}"},
        "name": {"enum": ["no", "007", 7, None]},
    },
    "required": ["type", "a.b"],
    "additionalProperties": False,
    "$defs": {"kind": {"type": "string", "pattern": "^[a-z]+$"}},
}
FITTING = {"type": "tea", "a.b": 19.99, "password": "${x}", "name": "007"}
CHANGES = [{}, {"a.b": None}, {"type": "Tea"}, {"a.b": 0.001}, {"password": "x"}, {"name": False}, {"a": {"b": 1}}]


@pytest.mark.parametrize("schema", [SCHEMA, "order.json"], ids=["inline", "file"])
def test_json_with_a_schema(schema):
    Path("order.json").write_text(json.dumps(SCHEMA))
    samples = [sample(json.dumps(FITTING | change)) for change in CHANGES]
    assert scores({"type": "json", "schema": schema}, *samples) == [1, 1, 0, 0, 0, 0, 0]


@pytest.mark.slow
def test_an_inline_schema_survives_the_merge_the_saved_config_and_a_resume(llama, cli):
    trainer = {"type": "grpo", "rewards": {"json": {"schema": SCHEMA}}, "group_size": 2, "max_new_tokens": 2}
    Path("job.yaml").write_text(yaml.safe_dump({"trainer": trainer}).replace("- 007", "- '007'"))
    assert tunerhub.load_config("job.yaml").trainer.rewards.json.schema == SCHEMA
    data = write_rows("rows.jsonl", [{"prompt": "Hi"}])
    train(llama, data, {"trainer": trainer, "train.max_steps": 1, "train.seed": "${train.max_steps}"})
    assert tunerhub.load_config("run/config.yaml").trainer.rewards.json.schema == SCHEMA
    again = ["train", "run/config.yaml", "--work-dir", "run", "--resume", "--cfg", "train.max_steps=2"]
    status, _, said = cli(*again, "trainer.rewards.json.schema.type=array")
    assert status == 2 and "can't change on resume" in said
    assert cli(*again)[0] == 0
    assert cli("eval", "run", "--data", data)[0] == 0


@pytest.mark.parametrize("draft", [Draft4Validator, Draft7Validator, Draft202012Validator])
def test_no_keyword_of_the_standard_is_taken_for_a_misspelling(draft):
    notes = {"title": "", "description": "", "default": 1, "examples": [], "$comment": "", "definitions": {}}
    others = {"then": {}, "else": {}, "readOnly": True, "deprecated": True, "contentSchema": {}, "$dynamicAnchor": "a"}
    schema = {"$schema": draft.META_SCHEMA["$schema"], "type": "integer", **notes, **others}
    assert scores({"type": "json", "schema": schema}, sample("1"), sample("[]")) == [1, 0]


def test_a_remote_reference_is_refused_and_not_fetched():
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        remote = {"$ref": f"http://127.0.0.1:{server.server_port}/order.json"}
        try:
            with pytest.raises(UserError, match="Nothing is fetched"):
                judge(json={"schema": {"properties": {"order": remote}}})
        finally:
            server.shutdown()
    assert asked == []


@pytest.mark.parametrize(
    ("rewards", "message"),
    [
        ({"regex": {}}, "trainer.rewards.regex.pattern must be set"),
        ({"regex": {"pattern": "(a"}}, r"regex.pattern = '\(a' .* is not a regular expression: missing \)"),
        ({"regex": {"pattern": "\bno\b"}}, "Use single quotes"),
        ({"math": {"extract": "*"}}, "math.extract = .* is not a regular expression"),
        ({"length": {"min_tokens": 300}}, "min_tokens = 300 is more than max_tokens = 256"),
        ({"json": {"schema": {"type": "text"}}}, r"is not a JSON schema: at \$.type"),
        ({"json": {"schema": {"type": "object", "requried": ["a"]}}}, "Did you mean 'required'"),
        ({"json": {"schema": {"name": "order", "schema": {"type": "object"}}}}, "any JSON would fit"),
        ({"json": {"schema": {"items": {"$ref": "#/$defs/gone"}}}}, "which is not in it"),
        ({"json": {"schema": "gone.json"}}, "is neither a mapping nor a file"),
        ({"exact_mach": {}}, "is not a reward. Did you mean 'exact_match'"),
    ],
)
def test_wrong_options_are_refused_with_the_config(rewards, message):
    with pytest.raises(UserError, match=message):
        judge(**rewards)


def test_list_and_explain(cli):
    assert cli("list", "rewards")[1].split()[1::3] == ["math", "exact_match", "regex", "json", "length", "model"]
    assert "schema = null" in cli("explain", "rewards", "json")[1]
    shown = cli("explain", "trainers", "grpo")[1]
    assert 'sampler = "local"' in shown and "tunerhub list rewards" in shown and "Choice" not in shown
