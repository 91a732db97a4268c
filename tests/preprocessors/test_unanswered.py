"""Rows as prompts alone, against the template's own generation prompt."""

import datetime
from pathlib import Path

import pytest
import torch
from sampled_support import grpo
from support import NO_REPORT, chat, metrics, prepared, train
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import tunerhub
from tunerhub.preprocessors import audit
from tunerhub.preprocessors.unanswered import Asked
from tunerhub.testing import tiny_model, tiny_tokenizer

QUESTION = [{"role": "user", "content": "one and two?"}]
DISTILL = {"trainer": {"type": "distill", "teacher": "unused"}}


def stock_prompt(model, messages):
    return AutoTokenizer.from_pretrained(model).apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize(
    ("row", "answers"),
    [
        ({"prompt": "one and two?"}, []),
        ({"Question": "one and two?", "Answer": 3}, ["3"]),
        ({"problem": "one and two?", "solution": "Add them.", "answer": "3", "label": 1}, ["3", "Add them."]),
        ({"prompt": QUESTION, "answer": ["3", "three"]}, ["3", "three"]),
        ({"prompt": QUESTION, "ground_truth": {"sum": 3}, "answer": None}, []),
        ({"question": "one and two", "answer": "3", "prompt": QUESTION}, ["3"]),
        ({"messages": QUESTION, "solution": "3"}, ["3"]),
        (chat("one and two?", "three"), ["three"]),
        (chat("one and two?", "four") | {"answer": "three"}, ["four", "three"]),
        ({"prompt": "one and two?", "chosen": "three", "rejected": "four"}, ["three"]),
    ],
)
def test_a_row_of_any_shape_gives_its_prompt_and_keeps_all_its_columns(llama, row, answers):
    [example] = prepared(llama, [row], grpo()).train
    assert example.input_ids.tolist() == stock_prompt(llama, QUESTION) and not example.targets
    assert Asked.of(example) == (QUESTION, [], "", answers, row)


def test_of_two_answers_none_is_guessed_to_be_the_right_one(llama):
    with pytest.raises(tunerhub.UserError, match=r"row 1: .* or several\. The reward's `column` can name one of"):
        train(llama, [{"question": "2+2", "response": "5", "answer": "4"}], grpo(rewards={"exact_match": {}}))


def test_of_two_prompts_none_is_guessed_and_only_the_rows_own_columns_are_named(llama):
    with pytest.raises(tunerhub.UserError, match=r"can't tell the prompt from the columns question, prompt\. Set"):
        prepared(llama, [{"question": "2+2", "answer": "4", "prompt": "Solve: 2+2"}], grpo())


def test_a_prompt_that_begins_its_answer_is_refused(llama):
    with pytest.raises(tunerhub.UserError, match="row 1: the prompt ends with a message of the assistant"):
        prepared(llama, [{"prompt": [*QUESTION, {"role": "assistant", "content": "It is"}]}], grpo())


@pytest.mark.parametrize(
    ("row", "nodes", "message"),
    [
        ({"prompt": "one", "answer": "two"}, {"preprocessor.tgt_txt": "answr"}, "Did you mean 'answer'"),
        ({"body": "one two"}, {"preprocessor.src_txt": "body"}, "Set preprocessor.type to text or to chat"),
        ({"prompt": "one", "chosen_response": "two", "rejected_response": "three"}, {}, "can't tell the prompt and"),
        ({"prompt": "one", "topic": "all about the numbers"}, {}, "add topic to preprocessor.ignore"),
    ],
)
def test_distill_takes_no_row_for_a_prompt_that_may_be_something_else(llama, row, nodes, message):
    with pytest.raises(tunerhub.UserError, match=message):
        prepared(llama, [row], DISTILL | nodes)


@pytest.mark.parametrize(("kind", "is_prompt"), [("text", False), ("chat", True)])
def test_the_preprocessors_type_says_what_a_lone_column_is(llama, kind, is_prompt):
    data = prepared(llama, [{"body": "one two"}], DISTILL | {"preprocessor": {"type": kind, "src_txt": "body"}})
    assert data.train.are_unanswered.tolist() == [is_prompt]


def test_samples_stop_at_the_templates_end_of_turn_although_the_model_has_another_end():
    tokenizer = tiny_tokenizer(["<|im_start|>", "<|im_end|>"], "</s>")
    base, end = tiny_model("base", tokenizer=tokenizer), tokenizer.convert_tokens_to_ids("<|im_end|>")
    model = AutoModelForCausalLM.from_pretrained(base)
    model.lm_head.register_forward_hook(lambda _, __, logits: logits.index_fill(-1, torch.tensor(end), 50))
    nodes = grpo(rewards={"length": {}}) | NO_REPORT
    result = tunerhub.train(model=model, tokenizer=tokenizer, data=[{"prompt": "one"}], work_dir="run", cfg=nodes)
    assert (metrics()[0]["completion_length"], metrics()[0]["truncated"]) == (1, 0)
    assert GenerationConfig.from_pretrained(result.model_dir).eos_token_id == [tokenizer.eos_token_id, end]


def test_a_number_keeps_its_spelling_and_a_missing_value_is_none(llama):
    Path("rows.jsonl").write_text('{"prompt": "half of three?", "answer": 1.50}\n')
    [example] = prepared(llama, "rows.jsonl", grpo()).train
    assert (Asked.of(example).answer, Asked.of(example).row["answer"].text) == ("1.50", "1.50")
    [example] = prepared(
        llama, [{"prompt": "when?", "day": datetime.date(2020, 1, 2), "n": float("nan")}], grpo()
    ).train
    assert Asked.of(example).row == {"prompt": "when?", "day": "2020-01-02", "n": None}


def test_a_prompt_that_is_too_long_is_dropped_and_never_cut(llama):
    rows = [{"prompt": "one"}, {"prompt": "one two " * 40}]
    data = prepared(llama, rows, grpo() | {"preprocessor.sequence_length": 30, "dataset.max_dropped": 0.5})
    assert len(data.train) == 1 and data.dropped() == {"longer than 30 tokens": 1}


def test_the_cache_keeps_a_files_prompts_apart_from_its_examples(llama):
    Path("rows.jsonl").write_text('{"prompt": "one", "completion": "two"}\n')
    assert [prepared(llama, "rows.jsonl", cfg).train[0].targets > 0 for cfg in ({}, grpo(), DISTILL)] == [1, 0, 1]


def test_for_distill_only_a_conversation_without_its_last_answer_is_a_prompt(llama):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": {}}}]}
    rows = [chat("one", "two"), chat("one", "two", "three"), chat("four"), {"messages": [*QUESTION, call]}]
    data = prepared(llama, rows, DISTILL)
    assert data.train.are_unanswered.tolist() == [False, True, True, False]
    assert "2 rows read as prompts" in map(audit.describe, audit.findings(data))


def test_the_result_is_saved_with_the_template_and_the_system_prompt_that_it_was_asked_in():
    base = tiny_model("base", tokenizer=tiny_tokenizer(chat_template=None))
    rows = [{"system": "Be a fox.", "prompt": text, "level": 1} for text in ("one and two?", "three")]
    asked = prepared(base, rows, grpo()).train[0].input_ids.tolist()
    result = train(base, rows, grpo(max_new_tokens=2))
    assert stock_prompt(result.model_dir, QUESTION) == asked


def test_a_column_that_belongs_in_the_prompt_is_not_left_to_the_rewards(llama):
    with pytest.raises(tunerhub.UserError, match=r"row 1: .*'sytem'.*Did you mean 'system'"):
        prepared(llama, [{"prompt": "one", "sytem": "Be brief."}], grpo())


def test_a_row_with_no_messages_is_a_bad_row(llama):
    with pytest.raises(tunerhub.UserError, match="row 1: the prompt is empty"):
        prepared(llama, [{"messages": [], "solution": "3"}], grpo())
