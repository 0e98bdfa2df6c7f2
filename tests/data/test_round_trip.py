"""A random table, saved in every form that is read, encodes to the same rows."""

import bz2
import gzip
import io
import json
import lzma
import tarfile
import zipfile
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from dlrm.config import load_config
from dlrm.data import prepare
from tests.data.logs import as_csv, samples_of, scanned

WORDS = st.text('abZ09 ,;\t"é字-', min_size=1, max_size=6).map(lambda word: f"w{word}w")


@st.composite
def tables(draw):
    """Hypothesis picks the awkward values, and a seeded generator fills the rows with them."""
    random = np.random.default_rng(draw(st.integers(0, 999)))
    rows = draw(st.integers(40, 120))

    def column(values, missing=0.1):
        pool = draw(st.lists(values, min_size=3, max_size=8, unique=True))
        picks = random.integers(len(pool), size=rows)
        return [
            None if n > 3 and random.random() < missing else pool[i] for n, i in enumerate(picks)
        ]

    times = column(st.integers(1_600_000_000, 1_800_000_000))
    return {
        "y": [0, 1, 0, 1, *random.integers(2, size=rows - 4).tolist()],
        "user_id": column(st.integers(0, 2**52)),
        "order_id": column(st.integers(10**19, 10**20).map(str)),
        "city": column(WORDS),
        "price": column(st.floats(-1e6, 1e6, width=32).map(lambda x: round(x, 2) + 0.0)),
        "tags": [random.choice(list("abcdef"), n % 4).tolist() for n in range(rows)],
        "time": [time and datetime.fromtimestamp(time, UTC) for time in times],
        "shop": [f"s/{4 * n // rows}" for n in range(rows)],
    }


def records(table):
    return [dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True)]


def text(table, mark="|", time_format="%Y-%m-%d %H:%M:%S", **dialect):
    def cell(value):
        if isinstance(value, datetime):
            return value.strftime(time_format)
        return mark.join(value) if isinstance(value, list) else value

    rows = [[cell(value) for value in row.values()] for row in records(table)]
    return as_csv(rows, list(table), **dialect).encode()


def json_lines(table):
    rows = [{k: v for k, v in row.items() if v is not None} for row in records(table)]
    return "".join(json.dumps(row, default=datetime.isoformat) + "\n" for row in rows).encode()


def halves(table):
    middle = len(table["y"]) // 2
    return [{n: v[part] for n, v in table.items()} for part in (slice(middle), slice(middle, None))]


def saved_files(table, folder):
    arrow, clean, (first, second) = pa.table(table), text(table), halves(table)
    contents = {
        "log.csv": clean,
        "log.tsv": text(table, delimiter="\t", lineterminator="\r\n"),
        "quoted.txt": text(table, delimiter=";", quoting=1),
        "words.csv": text(table, time_format="%a, %d %b %Y %I:%M:%S %p"),
        "LOG.CSV.GZ": gzip.compress(clean),
        "log.csv.bz2": bz2.compress(clean),
        "log.csv.xz": lzma.compress(clean),
        "log.csv.zst": pa.compress(clean, "zstd", asbytes=True),
        "log.jsonl": json_lines(table),
        "log.json.gz": gzip.compress(json_lines(table)),
        "numbers.jsonl": json_lines(
            table | {"order_id": [v and int(v) for v in table["order_id"]]}
        ),
        "mixed/1.csv": text(first),
        "mixed/2.csv": b"",
        "mixed/10.jsonl": json_lines(second),
    }
    (folder / "mixed").mkdir()
    for name, content in contents.items():
        (folder / name).write_bytes(content)
    pq.write_table(arrow, folder / "log.parquet", row_group_size=17)
    arrow.to_pandas().set_index("city").to_parquet(folder / "indexed.parquet")
    pyarrow.feather.write_feather(arrow, folder / "log.feather", chunksize=17)
    with pa.ipc.new_stream(folder / "log.arrow", arrow.schema) as stream:
        stream.write(arrow)
    hive = {"partitioning": ["shop"], "partitioning_flavor": "hive", "use_threads": False}
    pyarrow.dataset.write_dataset(arrow, folder / "hive", format="parquet", **hive)
    with zipfile.ZipFile(folder / "log.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("days/1.csv", text(first))
        archive.writestr("days/2.csv", text(second))
        archive.writestr("__MACOSX/days/._1.csv", b"\0\5")
    with tarfile.open(folder / "log.tar.gz", "w:gz") as archive:
        member = tarfile.TarInfo("log.csv")
        member.size = len(clean)
        archive.addfile(member, io.BytesIO(clean))
    return sorted(folder.iterdir())


def in_memory(table):
    arrow, frame = pa.table(table), pd.DataFrame(table)
    yield from (table, records(table), iter(records(table)), arrow, pl.from_arrow(arrow))
    yield from (frame, frame.set_index("user_id"), frame.to_dict(), frame.to_dict("records"))


@settings(max_examples=6, phases=[Phase.generate])
@given(tables())
@pytest.mark.filterwarnings("ignore:.*feather")
def test_every_form_trains_and_scores_alike(tmp_path_factory, table):
    def stored(path):
        data = {"train": str(path), "label": "y", "min_count": 2, "holdout": "tail"}
        return prepare(load_config(None, {"data": data}), tmp_path_factory.mktemp("store"))

    folder = tmp_path_factory.mktemp("forms")
    files, clean = saved_files(table, folder), stored(folder / "log.csv")
    expected = samples_of(clean.train.batches(9)) + samples_of(clean.valid.batches(9))
    assert len(files) == 19 and len(expected) == len(table["y"])
    for rows in *files, *in_memory(table):
        assert scanned(clean.encoder, rows, labelled=True) == expected, rows
    for path in set(files) - {folder / "indexed.parquet"}:  # Whose columns have another order.
        assert stored(path).fingerprint == clean.fingerprint, path
