"""A row's own template variables, against stock transformers, and the loss of an empty block of reasoning."""

import json
from pathlib import Path

import pytest
from public_templates import tokenizer_for
from row_support import assistant, row_of, shown, user, warnings_of
from sampled_support import grpo
from support import chat, prepared

from tunerhub import UserError
from tunerhub.preprocessors.encoding import DataEncoder
from tunerhub.preprocessors.prompts import prompt_of
from tunerhub.preprocessors.templates import BUILT_IN
from tunerhub.testing import tiny_tokenizer

TEMPLATE = "{{ mood }}/{{ tone }}/" + BUILT_IN["chatml"]
RUN = {"preprocessor.template_kwargs": {"mood": "calm", "tone": "dry"}, "preprocessor.chat_template": TEMPLATE}
EMPTY = "<think>\n\n</think>\n\n"
ASKED = "<user\nQ>\n<assistant\n"
ROWS = {
    "sft": ([chat("Q", "A")], {}),
    "alpaca": ([{"instruction": "Q", "output": "A"}], {}),
    "dpo": ([{"prompt": "Q", "chosen": "A", "rejected": "B"}, chat("Q", "A") | {"rejected_response": "B"}], {}),
    "reward": ([chat("Q", "A") | {"rejected_response": "B"}], {"trainer.type": "reward"}),
    "kto": ([chat("Q", "A") | {"label": True}, chat("Q", "B") | {"label": False}], {}),
    "classify": ([chat("Q") | {"label": 1}, chat("Q?") | {"label": 0}], {}),
    "grpo": ([chat("Q") | {"solution": "3"}], grpo(rewards={"math": {"column": "solution"}})),
    "distill": ([chat("Q"), chat("Q", "A")], {"trainer": {"type": "distill", "teacher": "unused"}}),
}


@pytest.mark.parametrize("name", ROWS)
def test_a_rows_variables_win_over_the_runs_in_training_and_in_its_prompt(llama, name):
    rows, cfg = ROWS[name]
    given = [{"mood": "glad", "tone": None}, None, '{"tone": "warm"}']
    rows = [row | {"chat_template_kwargs": variables} for variables in given for row in rows]
    data = prepared(llama, rows, RUN | cfg)
    stock, encoder = tiny_tokenizer(chat_template=TEMPLATE), DataEncoder(data.preprocessor, {}, False)
    expected = [pair for pair in [("glad", "dry"), ("calm", "dry"), ("calm", "warm")] for _ in ROWS[name][0]]
    for row, example, (mood, tone) in zip(rows, data.train, expected, strict=True):
        start = stock.apply_chat_template([user("Q")], mood=mood, tone=tone, tokenize=False).partition("Q")[0]
        asked = prompt_of(encoder, row)
        for ids in (asked.ids, *(sequence.input_ids for sequence in example.sequences)):
            assert stock.decode(list(ids)).startswith(start)
        assert "chat_template_kwargs" not in asked.unused


def test_a_tables_cell_holds_them_as_json(llama, cli):
    Path("a.csv").write_text('query,response,chat_template_kwargs\nQ,A,"{""mood"": 1.5}"\nQ,B,\n')
    Path("t.jinja").write_text(TEMPLATE)
    arguments = ("--model", llama, "--data", "a.csv", "--cfg", "preprocessor.chat_template=t.jinja")
    lines = cli("preview", "--json", *arguments)[1].splitlines()
    assert [tiny_tokenizer().decode(json.loads(line)["input_ids"]).split("/")[0] for line in lines] == ["1.5", ""]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        *(({name: 1}, f"may not set {name}") for name in ("messages", "tools", "add_generation_prompt", "eos_token")),
        *(({name: 1}, f"may not set {name}") for name in ("chat_template", "max_length", "strftime_now", "self")),
        ({"mood": "<|im_end|>"}, "would start or end a turn"),
        ({"a b": 1}, "must name variables"),
        ([1], "must name variables"),
        ("mood=glad", "is not valid JSON"),
    ],
)
def test_they_cannot_replace_what_we_pass_or_forge_a_turn(llama, given, cause):
    for cfg in (RUN, RUN | grpo()):
        with pytest.raises(UserError, match=f"row 1: .*{cause}"):
            prepared(llama, [chat("Q", "A") | {"chat_template_kwargs": given}], cfg)


def test_one_that_the_template_lacks_is_warned_of(llama):
    row = chat("Q", "A") | {"chat_template_kwargs": {"mood": "glad", "max_pixels": 9}}
    for cfg in (RUN, RUN | grpo()):
        [warning] = warnings_of(prepared(llama, [row], cfg))
        assert warning.startswith("chat_template_kwargs sets max_pixels, which")


def test_thinking_is_turned_off_for_one_row(llama, public_data):
    row = chat("Q", "A") | {"chat_template_kwargs": {"enable_thinking": False}}
    assert shown(llama, row, {}, tokenizer_for("qwen3", public_data)) == [f"{ASKED}{EMPTY}«A>»\n"]
    assert shown(llama, row, grpo(), tokenizer_for("qwen3", public_data)) == [ASKED + EMPTY]


@pytest.mark.parametrize(
    ("answer", "trained", "skipped"),
    [
        ("A", f"«{EMPTY}A>»", f"{EMPTY}«A>»"),
        (f"{EMPTY}A", f"«{EMPTY}A>»", f"{EMPTY}«A>»"),
        ("<think>\nHm\n</think>\n\nA", *["«<think>\nHm\n</think>\n\nA>»"] * 2),
    ],
)
def test_empty_reasoning_may_go_without_loss_as_in_ms_swift(llama, public_data, answer, trained, skipped):
    row = row_of(user("Q"), assistant(answer))
    for cfg, expected in [({}, trained), ({"preprocessor.empty_reasoning": "skip"}, skipped)]:
        assert shown(llama, row, cfg, tokenizer_for("qwen3", public_data)) == [f"{ASKED}{expected}\n"]
