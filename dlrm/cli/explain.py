"""`dlrm explain`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

from dlrm.cli import options
from dlrm.cli.extras import needs_extra
from dlrm.config import parse_assignments
from dlrm.notes import log
from dlrm.text_table import format_table


def explain(
    run: options.Run,
    file: options.File,
    as_json: options.Json = False,
    report: Annotated[
        Path | None, Option(metavar="FILE", help="Also write a self-contained HTML page.")
    ] = None,
    repeats: Annotated[int, Option(min=2, help="How often each column is shuffled.")] = 5,
    label: Annotated[
        str | None, Option(metavar="COL", help="Which of several labels. By default the first.")
    ] = None,
    device: options.Device = "auto",
    model: options.Model = None,
    assignments: options.Set = None,
) -> None:
    """Rank the columns by how much the metric loses when each is shuffled."""
    from dlrm.explain.explanation import explain, reading_settings
    from dlrm.inference.predictor import load

    if report:
        with needs_extra("explain"):
            from dlrm.explain.report import check_report_path, write_report
        check_report_path(report)
    reading = reading_settings(parse_assignments(assignments or []))
    found = explain(load(run, device or "auto", model=model), file, repeats, reading, label)
    if report:
        write_report(report, found, run, file)
        log.info("wrote %s", report)
    if as_json:
        print(json.dumps(found.summary(), indent=2))
        return
    lines = [[name, f"{loss:.4f}", f"{spread:.4f}"] for name, loss, spread in found.features]
    print(format_table(["column", f"importance ({found.metric})", "spread"], lines))
