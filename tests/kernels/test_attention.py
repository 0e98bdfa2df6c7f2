import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from dlrm.kernels import reference
from dlrm.model import Attention, History
from dlrm.model.attention import SHARPNESS
from tests.kernels.cases import assert_close, assert_matches, dims, seeds


@st.composite
def histories(draw):
    samples, length = draw(st.sampled_from([3, 0, 1])), draw(st.sampled_from([20, 1, 50, 130]))
    dim = draw(dims)
    torch.manual_seed(draw(seeds))
    mask = torch.rand(samples, length) < draw(st.sampled_from([0.7, 0, 1]))
    query, keys = torch.randn(samples, dim), torch.randn(samples, length, dim)
    return query, keys, torch.randn(length), mask, dim**-0.5


@given(case=histories())
def test_sums_shares_and_gradients_match(kernels, device, case):
    assert_matches(kernels, device, "attend", *case)
    (query, keys, _, _, scale), (out, shares) = case, reference.attend(*case)
    grad = torch.randn_like(out)
    assert_matches(kernels, device, "attend_backward", grad, query, keys, shares, scale)


@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 2e-5), (torch.bfloat16, 1e-2)])
def test_shared_and_strided_keys_are_read_in_place(kernels, device, dtype, tolerance):
    torch.manual_seed(0)
    wide, query = torch.randn(4, 7, 30).to(device, dtype), torch.randn(4, 10).to(device, dtype)
    bias, mask = torch.randn(7, device=device), torch.rand(1, 7, device=device).expand(4, 7) < 0.8
    for keys in wide[:, :, 10:20], wide[:1, :, 20:].expand(4, 7, 10), wide[:, :, ::3]:
        results = []
        for own in kernels, reference:
            out, shares = own.attend(query, keys, bias, mask, 0.5)
            results.append([out, shares, *own.attend_backward(query, query, keys, shares, 0.5)])
        for ours, theirs in zip(*results, strict=True):
            assert_close(ours, theirs.cpu(), tolerance)


def test_small_shares_are_as_precise_as_large_ones(kernels, device):
    scores = torch.stack([torch.zeros(200), -torch.linspace(0, 75, 200)], 1)
    arguments = torch.ones(200, 1), scores[:, :, None], torch.zeros(2), torch.ones(200, 2).bool()
    _, shares = kernels.attend(*(t.to(device) for t in arguments), 1.0)
    torch.testing.assert_close(shares.cpu(), scores.double().softmax(1).float(), rtol=2e-5, atol=0)


def test_huge_scores_stay_finite_and_a_nan_stays_in_its_own_sample(kernels, device):
    query, keys = torch.full((3, 4), 1e6), torch.arange(60.0).view(3, 5, 4) * 1e6
    keys[1, 2, 0] = torch.nan
    arguments = (t.to(device) for t in (query, keys, torch.zeros(5), torch.ones(3, 5).bool()))
    out, _ = kernels.attend(*arguments, 1.0)
    assert torch.equal(out[::2].cpu(), keys[::2, -1]) and out[1].isnan().all()


@pytest.mark.parametrize("name", ["reference", "numba"])
def test_the_layer_has_the_outputs_and_gradients_of_torchs_attention(name):
    torch.manual_seed(0)
    layer, mask = Attention(6), torch.arange(6) >= torch.tensor([[0], [3], [5], [6]])
    layer.kernels, positions = name, torch.nn.init.normal_(layer.positions, std=0.3)
    candidate, vectors = (
        torch.randn(size).mul(0.3).requires_grad_() for size in ([4, 5], [4, 6, 5])
    )
    bias = (SHARPNESS * positions).where(mask, -torch.inf)[:, None]
    expected = math.sqrt(6) * functional.scaled_dot_product_attention(
        candidate[:, None], vectors, vectors, bias, scale=SHARPNESS
    ).squeeze(1)
    out, inputs, grad = (
        layer(candidate, History(vectors, mask)),
        (candidate, vectors, positions),
        torch.randn(4, 5),
    )
    torch.testing.assert_close(out, expected)
    assert not out[3].any()
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, grad) for y in (out, expected)))
    with pytest.raises(ValueError, match=r"Attention\(6\) got"):
        layer(candidate, History(vectors[:, 1:], mask[:, 1:]))
