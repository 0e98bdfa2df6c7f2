"""A ranker that has every kind of column and table, through each command."""

import json
import pickle
import shutil

import numpy as np
import onnxruntime
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import dlrm
from dlrm.inference.export import export_run
from dlrm.memory import MemoryReport
from tests.data.logs import vocabulary
from tests.runs import SMALL, assert_same_state, clicks, last_state, run_here

SHARDED = {"tables.placement": "sharded", "tables.shard_above_rows": 5}
VECTORS = np.random.default_rng(0).normal(size=(14, 5)).astype(np.float32)


def views(rows=400, **arguments):
    """`again` is mostly whether the item is the last but one in the history."""
    log, random = clicks(rows, **arguments), np.random.default_rng(1)
    items = log["item"].to_pylist()
    histories = [[f"i{n}" for n in random.integers(0, 12, random.integers(7))] for _ in items]
    again = random.random(rows) < 0.5
    for history, item, is_again in zip(histories, items, again, strict=True):
        history[-2:-1] = [item] if is_again else []
    scores = [[(f"s{n}", random.random()) for n in range(random.integers(4))] for _ in items]
    more = {
        "history": histories,
        "shop": [f"i{n}" for n in random.integers(0, 12, rows)],
        "scores": pa.array(scores, pa.map_(pa.string(), pa.float64())),
        "title": list(random.normal(size=(rows, 3))),
        "again": (again ^ (random.random(rows) < 0.2)).astype(int),
    }
    return pa.table(dict(zip(log.column_names, log.columns, strict=True)) | more)


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranking")
    pq.write_table(views(), folder / "views.parquet")
    shops = {"id": [f"i{n}" for n in range(14)], "embedding": list(VECTORS)}
    pq.write_table(pa.table(shops), folder / "shops.parquet")
    overrides = {
        "user": {"collisions": 3},
        "item": {"dim": 4},
        "shop": {"vectors": str(folder / "shops.parquet"), "freeze": True},
    }

    def train(name, settings=(), **flags):
        return dlrm.train(
            train=folder / "views.parquet",
            label=["click", "again"],
            sequence="history=item",
            out=folder / name,
            set=SMALL | {"data.overrides": overrides, "optimizer.average": False} | dict(settings),
            **flags,
        ).path

    return train


@pytest.fixture(scope="module")
def run(train):
    return train("run")


def test_a_run_that_is_cut_short_resumes_exactly(train, run):
    train("cut", max_steps=7)
    assert_same_state(train("cut"), run)


@pytest.mark.parametrize("devices, settings", [(2, {}), (3, SHARDED)], ids=["replicas", "shards"])
def test_several_devices_train_the_same_model(train, run, devices, settings):
    assert_same_state(train(f"on{devices}", settings, devices=devices), run, tolerance=1e-4)


def test_bf16_trains_about_the_same_model(train):
    # Adagrad's first steps are as large for a rounding error as for a gradient.
    sgd = {"optimizer.name": "sgd", "optimizer.lr": 0.3}
    narrow = train("bf16", sgd | {"training.precision": "bf16", "tables.dtype": "bf16"})
    scores = [dlrm.load(each).predict(views())["click"] for each in (narrow, train("fp32", sgd))]
    assert 0 < np.abs(scores[0] - scores[1]).mean() < 0.01


def test_a_frozen_table_stays_as_in_its_file_and_has_no_optimizer_state(run):
    state = last_state(run)
    assert np.array_equal(state["weights/tables/shop"][2:], VECTORS)
    assert "optimizer/sum/tables/shop" not in state
    assert "optimizer/sum/tables/shop:projection" in state


def test_a_new_day_starts_from_the_model_and_gives_new_ids_rows(run, tmp_path):
    day = views(seed=5, users=range(20, 50))
    idle = {"optimizer.lr": 1e-12, "training.epochs": 1, "training.learn_held_out": False}
    new = dlrm.train(train=day, out=tmp_path / "new", init_from=run, set=idle)
    before, after = dlrm.load(run), dlrm.load(new)
    assert after.encoder.shape.tables[0].rows == before.encoder.shape.tables[0].rows + 20
    torch.testing.assert_close(after.predict(views()), before.predict(views()))


@pytest.mark.parametrize("freeze, devices", [(True, 1), (False, 1), (True, 2)])
def test_a_new_day_takes_a_newer_file_of_vectors(train, run, tmp_path, freeze, devices):
    if not freeze:
        run = train("unfrozen", {"data.overrides.shop.freeze": False}, max_steps=5)
    newer, vectors = tmp_path / "newer.parquet", -VECTORS[:3]
    pq.write_table(pa.table({"id": ["new1", "i3", "new2"], "embedding": list(vectors)}), newer)
    keys = {"optimizer.lr": 1e-12, "training.learn_held_out": False} | SHARDED
    keys["data.overrides.shop.vectors"] = newer
    job = {"train": views(seed=5), "out": tmp_path / "new", "init_from": run, "set": keys}
    dlrm.train(**job, max_steps=1, devices=devices)
    newer.unlink()
    shutil.rmtree(tmp_path / "new/store")
    before, after = dlrm.load(run), dlrm.load(dlrm.train(**job, max_steps=2))
    expected = before.model.named_values()["tables/shop"].numpy().copy()
    if freeze:
        expected[2 + 3] = vectors[1]
    found = after.model.named_values()["tables/shop"].numpy()
    np.testing.assert_allclose(found, np.vstack([expected, vectors[::2]]), atol=1e-6)
    assert vocabulary(after.encoder, "shop")[-2:] == ["new1", "new2"]


@pytest.mark.parametrize(
    "vector, message",
    [
        ([0.5, 1], r"has dim=5, but .* have 2 values"),
        ([50.5] * 5, "have norms of about 113, but those of 'shop' 2"),
        ([0.01] * 5, "have norms of about 0.0224"),
    ],
)
def test_a_newer_file_of_other_vectors_is_refused(run, tmp_path, vector, message):
    pq.write_table(pa.table({"id": ["new"], "embedding": [vector]}), tmp_path / "other.parquet")
    keys = {"data.overrides.shop.vectors": tmp_path / "other.parquet"}
    with pytest.raises(dlrm.DlrmError, match=message):
        dlrm.train(train=views(seed=5), out=tmp_path / "new", init_from=run, set=keys)


def test_every_way_of_scoring_agrees(run, tmp_path):
    rows, model = views(50, seed=2), dlrm.load(run)
    expected = model.predict(rows)["again"]
    pq.write_table(rows, tmp_path / "rows.parquet")
    arguments = "predict", run, tmp_path / "rows.parquet", "--out", tmp_path / "scores.parquet"
    assert not run_here(*arguments, "--devices", 2, *(f"--set={k}={v}" for k, v in SHARDED.items()))
    for scores in (
        pq.read_table(tmp_path / "scores.parquet")["probability_again"],
        model.predict(rows, batch_size=7)["again"],
        [model.predict(rows.slice(n, 1))["again"][0] for n in range(50)],
        pickle.loads(pickle.dumps(model)).predict(rows)["again"],
    ):
        np.testing.assert_allclose(scores, expected, atol=1e-6)
    assert (
        0 < np.abs(dlrm.load(run, quantize="int8").predict(rows)["again"] - expected).max() < 0.01
    )


def test_one_users_history_is_looked_up_once_for_all_candidates(run, monkeypatch):
    model, row = dlrm.load(run), views(1).to_pylist()[0] | {"history": ["i1", "i2", "i3"]}
    items = [f"i{n % 13}" for n in range(1000)]
    expected = model.predict([row | {"item": item} for item in items])
    [matrix] = (matrix for matrix in model.model.matrices if "item" in matrix.spans)
    looked_up = []
    matrix.register_forward_pre_hook(lambda _, inputs: looked_up.append(len(inputs[0])))
    once = {name: [value] for name, value in row.items() if isinstance(value, list)}
    torch.testing.assert_close(model.predict(row | once | {"item": items}), expected)
    assert looked_up == [1000 + model.encoder.shape.sequences[0].length]


def test_onnx_and_the_exported_tables_match_the_model(run, tmp_path):
    export_run(run, tmp_path)
    session, model = onnxruntime.InferenceSession(tmp_path / "model.onnx"), dlrm.load(run)
    rows = views(40, seed=3).to_pylist()
    bare = rows[0] | {"history": [], "scores": [], "tags": ""}
    same_history = [row | {"history": ["i4", "i5"]} for row in rows]
    for some, histories in (rows, 40), ([bare], 1), (same_history, 1):
        batch = model.encoder.encode_rows(some)
        inputs = {
            "dense": batch.dense,
            "ids": batch.ids.long(),
            "offsets": batch.offsets,
            "id_weights": batch.id_weights,
            "sequence_0": batch.sequences[0][:histories].long(),
        }
        served = session.run(None, {name: value.numpy() for name, value in inputs.items()})
        np.testing.assert_allclose(served, list(model.predict(some).values()), atol=1e-5, rtol=0)

    files = json.loads((tmp_path / "embeddings/tables.json").read_text())
    users, shops = (pq.read_table(tmp_path / "embeddings" / files[n]) for n in ("user", "shop"))
    assert np.array_equal(shops["embedding"].to_pylist(), VECTORS)
    values, last = model.model.named_values(), users.to_pylist()[-1]
    quotient, remainder = divmod(last["row"], 3)
    product = values["tables/user:quotient"][quotient] * values["tables/user:remainder"][remainder]
    assert last["embedding"] == product.tolist()


def test_the_memory_report_counts_what_is_stored_and_the_benchmark_runs(run, capsys):
    assert not run_here("memory", run, "--format", "json")
    layers = MemoryReport.from_json(capsys.readouterr().out).layers
    state = last_state(run)
    weights = sum(value.nbytes for name, value in state.items() if name.startswith("weights/"))
    assert sum(layer.training.parameters for layer in layers) == weights
    assert not run_here("bench", run, "--seconds", 0.01, "--batch-size", 16, "--json")
    assert [row["mode"] for row in json.loads(capsys.readouterr().out)] == ["train", "predict"]


def test_a_history_teaches_what_a_plain_list_cannot(tmp_path):
    log, test = views(4000), views(1000, seed=9)

    def auc(name, **role):
        flags = {"label": "again", "features": ["item", "history"], "set": {"model.members": 1}}
        return dlrm.load(dlrm.train(train=log, out=tmp_path / name, **flags, **role)).evaluate(
            test
        )["auc"]

    assert auc("sequence", sequence="history=item") > auc("list") + 0.03


def test_long_pretrained_vectors_shrink_unless_a_scale_is_stated(train, run):
    def shop(run):
        return next(table for table in dlrm.load(run).encoder.shape.tables if table.name == "shop")

    assert np.sqrt(np.square(VECTORS * shop(run).scale).sum(1).mean()) == pytest.approx(0.5, 0.01)
    own = dlrm.load(run).encoder.settings.own("shop").model_copy(update={"scale": 2.0})
    stated = {"data.overrides": {"shop": own.model_dump(exclude_none=True)}}
    assert shop(train("scaled", stated, max_steps=1)).scale == 2
