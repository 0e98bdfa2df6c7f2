import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dlrm.kernels import reference
from tests.kernels.cases import assert_close, assert_matches, moved, seeds

shapes = st.tuples(
    st.sampled_from([70, 0, 1, 6, 33, 131]),
    st.sampled_from([13, 1, 64, 150]),
    st.sampled_from([67, 1, 3, 16, 136]),
)
densities = st.sampled_from([0.5, 0.0, 0.1, 1.0])


def sparse(rows, columns, density):
    return torch.rand(rows, columns) * (torch.rand(rows, columns) < density)


def backward(kernels, device, grad, x, weight, relu_output, bias, needs_input_grad):
    weight_grad = torch.full(weight.shape, torch.nan, device=device)
    bias_grad = torch.full(weight.shape[:1], torch.nan, device=device) if bias else None
    inputs = grad.to(device), *(moved(tensor, device) for tensor in (x, weight, relu_output))
    x_grad = kernels.linear_backward(*inputs, weight_grad, bias_grad, needs_input_grad)
    return x_grad, weight_grad, bias_grad


def assert_gradients_match(kernels, device, *arguments):
    actual, expected = backward(kernels, device, *arguments), backward(reference, "cpu", *arguments)
    for ours, theirs in zip(actual, expected, strict=True):
        if theirs is None:
            assert ours is None
        else:
            assert_close(ours, theirs)


@given(shape=shapes, density=densities, bias=st.booleans(), relu=st.booleans(), seed=seeds)
def test_outputs_match(kernels, device, shape, density, bias, relu, seed):
    torch.manual_seed(seed)
    samples, inputs, outputs = shape
    x, weight = sparse(samples, inputs, density), torch.randn(outputs, inputs)
    bias = torch.randn(outputs) if bias else None
    assert_matches(kernels, device, "linear", x, weight, bias, relu)


@given(shape=shapes, density=densities, flags=st.tuples(*[st.booleans()] * 3), seed=seeds)
def test_gradients_match(kernels, device, shape, density, flags, seed):
    torch.manual_seed(seed)
    (samples, inputs, outputs), (linear, *wanted) = shape, flags
    grad, x = torch.randn(samples, outputs), sparse(samples, inputs, 0.7)
    relu_output = None if linear else sparse(samples, outputs, density)
    weight = torch.randn(outputs, inputs)
    assert_gradients_match(kernels, device, grad, x, weight, relu_output, *wanted)


def test_strided_tensors_are_read_by_their_strides(kernels, device):
    torch.manual_seed(0)
    x, weight, y = torch.randn(9, 20).T, torch.randn(7, 9), sparse(20, 7, 0.5)
    assert_matches(kernels, device, "linear", x, weight, None, True)
    grads = torch.randn(20, 30, device=device)
    for grad in grads[:, 4:11], grads[:7, :20].T, grads[:1, :1].expand(20, 7):
        assert_gradients_match(kernels, device, grad, x, weight, y, True, True)


@given(samples=st.sampled_from([2, 40]), density=st.sampled_from([0.3, 1.0]))
def test_nan_passes_through_relu_or_into_the_gradient(kernels, device, samples, density):
    torch.manual_seed(0)
    x, weight = sparse(samples, 70, density), torch.randn(66, 70)
    x[1, 5] = torch.nan
    inputs = x.to(device), weight.to(device), torch.randn(66, device=device)
    fused = torch._addmm_activation
    with pytest.MonkeyPatch.context() as patch:  # As cuBLASLt is reported to do.
        patch.setattr(torch, "_addmm_activation", lambda *given: fused(*given).nan_to_num())
        y, guarded = kernels.linear(*inputs, True), kernels.linear(*inputs, True, keep_nan=False)
    assert y[1].isnan().all()
    assert not y[0].isnan().any()
    weight_grad = backward(kernels, device, torch.ones_like(y), x, weight, guarded, True, False)[1]
    assert guarded.isnan().any() or weight_grad.isnan().any()


def test_relu_stops_a_nan_gradient_only_where_it_is_shut(kernels, device):
    torch.manual_seed(0)
    grad, y = torch.randn(20, 66), sparse(20, 66, 0.5)
    grad[:2, 3], y[0, 3], y[1, 3] = torch.nan, 0, 1
    assert_gradients_match(
        kernels, device, grad, torch.randn(20, 70), torch.randn(66, 70), y, True, True
    )
