"""Starts a run from an earlier run's model, as `--init-from` does, and from files of vectors."""

import torch
from torch import Tensor

from dlrm.checkpoint import Checkpoint
from dlrm.config.data import ColumnConfig
from dlrm.data import Encoder, Store
from dlrm.data.encode.vocabulary import RESERVED_ROWS, UNKNOWN_ROW
from dlrm.errors import DlrmError
from dlrm.model import DTYPES
from dlrm.model.layout import stored_parts
from dlrm.training.step import Step

_ROWS_COMPARED, _MOST_GROWTH = 10_000, 5


def warm_start(step: Step, base: Checkpoint, encoder: Encoder) -> None:
    """Gives `step` the base's weights and state. An id that is new starts as an unknown one."""
    old_config, old_encoder = base.config(), base.encoder()
    old_batch, new_batch = (c.training.batch_size for c in (old_config, step.model.config))
    assert old_batch and new_batch
    step.initialize(old_batch)
    state = step.state()
    for table in old_encoder.shape.tables:
        for stored in stored_parts(table, step.model.spec.dim):
            name = f"tables/{stored.name}"
            keys = [] if table.frozen else step.optimizer.table_states[0]
            for part, key in ("weights", name), *(("optimizer", f"{k}/{name}") for k in keys):
                # The base fills a table's first rows, which it may have stored in another dtype.
                state[part][key].shape = (stored.rows, *state[part][key].shape[1:])
            state["weights"][name].dtype = DTYPES[old_config.tables.dtype]
    base.restore(state)
    factored = {table.name for table in encoder.shape.tables if table.collisions}
    for table_name, numbers in encoder.new_rows(old_encoder).items():
        if table_name in factored:  # Its ids have no rows of their own.
            continue
        name, rows = f"tables/{table_name}", torch.from_numpy(numbers).to(step.world.device)
        weights = state["weights"][name]
        weights.fill(rows, weights.read(UNKNOWN_ROW, UNKNOWN_ROW + 1).clone())
        if accumulators := state["optimizer"].get(f"sum/{name}"):
            accumulators.fill(rows, step.optimizer.initial_sum(old_batch))
    step.optimizer.rescale(old_batch, new_batch)
    step.model.logit_shift = base.logit_shift + old_encoder.logit_offset - encoder.logit_offset


def write_pretrained(step: Step, store: Store, base: Encoder | None = None) -> None:
    """Gives rows their files' vectors. Those that `base` has trained keep what they learned."""
    weights, encoder = step.replica.weights(), store.encoder
    old_rows = {table.name: table.rows for table in base.tables} if base else {}
    unchecked = set(old_rows)
    for name, rows, vectors in store.pretrained_rows():
        own = encoder.settings.own(name)
        if name in unchecked and rows[0] >= RESERVED_ROWS:
            unchecked.remove(name)
            old = weights[f"tables/{name}"].read(RESERVED_ROWS, min(old_rows[name], _ROWS_COMPARED))
            _refuse_other_size(name, own, torch.from_numpy(vectors), old)
        if base and not own.freeze:
            is_new = rows >= old_rows[name]
            rows, vectors = rows[is_new], vectors[is_new]
        weights[f"tables/{name}"].scatter(torch.from_numpy(rows).long(), torch.from_numpy(vectors))


def _refuse_other_size(name: str, own: ColumnConfig, new: Tensor, old: Tensor) -> None:
    """The network has learned to read vectors of one size. A trained table has other rows too."""
    norms, theirs = old.float().norm(dim=1), float(new.norm(dim=1).mean())
    ours = float(norms.mean() if own.freeze else norms.max())
    if theirs > _MOST_GROWTH * ours or (own.freeze and ours > _MOST_GROWTH * theirs):
        raise DlrmError(
            f"the vectors in {own.vectors} have norms of about {theirs:.3g}, but those of "
            f"{name!r} {ours:.3g}: scale them as the earlier ones were, or train from scratch"
        )
