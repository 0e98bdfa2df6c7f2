import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dlrm.kernels import RowGradient, UpdateRule, reference
from dlrm.kernels.allocation import zeros
from dlrm.parallel.routing import spread, trimmed, with_starts
from tests.kernels.cases import assert_close, dims, located_bags, moved, seeds

OPTIMIZERS = ["sgd", "adagrad", "rowwise_adagrad"]


def rule_for(name, lr=0.1, weight_decay=0.0):
    return UpdateRule(name, torch.tensor(lr), weight_decay, torch.tensor(2**32 - 5))


def state_for(name, weight):
    return None if name == "sgd" else torch.rand(weight.shape[: 2 if name == "adagrad" else 1])


def gradient_for(kernels, device, case, values):
    groups = kernels.group(*(moved(part, device) for part in case))
    return RowGradient(groups, values.to(device))


def bag_count(case):
    rows, offsets, _ = case
    return len(rows) if offsets is None else len(offsets) - 1


def updated(kernels, device, weight, state, case, values, rule, noise_shift=None):
    weight, state = moved(weight, device), moved(state, device)
    gradient = gradient_for(kernels, device, case, values)
    if noise_shift is not None:
        gradient = gradient._replace(rounding_rows=gradient.groups.rows + noise_shift)
    kernels.update_rows(weight, state, gradient, moved(rule, device))
    return weight.cpu(), moved(state, "cpu")


def assert_updates_match(kernels, device, *arguments):
    actual, expected = updated(kernels, device, *arguments), updated(reference, "cpu", *arguments)
    for ours, theirs in zip(actual, expected, strict=True):
        if theirs is not None:
            assert_close(ours, theirs)


@given(case=located_bags(), dim=dims, gap=st.sampled_from([1, 2, 70]))
def test_sums_match_and_an_empty_group_sums_to_zero(kernels, device, case, dim, gap):
    values = torch.randn(bag_count(case), dim)
    sums = reference.sum_rows(gradient_for(reference, "cpu", case, values))
    expected = torch.zeros(len(sums) * gap, dim)
    expected[::gap] = sums
    gradient = gradient_for(kernels, device, case, values)
    if gap > 1:
        groups, rows = trimmed(gradient.groups, len(sums)), torch.arange(len(expected)).to(device)
        starts = spread(groups.starts, rows[::gap], len(rows))
        gradient = gradient._replace(groups=with_starts(groups, rows, starts))
    assert_close(kernels.sum_rows(gradient)[: len(expected)], expected)


@pytest.mark.parametrize("name", OPTIMIZERS)
@given(case=located_bags(), dim=dims, weight_decay=st.sampled_from([0.0, 0.3]))
def test_touched_rows_are_updated_once(kernels, device, name, case, dim, weight_decay):
    weight, values = torch.randn(case[2], dim), torch.randn(bag_count(case), dim)
    rule = rule_for(name, weight_decay=weight_decay)
    assert_updates_match(kernels, device, weight, state_for(name, weight), case, values, rule)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_row_hit_by_the_whole_batch_gets_every_gradient(kernels, device, name):
    torch.manual_seed(0)
    weight, values = torch.randn(9, 10), torch.randn(1500, 10)
    case = torch.full((1500,), 7), None, 9
    state = state_for(name, weight)
    assert_updates_match(kernels, device, weight, state, case, values, rule_for(name))


@given(case=located_bags(), dim=dims, noise_shift=st.sampled_from([None, 1000]))
def test_bf16_rows_are_rounded_by_the_keyed_noise(kernels, device, case, dim, noise_shift):
    # These values make the fp32 arithmetic exact, so that the bits depend on the noise alone.
    weight = (torch.randint(-100, 100, (case[2], dim)) / 64).bfloat16()
    values = torch.randint(-999, 999, (bag_count(case), dim)) / 4096
    arguments = weight, None, case, values, rule_for("sgd", lr=0.5), noise_shift
    actual, expected = updated(kernels, device, *arguments), updated(reference, "cpu", *arguments)
    assert torch.equal(actual[0], expected[0])


@pytest.mark.parametrize("name", OPTIMIZERS[1:])
def test_bf16_rows_follow_adagrad(kernels, device, name):
    torch.manual_seed(0)
    weight, case = torch.randn(9, 19).bfloat16(), (torch.randint(9, (30,)), None, 9)
    arguments = weight, state_for(name, weight), case, torch.randn(30, 19), rule_for(name, lr=1.0)
    actual, expected = updated(kernels, device, *arguments), updated(reference, "cpu", *arguments)
    assert_close(actual[0], expected[0], tolerance=2**-7)
    assert_close(actual[1], expected[1])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_rows_stay_as_they_are_at_rate_zero(kernels, device, name):
    weight, values = torch.randn(5, 3), torch.full((4, 3), torch.nan)
    state, case = state_for(name, weight), (torch.tensor([0, 4, 4, 2]), None, 5)
    after = updated(kernels, device, weight, state, case, values, rule_for(name, 0.0, 0.3))
    torch.testing.assert_close(after, (weight, state), rtol=0, atol=0)


@pytest.mark.parametrize("name", OPTIMIZERS[:2])
@given(size=st.sampled_from([37, 0, 1, 5003]), lr=st.sampled_from([0.1, 0.0]), seed=seeds)
def test_dense_weights_are_updated_unless_the_rate_is_zero(kernels, device, name, size, lr, seed):
    torch.manual_seed(seed)
    weight, gradient = (
        torch.randn(size),
        torch.randn(size) if lr else torch.full((size,), torch.nan),
    )
    expected = weight, state_for(name, weight), gradient, rule_for(name, lr, 0.3)
    actual = [moved(argument, device) for argument in expected]
    kernels.update_dense(*actual)
    reference.update_dense(*expected)
    assert_close(actual[0], weight)
    if name != "sgd":
        assert_close(actual[1], expected[1])


def test_rows_past_two_to_the_31_elements_are_reached(kernels, device):
    row_limit, dim = 2**27 + 9, 16
    weight = zeros((row_limit, dim), torch.bfloat16, device)
    rows = torch.tensor([row_limit - 1, 3, row_limit - 1], device=device)
    gradient = gradient_for(kernels, device, (rows, None, row_limit), torch.ones(3, dim))
    kernels.update_rows(weight, None, gradient, moved(rule_for("sgd", lr=0.5), device))
    expected = torch.tensor([-1, -0.5, -1])[:, None].expand(3, dim)
    assert torch.equal(weight[rows].float().cpu(), expected)
    assert torch.equal(kernels.lookup(weight, None, rows, None, torch.float32).cpu(), expected)
