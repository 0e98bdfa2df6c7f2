import pytest
import torch

from dlrm.batch import Batch, InputShape, TableShape
from dlrm.config import load_config
from dlrm.errors import DlrmError
from dlrm.kernels.cpu.recording import CpuRecorder
from dlrm.model import DLRM, DTYPES, Model
from dlrm.parallel.graphs import WARM_UP_CALLS, Replayer
from dlrm.parallel.replica import Replica
from dlrm.parallel.world import World
from dlrm.training.step import Step

SHAPE = InputShape(3, (TableShape("a", 50), TableShape("b", 7)))
VARIANTS = [
    {},
    {"model.interaction": "cross", "model.dropout": 0.3, "optimizer.warmup_steps": 9},
    {"model.interaction": "cat", "model.loss": "mse", "tables.pooling": "mean"},
    {"tables.dtype": "bf16", "optimizer.name": "rowwise_adagrad"},
    {"training.precision": "bf16", "model.dropout": 0.3},
]


def draw(ragged, samples=20):
    dense, labels, weights = (
        torch.rand(samples, 3),
        torch.rand(samples).round(),
        torch.rand(samples),
    )
    if not ragged:
        return Batch(dense, torch.randint(7, (samples, 2)).int(), None, labels)
    offsets = torch.randint(4, (2 * samples + 1,)).cumsum(0)
    return Batch(dense, torch.randint(7, (int(offsets[-1]),)).int(), offsets, labels, weights)


def replayer(function):
    return Replayer(function, World(torch.device("cpu")), CpuRecorder())


def new_step(variant):
    model = Model(SHAPE, load_config(overrides=variant))
    model.compute_dtype = DTYPES[variant.get("training.precision", "fp32")]
    step = Step(Replica(model, World(torch.device("cpu"))))
    torch.manual_seed(0)
    for weights in step.replica.flat.weights, model.tables.weight:
        weights.normal_(std=0.1)
    return step


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("variant", VARIANTS)
def test_replayed_training_gives_the_bits_of_eager_training(variant, ragged):
    torch.manual_seed(0)
    eager, recorded = new_step(variant | {"replay": False}), new_step(variant)
    replay = replayer(recorded._train)
    for number in range(WARM_UP_CALLS + 4):
        batch = draw(ragged)
        eager(batch, number)
        recorded.set_number(number)
        replay(batch)
    assert replay.captures
    assert torch.equal(recorded.replica.flat.weights, eager.replica.flat.weights)
    assert torch.equal(recorded.model.tables.weight, eager.model.tables.weight)
    assert recorded.loss_sum == eager.loss_sum


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_replay_refuses_a_bad_id_and_scores_the_next_batch(mode):
    torch.manual_seed(0)
    model = DLRM(SHAPE, load_config()).eval()
    replay = replayer(lambda batch: model(batch.dense, batch.ids))
    with mode():
        for _ in range(WARM_UP_CALLS + 1):
            replay(draw(False))
        bad, good = draw(False), draw(False)
        bad.ids[3, 1] = 7
        with pytest.raises(IndexError):
            replay(bad)
        assert torch.equal(replay(good), model(good.dense, good.ids))


def test_reading_a_value_back_is_refused_and_ends_the_recording():
    model = DLRM(SHAPE, load_config()).eval()
    batch = draw(False)
    replay = replayer(lambda batch: model(batch.dense, batch.ids).sum().item())
    expected = [replay(batch) for _ in range(WARM_UP_CALLS)]
    with pytest.raises(DlrmError, match="cannot be replayed"):
        replay(batch)
    assert model(batch.dense, batch.ids).sum().item() == expected[0]
