"""Our own training step and scoring path, as `train` and `predict` run them."""

import gc
import itertools

import torch
from torch import Tensor, nn

from dlrm.batch import Batch, InputShape
from dlrm.bench.plan import Mode, Plan
from dlrm.bench.system import System, Work
from dlrm.config import Config
from dlrm.errors import DlrmError
from dlrm.inference.scorer import Scorer, quantize
from dlrm.model import DLRM, DTYPES, Linear
from dlrm.parallel.replica import Replica
from dlrm.parallel.world import World
from dlrm.training.precision import compute_dtype
from dlrm.training.step import Step


class Ours(System):
    name = "dlrm"

    def __init__(
        self, shape: InputShape, config: Config, plan: Plan, world: World, sharded: bool
    ) -> None:
        if sharded and plan.int8:
            raise DlrmError("sharded tables cannot be quantized: set tables.placement=replicated")
        self.plan, self.world, self.sharded = plan, world, sharded
        self.model = DLRM.unallocated(shape, config)
        self.model.compute_dtype = compute_dtype(config, world.device)
        self.replica = Replica(self.model, world, sharded)
        self.step = Step(self.replica)
        self.step.initialize(click_rate=0.5, batch_size=max(plan.batch_sizes))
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
        return self.replica.loss

    def check_finite(self) -> None:
        if not self.step.finite:
            raise DlrmError(
                "training diverged, and a frozen model's timings mean nothing: lower optimizer.lr"
            )

    @torch.no_grad()
    def zero_share(self, batch: Batch) -> float:
        """The share of ReLU outputs that are zero, on which a kernel's speed may depend."""
        inputs: dict[nn.Module, Tensor] = {}
        hooks = [
            mlp.register_forward_pre_hook(lambda mlp, given: inputs.update({mlp: given[0]}))
            for mlp in (self.model.bottom, self.model.top)
        ]
        self.replica.score(batch)
        for hook in hooks:
            hook.remove()
        zeros = []
        for mlp, x in inputs.items():
            for layer in mlp.children():
                if isinstance(layer, Linear) and layer.relu:
                    x = layer(x)
                    zeros.append(x.flatten() == 0)
        return float(torch.cat(zeros).float().mean())


def own_share(batch: Batch, world: World) -> Batch:
    """This device's samples, with none of the others' ids."""
    return batch[world.share(len(batch))].trimmed()
