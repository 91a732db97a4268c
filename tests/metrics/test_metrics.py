import math

import pytest
from rouge_score.rouge_scorer import RougeScorer

from tunerhub import registry
from tunerhub.metrics.base import Answer, Evaluation


def score(name, *pairs):
    answers = [Answer(at, "", reference, said, True) for at, (reference, said) in enumerate(pairs)]
    return registry.resolve("metrics", name)().compute(Evaluation(0.0, [], [], [], answers))


def test_exact_match_forgives_nothing():
    assert score("exact_match", ("a b", "a b"), ("a b", "A b"), ("a b", "a  b"), ("a", "a.")) == 0.25


@pytest.mark.parametrize("text", ['{"a": [1, null]}', "[]", '"猫"', "1e999", "9" * 5000])
def test_json_is_valid(text):
    assert score("valid_json", ("", text)) == 1


@pytest.mark.parametrize("text", ["", "{'a': 1}", '{"a": NaN}', "{} {}", "```json\n{}\n```", "[1,]", "[" * 100_000])
def test_what_other_parsers_refuse_is_not_json(text):
    assert score("valid_json", ("", text)) == 0


@pytest.mark.parametrize(("name", "theirs"), [("rouge", "rougeL"), ("rouge1", "rouge1"), ("rouge2", "rouge2")])
def test_rouge_of_english_is_the_librarys_own(name, theirs):
    pair = "The cat's 3 kittens sat_down, on the mat!", "On the mat the CAT sat down with 3.5 kittens"
    assert score(name, pair) == RougeScorer([theirs]).score(*pair)[theirs].fmeasure


def test_rouge_counts_chinese_by_character_and_other_scripts_by_word():
    # 5 of 6 and 5 characters are in common, and 3 of 5 and 4 pairs.
    assert score("rouge", ("今天天气很好。", "今天天气好")) == pytest.approx(2 * 5 / (6 + 5))
    assert score("rouge2", ("今天天气很好。", "今天天气好")) == pytest.approx(2 * 3 / (5 + 4))
    assert score("rouge1", ("用Python写", "用 python 写")) == 1
    assert score("rouge1", ("кошка спит café", "кошка ест cafe")) == pytest.approx(1 / 3)


def test_bleu_follows_the_formula_in_english_and_chinese():
    expected = 100 * math.exp(1 - 6 / 5)  # Every n-gram is right, and the answer is a word short.
    assert score("bleu", ("a b c d e f", "a b c d e")) == pytest.approx(expected)
    assert score("bleu", ("今天天气很好", "今天天气很")) == pytest.approx(expected)
    assert score("bleu", ("ありがとうね", "ありがとう")) == pytest.approx(expected)
