"""`tunerhub predict`: rows go to a scratch file, answers to the progress file, and both at last to the result."""

import hashlib
import json
import os
import pickle
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from tunerhub import console, disk, libraries, owned
from tunerhub.commands.predict.chats import as_chat
from tunerhub.commands.predict.predictor import ERROR, PREDICTION, Outcome, Predictor, Sampling, open_predictor
from tunerhub.commands.predict.progress import Progress
from tunerhub.commands.predict.survey import Asked, Survey, Tally, with_outcome
from tunerhub.config.layers import Layer, Trust, from_python
from tunerhub.config.schema import Source
from tunerhub.data import sources, writers
from tunerhub.data.readers.workbook import Shown
from tunerhub.errors import RunError, UserError
from tunerhub.generation import stopping
from tunerhub.models.quiet import quiet_libraries
from tunerhub.preprocessors import drawing

_DATE = "preprocessor.date"
_DIGITS_THAT_EXCEL_DROPS = re.compile(r"0\d+|\d{16,}")


@dataclass(frozen=True)
class Request:
    model: str
    data: Sequence[str | Source]
    to: Path
    sampling: Sampling
    resume: bool = False
    chats: bool = False


@quiet_libraries()
def predict(request: Request, given: Sequence[Layer] = ()) -> None:
    file = request.to
    if file.suffix.lower() not in writers.WRITERS:
        raise UserError(f"--to {file} must end in .jsonl, .csv or .xlsx.")
    if request.chats and file.suffix.lower() != ".jsonl":
        raise UserError(f"--to {file} must end in .jsonl, to hold conversations.")
    if not (file.parent.is_dir() and os.access(file.parent, os.W_OK)):
        raise UserError(f"--to {file} must be in a folder that exists and can be written to.")
    if _is_workbook(file):
        libraries.require("openpyxl", f"writing {file}")
    with disk.claimed(file), Progress(file) as progress:
        if request.resume and file.is_file() and progress.checksum == owned.checksum(file):
            console.say(f"{file} was already complete")  # It was killed while it tidied up.
        else:
            _refuse_to_replace(file, progress)
            if progress.began_with and not request.resume:
                raise UserError(
                    f"{progress.done:,} rows of {file} are already answered. "
                    f"Go on with --resume, or delete {progress.path} to start again."
                )
            with closing(_Rows(file)) as rows:
                _answer_and_write(request, given, progress, rows)
        disk.partial_name(file).unlink(missing_ok=True)
        progress.delete()


class _Rows:
    """The data is read once, and kept on the disk. So it takes no memory, and may change while the model works."""

    def __init__(self, beside: Path) -> None:
        self._beside = beside
        with disk.writing(beside):  # The system's folder for such files may be in memory.
            self._scratch = tempfile.TemporaryFile(dir=beside.parent)  # noqa: SIM115
        self._count = 0
        self.digest = hashlib.sha256()

    def add(self, asked: Asked) -> None:
        with disk.writing(self._beside):
            pickle.dump(asked, self._scratch)
            self._scratch.flush()
        self._count += 1
        self.digest.update(writers.as_json(asked.row).encode(errors="surrogatepass"))

    def __iter__(self) -> Iterator[Asked]:
        self._scratch.seek(0)
        for _ in range(self._count):
            yield pickle.load(self._scratch)

    def close(self) -> None:
        with suppress(OSError):  # On a full disk, `add` has said so.
            self._scratch.close()


def _answer_and_write(request: Request, given: Sequence[Layer], progress: Progress, rows: _Rows) -> None:
    predictor = open_predictor(request.model, [*_same_day(progress), *given], request.sampling)
    survey = _survey(request, predictor, rows)
    settings = _settings(request, predictor, survey, rows)
    progress.check(settings)
    survey.announce()
    askable = survey.rows - survey.failed
    if progress.done:
        console.say(f"resuming: {progress.done:,} of {askable:,} rows are already answered")
    if progress.done < askable:
        waiting = ((asked.number, asked.prompt) for asked in rows if asked.prompt and not progress.has(asked.number))
        try:
            progress.record(settings, survey.counted(predictor.outcomes(waiting), progress.done))
        except BaseException:
            if progress.done:
                advice = "Name the same file to go on" if request.resume else "Add --resume to go on"
                console.say(f"{progress.done:,} answers are kept in {progress.path}. {advice}.")
            raise
    tally = _write(request, predictor, survey, rows, progress)
    tally.announce(survey.names(), predictor.what_is_truncated)
    console.say(f"wrote {survey.rows:,} rows to {request.to}")


def _same_day(progress: Progress) -> list[Layer]:
    """A template may write the date, and a resume may come on another day."""
    date = (progress.began_with or {}).get(_DATE)
    return [replace(from_python(str(progress.path), {_DATE: date}, Trust.LITERAL), is_inherited=True)] if date else []


def _survey(request: Request, predictor: Predictor, rows: _Rows) -> Survey:
    settings = predictor.saved.settings
    columns = predictor.columns()
    opened = [sources.open_source(name, "val", columns, settings.hub, settings.dataset.limit) for name in request.data]
    opened = [drawing.drawn_with_repeats(one, settings.dataset.seed, "val", index) for index, one in enumerate(opened)]
    survey = Survey(predictor)
    labels = predictor.saved.labels
    longest_scores = dict.fromkeys(labels.names, 1.2345678e-10) if labels else {}
    if _is_workbook(request.to) and not writers.fits_a_cell(writers.as_text(longest_scores)):
        raise UserError(f"the scores of {len(longest_scores):,} labels don't fit a cell. Write .jsonl or .csv instead.")
    is_csv = request.to.suffix.lower() == ".csv"
    at_risk = None
    for asked in survey.read(opened):
        if _is_workbook(request.to):
            _check_fits_a_sheet(asked, len(survey.columns))
        if is_csv and not at_risk:
            texts = (value for value in asked.row.values() if isinstance(value, str) and not isinstance(value, Shown))
            at_risk = next(filter(_DIGITS_THAT_EXCEL_DROPS.fullmatch, texts), None)
        rows.add(asked)
    if at_risk:
        console.note(f"Excel takes a CSV file's {at_risk!r} for a number, and loses digits. In .xlsx it stays text.")
    return survey


def _check_fits_a_sheet(asked: Asked, columns: int) -> None:
    long = [name for name, value in asked.row.items() if not writers.fits_a_cell(writers.as_text(value))]
    if long:
        limit = f"a cell holds {writers.CELL_CHARACTERS:,} characters, and {long[0]!r} has more"
    elif asked.number + 2 > writers.SHEET_ROWS or columns + 4 > writers.SHEET_COLUMNS:
        limit = f"a sheet holds {writers.SHEET_ROWS:,} rows of {writers.SHEET_COLUMNS:,} columns, and there are more"
    else:
        return
    raise UserError(f"{asked.place} doesn't fit a workbook: {limit}. Write .jsonl or .csv instead.")


def _settings(request: Request, predictor: Predictor, survey: Survey, rows: _Rows) -> dict[str, Any]:
    """All that decides the result, as plain JSON values. Where the model and the data lie may change."""
    saved, source = predictor.saved, predictor.saved.source
    files = [source.file(name) for name in ("config.json", stopping.GENERATION)]
    model = [location.identity() for location in (source.base, source.adapter) if location]
    model += [str(owned.checksum(file)) for file in files if file]
    flags = asdict(request.sampling.decoding) | {"seed": request.sampling.seed}
    settings = {
        "the model": model,
        "the tuner's options": saved.tuner.options.model_dump(mode="json") if saved.has_adapter else None,
        "model.dtype": str(saved.engine.dtype),
        "model.config_overrides": saved.settings.model.config_overrides,
        **{f"--{name.replace('_', '-')}": value for name, value in flags.items()},
        "the data": rows.digest.hexdigest(),
        _DATE: getattr(predictor.preprocessor.options, "date", None),
        "the way that prompts are written": [survey.prompts.hexdigest(), predictor.preprocessor.decoder_start],
    }
    return json.loads(json.dumps(settings, default=str))


def _write(request: Request, predictor: Predictor, survey: Survey, rows: _Rows, progress: Progress) -> Tally:
    file, names, read = request.to, survey.names(), predictor.columns()

    def outcomes() -> Iterator[tuple[Asked, Outcome]]:
        for asked in rows:
            yield asked, progress.outcome(asked.number) if asked.prompt else {ERROR: asked.error}

    tally = Tally()
    cells = 1
    for _, outcome in outcomes():
        tally.add(outcome)
        if _is_workbook(file) and isinstance(outcome.get(PREDICTION), str):
            cells = max(cells, len(writers.in_cells(outcome[PREDICTION])))
    if tally.failed == survey.rows:
        progress.delete()
        raise RunError(f"no row could be answered. The last error was: {tally.last_error}")
    parts = [names[PREDICTION], *(f"{names[PREDICTION]} (part {number})" for number in range(2, cells + 1))]
    if cells > 1:
        console.warn(f"a prediction that is too long for a cell goes on in the columns from `{parts[1]}`.")

    def written(show: Callable[[int], None]) -> Iterator[dict[str, Any]]:
        for asked, outcome in outcomes():
            row = as_chat(asked, outcome, names, read) if request.chats else with_outcome(asked.row, outcome, names)
            if cells > 1 and PREDICTION in outcome:
                row |= zip(parts, writers.in_cells(outcome[PREDICTION]), strict=False)
            yield row
            show(asked.number + 1)

    with console.counting("writing rows") as show:
        _publish(file, [*survey.columns, *parts, *list(names.values())[1:]], written(show), progress)
    return tally


def _publish(file: Path, columns: list[str], rows: Iterator[dict[str, Any]], progress: Progress) -> None:
    partial = disk.partial_name(file)
    with disk.writing(file):
        try:
            partial.unlink(missing_ok=True)  # After a kill it may be another name of a finished file.
            writers.WRITERS[file.suffix.lower()](partial, columns, rows)
            disk.sync(partial)
            progress.record_result(owned.checksum(partial))
            disk.move_to_new(partial, file)
        except FileExistsError:
            _refuse_to_replace(file, progress)
            raise
        finally:
            partial.unlink(missing_ok=True)


def _refuse_to_replace(file: Path, progress: Progress) -> None:
    if os.path.lexists(file):
        advice = "If an earlier start wrote it, that job is done. Otherwise name a new file in --to"
        if progress.done:
            advice = "Move it elsewhere, and go on with --resume"
        raise UserError(f"{file} exists, and is never replaced. {advice}.")


def _is_workbook(file: Path) -> bool:
    return file.suffix.lower() == ".xlsx"
