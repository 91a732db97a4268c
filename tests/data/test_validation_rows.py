"""No validation row is trained on."""

import random
from pathlib import Path

import numpy as np
import pytest
from support import chat, pairs, prepared, write_rows

from tunerhub import UserError
from tunerhub.preprocessors import audit

CONFIGS = Path(__file__).parents[2] / "configs"
SHAPES = {
    "equal rows": lambda prompt, row: chat(f"Q{prompt}", "A"),
    "other answers": lambda prompt, row: chat(f"Q{prompt}", f"A{row}"),
    "other later turns": lambda prompt, row: chat(f"Q{prompt}", "A", f"and {row}", "B"),
    "pairs": lambda prompt, row: {"prompt": f"Q{prompt}", "chosen": f"A{row}", "rejected": "B"},
    "text": lambda prompt, row: {"text": f"story {prompt}"},
    "one prompt for all": lambda prompt, row: chat("Write a story.", f"A{prompt}"),
}


def rows_of(examples):
    return [examples.place(at).number - 1 for at in range(len(examples))]


@pytest.mark.parametrize("shape", SHAPES)
def test_rows_with_the_same_prompt_go_to_one_side(llama, shape):
    data = prepared(llama, [SHAPES[shape](row % 10, row) for row in range(40)], {"dataset.val_size": 0.25})
    trained, held = ({row % 10 for row in rows_of(side)} for side in (data.train, data.val))
    assert not trained & held and (len(data.train), len(data.val)) == (32, 8)


@pytest.mark.parametrize("seed", range(8))
def test_the_split_is_the_plain_permutations_unless_that_parts_a_prompt(llama, seed):
    rng = random.Random(seed)
    prompts, count = [rng.randrange(10 ** (1 + seed % 4)) for _ in range(30)], rng.randint(1, 8)
    data = prepared(llama, [chat(f"Q{one}", f"A{row}") for row, one in enumerate(prompts)], {"dataset.val_size": count})
    plain = sorted(np.random.RandomState(0).permutation(30)[:count])

    def parts_a_prompt(held):
        return {prompts[row] for row in held} & {prompts[row] for row in range(30) if row not in held}

    assert not parts_a_prompt(rows_of(data.val)) and len(data.train) + len(data.val) == 30
    assert rows_of(data.val) == plain or parts_a_prompt(plain)


def test_a_common_prompt_does_not_take_most_rows_out_of_training(llama):
    rows = [chat("Hi" if row % 4 else f"Q{row}", f"A{row}") for row in range(40)]
    assert len(prepared(llama, rows, {"dataset.val_size": 5}).val) == 5


def test_a_sources_own_share_takes_its_prompts_out_of_the_other_sources(llama):
    first, second = (write_rows(f"{name}.jsonl", [chat(f"Q{at}", name) for at in range(6)]) for name in "ab")
    data = prepared(llama, [{"name": first, "val_size": 2}, second])
    assert len(set(rows_of(data.val))) == 2 and not {*rows_of(data.val)} & {*rows_of(data.train)}


def test_equal_rows_leave_nothing_to_hold_out(llama):
    with pytest.raises(UserError, match="all 4 rows give the same example"):
        prepared(llama, [chat("Q", "A")] * 4, {"dataset.val_size": 1})


def test_trained_rows_of_a_validation_file_are_left_out_of_it(llama, chats):
    data = prepared(llama, chats[:6], {"dataset.val": write_rows("val.jsonl", chats[4:])})
    assert pairs(data.val) == pairs(prepared(llama, chats[6:]).train) and len(data.train) == 6
    said = "2 rows: left out of validation, since the training data has it too (first: val.jsonl, line 1)"
    assert said in map(audit.describe, audit.findings(data))


@pytest.mark.parametrize(
    "recipe", [path.stem for path in sorted(CONFIGS.glob("*.yaml")) if "  val: " in path.read_text()]
)
def test_a_recipe_holds_rows_out_of_one_file(cli, llama, recipe):
    def row(at):
        shapes = {"baichuan": {"text1": f"Q{at}", "text2": "A"}, "minicpm": chat(f"Q{at}", "A")}
        return shapes.get(recipe.partition("-")[0], {"query_reference_response": f"story {at}"})

    command = [
        "preview",
        CONFIGS / f"{recipe}.yaml",
        "--model",
        llama,
        "--data",
        write_rows("a.jsonl", map(row, range(40))),
    ]
    assert "38 training examples, and 2 for validation" in cli(*command)[1]
    other = write_rows("b.jsonl", map(row, range(40, 43)))
    assert "40 training examples, and 3 for validation" in cli(*command, "--val-data", other)[1]
