"""The model's own answers to examples, generated in batches, beside the answers that the examples hold."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import nullcontext
from typing import NamedTuple

from tunerhub import console
from tunerhub.data.examples import Example, last_answer
from tunerhub.distributed import ranks
from tunerhub.errors import UserError
from tunerhub.generation.sampler import Sampler
from tunerhub.generation.samples import Decoding, Prompt, Sample
from tunerhub.generation.stopping import stop_ids
from tunerhub.metrics.base import Answer
from tunerhub.models.placement import autocast
from tunerhub.preprocessors.base import Preprocessor
from tunerhub.training.executor import Executor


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
    prompt = Prompt(encoder_ids, given) if encoder_ids else Prompt(given)
    return Question(prompt, example.labels[start:end].tolist())


def check_askable(examples: Iterable[Example], wanted_by: str) -> None:
    if not any(question(example.sides[0]) for example in examples):
        raise UserError(
            f"{wanted_by} needs prompts to answer, but every token of the validation rows has loss. Give rows with a "
            "prompt and an answer, or name those in preprocessor.src_txt and preprocessor.tgt_txt."
        )


def answers(
    executor: Executor, preprocessor: Preprocessor, examples: Sequence[Example], most: int | None = None
) -> list[Answer]:
    """Greedy ones, of at most `most` tokens, or twice the longest reference. Each is made on one rank; all get all."""
    tokenizer = preprocessor.tokenizer
    questions = {index: asked for index, example in enumerate(examples) if (asked := question(example.sides[0]))}
    if not questions:
        return []
    longest = max(len(asked.reference) for asked in questions.values())
    decoding = Decoding(most or max(32, 2 * longest))
    sampler = executor.sampler(tokenizer)
    samples = {index: Sample(asked.prompt, decoding) for index, asked in questions.items()}
    engine = executor.engine
    # Autocast keeps its casts of the weights until it ends. Under ZeRO-3 those would be whole copies.
    with nullcontext() if engine.lockstep else autocast(engine.device, engine.dtype):
        generated = _generate(sampler, samples, engine.lockstep)
    stops = stop_ids(executor.model)
    # Other special tokens are a part of the answer, such as the tags around a tool call.
    hidden = {*stops, tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id}

    def text(ids: list[int]) -> str:
        return preprocessor.control_tokens.text_of([token for token in ids if token not in hidden]).strip()

    made = []
    for index, ids in sorted(generated.items()):
        prompt, reference = questions[index]
        finished = bool(ids) and ids[-1] in stops
        made.append(Answer(index, tokenizer.decode(prompt.ids), text(reference), text(ids), finished))
    return made


def _generate(sampler: Sampler, samples: dict[int, Sample], lockstep: bool) -> dict[int, list[int]]:
    """By the samples' keys. A prompt that leaves no room for an answer gets none."""
    limit = sampler.length_limit or math.inf
    keys = [key for key, sample in samples.items() if len(sample.prompt.continued) <= limit]
    keys.sort(key=lambda key: len(samples[key].prompt.ids))
    if not keys:
        return {}
    own = {key: samples[key] for key in keys[ranks.rank() :: ranks.size()]}
    if lockstep:
        ended = _in_lockstep(sampler, own.values(), filler=samples[keys[0]].prompt)
    else:
        ended = sampler.as_completed(own.values())
    with console.counting(f"answering {len(keys):,} prompts") as show:
        for count, _ in enumerate(ended, 1):
            show(count * ranks.size())
    errors = [error for part in ranks.gather([sample.error for sample in own.values()]) for error in part if error]
    if errors:
        console.warn(f"{len(errors):,} answers broke off, and count as they stand: {errors[0]}")
    generated = {key: sample.ids for key, sample in own.items()}
    return {key: ids for part in ranks.gather(generated) for key, ids in part.items()}


def _in_lockstep(sampler: Sampler, samples: Collection[Sample], filler: Prompt) -> Iterator[Sample]:
    """A rank that is done goes on with a filler, since the others need its part of the weights."""
    for sample in samples:
        sampler.add(sample)
    while any(ranks.gather(sampler.is_busy)):
        if sampler.is_busy:
            yield from sampler.step()
        else:
            sampler.add(Sample(filler, Decoding(1)))
            sampler.step()
