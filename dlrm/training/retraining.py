"""`--init-from`: a new day's run starts from an earlier run's model."""

from dlrm.checkpoint import Checkpoint
from dlrm.config import Config, load_config
from dlrm.data import Store
from dlrm.errors import DlrmError
from dlrm.training.continuity import WHERE_AND_HOW_LONG, differences
from dlrm.training.step import Step

_MAY_CHANGE = ("model.dropout", "model.loss")


def inherit(base: Checkpoint, config: Config) -> Config:
    """`config`, with the base run's model and optimizer settings wherever it is silent."""
    theirs = base.config().flatten()
    inherited = {
        key: value
        for key, value in theirs.items()
        if key.startswith(("model.", "tables.", "optimizer."))
        and not key.startswith(WHERE_AND_HOW_LONG)
    }
    config = load_config(None, inherited | config.flatten(only_stated=True))
    fixed = [key for key in theirs if key.startswith("model.") and key not in _MAY_CHANGE]
    fixed += ["tables.pooling", "optimizer.name", "optimizer.average"]
    if found := differences(theirs, config.flatten(), fixed):
        raise DlrmError(f"--init-from keeps the model and the optimizer, but these differ: {found}")
    return config


def warm_start(step: Step, base: Checkpoint, store: Store) -> None:
    """Gives `step` the base's weights and state, and fresh rows for the ids that are new."""
    old_batch, new_batch = (c.training.batch_size for c in (base.config(), step.model.config))
    assert old_batch and new_batch
    step.initialize(store.train.click_rate, old_batch)
    base.restore(step.state())
    # Left alone, all that Adagrad has seen would weigh too little against smaller batches.
    for state in step.optimizer.dense_state, step.optimizer.table_state:
        if state is not None:
            state *= (old_batch / new_batch) ** 2
    *_, logit_layer = step.model.top.children()
    shift = base.encoder().logit_offset - store.encoder.logit_offset
    logit_layer.get_parameter("bias").detach().add_(shift)
