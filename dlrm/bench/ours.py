"""Our own training step and scoring path, as `train` and `predict` run them."""

import gc
import itertools
from contextlib import ExitStack

import torch
from torch import Tensor

from dlrm.batch import Batch, InputShape
from dlrm.bench.plan import Mode, Plan
from dlrm.bench.system import System, Work
from dlrm.config import Config
from dlrm.errors import DlrmError
from dlrm.inference.scorer import Scorer, quantize
from dlrm.model import DTYPES, Linear, Model, compute_dtype, import_network
from dlrm.parallel.replica import Replica
from dlrm.parallel.world import World
from dlrm.training.step import Step


class Ours(System):
    name = "dlrm"

    def __init__(
        self, shape: InputShape, config: Config, plan: Plan, world: World, sharded: bool
    ) -> None:
        if sharded and plan.int8:
            raise DlrmError("sharded tables cannot be quantized: set tables.placement=replicated")
        self.plan, self.world, self.sharded = plan, world, sharded
        self.model = Model(shape, config, import_network(plan.model))
        self.model.compute_dtype = compute_dtype(
            config.training.precision, config.kernels, world.device
        )
        self.replica = Replica(self.model, world, sharded)
        self.step = Step(self.replica)
        self.step.initialize(batch_size=max(plan.batch_sizes))
        self._numbers = itertools.count()

    def start_scoring(self) -> None:
        """Ends training, and lets go of what only training needs."""
        del self.step
        gc.collect()
        if self.sharded:
            return
        del self.replica
        if self.plan.int8:
            quantize(self.model)
        self._scorer = Scorer(self.model, self.plan.predict_precision)

    def work(self, mode: Mode, batch: Batch, variant: str | None = None) -> Work:
        if mode == "train":
            return Work(batch, self._train)
        unlabelled = Batch(batch.dense, batch.ids, batch.offsets)
        if self.sharded:
            dtype = DTYPES[self.plan.predict_precision]
            return Work(unlabelled, lambda batch: self.replica.score(batch, dtype).sigmoid_())
        return Work(own_share(unlabelled, self.world), self._scorer)

    def _train(self, batch: Batch) -> Tensor:
        self.step(batch, next(self._numbers))
        return self.replica.flat.loss

    def check_finite(self) -> None:
        if not self.step.finite:
            raise DlrmError(
                "training diverged, and a frozen model's timings mean nothing: lower optimizer.lr"
            )

    @torch.no_grad()
    def zero_share(self, batch: Batch) -> float | None:
        """The share of fused ReLU outputs that are zero, on which a kernel's speed may depend."""
        zeros: list[Tensor] = []
        with ExitStack() as hooks:
            for layer in self.model.modules():
                if isinstance(layer, Linear) and layer.relu:
                    hook = layer.register_forward_hook(
                        lambda *call: zeros.append(call[2].flatten() == 0)
                    )
                    hooks.enter_context(hook)
            self.replica.score(batch)
        return float(torch.cat(zeros).float().mean()) if zeros else None


def own_share(batch: Batch, world: World) -> Batch:
    """This device's samples, with none of the others' ids."""
    return batch[world.local_slice(len(batch))].trimmed()
