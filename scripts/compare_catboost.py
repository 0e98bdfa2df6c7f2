"""Reproduces the table in docs/model.md: our defaults beside CatBoost's, on the same files.

    pip install catboost pandas
    python scripts/compare_catboost.py FOLDER

FOLDER holds `adult/` and `movielens/`, as data/README.md describes. Each fit is timed as a process
of its own, start-up and reading included, and holds out a tenth of the rows to stop early.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean
from typing import Annotated, Any

import typer

CONFIGS = Path(__file__).parents[1] / "configs"
FILES = {"adult": ("adult.data", "adult.test"), "movielens": ("train.csv", "test.csv")}


def fit_dlrm(name: str, folder: Path, seed: int) -> dict[str, Any]:
    import dlrm

    train, test = (folder / name / file for file in FILES[name])
    with tempfile.TemporaryDirectory() as out:
        run = dlrm.train(CONFIGS / f"{name}.yaml", train=train, out=out, seed=seed, device="cpu")
        return dlrm.load(run).evaluate(test)


def fit_catboost(name: str, folder: Path, seed: int) -> dict[str, Any]:
    import pandas
    from catboost import CatBoostClassifier
    from catboost.utils import eval_metric

    def read(path: Path) -> tuple[Any, Any]:
        if name == "adult":
            frame = pandas.read_csv(path, header=None, skipinitialspace=True, comment="|")
            return frame.iloc[:, :-1], frame.iloc[:, -1].str.startswith(">50K").astype(int)
        frame = pandas.read_csv(path, dtype={"userId": str, "movieId": str})
        return frame.drop(columns="liked"), frame["liked"]

    (rows, labels), (test, answers) = (read(folder / name / file) for file in FILES[name])
    held = rows.index.isin(rows.sample(frac=0.1, random_state=seed).index)
    ids = list(rows.select_dtypes(exclude="number"))
    model = CatBoostClassifier(random_seed=seed, verbose=0, allow_writing_files=False)
    model.fit(rows[~held], labels[~held], ids, eval_set=(rows[held], labels[held]))
    scores = model.predict_proba(test)[:, 1]
    auc = eval_metric(answers, scores, "AUC")[0]
    return {"auc": auc, "calibration": scores.mean() / answers.mean()}


SYSTEMS = {"dlrm": fit_dlrm, "catboost": fit_catboost}


def timed_fit(system: str, name: str, folder: Path, seed: int) -> dict[str, Any]:
    command = [sys.executable, __file__, str(folder), "--fit", system, name, str(seed)]
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout) | {"seconds": time.perf_counter() - start}


def main(
    folder: Path,
    seeds: int = 3,
    fit: Annotated[tuple[str, str, int] | None, typer.Option(hidden=True)] = None,
) -> None:
    if fit:
        system, name, seed = fit
        print(json.dumps(SYSTEMS[system](name, folder, seed)))
        return
    print("| Data | System | Test AUC | Lowest seed | Mean prediction / click rate | Seconds |")
    print("|---|---|---|---|---|---|")
    for name in FILES:
        for system in SYSTEMS:
            fits = [timed_fit(system, name, folder, seed) for seed in range(seeds)]
            aucs, calibrations, seconds = (
                [each[key] for each in fits] for key in ("auc", "calibration", "seconds")
            )
            figures = f"{mean(aucs):.4f} | {min(aucs):.4f} | {mean(calibrations):.3f}"
            print(f"| {name} | {system} | {figures} | {mean(seconds):.1f} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
