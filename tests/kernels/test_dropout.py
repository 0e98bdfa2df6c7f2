import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.kernels.cases import assert_matches, dims


@given(
    samples=st.sampled_from([9, 0, 1, 40]),
    width=dims,
    rate=st.sampled_from([0.5, 0.0, 0.1, 0.9]),
    key=st.integers(0, 2**32 - 1),
    first_sample=st.sampled_from([0, 1000]),
)
def test_the_keyed_mask_matches(kernels, device, samples, width, rate, key, first_sample):
    torch.manual_seed(key)
    x = torch.rand(samples, width) + 1
    assert_matches(kernels, device, "dropout", x, rate, torch.tensor(key), first_sample)


def test_a_strided_gradient_gets_the_same_mask(kernels, device):
    x, key = torch.rand(9, 20, device=device)[:, 3:14], torch.tensor(5, device=device)
    assert torch.equal(kernels.dropout(x, 0.5, key, 0), kernels.dropout(x.clone(), 0.5, key, 0))
