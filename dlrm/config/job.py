"""All the settings of one job."""

from typing import Any, Literal

from pydantic import Field

from dlrm.config.data import DataConfig
from dlrm.config.model import InputsConfig, ModelConfig, TablesConfig
from dlrm.config.section import Section
from dlrm.config.training import CheckpointConfig, OptimizerConfig, TrainingConfig

DeviceKind = Literal["auto", "cpu", "cuda"]
KernelName = Literal["auto", "reference", "numba", "triton"]


class Config(Section):
    out: str | None = None
    """The run folder."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """Decides the held-out rows, the initial weights, the order of samples and dropout."""
    device: DeviceKind = "auto"
    """`auto` is `cuda` where there is a GPU."""
    devices: int | None = Field(default=None, gt=0, le=2**16)
    """How many GPUs, or CPU processes. By default one, or as many as torchrun started."""
    kernels: KernelName = "auto"
    """`auto` is `triton` on a GPU and `numba` on a CPU. `reference` is plain torch."""
    replay: bool = True
    """Replay the steps of a network that allows it from CUDA graphs, or a CPU's recording."""
    data: DataConfig = DataConfig()
    inputs: InputsConfig = InputsConfig()
    model: ModelConfig = ModelConfig()
    tables: TablesConfig = TablesConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    training: TrainingConfig = TrainingConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()

    def flatten(self, only_stated: bool = False) -> dict[str, Any]:
        """The settings under their dotted keys, such as `optimizer.lr`."""
        flat = {}
        for name, value in self.model_dump(mode="json", exclude_unset=only_stated).items():
            if isinstance(value, dict):
                flat.update({f"{name}.{key}": setting for key, setting in value.items()})
            else:
                flat[name] = value
        return flat
