import random

import pytest

from tunerhub import Example
from tunerhub.data import packing


def random_examples(rng):
    """A vocabulary of three makes shared prefixes, equal examples and examples inside others common."""
    examples = []
    for _ in range(rng.randint(1, 12)):
        ids = rng.choices((1, 2, 256), k=rng.randint(2, 7))
        labels = [token if rng.random() < 0.5 else -100 for token in ids]
        labels[rng.randrange(1, len(ids))] = 2
        examples.append(Example(ids, labels))
    return examples


def contexts(example):
    ids, labels = example.input_ids.tolist(), example.labels.tolist()
    return [(tuple(ids[:at]), labels[at]) for at in range(1, len(ids)) if labels[at] != -100]


@pytest.mark.parametrize("seed", range(100))
def test_every_target_is_predicted_from_exactly_its_own_context(seed):
    rng = random.Random(seed)
    examples, budget = random_examples(rng), rng.choice((1, 6, 12, 1000))
    batches = packing.packed(examples, packing.Budget(budget, budget))
    assert sorted(id(example) for batch in batches for example in batch.examples) == sorted(map(id, examples))
    for batch in batches:
        row = batch.input_ids[0]
        seen = [
            tuple(row[path[: at + 1]].tolist()) for shared, path in batch.segments for at in range(shared, len(path))
        ]
        assert batch.positions[0].tolist() == [len(context) - 1 for context in seen]
        assert len(set(seen)) == len(seen) == len(row)
        found = [(seen[at], target) for at, target in zip(batch.predictors, batch.targets.tolist(), strict=True)]
        assert found == [pair for example in batch.examples for pair in contexts(example)]
        assert len(row) <= max(budget, *(len(example) - 1 for example in batch.examples))
    for batch in packing.padded(examples, budget):
        assert batch.input_ids.size <= budget or len(batch.examples) == 1
