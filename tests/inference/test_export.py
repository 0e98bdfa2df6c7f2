import json

import numpy as np
import onnxruntime
import pyarrow.parquet as pq
import pytest
import torch

import dlrm
from dlrm.inference.export import export_run
from tests.runs import clicks, train


def onnx_inputs(predictor, rows):
    batch = predictor.encoder.encode_rows(rows)
    offsets = torch.arange(batch.ids.numel() + 1) if batch.offsets is None else batch.offsets
    inputs = {"dense": batch.dense, "ids": batch.ids.flatten().long(), "offsets": offsets}
    return {name: value.numpy() for name, value in inputs.items()}


@pytest.mark.parametrize(
    "settings",
    [
        {"model.interaction": "dot", "model.itself": True, "data.negative_rate": 0.5},
        {
            "model.interaction": "cat",
            "tables.dtype": "bf16",
            "data.ignore": ["price"],
            "model.bottom": [],
        },
        {"model.interaction": "cross", "tables.pooling": "mean", "model.dropout": 0.2},
        {"data.ignore": ["user", "item", "tags"], "data.numeric_buckets": 0},
    ],
    ids=["dot", "cat without numbers", "cross", "no tables"],
)
def test_onnx_matches_predict_at_any_batch_size_and_bag_length(log, tmp_path, settings):
    run = train(log, tmp_path / "run", settings)
    export_run(run.path, tmp_path / "export")
    session = onnxruntime.InferenceSession(tmp_path / "export/model.onnx")
    predictor, rows = dlrm.load(run), clicks(500, seed=1).to_pylist()
    for some in rows, rows[:2], [rows[0] | {"tags": ""}], [rows[0] | {"tags": "a|b|" * 20 + "c"}]:
        (probabilities,) = session.run(None, onnx_inputs(predictor, some))
        np.testing.assert_allclose(probabilities, predictor.predict(some), atol=1e-5, rtol=0)


def test_embeddings_are_keyed_by_raw_id_and_onnx_refuses_an_id_outside_its_table(trained, tmp_path):
    export_run(trained, tmp_path)
    predictor, row = dlrm.load(trained), clicks(1).to_pylist()[0]
    files = json.loads((tmp_path / "embeddings/tables.json").read_text())
    users = pq.read_table(tmp_path / "embeddings" / files["user"]).to_pydict()
    inputs = onnx_inputs(predictor, [row])
    expected = predictor.model.named_values()["tables/user"][inputs["ids"][0]]
    assert users["embedding"][users["id"].index(row["user"])] == expected.tolist()

    inputs["ids"][0] = predictor.encoder.shape.tables[0].rows
    with pytest.raises(Exception, match="out of data bounds"):
        onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, inputs)
    with pytest.raises(dlrm.DlrmError, match="already exists"):
        export_run(trained, tmp_path)
