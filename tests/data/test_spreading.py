import itertools
import random

import pytest

from tunerhub.data import packing
from tunerhub.data.examples import Example
from tunerhub.data.spreading import shares

ROOMY = 10**6


def tokens(share):
    """The nodes of the share's prefix tree, counted without the code under test. A last token predicts nothing."""
    return len({tuple(one.input_ids[:end]) for one in share for end in range(1, len(one))})


def test_every_example_goes_to_one_rank_and_the_busiest_is_near_the_best_possible():
    for seed in range(60):
        rng = random.Random(seed)
        prefixes = [[first] * rng.choice((1, 30)) for first in range(rng.randint(1, 4))]
        examples = [
            Example(rng.choice(prefixes) + rng.choices(range(9, 99), k=rng.randint(1, 40)))
            for _ in range(rng.randint(1, 6))
        ]
        ranks = rng.choice((2, 3))
        found = shares(examples, ranks, True, ROOMY)
        assert len(found) == ranks and sorted(map(id, itertools.chain(*found))) == sorted(map(id, examples))
        subsets = itertools.product((False, True), repeat=len(examples))
        sizes = {taken: tokens(itertools.compress(examples, taken)) for taken in subsets}
        best = min(
            max(sizes[tuple(owner == rank for owner in owners)] for rank in range(ranks))
            for owners in itertools.product(range(ranks), repeat=len(examples))
        )
        assert (
            max(sum(batch.size for batch in packing.packed(share, packing.Budget(ROOMY, ROOMY))) for share in found)
            <= 1.25 * best
        )


def test_a_long_shared_prefix_stays_together_and_a_short_one_does_not():
    long = [Example([prefix] * 100 + [10 + at, 1]) for at in range(4) for prefix in (2, 3)]
    assert sorted({int(one.input_ids[0]) for one in share}.pop() for share in shares(long, 2, True, ROOMY)) == [2, 3]
    assert [tokens(share) for share in shares(long, 2, True, ROOMY)] == [104, 104]
    short = [Example([2, 10 + at] + [1] * length) for at, length in enumerate((50, 50, 10, 10))]
    assert [tokens(share) for share in shares(short, 2, True, ROOMY)] == [61, 61]


@pytest.mark.parametrize(("packed", "budget"), [(False, ROOMY), (True, 10)])
def test_equal_examples_are_spread_where_they_cannot_share_a_pass(packed, budget):
    assert [len(share) for share in shares([Example([1] * 50) for _ in range(6)], 3, packed, budget)] == [2, 2, 2]
