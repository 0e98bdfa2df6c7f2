"""What the layers that call the kernels have in common."""

import torch
from torch import Tensor, nn

from dlrm.config import KernelName
from dlrm.errors import DlrmError
from dlrm.kernels import Kernels, kernels_for


class FusedModule(nn.Module):
    kernels: KernelName = "auto"
    """A `Model` sets this from its config, on every such layer that it holds."""

    def kernel_set(self, like: Tensor) -> Kernels:
        return kernels_for(self.kernels, like.device.type)


def refuse_double_backward() -> None:
    """For the start of a backward pass: the kernels' results carry no graph."""
    if torch.is_grad_enabled():
        raise DlrmError("the fused blocks have no second derivative: use torch.nn's layers there")
