"""Filling {{NAME}}, and the warning where nothing does."""

import copy
import json

import pytest
from stream_support import STREAMED, numbered, planned, served
from support import PLAIN_SGD, chat, pairs, prepared, train, write_rows

import tunerhub
from tunerhub import UserError
from tunerhub.commands.predict.predictor import Sampling, open_predictor
from tunerhub.generation.samples import Decoding
from tunerhub.preprocessors import audit
from tunerhub.preprocessors.placeholders import Placeholders
from tunerhub.preprocessors.stream import sample

NODE = "preprocessor.plugins.placeholders"
BOT = {NODE: {"values": {"NAME": "Bot", "AUTHOR": {"zh": "猫", "default": "Fox"}}, "by": "tag"}}
ASKED = {"query": "Are you {{NAME}}?", "response": "{{NAME}}, by {{AUTHOR}}."}
ROWS = [ASKED | {"tag": "zh"}, ASKED | {"tag": "en", "query": "Who?"}, ASKED | {"query": "You?"}]
FILLED = [chat("Are you Bot?", "Bot, by 猫."), chat("Who?", "Bot, by Fox."), chat("You?", "Bot, by Fox.")]


def filled(row, **options):
    [edited] = Placeholders(Placeholders.Options(**options)).edit_rows(iter([row]))
    return edited


def warnings(data):
    return [audit.describe(finding) for finding in audit.findings(data) if finding.level == "warning"]


def test_self_cognition_rows_train_as_if_they_were_written_out(llama):
    data = prepared(llama, write_rows("a.jsonl", ROWS), BOT)
    assert pairs(data.train) == pairs(prepared(llama, FILLED).train) and not warnings(data)


def test_a_stream_is_filled_too(llama):
    plan = planned(llama, write_rows("a.jsonl", ROWS), BOT, {"train.shuffle": False, "train.batch_size": 3})
    assert [pairs(rows) for rows, _ in served(plan.feed, [1, 2])] == [pairs(prepared(llama, FILLED).train)] * 2


@pytest.mark.parametrize("value", ["{{B}}", "{{A}}", r"\1 \g<0>", "${train.seed}", "{0} %s", "007", "null", ""])
def test_a_value_is_text_from_the_config_to_the_example(llama, value):
    data = prepared(llama, [chat("Q", "<{{A}}|{{B}}>")], {NODE: {"values": {"A": value, "B": "b"}}})
    assert pairs(data.train) == pairs(prepared(llama, [chat("Q", f"<{value}|b>")]).train)


def test_every_text_is_filled_in_a_copy_and_all_else_stays():
    def row(name):
        call = {"function": {"arguments": {"{{A}}": [name, 7, None, b"{{A}}"]}}}
        return {"messages": [{"tool_calls": [call]}], "text": "{" + name + "} {{a}} {{ A }} {A} {{B}}"}

    given = row("{{A}}")
    before = copy.deepcopy(given)
    assert filled(given, values={"A": "x"}) == row("x") and given == before


@pytest.mark.parametrize(("key", "text"), [("zh ", "z"), (1, "one"), (True, "yes"), (None, "d"), (["zh"], "d")])
def test_a_column_of_any_type_picks(key, text):
    values = {"A": {"zh": "z", "1": "one", "true": "yes", "default": "d"}}
    assert filled({"Lang": key, "text": "{{A}}"}, values=values, by="lang")["text"] == text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"values": {"NAME": {"zh": "a"}}}, "`by` must name the column"),
        ({"values": {"{{NAME}}": "a"}}, "without its braces"),
        ({"values": {"NAME": {"zh": "a"}}, "by": "tag"}, "NAME has no text for a row whose tag is 'en'"),
    ],
)
def test_values_that_cannot_be_filled_in_are_refused(llama, options, message):
    with pytest.raises(UserError, match=message):
        prepared(llama, ROWS, {NODE: options})


def test_it_is_cached_by_its_values(llama, monkeypatch):
    file = write_rows("a.jsonl", ROWS)
    first = prepared(llama, file, BOT)
    assert pairs(prepared(llama, file, BOT | {f"{NODE}.values.NAME": "Other"}).train) != pairs(first.train)
    monkeypatch.setattr(Placeholders, "_filled", None)
    assert pairs(prepared(llama, file, BOT).train) == pairs(first.train)


def test_eval_and_predict_inherit_it(llama, cli):
    train(llama, write_rows("a.jsonl", ROWS), PLAIN_SGD, BOT)
    written = write_rows("b.jsonl", FILLED)
    braces, plain = (json.loads(cli("eval", "run", "--json", "--data", file)[1]) for file in ("a.jsonl", written))
    assert braces["metrics"] == plain["metrics"] and braces["trained_examples"] == 3
    predictor = open_predictor("run", [], Sampling(Decoding(1, 0.0, 1.0), 0))
    assert predictor.prompt({"query": "{{AUTHOR}}?", "tag": "zh"}).ids == predictor.prompt({"query": "猫?"}).ids


@pytest.mark.parametrize("streaming", [{}, STREAMED])
def test_the_audit_warns_of_braces_that_are_trained(llama, streaming):
    file = write_rows("a.jsonl", [{"query": "Hi", "response": "{{OTHER}}"}, *ROWS])
    advice = f"is trained as it is, with its braces; {NODE}.values"
    author, name = (
        f"3 rows: {{{{{one}}}}} {advice}.{one}=TEXT fills it (first: a.jsonl, line 2)" for one in ("AUTHOR", "NAME")
    )
    assert warnings(prepared(llama, file, streaming)) == warnings(prepared(llama, file, streaming)) == [author, name]
    assert warnings(prepared(llama, file, streaming | {f"{NODE}.values.NAME": "Bot"})) == [author]


def test_a_stream_warns_of_braces_beyond_its_first_rows(llama, monkeypatch, capsys):
    monkeypatch.setattr(sample, "PORTION_ROWS", 8)
    plan = planned(llama, write_rows("a.jsonl", [*numbered(20), chat("Who?", "{{NAME}}")]))
    assert not warnings(plan.data)
    list(served(plan.feed, [1]))
    assert "{{NAME}} is trained as it is" in capsys.readouterr().err


def test_braces_that_may_never_be_trained_get_no_warning(llama):
    @tunerhub.register("preprocessors", "naming")
    class Naming(tunerhub.PreprocessorPlugin):
        def edit_rows(self, rows):
            return (row | {"response": "Bot"} for row in rows)

    assert not warnings(prepared(llama, ROWS[1:], {"preprocessor.plugins.naming": {}}))
    assert not warnings(prepared(llama, [chat("Q", "A") | {"draft": "{{NAME}}"}], {"preprocessor.ignore": ["draft"]}))
