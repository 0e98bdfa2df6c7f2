"""Prints the table in docs/model.md: our defaults beside CatBoost's, on the same rows.

    pip install catboost pandas scikit-learn
    python scripts/compare_catboost.py FOLDER [--sets adult,census] [--systems dlrm]

FOLDER holds the sets that data/README.md describes. Both systems are told which columns are ids.
Each fit is timed as a process of its own, with its start-up, reading and scoring.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import pandas as pd
import typer

KUAIRAND = ["user_id", "video_id", "author_id", "tag", "tab", "duration_ms", "time_ms"]
CRITEO = ["label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]
LIST = "genres"
"""CatBoost reads it as one category."""


class Task(NamedTuple):
    """Rows whose label is `label`, and whose ids are text."""

    train: pd.DataFrame
    test: pd.DataFrame


def load(name: str, folder: Path) -> Task:
    def pair(path: str, label: str, ids: list[str], columns: list[str] | None = None) -> Task:
        files = (folder / path.format(part) for part in ("train", "test"))
        frames = (pd.read_csv(f) if f.suffix == ".csv" else pd.read_parquet(f) for f in files)
        return Task(
            *(
                rows[columns or rows.columns.drop(label)]
                .astype(dict.fromkeys(ids, str))
                .assign(label=rows[label])
                for rows in frames
            )
        )

    def adult(file: str) -> pd.DataFrame:
        rows = pd.read_csv(folder / "adult" / file, header=None, skipinitialspace=True, comment="|")
        return rows.iloc[:, :-1].add_prefix("x").assign(label=rows[14].str.startswith(">50K") * 1)

    def criteo(file: str) -> pd.DataFrame:
        ids = dict.fromkeys(CRITEO[14:], str)
        return pd.read_csv(folder / "criteo-terabyte" / file, sep="\t", names=CRITEO, dtype=ids)

    match name:
        case "kuairand-click" | "kuairand-like":
            return pair("kuairand/{}.parquet", f"is_{name[9:]}", KUAIRAND[:5], KUAIRAND)
        case "movielens" | "movielens-later":
            suffix = "csv" if name == "movielens" else "parquet"
            return pair(f"{name}/{{}}.{suffix}", "liked", ["userId", "movieId"])
        case "census":
            return pair("census/{}.parquet", "label", [])
        case "adult":
            return Task(adult("adult.data"), adult("adult.test"))
        case "criteo":
            return Task(criteo("day_0"), criteo("day_11"))
        case "amazon":
            rows = pd.read_csv(folder / "amazon/train.csv", dtype=str)
            rows = rows.drop(columns="ACTION").assign(label=rows.ACTION.astype(int))
            rows = rows.iloc[np.random.default_rng(0).permutation(len(rows))]
            return Task(rows[: len(rows) * 4 // 5], rows[len(rows) * 4 // 5 :])
    raise typer.BadParameter(f"there is no set named {name}")


def fit_dlrm(train: pd.DataFrame, test: pd.DataFrame, seed: int) -> np.ndarray:
    import dlrm

    ids = [name for name in train.select_dtypes(exclude="number") if name != LIST]
    with tempfile.TemporaryDirectory() as out:
        run = dlrm.train(train=train, label="label", categorical=ids, out=out, seed=seed)
        return dlrm.load(run).predict(test)


def fit_catboost(train: pd.DataFrame, test: pd.DataFrame, seed: int) -> np.ndarray:
    from catboost import CatBoostClassifier

    ids = list(train.select_dtypes(exclude="number"))
    rows, later = (
        each.drop(columns="label").fillna(dict.fromkeys(ids, "")) for each in (train, test)
    )
    model = CatBoostClassifier(random_seed=seed, verbose=0, allow_writing_files=False)
    return model.fit(rows, train.label, ids).predict_proba(later)[:, 1]


def measure(system: str, task: Task, seed: int) -> list[float]:
    """AUC, log loss, calibration and seconds."""
    from sklearn.metrics import log_loss, roc_auc_score

    with tempfile.TemporaryDirectory() as folder:
        for part, rows in task._asdict().items():
            rows.to_parquet(Path(folder, part), index=False)
        start = time.perf_counter()
        command = [sys.executable, __file__, folder, "--fit", system, str(seed)]
        done = subprocess.run(command, capture_output=True, text=True)
        seconds = time.perf_counter() - start
        if done.returncode:
            sys.exit(done.stderr)
        scores, labels = np.load(Path(folder, "scores.npy")), task.test.label
    calibration = scores.mean() / labels.mean()
    return [roc_auc_score(labels, scores), log_loss(labels, scores), calibration, seconds]


def main(
    folder: Path,
    sets: str = "kuairand-click,kuairand-like,movielens-later,movielens,amazon,criteo,census,adult",
    systems: str = "dlrm,catboost",
    seeds: int = 3,
    fit: Annotated[tuple[str, int] | None, typer.Option(hidden=True)] = None,
) -> None:
    if fit:
        train, test = (pd.read_parquet(folder / part) for part in Task._fields)
        system = {"dlrm": fit_dlrm, "catboost": fit_catboost}[fit[0]]
        np.save(folder / "scores.npy", system(train, test, fit[1]))
        return
    print("| Set | System | Test AUC | Log loss | Calibration | Seconds |")
    print("|---|---|---|---|---|---|")
    for name in sets.split(","):
        task = load(name, folder)
        for system_name in systems.split(","):
            fits = [measure(system_name, task, seed) for seed in range(seeds)]
            figures = "{:.4f} | {:.4f} | {:.3f} | {:.1f}".format(*np.mean(fits, axis=0))
            print(f"| {name} | {system_name} | {figures} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
