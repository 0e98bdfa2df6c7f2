import torch
from hypothesis import given
from hypothesis import strategies as st

from dlrm.kernels import reference
from tests.kernels.cases import assert_close, assert_matches, dims, seeds


@st.composite
def vectors(draw):
    samples, tables = draw(st.sampled_from([3, 0, 1])), draw(st.sampled_from([26, 0, 1, 3, 16, 40]))
    dim = draw(dims)
    torch.manual_seed(draw(seeds))
    return torch.randn(samples, dim), torch.randn(samples, tables, dim), draw(st.booleans())


@given(case=vectors())
def test_pairs_match(kernels, device, case):
    assert_matches(kernels, device, "interact", *case)


@given(case=vectors())
def test_gradients_match(kernels, device, case):
    grad = torch.randn_like(reference.interact(*case))
    assert_matches(kernels, device, "interact_backward", grad, *case)


def test_a_strided_gradient_is_read_by_its_strides(kernels, device):
    torch.manual_seed(0)
    bottom, bags = torch.randn(4, 5), torch.randn(4, 3, 5)
    grads = torch.randn(20, 20, device=device)
    for grad in grads[:4, 2:13], grads[:11, :4].T, grads[:1, :1].expand(4, 11):
        actual = kernels.interact_backward(grad, bottom.to(device), bags.to(device), False)
        expected = reference.interact_backward(grad.cpu(), bottom, bags, False)
        for ours, theirs in zip(actual, expected, strict=True):
            assert_close(ours, theirs)


def test_a_nan_stays_in_its_own_sample(kernels, device):
    torch.manual_seed(0)
    bottom, bags = torch.randn(3, 10), torch.randn(3, 5, 10)
    bags[1] = torch.nan
    grad = torch.randn(3, 25)
    grad[1] = torch.nan
    assert_matches(kernels, device, "interact", bottom, bags, False)
    assert_matches(kernels, device, "interact_backward", grad, bottom, bags, False)
