"""Telling the examples that a run trained on from those that are new to it."""

import numpy as np

from tunerhub import console
from tunerhub.build.saved_model import SavedModel
from tunerhub.config.schema import DatasetOptions
from tunerhub.data.store import Examples
from tunerhub.errors import UserError
from tunerhub.preprocessors import pipeline

# The options that say where a file has its rows' parts, or name the run's plugins again.
_READING = ("src_txt", "tgt_txt", "rejected_txt", "ignore", "type", "plugins")


def count(saved: SavedModel, examples: Examples) -> int | None:
    """None without a run, if rows are now encoded in another way, or if a run of format 1 has lost its data."""
    run = saved.run
    if run is None:
        return None
    typed = [entry for entry in saved.job.config.entries() if entry.layer.source == "--cfg"]
    if any(entry.node.startswith("preprocessor.") and entry.node.split(".")[1] not in _READING for entry in typed):
        return None
    trained = run.read_trained()
    if trained is not None:
        return int(np.isin(examples.records["digest"], trained).sum())
    stored, audit = run.saved_config(), run.saved_summary().audit
    settings = saved.settings.model_copy(update={"dataset": DatasetOptions(**stored.dataset), "hub": stored.hub})
    try:
        with console.silenced():
            data = pipeline.prepare(settings, saved.encoder, validated_on=audit.val_fingerprint)
    except UserError:
        return None
    return int(examples.among(data.train).sum()) if len(data.train) == audit.examples else None
