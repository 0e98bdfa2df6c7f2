import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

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
