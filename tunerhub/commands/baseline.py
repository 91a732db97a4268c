"""Finding the model that another was tuned from."""

from collections.abc import Sequence
from typing import Any

from tunerhub.commands.load import Opened
from tunerhub.config.layers import Layer, Trust, from_python
from tunerhub.errors import UserError
from tunerhub.loop.folder import RunFolder
from tunerhub.models.source import ADAPTER_RECORD
from tunerhub.textfile import read_json_object


def find(opened: Opened, base: str | None, run: RunFolder | None, given: Sequence[Layer]) -> Opened:
    """What the model was tuned from, loaded in the same way."""
    source, stored = opened.source, run.read_config() if run else {}
    began, tuner = stored.get("model") or {}, stored.get("tuner") or {}
    record = read_json_object(path) if (path := source.file(ADAPTER_RECORD)) else {}
    nodes: dict[str, Any] = {"model.config_overrides": opened.settings.model.config_overrides}
    if bits := getattr(opened.tuner.options, "bits", None):
        nodes["tuner"] = {"type": "qlora", "bits": bits}
    if base and not source.adapter:
        name = base
    elif (name := began.get("name", "")) and not name.startswith("(a model made"):
        nodes |= {"hub": stored.get("hub", "huggingface"), "model.revision": began.get("revision")}
        if tuner.get("init_from"):
            nodes["tuner"] = {key: value for key, value in tuner.items() if key != "type"} | nodes.get("tuner", {})
        if base and _continues(run):
            nodes["model.base"] = base
        elif base:
            name, nodes["model.revision"] = base, None
    elif on_hub := source.base_on_hub() if source.adapter else record.get("base_on_hub"):
        name, nodes["model.revision"] = str(on_hub["name"]), on_hub.get("revision")
    elif source.adapter:
        name = source.base.name
    else:
        raise UserError(f"nothing says what {opened.name} was tuned from. Name that model with --base.")
    try:
        return Opened(name, [from_python("the run", nodes, Trust.LITERAL), *given])
    except UserError as error:
        raise UserError(f"the baseline can't be opened: {error}") from error


def _continues(run: RunFolder | None) -> bool:
    """Whether a run's `model.name` was an adapter."""
    return bool(run and run.read_summary().get("origins", {}).get("tuner.rank") == "the adapter")
