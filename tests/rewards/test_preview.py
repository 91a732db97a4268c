import json
from pathlib import Path

import pytest
from reward_support import flags
from support import chat, train, write_rows
from transformers import AutoTokenizer

import tunerhub
from tunerhub.testing import tiny_model, tiny_tokenizer

ROWS = [{"question": "One and two?", "answer": 3}, chat("Two and two?", "four"), {"question": "Why?"}]
REWARDS = ["trainer.rewards.exact_match={}", r"trainer.rewards.digit={type: regex, pattern: '\d'}"]


@pytest.fixture
def data(monkeypatch):
    monkeypatch.setattr("tunerhub.build.builder.Builder.load_model", None)
    return write_rows("rows.jsonl", ROWS)


def test_json_has_the_prompts_and_the_rewards_of_own_answers(llama, data, cli):
    status, out, said = cli("preview", "--json", *flags(llama, data, *REWARDS))
    rows = list(map(json.loads, out.splitlines()))
    assert status == 0 and not any("extras" in row for row in rows)
    template = AutoTokenizer.from_pretrained(llama).apply_chat_template
    prompts = [chat(text)["messages"] for text in ("One and two?", "Two and two?", "Why?")]
    assert [row["input_ids"] for row in rows] == template(prompts, add_generation_prompt=True)["input_ids"]
    expected = [{"exact_match": 1, "digit": 1}, {"exact_match": 1, "digit": 0}, None]
    assert [row.get("rewards") for row in rows] == expected
    assert "the reward 'digit' gives nothing to 1 of 2 rows' own answers (first: rows.jsonl, line 2)" in said


def test_the_page_has_prompts_answers_and_a_summary(llama, data, cli):
    tunerhub.register("rewards", "never")(lambda completions: [None] * len(completions))
    penalty = "trainer.rewards.rude={type: regex, pattern: fool, weight: -1}"
    status, out, _ = cli("preview", *flags(llama, data, *REWARDS, "trainer.rewards.never={}", penalty))
    assert status == 0 and "extras" not in out and "with loss" not in out
    assert "One and two?<|im_end|>\n<|im_start|>assistant\n" in out
    assert "own answer: '3'\nrewards: exact_match 1, digit 1, never does not apply, rude 0\n" in out
    assert "digit: mean 0.5, from 0 to 1" in out and "the reward 'never' does not apply to 2 of 2" in out
    assert "'rude' gives nothing" not in out and "3 of the examples are prompts" in out


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_rewards_that_were_not_tried_are_not_passed_over_in_silence(llama, cli, form):
    data = write_rows("rows.jsonl", [{"prompt": "One and two?", "ground_truth": "3"}])
    reward = "trainer.rewards.exact_match.column=ground_truth"
    assert "the rewards were not tried" in "".join(cli("preview", *form, *flags(llama, data, reward))[1:])
    said = "".join(cli("preview", *form, *flags(llama, data, reward, "preprocessor.tgt_txt=ground_truth"))[1:])
    assert "not tried" not in said and ('"exact_match": 1' if form else "exact_match 1") in said


def test_distill_shows_answers_and_prompts_and_refuses_what_train_would(llama, data, cli):
    def preview(teacher, *nodes):
        return cli("preview", *flags(llama, data, "trainer.type=distill", f"trainer.teacher={teacher}", *nodes))

    status, out, _ = preview(llama)
    assert status == 0 and "⟦four<|im_end|>⟧" in out and "line 3: a prompt of" in out and "extras" not in out
    status, _, said = preview(llama, "trainer.on_policy=0")
    assert status == 2 and "line 3 has none" in said
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<other>"])
    status, _, said = preview(tiny_model(Path("other"), tokenizer=tokenizer))
    assert status == 2 and "another tokenizer" in said


def test_a_template_that_opens_reasoning_hides_samples_but_not_own_answers(cli):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template += "{% if add_generation_prompt %}<think>\n{% endif %}"
    model, replies = tiny_model(Path("thinking"), tokenizer=tokenizer), []

    @tunerhub.register("rewards", "looking")
    def looking(samples):
        replies.extend(sample.reply for sample in samples if sample.text.strip())
        return [0] * len(samples)

    data = write_rows("rows.jsonl", ROWS[:1])
    assert cli("preview", *flags(model, data, "trainer.rewards.looking={}"))[0] == 0
    assert set(replies) == {"3"}
    replies.clear()
    trainer = {"type": "grpo", "rewards": {"looking": {}}, "group_size": 2, "max_new_tokens": 3}
    train(model, data, {"trainer": trainer, "train.max_steps": 1})
    assert set(replies) == {""}
