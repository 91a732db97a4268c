"""The model's own answers to examples, generated in batches, beside the answers that the examples hold."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tunerhub import console
from tunerhub.data import images
from tunerhub.data.examples import Example, last_answer
from tunerhub.errors import UserError
from tunerhub.generation.samples import Decoding, Prompt, Sample
from tunerhub.generation.stopping import stop_ids
from tunerhub.metrics.base import Answer
from tunerhub.models.family import length_limit
from tunerhub.preprocessors.unanswered import Asked
from tunerhub.training.policy import LivePolicy


class Question(NamedTuple):
    prompt: Prompt
    reference: list[int]


def question(example: Example) -> Question | None:
    """An example's last answer and all that precedes it. Plain text, which has loss throughout, asks nothing."""
    start, end = last_answer(example.labels)
    given = example.input_ids[:start].tolist()
    encoder_ids = example.encoder_ids.tolist()
    if not encoder_ids and start <= 1:
        return None
    prompt = Prompt(encoder_ids, given) if encoder_ids else Prompt(given, (), images.before(example.images, start))
    return Question(prompt, example.labels[start:end].tolist())


def check_askable(examples: Iterable[Example], wanted_by: str) -> None:
    if not any(question(example.sides[0]) for example in examples):
        raise UserError(
            f"{wanted_by} needs prompts to answer, but every token of the validation rows has loss. Give rows with a "
            "prompt and an answer, or name those in preprocessor.src_txt and preprocessor.tgt_txt."
        )


def answers(policy: LivePolicy, examples: Sequence[Example], most: int | None = None) -> list[Answer]:
    """Greedy ones, of at most `most` tokens, or twice the longest reference. A prompt that leaves no room gets none."""
    model, preprocessor = policy.executor.model, policy.preprocessor
    tokenizer = preprocessor.tokenizer
    limit = length_limit(model.config, tokenizer)
    questions = {}
    for index, example in enumerate(examples):
        asked = question(example.sides[0])
        if asked and policy.executor.trainer.is_wanted(example) and not (limit and len(asked.prompt.continued) > limit):
            questions[index] = asked
    if not questions:
        return []
    longest = max(len(asked.reference) for asked in questions.values())
    decoding = Decoding(most or max(32, 2 * longest))
    samples = [Sample(asked.prompt, decoding) for asked in questions.values()]
    policy.generate(samples)
    errors = [sample.error for sample in samples if sample.error]
    if errors:
        console.warn(f"{len(errors):,} answers broke off, and count as they stand: {errors[0]}")
    # Other special tokens are a part of the answer, such as the tags around a tool call.
    hidden = {*stop_ids(model), tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id}

    def text(ids: list[int]) -> str:
        return preprocessor.control_tokens.text_of([token for token in ids if token not in hidden]).strip()

    made = []
    for (index, (prompt, reference)), sample in zip(questions.items(), samples, strict=True):
        expected = text(reference) if reference else (Asked.of(examples[index]).answer or "").strip()
        shown = images.shown(tokenizer, prompt.ids, prompt.images)
        made.append(Answer(index, shown, expected, text(sample.ids), sample.end == "stop"))
    return made
