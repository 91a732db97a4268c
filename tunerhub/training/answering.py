"""The model's own answers to examples, generated in batches, beside the answers that the examples hold."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from tunerhub import console
from tunerhub.data.examples import IGNORE, Example
from tunerhub.distributed import ranks
from tunerhub.errors import UserError
from tunerhub.generation import generate
from tunerhub.generation.generate import Decoding, Prompt
from tunerhub.metrics.base import Answer
from tunerhub.preprocessors.base import Preprocessor
from tunerhub.training.executor import Executor

# Prompts and answers together. The cache of keys and values takes far less than training does for as many tokens.
_TOKENS_PER_BUDGET = 4
_MOST_ROWS = 64


class Question(NamedTuple):
    prompt: Prompt
    reference: list[int]


def question(example: Example) -> Question | None:
    """An example's last answer and all that precedes it. Plain text, which has loss throughout, asks nothing."""
    trained = np.flatnonzero(example.labels != IGNORE)
    start = int(trained[np.r_[0, np.flatnonzero(np.diff(trained) > 1) + 1][-1]])
    given, encoder_ids = example.input_ids[:start].tolist(), example.encoder_ids.tolist()
    if not encoder_ids and start <= 1:
        return None
    prompt = Prompt(encoder_ids, given) if encoder_ids else Prompt(given)
    return Question(prompt, example.labels[start : trained[-1] + 1].tolist())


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
    engine, model, tokenizer = executor.engine, executor.model, preprocessor.tokenizer
    asked = {number: one for number, example in enumerate(examples) if (one := question(example.sides[0]))}
    if not asked:
        return []
    decoding = Decoding(most or max(32, 2 * max(len(one.reference) for one in asked.values())))
    batches = _batches(executor, preprocessor, asked, decoding.max_new_tokens)
    if engine.lockstep:
        batches += [batches[-1]] * (-len(batches) % ranks.size())
    made: dict[int, list[int]] = {}
    with console.counting(f"answering {len(asked):,} prompts") as show:
        for batch in batches[ranks.rank() :: ranks.size()]:
            work = partial(generate.continuations, model, tokenizer, [asked[at].prompt for at in batch], decoding)
            made.update(zip(batch, engine.call(work), strict=True))
            show(len(made) * ranks.size())
    made = {number: ids for part in ranks.gather(made) for number, ids in part.items()}
    stops = generate.stop_ids(model)
    # Other special tokens are a part of the answer, such as the tags around a tool call.
    hidden = {*stops, tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id}

    def text(ids: list[int]) -> str:
        return tokenizer.decode([one for one in ids if one not in hidden]).strip()

    return [
        Answer(at, tokenizer.decode(one.prompt.ids), text(one.reference), text(made[at]), made[at][-1] in stops)
        for at, one in asked.items()
        if at in made
    ]


def _batches(executor: Executor, preprocessor: Preprocessor, asked: dict[int, Question], new: int) -> list[list[int]]:
    """Prompts of similar lengths, such that none changes another's answer or cuts it short."""
    model, planner = executor.model, executor.planner
    batches: list[list[int]] = []
    last = None
    may_pad = planner.path.packed or model.config.is_encoder_decoder  # Padding would enter a recurrent state.
    for number in sorted(asked, key=lambda at: len(asked[at].prompt.ids)):
        prompt = asked[number].prompt
        if (room := generate.room(model, preprocessor.tokenizer, prompt, new)) < 1:
            continue
        kind = (room, len(prompt.decoder), None if may_pad else len(prompt.ids))
        rows = min(_MOST_ROWS, _TOKENS_PER_BUDGET * planner.agreed_budget.most // (len(prompt.ids) + room))
        if kind != last or len(batches[-1]) >= rows or planner.path.unpadded:
            batches.append([])
        batches[-1].append(number)
        last = kind
    return batches
