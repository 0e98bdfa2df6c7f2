import pytest
import torch

from dlrm.config import OptimizerConfig
from dlrm.kernels import RowGradient, kernels_for
from dlrm.optim import Optimizer


def test_tables_have_their_own_rate_and_decay_only_where_touched():
    config = OptimizerConfig(
        name="sgd", lr=0.2, table_lr=1, weight_decay=1, table_weight_decay=0.5, warmup_steps=2
    )
    dense, tables, kernels = torch.ones(1), torch.ones(3, 1), kernels_for("auto", "cpu")
    optimizer = Optimizer(config, dense, [1], [tables], kernels)
    optimizer.schedule(0)
    rows = RowGradient(kernels.group(torch.tensor([1, 1]), None, 3), torch.ones(2, 1))
    optimizer.update_dense(torch.tensor([3.0]), torch.tensor(True), torch.tensor(0))
    optimizer.update_tables(0, [rows], torch.tensor(True), torch.tensor(0))
    assert dense.tolist() == pytest.approx([0.9 - 0.1 * 3])
    assert tables.flatten().tolist() == pytest.approx([1, 0.75 - 0.5 * 2, 1])


def test_the_prior_damps_a_rows_first_update_and_the_average_trails_the_dense_weights():
    config = OptimizerConfig(name="adagrad", lr=1, table_prior=64)
    dense, tables, kernels = torch.zeros(1), torch.zeros(1, 1), kernels_for("auto", "cpu")
    optimizer = Optimizer(config, dense, [1], [tables], kernels)
    optimizer.initialize(batch_size=2)
    optimizer.schedule(15)
    rows = RowGradient(kernels.group(torch.tensor([0]), None, 1), torch.full((1, 1), 3.0))
    optimizer.update_dense(torch.tensor([3.0]), torch.tensor(True), torch.tensor(0))
    optimizer.update_tables(0, [rows], torch.tensor(True), torch.tensor(0))
    with optimizer.averaged():
        assert dense.item() == pytest.approx(-1 / 4)
    assert (dense.item(), tables.item()) == pytest.approx((-1, -3 / 5))
