"""Finds a model's input sizes without training it."""

import tempfile
from pathlib import Path

from dlrm.batch import InputShape, SequenceShape, TableShape
from dlrm.config import Config, load_config, resolve_defaults
from dlrm.config.continuing import inherit
from dlrm.config.data import ROLES
from dlrm.errors import DlrmError


def find_sizes(config: Config) -> tuple[InputShape, Config]:
    """The sizes of the config's data, or else those it states, and the config sized to suit."""
    if not config.data.train and config.training.init_from is None:
        shape = stated_shape(config)
        label = ["label"] * config.data.is_one_binary  # Other labels change the network.
        if idle := config.data.changed(*label, "valid", "features", *ROLES):
            raise DlrmError(f"data.{idle[0]} has no effect without --train")
        return shape, resolve_defaults(config, len(shape.tables), None)
    # Reading data needs Arrow, which stated sizes can do without.
    from dlrm.checkpoint.run_folder import RunFolder
    from dlrm.data import prepare

    base = None
    if init_from := config.training.init_from:
        checkpoint = RunFolder(init_from).best(verify=())
        base, config = checkpoint.encoder(), inherit(checkpoint.config(), config)
    if base is not None and not config.data.train:
        config = load_config(config, base.settings.label_keys())
        return base.shape, resolve_defaults(config, len(base.shape.tables), None)
    with tempfile.TemporaryDirectory(prefix="dlrm-") as folder:
        store = prepare(config, Path(folder, "store"), base)
        shape = store.final_encoder.shape
        config = load_config(config, store.encoder.settings.label_keys())
        return shape, resolve_defaults(
            config, len(shape.tables), len(store.train), len(store.encoder.settings.statistics)
        )


def stated_shape(config: Config) -> InputShape:
    inputs = config.inputs
    if not inputs.dense and not inputs.table_rows:
        raise DlrmError(
            "the model's sizes are unknown: give --train FILE --label COLUMN, a run folder, "
            "or a config that states inputs.dense and inputs.table_rows"
        )
    rows = {f"C{number}": size for number, size in enumerate(inputs.table_rows or [], 1)}
    data, sizes = config.data, config.data.table_sizes()
    if unknown := [name for name in (*sizes, *data.sequences.values()) if name not in rows]:
        raise DlrmError(
            f"there is no table {unknown[0]!r}: without data, they are C1, C2 and so on"
        )
    tables = (
        TableShape(
            name, size, inputs.ids_per_bag, data.own(name).dim, data.own(name).collisions or 0
        )
        for name, size in rows.items()
    )
    sequences = (SequenceShape(n, table, data.length_of(n)) for n, table in data.sequences.items())
    return InputShape(inputs.dense or 0, tuple(tables), tuple(sequences))
