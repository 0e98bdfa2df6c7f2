from dataclasses import replace

import pytest
import torch

from dlrm.config import load_config
from dlrm.model import DLRM
from dlrm.parallel.launch import launch
from tests.twins import SETTINGS, SHAPES, Twin, draw, train_all_beside_twins

SHARDED = {"tables.placement": "sharded", "tables.shard_above_rows": 5}
CASES = {
    1: {
        "numba": {},
        "reference": {"kernels": "reference"},
        "triton": {"kernels": "triton"},
        "mean, two members": {"tables.pooling": "mean", "model.members": 2},
    },
    3: {"replicated": {}, "sharded": SHARDED, "reference": SHARDED | {"kernels": "reference"}},
}


def model_and_batch(name, samples=6):
    shape = SHAPES[name]
    batch = draw(shape, samples, torch.Generator().manual_seed(1))
    return DLRM(shape, load_config(None, SETTINGS)), batch


def call(model, batch):
    return model(batch.dense, batch.ids, batch.offsets, batch.id_weights, batch.sequences)


@pytest.mark.parametrize("devices", CASES)
def test_training_and_scoring_match_a_twin_that_reads_one_id_at_a_time(devices):
    cases = dict(CASES[devices])
    if torch.cuda.is_available():  # Then Triton is not interpreted, and tests/gpu covers it.
        cases.pop("triton", None)
    results = launch(train_all_beside_twins, cases, devices, "cpu")
    assert len(results) == len(SHAPES) * len(cases)
    for name, result in results.items():
        assert result["error"] < 1e-4 < 1e-2 < result["moved"], name


@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-5), (torch.bfloat16, 0.05)])
@pytest.mark.parametrize("name", SHAPES)
def test_as_a_torch_module_it_has_the_twins_outputs_and_gradients(name, dtype, tolerance):
    model, batch = model_and_batch(name)
    twin, model.compute_dtype = Twin(model), dtype
    logits, expected = call(model, batch[2:]), twin(batch)[2:]
    assert (logits - expected).norm() < tolerance * expected.norm()
    (logits.square().sum() + expected.square().sum()).backward()
    gradients = {name: value.grad for name, value in model.dense_parameters().items()}
    for matrix in model.matrices:
        for table, span in matrix.spans.items():
            rows = None if matrix.frozen else matrix.weight.grad.to_dense()[span]
            gradients[f"tables/{table}"] = rows
    wanted = {key: value.grad for key, value in twin.named_values().items()}
    assert [k for k in wanted if gradients[k] is None] == [k for k in wanted if wanted[k] is None]
    if dtype == torch.float32:
        torch.testing.assert_close(logits, expected)
        torch.testing.assert_close(gradients, wanted, rtol=tolerance, atol=tolerance)
    pairs = [(gradients[k], v) for k, v in wanted.items() if v is not None]
    errors = torch.stack([(got - v).norm() / (v.norm() + 1e-9) for got, v in pairs])
    # In bf16, rounding may flip a ReLU, which moves the layers before it by much more.
    assert errors.quantile(1 if dtype == torch.float32 else 0.5) < tolerance
    ours, theirs = (torch.cat([g.flatten() for g in own]) for own in zip(*pairs, strict=True))
    assert (ours - theirs).norm() < 4 * tolerance * theirs.norm()


@pytest.mark.parametrize("name", ["history", "frozen history, narrow list", "factored history"])
def test_a_history_that_all_samples_share_is_looked_up_once(name):
    model, batch = model_and_batch(name, samples=50)
    one = torch.tensor([[-1, 4, 9, 2, 4]], dtype=torch.int32)
    shared, repeated = (replace(batch, sequences=(ids,)) for ids in (one, one.repeat(50, 1)))
    torch.testing.assert_close(call(model, shared[10:30]), call(model, repeated)[10:30])
    few, many = (sum(len(b.ids) for b in model.split(each).bags) for each in (shared, repeated))
    assert many - few == 49 * 5 * (2 if "factored" in name else 1)


@pytest.mark.parametrize("name", SHAPES)
def test_an_id_outside_its_own_table_is_refused(name):
    model, batch = model_and_batch(name)
    first = model.shape.tables[0]
    for id in -1, first.rows:
        ids = batch.ids.clone()
        ids.view(-1)[0] = id
        with pytest.raises(IndexError, match="outside its table"):
            call(model, replace(batch, ids=ids))


@pytest.mark.filterwarnings("ignore:Dynamo")
def test_a_model_with_a_history_compiles():
    model, batch = model_and_batch("history")
    for module in model.modules():
        module.kernels = "reference"
    gradients = [
        torch.autograd.grad(call(each, batch).sum(), model.tables.weight)[0].to_dense()
        for each in (model, torch.compile(model, backend="eager"))
    ]
    torch.testing.assert_close(*gradients)


def test_missing_weights_and_a_history_of_another_length_are_refused():
    model, batch = model_and_batch("weighted lists")
    with pytest.raises(ValueError, match="id_weights"):
        call(model, replace(batch, id_weights=None))
    model, batch = model_and_batch("history")
    with pytest.raises(ValueError, match=r"must be \[5\] ids long"):
        call(model, replace(batch, sequences=(batch.sequences[0][:, 1:],)))
    with pytest.raises(ValueError, match=r"they are \[\(4, 5\)\]"):
        model.check(replace(batch, sequences=(batch.sequences[0][:4],)))
