"""Finds a model's input sizes without training it."""

import tempfile
from pathlib import Path

from dlrm.batch import InputShape, TableShape
from dlrm.config import Config, sized_for
from dlrm.errors import DlrmError


def find_sizes(config: Config) -> tuple[InputShape, Config]:
    """The sizes of the config's data, or else those it states, and the config sized to suit."""
    if config.training.init_from is not None:
        from dlrm.checkpoint.run_folder import RunFolder

        return RunFolder(config.training.init_from).encoder().shape, config
    if config.data.train:
        from dlrm.data import prepare

        with tempfile.TemporaryDirectory(prefix="dlrm-") as folder:
            store = prepare(config, Path(folder, "store"))
            return store.encoder.shape, sized_for(config, len(store.train))
    return stated_shape(config), config


def stated_shape(config: Config) -> InputShape:
    inputs = config.inputs
    if not inputs.dense and not inputs.table_rows:
        raise DlrmError(
            "the model's sizes are unknown: give --train FILE --label COLUMN, a run folder, "
            "or a config that states inputs.dense and inputs.table_rows"
        )
    tables = (
        TableShape(f"C{number}", rows, inputs.ids_per_bag)
        for number, rows in enumerate(inputs.table_rows or [], 1)
    )
    return InputShape(inputs.dense or 0, tuple(tables))
