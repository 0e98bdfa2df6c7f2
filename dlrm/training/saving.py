"""Takes a checkpoint of a step's state."""

from pathlib import Path

from dlrm.checkpoint import Progress
from dlrm.checkpoint.snapshot import NotFiniteError, write_checkpoint
from dlrm.data import Encoder
from dlrm.errors import DlrmError
from dlrm.training.divergence import diverged
from dlrm.training.step import Step


def save_checkpoint(
    step: Step, path: Path, encoder: Encoder, progress: Progress, data_fingerprint: str
) -> None:
    """A collective."""
    world, model, state = step.world, step.model, step.state()
    try:
        write_checkpoint(
            world, path, model.config, encoder, state, progress, data_fingerprint, model.logit_shift
        )
    except NotFiniteError as error:
        raise diverged(progress.step, f"{step.world.scope()}{error}") from None
    except OSError as error:
        raise DlrmError(
            f"could not write {path}: {error.strerror or error}. Earlier checkpoints are whole, "
            "and the same command resumes from them"
        ) from None
