import pytest
import torch

from dlrm.parallel.launch import launch
from tests.oracle import RECORDINGS, replay_all


def assert_reproduced(shared, cases, devices, device):
    job = {"folder": str(shared / "oracle"), "cases": cases}
    results = launch(replay_all, job, devices, device)
    assert len(results) == len(RECORDINGS) * len(cases)
    for name, result in results.items():
        assert result["error"] < 1e-5, name
        assert result["identical"], name


@pytest.mark.parametrize("devices", [1, 2, 3])
@pytest.mark.parametrize("kernels", ["reference", "numba", "triton"])
def test_recordings_are_reproduced(shared, kernels, devices):
    gpus = torch.cuda.device_count() if kernels == "triton" else 0
    if 0 < gpus < devices:
        pytest.skip(f"needs {devices} GPUs")
    cases = {"replicated": {"kernels": kernels}}
    if devices > 1:
        sharded = {"tables.placement": "sharded", "tables.shard_above_rows": 5}
        cases["sharded"] = cases["replicated"] | sharded
    assert_reproduced(shared, cases, devices, "cuda" if gpus else "cpu")
