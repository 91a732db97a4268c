"""The model's own answers to examples, generated in batches, beside the answers that the examples hold."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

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
    starts = trained[np.diff(trained, prepend=-2) > 1]  # Of each run of tokens with loss.
    start = int(starts[-1])
    given = example.input_ids[:start].tolist()
    encoder_ids = example.encoder_ids.tolist()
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
    tokenizer = preprocessor.tokenizer
    questions = {index: asked for index, example in enumerate(examples) if (asked := question(example.sides[0]))}
    if not questions:
        return []
    longest = max(len(asked.reference) for asked in questions.values())
    prompts = {index: asked.prompt for index, asked in questions.items()}
    generated = _generate(executor, tokenizer, prompts, Decoding(most or max(32, 2 * longest)))
    stops = generate.stop_ids(executor.model)
    # Other special tokens are a part of the answer, such as the tags around a tool call.
    hidden = {*stops, tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id}

    def text(ids: list[int]) -> str:
        return tokenizer.decode([token for token in ids if token not in hidden]).strip()

    made = []
    for index, ids in sorted(generated.items()):
        prompt, reference = questions[index]
        made.append(Answer(index, tokenizer.decode(prompt.ids), text(reference), text(ids), ids[-1] in stops))
    return made


def _generate(
    executor: Executor, tokenizer: Any, prompts: dict[int, Prompt], decoding: Decoding
) -> dict[int, list[int]]:
    """By the prompts' keys. A prompt that leaves no room for an answer gets none."""
    batches = _batches(executor, tokenizer, prompts, decoding.max_new_tokens)
    if executor.engine.lockstep:
        batches += [batches[-1]] * (-len(batches) % ranks.size())
    generated: dict[int, list[int]] = {}
    with console.counting(f"answering {len(prompts):,} prompts") as show:
        for batch in batches[ranks.rank() :: ranks.size()]:
            work = partial(generate.continuations, executor.model, tokenizer, [prompts[key] for key in batch], decoding)
            generated.update(zip(batch, executor.engine.call(work), strict=True))
            show(len(generated) * ranks.size())
    return {key: ids for part in ranks.gather(generated) for key, ids in part.items()}


def _batches(executor: Executor, tokenizer: Any, prompts: dict[int, Prompt], new_tokens: int) -> list[list[int]]:
    """Prompts of similar lengths, such that none changes another's answer or cuts it short."""
    planner = executor.planner
    batches: list[list[int]] = []
    last_kind = None
    may_pad = planner.path.packed or executor.model.config.is_encoder_decoder  # Padding would enter a recurrent state.
    for key, prompt in sorted(prompts.items(), key=lambda item: len(item[1].ids)):
        room = generate.room(executor.model, tokenizer, prompt, new_tokens)
        if room < 1:
            continue
        kind = (room, len(prompt.decoder), None if may_pad else len(prompt.ids))
        rows = min(_MOST_ROWS, _TOKENS_PER_BUDGET * planner.agreed_budget.most // (len(prompt.ids) + room))
        if kind != last_kind or len(batches[-1]) >= rows or planner.path.unpadded:
            batches.append([])
        batches[-1].append(key)
        last_kind = kind
    return batches
