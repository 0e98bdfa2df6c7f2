"""Refuses keys that are valid in themselves, but would do nothing in this job."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dlrm.config.job import Config
from dlrm.config.model import DLRM_KEYS
from dlrm.errors import DlrmError


def refuse_unused_keys(
    config: Config, dense: int, has_data: bool, saved: Sequence[Mapping[str, Any]] = ()
) -> None:
    """`dense` counts a sample's dense values. What a `saved` run's settings hold is accepted."""
    settings, defaults = config.flatten(), Config().flatten()
    saved = [other for other in saved if other["model.network"] == config.model.network]
    for key, reason in _unused_keys(config, dense, has_data):
        if all(settings[key] != other[key] for other in (defaults, *saved)):
            raise DlrmError(f"{key} has no effect {reason}: leave it out")


def _unused_keys(config: Config, dense: int, has_data: bool) -> Iterator[tuple[str, str]]:
    model = config.model
    if config.tables.placement == "replicated":
        yield "tables.shard_above_rows", "with tables.placement=replicated"
    if has_data:
        yield "inputs.ids_per_bag", "where the bags come from data"
    if len(config.data.labels) < 2:
        yield "model.label_weights", "with one label"
        yield "model.experts", "with one label"
    if not config.data.is_one_binary:
        yield "model.loss", "with several labels or a regression"
    if model.network is not None:
        for key in DLRM_KEYS:
            yield f"model.{key}", "beside --model, whose class takes model.options"
        return
    yield "model.options", "without --model"
    if not dense and model.bottom:
        yield "model.bottom", "without numeric or timestamp columns"
    if not model.top:
        yield "model.experts", "without a layer in model.top"
    if not model.top and not (dense and model.bottom):
        yield "model.dropout", "without a hidden layer"
