"""What is particular to the Numba kernels: threads, reused memory and the cache on disk."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from dlrm.kernels import RowGradient, UpdateRule, cpu, reference
from tests.kernels.cases import assert_close


def every_operation(kernels, seed=0):
    """The results of a step's operations, on inputs large enough to be shared among threads."""
    generator = torch.Generator().manual_seed(seed)
    samples, tables, dim, outputs, rows = 601, 5, 83, 530, 5000

    def normal(*shape):
        return torch.randn(shape, generator=generator)

    lengths = torch.randint(16, (samples * tables + 1,), generator=generator)
    ids = torch.randint(rows, (int(lengths.sum()),), generator=generator).int()
    offsets, weight = lengths.cumsum(0), normal(tables * rows, dim)
    located = kernels.locate(ids, offsets, torch.arange(tables + 1) * rows)
    bags = kernels.lookup(weight, None, located, offsets, torch.float32).view(samples, tables, dim)
    x, layer = normal(samples, dim).relu(), normal(outputs, dim)
    pairs, y = kernels.interact(x, bags, False), kernels.linear(x, layer, normal(outputs), True)
    results = [bags, pairs, y, *kernels.interact_backward(normal(*pairs.shape), x, bags, False)]

    grads, relu_output = [torch.empty(outputs, dim), torch.empty(outputs)], normal(samples, outputs)
    results += (
        kernels.linear_backward(normal(*y.shape), x, layer, relu_output, *grads, True),
        *grads,
    )
    keys, mask = normal(samples, 21, dim), normal(samples, 21) > -1
    mix, shares = kernels.attend(x, keys, normal(21), mask, 0.1)
    results += mix, shares, *kernels.attend_backward(normal(samples, dim), x, keys, shares, 0.1)
    groups = kernels.group(located, offsets, len(weight))
    gradient = RowGradient(groups, normal(samples * tables, dim))
    state, dense = normal(len(weight)).abs(), normal(3, 100_003).abs()
    rule = UpdateRule("rowwise_adagrad", torch.tensor(0.1), 0.3, torch.tensor(1))
    kernels.update_rows(weight, state, gradient, rule)
    kernels.update_dense(*dense, rule._replace(name="adagrad"))
    dropped = kernels.dropout(relu_output, 0.3, rule.key, 7)
    results += groups.rows, groups.starts, groups.bags[: groups.starts[-1]]
    return [*results, kernels.sum_rows(gradient), weight, state, dense, dropped]


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_work_shared_among_threads_matches_the_reference(threads):
    threads(2)
    for ours, theirs in zip(every_operation(cpu), every_operation(reference), strict=True):
        assert_close(ours, theirs, 2e-5 * ours.is_floating_point())


@pytest.mark.parametrize("count", [2, 3, 17])
def test_the_thread_count_changes_no_bit(threads, count):
    threads(1)
    alone = every_operation(cpu)
    threads(count)
    assert_same_bits(every_operation(cpu), alone)


def test_python_threads_can_run_kernels_at_once():
    seeds = [0, 1, 2] * 3
    expected = [every_operation(cpu, seed) for seed in range(3)]
    with ThreadPoolExecutor(3) as pool:
        for seed, actual in zip(seeds, pool.map(every_operation, [cpu] * 9, seeds), strict=True):
            assert_same_bits(actual, expected[seed])


def test_memory_is_reused_only_once_no_view_of_it_is_left():
    x, key = torch.ones(300, 100), torch.tensor(0)
    view = cpu.dropout(x, 0.0, key, 0)[:2]
    address = view.data_ptr()
    other = cpu.dropout(x * 2, 0.0, key, 0)
    assert other.data_ptr() != address
    assert view.eq(1).all()
    del view
    assert cpu.dropout(x, 0.0, key, 0).data_ptr() == address


@pytest.mark.parametrize(
    ("weight", "error", "message"),
    [
        (torch.ones(2, 4), ValueError, "4 inputs was given 3"),
        (torch.ones(3, 2).T, ValueError, "contiguous"),
        (torch.ones(2, 3, device="meta"), ValueError, "on the CPU"),
        (torch.ones(2, 3).double(), TypeError, "float64"),
    ],
)
def test_weights_that_a_kernel_would_misread_are_refused(weight, error, message):
    with pytest.raises(error, match=message):
        cpu.linear(torch.ones(1, 3), weight, None, False)


def test_a_second_process_compiles_nothing(tmp_path):
    script = (
        "import torch; from dlrm.kernels import cpu; from dlrm import notes; notes.show_notes();"
        "print(cpu.dropout(torch.ones(1, 1), 0.0, torch.tensor(0), 0))"
    )
    variables = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_DEBUG_CACHE": "1"}
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", script], env=variables, text=True, stderr=subprocess.STDOUT
        )
        for _ in range(2)
    )
    assert "data saved" in first
    assert (first.count("compiling kernels"), second.count("compiling kernels")) == (1, 0)
    assert "data saved" not in second
    assert "data loaded" in second
    assert "tensor([[1.]])" in second


def test_a_rows_product_has_the_same_bits_beside_any_other_rows():
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(n, 200, generator=generator) for n in (131, 260))
    x, order = x.relu(), torch.randperm(len(x), generator=generator)
    assert cpu.linear(x[order], weight, None, False).equal(
        cpu.linear(x, weight, None, False)[order]
    )


@pytest.mark.parametrize("outputs", [33, 127])
def test_nan_that_an_earlier_call_left_in_scratch_memory_reaches_no_gradient(outputs):
    def weight_grad(grad, x):
        out = torch.empty(grad.shape[1], 128)
        cpu.linear_backward(grad, x, torch.ones_like(out), None, out, None, False)
        return out

    weight_grad(torch.ones(64, 128), torch.full((64, 128), torch.nan))
    grad, x = torch.ones(32, outputs).tril(), torch.ones(32, 128)
    assert weight_grad(grad, x).equal(grad.T @ x)
