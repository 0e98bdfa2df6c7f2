"""`dlrm.train` and `dlrm.load` as scikit-learn estimators."""

import numbers
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import pyarrow as pa
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import (
    Tags,
    assert_all_finite,
    check_array,
    check_consistent_length,
    check_random_state,
)
from sklearn.utils.multiclass import check_classification_targets, type_of_target
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from dlrm.config import DeviceKind
from dlrm.config.data import FEATURE_ROLES
from dlrm.data import to_table
from dlrm.inference.predictor import load
from dlrm.training.start import train

ColumnList = Sequence[str | int] | None
"""Columns by name or by position."""

_LABEL, _WEIGHT = "<y>", "<sample_weight>"


class _DLRMEstimator(BaseEstimator):
    """All that does not depend on the kind of label."""

    def __init__(
        self,
        *,
        categorical: ColumnList = None,
        numeric: ColumnList = None,
        lists: ColumnList = None,
        timestamps: ColumnList = None,
        vector_columns: ColumnList = None,
        sequence: str | Mapping[str, str] | None = None,
        dim: int | None = None,
        lr: float | None = None,
        epochs: int | None = None,
        batch_size: int | None = None,
        settings: Mapping[str, Any] | None = None,
        model: type | str | None = None,
        device: DeviceKind = "auto",
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.categorical, self.numeric = categorical, numeric
        self.lists, self.timestamps = lists, timestamps
        self.vector_columns, self.sequence = vector_columns, sequence
        self.dim, self.lr, self.epochs, self.batch_size = dim, lr, epochs, batch_size
        self.settings, self.model = settings, model
        self.device, self.random_state = device, random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "predictor_")

    def _train(self, X: Any, labels: np.ndarray, sample_weight: Any, key: str) -> None:
        """`key` is the setting that names the label."""
        table = self._table(X, reset=True)
        check_consistent_length(range(len(table)), labels)
        names = table.column_names
        roles: dict[str, Any] = {role: _named(getattr(self, role), names) for role in FEATURE_ROLES}
        if not _is_frame(X):
            # An array's columns have no names that could tell ids from numbers.
            stated = {name for columns in roles.values() for name in columns}
            roles["numeric"] += [n for n in names if n not in stated and _holds_numbers(table[n])]
        own: dict[str, Any] = {key: _LABEL, "model.dim": self.dim, "optimizer.lr": self.lr}
        table = table.append_column(_LABEL, pa.array(labels))
        if sample_weight is not None:
            table = table.append_column(_WEIGHT, pa.array(_weights(sample_weight, labels)))
            own["data.weight"] = _WEIGHT
        with tempfile.TemporaryDirectory(prefix="dlrm-") as folder:
            run = train(
                train=table,
                features=names,
                sequence=self.sequence,
                out=folder,
                epochs=self.epochs,
                batch_size=self.batch_size,
                seed=_seed(self.random_state),
                model=self.model,
                device=self.device,
                set={**(self.settings or {}), **{k: v for k, v in own.items() if v is not None}},
                **{role: columns or None for role, columns in roles.items()},
            )
            self.predictor_ = load(run, model=self.model, verify=False).in_memory()
        self.validation_metrics_ = run.metrics

    def _scores(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return self.predictor_.predict(self._table(X, reset=False)).astype(np.float64)

    def _table(self, X: Any, reset: bool) -> pa.Table:
        """Under the names that `fit` saw. A frame's columns keep their types."""
        if _is_frame(X):
            table = to_table(X.reset_index(drop=True) if hasattr(X, "iloc") else X)
            validate_data(self, X, reset=reset, skip_check_array=True)
        else:
            # NumPy would make text of a list's numbers, if there were text beside them.
            is_mixed = isinstance(X, list | tuple) and np.asarray(X).dtype.kind == "U"
            X = np.asarray(X, object) if is_mixed else X
            least = 2 if reset else 1
            X = validate_data(
                self, X, reset=reset, dtype=None, ensure_all_finite=False, ensure_min_samples=least
            )
            table = to_table({str(n): column for n, column in enumerate(X.T)})
        positions = [f"x{n}" for n in range(table.num_columns)]
        return table.rename_columns(list(getattr(self, "feature_names_in_", positions)))


class DLRMClassifier(ClassifierMixin, _DLRMEstimator):
    """A DLRM for two classes, on frames or arrays. It leaves nothing on disk.

    `categorical`, `numeric`, `lists`, `timestamps` and `vector_columns` give columns their roles,
    by name or position. The others' roles are inferred, but an array's numbers stay numbers.
    `dim` is `model.dim`, `lr` is `optimizer.lr`, and `settings` maps any other dotted keys to
    values. The rest are as in `dlrm.train`, and None is its default.

    Once fitted, it has `classes_`, `validation_metrics_`, and `predictor_` as from `dlrm.load`.
    """

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        y = column_or_1d(y, warn=True)
        assert_all_finite(y, input_name="y")
        check_classification_targets(y)
        if (kind := type_of_target(y, input_name="y")) != "binary":
            raise ValueError(f"Only binary classification is supported, but y is {kind}")
        classes, labels = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise ValueError(f"y needs two classes, but has {len(classes)} class")
        self._train(X, labels, sample_weight, "data.label")
        self.classes_ = classes
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """[rows, 2], in the order of `classes_`."""
        probability = self._scores(X)
        return np.column_stack([1 - probability, probability])

    def predict(self, X: Any) -> np.ndarray:
        likelier = self.predict_proba(X).argmax(axis=1)
        return self.classes_[likelier]


class DLRMRegressor(RegressorMixin, _DLRMEstimator):
    """A DLRM for a number, as with `--regression`. It predicts the mean, in the units of `y`.

    Its parameters and attributes are those of `DLRMClassifier`, less `classes_`.
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        y = check_array(column_or_1d(y, warn=True), ensure_2d=False, dtype=float, input_name="y")
        self._train(X, y, sample_weight, "data.regression")
        return self

    def predict(self, X: Any) -> np.ndarray:
        return self._scores(X)


def _is_frame(X: Any) -> bool:
    return hasattr(X, "columns")


def _holds_numbers(column: pa.ChunkedArray) -> bool:
    return pa.types.is_integer(column.type) or pa.types.is_floating(column.type)


def _named(columns: ColumnList, names: list[str]) -> list[str]:
    given = [] if columns is None else [columns] if isinstance(columns, str) else list(columns)
    for column in given:
        if not isinstance(column, str) and not -len(names) <= column < len(names):
            raise ValueError(f"X has {len(names)} columns, so none at position {column}")
    return [column if isinstance(column, str) else names[column] for column in given]


def _weights(sample_weight: Any, labels: np.ndarray) -> np.ndarray:
    weights = check_array(sample_weight, ensure_2d=False, dtype=float, input_name="sample_weight")
    if weights.shape != labels.shape:
        raise ValueError(f"sample_weight has the shape {weights.shape}, but y has {labels.shape}")
    if not weights.any():
        raise ValueError("every sample weight is zero")
    return weights


def _seed(random_state: Any) -> int:
    if isinstance(random_state, numbers.Integral):
        return int(random_state)
    return int(check_random_state(random_state).randint(2**31))
