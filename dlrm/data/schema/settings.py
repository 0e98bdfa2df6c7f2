"""Reconciles a job's data settings with those that an encoder was fitted under."""

from collections.abc import Mapping, Sequence
from typing import Any

from dlrm.config.data import ROLES, SIZE_KEYS, DataConfig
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
_LATER_KEYS = {"sequences", "max_length", "leak_check", "vector_columns", "vector_length"}
_LATER_KEYS |= {"weights", "vectors", "freeze", "scale", *SIZE_KEYS}


def for_scanning(fitted: DataConfig, given: DataConfig | None) -> DataConfig:
    if given is None:
        return fitted
    keys = [key for key in READING_KEYS if key in given.model_fields_set]
    return _updated(fitted, given, keys + given.changed("label", "weight"))


def for_retraining(fitted: DataConfig, given: DataConfig) -> DataConfig:
    """A new day's files may be read and sampled differently, but its features stay."""
    for key, names in ("vectors", fitted.pretrained()), ("missing", fitted.sequences):
        anew = {
            name: given.own(name).model_dump(include={key}, exclude_none=True) for name in names
        }
        fitted = fitted.with_overrides(anew)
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


def with_sizes(settings: DataConfig, other: DataConfig) -> DataConfig:
    """`settings` with the widths and collisions that `other` states, in their own spelling."""
    spelling = {fold(name): name for name in [*settings.feature_columns(), *settings.overrides]}
    sizes = other.table_sizes().items()
    return settings.with_overrides({spelling.get(fold(name), name): own for name, own in sizes})


def signed_keys(settings: DataConfig) -> dict[str, Any]:
    """What a store is known by. Keys that early stores lacked count only where they are set."""

    def without_unset(keys: dict[str, Any]) -> dict[str, Any]:
        return {k: v for k, v in keys.items() if k not in _LATER_KEYS or v not in (None, [], {})}

    keys = without_unset(settings.model_dump(mode="json", exclude={"train", "valid"}))
    return keys | {"overrides": {n: without_unset(own) for n, own in keys["overrides"].items()}}


def _folded(pairs: Mapping[str, str]) -> dict[str, str]:
    return {fold(name): fold(other) for name, other in pairs.items()}


def refuse_contradictions(
    fitted: DataConfig, given: DataConfig, free: Sequence[str], owner: str
) -> None:
    for key in given.changed(*(key for key in DataConfig.model_fields if key not in free)):
        ours, theirs = getattr(given, key), getattr(fitted, key)
        if key in ROLES:
            agree = set(map(fold, ours)) <= set(map(fold, theirs))
        elif key == "sequences":
            agree = _folded(ours).items() <= _folded(theirs).items()
        elif key == "features":
            agree = set(map(fold, fitted.feature_columns())) <= set(map(fold, ours))
        elif key == "overrides":
            differing = (
                (f"overrides.{name}.{own_key}", value, getattr(fitted.own(name), own_key))
                for name, own in ours.items()
                for own_key, value in own.model_dump(exclude_none=True).items()
                if value != getattr(fitted.own(name), own_key)
            )
            key, ours, theirs = next(differing, (key, None, None))
            agree = ours == theirs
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
