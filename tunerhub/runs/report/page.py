"""report.html: one file with no scripts, which loads nothing."""

import datetime
import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jinja2

from tunerhub import owned
from tunerhub.console import printable
from tunerhub.runs.report import charts, samples
from tunerhub.runs.report.history import History, Ranking

_TITLES = {
    "loss": "Training loss",
    "lr": "Learning rate",
    "grad_norm": "Gradient norm",
    "reward": "Training reward",
    "reward_std": "Standard deviation of the reward",
    "completion_length": "Completion length, in tokens",
    "truncated": "Share of samples that hit the limit",
    "tied_groups": "Share of groups that teach nothing",
    "clipped": "Share of tokens clipped",
    "eval_f1": "Validation macro F1",
    "eval_precision": "Validation macro precision",
    "eval_recall": "Validation macro recall",
    "eval_rmse": "Validation RMSE",
    "eval_mae": "Validation MAE",
    "kl": "KL from the model as it began",
}
_LAST = ("lr", "grad_norm", "tokens_per_second")


def write(path: Path, ranking: Ranking) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("tunerhub.runs.report", ""),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    rewards = list(dict.fromkeys(key for run in ranking.runs for key in run.rewards))
    titled = partial(title, rewards=rewards)
    environment.filters |= {"title": titled, "number": number, "setting": _setting, "duration": _duration}
    run = ranking.runs[0] if len(ranking.runs) == 1 else None
    lengths = run.summary.get("audit", {}).get("lengths") if run else None
    page = environment.get_template("page.html").render(
        ranking=ranking,
        run=run,
        charts=_charts(ranking.runs, rewards),
        troubles=list(samples.troubles(run)) if run else [],
        lengths=lengths and charts.histogram(lengths),
        colour=charts.colour,
    )
    owned.write_text(path, page, "<!-- {} -->")


def title(key: str, rewards: Sequence[str] = ()) -> str:
    name = key.removeprefix("eval_")
    if name in rewards:
        return f"{'Training' if name == key else 'Validation'} reward: {name}"
    return _TITLES.get(key) or key.replace("eval_", "validation_", 1).replace("_", " ").capitalize()


def number(value: float) -> str:
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:#.4g}"


def _charts(runs: list[History], rewards: Sequence[str]) -> dict[str, str]:
    """The SVG of each column of metrics.jsonl that has numbers."""
    keys = dict.fromkeys(key for run in runs for key in run.telling_columns())
    leading = ["reward", *rewards] if rewards else ["loss"]
    first = [key for name in leading for key in (name, f"eval_{name}") if key in keys]
    others = sorted(keys, key=lambda key: (not key.startswith("eval_"), key in _LAST, key == "loss"))
    drawn = {}
    for key in dict.fromkeys([*first, *others]):
        lines = [run.series(key) for run in runs]
        if any(lines):
            drawn[key] = charts.curves(lines, noisy=key != "lr" and not key.startswith("eval_"))
    return drawn


def _setting(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 100 else str(datetime.timedelta(seconds=round(seconds)))
