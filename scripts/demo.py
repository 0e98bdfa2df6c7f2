"""Generates a log with a planted signal, trains on it, and scores fresh rows."""

import tempfile
from pathlib import Path

import torch

import dlrm
from dlrm.data import generate

QUICKSTART = Path(__file__).parents[1] / "configs" / "quickstart.yaml"


def main() -> None:
    devices = 1 if torch.cuda.device_count() == 1 else 2
    with tempfile.TemporaryDirectory(prefix="dlrm-demo-") as name:
        train, test, out = (Path(name, file) for file in ("train.csv", "test.csv", "run"))
        generate(train, rows=300_000, seed=0)
        best_possible = generate(test, rows=50_000, seed=1)
        run = dlrm.train(QUICKSTART, train=train, out=out, devices=devices)
        auc = dlrm.load(run).evaluate(test)["auc"]
    print(f"AUC on fresh rows: {auc:.4f} (the best possible is {best_possible:.4f})")


if __name__ == "__main__":
    main()
