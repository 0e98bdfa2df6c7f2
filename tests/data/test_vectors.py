import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from dlrm.config import load_config
from dlrm.data import Scan, Store, prepare, to_table
from dlrm.errors import DlrmError
from tests.data.logs import vocabulary

ROWS = 60
RANDOM = np.random.default_rng(0)
VECTORS = (RANDOM.normal(size=(ROWS, 3)) * [1, 1000, 0.01] + [0, 5000, 0]).astype(np.float32)
VECTORS[::2, 0] = 0
OTHERS = {"y": RANDOM.integers(2, size=ROWS), "item": [f"i{n % 6}" for n in range(ROWS)]}
SCALED = (VECTORS - VECTORS.mean(axis=0)) / VECTORS.std(axis=0)


def spark(vector):
    if vector.all():
        return {"type": 1, "size": None, "indices": None, "values": vector.tolist()}
    places = np.flatnonzero(vector)
    return {"type": 0, "size": 3, "indices": places.tolist(), "values": vector[places].tolist()}


FORMS = {
    "fixed": pa.FixedSizeListArray.from_arrays(VECTORS.ravel(), 3),
    "large": pa.array(VECTORS.tolist(), pa.large_list(pa.float64())),
    "matrix": VECTORS,
    "arrays": pd.Series(list(VECTORS)),
    "tensor": torch.from_numpy(VECTORS),
    "lists": VECTORS.tolist(),
    "spark": list(map(spark, VECTORS)),
    "text": list(map(str, VECTORS.tolist())),
    "joined text": ["|".join(map(str, vector)) for vector in VECTORS],
    "semicolons": [";".join(map(str, vector)) for vector in VECTORS],
    "printed scalars": [str(list(vector)) for vector in VECTORS],
    "numpy text": list(map(str, VECTORS)),
}


@pytest.fixture
def parquet(tmp_path):
    def parquet(columns, name="log.parquet"):
        pq.write_table(to_table(columns), tmp_path / name)
        return tmp_path / name

    return parquet


@pytest.fixture
def encoder(fit, parquet):
    return fit(parquet(OTHERS | {"v": VECTORS})).encoder


@pytest.mark.parametrize("form", FORMS)
def test_a_vector_becomes_scaled_dense_values(fit, parquet, encoder, form):
    columns = OTHERS | {"v": FORMS[form]}
    store = fit(parquet(columns, "form.parquet"))
    assert [table.name for table in store.encoder.shape.tables] == ["item"]
    for batch in next(store.train.batches(ROWS)), encoder.encode_rows(columns):
        np.testing.assert_allclose(batch.dense, SCALED, atol=1e-4)


@pytest.mark.parametrize("blank_line", ["", "\n"])
@pytest.mark.parametrize("form", ["lists", "spark"])
def test_json_lines_hold_vectors(fit, write, form, blank_line):
    rows = [{"y": int(y), "v": v} for y, v in zip(OTHERS["y"], FORMS[form], strict=True)]
    store = fit(write(blank_line + "\n".join(map(json.dumps, rows)), "log.jsonl"))
    np.testing.assert_allclose(next(store.train.batches(ROWS)).dense, SCALED, atol=1e-4)


def test_vectors_come_after_numbers_and_before_statistics(fit, parquet, tmp_path):
    columns = OTHERS | {"v": VECTORS, "price": VECTORS[:, 1], "time": 1.7e9 + np.arange(ROWS)}
    fit(parquet(columns), statistics=[["item"]]).encoder.export(tmp_path / "out")
    content = json.loads((tmp_path / "out/encoder.json").read_text())
    names = ["price", "v[0]", "v[1]", "v[2]", "time", "item:count", "item:rate"]
    assert [scale["name"] for scale in content["dense"]] == names and content["vectors"] == {"v": 3}


@pytest.mark.parametrize("missing", [None, [], "", "[]", float("nan"), "null", [None] * 3])
def test_a_missing_vector_scores_as_the_mean(encoder, missing):
    for vectors in [missing], [missing, VECTORS[1]]:
        dense = encoder.encode_rows([{"item": "i1", "v": v} for v in vectors]).dense
        np.testing.assert_allclose(dense, [[0, 0, 0], SCALED[1]][: len(vectors)], atol=1e-4)


def test_nulls_in_printed_vectors_do_not_make_them_ids(fit, parquet):
    text = [json.dumps([first or None, *rest]) for first, *rest in VECTORS.tolist()]
    assert fit(parquet(OTHERS | {"title": text})).encoder.settings.vector_columns == ["title"]


def test_one_word_among_vectors_does_not_make_them_ids(fit, parquet):
    def fit_with(word):
        return fit(parquet(OTHERS | {"title": [[word, 1.5, 2], *VECTORS[1:].tolist()]}))

    assert fit_with("n/a").encoder.settings.vector_columns == ["title"]
    with pytest.raises(DlrmError, match="is not a vector of numbers"):
        fit_with("oops")


def test_a_long_vector_is_shrunk_to_the_size_of_16_values(fit, parquet):
    store = fit(parquet(OTHERS | {"v": RANDOM.normal(size=(ROWS, 100))}))
    assert next(store.train.batches(ROWS)).dense.square().sum(1).mean() == pytest.approx(16)


def test_one_vector_stands_for_every_row(encoder):
    for rows in {"item": "i1", "v": VECTORS[1]}, {"item": ["i1", "i2", "i3"], "v": VECTORS[1:2]}:
        dense = encoder.encode_rows(rows).dense
        np.testing.assert_allclose(dense, [SCALED[1]] * len(dense), atol=1e-4)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ([0.5, 1], "has 2 values, but this column's vectors have 3"),
        ("[0.5, x, 1]", "is not a vector of numbers"),
        ("[0.5 ... 1]", "is not a vector of numbers"),
        ({"type": 0, "size": 9, "indices": [1], "values": [0.5]}, "has 9 values"),
        ({"type": 0, "size": 3, "indices": [3], "values": [0.5]}, "indices do not fit"),
        ({"type": 0, "size": 3, "indices": [0, 1], "values": [0.5]}, "indices do not fit"),
    ],
)
def test_a_bad_vector_is_named(encoder, bad, message):
    with pytest.raises(DlrmError, match=f"row 2, column 'v': .* {message}"):
        encoder.encode_rows({"item": ["i1", "i2"], "v": [None, bad]})


def test_a_vector_of_another_length_stops_training(fit, parquet):
    path = parquet(OTHERS | {"v": [*VECTORS.tolist()[:-1], [0.5]]})
    with pytest.raises(DlrmError, match=r"log\.parquet, row 60, column 'v': \[0.5\] has 1 values"):
        fit(path)
    assert len(fit(path, skip_bad_rows=True).train) == ROWS - 1


def test_whole_floats_are_ids_unless_they_are_flags_or_named(fit, parquet):
    ids, flags = (pa.array(list(RANDOM.integers(n, size=(ROWS, 3)) * 1.0)) for n in (50, 2))
    path = parquet(OTHERS | {"ids": ids, "flags": flags})
    assert fit(path).encoder.settings.lists == ["ids"]
    assert fit(path, vector_columns=["ids"]).encoder.shape.dense == 6


def test_a_vector_that_holds_the_label_stops_the_run(fit, parquet):
    labels = RANDOM.integers(2, size=400)
    path = parquet({"y": labels, "v": np.column_stack([RANDOM.random(400), labels])})
    with pytest.raises(DlrmError, match=r"given away by v.*--vector-columns v"):
        fit(path)


def test_a_run_that_ignored_vectors_resumes_without_them(parquet, tmp_path):
    maps = pa.array([[("a", 0.5)]] * ROWS, pa.map_(pa.string(), pa.float64()))
    keys = {"data.train": parquet(OTHERS | {"v": VECTORS, "m": maps}), "data.label": "y"}
    old = prepare(load_config(None, keys | {"data.ignore": ["v", "m"]}), tmp_path / "old")
    again = prepare(load_config(None, keys), tmp_path / "again", resumed=old.encoder)
    assert again.fingerprint == old.fingerprint


PRETRAINED = {"id": ["never seen", "i3", "i1"], "row": [7, 8, 9], "embedding": VECTORS[:3]}


def rows_of(store):
    rows = {}
    for name, places, block in store.pretrained_rows():
        assert name == "item" and block.dtype == np.float32
        rows |= dict(zip(places.tolist(), block.tolist(), strict=True))
    return rows


@pytest.mark.parametrize("freeze", [False, True])
def test_a_table_starts_from_a_file(fit, parquet, monkeypatch, freeze):
    monkeypatch.setattr("dlrm.data.store.pretrained._BLOCK_VALUES", 7)
    file = parquet(PRETRAINED, "vectors.parquet")
    own = {"item": {"vectors": file, "freeze": freeze}}
    path = fit(parquet(OTHERS), overrides=own, valid=[]).path
    file.unlink()
    store = Store.open(path)
    later = fit(parquet(OTHERS | {"item": ["new"] * ROWS}, "later.parquet"), base=store.encoder)
    for encoder, count in (store.encoder, 7), (store.final_encoder, 7), (later.encoder, 8):
        (table,), ids = encoder.shape.tables, vocabulary(encoder, "item")
        assert (table.dim, table.frozen) == (3, freeze)
        assert ids[:3] == PRETRAINED["id"] and len(ids) == (3 if freeze else count)
    expected = dict(enumerate(VECTORS[:3].tolist(), 2))
    assert rows_of(store) == expected | {row: [0, 0, 0] for row in range(2 * freeze)}
    assert rows_of(later) == {} and later.lacks_vectors
    (batch, _), *_ = Scan(store.encoder, {"item": ["never seen", "i0"]}, labelled=False)
    assert batch.ids[0] == 2 and (batch.ids[1] == 1) == freeze


def test_a_store_follows_its_file_of_vectors(parquet, tmp_path):
    file = parquet(PRETRAINED, "vectors.parquet")
    keys = {"data.train": parquet(OTHERS), "data.label": "y", "data.overrides.item.vectors": file}
    config, out = load_config(None, keys | {"data.max_ids": 2}), tmp_path / "store"
    prepare(config, out)
    parquet(PRETRAINED | {"embedding": -VECTORS[:3]}, "vectors.parquet")
    store = prepare(config, out)
    assert vocabulary(store.encoder, "item") == PRETRAINED["id"]
    assert rows_of(store)[2] == (-VECTORS[0]).tolist()
    file.unlink()
    assert not prepare(config, out, resumed=store.encoder).lacks_vectors
    again = prepare(config, tmp_path / "again", resumed=store.encoder)
    assert (again.fingerprint, again.encoder.shape) == (store.fingerprint, store.encoder.shape)
    path = out / "pretrained/0.records"
    path.write_bytes(path.read_bytes()[:-4] + bytes(4))
    with pytest.raises(DlrmError, match="damaged"):
        Store.open(out)


@pytest.mark.parametrize(
    ("columns", "keys", "message"),
    [
        ({"id": ["i1", "i3", "i1"]}, {}, r"vectors\.parquet, row 3: the id 'i1' comes twice"),
        ({"id": ["i1", None, "i2"]}, {}, "row 2: the id '' is missing"),
        ({"id": ["a", "b", "c"]}, {}, "no id in common"),
        ({"embedding": [[0.5, 1], [0.5, 1], [0.5]]}, {}, "row 3, column 'embedding'.* have 2$"),
        ({"embedding": [[0.5], [np.inf], [0.5]]}, {}, "row 2: the id 'i3' .* not finite"),
        ({"embedding": [[0.5], None, [0.5]]}, {}, "row 2: the id 'i3' .* missing"),
        ({}, {"dim": 4}, "dim=4, .* have 3 values"),
        ({}, {"collisions": 2}, "exclude each other"),
        ({}, {"hash_rows": 10}, "hashed table"),
        ({}, {"vectors": None, "freeze": True}, "freeze, but no file"),
        ({}, {"vectors": "nowhere.parquet"}, r"nowhere\.parquet"),
    ],
)
def test_vectors_that_cannot_start_a_table_are_refused(fit, parquet, columns, keys, message):
    file = parquet(PRETRAINED | columns, "vectors.parquet")
    with pytest.raises(DlrmError, match=message):
        fit(parquet(OTHERS), overrides={"item": {"vectors": file} | keys})
