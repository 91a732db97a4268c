"""A job: settings that are whole and checked, with the model that they name. This is the last of three steps."""

import datetime
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from tunerhub import console, registry
from tunerhub.build.facts import Facts, Objects, Scoring, inspect
from tunerhub.build.peek import Asked, environment_layers
from tunerhub.build.trainer_choice import check_head, choose_trainer
from tunerhub.compat.deepspeed_layers import layers_from_configs
from tunerhub.compat.modelscope.translation import Translated, translate
from tunerhub.config.layers import DEFAULT, Trust
from tunerhub.config.merge import merge
from tunerhub.config.schema import Settings
from tunerhub.config.tree import Section
from tunerhub.errors import UserError
from tunerhub.models.family import ModelFamily
from tunerhub.models.source import ModelSource
from tunerhub.runs.saved import MODEL_IN_PYTHON, ROWS_IN_PYTHON


@dataclass(frozen=True)
class Job:
    settings: Settings
    config: Section
    """The same as a tree, with where each value came from."""
    source: ModelSource | None
    family: ModelFamily
    objects: Objects
    description: dict[str, Any]
    """What the bundle says of the task and the pipeline."""
    revision: tuple[str | None, str | None]


def configure(
    asked: Asked,
    objects: Objects | None = None,
    *,
    resume: bool = False,
    must_find: bool = True,
    scoring: Scoring | None = None,
) -> Job:
    objects = objects or Objects()
    facts = inspect(asked, objects, resume, must_find, scoring)
    translated = translate([*facts.model_layers, *environment_layers(), *asked.layers], asked.ranks)
    settings, config = resolve(translated, asked, facts)
    _name_objects(config, objects, facts.source)
    return Job(settings, config, facts.source, facts.family(settings.model), objects, facts.description, facts.revision)


def resolve(translated: Translated, asked: Asked, facts: Facts) -> tuple[Settings, Section]:
    """Layers and facts into settings. It reads no file, though naming a component imports its code."""
    trainer = choose_trainer(asked, facts)
    deepspeed = layers_from_configs(facts.deepspeed, asked.root, asked.ranks)
    defaults = list(takewhile(lambda layer: layer.trust is Trust.DEFAULTS, translated.layers))
    others = translated.layers[len(defaults) :]
    merged = merge([*defaults, *trainer.beneath, *others, *trainer.above, *deepspeed], translated.refused)
    for message in (*merged.notes, *translated.notes):
        console.note(message)

    # Each `auto` that doesn't depend on the hardware becomes a value, so that the saved config repeats the run.
    config = merged.root
    _settle_learning_rate(config)
    _settle_date(config, facts)
    _settle_batch_size(config, facts, asked.ranks)
    if facts.source and facts.source.named.commit not in (None, config.get("model.revision")):
        config.settle("model.revision", facts.source.named.commit, "the hub")

    settings: Settings = config.build()
    if facts.source:
        _check_tuner(settings, facts.source)
        check_head(settings, facts)
    return settings, config


def _settle_learning_rate(config: Section) -> None:
    if config.get("train.optimizer.lr") != "auto":
        return
    tuner, trainer = (getattr(config.children[node], "component", None) for node in ("tuner", "trainer"))
    assert tuner and trainer
    optimizer = config.get("train.optimizer.type")
    if not getattr(registry.resolve("optimizers", optimizer), "takes_adam_rates", True):
        console.note(f"lr: auto suits AdamW; {optimizer} usually needs a far higher rate.")
    config.settle("train.optimizer.lr", trainer.learning_rate(tuner), f"auto, for {config.get('tuner.type')}")


def _settle_date(config: Section, facts: Facts) -> None:
    if config.get("preprocessor.date") == "auto":
        saved = facts.checkpoint.settings.get("preprocessor.date") if facts.checkpoint else None
        config.settle("preprocessor.date", datetime.date.fromisoformat(saved) if saved else facts.today, "auto")


def _settle_batch_size(config: Section, facts: Facts, ranks: int) -> None:
    """Left unset, the batch is at least one example a rank, and stays so when the run resumes on fewer."""
    batch = config.find("train.batch_size")
    assert batch is not None
    least = facts.checkpoint.settings[batch.node] if facts.checkpoint else ranks
    if batch.layer is DEFAULT and least > batch.value:
        config.settle(batch.node, least, "auto, one a rank")
    elif facts.checkpoint and batch.layer.spelling and batch.value != least:
        for_each_rank = batch.value // ranks or 1
        if least % for_each_rank == 0:
            console.note(
                f"{batch.layer.label} counts for each rank, but the run goes on with its {least} examples an update."
            )
            config.settle(batch.node, least, "the checkpoint")


def _check_tuner(settings: Settings, source: ModelSource) -> None:
    if source.adapter and not getattr(settings.tuner.component, "continues_adapters", False):
        raise UserError(
            f"{source.adapter.name} is an adapter, which tuner.type = {settings.tuner.name!r} can't continue. "
            "Use lora or qlora, or merge the adapter into its base first."
        )


def _name_objects(config: Section, objects: Objects, source: ModelSource | None) -> None:
    """The saved config must not name something that an object stood in for."""
    if objects.model is not None and source:
        config.settle("model.name", source.base.name or MODEL_IN_PYTHON, "an object")
    for node, rows in (("dataset.train", objects.train_rows), ("dataset.val", objects.val_rows)):
        if rows is not None:
            config.settle(node, [ROWS_IN_PYTHON], "an object")
