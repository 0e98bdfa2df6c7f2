import pytest
import torch

from dlrm.kernels import kernels_for


@pytest.fixture(params=["numba", "triton"])
def kernel_set(request):
    return request.param


@pytest.fixture
def device(kernel_set):
    return torch.device("cuda" if kernel_set == "triton" and torch.cuda.is_available() else "cpu")


@pytest.fixture
def kernels(kernel_set, device):
    return kernels_for(kernel_set, device.type)


@pytest.fixture
def threads():
    """Sets torch's thread count for one test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
