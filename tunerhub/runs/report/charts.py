"""Charts as SVG, drawn by matplotlib. They hold only numbers: titles and legends are the page's."""

import io
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

COLOURS = ("#2563eb", "#ea580c", "#059669", "#9333ea", "#dc2626", "#0891b2", "#ca8a04", "#db2777", "#475569")
_MOST_POINTS = 400
_SMOOTH_FROM = 30
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "tunerhub",
    "font.size": 9,
    "text.usetex": False,
    "axes.edgecolor": "#cbd5e1",
    "axes.axisbelow": True,
    **dict.fromkeys(("axes.spines.top", "axes.spines.right", "axes.spines.left"), False),
    **dict.fromkeys(("xtick.color", "ytick.color", "axes.labelcolor"), "#64748b"),
    **dict.fromkeys(("xtick.major.size", "ytick.major.size"), 0),
}
Points = Sequence[tuple[int, float]]


def colour(number: int) -> str:
    return COLOURS[number % len(COLOURS)]


def curves(lines: Sequence[Points], noisy: bool) -> str:
    """A line for each run. A long noisy one is faint, behind its moving average."""
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        axes = _axes("step")
        for number, points in enumerate(lines):
            steps, values = np.array(points, float).reshape(-1, 2).T
            style: dict[str, Any] = {"color": colour(number), "linestyle": ("-", "--", ":")[number // len(COLOURS) % 3]}
            if noisy and len(steps) >= _SMOOTH_FROM:
                axes.plot(*_thinned(steps, values), linewidth=0.8, alpha=0.25, **style)
                values = _moving_average(values, len(values) // 30)
            marker = "o" if len(steps) <= 12 else ""
            axes.plot(*_thinned(steps, values), linewidth=1.7, marker=marker, markersize=3.5, **style)
        return _svg(axes)


def histogram(buckets: Sequence[Sequence[int]]) -> str:
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        low, high, count = np.array(buckets).T
        axes = _axes("tokens")
        axes.bar((low + high) / 2, count, 0.9 * (high - low + 1), color=colour(0))
        axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
        return _svg(axes)


def _axes(across: str) -> Axes:
    axes = Figure((4.2, 2.4)).add_axes((0.14, 0.17, 0.83, 0.79), xlabel=across, facecolor="none")
    axes.grid(axis="y", color="#e8edf3")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    axes.yaxis.set_major_locator(MaxNLocator(4))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FuncFormatter(lambda value, _: _tick(value)))
    return axes


def _tick(value: float) -> str:
    if 0 < abs(value) < 1e-3 or abs(value) >= 1e6:
        digits, power = f"{value:.2e}".split("e")
        return f"{float(digits):g}e{int(power)}"
    return f"{value:,.6g}"


def _svg(axes: Axes) -> str:
    written = io.StringIO()
    figure = axes.get_figure(root=True)
    assert figure is not None
    figure.savefig(
        written, format="svg", transparent=True, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
    )
    return "<svg" + written.getvalue().partition("<svg")[2]


def _moving_average(values: np.ndarray, reach: int) -> np.ndarray:
    """Centred, over a window that narrows at the start, so that it neither lags nor hides the first values."""
    sums = np.r_[0, values.cumsum()]
    centres = np.arange(len(values))
    reaches = np.minimum(centres, reach)
    low = centres - reaches
    high = np.minimum(len(values), centres + reaches + 1)
    return (sums[high] - sums[low]) / (high - low)


def _thinned(steps: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and highest point of each stretch, so that no spike is lost."""
    if len(steps) <= 2 * _MOST_POINTS:
        return steps, values
    parts = np.array_split(np.arange(len(steps)), _MOST_POINTS)
    kept = np.unique([[part[values[part].argmin()], part[values[part].argmax()]] for part in parts])
    return steps[kept], values[kept]
