import pytest
import torch

from dlrm.model import Attention, History
from dlrm.model.segments import pick_rows, split_rows

SAMPLES, LENGTH, DIM = 3, 4, 5
USES = {
    "attended": lambda attend, vectors: attend(vectors),
    "attended twice": lambda attend, vectors: attend(vectors) * attend(vectors),
    "attended and summed": lambda attend, vectors: attend(vectors) * vectors.sum(1),
    "changed first": lambda attend, vectors: attend(vectors * 2),
    "unread": lambda attend, vectors: 0,
}


def forward(split, use, kernels="numba"):
    """The sums, the history's vectors, and a loss."""
    torch.manual_seed(0)
    sums = torch.randn(SAMPLES * (1 + LENGTH), DIM).mul(0.3).requires_grad_()
    candidate, rows = split(sums, [SAMPLES, SAMPLES * LENGTH])
    vectors, layer = rows.view(SAMPLES, LENGTH, DIM).expand(SAMPLES, -1, -1), Attention(LENGTH)
    layer.kernels, mask = kernels, torch.ones(SAMPLES, LENGTH).bool()
    mixed = USES[use](lambda keys: layer(candidate, History(keys, mask)), vectors)
    return sums, vectors, (candidate + mixed).square().sum()


@pytest.mark.parametrize("use", USES)
def test_gradients_are_those_of_torchs_split_and_accumulate(use):
    gradients = []
    for split in split_rows, torch.split:
        sums, _, loss = forward(split, use)
        loss.backward(retain_graph=True)
        (3 * loss).backward()
        gradients.append(sums.grad)
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("kernels", ["numba", "reference"])
def test_attention_writes_its_gradient_where_it_stays(kernels):
    sums, vectors, loss = forward(split_rows, "attended", kernels)
    addresses = []
    vectors.register_hook(lambda grad: addresses.append(grad.data_ptr()))
    loss.backward()
    assert addresses == [sums.grad[SAMPLES:].data_ptr()]


def test_a_gradient_that_a_network_took_for_itself_is_not_overwritten():
    sums, vectors, loss = forward(split_rows, "attended")
    (own,) = torch.autograd.grad(loss, vectors, retain_graph=True)
    (2 * loss).backward()
    torch.testing.assert_close(2 * own.flatten(0, 1), sums.grad[SAMPLES:])


def test_a_history_that_all_samples_share_gets_the_sum_of_their_gradients():
    torch.manual_seed(0)
    sums, gradients = torch.randn(SAMPLES + LENGTH, DIM, requires_grad=True), []
    for split in split_rows, torch.split:
        candidate, rows = split(sums, [SAMPLES, LENGTH])
        history = History(rows.expand(SAMPLES, -1, -1), torch.ones(SAMPLES, LENGTH).bool())
        gradients += torch.autograd.grad(Attention(LENGTH)(candidate, history).sum(), sums)
    torch.testing.assert_close(*gradients)


def test_picked_rows_have_the_gradients_of_indexing():
    torch.manual_seed(0)
    sums, gradients = torch.randn(4 * SAMPLES, DIM, requires_grad=True), []
    for pick in pick_rows, lambda pooled, tables: [pooled, *(pooled[:, n] for n in tables)]:
        rows, rest = split_rows(sums, [3 * SAMPLES, SAMPLES])
        pooled, first, again, last = pick(rows.view(SAMPLES, 3, DIM), [0, 0, 2])
        loss = (pooled.square().sum(1) * first + again * last * rest).sum()
        gradients += torch.autograd.grad(loss, sums)
    torch.testing.assert_close(*gradients)
