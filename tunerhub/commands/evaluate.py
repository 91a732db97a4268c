"""Measuring a model on data, alone or beside the model that it was tuned from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tunerhub import console
from tunerhub.build.facts import Scoring
from tunerhub.build.saved_model import SavedModel, inherited_preprocessor, may_inherit
from tunerhub.build.teacher import TEACHER, fingerprint, load_readout, open_teacher
from tunerhub.build.trainer_choice import check_examples
from tunerhub.commands import baseline
from tunerhub.config.layers import Layer, Trust, from_python
from tunerhub.config.schema import DatasetOptions, Source
from tunerhub.config.tree import flattened
from tunerhub.data.store import Examples
from tunerhub.errors import UserError
from tunerhub.forward.readout import LOG_PROBS, Readout
from tunerhub.generation.stopping import also_stop_on
from tunerhub.metrics.base import Evaluation
from tunerhub.models.quiet import quiet_libraries
from tunerhub.models.source import COLUMN_OPTIONS, are_other_weights
from tunerhub.preprocessors import audit, pipeline, unshown
from tunerhub.runs.folder import RunFolder
from tunerhub.runs.saved import ROWS_IN_PYTHON, SavedConfig
from tunerhub.training import evaluation
from tunerhub.training.executor import Executor
from tunerhub.training.policy import LivePolicy

_OF_TOKENS = ("perplexity", "token_accuracy")
# The options that say where a file has its rows' parts, or name the run's plugins again.
_READING = (*COLUMN_OPTIONS, "type", "plugins")


@dataclass(frozen=True)
class Request:
    model: str
    data: Sequence[str | Source] = ()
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
    higher_is_better: dict[str, bool]
    trained: int | None
    """How many of the examples the model's run trained on. None without a run, or if that can't be told."""
    tokenizer: Any


@quiet_libraries()
def evaluate(request: Request, given: Sequence[Layer] = ()) -> Comparison:
    metrics = [evaluation.metric(name, f"--metrics {name!r}") for name in request.metrics]
    generates = request.generates or any(metric.generates for metric in metrics)
    asks_for_loss = not metrics or any(metric.reads_trainer for metric in metrics)
    tuned, lacks_own_trainer = _open(request, given, asks_for_loss)
    trainer = tuned.trainer
    generates &= not tuned.classifies  # A classifier's predictions come with any evaluation.
    # The loss comes with any metrics, unless it alone would need a second model, or would not be the run's.
    with_loss = asks_for_loss or not (trainer.needs_reference or trainer.teacher_name or lacks_own_trainer)
    needs_reference = trainer.needs_reference and with_loss
    wants_start = request.baseline or (needs_reference and (tuned.run or request.base or tuned.has_adapter))
    start = baseline.find(tuned, request.base, _without_trainer(given)) if wants_start else None

    examples = _examples(tuned)
    check_examples(tuned.settings, examples)
    if with_loss:
        trainer.check_rows(examples)
    usual = () if tuned.classifies or examples.are_unanswered.any() else _OF_TOKENS
    names = list(request.metrics or (*trainer.metrics, *usual))
    if with_loss:
        names.insert(0, "loss")
    checked = [*names, "exact_match"] if request.generates and generates else names
    evaluation.check_metrics(checked, examples, tuned.settings, tuned.labels)
    if needs_reference:
        console.note(f"the rewards are relative to {start.name if start else 'the model itself'}.")
    readout = load_readout(tuned, _teacher(tuned), [examples]) if with_loss else LOG_PROBS

    def load(saved: SavedModel) -> LivePolicy:
        policy = LivePolicy(_executor(saved, tuned, examples, readout), tuned.encoder.preprocessor)
        if needs_reference and saved is (start or tuned):
            trainer.prepare_to_evaluate(examples, policy)
        return policy

    def measure(saved: SavedModel) -> Measured:
        result = evaluation.evaluate(load(saved), examples, generates, request.max_new_tokens, with_loss)
        _say_what_is_missing(saved.name, result, sum(map(trainer.is_wanted, examples)) if generates else 0)
        return Measured(saved.name, result, evaluation.compute(result, dict.fromkeys(names), trainer))

    if start and not request.baseline:
        load(start)  # Only as the reference. One model is in memory at a time.
    before = measure(start) if start and request.baseline else None
    after = measure(tuned)
    directions = evaluation.directions(after.metrics, trainer)
    return Comparison(examples, after, before, directions, _count_trained(tuned, examples), tuned.tokenizer)


def _open(request: Request, given: Sequence[Layer], needs_trainer: bool) -> tuple[SavedModel, bool]:
    """The model with its run's data, preprocessor and trainer, and whether it had to do without that trainer."""
    run = RunFolder.behind(request.model)
    config = run.saved_config() if run else SavedConfig()
    trainer = dict(config.trainer)
    if isinstance(trainer.get("sampler"), dict):  # The model itself answers.
        del trainer["sampler"]
    may_use = _may_inherit_trainer(config, given, needs_trainer)
    layers = []
    if run:
        nodes: dict[str, Any] = {"hub": config.hub, "dataset": config.dataset}
        if request.data:  # Its rows are cut at the run's length, so as many of them may be.
            nodes = {"dataset": {key: value for key, value in config.dataset.items() if key == "max_dropped"}}
        layers.append(from_python(str(run.config), nodes))
    layers += inherited_preprocessor(request.model, given, whole=True)
    arguments: dict[str, Any] = {"dataset.val": list(request.data)} if request.data else {}
    if request.base and baseline.is_adapter(request.model) and not baseline.is_adapter(request.base):
        arguments["model.base"] = request.base
    layers += [from_python("an argument", arguments, Trust.LITERAL), *given]
    scoring = Scoring(request.data, trainer if may_use else {})
    return SavedModel(request.model, layers, scoring), bool(trainer) and not may_use


def _may_inherit_trainer(config: SavedConfig, given: Sequence[Layer], needed: bool) -> bool:
    """Only with all its rewards. One that is typed takes the place of the run's, whose file then isn't run."""
    typed = {node: value for layer in given for node, value in flattened(dict(layer.items))}
    name = config.trainer.get("type")
    if not may_inherit("trainers", "trainer", name, given, needed):
        return False
    if config.rewards and typed.get("trainer.type", name) != name:
        return False
    for key, reward in config.rewards.items():
        node = f"trainer.rewards.{key}"
        is_typed = node in typed or f"{node}.type" in typed
        if not (is_typed or may_inherit("rewards", node, str(reward["type"]), given, needed)):
            return False
    return True


def _teacher(tuned: SavedModel) -> SavedModel | None:
    teacher = open_teacher(tuned)
    entry = tuned.job.config.find(TEACHER)
    if teacher and tuned.run and entry and entry.layer.is_inherited:
        then, now = tuned.run.saved_summary().start.teacher, fingerprint(teacher)[TEACHER]
        if are_other_weights(then or "", now or ""):
            raise UserError(
                f"{teacher.name} has other weights than the teacher that the run had. Name that one in "
                f"--cfg {TEACHER}, or this one if that is meant."
            )
    return teacher


def _without_trainer(given: Sequence[Layer]) -> list[Layer]:
    """The baseline is measured by the tuned model's trainer, and has none of its own to take options."""
    return [
        replace(layer, items=tuple(item for item in layer.items if item[0].partition(".")[0] != "trainer"))
        for layer in given
    ]


def _examples(saved: SavedModel) -> Examples:
    options = saved.settings.dataset
    run = saved.run
    entry = saved.job.config.find("dataset.val")
    if not (run and entry and entry.layer.source == str(run.config)):
        if not options.val:
            raise UserError("there is nothing to evaluate on. Name some with --data.")
        examples, stats = pipeline.validation(saved.settings, saved.encoder)
        unshown.check(stats, examples.has_images, most=1)
        audit.announce(stats.findings)
        return examples
    recorded = run.saved_summary().audit.val_fingerprint
    if not recorded:
        raise UserError("the run had no validation data. Name some with --data.")
    if ROWS_IN_PYTHON in (*options.train, *options.val):
        raise UserError("the run's rows were passed in Python. Name a file of validation rows with --data.")
    val = pipeline.prepare(saved.settings, saved.encoder, validated_on=recorded).val
    if val is None or val.fingerprint() != recorded:
        raise UserError(
            f"with trainer.type = {saved.settings.trainer.name!r}, the run's data no longer gives the examples that it "
            "was validated on. Name some with --data."
        )
    console.say(f"data: the run's {len(val):,} validation examples")
    return val


def _count_trained(saved: SavedModel, examples: Examples) -> int | None:
    """None without a run, if rows are now encoded in another way, or if a run of format 1 has lost its data."""
    if saved.run is None:
        return None
    typed = [entry.node for entry in saved.job.config.entries() if entry.layer.source == "--cfg"]
    if any(node.startswith("preprocessor.") and node.split(".")[1] not in _READING for node in typed):
        return None
    digests = saved.run.read_trained()
    if digests is not None:
        return int(examples.known_by(digests).sum())
    config = saved.run_config
    audited = saved.run.saved_summary().audit
    settings = saved.settings.model_copy(update={"dataset": DatasetOptions(**config.dataset), "hub": config.hub})
    try:
        with console.silenced():
            data = pipeline.prepare(settings, saved.encoder, validated_on=audited.val_fingerprint)
    except UserError:
        return None
    return int(examples.among(data.train).sum()) if len(data.train) == audited.examples else None


def _executor(saved: SavedModel, tuned: SavedModel, examples: Examples, readout: Readout) -> Executor:
    model = saved.load(tuned.tokenizer)
    if saved is not tuned and not saved.classifies:
        # The baseline may end an answer as the data does, or as it always has.
        also_stop_on(model, tuned.encoder.preprocessor.stop_ids)
    if examples.are_unanswered.any():
        also_stop_on(model, tuned.encoder.preprocessor.answer_ends())
    return saved.build_executor(saved.engine, model, tuned.trainer, [examples], None, readout, tuned.processor)


def _say_what_is_missing(name: str, result: Evaluation, asked: int) -> None:
    lacking = asked - len(result.answers)
    if lacking > 0:
        console.warn(f"{lacking:,} examples have no prompt to answer, and count only in the metrics of likelihood.")
    cut = sum(not answer.finished for answer in result.answers)
    if cut:
        console.note(f"{name}: {cut:,} of {len(result.answers):,} answers had not ended at the limit on new tokens.")
