"""The flags that several commands share, and the config keys that they set."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from dlrm.config import Config, DeviceKind, Precision, load_settings, parse_assignments
from dlrm.config.data import ROLES
from dlrm.training.start import open_config

ConfigFile = Annotated[Path | None, Argument(metavar="[CONFIG]", help="A YAML config.")]
Run = Annotated[Path, Argument(metavar="RUN", help="A run folder, or one of its checkpoints.")]
File = Annotated[str, Argument(metavar="FILE", help="A file, folder, glob or URL.")]

Train = Annotated[
    list[str] | None, Option("--train", help="A file, folder, glob, URL or store. Repeatable.")
]
Valid = Annotated[
    list[str] | None, Option("--valid", help="Validation data. By default a tenth is held out.")
]
Label = Annotated[
    list[str] | None, Option("--label", metavar="A,B", help="Yes-or-no columns to predict.")
]
Regression = Annotated[
    list[str] | None, Option("--regression", metavar="A,B", help="Columns of numbers to predict.")
]
Features = Annotated[
    list[str] | None, Option("--features", metavar="A,B", help="Use these columns and no others.")
]
Categorical = Annotated[
    list[str] | None, Option("--categorical", metavar="A,B", help="Columns of ids.")
]
Numeric = Annotated[
    list[str] | None, Option("--numeric", metavar="A,B", help="Columns of numbers.")
]
Lists = Annotated[
    list[str] | None, Option("--lists", metavar="A,B", help="Columns of id lists, weighted or not.")
]
Timestamps = Annotated[
    list[str] | None, Option("--timestamps", metavar="A,B", help="Columns of dates or times.")
]
VectorColumns = Annotated[
    list[str] | None, Option("--vector-columns", metavar="A,B", help="Columns of float vectors.")
]
Sequence = Annotated[
    list[str] | None,
    Option(
        "--sequence", metavar="HISTORY=ITEM", help="Earlier ids of ITEM, oldest first. Repeatable."
    ),
]
Ignore = Annotated[
    list[str] | None, Option("--ignore", metavar="A,B", help="Columns to leave out.")
]
InitFrom = Annotated[str | None, Option("--init-from", metavar="RUN", help="A run to start from.")]

Model = Annotated[
    str | None, Option("--model", metavar="MODULE:CLASS", help="A network of your own.")
]

Device = Annotated[DeviceKind | None, Option("--device", help="auto is cuda where there is a GPU.")]
Devices = Annotated[int | None, Option("--devices", min=1, help="GPUs, or CPU processes.")]
BatchSize = Annotated[
    int | None, Option("--batch-size", min=1, help="Samples per step, over all devices.")
]
Seed = Annotated[int | None, Option("--seed", min=0, help="Decides every random draw.")]
Set = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any config key. Repeatable.")
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
ScoringPrecision = Annotated[
    Precision, Option("--precision", help="bf16 is faster on GPUs and recent CPUs.")
]
Quantize = Annotated[
    Literal["int8"] | None, Option("--quantize", help="Hold the tables in a quarter of the memory.")
]


def build_config(path: Path | Config | None, assignments: list[str] | None, **flags: Any) -> Config:
    """The config file, then `--set`, then the flags that were given, named as in `dlrm.train`."""
    for role in flags.keys() & {*ROLES, "features", "label", "regression"}:
        flags[role] = column_names(flags[role])
    return load_settings(open_config(path), parse_assignments(assignments or []), **flags)


def column_names(given: list[str] | None) -> list[str] | None:
    """The names in a flag that repeats and also takes `a,b`."""
    return given and [name.strip() for names in given for name in names.split(",")]
