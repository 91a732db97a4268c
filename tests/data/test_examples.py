import numpy as np
import pytest
from support import load, metrics, prepared, summary, textbook_example, textbook_loss, train, write_rows
from transformers import AutoTokenizer

import tunerhub
from tunerhub import Example

EXTRAS = {
    "weight": 0.1,
    "class": 2**40,
    "good": True,
    "why": "ça 猫\0",
    "row": {"answers": ["42", None]},
    "pixels": np.arange(6, dtype=np.float16).reshape(2, 3).T,
    "mask": np.array([], bool),
}


@pytest.fixture
def with_extras():
    @tunerhub.register("preprocessors", "with_extras")
    class WithExtras(tunerhub.Preprocessor):
        cacheable = True

        def encode(self, row):
            return [Example(range(5, 15), extras=EXTRAS | row)]

    return {"preprocessor.type": "with_extras"}


def test_digests_are_those_that_released_checkpoints_hold():
    chosen, rejected = Example([5, 6, 7, 8], [-100, -100, 7, 8]), Example([5, 6, 9], [-100, -100, 9])
    examples = [chosen, Example([5, 6, 7]), Example.pair(chosen, rejected)]
    examples.append(Example([0, 9, 1], [-100, 9, 1], encoder_ids=[7, 8]))
    assert [(example.digest(), example.prompt_digest()) for example in examples] == [
        (10005482238420535091, 6955112500031161329),
        (13156041226617214830, 13156041226617214830),
        (17645576594410294644, 6955112500031161329),
        (8392719349090328127, 1947356229556041539),
    ]


def test_extras_count_in_an_examples_identity_but_not_in_its_prompts():
    values = [None, 1, 1.0, "1", [1], np.array([1]), np.array([[1]]), np.array([1], np.int8)]
    examples = [Example([5, 6]), *(Example([5, 6], extras={"a": value}) for value in values)]
    assert len({example.digest() for example in examples}) == len(examples)
    assert len({example.prompt_digest() for example in examples}) == 1
    assert Example([5, 6], extras={"a": 1, "b": 2}).digest() == Example([5, 6], extras={"b": 2, "a": 1}).digest()


def test_the_store_keeps_extras_with_their_types_through_cutting_plugins_and_the_cache(llama, with_extras):
    @tunerhub.register("preprocessors", "rebuilding")
    class Rebuilding(tunerhub.PreprocessorPlugin):
        cacheable = True

        def edit_example(self, example, preprocessor):
            return Example(example.input_ids, example.labels)

    cfg = with_extras | {"preprocessor": {"sequence_length": 4, "plugins.rebuilding": {}}, "dataset.max_dropped": 1}
    rows = write_rows("rows.jsonl", [{"number": 1}, {"number": 2}])
    for _ in ("encoded", "cached"):
        examples = prepared(llama, rows, cfg).train
        assert [example.digest() for example in examples] == examples.records["digest"].tolist()
        assert [(len(example), example.extras["number"]) for example in examples] == [(4, 1), (4, 2)]
        for name, value in EXTRAS.items():
            found = examples[1].extras[name]
            assert type(found) is type(value) and getattr(found, "dtype", None) == getattr(value, "dtype", None)
            assert np.array_equal(found, value) if isinstance(value, np.ndarray) else found == value


def test_a_trainer_is_refused_examples_that_lack_its_extra(llama, with_extras):
    @tunerhub.register("trainers", "needy")
    class Needy(tunerhub.Trainer):
        extras = ("weight", "number")

    with pytest.raises(tunerhub.UserError, match=r"needs the extra 'number', but .* does not give it to every example"):
        prepared(llama, [{"number": 1}, {"other": 2}], with_extras | {"trainer.type": "needy"})


@pytest.mark.parametrize("extras", [{"a": object()}, {"a": np.array(["text"])}, {"": 1}, {3: 1}])
def test_an_extra_that_could_not_be_stored_is_refused_at_once(extras):
    with pytest.raises(ValueError, match="extra"):
        Example([5, 6], extras=extras)


@pytest.mark.parametrize("in_place", [True, False])
def test_a_plugin_that_labels_every_token_gets_the_textbooks_loss(llama, chats, in_place):
    @tunerhub.register("preprocessors", "everything")
    class Everything(tunerhub.PreprocessorPlugin):
        def edit_example(self, example, preprocessor):
            if in_place:
                example.labels[:] = example.input_ids
            else:
                example.labels = example.input_ids.tolist()
            return example

    cfg = {"preprocessor.plugins.everything": {}, "train.hooks.evaluation.at_start": True}
    train(llama, chats[:4], cfg, val=chats[:4])
    ids = [textbook_example(AutoTokenizer.from_pretrained(llama), row)[0] for row in chats[:4]]
    expected = textbook_loss(load(llama), list(zip(ids, ids, strict=True))).item()
    assert [metrics()[0]["loss"], metrics(key="eval_loss")[0]["eval_loss"]] == pytest.approx([expected] * 2, rel=1e-5)
    assert summary()["target_tokens"] == sum(row.numel() - 1 for row in ids)


def test_labels_of_another_length_than_the_ids_are_refused(llama, chats):
    @tunerhub.register("preprocessors", "longer")
    class Longer(tunerhub.PreprocessorPlugin):
        def edit_example(self, example, preprocessor):
            example.input_ids = [*example.input_ids, 5]
            return example

    with pytest.raises(tunerhub.UserError, match=r"row 1: an example has \d+ ids but \d+ labels"):
        prepared(llama, chats, {"preprocessor.plugins.longer": {}})


@pytest.mark.parametrize("trainer", ["sft", "dpo"])
def test_a_third_sequence_is_refused_and_not_dropped(llama, trainer):
    @tunerhub.register("preprocessors", "three")
    class Three(tunerhub.Preprocessor):
        def encode(self, row):
            return [Example.pair(Example.pair(Example([5, 6]), Example([5, 7])), Example([5, 8]))]

    with pytest.raises(tunerhub.UserError, match=r"'three' makes (3|none)"):
        prepared(llama, [{"a": 1}], {"preprocessor.type": "three", "trainer.type": trainer})
