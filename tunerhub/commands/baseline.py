"""Finding the model that another was tuned from."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tunerhub import console
from tunerhub.build.saved_model import NoHead, SavedModel
from tunerhub.config.layers import Layer, Trust, from_python
from tunerhub.errors import UserError
from tunerhub.models.source import ADAPTER_CONFIG, are_other_weights, find_model
from tunerhub.runs import signature
from tunerhub.runs.saved import MODEL_IN_PYTHON, Start


def is_adapter(name: str) -> bool:
    return (find_model(name, None, "MODEL").folder / ADAPTER_CONFIG).is_file()


def find(saved: SavedModel, moved: str | None, given: Sequence[Layer]) -> SavedModel:
    """Loaded as the tuned model is. `moved` is where its base is now, or the adapter that it continued."""
    start = saved.run.saved_summary().start if saved.run else Start()
    name, nodes = _as_it_began(saved, start, moved)
    no_baseline = UserError(
        f"--baseline needs a model with the same labels, but {saved.name} began with a new head, whose scores are "
        "random. Leave the flag out."
    )
    try:
        with console.silenced():  # What there is to say of it was said when the run began.
            began = replace(from_python("the run", nodes, Trust.LITERAL), is_inherited=True)
            untuned = SavedModel(name, [began, *given])
    except NoHead:
        raise no_baseline from None
    except UserError as error:
        advice = "" if "--base" in str(error) else " If it has moved, name it with --base."
        raise UserError(f"what the model was tuned from can't be opened: {error}{advice}") from error
    if untuned.labels != saved.labels:
        raise no_baseline
    init_from = nodes["tuner"].get("init_from")
    untuned.name = init_from or untuned.name
    weights = "".join(filter(None, signature.weights(untuned.source, init_from).values()))
    if not moved and are_other_weights(start.weights, weights):
        raise UserError(
            f"{untuned.name} has other weights than those that the run began with. Name the model that it began with "
            "in --base, or this one if that is meant."
        )
    return untuned


def _as_it_began(saved: SavedModel, start: Start, moved: str | None) -> tuple[str, dict[str, Any]]:
    """The name of the model that training began with, and the nodes that open it."""
    config = saved.run_config
    moved_adapter = moved if moved and is_adapter(moved) else None
    moved_base = None if moved_adapter else moved
    bits = getattr(saved.tuner.options, "bits", None)
    tuner = {"type": "qlora", "bits": bits} if bits else {"type": "lora"}
    nodes: dict[str, Any] = {"model.config_overrides": saved.settings.model.config_overrides, "tuner": tuner}
    began = config.model
    if not began.name or began.name == MODEL_IN_PYTHON:
        name, nodes["model.revision"] = (moved, None) if moved else _recorded(saved)
    elif config.tuner.get("init_from"):
        name = moved_base or began.name
        nodes["tuner"] = config.tuner | {"init_from": moved_adapter or config.tuner["init_from"]}
    elif start.is_adapter:
        name = moved_adapter or began.name
        nodes["model.base"] = moved_base or began.base
    else:
        name = moved or began.name
    if name == began.name:
        nodes |= {"hub": config.hub, "model.revision": began.revision}
    return name, nodes


def _recorded(saved: SavedModel) -> tuple[str, str | None]:
    """The base's name and revision, as a model's own files give them."""
    source = saved.source
    on_hub = source.base_on_hub() if source.adapter else source.record().get("base_on_hub")
    if on_hub:
        return str(on_hub["name"]), on_hub.get("revision")
    if not source.adapter:
        raise UserError(f"nothing says what {saved.name} was tuned from. Name that model with --base.")
    return source.base.name, None
