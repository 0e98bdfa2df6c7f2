"""What the layers that call the kernels have in common."""

from torch import Tensor, nn

from dlrm.config import KernelName
from dlrm.kernels import Kernels, kernels_for


class FusedModule(nn.Module):
    kernels: KernelName = "auto"
    """A `Model` sets this from its config, on every such layer that it holds."""

    def kernel_set(self, like: Tensor) -> Kernels:
        return kernels_for(self.kernels, like.device.type)
