"""Stock PyTorch with sparse gradients, under DistributedDataParallel on several devices."""

import itertools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

from dlrm.batch import Batch
from dlrm.bench.peers.trainer import Trainer, to_table_major
from dlrm.bench.plan import Mode
from dlrm.bench.system import Work
from dlrm.kernels.interface import ADAGRAD_EPSILON
from dlrm.model.precision import autocast, autocast_dtype
from dlrm.parallel.replica import Replica

Lookup = Callable[[Batch], Sequence[Tensor]]
"""Gives the bags [samples, tables, dim], and then each history's vectors."""


class PyTorch(Trainer):
    """All tables in one matrix, looked up in one call, with a sparse gradient."""

    name = "pytorch"

    def __init__(self, replica: Replica) -> None:
        super().__init__(replica)
        model, world = replica.model, replica.world
        self.spans = model.tables.spans
        self.starts = torch.tensor(
            [span.start for span in self.spans.values()], device=world.device
        )
        matrix = torch.empty(
            sum(t.rows for t in self.shape.tables), model.tables.dim, device=world.device
        )
        self.copy_weights(replica, {name: matrix[span] for name, span in self.spans.items()})
        # DDP expects sparse gradients from modules of this class, and from no others.
        tables = [
            nn.EmbeddingBag.from_pretrained(weight, freeze=False, sparse=True)
            for weight in self.split(matrix)
        ]
        self.weights = [table.weight for table in tables]
        optimizer = model.config.optimizer.table_rule
        self.states = [
            weight.new_zeros(len(weight), weight.shape[1] if optimizer == "adagrad" else 1)
            for weight in self.weights
            if optimizer != "sgd"
        ]
        self.networks: dict[str, Callable[..., Tensor]] = {"eager": self.network}
        if world.device.type == "cuda":
            # Only the network is compiled, since the compiler takes no sparse gradients.
            torch._dynamo.config.recompile_limit = 256
            compiled = torch.compile(self.network, mode="reduce-overhead", dynamic=False)
            self.networks["compiled"] = compiled
        else:
            self.networks["traced"] = _Traced(self.network)
        # NCCL has no sparse all-reduce, so on GPUs DDP gets the network alone.
        self.gathers_sparse_grads = world.size > 1 and dist.get_backend() == "nccl"
        if world.size > 1:
            wrapped = _DDPRoot(
                [self.network] if self.gathers_sparse_grads else [self.network, *tables]
            )
            self.parallel = DistributedDataParallel(
                wrapped,
                init_sync=False,
                gradient_as_bucket_view=True,
                find_unused_parameters=model.config.model.network is not None,
            )

    def variants(self, mode: Mode) -> tuple[str | None, ...]:
        return tuple(name for name in self.networks if (name, mode) != ("traced", "train"))

    def split(self, matrix: Tensor) -> list[Tensor]:
        return [matrix]

    def encode(self, batch: Batch) -> tuple[Batch, Lookup]:
        """The batch as the lookup wants it, and the lookup."""
        starts, weight = self.starts, self.weights[0]
        firsts = [self.spans[sequence.table].start for sequence in self.shape.sequences]
        histories = [ids.clamp(min=0) + n for ids, n in zip(batch.sequences, firsts, strict=True)]
        if batch.offsets is None:
            # One call for all: two would each give a sparse gradient, and adding those is slow.
            parts = [batch.ids + starts, *histories]
            sizes = [part.shape[1] for part in parts]

            def lookup(batch: Batch) -> Sequence[Tensor]:
                vectors = functional.embedding(batch.ids, weight, sparse=True)
                return vectors.split(sizes, 1) if histories else [vectors]

            return replace(batch, ids=torch.cat(parts, 1)), lookup

        def lookup_bags(batch: Batch) -> Sequence[Tensor]:
            assert batch.offsets is not None
            bags = self.pool(weight, batch.ids, batch.offsets)
            vectors = (functional.embedding(rows, weight, sparse=True) for rows in histories)
            return [bags.view(len(batch), len(self.spans), bags.shape[1]), *vectors]

        starts = starts.repeat(len(batch)).repeat_interleave(batch.offsets.diff())
        return replace(batch, ids=batch.ids + starts), lookup_bags

    def pool(self, weight: Tensor, ids: Tensor, offsets: Tensor) -> Tensor:
        pooling = self.config.tables.pooling
        return functional.embedding_bag(
            ids, weight, offsets, mode=pooling, sparse=True, include_last_offset=True
        )

    def work(self, mode: Mode, batch: Batch, variant: str | None = None) -> Work:
        encoded, lookup = self.encode(self.world.share_of(batch))
        network = self.networks[variant or "eager"]

        def forward(batch: Batch) -> Tensor:
            bags, *vectors = lookup(batch)
            histories = zip(vectors, (ids >= 0 for ids in batch.sequences), strict=True)
            return network(batch.dense, bags, *itertools.chain(*histories))

        def logits(batch: Batch) -> Tensor:
            if mode == "train" and self.world.size > 1:
                return self.parallel(lambda: forward(batch))
            return forward(batch)

        return Work(encoded, self.step_function(mode, len(batch), logits))

    @torch.no_grad()
    def update_tables(self) -> None:
        for number, weight in enumerate(self.weights):
            assert weight.grad is not None
            grad, weight.grad = weight.grad, None
            if self.gathers_sparse_grads:
                grad = all_reduce_sparse_mean(grad)
            if not self.states:
                # Twice as fast on a CPU as `add_`, which is what torch's SGD calls.
                weight.index_add_(0, grad._indices()[0], grad._values().mul_(-self.table_lr))
                continue
            grad, state = grad.coalesce(), self.states[number]
            rows, values = grad.indices()[0], grad.values()
            squares = values.square()
            if state.shape[1] == 1:
                squares = squares.mean(1, keepdim=True)
            sums = state.index_select(0, rows).add_(squares)
            state.index_copy_(0, rows, sums)
            steps = values.div_(sums.sqrt_().add_(ADAGRAD_EPSILON))
            weight.index_add_(0, rows, steps.mul_(-self.table_lr))


class PyTorchPerTable(PyTorch):
    """One `embedding_bag` call for each table, as DLRM is usually written."""

    name = "pytorch-per-table"

    def split(self, matrix: Tensor) -> list[Tensor]:
        return [matrix[span] for span in self.spans.values()]

    def encode(self, batch: Batch) -> tuple[Batch, Lookup]:
        encoded, counts = to_table_major(batch, len(self.weights))
        assert encoded.offsets is not None
        lengths = encoded.offsets.diff().view(len(counts), len(batch))

        weights = dict(zip(self.spans, self.weights, strict=True))

        def lookup(batch: Batch) -> Sequence[Tensor]:
            assert batch.offsets is not None
            parts = self.weights, batch.ids.split(counts), batch.offsets
            histories = (
                functional.embedding(ids.clamp(min=0), weights[sequence.table], sparse=True)
                for sequence, ids in zip(self.shape.sequences, batch.sequences, strict=True)
            )
            return [torch.stack(list(map(self.pool, *parts)), 1), *histories]

        return replace(encoded, offsets=functional.pad(lengths.cumsum(1), (1, 0))), lookup


class _Traced:
    """The network for scoring, traced and frozen once for each batch size and precision."""

    def __init__(self, network: nn.Module) -> None:
        self._network = network
        self._frozen: dict[tuple[int, torch.dtype | None], Callable[..., Tensor]] = {}

    def __call__(self, dense: Tensor, *inputs: Tensor) -> Tensor:
        key = len(dense), autocast_dtype(dense)
        if key not in self._frozen:
            with warnings.catch_warnings(action="ignore"):  # Tracing warns of the fixed batch size.
                with autocast(dense, key[1] or torch.float32):  # Cached casts cannot be traced.
                    traced = torch.jit.trace(self._network, (dense, *inputs), check_trace=False)
                self._frozen[key] = torch.jit.freeze(traced)
        with torch.inference_mode(), autocast(dense, torch.float32):  # The trace has the casts.
            return self._frozen[key](dense, *inputs)


class _DDPRoot(nn.Module):
    """The module that DDP wraps: it owns the parameters, and `forward` runs any closure."""

    def __init__(self, wrapped: list[nn.Module]) -> None:
        super().__init__()
        self.wrapped = nn.ModuleList(wrapped)

    def forward(self, compute: Callable[[], Tensor]) -> Tensor:
        return compute()


def all_reduce_sparse_mean(grad: Tensor) -> Tensor:
    """The mean of all ranks' sparse gradients, through dense all-gathers."""
    grad, size = grad.coalesce(), dist.get_world_size()
    rows, values = grad.indices()[0], grad.values() / size
    max_rows = rows.new_tensor(len(rows))
    dist.all_reduce(max_rows, dist.ReduceOp.MAX)
    padding = int(max_rows) - len(rows)
    gathered = []
    for part in functional.pad(rows, (0, padding)), functional.pad(values, (0, 0, 0, padding)):
        gathered.append(part.new_empty(size, *part.shape))
        dist.all_gather(list(gathered[-1]), part)
    indices, values = gathered[0].view(1, -1), gathered[1].flatten(0, 1)
    return torch.sparse_coo_tensor(indices, values, grad.shape, check_invariants=False)
