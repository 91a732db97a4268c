"""A saved model that turns rows into prompts, and prompts into predictions."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tunerhub import registry
from tunerhub.build.facts import Scoring
from tunerhub.build.saved_model import SavedModel, inherited_preprocessor, may_inherit
from tunerhub.commands import provenance
from tunerhub.config.layers import Layer, Trust, from_python
from tunerhub.config.schema import Source
from tunerhub.data import sources
from tunerhub.data.rows import column_key
from tunerhub.errors import RowError, UserError
from tunerhub.generation.sampler import Sampler
from tunerhub.generation.samples import Decoding, Prompt, Sample
from tunerhub.preprocessors import prompts
from tunerhub.preprocessors.base import RowPrompt
from tunerhub.runs.folder import RunFolder

PREDICTION, TRUNCATED, ERROR = "prediction", "truncated", "error"
Outcome = dict[str, Any]
"""What a row gains, by column."""


@dataclass(frozen=True)
class Sampling:
    decoding: Decoding
    seed: int = 0

    def __post_init__(self) -> None:
        decoding = self.decoding
        for name, value, least in (("max_new_tokens", decoding.max_new_tokens, 1), ("seed", self.seed, 0)):
            if not isinstance(value, int) or value < least:
                raise UserError(f"{name} must be a whole number of at least {least}, but is {value!r}.")
        for name, number, most in (("temperature", decoding.temperature, 100), ("top_p", decoding.top_p, 1)):
            if not (isinstance(number, int | float) and 0 <= number <= most):
                raise UserError(f"{name} must be a number from 0 to {most}, but is {number!r}.")
        if decoding.top_p != 1 and not decoding.temperature:
            raise UserError("top-p is for sampling. Set a temperature too.")


class Predictor:
    """Making one reads no weights."""

    def __init__(self, name: str, given: Sequence[Layer] = ()) -> None:
        self.saved = _open(name, given)
        self.preprocessor = self.saved.prompter()
        entries = self.saved.run_config.dataset.get("train") or ()
        self._renaming = [Source(**entry) for entry in entries if isinstance(entry, dict) and entry.get("columns")]

    def columns(self) -> frozenset[str]:
        """The names by which a table's header is found."""
        renamed = (column_key(name) for source in self._renaming for name in source.columns)
        return self.preprocessor.columns().union(renamed)

    def prompt(self, row: dict[str, Any]) -> RowPrompt:
        """Raises `RowError`. A prompt that is longer than those of training stays whole, if the model can take it."""
        prompt = prompts.prompt_of(self.saved.encoder, self._as_in_training(row))
        limit = self.saved.length_limit
        if limit and len(prompt.ids) > max(limit, self.preprocessor.length if self.preprocessor.decoder_start else 0):
            raise RowError(f"the prompt has {len(prompt.ids):,} tokens, but the model was made for {limit:,}")
        return prompt

    def load(self) -> Sampler:
        return self.saved.sampler(self.saved.load())

    def answers(
        self, sampler: Sampler, numbered: Iterable[tuple[int, RowPrompt]], sampling: Sampling
    ) -> Iterator[tuple[int, Outcome]]:
        """Each row's outcome under its number, in the order in which they end. Prompts are taken as there is room."""
        waiting: dict[Sample, tuple[int, RowPrompt]] = {}

        def samples() -> Iterator[Sample]:
            for number, prompt in numbered:
                asked = Prompt(prompt.ids, self.preprocessor.decoder_start)
                sample = Sample(asked, sampling.decoding, (sampling.seed, number))
                waiting[sample] = number, prompt
                yield sample

        for sample in sampler.as_completed(samples()):
            number, prompt = waiting.pop(sample)
            if sample.error:
                yield number, {ERROR: sample.error}
            else:
                truncated = {TRUNCATED: True} if sample.end == "length" else {}
                text = self.preprocessor.answer_text(sample.answer_ids).removeprefix(prompt.opening)
                yield number, {PREDICTION: text, **truncated}

    def _as_in_training(self, row: dict[str, Any]) -> dict[str, Any]:
        """A row with the columns of a file that the run renamed gets those names too."""
        for source in self._renaming:
            kept, moved = sources.renamed(row, source)
            if moved and set(map(column_key, kept)).isdisjoint(map(column_key, source.columns.values())):
                return kept | moved if source.other_columns == "keep" else moved
        return row


def _open(name: str, given: Sequence[Layer]) -> SavedModel:
    run = RunFolder.behind(name)
    trainer = run.saved_config().trainer if run else {}
    # Only a trainer of pairs leaves a job its preprocessor of pairs.
    kind = trainer.get("type")
    is_known = kind != "auto" and may_inherit("trainers", "trainer", kind, given, needed=False)
    compares = is_known and getattr(registry.resolve("trainers", str(kind)), "compares", False)
    scoring = Scoring((), trainer if compares else {})
    saved = SavedModel(name, [*inherited_preprocessor(name, given, whole=True), *given], scoring)
    form = None if run else provenance.prompt_format(saved)
    if form:  # An export has no run, but has recorded this much of it.
        recorded = from_python("the model's record", {"preprocessor.src_txt": form}, Trust.LITERAL)
        return SavedModel(name, [recorded, *given], scoring)
    return saved
