"""The CPU kernels in bf16, against the reference in fp32 on the same rounded inputs."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dlrm.kernels import RowGradient, cpu, reference
from dlrm.kernels.cpu.bf16 import converted
from dlrm.kernels.instructions import cpu_has_bf16
from tests.kernels.cases import assert_close, dims, located_bags, seeds
from tests.kernels.test_interaction import vectors
from tests.kernels.test_linear import backward, shapes, sparse

ROUNDING = 2**-8
"""The largest relative error of rounding to bf16 once."""


@pytest.fixture(params=[True, False], ids=["onednn", "no instructions"])
def products(request, monkeypatch):
    if request.param and not cpu_has_bf16():
        pytest.skip("this CPU has no bf16 instructions")
    monkeypatch.setattr("dlrm.kernels.cpu.bf16.cpu_has_bf16", lambda: request.param)


def assert_rounded(actual, expected, times=1):
    assert actual.dtype == torch.bfloat16
    assert_close(actual.float(), expected, times * ROUNDING)


def test_rounding_gives_torchs_bits():
    torch.manual_seed(0)
    bits = torch.randint(-(2**31), 2**31, (50_001,), dtype=torch.int32)
    ties = bits & ~0xFFFF | 0x8000
    edges = torch.tensor([0x7F800000, 0x7F800001, 0x7FFFFFFF, 0x7F7FFFFF, -1, 0], dtype=torch.int32)
    values = torch.cat([bits, ties, edges]).view(torch.float32)
    rounded = converted(values, torch.bfloat16)
    assert_close(converted(rounded, torch.float32), values.bfloat16().float(), tolerance=0)


@given(shape=shapes, bias=st.booleans(), relu=st.booleans(), seed=seeds)
def test_a_layers_outputs_match(products, shape, bias, relu, seed):
    torch.manual_seed(seed)
    samples, inputs, outputs = shape
    x, weight = sparse(samples, inputs, 0.5).bfloat16(), torch.randn(outputs, inputs)
    x[1:2, 0] = torch.nan
    bias = torch.rand(outputs) if bias else None
    expected = reference.linear(x.float(), weight.bfloat16().float(), bias, relu)
    assert_rounded(cpu.linear(x, weight, bias, relu), expected, times=3)


@given(shape=shapes, flags=st.tuples(*[st.booleans()] * 3), seed=seeds)
def test_a_layers_gradients_match(products, shape, flags, seed):
    torch.manual_seed(seed)
    (samples, inputs, outputs), (linear, *wanted) = shape, flags
    grad, x = torch.randn(samples, outputs), torch.randn(samples, inputs)
    given = grad, x, torch.randn(outputs, inputs), None if linear else sparse(samples, outputs, 0.5)
    rounded = [None if tensor is None else tensor.bfloat16() for tensor in given]
    widened = [None if tensor is None else tensor.float() for tensor in rounded]
    actual = backward(cpu, "cpu", *rounded, *wanted)
    expected = backward(reference, "cpu", *widened, *wanted)
    for ours, theirs, tolerance in zip(actual, expected, (ROUNDING, ROUNDING, 2e-5), strict=True):
        if theirs is None:
            assert ours is None
        else:
            assert_close(ours.float(), theirs, tolerance)


def test_a_weights_gradient_is_summed_in_fp32(products):
    """A sum in bf16 would stop growing at 256."""
    ones, weight = torch.ones(4096, 16).bfloat16(), torch.ones(16, 16)
    _, weight_grad, bias_grad = backward(cpu, "cpu", ones, ones, weight, ones, True, False)
    assert weight_grad.unique().tolist() == bias_grad.unique().tolist() == [4096]


@given(case=vectors())
def test_the_interaction_and_its_gradients_match(case):
    bottom, bags, itself = case[0].bfloat16(), case[1].bfloat16(), case[2]
    pairs = reference.interact(bottom.float(), bags.float(), itself)
    assert_rounded(cpu.interact(bottom, bags, itself), pairs)
    grad = torch.randn_like(pairs).bfloat16()
    actual = cpu.interact_backward(grad, bottom, bags, itself)
    expected = reference.interact_backward(grad.float(), bottom.float(), bags.float(), itself)
    for ours, theirs in zip(actual, expected, strict=True):
        assert_rounded(ours, theirs)


@given(case=located_bags(), dim=dims)
def test_bags_and_their_gradients_are_summed_in_fp32(case, dim):
    rows, offsets, count = case
    weight = torch.randn(count, dim)
    sums = cpu.lookup(weight, None, rows, offsets, torch.bfloat16)
    assert torch.equal(sums, cpu.lookup(weight, None, rows, offsets, torch.float32).bfloat16())
    gradient = RowGradient(reference.group(rows, offsets, count), sums)
    assert_close(cpu.sum_rows(gradient), reference.sum_rows(gradient))


def test_dropout_matches():
    x, key = torch.randn(9, 37).bfloat16(), torch.tensor(5)
    assert torch.equal(cpu.dropout(x, 0.5, key, 3), reference.dropout(x, 0.5, key, 3))
