"""The real step runs on meta tensors, and each launch in it is compiled for a GPU but not started.

That takes a process of its own, since in this one Triton may be interpreting.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from dlrm.batch import Batch
from dlrm.config import load_config
from dlrm.memory.sizes import stated_shape
from dlrm.model import Model
from dlrm.parallel.replica import Replica
from dlrm.parallel.world import World
from dlrm.training.step import Step

triton = pytest.importorskip("triton")

ROOT = Path(__file__).parents[2]
META = torch.device("meta")
WORKLOADS = ["kaggle", "terabyte", "mlperf-small", "bags", "mlperf", "ranking"]
OTHER_SETTINGS = {
    "optimizer.name": "adagrad",
    "tables.dtype": "bf16",
    "model.dropout": 0.1,
    "model.itself": True,
    "model.dim": 83,
    "model.bottom": [],
    "model.top": [83],
    "inputs.table_rows": [1000] * 40,
}
ONES = {
    "inputs.dense": 1,
    "inputs.table_rows": [1],
    "model.dim": 1,
    "model.bottom": [],
    "model.top": [1],
    "model.dropout": 0.5,
}


def run_step(workload, overrides, dtype=torch.bfloat16, samples=65_536):
    config = load_config(ROOT / f"configs/bench/{workload}.yaml", overrides | {"kernels": "triton"})
    inputs, model = config.inputs, Model(stated_shape(config), config)
    model.compute_dtype = dtype
    step = Step(Replica(model, World(META)))
    with META:
        ids, offsets = torch.empty(samples, len(inputs.table_rows), dtype=torch.int32), None
        if inputs.ids_per_bag > 1:
            offsets = torch.empty(ids.numel() + 1, dtype=torch.int64)
            ids = ids.new_empty(ids.numel() * inputs.ids_per_bag)
        dense, labels = torch.empty(samples, inputs.dense), torch.empty(samples, model.spec.outputs)
        sequences = tuple(ids.new_empty(samples, own.length) for own in model.shape.sequences)
        batch = Batch(dense, ids, offsets, labels.squeeze(1), sequences=sequences)
    step(batch, 0)
    step.replica.score(batch)
    return step, batch


def run_everything(capability):
    from dlrm.kernels import RowGradient, gpu

    if capability not in (80, 90):  # Every kernel still, but at one workload's sizes.
        dtype = torch.bfloat16 if capability > 80 else torch.float32
        run_step("ranking", {}, dtype)
        step, batch = run_step("kaggle", {"inputs.ids_per_bag": 2, "model.dropout": 0.1}, dtype)
        rows = gpu.locate(batch.ids, None, step.model.tables.starts)
        gpu.sum_rows(RowGradient(gpu.group(rows, None, 9), batch.dense))
        return
    for workload in WORKLOADS:
        # With fp32 gradients, the row update is also the one that follows an all-reduce.
        for dtype in torch.bfloat16, torch.float32:
            for optimizer in "sgd", "rowwise_adagrad":
                step, batch = run_step(workload, {"optimizer.name": optimizer}, dtype)
        # What only several devices and int8 tables launch.
        weight, starts = step.model.tables.weight, step.model.tables.starts
        rows = gpu.locate(batch.ids, batch.offsets, starts)
        scales = weight.new_empty(len(weight))
        bags = gpu.lookup(weight.to(torch.int8), scales, rows, batch.offsets, torch.bfloat16)
        gpu.sum_rows(RowGradient(gpu.group(rows, batch.offsets, len(weight)), bags))
    run_step("kaggle", OTHER_SETTINGS)
    run_step("ranking", {"data.max_length": 1024, "model.dim": 83, "model.members": 2}, samples=512)
    run_step("ranking", {"data.max_length": 1, "model.dim": 1}, samples=1)
    # Triton turns an argument of 1 into a constant, which not all code can take.
    run_step("kaggle", ONES, samples=1)
    run_step("kaggle", ONES | {"inputs.ids_per_bag": 2}, samples=1)


def compile_everything(capability):
    """Each distinct binary that the launchers ask for."""
    from triton.backends.compiler import GPUTarget

    class AbsentGpu:
        def get_current_device(self):
            return 0

        def get_current_stream(self, device):
            return 0

        def get_current_target(self):
            return GPUTarget("cuda", capability, 32)

    binaries = {}

    def compile_only(kernel, grid):
        def start(*arguments, **options):
            binary = kernel.warmup(*arguments, grid=grid, **options)
            binaries[binary.hash] = binary

        return start

    triton.runtime.driver.set_active(AbsentGpu())
    triton.JITFunction.__getitem__ = compile_only
    run_everything(capability)
    return list(binaries.values())


def describe(binary):
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(binary.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = subprocess.check_output(command, text=True)
    used = {name: int(size) for name, size in re.findall(r"(\w+):(\d+)", usage)}
    return {
        "name": binary.name,
        "types": list(binary.src.signature.values()),
        "spilled": used["STACK"] + used["LOCAL"],
        "registers": used["REG"],
        "shared": binary.metadata.shared,
        "instructions": sorted(set(re.findall(r"\b(?:mma|atom|red)\.[\w.]+", binary.asm["ptx"]))),
    }


@pytest.fixture(scope="module", params=[75, 80, 89, 90, 120], ids="sm_{}".format)
def binaries(request):
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    command = [sys.executable, "-P", __file__, str(request.param)]
    return json.loads(subprocess.check_output(command, env=environment))


def test_every_kernel_compiles_without_spills(binaries):
    sources = "".join(path.read_text() for path in ROOT.glob("dlrm/kernels/gpu/*.py"))
    kernels = set(re.findall(r"(?:launch|_launch_per_group)\((_\w+)", sources))
    if not any("*bf16" in binary["types"] for binary in binaries):
        kernels.remove("_cast_and_pad")
    assert {binary["name"] for binary in binaries} == kernels
    assert [binary for binary in binaries if binary["spilled"]] == []
    assert max(binary["shared"] for binary in binaries) <= 48 * 1024


def test_only_the_bf16_interaction_uses_tensor_cores_and_nothing_is_atomic(binaries):
    for binary in binaries:
        expected = []
        if binary["name"].startswith("_interact") and binary["types"][0] == "*bf16":
            expected = ["mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"]
        assert binary["instructions"] == expected, binary


if __name__ == "__main__":
    print(json.dumps([describe(binary) for binary in compile_everything(int(sys.argv[1]))]))
