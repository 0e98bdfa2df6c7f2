"""Reconciles a job's data settings with those that an encoder was fitted under."""

from collections.abc import Sequence

from dlrm.config.data import ROLES, DataConfig
from dlrm.data.read.names import fold
from dlrm.errors import DlrmError

READING_KEYS = (
    "positive",
    "columns",
    "delimiter",
    "quoted",
    "list_separator",
    "missing",
    "decimal",
    "time_format",
    "hex_ids",
    "encoding",
    "skip_bad_rows",
)
_SPLITTING = ("train", "valid", "holdout", "valid_fraction")
RETRAINING_KEYS = (*READING_KEYS, "weight", "user", "negative_rate", "min_count", "max_ids")


def for_scanning(fitted: DataConfig, given: DataConfig | None) -> DataConfig:
    if given is None:
        return fitted
    keys = [key for key in READING_KEYS if key in given.model_fields_set]
    return _updated(fitted, given, keys + given.changed("label", "weight"))


def for_retraining(fitted: DataConfig, given: DataConfig) -> DataConfig:
    """A new day's files may be read and sampled differently, but its features stay."""
    free = (*_SPLITTING, *RETRAINING_KEYS)
    refuse_contradictions(fitted, given, free, "the run in training.init_from")
    stated = [key for key in RETRAINING_KEYS if key in given.model_fields_set]
    return _updated(fitted, given, [*_SPLITTING, *stated])


def for_resuming(fitted: DataConfig, given: DataConfig) -> DataConfig:
    """A run of format 1 reads its files again as it did then, when no quote was in doubt."""
    refuse_contradictions(fitted, given, _SPLITTING, "the run to be resumed")
    return _updated(fitted, given, _SPLITTING).model_copy(update={"quoted": True})


def _updated(fitted: DataConfig, given: DataConfig, keys: Sequence[str]) -> DataConfig:
    """A format that is stated anew also replaces the one that was found for each column."""
    update = {key: getattr(given, key) for key in keys}
    formats = update.keys() & {"list_separator", "time_format"}
    replaced = dict.fromkeys(key for key in formats if update[key] != getattr(fitted, key))
    return fitted.model_copy(update=update).with_overrides(
        dict.fromkeys(fitted.overrides, replaced)
    )


def refuse_contradictions(
    fitted: DataConfig, given: DataConfig, free: Sequence[str], owner: str
) -> None:
    for key in given.changed(*(key for key in DataConfig.model_fields if key not in free)):
        ours, theirs = getattr(given, key), getattr(fitted, key)
        if key in ROLES:
            agree = set(map(fold, ours)) <= set(map(fold, theirs))
        elif key == "features":
            agree = set(map(fold, fitted.feature_columns())) <= set(map(fold, ours))
        elif key == "overrides":
            stated = {name: own.model_dump(exclude_none=True) for name, own in ours.items()}
            agree = fitted.with_overrides(stated).model_dump() == fitted.model_dump()
        elif key == "label":
            agree = [*map(fold, given.binary_labels)] == [*map(fold, fitted.binary_labels)]
        elif key == "regression":
            agree = [*map(fold, ours)] == [*map(fold, theirs)]
        elif key in ("weight", "user"):
            agree = fold(ours) == fold(theirs or "")
        else:
            agree = ours == theirs
        if not agree:
            raise DlrmError(
                f"data.{key} is {ours!r}, but {owner} was made with {theirs!r}. Leave the "
                "setting out, or start again from the raw files"
            )
