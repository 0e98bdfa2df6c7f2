"""Reconciles a job's data settings with those that an encoder was fitted under."""

from collections.abc import Sequence

from dlrm.config.data import ROLES, DataConfig
from dlrm.data.blocks import fold
from dlrm.errors import DlrmError

READING_KEYS = (
    "positive",
    "columns",
    "delimiter",
    "list_separator",
    "decimal",
    "time_format",
    "hex_ids",
    "encoding",
    "skip_bad_rows",
)
_SPLITTING = ("train", "valid", "holdout", "valid_fraction")
_RETRAINING = (*READING_KEYS, "weight", "negative_rate", "min_count", "max_ids")


def for_scanning(fitted: DataConfig, given: DataConfig | None) -> DataConfig:
    if given is None:
        return fitted
    keys = [key for key in READING_KEYS if key in given.model_fields_set]
    keys += given.changed("label", "weight")
    return fitted.model_copy(update={key: getattr(given, key) for key in keys})


def for_retraining(fitted: DataConfig, given: DataConfig) -> DataConfig:
    """A new day's files may be read and sampled differently, but its features stay."""
    free = (*_SPLITTING, *_RETRAINING)
    refuse_contradictions(fitted, given, free, "the run in training.init_from")
    keys = [*_SPLITTING, *given.changed(*_RETRAINING)]
    return fitted.model_copy(update={key: getattr(given, key) for key in keys})


def refuse_contradictions(
    fitted: DataConfig, given: DataConfig, free: Sequence[str], owner: str
) -> None:
    for key in given.changed(*(key for key in DataConfig.model_fields if key not in free)):
        ours, theirs = getattr(given, key), getattr(fitted, key)
        if key in ROLES:
            agree = set(map(fold, ours)) <= set(map(fold, theirs))
        elif key in ("label", "weight"):
            agree = fold(ours) == fold(theirs or "")
        else:
            agree = ours == theirs
        if not agree:
            raise DlrmError(
                f"data.{key} is {ours!r}, but {owner} was made with {theirs!r}. Leave the "
                "setting out, or start again from the raw files"
            )
