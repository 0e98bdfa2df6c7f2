"""A small log's default model is an average of networks that train apart."""

import numpy as np
import onnxruntime
import pytest
import torch

import dlrm
from dlrm.batch import InputShape, TableShape
from dlrm.config import load_config, resolve_defaults
from dlrm.inference.export import export_run
from tests.runs import assert_same_state, clicks, train

SHAPE = InputShape(3, (TableShape("user", 30), TableShape("item", 9)))


def test_each_member_gets_the_gradient_that_it_would_get_alone():
    whole, alone = (dlrm.DLRM(SHAPE, load_config(None, {"model.members": n})) for n in (3, 1))
    dense, ids, labels = torch.rand(7, 3), torch.randint(9, (7, 2)), torch.rand(7).round()
    loss = whole.losses(whole(dense, ids), labels)
    loss.mean().backward()
    logits = []
    for number, member in enumerate([whole.network, whole.network.member2, whole.network.member3]):
        columns = slice(16 * number, 16 * number + 16)
        alone.zero_grad()
        alone.network.load_state_dict(member.state_dict(), strict=False)
        alone.tables.weight.data = whole.tables.weight.detach()[:, columns].clone()
        logits.append(alone(dense, ids))
        alone.losses(logits[-1], labels).mean().backward()
        torch.testing.assert_close(member.top.fc1.weight.grad, alone.network.top.fc1.weight.grad)
        rows = whole.tables.weight.grad.to_dense()[:, columns]
        torch.testing.assert_close(rows, alone.tables.weight.grad.to_dense())
    assert not torch.allclose(logits[0], logits[1], atol=1e-3)
    torch.testing.assert_close(loss, sum(alone.losses(each, labels) for each in logits) / 3)
    torch.testing.assert_close(whole.eval()(dense, ids), sum(logits) / 3)


@pytest.mark.parametrize(
    ("rows", "keys", "members"),
    [(50_000, {}, 4), (5_000_000, {}, 1), (None, {}, 1), (50_000, {"model.top": [8]}, 1)],
)
def test_only_a_small_logs_unstated_model_has_several(rows, keys, members):
    assert resolve_defaults(load_config(None, keys), 10, rows).model.members == members


def test_members_and_statistics_resume_on_other_devices_and_export(log, tmp_path):
    keys = {"model.members": 2, "data.statistics": [["user", "item"]], "optimizer.name": "sgd"}
    keys["model.dropout"] = 0.1
    unbroken = train(log, tmp_path / "unbroken", keys, max_steps=20)
    train(log, tmp_path / "moved", keys, max_steps=9, devices=2)
    assert_same_state(train(log, tmp_path / "moved", keys, max_steps=20), unbroken, 1e-5)

    export_run(unbroken.path, tmp_path / "export")
    model, rows = dlrm.load(unbroken), clicks(9, seed=1)
    batch = model.encoder.encode_rows(rows)
    inputs = {"dense": batch.dense, "ids": batch.ids.long(), "offsets": batch.offsets}
    session = onnxruntime.InferenceSession(tmp_path / "export/model.onnx")
    (served,) = session.run(None, {name: value.numpy() for name, value in inputs.items()})
    np.testing.assert_allclose(served, model.predict(rows), atol=1e-5)
