import numpy as np
import pytest

from tests.runs import clicks, train


@pytest.fixture(scope="package")
def timed_run(tmp_path_factory):
    """A run with a column of every role, and ids that are numbers."""
    random = np.random.default_rng(0)
    rows = clicks().append_column("time", [1_700_000_000 + random.integers(0, 10**7, 600)])
    rows = rows.append_column("shop", [random.choice(["7", "260", "1e-7", "true"], 600)])
    counted = {"data.statistics": [["user"], ["user", "shop"]]}
    return train(rows, tmp_path_factory.mktemp("timed") / "run", counted, categorical=["shop"]).path
