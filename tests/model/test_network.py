import copy
import math

import pytest
import torch
from torch.nn import functional

from dlrm import DLRM, DlrmError
from dlrm.batch import InputShape, TableShape
from dlrm.config import load_config
from dlrm.model import Model
from dlrm.tasks import Task

SHAPE = InputShape(3, (TableShape("a", 5), TableShape("b", 4000)))


def build(settings=(), shape=SHAPE):
    return DLRM(shape, load_config(None, {"model.dropout": 0} | dict(settings)))


def test_a_model_takes_any_batch_size_from_one_call_to_the_next():
    model, dense, ids = build(), torch.rand(9, 3), torch.randint(5, (9, 2))
    whole = model(dense, ids)
    for size in 4, 1, 0, 9:
        torch.testing.assert_close(copy.deepcopy(model)(dense[:size], ids[:size]), whole[:size])


def test_cross_with_mean_pooling_has_the_values_and_gradients_of_its_formula():
    model = build({"model.interaction": "cross", "tables.pooling": "mean", "tables.init": "fan_in"})
    dense, ids = torch.rand(2, 3), torch.tensor([1, 1, 4, 30, 7, 8])
    offsets = torch.tensor([0, 3, 4, 4, 6])
    values = {
        name: value.detach().clone().requires_grad_() for name, value in model.named_parameters()
    }

    def layer(name, x):
        return functional.linear(
            x, values[f"network.{name}.weight"], values.get(f"network.{name}.bias")
        )

    def mlp(name, x):
        *hidden, last = dict(getattr(model.network, name).named_children())
        for child in hidden:
            x = layer(f"{name}.{child}", x).relu()
        return layer(f"{name}.{last}", x)

    rows = ids + torch.tensor([0, 0, 0, 5, 5, 5])
    bags = functional.embedding_bag(rows, values["tables.weight"], offsets[:-1], mode="mean")
    x = x0 = torch.cat([mlp("bottom", dense).relu(), bags.view(2, -1)], 1)
    for n in 1, 2, 3:
        x = x0 * layer(f"interaction.up{n}", layer(f"interaction.down{n}", x)) + x
    expected = (mlp("top", x) + layer("first_order", bags.view(2, -1)))[:, 0]
    logits = model(dense, ids, offsets)
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)

    (expected.sum() + logits.sum()).backward()
    assert model.tables.weight.grad.is_sparse
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(
            parameter.grad.to_dense(), values[name].grad, atol=1e-4, rtol=1e-4
        )


@pytest.mark.parametrize(
    ("init", "table_std", "weight_std", "bias_std"),
    [
        ("dlrm", math.sqrt(1 / 4000 / 3), math.sqrt(2 / 2003), math.sqrt(1 / 2000)),
        ("fan_in", 1, 1 / 3, 1 / 3),
        ({"mean": 0, "std": 0.3}, 0.3, 0.3, 0.3),
        ({"low": -3, "high": 3}, *[math.sqrt(3)] * 3),
    ],
)
def test_parameters_start_as_documented(init, table_std, weight_std, bias_std):
    values = build({"model.init": init, "tables.init": init, "model.bottom": [2000]}).named_values()
    expected = {"tables/b": table_std, "bottom/fc1/weight": weight_std, "bottom/fc1/bias": bias_std}
    for name, std in expected.items():
        assert float(values[name].std()) == pytest.approx(std, rel=0.06)
        assert abs(float(values[name].mean())) < 0.1 * std


def test_by_default_biases_start_at_zero_and_the_logits_at_the_click_rate():
    state = Model(SHAPE, load_config(), tasks=[Task(mean=0.03)]).network_state()
    biases = {name: value for name, value in state.items() if "bias" in name}
    assert biases.pop("top/fc3/bias").sigmoid().item() == pytest.approx(0.03)
    assert len(biases) == 4 and not any(bias.any() for bias in biases.values())


def test_dropout_acts_in_training_only():
    model, inputs = build({"model.dropout": 0.5}), (torch.rand(8, 3), torch.randint(5, (8, 2)))
    assert not torch.equal(model(*inputs), model(*inputs))
    torch.testing.assert_close(model.eval()(*inputs), build()(*inputs))


def test_inputs_that_do_not_fit_never_reach_a_kernel():
    with pytest.raises(IndexError):
        build()(torch.rand(1, 3), torch.tensor([[5, 0]]))
    with pytest.raises(ValueError, match="3 dense values and 2 bags"):
        build()(torch.rand(2, 3), torch.tensor([[0, 0]]))


def test_parameters_grow_in_step_with_the_columns():
    def parameters(columns):
        shape = InputShape(columns, tuple(TableShape(f"t{n}", 64) for n in range(columns)))
        return sum(value.numel() for value in Model(shape, load_config()).parameters())

    assert parameters(2000) < 2.01 * parameters(1000) < 10_000_000


def test_a_second_derivative_is_refused_rather_than_taken_for_zero():
    dense = torch.rand(2, 3, requires_grad=True)
    with pytest.raises(DlrmError, match="no second derivative"):
        torch.autograd.grad(build()(dense, torch.zeros(2, 2).int()).sum(), dense, create_graph=True)
