import pytest

from dlrm.config import OptimizerConfig
from dlrm.optim import rate_factor


def test_the_rate_warms_up_holds_and_decays_quadratically():
    config = OptimizerConfig(warmup_steps=4, decay_start=6, decay_steps=4)
    expected = [0.25, 0.5, 0.75, 1, 1, 1, 1, 9 / 16, 4 / 16, 1 / 16, 0, 0]
    assert [rate_factor(config, step) for step in range(12)] == pytest.approx(expected, abs=1e-6)
