import numpy as np
import pytest

from tunerhub.data import rectangles
from tunerhub.data.examples import Example
from tunerhub.data.packing import Budget


def random_examples(rng):
    prefix = rng.integers(3, 9, rng.choice((0, 30)))
    lengths = rng.integers(2, rng.choice((10, 100, 700)), rng.integers(1, 30))
    return [Example(np.r_[prefix, rng.integers(3, 6, length)]) for length in lengths]


def area(batch, chunk):
    groups = batch.rectangles or [range(len(batch.segments))]
    assert sorted(number for group in groups for number in group) == list(range(len(batch.segments)))
    widths = [max(len(batch.segments[number].path) for number in group) for group in groups]
    return sum(-(-width // chunk) * chunk * len(group) for width, group in zip(widths, groups, strict=True))


@pytest.mark.parametrize("cut", [rectangles.packed, rectangles.one_a_pass])
def test_each_example_is_in_one_pass_whose_rectangles_are_within_the_budget(cut):
    for seed in range(60):
        rng = np.random.default_rng(seed)
        examples, chunk, most = random_examples(rng), int(rng.choice((1, 64))), int(rng.choice((50, 600, 5000)))
        batches = cut(examples, Budget(most // 2, most), chunk)
        assert sorted(id(example) for batch in batches for example in batch.examples) == sorted(map(id, examples))
        for batch in batches:
            assert batch.held == batch.unfolded == area(batch, chunk)
            assert batch.held <= most or len(batch.examples) == 1
            assert cut is rectangles.packed or not batch.rectangles


def test_short_sequences_share_a_call_and_are_not_padded_to_a_long_one():
    examples = [Example(np.full(length, 5 + at)) for at, length in enumerate([500, *range(30, 60, 3)])]
    [batch] = rectangles.packed(examples, Budget(2048, 2048), 64)
    assert [len(group) for group in batch.rectangles] == [1, 10] and batch.unfolded == 512 + 10 * 64


def test_with_one_rectangle_a_pass_long_prompts_stay_together_and_else_lengths_do():
    def cut(prompt):
        rows = [np.r_[np.full(prompt, 3 + at // 4), np.full(50 + 450 * (at % 2), 20 + at)] for at in range(16)]
        return rectangles.one_a_pass(list(map(Example, rows)), Budget(4 * (prompt + 500), 4 * (prompt + 500)), 1)

    assert [len({example.input_ids[0] for example in batch.examples}) for batch in cut(2000)] == [1] * 4
    assert [len(set(map(len, batch.examples))) for batch in cut(1)] == [1] * 3
