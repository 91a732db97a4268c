"""`tunerhub.predict`."""

import os
from collections.abc import Iterable, Mapping, Sized
from typing import Any

from tunerhub.commands.predict.predictor import ERROR, Predictor, Sampling, open_predictor
from tunerhub.commands.predict.survey import Survey, Tally, with_outcome
from tunerhub.config.layers import from_python
from tunerhub.data import sources
from tunerhub.errors import UserError
from tunerhub.generation.samples import Decoding
from tunerhub.models.quiet import quiet_libraries
from tunerhub.runs.saved import Result


@quiet_libraries()
def predict(
    model: str | os.PathLike[str] | Result,
    rows: Iterable[Any] | str | os.PathLike[str],
    *,
    max_new_tokens: int = 512,
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int = 0,
    cfg: Mapping[str, Any] | None = None,
) -> list[dict[str, Any]]:
    """A new dict for each row, in order: its own columns, and `prediction` or `error`. A cut answer is `truncated`.

    A classifier adds `scores`, by label.

    `rows` is a path, a data frame, a `datasets.Dataset`, or any iterable of dicts or of prompts as text.
    """
    sampling = Sampling(Decoding(max_new_tokens, temperature, top_p), seed)
    name = model.model_dir if isinstance(model, Result) else model
    if not isinstance(name, str | os.PathLike):
        raise UserError(f"model must be a name, a folder or what `train` returned, but is a {type(model).__name__}.")
    predictor = open_predictor(os.fspath(name), [from_python("cfg", cfg or {})], sampling)
    source = _open(rows, predictor)
    if source is None:
        return []
    survey = Survey(predictor)
    all_asked = list(survey.read([source]))
    survey.announce()
    prompts = ((asked.number, asked.prompt) for asked in all_asked if asked.prompt)
    outcomes = {asked.number: {ERROR: asked.error} for asked in all_asked if not asked.prompt}
    outcomes.update(survey.counted(predictor.outcomes(prompts)))
    tally, names = Tally(), survey.names()
    for outcome in outcomes.values():
        tally.add(outcome)
    tally.announce(names, predictor.what_is_truncated)
    return [with_outcome(asked.row, outcomes[asked.number], names) for asked in all_asked]


def _open(rows: Any, predictor: Predictor) -> sources.Opened | None:
    """None if there are no rows."""
    settings = predictor.saved.settings
    if isinstance(rows, str | os.PathLike):
        return sources.open_source(os.fspath(rows), "val", predictor.columns(), settings.hub, settings.dataset.limit)
    is_table = hasattr(rows, "columns") or hasattr(rows, "features")
    if isinstance(rows, Iterable) and not (is_table or isinstance(rows, Mapping | bytes)):
        column = predictor.column_of_texts()
        rows = [{column: row} if isinstance(row, str) else row for row in rows]
    source = sources.from_memory(rows, "rows", settings.dataset.limit)
    return None if isinstance(rows, Sized) and not len(rows) else source
