"""TorchRec with table-wise sharding, and the optimizer fused into the backward pass."""

import itertools
import logging
import os
import warnings
from unittest import mock

import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, table_wise
from torchrec.distributed.types import ShardingPlan

from dlrm.batch import Batch
from dlrm.bench.peers.trainer import Trainer, to_table_major
from dlrm.bench.plan import Mode
from dlrm.bench.system import UnsupportedError, Work
from dlrm.kernels.interface import ADAGRAD_EPSILON
from dlrm.parallel.replica import Replica

# Silences warnings about two deprecated torch interfaces that TorchRec calls.
warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
logging.getLogger("torch.fx._symbolic_trace").setLevel(logging.ERROR)

_OPTIMIZERS = {
    "sgd": EmbOptimType.EXACT_SGD,
    "adagrad": EmbOptimType.EXACT_ADAGRAD,
    "rowwise_adagrad": EmbOptimType.EXACT_ROWWISE_ADAGRAD,
}


class _Model(nn.Module):
    def __init__(
        self, tables: nn.Module, network: torch.nn.Module, keys: list[str], dim: int
    ) -> None:
        super().__init__()
        self.tables, self.network, self.keys, self.dim = tables, network, keys, dim
        self._order: Tensor | None = None

    def forward(self, dense: Tensor, features: KeyedJaggedTensor) -> Tensor:
        pooled = self.tables(features)
        bags, keys = pooled.values().unflatten(1, (len(self.keys), -1)), pooled.keys()
        if keys != self.keys:  # They arrive grouped by the rank that holds them.
            if self._order is None:
                self._order = torch.tensor(list(map(keys.index, self.keys)), device=bags.device)
            bags = bags.index_select(1, self._order)
        return self.network(dense, bags[:, :, : self.dim])


class TorchRec(Trainer):
    name = "torchrec"

    def __init__(self, replica: Replica) -> None:
        if replica.model.shape.sequences:
            raise UnsupportedError("its peer here has no histories")
        super().__init__(replica)
        model, world = replica.model, replica.world
        shapes, dim, config = model.shape.tables, model.tables.dim, model.config
        # TorchRec needs a process group even for one device.
        self._owns_group = not dist.is_initialized()
        if self._owns_group:
            backend = "nccl" if world.device.type == "cuda" else "gloo"
            # Only meanwhile: a later job on several hosts would inherit it.
            with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
                dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        self.keys = [f"table{number}" for number in range(len(shapes))]
        configs = [
            EmbeddingBagConfig(
                name=key,
                feature_names=[key],
                num_embeddings=table.rows,
                embedding_dim=dim + -dim % 4,  # FBGEMM takes only multiples of 4.
                pooling=PoolingType[config.tables.pooling.upper()],
                init_fn=torch.nn.init.zeros_,
            )
            for key, table in zip(self.keys, shapes, strict=True)
        ]
        tables = EmbeddingBagCollection(configs, device=torch.device("meta"))
        sharder = EmbeddingBagCollectionSharder(
            fused_params={
                "optimizer": _OPTIMIZERS[config.optimizer.table_rule],
                "learning_rate": self.table_lr,
                "eps": ADAGRAD_EPSILON,
            }
        )
        # Tables go to ranks by size in snake order, which balances lookups and memory.
        ranks = itertools.cycle([*range(world.size), *reversed(range(world.size))])
        by_size = sorted(configs, key=lambda table: -table.num_embeddings)
        owners = {table.name: rank for table, rank in zip(by_size, ranks, strict=False)}
        plan = construct_module_sharding_plan(
            tables,
            {key: table_wise(owners[key], compute_kernel="fused") for key in self.keys},
            sharder,
            world.local_size,
            world.size,
            world.device.type,
        )
        self.parallel = DistributedModelParallel(
            _Model(tables, self.network, self.keys, dim),
            device=world.device,
            plan=ShardingPlan({"tables": plan}),
            sharders=[sharder],
            init_data_parallel=world.size > 1,
        )
        state = self.parallel.state_dict()
        self.copy_weights(
            replica,
            {
                table.name: shard.tensor[:, :dim]
                for key, table in zip(self.keys, shapes, strict=True)
                for shard in state[f"tables.embedding_bags.{key}.weight"].local_shards()
            },
        )

    def work(self, mode: Mode, batch: Batch, variant: str | None = None) -> Work:
        if len(batch) < self.world.size:
            raise UnsupportedError("some device would get no sample")
        encoded, counts = to_table_major(self.world.share_of(batch), len(self.keys))
        assert encoded.offsets is not None
        # Metadata that a data loader would precompute, so it is not timed.
        precomputed = {
            "lengths": encoded.offsets.diff(),
            "stride": len(encoded),
            "length_per_key": counts,
            "offset_per_key": [0, *itertools.accumulate(counts)],
            "index_per_key": {key: number for number, key in enumerate(self.keys)},
        }

        def logits(batch: Batch) -> Tensor:
            features = KeyedJaggedTensor(self.keys, batch.ids, offsets=batch.offsets, **precomputed)
            return self.parallel(batch.dense, features)

        return Work(encoded, self.step_function(mode, len(batch), logits))

    def close(self) -> None:
        if self._owns_group:
            dist.destroy_process_group()
