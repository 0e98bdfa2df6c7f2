"""The job that `dlrm memory` and `dlrm bench` are asked about."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

from dlrm.cli import options
from dlrm.config import Config, refuse_unused_keys

if TYPE_CHECKING:
    from dlrm.batch import InputShape
    from dlrm.model import NetworkClass

Source = Annotated[
    Path | None, Argument(metavar="[CONFIG]", help="A YAML config, or a run folder.")
]


def sized_job(
    source: Path | None, model: str | None, assignments: list[str] | None, **flags: Any
) -> tuple["InputShape", Config, "NetworkClass"]:
    from dlrm.checkpoint import RunFolder
    from dlrm.memory.sizes import find_sizes
    from dlrm.model import check_network, import_network, with_network

    network = import_network(model)
    run = RunFolder(source).best(verify=()) if source and source.is_dir() else None
    saved = run.config() if run else None
    config = with_network(options.build_config(saved or source, assignments, **flags), network)
    if saved:
        check_network(saved, network)
    if run and saved and (config.data, config.inputs) == (saved.data, saved.inputs):
        shape, sized = run.encoder().shape, config
    else:
        shape, sized = find_sizes(config)
    accepted = [saved.flatten()] if saved else []
    refuse_unused_keys(sized, shape.dense, bool(config.data.train), accepted)
    return shape, sized, network
