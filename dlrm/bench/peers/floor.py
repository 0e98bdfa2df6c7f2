"""The step's dense matrix products and nothing else."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from dlrm.batch import Batch
from dlrm.bench.plan import Mode
from dlrm.bench.system import System, UnsupportedError, Work
from dlrm.model import Linear
from dlrm.parallel.graphs import replayed
from dlrm.parallel.replica import Replica

Matmul = tuple[Tensor, Tensor, Tensor]
"""The `left`, `right` and `out` of one `torch.mm`."""


class Floor(System):
    """Each layer's forward matmul, and in training its backward ones, into preallocated outputs."""

    name = "floor"

    def __init__(self, replica: Replica) -> None:
        if replica.model.config.model.network:
            raise UnsupportedError("it knows only the built-in network's products")
        self.world, self.kernels = replica.world, replica.kernels
        self.sizes = [
            (layer.inputs, layer.outputs, name.endswith(("bottom/fc1", "wide")))
            for name, layer in replica.model.named_layers().items()
            if isinstance(layer, Linear)
        ]
        self._runner = functools.lru_cache(maxsize=1)(self._build_runner)

    def work(self, mode: Mode, batch: Batch, variant: str | None = None) -> Work:
        share = self.world.local_slice(len(batch))
        nothing = Batch(batch.dense[:0], batch.ids[:0])
        return Work(nothing, self._runner(mode, share.stop - share.start, self.dtype))

    def products(self, mode: Mode, samples: int, dtype: torch.dtype) -> list[Matmul]:
        device = self.world.device
        matrix = functools.partial(torch.randn, dtype=dtype, device=device)
        forward: list[Matmul] = []
        backward: list[Matmul] = []
        for inputs, outputs, reads_data in self.sizes:
            # As wide as the kernels pad it: cuBLAS is far slower on rows that are not aligned.
            no_rows = torch.empty(0, inputs, device=device)
            inputs = self.kernels.cast_parameters(no_rows, None, dtype)[0].shape[1]
            x, y = matrix(samples, inputs), matrix(samples, outputs)
            weight = matrix(outputs, inputs)
            if mode == "train":
                if not reads_data:  # Data needs no gradient.
                    backward.append((y, weight, torch.empty_like(x)))
                backward.append((y.T, x, torch.empty_like(weight)))
            forward.append((x, weight.T, y))
        return forward + backward[::-1]

    def _build_runner(
        self, mode: Mode, samples: int, dtype: torch.dtype
    ) -> Callable[[Batch], Tensor]:
        products = self.products(mode, samples, dtype)

        def run(_: Batch) -> Tensor:
            for left, right, out in products:
                torch.mm(left, right, out=out)
            return out

        return replayed(run, self.world) if self.world.device.type == "cuda" else run
