"""What every kernel set provides.

All tables lie end to end in one matrix. An *id* counts within its table and a *row* within that
matrix. Bag `b` holds `rows[offsets[b]:offsets[b + 1]]`, or just `rows[b]` where `offsets` is None.
Offsets need not start at 0 or reach the end of `rows`: what lies outside them is padding.

Any dimension may be empty. Sums are taken in fp32, and the same call gives the same bits.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple, Protocol

from dlrm.config import KernelRule

if TYPE_CHECKING:  # Preparing data uses this package too, and should not wait for torch.
    import torch
    from torch import Tensor

ADAGRAD_EPSILON = 1e-10


class RowGroups(NamedTuple):
    """The distinct rows of some bags: row `rows[i]` is in bags `bags[starts[i]:starts[i + 1]]`.

    Only the first `count` groups are real. A GPU pads the rest, so that no shape depends on data.
    The kernels that sum gradients also take groups that are empty.
    """

    rows: Tensor
    """int64 [groups], ascending."""
    starts: Tensor
    """int32 [groups + 1]."""
    bags: Tensor
    """int32 [ids], ascending within a group, and repeated where a bag repeats the row."""
    count: Tensor  # type: ignore[assignment]
    """int64 scalar."""


class RowGradient(NamedTuple):
    """A sparse gradient: each group's row gets the sum of its bags' `values`."""

    groups: RowGroups
    values: Tensor
    """[bags, dim]: the bags' gradients."""
    rounding_rows: Tensor | None = None
    """int64 [groups]: the rows that key stochastic rounding, where they are not `groups.rows`."""


class UpdateRule(NamedTuple):
    """`w = (1 - lr * weight_decay) * w - lr * step`, where `step` is `g` for SGD.

    For Adagrad, `state += g * g` and `step = g / (sqrt(state) + ADAGRAD_EPSILON)`. Row-wise Adagrad
    keeps one `state` per row and adds the mean of `g * g`.
    """

    name: KernelRule
    lr: Tensor
    """float32 scalar, on the device. At 0 nothing is written, whatever the gradient holds."""
    weight_decay: float
    key: Tensor
    """int64 scalar, on the device, that keys this step's stochastic rounding."""


class Kernels(Protocol):
    def locate(self, ids: Tensor, offsets: Tensor | None, table_starts: Tensor) -> Tensor:
        """The int64 row of each id, flat. Bag `b` belongs to table `b % tables`.

        `ids` is int32 or int64, and `table_starts` int64 [tables + 1]. This is the guard for all
        other kernels: an id outside its table, or offsets that fall or leave `ids`, raise
        IndexError (on a GPU, a device-side assertion). The rows of padding are unspecified.
        """

    def lookup(
        self,
        weight: Tensor,
        scales: Tensor | None,
        rows: Tensor,
        offsets: Tensor | None,
        dtype: torch.dtype,
    ) -> Tensor:
        """The sum of each bag's rows, as `dtype` [bags, dim].

        `weight` is fp32, bf16, or int8 with one fp32 scale per row.
        """

    def group(self, rows: Tensor, offsets: Tensor | None, row_limit: int) -> RowGroups:
        """The bags grouped by row. Every row is below `row_limit`."""

    def sum_rows(self, gradient: RowGradient) -> Tensor:
        """Each group's summed gradient, as fp32 [groups, dim]. Padding is unspecified."""

    def update_rows(
        self, weight: Tensor, state: Tensor | None, gradient: RowGradient, rule: UpdateRule
    ) -> None:
        """Sums each row's gradient and applies `rule` to that row once, in place.

        `state` is fp32 [rows, dim] or [rows]. A bf16 weight is rounded by adding the low 16 bits of
        `random_bits(rule.key, row, column)` to the fp32 result's bits and cutting those off.
        """

    def update_dense(
        self, weight: Tensor, state: Tensor | None, gradient: Tensor, rule: UpdateRule
    ) -> None:
        """Applies `rule`, SGD or Adagrad, to a flat fp32 vector in place."""

    def cast_parameters(
        self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor | None]:
        """A layer's fp32 parameters as its products in `dtype` read them, to be used repeatedly."""

    def linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool, keep_nan: bool = True
    ) -> Tensor:
        """`x @ weight.T + bias`, then ReLU if asked, in `x`'s dtype. Parameters are fp32, or cast.

        Without `keep_nan`, ReLU may turn NaN into 0.
        """

    def linear_backward(
        self,
        grad: Tensor,
        x: Tensor,
        weight: Tensor,
        relu_output: Tensor | None,
        weight_grad: Tensor,
        bias_grad: Tensor | None,
        needs_input_grad: bool,
    ) -> Tensor | None:
        """Overwrites `weight_grad` and `bias_grad`, and returns `x`'s gradient if it is needed."""

    def interact(self, bottom: Tensor, bags: Tensor, itself: bool) -> Tensor:
        """`bottom` [samples, dim], then its and `bags`' [samples, tables, dim] dot products.

        With `bottom` as vector 0, the pairs run (1,0), (2,0), (2,1)..., or with `itself`
        (0,0), (1,0), (1,1), (2,0)...
        """

    def interact_backward(
        self, grad: Tensor, bottom: Tensor, bags: Tensor, itself: bool
    ) -> tuple[Tensor, Tensor]:
        """The gradients of `bottom` and of `bags`, each contiguous."""

    def attend(
        self, query: Tensor, keys: Tensor, bias: Tensor, mask: Tensor, scale: float
    ) -> tuple[Tensor, Tensor]:
        """The sum of `keys` [samples, length, dim] by their shares, and those, in fp32.

        The shares are the softmax of `scale * (keys @ query + bias)` over the positions in `mask`,
        and 0 elsewhere. `query` is [samples, dim], and `bias` fp32 [length].
        """

    def attend_backward(
        self,
        grad: Tensor,
        query: Tensor,
        keys: Tensor,
        shares: Tensor,
        scale: float,
        keys_grad: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of `query` and of `keys`, and each sample's fp32 one of `bias`.

        The second is written to `keys_grad`, which is contiguous, if that is given.
        """

    def dropout(self, x: Tensor, rate: float, key: Tensor, first_sample: int) -> Tensor:
        """`x / (1 - rate)`, but 0 where `random_bits(key, sample, column) < int(rate * 2**32)`."""
