"""A saved model that turns rows into prompts, and prompts into predictions."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from torch import Tensor

from tunerhub import registry
from tunerhub.build.classifier import LoadedClassifier
from tunerhub.build.facts import Scoring
from tunerhub.build.saved_model import SavedModel, inherited_preprocessor, may_inherit
from tunerhub.build.trainer_choice import reads_preferences
from tunerhub.commands import provenance
from tunerhub.config.layers import Layer, Trust, from_python
from tunerhub.config.schema import Source
from tunerhub.data import sources
from tunerhub.data.rows import column_key
from tunerhub.errors import RowError, UserError
from tunerhub.generation.sampler import Sampler
from tunerhub.generation.samples import Decoding, Prompt, Sample
from tunerhub.preprocessors import prompts, shapes
from tunerhub.preprocessors.base import RowPrompt
from tunerhub.preprocessors.pooling import PooledEncoder
from tunerhub.runs.folder import RunFolder

PREDICTION, TRUNCATED, ERROR, SCORES = "prediction", "truncated", "error", "scores"
_TEXTS_AT_ONCE = 512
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


class Predictor(ABC):
    """Making one reads no weights."""

    added_columns: tuple[str, ...] = (PREDICTION, TRUNCATED, ERROR)
    what_is_truncated: str
    """Follows their number, in a warning."""

    def __init__(self, saved: SavedModel, sampling: Sampling) -> None:
        self.saved, self.sampling = saved, sampling
        self.preprocessor = saved.prompter()
        entries = saved.run_config.dataset.get("train") or ()
        self._renaming = [Source(**entry) for entry in entries if isinstance(entry, dict) and entry.get("columns")]

    def columns(self) -> frozenset[str]:
        """The names by which a table's header is found."""
        renamed = (column_key(name) for source in self._renaming for name in source.columns)
        return self.preprocessor.columns().union(renamed)

    def prompt(self, row: dict[str, Any], folder: Path = Path()) -> RowPrompt:
        """Raises `RowError`. `folder` is that of the row's file."""
        self.preprocessor.image_reader.begin_row(folder)
        return self._prompt(self._as_in_training(row))

    @abstractmethod
    def _prompt(self, row: dict[str, Any]) -> RowPrompt: ...

    @abstractmethod
    def outcomes(self, numbered: Iterable[tuple[int, RowPrompt]]) -> Iterator[tuple[int, Outcome]]:
        """Loads the model, and gives each row's outcome under its number, in any order. Rows are taken as needed."""

    def column_of_texts(self) -> str:
        """Where a bare text goes, so that it is asked as the prompts of training were."""
        named = set(shapes.columns_in(getattr(self.preprocessor.options, "src_txt", None)))
        if len(named) == 1:
            return named.pop()
        return "prompt" if self.preprocessor.converses and not self.saved.classifies else "text"

    def _as_in_training(self, row: dict[str, Any]) -> dict[str, Any]:
        """A row with the columns of a file that the run renamed gets those names too."""
        for source in self._renaming:
            kept, moved = sources.renamed(row, source)
            if moved and set(map(column_key, kept)).isdisjoint(map(column_key, source.columns.values())):
                return kept | moved if source.other_columns == "keep" else moved
        return row


class Answering(Predictor):
    what_is_truncated = "answers had not ended at the limit on new tokens, or at the model's own"

    def _prompt(self, row: dict[str, Any]) -> RowPrompt:
        """One that is longer than those of training stays whole, if the model can take it."""
        prompt = prompts.prompt_of(self.saved.encoder, row)
        limit = self.saved.length_limit
        if limit and len(prompt.ids) > max(limit, self.preprocessor.length if self.preprocessor.decoder_start else 0):
            raise RowError(f"the prompt has {len(prompt.ids):,} tokens, but the model was made for {limit:,}")
        return prompt

    def outcomes(self, numbered: Iterable[tuple[int, RowPrompt]]) -> Iterator[tuple[int, Outcome]]:
        return self.answers(self.saved.sampler(self.saved.load()), numbered)

    def answers(self, sampler: Sampler, numbered: Iterable[tuple[int, RowPrompt]]) -> Iterator[tuple[int, Outcome]]:
        waiting: dict[Sample, tuple[int, RowPrompt]] = {}

        def samples() -> Iterator[Sample]:
            for number, prompt in numbered:
                asked = Prompt(prompt.ids, self.preprocessor.decoder_start, prompt.images)
                sample = Sample(asked, self.sampling.decoding, (self.sampling.seed, number))
                waiting[sample] = number, prompt
                yield sample

        return (self._outcome(sample, *waiting.pop(sample)) for sample in sampler.as_completed(samples()))

    def _outcome(self, sample: Sample, number: int, prompt: RowPrompt) -> tuple[int, Outcome]:
        if sample.error:
            return number, {ERROR: sample.error}
        truncated = {TRUNCATED: True} if sample.end == "length" else {}
        text = self.preprocessor.answer_text(sample.answer_ids).removeprefix(prompt.opening)
        return number, {PREDICTION: text, **truncated}


class Classifying(Predictor):
    what_is_truncated = "texts are longer than the model reads, so their ends were not scored"

    def __init__(self, saved: SavedModel, sampling: Sampling) -> None:
        if sampling.decoding.temperature:
            raise UserError(f"a temperature is for sampling, but {saved.name} scores texts, and writes none.")
        super().__init__(saved, sampling)
        assert saved.labels
        self.labels = saved.labels
        self._longest = 0
        if self.labels.problem != "regression":
            self.added_columns += (SCORES,)

    def _prompt(self, row: dict[str, Any]) -> RowPrompt:
        assert isinstance(self.saved.encoder, PooledEncoder)
        subject = self.saved.encoder.subject(row)
        self._longest = max(self._longest, *map(len, subject.example.sequences))
        if len(subject.example.sequences) == 2 and SCORES not in self.added_columns:
            self.added_columns += (SCORES,)
        return subject

    def outcomes(self, numbered: Iterable[tuple[int, RowPrompt]]) -> Iterator[tuple[int, Outcome]]:
        return self._scored(LoadedClassifier(self.saved, self._longest), iter(numbered))

    def _scored(self, model: LoadedClassifier, waiting: Iterator[tuple[int, Any]]) -> Iterator[tuple[int, Outcome]]:
        while batch := list(islice(waiting, _TEXTS_AT_ONCE)):
            logits = model.logits([subject.example for _, subject in batch])
            for (number, subject), rows in zip(batch, logits, strict=True):
                yield number, self._outcome(rows) | ({TRUNCATED: True} if subject.is_cut else {})

    def _outcome(self, logits: Tensor) -> Outcome:
        if not logits.isfinite().all():
            return {ERROR: "the model's output is not finite"}
        outcome: Outcome = {PREDICTION: self.labels.prediction(logits[0])}
        if len(logits) == 2:
            outcome[SCORES] = dict(zip(("chosen", "rejected"), map(self.labels.prediction, logits), strict=True))
        elif self.labels.problem != "regression":
            outcome[SCORES] = self.labels.scores_by_name(logits[0])
        return outcome


def open_predictor(name: str, given: Sequence[Layer], sampling: Sampling) -> Predictor:
    saved = _open(name, given)
    return (Classifying if saved.classifies else Answering)(saved, sampling)


def _open(name: str, given: Sequence[Layer]) -> SavedModel:
    run = RunFolder.behind(name)
    trainer = run.saved_config().trainer if run else {}
    # Only a trainer of pairs, or of feedback, leaves a job that preprocessor.
    kind = trainer.get("type")
    is_known = kind != "auto" and may_inherit("trainers", "trainer", kind, given, needed=False)
    scoring = Scoring((), trainer if is_known and reads_preferences(registry.resolve("trainers", str(kind))) else {})
    saved = SavedModel(name, [*inherited_preprocessor(name, given, whole=True), *given], scoring)
    form = None if run else provenance.prompt_format(saved)
    if form:  # An export has no run, but has recorded this much of it.
        recorded = from_python("the model's record", {"preprocessor.src_txt": form}, Trust.LITERAL)
        return SavedModel(name, [recorded, *given], scoring)
    return saved
