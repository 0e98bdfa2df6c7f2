"""Writes an explanation as one HTML page that loads nothing and runs nothing."""

import json
from importlib import resources
from pathlib import Path, PurePath
from typing import Any

import jinja2

from dlrm.durable import write_text
from dlrm.errors import DlrmError
from dlrm.explain import charts
from dlrm.explain.explanation import Explanation

_MARK = b'<meta name="generator" content="dlrm">'


def check_report_path(path: Path) -> None:
    if not path.parent.is_dir():
        raise DlrmError(f"cannot write {path}: there is no folder {path.parent}")
    if path.exists():
        with path.open("rb") as file:
            head = file.read(1024)
        if not path.is_file() or (head and _MARK not in head):
            raise DlrmError(f"{path} exists and is not a report: choose another name")


def write_report(path: Path, found: Explanation, run: Path, file: str) -> None:
    """The page is passed around, so it shows the last parts of paths, and no query of a URL."""
    run, history = run.resolve(), _training_log(run.resolve())
    errors = ("auc", "log_loss") if "auc" in found.metrics else ("rmse", "mae")
    daily = (*errors, "calibration") if found.by_day else ()
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    template = resources.files(__package__).joinpath("report.html").read_text("utf-8")
    page = environment.from_string(template).render(
        found=found,
        run=run.name,
        file=PurePath(file.partition("?")[0] if "://" in file else file).name,
        learning=history and charts.learning_curves(history),
        calibration=charts.calibration(found.curves),
        roc=found.metrics.get("auc") is not None and charts.roc(found.curves),
        daily={metric: charts.by_day(found.by_day, metric) for metric in daily},
    )
    write_text(path, page)


def _training_log(run: Path) -> list[dict[str, Any]]:
    """Empty for a checkpoint that was copied out of its run."""
    path = (run.parents[1] if run.parent.name == "checkpoints" else run) / "metrics.jsonl"
    # A line without its end is still being written.
    return list(map(json.loads, path.read_text().split("\n")[:-1])) if path.exists() else []
