"""What people see of a run: the progress bar, `metrics.jsonl` and TensorBoard."""

import io
import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from dlrm.checkpoint import Progress
from dlrm.config import Config, dump_config
from dlrm.durable import write_text
from dlrm.metrics import Curves, Metrics, each_label, total_loss
from dlrm.notes import log

_PR_THRESHOLDS = 201
_CALIBRATION_BINS = 20


class _Lines(io.TextIOBase):
    """For a log file: each drawing of the bar becomes a line."""

    def write(self, text: str) -> int:
        if text.strip():
            print(text.strip(), file=sys.stderr)
        return len(text)


class Reporter:
    """Reports from `progress` on, and drops whatever an earlier job wrote beyond that point."""

    def __init__(self, folder: Path, config: Config, progress: Progress, last_step: int) -> None:
        self._progress = progress
        self._metrics_path = folder / "metrics.jsonl"
        _trim(self._metrics_path, progress)
        self._board = SummaryWriter(str(folder / "tensorboard"), purge_step=progress.step + 1)
        self._board.add_text("settings", f"```yaml\n{dump_config(config)}```")
        on_terminal = sys.stderr.isatty()
        self._bar = tqdm(
            total=last_step,
            initial=progress.step,
            bar_format="{percentage:3.0f}%|{bar}| step {n}/{total} [{remaining} left{postfix}]",
            file=sys.stderr if on_terminal else _Lines(),
            mininterval=0.2 if on_terminal else 10,
            dynamic_ncols=on_terminal,
        )
        self.restart_clock()

    def restart_clock(self) -> None:
        self._clock = time.perf_counter()

    def training(self, loss: float, samples: int, lr: float) -> None:
        rate = samples / (time.perf_counter() - self._clock)
        self.restart_clock()
        self._record("train", {"loss": loss, "samples_per_s": rate, "lr": lr})
        self._bar.set_postfix_str(f"loss {loss:.4f}, {rate:,.0f} samples/s", refresh=False)
        self._bar.update(self._progress.step - self._bar.n)

    def pause(self, seconds: float) -> None:
        """Keeps time spent on validation or a checkpoint out of the training rate."""
        self._clock += seconds

    def validation(self, metrics: dict[str, Any], curves: list[Curves], is_best: bool) -> None:
        labels, loss = each_label(metrics), total_loss(metrics)
        self._record("valid", {"loss": loss, "labels": labels} if len(labels) > 1 else metrics)
        for (label, own), own_curves in zip(labels.items(), curves, strict=True):
            group = f"valid/{label}" if label else "valid"
            if label:
                self._add_scalars(group, own)
            if len(own_curves.clicks):
                self._tabulate_calibration(group, own_curves)
                if "auc" in own:
                    self._plot_precision_and_recall(group, own_curves)
        scores = ", ".join(f"{label} {_headline(own)}".lstrip() for label, own in labels.items())
        kind, best = "log loss" if "log_loss" in labels.get("", ()) else "loss", " (best)" * is_best
        log.info("step %d: %s, %s %.4f%s", self._progress.step, scores, kind, loss, best)

    def close(self) -> None:
        self._bar.close()
        self._board.close()

    def _record(self, split: str, values: dict[str, Any]) -> None:
        step = self._progress.step
        line = {"split": split, "step": step, "epoch": self._progress.epoch, **values}
        with self._metrics_path.open("a") as file:
            file.write(json.dumps(line) + "\n")
        self._add_scalars(split, values)

    def _add_scalars(self, group: str, values: dict[str, Any]) -> None:
        for name, value in values.items():
            if value is not None and name not in ("rows", "users", "labels"):
                self._board.add_scalar(f"{group}/{name}", value, self._progress.step)

    def _plot_precision_and_recall(self, group: str, curves: Curves) -> None:
        bins = (curves.probabilities * (_PR_THRESHOLDS - 1)).astype(int)
        hits, false_alarms = (
            np.bincount(bins, weight, _PR_THRESHOLDS)[::-1].cumsum()[::-1]
            for weight in (curves.clicks, curves.others)
        )
        self._board.add_pr_curve_raw(
            f"{group}/precision_recall",
            hits,
            false_alarms,
            false_alarms[0] - false_alarms,
            hits[0] - hits,
            hits / np.maximum(hits + false_alarms, 1e-12),
            hits / max(hits[0], 1e-12),
            self._progress.step,
            _PR_THRESHOLDS,
        )

    def _tabulate_calibration(self, group: str, curves: Curves) -> None:
        """For each twentieth of the rows by score, its mean label beside its mean prediction."""
        weight = curves.clicks + curves.others
        bins = ((weight.cumsum() - weight / 2) / weight.sum() * _CALIBRATION_BINS).astype(int)
        total, clicks, predicted = (
            np.bincount(bins, values)
            for values in (weight, curves.clicks, curves.probabilities * weight)
        )
        rows = [
            f"| {p / w:.4f} | {c / w:.4f} | {w:,.0f} |"
            for w, c, p in zip(total, clicks, predicted, strict=True)
            if w
        ]
        table = "\n".join(["| predicted | observed | weight |", "|---|---|---|", *rows])
        self._board.add_text(f"{group}/calibration_table", table, self._progress.step)


def _headline(metrics: Metrics) -> str:
    name, form = ("auc", ".4f") if "auc" in metrics else ("rmse", ".5g")
    text = f"{name.upper()} {'undefined' if metrics[name] is None else format(metrics[name], form)}"
    user_auc = metrics.get("user_auc")
    return text if user_auc is None else f"{text}, per user {user_auc:.4f}"


def _trim(path: Path, progress: Progress) -> None:
    def is_past(line: dict[str, Any]) -> bool:
        last = progress.step if line["split"] == "train" else progress.validated_step or 0
        return line["step"] <= last

    # A kill may have cut the last line short, and then it has no line end.
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    write_text(path, "".join(f"{line}\n" for line in lines if is_past(json.loads(line))))
