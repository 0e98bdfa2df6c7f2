"""Every kernel in plain torch: the definition that the fast ones are tested against."""

import torch
from torch import Tensor
from torch.nn import functional

from dlrm.kernels.interface import ADAGRAD_EPSILON, RowGradient, RowGroups, UpdateRule

_LOW_32 = 0xFFFFFFFF


def _members(count: int, offsets: Tensor | None, device: torch.device) -> tuple[slice, Tensor]:
    """Which of `count` ids are in a bag, and the bag of each."""
    if offsets is None:
        return slice(0, count), torch.arange(count, device=device)
    return slice(int(offsets[0]), int(offsets[-1])), torch.repeat_interleave(offsets.diff())


def _sum_by(index: Tensor, values: Tensor, count: int) -> Tensor:
    # Unlike index_add_, embedding_bag adds in a fixed order on a GPU too.
    starts = torch.searchsorted(index, torch.arange(count, device=index.device))
    positions = torch.arange(len(index), device=index.device)
    return functional.embedding_bag(positions, values.float(), starts, mode="sum")


def locate(ids: Tensor, offsets: Tensor | None, table_starts: Tensor) -> Tensor:
    rows = ids.flatten().to(torch.int64, copy=True)
    if offsets is not None and (
        offsets[0] < 0 or offsets[-1] > len(rows) or (offsets.diff() < 0).any()
    ):
        raise IndexError("offsets must rise, and stay within the ids")
    members, bags = _members(len(rows), offsets, ids.device)
    tables = bags % max(len(table_starts) - 1, 1)
    if ((rows[members] < 0) | (rows[members] >= table_starts.diff()[tables])).any():
        raise IndexError("an id lies outside its table")
    rows[members] += table_starts[tables]
    return rows


def lookup(
    weight: Tensor, scales: Tensor | None, rows: Tensor, offsets: Tensor | None, dtype: torch.dtype
) -> Tensor:
    members, bags = _members(len(rows), offsets, rows.device)
    values = weight[rows[members]].float()
    if scales is not None:
        values *= scales[rows[members], None]
    return (values if offsets is None else _sum_by(bags, values, len(offsets) - 1)).to(dtype)


def group(rows: Tensor, offsets: Tensor | None, row_limit: int) -> RowGroups:
    members, bags = _members(len(rows), offsets, rows.device)
    ordered, order = rows[members].sort(stable=True)
    distinct, hits = ordered.unique_consecutive(return_counts=True)
    starts = functional.pad(hits.cumsum(0), (1, 0))
    return RowGroups(distinct, starts.int(), bags[order].int(), rows.new_tensor(len(distinct)))


def sum_rows(gradient: RowGradient) -> Tensor:
    groups = gradient.groups
    members, group_of = _members(
        0, groups.starts[: int(groups.count) + 1].long(), groups.rows.device
    )
    return _sum_by(group_of, gradient.values[groups.bags[members]], len(groups.rows))


def _updated(weight: Tensor, state: Tensor | None, step: Tensor, rule: UpdateRule) -> Tensor:
    if state is not None:
        squares = step.square()
        state += squares.mean(1) if rule.name == "rowwise_adagrad" else squares
        root = state.sqrt() + ADAGRAD_EPSILON
        step = step / (root[:, None] if rule.name == "rowwise_adagrad" else root)
    return (1 - rule.lr * rule.weight_decay) * weight - rule.lr * step


def update_rows(
    weight: Tensor, state: Tensor | None, gradient: RowGradient, rule: UpdateRule
) -> None:
    if rule.lr == 0:
        return
    count = int(gradient.groups.count)
    rows = gradient.groups.rows[:count]
    row_state = None if state is None else state[rows]
    updated = _updated(weight[rows].float(), row_state, sum_rows(gradient)[:count], rule)
    if state is not None and row_state is not None:
        state[rows] = row_state
    if weight.dtype == torch.bfloat16:
        rounding_rows = rows if gradient.rounding_rows is None else gradient.rounding_rows[:count]
        nudge = random_bits(rule.key, rounding_rows, weight.shape[1]) & 0xFFFF
        updated = ((updated.view(torch.int32) + nudge.int()) & ~0xFFFF).view(torch.float32)
    weight[rows] = updated.to(weight.dtype)


def update_dense(weight: Tensor, state: Tensor | None, gradient: Tensor, rule: UpdateRule) -> None:
    if rule.lr != 0:
        weight.copy_(_updated(weight, state, gradient, rule))


def cast_parameters(
    weight: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor | None]:
    return weight.to(dtype), None if bias is None else bias.to(dtype)


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool, keep_nan: bool = True
) -> Tensor:
    y = functional.linear(x, *cast_parameters(weight, bias, x.dtype))
    return y.relu_() if relu else y


def linear_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    relu_output: Tensor | None,
    weight_grad: Tensor,
    bias_grad: Tensor | None,
    needs_input_grad: bool,
) -> Tensor | None:
    if relu_output is not None:
        grad = torch.where(relu_output > 0, grad, 0)
    torch.mm(grad.float().T, x.float(), out=weight_grad)
    if bias_grad is not None:
        torch.sum(grad, 0, dtype=torch.float32, out=bias_grad)
    return grad @ weight.to(grad.dtype) if needs_input_grad else None


def _vectors_and_pairs(bottom: Tensor, bags: Tensor, itself: bool) -> tuple[Tensor, Tensor]:
    vectors = torch.cat([bottom[:, None], bags], 1)
    count = vectors.shape[1]
    left, right = torch.tril_indices(count, count, 0 if itself else -1, device=bottom.device)
    return vectors, left * count + right


def interact(bottom: Tensor, bags: Tensor, itself: bool) -> Tensor:
    if not bags.shape[1] and not itself:  # No pairs, which ONNX export cannot index.
        return bottom.clone()
    vectors, pairs = _vectors_and_pairs(bottom, bags, itself)
    return torch.cat([bottom, (vectors @ vectors.mT).flatten(1)[:, pairs]], 1)


def interact_backward(
    grad: Tensor, bottom: Tensor, bags: Tensor, itself: bool
) -> tuple[Tensor, Tensor]:
    vectors, pairs = _vectors_and_pairs(bottom, bags, itself)
    samples, count, dim = vectors.shape
    square = grad.new_zeros(samples, count, count)
    square.flatten(1)[:, pairs] = grad[:, dim:]
    vector_grad = (square + square.mT) @ vectors
    return grad[:, :dim] + vector_grad[:, 0], vector_grad[:, 1:].contiguous()


def attend(
    query: Tensor, keys: Tensor, bias: Tensor, mask: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    scores = scale * ((keys.float() * query.float()[:, None]).sum(2) + bias)
    shares = scores.where(mask, torch.finfo(torch.float32).min).softmax(1) * mask
    return (shares[:, :, None] * keys).sum(1).to(keys.dtype), shares


def attend_backward(
    grad: Tensor,
    query: Tensor,
    keys: Tensor,
    shares: Tensor,
    scale: float,
    keys_grad: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    dots = (keys.float() * grad.float()[:, None]).sum(2)
    scores = scale * shares * (dots - (shares * dots).sum(1, keepdim=True))
    total = shares[:, :, None] * grad[:, None] + scores[:, :, None] * query[:, None]
    keys_grad = total.to(keys.dtype) if keys_grad is None else keys_grad.copy_(total)
    return (scores[:, :, None] * keys).sum(1).to(keys.dtype), keys_grad, scores


def _mix(bits: Tensor) -> Tensor:
    """A 32-bit hash, with the constants of Chris Wellons's lowbias32."""
    bits = bits & _LOW_32
    bits = (bits ^ bits >> 16) * 0x7FEB352D & _LOW_32
    bits = (bits ^ bits >> 15) * 0x846CA68B & _LOW_32
    return bits ^ bits >> 16


def random_bits(key: Tensor, rows: Tensor, columns: int) -> Tensor:
    """32 random bits for each row and column, which depend on nothing but those and `key`."""
    return _mix(_mix(_mix(key) ^ rows)[:, None] + torch.arange(columns, device=rows.device))


def dropout(x: Tensor, rate: float, key: Tensor, first_sample: int) -> Tensor:
    samples = torch.arange(first_sample, first_sample + len(x), device=x.device)
    return torch.where(random_bits(key, samples, x.shape[1]) < int(rate * 2**32), 0, x / (1 - rate))
