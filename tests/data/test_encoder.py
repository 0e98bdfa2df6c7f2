import bisect
import json
import math
import re
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dlrm.config import DataConfig
from dlrm.data import Encoder, Scan
from dlrm.errors import DlrmError
from tests.data.logs import (
    COLUMNS,
    as_csv,
    first_table,
    samples_of,
    scanned,
    shop_rows,
    vocabulary,
)


def ids_log(ids):
    return as_csv([[n % 2, value] for n, value in enumerate(ids)], ["y", "id"])


@pytest.fixture
def shop(fit, write):
    return fit(write(as_csv(shop_rows()), "shop.csv")).encoder


@pytest.mark.parametrize(
    ("content", "dense", "bags"),
    [
        ("y,a\n1,x\n0,z\n0,x\n", 0, [[[2]], [[3]], [[2]]]),
        ("y,a\n1,1.5\n0,2\n0,3\n", 1, [[], [], []]),
        ("y,a\n1,x|z|x\n0,\n0,|x\n", 0, [[[2, 3, 2]], [[]], [[2]]]),
    ],
)
def test_any_schema_encodes(fit, write, content, dense, bags):
    store = fit(write(content), numeric_buckets=0)
    samples = samples_of(store.train.batches(2))
    assert store.encoder.shape.dense == len(samples[0][0]) == dense
    assert [sample[1] for sample in samples] == bags


@pytest.mark.parametrize("transform", ["log", "standard", "criteo", "none"])
def test_no_number_becomes_nan_or_huge(fit, write, transform):
    values = ["-5", "", "1e300", "-1e38", "inf", "-inf", "nan", "0", "1e-320", "7"]
    path = write(
        as_csv([[n % 2, v, 3, "inf"] for n, v in enumerate(values)], ["y", "a", "flat", "wild"])
    )
    store = fit(path, numeric_transform=transform)
    batch = next(store.train.batches(10))
    assert batch.dense.abs().max() <= 1e6
    assert batch.dense[1, 0] == batch.ids[1, 0] == 0
    assert (batch.ids.numpy() < [table.rows for table in store.encoder.shape.tables]).all()


def test_criteos_transform_is_the_references(fit, write):
    store = fit(write("y,a\n1,-2\n0,\n1,0\n0,9\n"), numeric_transform="criteo")
    assert next(store.train.batches(4)).dense[:, 0].tolist() == pytest.approx(
        [0, 0, 0, math.log(10)]
    )


def test_a_common_value_takes_one_bucket_and_leaves_the_rest_to_others(fit, write):
    values = [0] * 900 + list(range(1, 101))
    store = fit(
        write(as_csv([[n % 2, v] for n, v in enumerate(values)], ["y", "a"])), numeric_buckets=11
    )
    sizes = np.bincount(next(store.train.batches(1000)).ids[:, 0])
    assert sizes.tolist() == [0, 900, *[10] * 10]


def test_ids_are_text(fit, write):
    ids = ["007", "7", "12345678901234567890", "12345678901234567891", "12e34567", "1.50", "NA"]
    assert sorted(vocabulary(fit(write(ids_log(ids))).encoder, "id")) == sorted(ids)


def test_a_whole_number_is_one_id_in_every_type(fit, write):
    encoder = fit(write(ids_log([260, 260, 10**12]))).encoder
    for kind in pa.int16(), pa.uint64(), pa.float32(), pa.float64(), pa.decimal128(21, 2):
        assert first_table(encoder, {"id": pa.array([260, None]).cast(kind)}) == [2, 0]
    assert first_table(encoder, {"id": ["260.0", " 260", "260.5", "2600"]}) == [2, 2, 1, 1]
    assert first_table(encoder, {"id": [1e12]}) == [3]


@pytest.mark.parametrize(
    "ids",
    [[2.0**53], np.float32([2**24]), ["1.2345678901234567e+19"], ["1.23457E+19"], [f"{2**53}.0"]],
)
def test_a_float_too_large_for_its_id_is_refused(fit, write, ids):
    encoder = fit(write(ids_log("ab"))).encoder
    for encode in (
        lambda: scanned(encoder, {"id": ids}),
        lambda: encoder.encode_rows([{"id": ids[0]}]),
    ):
        with pytest.raises(DlrmError, match=r"row 1, column 'id'.*may have merged"):
            encode()


def test_unseen_ids_take_a_reserved_row_and_are_reported(fit, write):
    words = ["0", "1", "<unk>", "unknown", "null"]
    encoder = fit(write(ids_log(words))).encoder
    assert sorted(first_table(encoder, {"id": words})) == [2, 3, 4, 5, 6]
    scan = Scan(encoder, {"id": ["0", "new", "newer", "newest", None]}, labelled=False)
    assert [batch.ids[1:, 0].tolist() for batch, _ in scan] == [[1, 1, 1, 0]]
    assert scan.notes == [
        "3 ids (75.0%) were unseen or rare in training",
        "warning: most ids are unknown in id (75%)",
    ]


def test_a_point_where_training_had_whole_numbers_is_refused_if_it_may_mark_thousands(fit, write):
    encoder = fit(write("y,count,ratio\n1,1369,0.5\n0,,2\n")).encoder
    assert scanned(encoder, write("count,ratio\n1.5,1.369\n"))
    path = write("count,ratio\n1.369,0.25\n")
    with pytest.raises(DlrmError, match=r"column 'count'.*'1.369'.*data.decimal"):
        scanned(encoder, path)
    assert scanned(encoder, path, settings=DataConfig(decimal="."))


def test_a_cut_keeps_the_most_frequent_ids_whatever_the_order_of_rows(fit, write):
    ids = list("aaaabbbccddeeffg")
    cuts = [vocabulary(fit(write(ids_log(o)), max_ids=4).encoder, "id") for o in (ids, ids[::-1])]
    assert cuts[0] == cuts[1]
    assert (cuts[0][:2], len(cuts[0])) == (["a", "b"], 4)
    assert vocabulary(fit(write(ids_log(ids)), min_count=3).encoder, "id") == ["a", "b"]


def test_counts_add_up_over_files(fit, write):
    files = [write(ids_log(ids), f"{n}.csv") for n, ids in enumerate(["abx", "cb", "bcay", "c c"])]
    assert vocabulary(fit(files, min_count=2).encoder, "id") == ["c", "b", "a"]


@pytest.mark.parametrize("how", ["tail", "file"])
def test_fitting_never_sees_validation_rows(fit, write, how):
    early, late = "1,a,1\n0,b,3\n" * 9, "1,late,1000\n" * 2
    if how == "tail":
        store = fit(write("y,id,x\n" + early + late), valid=[], holdout="tail")
    else:
        store = fit(write("y,id,x\n" + early), valid=[str(write("y,id,x\n" + late, "valid.csv"))])
    assert store.encoder.digest() == fit(write("y,id,x\n" + early)).encoder.digest()
    assert next(store.valid.batches(9)).ids[:, 0].tolist() == [1, 1]


def test_overrides_apply_to_their_column_alone(fit, write):
    overrides = {
        "city": {"hash_rows": 0},
        "price": {"numeric_buckets": 0},
        "tags": {"hash_rows": 3},
    }
    store = fit(write(as_csv(shop_rows())), hash_rows=50, timestamp_tables=[], overrides=overrides)
    assert [table[:2] for table in store.encoder.shape.tables] == [
        ("user_id", 50),
        ("city", 6),
        ("tags", 3),
    ]


def test_rows_as_dicts_encode_as_in_a_scan(shop, write):
    rows = [dict(zip(COLUMNS, row, strict=True)) for row in shop_rows()]
    expected = scanned(shop, write(as_csv(shop_rows())))
    typed = [
        {
            "USER_ID": float(row["user_id"]),
            "city": row["city"] or None,
            "price": float(row["price"] or "nan"),
            "tags": row["tags"].split("|"),
            "time": datetime.fromtimestamp(int(row["time"]), UTC),
        }
        for row in rows
    ]
    assert samples_of([shop.encode_rows(rows)]) == expected
    with ThreadPoolExecutor(4) as pool:
        assert samples_of(pool.map(lambda row: shop.encode_rows([row]), typed)) == expected
    assert len(shop.encode_rows([])) == 0
    assert len(shop.encode_rows(typed[0])) == 1
    assert len(shop.encode_rows(typed[0] | {"price": [1, 2], "tags": "a"})) == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [({"price": "cheap"}, "row 1, column 'price': 'cheap'"), ({"city": ["a"]}, "column 'city'")],
)
def test_a_bad_value_in_a_dict_is_named(shop, change, message):
    with pytest.raises(DlrmError, match=message):
        shop.encode_rows([dict(zip(COLUMNS, shop_rows()[0], strict=True)) | change])


def test_scalars_stand_for_whole_columns(shop):
    user = {"user_id": 101, "price": None, "time": 1_700_000_000}
    cities = ["Zürich", "Bern", "New York"]
    rows = [user | {"city": city, "tags": ["a", "b"]} for city in cities]
    for tags in "a|b", [["a", "b"]]:
        assert scanned(shop, user | {"city": cities, "tags": tags}) == scanned(shop, rows)
    with pytest.raises(DlrmError, match="'city' has 3, 'tags' has 2"):
        scanned(shop, user | {"city": cities, "tags": ["a", "b"]})


def test_a_saved_encoder_loads_the_same_and_no_name_becomes_a_path(fit, write, tmp_path):
    path = write(as_csv(shop_rows(), ["y", "../user", "/tmp/a:b", "../../price", "a/b", "time"]))
    encoder = fit(path).encoder
    encoder.save(tmp_path / "saved")
    encoder.export(tmp_path / "saved" / "open")
    loaded = Encoder.load(tmp_path / "saved")
    assert (loaded.shape, scanned(loaded, path)) == (encoder.shape, scanned(encoder, path))
    names = [file.name for file in (tmp_path / "saved").rglob("*.*")]
    assert all(re.fullmatch(r"encoder.json|\w+\.npy|vocabulary_\d+.parquet", n) for n in names)


def test_yesterdays_tables_are_a_prefix_of_todays(fit, write):
    old = fit(write("y,id,x,h\n1,a,1,p\n0,b,2,q\n0,b,3,q\n"), overrides={"h": {"hash_rows": 9}})
    path = write("h,x,id,y,new\np,100,c,1,u\np,200,c,0,u\nr,300,a,0,u\n", "today.csv")
    new = fit(path, base=old.encoder).encoder
    assert vocabulary(new, "id") == ["b", "a", "c"]
    row = {"id": "a", "x": 2.5, "h": "p"}
    assert scanned(new, row) == scanned(old.encoder, row)
    assert new.extends(old.encoder)
    assert not fit(path, ignore=["new"]).encoder.extends(old.encoder)
    with pytest.raises(DlrmError, match=r"data.numeric_buckets is 3.*init_from"):
        fit(path, base=old.encoder, numeric_buckets=3)


def documented_key(text):
    key, mask = 0xCBF29CE484222325, 2**64 - 1
    for byte in text.encode():
        key = (key ^ byte) * 0x100000001B3 & mask
    for factor in 0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53:
        key = (key ^ key >> 33) * factor & mask
    return max(key ^ key >> 33, 2)


def documented_sample(folder, row):
    """Encodes a row from the export alone, as docs/data.md describes."""
    export = json.loads((folder / "encoder.json").read_text())
    edges = {column["name"]: column["edges"] for column in export["dense"]}

    def number(name):
        return float(row[name] if name in export["timestamps"] else np.float32(row[name]))

    def dense(name, transform, center, spread, limit, **_):
        value = number(name) if row[name] else None
        if value is not None and transform == "log":
            value = math.copysign(math.log1p(abs(value)), value)
        return 0 if value is None else min(max((value - center) / spread, -limit), limit)

    def bag(name, column, reads, rows, hashed, vocabulary):
        if not row[column]:
            return [] if reads == "list" else [0]
        if reads == "bucket":
            return [1 + bisect.bisect_right(edges[column], number(column))]
        ids = row[column].split(export["list_separator"]) if reads == "list" else [row[column]]
        if column in export["timestamps"]:
            time = datetime.fromtimestamp(number(column), UTC)
            if reads != "day":
                return [1 + (time.hour if reads == "hour" else time.weekday())]
            ids = [f"{time:%Y-%m-%d}"]
        if hashed:
            return [1 + documented_key(text) % (rows - 1) for text in ids]
        known = dict(zip(*pq.read_table(folder / vocabulary).to_pydict().values(), strict=True))
        return [known.get(text, 1) for text in ids]

    return [dense(**each) for each in export["dense"]], [bag(**each) for each in export["tables"]]


def test_the_export_is_enough_to_encode_elsewhere(fit, write, tmp_path):
    store = fit(write(as_csv(shop_rows())), min_count=9, overrides={"city": {"hash_rows": 1000}})
    store.encoder.export(tmp_path / "open")
    for row, sample in zip(shop_rows(20), samples_of(store.train.batches(64)), strict=False):
        dense, bags = documented_sample(tmp_path / "open", dict(zip(COLUMNS, row, strict=True)))
        assert (pytest.approx(dense, abs=1e-6), bags) == sample[:2]
