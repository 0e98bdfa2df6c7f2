"""Our own training step and scoring path, as `train` and `predict` run them."""

import gc
import itertools
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dlrm.batch import Batch, InputShape
from dlrm.bench.plan import Mode, Plan
from dlrm.bench.system import System, Work
from dlrm.config import Config
from dlrm.errors import DlrmError
from dlrm.inference.scorer import Scorer, quantize
from dlrm.model import DTYPES, Linear, Model, compute_dtype, import_network
from dlrm.parallel.prefetch import prefetch
from dlrm.parallel.replica import Replica
from dlrm.parallel.routing import Routed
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
        self.replica.forget_replays()
        gc.collect()
        if self.sharded:
            self.model.compute_dtype = DTYPES[self.plan.predict_precision]
            return
        del self.replica
        if self.plan.int8:
            quantize(self.model)
        self._scorer = Scorer(self.model, self.plan.predict_precision)

    def work(self, mode: Mode, batch: Batch, variant: str | None = None) -> Work:
        share = self.world.share_of(batch)
        if self.plan.from_host:
            share = share.map(Tensor.cpu)
        if mode == "train":
            return Work(share, self._train)
        unlabelled = replace(share, labels=None, place=None)
        if self.sharded:
            return Work(unlabelled, lambda routed: self.replica.score_routed(routed).sigmoid())
        return Work(unlabelled, self._scorer)

    def feed(self, mode: Mode, batches: Sequence[Batch]) -> Iterable[Any]:
        if mode == "predict" and not self.sharded:
            return prefetch(batches, self.world.device) if self.plan.from_host else batches
        # The pipeline is full from the first step to the last, as it is in training.
        routes = self.replica.routed(itertools.cycle(batches), training=mode == "train")
        next(routes)
        return itertools.islice(routes, len(batches))

    def _train(self, routed: Routed) -> Tensor:
        self.step(routed, next(self._numbers))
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
            routed = self.replica.route_now(batch, training=False)
            self.replica.fetch_rows(routed)
            self.replica.logits(routed.batch)  # A replay would skip the hooks.
        return float(torch.cat(zeros).float().mean()) if zeros else None
