"""Reproduces the table of docs/data.md, as Markdown: `dlrm prepare` beside bare Arrow. Linux only.

python scripts/benchmark_prepare.py
python scripts/benchmark_prepare.py text --rows 20000000 --no-compare --set data.hash_rows=1000000
"""

import tempfile
from pathlib import Path
from typing import Annotated

import typer

from dlrm.bench.preparing import FILES, time_form


def main(
    forms: Annotated[list[str] | None, typer.Argument(help=f"Any of {', '.join(FILES)}.")] = None,
    rows: Annotated[int, typer.Option(min=2)] = 2_000_000,
    repeats: Annotated[int, typer.Option(min=1)] = 3,
    compare: Annotated[bool, typer.Option(help="Also time Arrow reading the whole file.")] = True,
    settings: Annotated[list[str] | None, typer.Option("--set", help="For prepare.")] = None,
    folder: Annotated[Path | None, typer.Option(help="Keep the generated logs here.")] = None,
) -> None:
    if unknown := set(forms or []) - set(FILES):
        raise typer.BadParameter(f"{unknown.pop()} is not one of {', '.join(FILES)}")
    print("| Form | Rows | `dlrm prepare` | Rows/s | Peak memory | Arrow, first | Arrow, again |")
    print("|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        logs = folder or Path(scratch)
        logs.mkdir(parents=True, exist_ok=True)
        for form in forms or FILES:
            _, _, ours, peak, bare = time_form(form, rows, logs, repeats, settings or [], compare)
            against = " | ".join(f"{read:.2f} s ({ours / read:.1f}x)" for read in bare) or "|"
            speed = f"{ours:.1f} s | {rows / ours / 1000:,.0f}k | {peak / 1e9:.2f} GB"
            print(f"| {form} | {rows:,} | {speed} | {against} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
