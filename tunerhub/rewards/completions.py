"""What rewards are shown of a row: with sampled tokens, with its own answer, or with no answer yet."""

from collections.abc import Sequence
from dataclasses import replace

from tunerhub.data.store import Examples
from tunerhub.generation.reading import opens_reasoning
from tunerhub.preprocessors.base import Preprocessor
from tunerhub.preprocessors.labelling import end_id
from tunerhub.preprocessors.unanswered import Asked
from tunerhub.rewards.base import Completion


def unanswered(rows: Examples, index: int) -> Completion:
    """Quick, since no token is read. So a text to continue has no messages here."""
    asked = Asked.in_extras(rows.extras(index))
    return Completion("", [], False, asked.messages, asked.row, asked.answer, str(rows.place(index)))


def completion(
    rows: Examples, index: int, preprocessor: Preprocessor, ids: Sequence[int], finished: bool, step: int
) -> Completion:
    """Of the tokens that were sampled for a row."""
    example = rows[index]
    asked, prompt_ids = Asked.of(example), example.input_ids.tolist()
    text = preprocessor.answer_text(list(ids[:-1] if finished else ids)).removeprefix(asked.opening)
    messages = asked.messages
    if not messages:
        messages = [{"role": "user", "content": preprocessor.control_tokens.decode(prompt_ids) + asked.opening}]
    sample = Completion(text, list(ids), finished, messages, asked.row, asked.answer, str(rows.place(index)), step)
    return replace(sample, starts_in_reasoning=bool(opens_reasoning(preprocessor, prompt_ids)), tools=asked.tools)


def own_answers(rows: Examples, preprocessor: Preprocessor) -> dict[int, Completion]:
    """As if the model had written them, by the index of each row that has one. Of several, the longest."""
    tokenizer = preprocessor.tokenizer
    stop_id = min(preprocessor.stop_ids) if preprocessor.stop_ids else end_id(tokenizer)
    samples = {}
    for index in range(len(rows)):
        answer = Asked.in_extras(rows.extras(index)).longest_answer
        if answer is not None:
            ids = [*tokenizer.encode(answer, add_special_tokens=False), stop_id]
            sample = completion(rows, index, preprocessor, ids, finished=True, step=0)
            samples[index] = replace(sample, text=answer, starts_in_reasoning=False)
    return samples
