"""Times `dlrm serve` beside a plain FastAPI handler around `model.predict`, on loopback.

    python scripts/benchmark_serving.py RUN FILE.csv

Needs the `dev` extra and `wrk`. The candidates are values of the last id column.
"""

import argparse
import json
import re
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow.csv
import uvicorn
from fastapi import FastAPI

import dlrm
from dlrm.config import DataConfig
from dlrm.text_table import format_table

_WRK_SCRIPT = """
local requests, n = {}, 0
init = function(args)
  for body in io.lines(args[1]) do
    local headers = {["Content-Type"] = "application/json"}
    requests[#requests + 1] = wrk.format("POST", nil, headers, body)
  end
end
request = function() n = n % #requests + 1; return requests[n] end
done = function(summary, latency)
  local e = summary.errors
  print("RESULT", summary.requests / summary.duration * 1e6, latency:percentile(50) / 1e3,
        latency:percentile(99) / 1e3, e.connect + e.read + e.write + e.status + e.timeout)
end
"""


def serve_plainly(run: str) -> None:
    model, app = dlrm.load(run), FastAPI()

    @app.post("/threads/predict")
    def predict(body: dict[str, Any]) -> dict[str, list[float]]:
        return {"probability": model.predict(body["rows"]).tolist()}

    @app.post("/async/predict")
    async def predict_on_the_event_loop(body: dict[str, Any]) -> dict[str, list[float]]:
        return predict(body)

    predict({"rows": [dict.fromkeys(model.encoder.settings.feature_columns())] * 1000})
    listener = socket.create_server(("127.0.0.1", 0))
    print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])


@contextmanager
def running(*arguments: str) -> Iterator[str]:
    """The URL that a Python server prints."""
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, text=True) as child:
        try:
            assert child.stdout
            yield child.stdout.readline().strip()
        finally:
            child.terminate()


def load(url: str, queries: list[Any], clients: int, seconds: int) -> list[float]:
    """Requests a second, and the median and the 99th percentile in milliseconds."""
    with tempfile.TemporaryDirectory() as folder:
        script, bodies = Path(folder, "post.lua"), Path(folder, "bodies.jsonl")
        script.write_text(_WRK_SCRIPT)
        bodies.write_text("\n".join(json.dumps({"rows": rows}, default=str) for rows in queries))
        flags = ["-t1", f"-c{clients}", f"-d{seconds}s", "--timeout=10s", f"-s{script}"]
        printed = subprocess.check_output(["wrk", *flags, f"{url}/predict", bodies], text=True)
    *figures, failures = map(float, re.findall(r"RESULT(.*)", printed)[0].split())
    if failures:
        sys.exit(f"{failures:.0f} requests failed:\n{printed}")
    return figures


def read_rows(file: str, settings: DataConfig) -> list[dict[str, Any]]:
    """The first thousand, with ids as text."""
    as_text = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(settings.categorical, "string"))
    table = pyarrow.csv.read_csv(file, convert_options=as_text)
    return table.select(settings.feature_columns())[:1000].to_pylist()


def compare(run: str, file: str, seconds: int) -> None:
    settings = dlrm.load(run).encoder.settings
    rows, item = read_rows(file, settings), settings.categorical[-1]
    rankings = [user | {item: [row[item] for row in rows]} for user in rows[:50]]
    cases = {
        "one row, 1 client": (rows, 1),
        f"{len(rows):,} candidates, 1 client": (rankings, 1),
        "one row, 32 clients": (rows, 32),
    }
    with (
        running("-m", "dlrm", "serve", run, "--port=0") as ours,
        running(__file__, run, file, "--plain-server") as plain,
    ):
        servers = {
            "dlrm serve": ours,
            "FastAPI, async def": f"{plain}/async",
            "FastAPI, def": f"{plain}/threads",  # Last, as its threads linger.
        }
        lines = [
            [name, case, *(f"{value:,.2f}" for value in load(url, *cases[case], seconds))]
            for name, url in servers.items()
            for case in cases
        ]
    print(format_table(["", "", "requests/s", "median ms", "p99 ms"], lines, 2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("file", help="A CSV file with a header.")
    parser.add_argument("--seconds", type=int, default=4, help="For each measurement.")
    parser.add_argument("--plain-server", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.plain_server:
        serve_plainly(given.run)
    else:
        compare(given.run, given.file, given.seconds)


if __name__ == "__main__":
    main()
