"""Settings for the model and its tables."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from dlrm.config.section import Section

Width = Annotated[int, Field(gt=0, le=2**20)]


class Normal(Section):
    mean: float = 0.0
    std: PositiveFloat


class Uniform(Section):
    low: float
    high: float

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.low > self.high:
            raise ValueError("low must not exceed high")
        return self


Initializer = Literal["dlrm", "fan_in"] | Normal | Uniform


class InputsConfig(Section):
    dense: NonNegativeInt | None = None
    """How many dense values a sample has, for `memory` and `bench` without data."""
    table_rows: list[PositiveInt] | None = None
    """Each table's rows. With data, the id columns are hashed into these sizes, in order."""
    ids_per_bag: PositiveInt = 1
    """How many ids a bag holds, for `memory` and `bench` without data."""


MAX_DOT_TABLES = 100
"""The dot interaction's cost grows with the square of the tables, so `auto` stops using it here."""

DLRM_KEYS = (
    "members",
    "bottom",
    "top",
    "experts",
    "interaction",
    "itself",
    "cross_layers",
    "cross_rank",
    "first_order",
    "wide_inputs",
    "dropout",
    "init",
)
"""The keys of `model` that only the built-in network reads."""


class ModelConfig(Section):
    network: str | None = None
    """The name of the class that `--model` gave. The run records it, and never imports it."""
    options: dict[str, Any] = {}
    """Keyword arguments for that class, as in `{hidden: 64}` or `model.options.hidden=64`."""
    dim: Width = 16
    """The width of a table row, and of the bottom MLP's output."""
    members: int | None = Field(default=None, ge=1, le=64)
    """Networks that train apart and are averaged. By default, several where the log is small."""
    bottom: list[Width] = [64]
    """The bottom MLP's hidden widths. A last layer of width `dim` follows them."""
    top: list[Width] = [128, 64]
    """The top MLP's hidden widths. A last layer gives the logit."""
    experts: int = Field(default=1, ge=1, le=64)
    """With several labels, copies of the first `top` layer that gates mix. 1 shares all layers."""
    interaction: Literal["auto", "dot", "cat", "cross"] = "auto"
    """Dot products, concatenation or DCNv2's cross network. `auto`: `cat` past 100 tables."""
    itself: bool = False
    """With `dot`, also take each vector's product with itself."""
    cross_layers: PositiveInt = 3
    """With `cross`, the number of layers."""
    cross_rank: Width = 64
    """With `cross`, the rank of each layer's matrix."""
    first_order: bool = True
    """Add a linear function of the pooled rows to the logit, so that an id can count by itself."""
    wide_inputs: NonNegativeInt | None = None
    """The last dense values that also reach the logit linearly. By default, counts and rates."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """The share of the MLPs' hidden activations zeroed in training."""
    loss: Literal["bce", "mse"] = "bce"
    """Binary cross-entropy, or the squared error of the probability."""
    label_weights: dict[str, PositiveFloat] = {}
    """With several labels, each one's weight in the loss, as in `{like: 4}`. By default 1."""
    init: Literal["base_rate"] | Initializer = "base_rate"
    """How the MLPs start: `base_rate`, `dlrm`, `fan_in`, `{mean, std}` or `{low, high}`."""

    @field_validator("options")
    @classmethod
    def _as_saved(cls, options: dict[str, Any]) -> dict[str, Any]:
        """The network gets the same values when it is trained and when it is loaded."""
        try:
            return json.loads(json.dumps(options, allow_nan=False))
        except (TypeError, ValueError):
            raise ValueError("takes finite numbers, text, booleans, lists and dicts") from None

    @model_validator(mode="after")
    def _check_interaction_keys(self) -> Self:
        interaction = "dot" if self.interaction == "auto" else self.interaction
        for key, needs in ("itself", "dot"), ("cross_layers", "cross"), ("cross_rank", "cross"):
            if self.changed(key) and interaction != needs:
                raise ValueError(f"{key} needs model.interaction={needs}")
        return self

    @property
    def table_dim(self) -> int:
        """The width of a stored row, which holds each member's part."""
        return self.dim * (self.members or 1)

    def interaction_for(self, tables: int) -> Literal["dot", "cat", "cross"]:
        if self.interaction != "auto":
            return self.interaction
        return "dot" if self.itself or tables <= MAX_DOT_TABLES else "cat"


class TablesConfig(Section):
    init: Initializer = Normal(std=0.01)
    """How the rows start: `dlrm`, `fan_in`, `{mean, std}` or `{low, high}`."""
    pooling: Literal["sum", "mean"] = "sum"
    """How a bag's rows are combined. An empty bag is zero either way."""
    dtype: Literal["fp32", "bf16"] = "fp32"
    """How rows are stored. bf16 halves their memory and is updated with stochastic rounding."""
    placement: Literal["auto", "replicated", "sharded"] = "auto"
    """Whether each device holds every table whole. `auto` does on one host, if that fits."""
    shard_above_rows: NonNegativeInt = 100_000
    """When sharded, tables with more rows than this are split over the devices."""
