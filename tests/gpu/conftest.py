import pytest
import torch

from dlrm.parallel.world import World


@pytest.fixture
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return World(torch.device("cuda", 0))
