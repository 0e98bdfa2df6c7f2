"""Settings for the optimizer, the loop and its checkpoints."""

from typing import Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from dlrm.config.section import Section

KernelRule = Literal["sgd", "adagrad", "rowwise_adagrad"]
"""The rules that the kernels apply, and so those that tables can have."""
OptimizerName = Literal[KernelRule, "adamw"]
Precision = Literal["fp32", "bf16"]
StopMetric = Literal["log_loss", "auc", "user_auc"]

_DEFAULT_LR, _DEFAULT_ADAMW_LR = 0.03, 0.001


class OptimizerConfig(Section):
    name: OptimizerName = "adagrad"
    """`sgd` (the weighted sum), `adagrad`, `rowwise_adagrad`, or for the network alone `adamw`."""
    table_name: KernelRule | None = None
    """The tables' rule, where it differs from `name`. Beside `adamw` it is `adagrad`."""
    lr: PositiveFloat | None = None
    """The learning rate. By default 0.03, but 0.001 for the weights that `adamw` updates."""
    table_lr: PositiveFloat | None = None
    """The tables' learning rate, where it differs from `lr`."""
    table_prior: NonNegativeFloat = 0.1
    """Adagrad's table accumulators start at this over the batch size squared, to damp rare ids."""
    average: bool = True
    """Validate and score with a running average of all weights but the tables."""
    weight_decay: NonNegativeFloat = 0.0
    """Each step scales the network's weights by `1 - lr * weight_decay`."""
    table_weight_decay: NonNegativeFloat = 0.0
    """Each step scales the rows that it touches by `1 - table_lr * table_weight_decay`."""
    warmup_steps: NonNegativeInt = 0
    """The rates rise linearly over this many steps."""
    decay_start: NonNegativeInt = 0
    """The step at which the rates begin to fall."""
    decay_steps: NonNegativeInt = 0
    """The rates fall quadratically over this many steps. 0 keeps them level."""

    @model_validator(mode="after")
    def _check_keys_act(self) -> Self:
        if self.decay_start and not self.decay_steps:
            raise ValueError("decay_start needs decay_steps")
        if self.table_rule == "sgd" and self.table_prior and self.changed("table_prior"):
            raise ValueError("table_prior has no effect on sgd")
        return self

    @property
    def dense_rule(self) -> OptimizerName:
        return "adagrad" if self.name == "rowwise_adagrad" else self.name

    @property
    def table_rule(self) -> KernelRule:
        return self.table_name or ("adagrad" if self.name == "adamw" else self.name)

    @property
    def rates(self) -> tuple[float, float]:
        """The learning rates of the network and of the tables."""
        default = _DEFAULT_ADAMW_LR if self.name == "adamw" else _DEFAULT_LR
        return self.lr or default, self.table_lr or self.lr or _DEFAULT_LR


class TrainingConfig(Section):
    batch_size: PositiveInt | None = None
    """Samples per step, over all devices. By default it suits the number of rows."""
    epochs: PositiveInt | None = None
    """The most passes over the data. Unless `max_steps` is given, 10."""
    max_steps: PositiveInt | None = None
    """The most steps."""
    shuffle: bool = True
    """Whether each epoch takes the rows in a new order."""
    valid_every_steps: PositiveInt | None = None
    """Steps between validations. By default there are up to four an epoch, one at its end."""
    stop_on: StopMetric = "log_loss"
    """The validation metric that chooses the checkpoint. `user_auc` needs `data.user`."""
    patience: NonNegativeInt | None = None
    """Stop after this many validations without gain: by default 4, or 2 on large logs. 0 never."""
    learn_held_out: bool = True
    """At the end, train the best checkpoint on the rows that were held out to choose it."""
    unknown_rate: float = Field(default=0.01, ge=0, le=0.05)
    """The least share of a table's lookups that train the row for unknown ids."""
    log_every_steps: PositiveInt = 50
    """Steps between points on the training curve, and between checks for divergence."""
    precision: Literal["auto"] | Precision = "auto"
    """What the model computes in. `auto` is bf16 where it is faster, and a run keeps its choice."""
    init_from: str | None = None
    """A run whose model and encoder this one starts from."""
    profile: bool = False
    """Write a profiler trace of a few early steps into the run folder."""
    stall_seconds: float = Field(default=300.0, gt=0, le=1e7)
    """The job ends when one device has kept the others waiting this long."""


class CheckpointConfig(Section):
    every_steps: PositiveInt | None = None
    """Steps between checkpoints, on top of the timer."""
    every_minutes: PositiveFloat = 10.0
    """The longest time between checkpoints."""
    keep: PositiveInt = 2
    """How many of the newest checkpoints to keep, beside the best."""
