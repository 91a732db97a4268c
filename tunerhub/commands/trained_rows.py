"""Telling the examples that a run trained on from those that are new to it."""

import numpy as np

from tunerhub import console
from tunerhub.commands.load import Opened
from tunerhub.config.schema import DatasetOptions
from tunerhub.data.store import Examples
from tunerhub.errors import UserError
from tunerhub.preprocessors import pipeline
from tunerhub.runs.folder import RunFolder

# The options that say where a file has its rows' parts, or name the run's plugins again.
_READING = ("src_txt", "tgt_txt", "rejected_txt", "ignore", "type", "plugins")


def count(run: RunFolder, opened: Opened, examples: Examples) -> int | None:
    """None if the rows are now encoded in another way, or for a run of format 1 whose data is no longer at hand."""
    typed = [entry for entry in opened.configured.root.entries() if entry.layer.source == "--cfg"]
    if any(entry.node.startswith("preprocessor.") and entry.node.split(".")[1] not in _READING for entry in typed):
        return None
    trained = run.read_trained()
    if trained is not None:
        return int(np.isin(examples.records["digest"], trained).sum())
    stored, audit = run.read_config(), run.read_summary().get("audit") or {}
    settings = opened.settings.model_copy(update={"dataset": DatasetOptions(**stored["dataset"]), "hub": stored["hub"]})
    try:
        with console.silenced():
            data = pipeline.prepare(settings, opened.encoder, validated_on=audit.get("val_fingerprint"))
    except UserError:
        return None
    return int(examples.among(data.train).sum()) if len(data.train) == audit.get("examples") else None
