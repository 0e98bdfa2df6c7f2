"""What rank 0 settles before training: the data, the final config, and where weights come from."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

from dlrm.checkpoint import Checkpoint, RunFolder
from dlrm.checkpoint.migrations import with_defaults_of_run
from dlrm.checkpoint.snapshot import ALL_PARTS
from dlrm.config import Config, load_config, refuse_unused_keys, resolve_defaults
from dlrm.config.continuing import inherit
from dlrm.data import RETRAINING_KEYS, Encoder, Store, is_current, is_store, prepare
from dlrm.data.schema.settings import with_sizes
from dlrm.durable import discard, remove
from dlrm.errors import DlrmError
from dlrm.model import NetworkClass, check_network, resolve_precision, with_network
from dlrm.notes import log_note
from dlrm.training.resume import check_same_settings


class Setup(NamedTuple):
    config: Config
    """With every default resolved."""
    store: Path
    saved: Checkpoint | None
    """The run's own checkpoint to resume from."""
    base: Checkpoint | None
    """The checkpoint behind `--init-from`."""


def set_up(
    run: RunFolder,
    config: Config,
    network: NetworkClass,
    saved_settings: list[dict[str, Any]],
    shared: bool,
    device: torch.device,
) -> Setup:
    """`saved_settings` are those of the run's config that this job was started from, if any.

    `shared` says that other hosts help to parse the files.
    """
    saved, base = run.newest(), None
    if config.training.init_from:
        base = RunFolder(config.training.init_from).best(verify=() if saved else ALL_PARTS)
        config = inherit(base.config(), config)
    earlier = [checkpoint.config() for checkpoint in (saved, base) if checkpoint]
    for other in earlier:
        check_network(other, network)
    config, known = with_network(config, network), base.encoder() if base else None
    if saved:
        config = with_defaults_of_run(config, earlier[0])
        check_same_settings(saved, config, resolved=False)

    resumed = saved.encoder() if saved else None
    with _store_folder(run, config, known, resumed) as folder:
        store = prepare(config, folder, known, resumed, shared)
        accepted = saved_settings + [other.flatten() for other in earlier]
        config = load_config(config, store.encoder.settings.label_keys())
        refuse_unused_keys(config, store.encoder.shape.dense, has_data=True, saved=accepted)
        config = resolve_precision(_resolved(config, store), device, earlier[0] if saved else None)
        if (stop_on := config.training.stop_on) != "log_loss" and not config.data.label:
            raise DlrmError(f"training.stop_on={stop_on} needs a binary label: leave it out")
        if config.training.stop_on == "user_auc" and not store.encoder.settings.user:
            raise DlrmError("training.stop_on=user_auc needs the users' column in data.user")
        if saved:
            _check_resumes(saved, config, store)
        elif not base and store.lacks_vectors:
            raise DlrmError(
                f"{store.path} was prepared for a run that already had its pretrained vectors, and "
                "may lack some: add --init-from that run, or train on the raw files"
            )
    if saved:
        run.forget_damaged_best(saved)
        saved = Checkpoint(saved.path)
    for note in store.encoder.describe(), *store.notes:
        log_note(note)
    return Setup(config, run.store if store.path == folder else store.path, saved, base)


def _resolved(config: Config, store: Store) -> Config:
    """`config` with all that the data decided written into it."""
    encoder = store.encoder
    decided: dict[str, Any] = {f"data.{role}": names for role, names in encoder.roles().items()}
    if encoder.settings.table_sizes():
        sized = with_sizes(config.data, encoder.settings)
        decided["data.overrides"] = sized.model_dump(exclude_none=True)["overrides"]
    if config.training.init_from and encoder.history:
        decided |= {f"data.{key}": getattr(encoder.settings, key) for key in RETRAINING_KEYS}
    if not (store.valid or config.training.epochs or config.training.max_steps):
        decided["training.epochs"] = 1  # Nothing would tell when to stop.
    config = load_config(config, decided)
    return resolve_defaults(
        config, len(encoder.shape.tables), len(store.train), len(encoder.settings.statistics)
    )


def _check_resumes(saved: Checkpoint, config: Config, store: Store) -> None:
    check_same_settings(saved, config, resolved=True)
    if store.fingerprint != saved.data_fingerprint:
        raise DlrmError(
            f"{config.out} was trained on other data: choose another --out, and add "
            f"--init-from {config.out} to start from its model"
        )


@contextmanager
def _store_folder(
    run: RunFolder, config: Config, base: Encoder | None, resumed: Encoder | None
) -> Iterator[Path]:
    """Where to prepare. A resumed run's store is replaced only if the new one is accepted."""
    try:
        is_given = any(map(is_store, config.data.train))
        in_place = not resumed or is_given or is_current(config, run.store, base, resumed)
    except DlrmError as error:
        raise DlrmError(f"{error}. To resume without the files, use --train {run.store}") from None
    if in_place:
        yield run.store
        return
    trial = run.path / "store.new"
    try:
        yield trial
    except DlrmError:
        remove(trial)
        raise
    if run.store.exists():
        discard(run.store)
    trial.rename(run.store)
