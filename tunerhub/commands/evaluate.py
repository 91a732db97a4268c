"""Measuring a model on data, alone or beside the model that it was tuned from."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tunerhub import console, registry
from tunerhub.build import pairing
from tunerhub.commands import baseline, trained_rows
from tunerhub.commands.load import Opened, may_inherit, preprocessing_of
from tunerhub.config.layers import Layer, Trust, from_python
from tunerhub.config.merge import merge
from tunerhub.data.store import Examples
from tunerhub.engines.replicated import Replicated
from tunerhub.errors import UserError
from tunerhub.forward.scorer import Route, Scorer
from tunerhub.generation import generate
from tunerhub.metrics.base import Evaluation
from tunerhub.models.family import check_length, length_limit
from tunerhub.models.quiet import quiet_libraries
from tunerhub.preprocessors import audit, pairs, pipeline, shapes
from tunerhub.runs.folder import RunFolder
from tunerhub.runs.resuming import ROWS_IN_PYTHON
from tunerhub.trainers.base import Objective, Trainer
from tunerhub.training import evaluation, fitting

USUAL_METRICS = ("loss", "perplexity", "token_accuracy")


@dataclass(frozen=True)
class Request:
    model: str
    data: Sequence[str] = ()
    """With none, the validation rows of the model's run."""
    metrics: Sequence[str] = ()
    baseline: bool = False
    base: str | None = None
    generates: bool = False
    """Make answers even if no metric needs them."""
    max_new_tokens: int | None = None


@dataclass(frozen=True)
class Measured:
    name: str
    evaluation: Evaluation
    metrics: dict[str, float]


@dataclass(frozen=True)
class Comparison:
    examples: Examples
    model: Measured
    baseline: Measured | None
    trained: int | None
    """How many of the examples the model's run trained on. None without a run, or if that can't be told."""


def evaluate(request: Request, given: Sequence[Layer] = ()) -> Comparison:
    kinds = [evaluation.metric(name, f"--metrics {name!r}") for name in request.metrics]
    generates = request.generates or any(kind.generates for kind in kinds)
    asks_for_loss = not kinds or any(kind.reads_trainer for kind in kinds)
    with quiet_libraries():
        run = RunFolder.behind(request.model)
        stored = (run.read_config().get("trainer") or {}) if run else {}
        has_own = may_inherit("trainers", "trainer", stored.get("type"), given, asks_for_loss)
        objective = _objective(request, run, stored if has_own else {}, given)
        opened = Opened(request.model, [*_inherited(request, run, given), *objective, *given])
        trainer: Trainer = opened.settings.trainer.build()
        has_reference = type(trainer).prepare is not Trainer.prepare
        # The loss comes with any metrics, unless it alone would need a second model, or would not be the run's.
        with_loss = asks_for_loss or not (has_reference or (stored and not has_own))
        needs_reference = has_reference and with_loss
        wants_start = request.baseline or (needs_reference and (run or request.base or opened.has_adapter))
        start = baseline.find(opened, request.base, run, given) if wants_start else None
        examples = _examples(opened, run)
        pairing.check_pairing(opened.settings, examples)
        names = list(dict.fromkeys([*["loss"] * with_loss, *(request.metrics or (*trainer.metrics, *USUAL_METRICS))]))
        evaluation.check_metrics([*names, *["exact_match"] * request.generates], examples)
        if needs_reference:
            console.note(f"the rewards are relative to {start.name if start else 'the model itself'}.")

        def measure(one: Opened, wanted: bool) -> Measured | None:
            engine, listed = _engine(one, opened, examples, trainer), list(examples)
            if needs_reference and one is (start or opened):
                trainer.prepare(listed, partial(evaluation.log_probs, engine))
            if not wanted:
                return None
            preprocessor = opened.encoder.preprocessor
            result = evaluation.evaluate(engine, preprocessor, listed, generates, request.max_new_tokens, with_loss)
            _say_what_is_missing(one.name, result, generates)
            return Measured(one.name, result, evaluation.compute(result, names))

        before = measure(start, request.baseline) if start else None
        own = measure(opened, True)
        assert own is not None
        return Comparison(examples, own, before, trained_rows.count(run, opened, examples) if run else None)


def _objective(request: Request, run: RunFolder | None, trainer: dict[str, Any], given: Sequence[Layer]) -> list[Layer]:
    """The run's own `trainer` where the rows suit it. Otherwise dpo on pairs, and cross-entropy on other rows."""
    stored, first = run.read_config() if run else {}, merge(given, forgiving=True).root
    rejected = {*pairs.REJECTED, *shapes.columns_in((stored.get("preprocessor") or {}).get("rejected_txt"))}
    rows = pairing.first_rows(request.data, "val", first.get("hub"))
    if (name := trainer.get("type", "auto")) != "auto":
        compares = getattr(registry.resolve("trainers", name), "compares", False)
        is_plugin = name not in registry.BUILT_IN["trainers"]
        if all(row.keys() & rejected for row in rows) if compares else is_plugin:
            return [from_python("the run", {"trainer": trainer}, Trust.LITERAL)]
    on_pairs = rows and all(map(pairs.is_plain, rows)) and not first.get("preprocessor.tgt_txt")
    nodes = {"trainer.type": "dpo" if on_pairs else "sft"} if run or on_pairs else {}
    return [from_python("auto, for the data", nodes, Trust.LITERAL)]


def _inherited(request: Request, run: RunFolder | None, given: Sequence[Layer]) -> list[Layer]:
    nodes: dict[str, Any] = {"dataset.val": list(request.data)} if request.data else {}
    if request.base and baseline.is_adapter(request.model) and not baseline.is_adapter(request.base):
        nodes["model.base"] = request.base
    layers = [*preprocessing_of(run, given, whole=True), from_python("an argument", nodes, Trust.LITERAL)]
    if run is None:
        return layers
    stored = run.read_config()
    own: dict[str, Any] = {key: stored[key] for key in ("hub", "dataset") if key in stored}
    if request.data:  # Its rows are cut at the run's length, so as many of them may be.
        own = {"dataset": {key: value for key, value in own.get("dataset", {}).items() if key == "max_dropped"}}
    return [from_python(str(run.config), own), *layers]


def _examples(opened: Opened, run: RunFolder | None) -> Examples:
    options = opened.settings.dataset
    recorded = (run.read_summary().get("audit") or {}).get("val_fingerprint") if run else None
    entry = opened.configured.root.find("dataset.val")
    runs_own = bool(run and entry and entry.layer.source == str(run.config))
    if not (recorded if runs_own else options.val):
        why = "the run had no validation data" if runs_own else "there is nothing to evaluate on"
        raise UserError(f"{why}. Name some with --data.")
    if not runs_own:
        examples, stats = pipeline.validation(opened.settings, opened.encoder)
        audit.announce(stats.findings)
        return examples
    if ROWS_IN_PYTHON in (*options.train, *options.val):
        raise UserError("the run's rows were passed in Python. Name a file of validation rows with --data.")
    found = pipeline.prepare(opened.settings, opened.encoder, validated_on=recorded).val
    if found is None or found.fingerprint() != recorded:
        raise UserError("the run's data no longer gives the examples that it was validated on. Name some with --data.")
    console.say(f"data: the run's {len(found):,} validation examples")
    return found


def _engine(one: Opened, tuned: Opened, examples: Examples, trainer: Trainer) -> Replicated:
    model, options, engine = one.load(tuned.tokenizer), tuned.settings.train, Replicated(one.settings)
    engine.compute_in(one.dtype)
    check_length(model, length_limit(one.config, one.tokenizer), examples.longest)
    if one is not tuned:  # The baseline may end an answer as the data does, or as it always has.
        stops = {*generate.stop_ids(model), *tuned.encoder.preprocessor.stop_ids}
        model.generation_config.eos_token_id = sorted(stops) or None
    engine.objective = Objective(Scorer(model, Route()), trainer).eval()
    fitting.for_scoring(engine, options, examples)
    return engine


def _say_what_is_missing(name: str, result: Evaluation, generates: bool) -> None:
    if generates and (lacking := len(result.examples) - len(result.answers)):
        console.warn(f"{lacking:,} examples have no prompt to answer, and count only in the metrics of likelihood.")
    if cut := sum(not answer.finished for answer in result.answers):
        console.note(f"{name}: {cut:,} of {len(result.answers):,} answers had not ended at the limit on new tokens.")
