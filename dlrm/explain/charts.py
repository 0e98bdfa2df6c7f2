"""The report's charts, as SVG. No text of the user's comes here: Matplotlib reads `$` as markup."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter, date2num
from matplotlib.figure import Figure

from dlrm.metrics import Curves, Metrics

_BLUE, _ORANGE, _GREY = "#2563eb", "#ea580c", "#94a3b8"
_CALIBRATION_BINS, _ROC_POINTS, _MOST_POINTS = 20, 300, 2000
_DATE_RANGE = np.array(["0001-01-01", "9999-12-31"], "datetime64[D]")
"""Matplotlib's, whose ends logs use for "always" and "never"."""
_AXIS_NAMES = {
    "rmse": "RMSE",
    "mae": "MAE",
    "auc": "AUC",
    "log_loss": "log loss",
    "calibration": "predicted / observed",
}


def learning_curves(lines: Sequence[Mapping[str, Any]]) -> str:
    """From the lines of a run's `metrics.jsonl`."""
    axes = _axes("step", "loss")
    for split, name, color in ("train", "training", _GREY), ("valid", "validation", _BLUE):
        own = [line for line in lines if line["split"] == split]
        own = own[:: len(own) // _MOST_POINTS + 1]
        values = [line.get("loss", line.get("log_loss")) for line in own]
        axes.plot(
            [line["step"] for line in own], values, ".-", color=color, label=name, markersize=4
        )
    axes.legend(frameon=False)
    return _image(axes)


def calibration(curves: Curves) -> str:
    weight = curves.clicks + curves.others
    middles = (weight.cumsum() - weight / 2) / weight.sum()
    total, clicks, predicted = (
        np.bincount((middles * _CALIBRATION_BINS).astype(int), values)
        for values in (weight, curves.clicks, curves.probabilities * weight)
    )
    axes, filled = _axes("mean prediction", "mean label"), total > 0
    axes.axline((0, 0), slope=1, color=_GREY, linestyle="--", linewidth=1)
    axes.plot(predicted[filled] / total[filled], clicks[filled] / total[filled], ".-", color=_BLUE)
    return _image(axes)


def roc(curves: Curves) -> str:
    """Needs both classes."""
    false, true = (
        np.append(0, weight[::-1].cumsum() / weight.sum())
        for weight in (curves.others, curves.clicks)
    )
    along = false + true
    shown = np.searchsorted(along, np.linspace(0, along[-1], _ROC_POINTS))
    axes = _axes("false positive rate", "true positive rate")
    axes.plot([0, 1], [0, 1], color=_GREY, linestyle="--", linewidth=1)
    axes.plot(false[shown], true[shown], color=_BLUE)
    return _image(axes)


def by_day(days: Mapping[str, Metrics], metric: str) -> str:
    axes, dates = _axes("", _AXIS_NAMES[metric], height=2.0), np.array(list(days), "datetime64[D]")
    axes.plot(dates, np.array([day[metric] for day in days.values()], float), ".-", color=_ORANGE)
    first, last, earliest, latest = date2num(np.append(dates[[0, -1]], _DATE_RANGE))
    axes.set_xlim(max(first - 1, earliest), min(last + 1, latest))
    axes.xaxis.set_major_locator(locator := AutoDateLocator(minticks=2, maxticks=7))
    axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))
    return _image(axes)


def _axes(x: str, y: str, height: float = 2.9) -> Axes:
    axes = Figure((4, height), layout="constrained").add_subplot(xlabel=x, ylabel=y)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e2e8f0")
    return axes


def _image(axes: Axes) -> str:
    """A data URL, which is the same for the same chart."""
    svg, figure = io.BytesIO(), axes.figure
    assert isinstance(figure, Figure)
    with matplotlib.rc_context({"svg.hashsalt": "dlrm"}):
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
