"""Choosing a job's trainer and its preprocessor, and holding the job to what that trainer declares."""

from typing import NamedTuple

from tunerhub import console, registry
from tunerhub.build.facts import Facts
from tunerhub.build.peek import Asked
from tunerhub.config.layers import Layer, Trust, from_python
from tunerhub.config.schema import Settings
from tunerhub.data.store import Examples
from tunerhub.errors import UserError
from tunerhub.models.labels import REWARD
from tunerhub.models.parts import HeadKind
from tunerhub.preprocessors import cells, labelled_rows, pairs
from tunerhub.trainers.base import Trainer

_MISSING_TOKENS = "preprocessor.plugins.special_tokens.missing"
_BY_ROWS = {
    "kto": (labelled_rows.is_feedback, "answers that are marked as good or bad"),
    "classify": (labelled_rows.is_labelled, "texts with labels"),
}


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
        name, reason = (inherited["type"], "the run") if inherited else _by_model_and_rows(asked, facts)
        if name != "auto":
            nodes["trainer.type"] = name

    trainer = getattr(asked.root.children["trainer"], "component", None)
    if "trainer.type" in nodes:
        trainer = registry.resolve("trainers", name)
    beneath = [Layer("the run", (("trainer", inherited),), Trust.LITERAL, is_inherited=True)] if inherited else []
    preprocessor = asked.get("preprocessor.type")
    if trainer and issubclass(trainer, Trainer):  # Or else the name is wrong, which the merge reports.
        wanted = _preprocessor_for(trainer, preprocessor, facts.head)
        if wanted != preprocessor:
            nodes["preprocessor.type"] = wanted
        if trainer.reads == "texts" and asked.root.find(_MISSING_TOKENS):  # Nothing has to stop, so no EOS is added.
            beneath.append(from_python("the trainer", {_MISSING_TOKENS: []}, Trust.DEFAULTS))
    return TrainerLayers(beneath, [from_python(reason, nodes, Trust.LITERAL)])


def _by_model_and_rows(asked: Asked, facts: Facts) -> tuple[str, str]:
    """A trainer's name, and the reason."""
    if facts.head == "seq2seq":
        return "seq2seq", "auto, for an encoder-decoder"
    if facts.head == "encoder":
        return "classify", "auto, for an encoder"
    if facts.labels:
        rows = _without_ignored(asked, facts)
        is_reward = any(map(pairs.is_plain, rows)) if rows else facts.labels.names in (REWARD.names, ("LABEL_0",))
        return "reward" if is_reward else "classify", "auto, for the model's head"
    if _has_pairs(asked, facts):
        return "dpo", "auto, for pairs"
    names_columns = asked.typed("preprocessor.src_txt") or asked.typed("preprocessor.tgt_txt")
    names_preprocessor = asked.typed("preprocessor.type") not in (None, "auto")
    rows = [] if names_columns or names_preprocessor else _without_ignored(asked, facts)
    for name, (suits, data) in _BY_ROWS.items():
        if rows and all(map(suits, rows)):
            if not facts.scoring:
                console.note(f"the data is {data}, so the trainer is {name}.")
            return name, f"auto, for {data}"
    return "auto", "auto, for the trainer"


def check_head(settings: Settings, facts: Facts) -> None:
    trainer = trainer_class(settings)
    named = f"trainer.type = {settings.trainer.name!r}"
    if facts.head not in trainer.heads:
        kind = "an encoder, which trainer.type=classify trains" if facts.head == "encoder" else f"a {facts.head} model"
        raise UserError(f"{named} is for {' and '.join(trainer.heads)} models only, but this is {kind}.")
    if facts.labels and trainer.reads != "texts":
        raise UserError(f"{named} is for models that write, but this one scores texts. Use classify or reward.")


def check_examples(settings: Settings, examples: Examples) -> None:
    trainer = trainer_class(settings)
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
    if examples.has_images and not trainer.takes_images():
        place = examples.place(int(examples.records["images"].argmax()))
        raise UserError(f"{named} takes no images, but {place} has some. Use sft or dpo.")
    for extra in trainer.extras:
        if not examples.all_have(extra):
            raise UserError(f"{named} needs the extra {extra!r}, but {maker} does not give it to every example.")


def trainer_class(settings: Settings) -> type[Trainer]:
    assert issubclass(settings.trainer.component, Trainer)
    return settings.trainer.component


def reads_preferences(trainer: type) -> bool:
    """Whether its rows are pairs, or answers that are marked as good or bad."""
    return bool(getattr(trainer, "compares", False)) or getattr(trainer, "preprocessor", None) == "feedback"


def _preprocessor_for(trainer: type[Trainer], asked_for: str, head: HeadKind) -> str:
    if asked_for == "auto" and trainer.preprocessor:
        return trainer.preprocessor
    if head == "seq2seq":
        return "seq2seq" if asked_for == "auto" else asked_for
    if trainer.compares:
        return "preference" if asked_for in ("auto", "chat") else asked_for
    return "auto" if asked_for in ("preference", "feedback") and asked_for != trainer.preprocessor else asked_for


def _suits_rows(saved: dict[str, object], asked: Asked, facts: Facts) -> bool:
    """Whether a run's own trainer can score the rows. It is taken to, unless it needs pairs or verdicts."""
    name = str(saved.get("type", "auto"))
    if name == "auto":
        return False
    trainer = registry.resolve("trainers", name)
    if reads_preferences(trainer):
        rejected = asked.get("preprocessor.rejected_txt")
        verdicts = () if getattr(trainer, "compares", False) else labelled_rows.VERDICTS
        return all(pairs.has_rejected(row, rejected) or cells.first_of(verdicts, row) for row in facts.first_rows)
    return name not in ("sft", "seq2seq")


def _without_ignored(asked: Asked, facts: Facts) -> list[cells.Columns]:
    return [cells.by_key(cells.without(row, asked.get("preprocessor.ignore"))) for row in facts.first_rows]


def _has_pairs(asked: Asked, facts: Facts) -> bool:
    preprocessor = asked.typed("preprocessor.type") or "auto"
    if preprocessor not in ("auto", "chat"):
        return bool(preprocessor == "preference")
    are_pairs = list(map(pairs.is_plain, _without_ignored(asked, facts)))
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
