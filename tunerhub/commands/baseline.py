"""Finding the model that another was tuned from."""

from collections.abc import Sequence
from typing import Any

from tunerhub import console
from tunerhub.commands.load import Opened
from tunerhub.config.layers import Layer, Trust, from_python
from tunerhub.errors import UserError
from tunerhub.models.source import ADAPTER_CONFIG, ADAPTER_RECORD, are_other_weights, find_model
from tunerhub.runs import pins
from tunerhub.runs.folder import RunFolder
from tunerhub.textfile import read_json_object


def is_adapter(name: str) -> bool:
    return (find_model(name, None, "MODEL").folder / ADAPTER_CONFIG).is_file()


def find(opened: Opened, moved: str | None, run: RunFolder | None, given: Sequence[Layer]) -> Opened:
    """Loaded as the tuned model is. `moved` is where its base is now, or the adapter that it continued."""
    stored, start = (run.read_config(), run.read_summary()["start"]) if run else ({}, {})
    adapter, base = (moved, None) if moved and is_adapter(moved) else (None, moved)
    bits, began = getattr(opened.tuner.options, "bits", None), stored.get("model") or {}
    tuner = {"type": "qlora", "bits": bits} if bits else {"type": "lora"}
    nodes: dict[str, Any] = {"model.config_overrides": opened.settings.model.config_overrides, "tuner": tuner}
    if not began.get("name") or began["name"].startswith("(a model made"):
        name, nodes["model.revision"] = (moved, None) if moved else _recorded(opened)
    elif stored["tuner"].get("init_from"):
        name, nodes["tuner"] = base or began["name"], stored["tuner"] | ({"init_from": adapter} if adapter else {})
    elif start["is_adapter"]:
        name, nodes["model.base"] = adapter or began["name"], base or began["base"]
    else:
        name = moved or began["name"]
    if name == began.get("name"):
        nodes |= {"hub": stored["hub"], "model.revision": began["revision"]}
    try:
        with console.silenced():  # What there is to say of it was said when the run began.
            found = Opened(name, [from_python("the run", nodes, Trust.LITERAL), *given])
    except UserError as error:
        advice = "" if "--base" in str(error) else " If it has moved, name it with --base."
        raise UserError(f"what the model was tuned from can't be opened: {error}{advice}") from error
    found.name = (init_from := nodes["tuner"].get("init_from")) or found.name
    now = "".join(filter(None, pins.weights(found.source, init_from).values()))
    if not moved and are_other_weights(start.get("weights", ""), now):
        raise UserError(
            f"{found.name} has other weights than those that the run began with. Name the model that it began with "
            "in --base, or this one if that is meant."
        )
    return found


def _recorded(opened: Opened) -> tuple[str, str | None]:
    """The base's name and revision, as a model's own files give them."""
    source = opened.source
    record = read_json_object(path) if (path := source.file(ADAPTER_RECORD)) else {}
    if on_hub := source.base_on_hub() if source.adapter else record.get("base_on_hub"):
        return str(on_hub["name"]), on_hub.get("revision")
    if not source.adapter:
        raise UserError(f"nothing says what {opened.name} was tuned from. Name that model with --base.")
    return source.base.name, None
