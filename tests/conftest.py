import os
import sys
from pathlib import Path

# Two test processes share the cores, so a thread that spins while it waits holds up the other's.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests import runs

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

# Launched workers inherit these paths, and find there what holds them to NCCL's rules.
STRICT = str(Path(__file__).parent / "parallel/strict")
sys.path.insert(0, STRICT)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [STRICT, os.environ.get("PYTHONPATH")]))

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The folder with the reference's recordings (`oracle/`) and public data (`data/`)."""
    if "DLRM_TEST_DATA" not in os.environ:
        pytest.skip("DLRM_TEST_DATA does not name a folder of recordings and public data")
    return Path(os.environ["DLRM_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def log(tmp_path_factory):
    """600 rows: with the small settings, 17 steps an epoch, of which the last is short."""
    return runs.write_clicks(tmp_path_factory.mktemp("log") / "clicks.csv")


@pytest.fixture(scope="session")
def trained(log, tmp_path_factory):
    """A finished run, which tests must leave as it is."""
    return runs.train(log, tmp_path_factory.mktemp("trained") / "run", epochs=6).path
