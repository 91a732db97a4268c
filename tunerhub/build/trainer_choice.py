"""Choosing a job's trainer and its preprocessor, and holding the job to what that trainer declares."""

from typing import NamedTuple

from tunerhub import console, registry
from tunerhub.build.facts import Facts
from tunerhub.build.peek import Asked
from tunerhub.config.layers import Layer, Trust, from_python
from tunerhub.config.schema import Settings
from tunerhub.data.store import Examples
from tunerhub.errors import UserError
from tunerhub.models.parts import HeadKind
from tunerhub.preprocessors import cells, pairs, shapes
from tunerhub.trainers.base import Trainer


class TrainerLayers(NamedTuple):
    beneath: list[Layer]
    """Options that the user's own layers may change."""
    above: list[Layer]
    """What each `auto` comes to."""


def choose_trainer(asked: Asked, facts: Facts) -> TrainerLayers:
    """A trainer that stays `auto` is sft."""
    inherited = facts.scoring.trainer if facts.scoring and _suits_rows(facts.scoring.trainer, asked, facts) else {}
    name, reason = asked.get("trainer.type"), "auto, for the trainer"
    nodes = {}
    if name == "auto":
        if inherited:
            name, reason = inherited["type"], "the run"
        elif facts.head == "seq2seq":
            name, reason = "seq2seq", "auto, for an encoder-decoder"
        elif _has_pairs(asked, facts):
            name, reason = "dpo", "auto, for pairs"
        if name != "auto":
            nodes["trainer.type"] = name

    trainer = getattr(asked.root.children["trainer"], "component", None)
    if "trainer.type" in nodes:
        trainer = registry.resolve("trainers", name)
    preprocessor = asked.get("preprocessor.type")
    if trainer and issubclass(trainer, Trainer):  # Or else the name is wrong, which the merge reports.
        wanted = _preprocessor_for(trainer, preprocessor, facts.head)
        if wanted != preprocessor:
            nodes["preprocessor.type"] = wanted
    beneath = [Layer("the run", (("trainer", inherited),), Trust.LITERAL, is_inherited=True)] if inherited else []
    return TrainerLayers(beneath, [from_python(reason, nodes, Trust.LITERAL)])


def check_head(settings: Settings, head: HeadKind) -> None:
    heads = _trainer_class(settings).heads
    if head not in heads:
        raise UserError(
            f"trainer.type = {settings.trainer.name!r} is for {' and '.join(heads)} models only, "
            f"but this is a {head} model."
        )


def check_examples(settings: Settings, examples: Examples) -> None:
    trainer = _trainer_class(settings)
    named = f"trainer.type = {settings.trainer.name!r}"
    maker = f"preprocessor.type = {settings.preprocessor.name!r}"
    sequences = examples.records["sequences"]
    if trainer.compares and (sequences != 2).any():
        made = "other examples too" if examples.are_pairs else "none"
        raise UserError(f"{named} needs preference pairs, but {maker} makes {made}.")
    if examples.are_pairs and not trainer.compares:
        raise UserError(f"{named} takes no preference pairs, but {maker} makes them.")
    if sequences.max() > 2:
        raise UserError(f"{named} takes one sequence an example, but {maker} makes {sequences.max()}.")
    for extra in trainer.extras:
        if not examples.all_have(extra):
            raise UserError(f"{named} needs the extra {extra!r}, but {maker} does not give it to every example.")


def _trainer_class(settings: Settings) -> type[Trainer]:
    assert issubclass(settings.trainer.component, Trainer)
    return settings.trainer.component


def _preprocessor_for(trainer: type[Trainer], asked_for: str, head: HeadKind) -> str:
    if asked_for == "auto" and trainer.preprocessor:
        return trainer.preprocessor
    if head == "seq2seq":
        return "seq2seq" if asked_for == "auto" else asked_for
    if trainer.compares:
        return "preference" if asked_for in ("auto", "chat") else asked_for
    return "auto" if asked_for == "preference" else asked_for


def _suits_rows(saved: dict[str, object], asked: Asked, facts: Facts) -> bool:
    """Whether a run's own trainer can score the rows. It is taken to, unless it needs pairs."""
    name = str(saved.get("type", "auto"))
    if name == "auto":
        return False
    if getattr(registry.resolve("trainers", name), "compares", False):
        rejected = {*pairs.REJECTED, *shapes.columns_in(asked.get("preprocessor.rejected_txt"))}
        return all(row.keys() & rejected for row in facts.first_rows)
    return name not in ("sft", "seq2seq")


def _has_pairs(asked: Asked, facts: Facts) -> bool:
    preprocessor = asked.typed("preprocessor.type") or "auto"
    if preprocessor not in ("auto", "chat"):
        return bool(preprocessor == "preference")
    ignored = asked.get("preprocessor.ignore")
    are_pairs = [pairs.is_plain(cells.by_key(cells.without(row, ignored))) for row in facts.first_rows]
    if asked.typed("preprocessor.rejected_txt"):
        are_pairs = [True]
    elif asked.typed("preprocessor.tgt_txt") or not any(are_pairs):
        return False
    if facts.scoring:
        return all(are_pairs)
    if not all(are_pairs):
        raise UserError(
            "dataset.train has a source of preference pairs and a source of other rows, and one trainer can't learn "
            "from both. Which is meant? Set trainer.type=sft to train on `chosen` too, or name only the pairs for dpo."
        )
    console.note("the data is preference pairs, so the trainer is dpo. trainer.type=sft trains on `chosen`.")
    return True
