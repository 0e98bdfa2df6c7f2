import itertools

import pytest
import torch

from dlrm.batch import InputShape, TableShape
from dlrm.bench.synthetic import SyntheticBatches
from dlrm.config import load_config
from dlrm.errors import DlrmError
from dlrm.inference.scorer import quantize
from dlrm.memory import MemoryReport, report
from dlrm.memory.sizes import stated_shape
from dlrm.model import DLRM, Model
from dlrm.parallel.replica import Replica
from dlrm.parallel.world import World
from dlrm.training.step import Step

SHAPE = InputShape(5, (TableShape("user", 1001), TableShape("no: 'é'", 7, 2.5)))
SHAPES = [SHAPE, InputShape(0, SHAPE.tables[:1]), InputShape(3, ())]
VARIANTS = [
    {"optimizer.name": "sgd"},
    {"optimizer.name": "adagrad", "model.interaction": "cat", "tables.dtype": "bf16"},
    {"optimizer.name": "rowwise_adagrad", "model.interaction": "cross", "model.dropout": 0.2},
    {"model.itself": True, "model.bottom": [], "model.top": [], "training.precision": "bf16"},
]


def configured(overrides=None):
    return load_config(
        "configs/bench/kaggle.yaml", {"kernels": "reference", "device": "cpu"} | (overrides or {})
    )


def summed(found, mode, field):
    return sum(getattr(getattr(layer, mode), field) for layer in found.layers)


@pytest.mark.parametrize(("shape", "variant"), list(itertools.product(SHAPES, VARIANTS)))
def test_json_and_yaml_load_back_to_an_equal_report(shape, variant):
    found = report(shape, configured(variant), devices=2)
    assert MemoryReport.from_json(found.to_json()) == found
    assert MemoryReport.from_yaml(found.to_yaml()) == found
    assert all(layer.name in found.to_table() for layer in found.layers if "cpu_0" in layer.name)


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("variant", VARIANTS)
def test_fixed_bytes_are_those_that_a_device_really_allocates(variant, sharded):
    placement = "sharded" if sharded else "replicated"
    config = configured(variant | {"tables.placement": placement, "tables.shard_above_rows": 7})
    world = World(torch.device("cpu"), rank=2, size=3)
    replica = Replica(Model(SHAPE, config), world, sharded)
    optimizer = Step(replica).optimizer
    found = report(SHAPE, config, devices=3)
    layers = {layer.name: layer.training for layer in found.layers}

    for name, layer in replica.layers.items():
        if name != "cpu_2/tables" and (own := list(layer.parameters(recurse=False))):
            assert layers[name].parameters == layers[name].gradients == sum(p.nbytes for p in own)
    tables = [layers[f"cpu_2/tables/{table.name}"] for table in SHAPE.tables]
    assert sum(table.parameters for table in tables) == replica.model.tables.weight.nbytes
    state = sum(part.nbytes for part in optimizer.table_states[0].values())
    assert sum(table.optimizer_state for table in tables) == state
    assert bool(layers["cpu_2/top/fc1"].optimizer_state) == bool(optimizer.dense_state)


@pytest.mark.parametrize("variant", VARIANTS[:3])
def test_activations_are_those_that_autograd_really_keeps(variant):
    config = configured(variant)
    model, batch = DLRM(SHAPE, config), SyntheticBatches(SHAPE, torch.device("cpu"), 0).draw(64)
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        logits = model(batch.dense, batch.ids, batch.offsets)
    for given in *model.parameters(), batch.dense:
        kept.pop(given.untyped_storage().data_ptr(), None)
    expected = summed(report(SHAPE, config), "training", "activations_per_sample")
    assert sum(kept.values()) / len(logits) == pytest.approx(expected, rel=0.03)


def test_int8_inference_holds_what_quantizing_leaves():
    model = DLRM(SHAPE, configured())
    quantize(model)
    held = sum(p.nbytes for p in model.parameters()) + model.tables.scales.nbytes
    assert report(SHAPE, configured(), int8=True).inference.fixed_bytes == held


@pytest.mark.parametrize("mode", ["training", "inference"])
@pytest.mark.parametrize("devices", [1, 3])
def test_the_largest_batch_fits_and_one_more_sample_does_not(mode, devices):
    def totals(batch):
        config = configured({"tables.placement": "replicated"})
        return getattr(report(SHAPE, config, devices, batch, 10**8), mode)

    largest = totals(1).largest_batch
    assert totals(largest).total_bytes <= 10**8 < totals(largest + 1).total_bytes
    at_12 = totals(12)
    assert at_12.total_bytes == at_12.fixed_bytes + 12 // devices * at_12.bytes_per_sample


def test_full_mlperf_tables_are_sharded_on_gpus_that_cannot_hold_them():
    config = load_config("configs/bench/mlperf-full.yaml", {"device": "cuda"})
    one, eight = (report(stated_shape(config), config, n, None, 80 * 10**9) for n in (1, 8))
    assert (one.placement, one.training.largest_batch) == ("replicated", 0)
    assert eight.placement == "sharded"
    assert 12e9 < eight.total_bytes < 15e9
    assert eight.layers[-1].name.startswith("gpu_7/")


def test_the_largest_table_is_reported_without_allocating_and_a_larger_one_is_refused():
    found = report(InputShape(1, (TableShape("big", 2**31 - 1),)), configured({"model.dim": 1024}))
    assert found.layers[1].training.parameters == (2**31 - 1) * 4096
    with pytest.raises(DlrmError, match="table big has 2,147,483,648 rows"):
        report(InputShape(1, (TableShape("big", 2**31),)), configured())
