"""report.html: one file with no scripts, which loads nothing."""

import datetime
import json
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from tunerhub import owned
from tunerhub.console import printable
from tunerhub.runs.report import charts
from tunerhub.runs.report.history import History, Ranking

_TITLES = {"loss": "Training loss", "lr": "Learning rate", "grad_norm": "Gradient norm"}
_LAST = ("lr", "grad_norm", "tokens_per_second")


class Chart(NamedTuple):
    title: str
    svg: str


def write(path: Path, ranking: Ranking) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("tunerhub.runs.report", ""),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters |= {"title": title, "number": number, "setting": _setting, "duration": _duration}
    runs = ranking.runs
    lengths = runs[0].summary.get("audit", {}).get("lengths") if len(runs) == 1 else None
    page = environment.get_template("page.html").render(
        ranking=ranking,
        run=runs[0] if len(runs) == 1 else None,
        charts=_charts(runs),
        lengths=lengths and charts.histogram(lengths),
        colour=charts.colour,
    )
    owned.write_text(path, page, "<!-- {} -->")


def title(key: str) -> str:
    return _TITLES.get(key) or key.replace("eval_", "validation_", 1).replace("_", " ").capitalize()


def number(value: float) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{value:,.0f}" if abs(value) >= 1000 else f"{value:#.4g}"


def _charts(runs: list[History]) -> list[Chart]:
    keys = dict.fromkeys(key for run in runs for key in run.columns())
    ordered = sorted(keys, key=lambda key: (key != "loss", not key.startswith("eval_"), key in _LAST))
    drawn = {key: lines for key in ordered if any(lines := [run.series(key) for run in runs])}
    return [
        Chart(title(key), charts.curves(lines, noisy=key != "lr" and not key.startswith("eval_")))
        for key, lines in drawn.items()
    ]


def _setting(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 100 else str(datetime.timedelta(seconds=round(seconds)))
