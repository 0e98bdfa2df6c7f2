"""Reproduces the table in docs/model.md: test AUC with narrower tables, and on a generated log.

python scripts/compare_precision.py FOLDER        FOLDER holds `movielens/`, as in data/README.md
"""

import tempfile
from pathlib import Path
from statistics import mean

import typer

import dlrm
from dlrm.data import generate


def aucs(train: Path, test: Path, label: str, seed: int) -> tuple[float, float, float]:
    """With fp32 tables, with tables trained in bf16, and with the first quantized to int8."""
    with tempfile.TemporaryDirectory() as folder:
        fp32, bf16 = (
            dlrm.train(
                train=train,
                label=label,
                out=Path(folder, dtype),
                seed=seed,
                set={"tables.dtype": dtype},
            )
            for dtype in ("fp32", "bf16")
        )
        models = dlrm.load(fp32), dlrm.load(bf16), dlrm.load(fp32, quantize="int8")
        first, second, third = (model.evaluate(test)["auc"] for model in models)
        return first, second, third


def main(folder: Path) -> None:
    train, test = folder / "movielens/train.csv", folder / "movielens/test.csv"
    by_seed = [aucs(train, test, "liked", seed) for seed in range(3)]
    movielens = " | ".join(f"{mean(column):.4f}" for column in zip(*by_seed, strict=True))
    with tempfile.TemporaryDirectory() as scratch:
        train, test = Path(scratch, "train.csv"), Path(scratch, "test.csv")
        generate(train, 2_000_000)
        best = generate(test, 200_000, seed=1)
        generated = " | ".join(f"{auc:.4f}" for auc in (*aucs(train, test, "label", 0), best))
    print("| Data | fp32 tables | bf16 tables | int8 scoring | Best possible |")
    print("|---|---|---|---|---|")
    print(f"| MovieLens, mean of three seeds | {movielens} | |")
    print(f"| Generated, 2M rows | {generated} |")


if __name__ == "__main__":
    typer.run(main)
