"""Checks every answer of `dlrm serve` while bad requests arrive and its model is swapped.

    python scripts/soak_serving.py RUN OTHER_RUN FILE.csv

The runs need the same columns, with some numeric and some of ids. It fails on a wrong score or
status, or if resident memory ever passes that after the first swap by more than 5%. That swap
sizes the allocators' pools for two models at once.
"""

import argparse
import json
import re
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from benchmark_serving import read_rows, running

import dlrm
from dlrm.serving.limits import MAX_ROWS

_CLIENTS, _MOST_GROWTH = 16, 1.05


class Case(NamedTuple):
    body: str
    status: int
    scores: list[np.ndarray]
    """Those of each model."""


def make_cases(runs: list[str], file: str) -> list[Case]:
    """A tenth are bad, and a fiftieth rank candidates. One is as large as a request may be, so
    that the first model already needs all the working memory that any will."""
    models = [dlrm.load(run) for run in runs]
    settings = models[0].encoder.settings
    rows, item, cases = read_rows(file, settings), settings.categorical[-1], []
    for n, row in enumerate(rows):
        query: Any = row | {item: [other[item] for other in rows[:n]]} if n % 50 == 1 else row
        query = rows[n - 3 : n] if n % 50 == 3 else query
        query = row | {item: [row[item]] * MAX_ROWS} if n == 2 else query
        bad = [(row | {settings.numeric[0]: "cheap"}, 422), ({item: "x"}, 422), (file, 400)]
        query, status = (query, 200) if n % 10 else bad[n // 10 % len(bad)]
        scores = [model.predict(query) for model in models if status == 200]
        cases.append(Case(json.dumps({"rows": query}, default=str), status, scores))
    return cases


def send(address: str, cases: list[Case], numbers: range) -> Counter[str]:
    outcomes = Counter[str]()
    with closing(HTTPConnection(address, timeout=60)) as connection:
        for case in (cases[n % len(cases)] for n in numbers):
            connection.request("POST", "/predict", case.body.encode())
            response = connection.getresponse()
            body = response.read()
            if response.status != case.status:
                outcomes["wrong"] += 1
            elif case.status != 200:
                outcomes[f"refused with {case.status}"] += 1
            else:
                errors = [abs(own - json.loads(body)["probability"]).max() for own in case.scores]
                outcomes[f"model {np.argmin(errors)}" if min(errors) < 1e-6 else "wrong"] += 1
    return outcomes


def metric(address: str, name: str) -> float:
    with closing(HTTPConnection(address, timeout=60)) as connection:
        connection.request("GET", "/metrics")
        return float(re.findall(rf"(?m)^{name} (.*)", connection.getresponse().read().decode())[0])


def soak(runs: list[str], file: str, requests: int, swaps: int, link: Path) -> None:
    cases, outcomes, memory = make_cases(runs, file), Counter[str](), []
    each = -(-requests // (swaps + 1))
    link.symlink_to(Path(runs[0]).resolve())
    with running("-m", "dlrm", "serve", str(link), "--port=0") as url:
        address = url.removeprefix("http://")
        for swap in range(swaps + 1):
            link.with_name("next").symlink_to(Path(runs[swap % 2]).resolve())
            link.with_name("next").replace(link)
            with ThreadPoolExecutor(_CLIENTS) as pool:
                shares = [range(n, each, _CLIENTS) for n in range(_CLIENTS)]
                outcomes += sum(pool.map(lambda own: send(address, cases, own), shares), Counter())
            time.sleep(1)
            if metric(address, "dlrm_model_swaps_total") != swap:
                sys.exit("the model was not swapped")
            memory.append(round(metric(address, "process_resident_memory_bytes") / 2**20))
    print(f"{outcomes.total():,} requests: {dict(outcomes)}\nresident MiB by model: {memory}")
    if outcomes["wrong"] or max(memory) > _MOST_GROWTH * memory[min(swaps, 1)]:
        sys.exit("failed")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs=2)
    parser.add_argument("file", help="A CSV file with a header.")
    parser.add_argument("--requests", type=int, default=50_000)
    parser.add_argument("--swaps", type=int, default=5)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        soak(given.runs, given.file, given.requests, given.swaps, Path(folder, "current"))
