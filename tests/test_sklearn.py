import tempfile

import joblib
import numpy as np
import polars
import pytest
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder
from sklearn.utils.estimator_checks import parametrize_with_checks

import dlrm
from dlrm.sklearn import DLRMClassifier, DLRMRegressor
from tests.runs import SMALL, clicks, train

EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": "repeated rows change the batches",
    "check_methods_subset_invariance": "float32 rounds differently in batches of other sizes",
}
X = clicks().to_pandas()
Y = X.pop("click")


def small(**parameters):
    return DLRMClassifier(settings=SMALL, device="cpu", **parameters)


@parametrize_with_checks(
    [small(epochs=4, lr=0.1), DLRMRegressor(settings=SMALL, device="cpu", epochs=4, lr=0.1)],
    expected_failed_checks=lambda _: EXPECTED_FAILURES,
)
def test_estimator_checks(estimator, check):
    check(estimator)


def test_it_is_the_model_that_train_makes_and_needs_no_folder(tmp_path, monkeypatch):
    expected = dlrm.load(train(clicks(), tmp_path / "run")).predict(X)
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    fitted = small().fit(X, Y.map({0: "no", 1: "yes"}))
    assert not list(scratch.glob("dlrm*"))
    joblib.dump(fitted, tmp_path / "model.joblib")
    for model in fitted, joblib.load(tmp_path / "model.joblib", mmap_mode="r"):
        np.testing.assert_array_equal(model.predict_proba(X)[:, 1], expected)
    np.testing.assert_allclose(fitted.predict_proba(X[3:4])[:, 1], expected[3:4], atol=1e-6)
    assert list(fitted.predict(X)) == ["yes" if p > 0.5 else "no" for p in expected]


def test_every_form_of_input_gives_the_same_model():
    named = X.set_axis(["x0", "x1", "x2", "x3"], axis=1)
    expected = small().fit(named, Y).predict_proba(named)
    unnamed = X.rename_axis("row").set_axis(range(4), axis=1)
    for rows in unnamed, polars.from_pandas(named), X.to_numpy(), X.to_numpy().tolist():
        np.testing.assert_array_equal(small().fit(rows, Y).predict_proba(rows), expected)


def test_an_arrays_numbers_are_ids_only_where_that_is_stated():
    pipeline = make_pipeline(OrdinalEncoder(), small(categorical=[0], epochs=6))
    assert cross_val_score(pipeline, X[["user", "item"]], Y, cv=2, scoring="roc_auc").min() > 0.75
    roles = pipeline.fit(X[["user", "item"]], Y)[-1].predictor_.encoder.roles()
    assert (roles["categorical"], roles["numeric"]) == (["x0"], ["x1"])
    with pytest.raises(ValueError, match="none at position 9"):
        small(categorical=[9]).fit(X, Y)


def test_a_grid_search_finds_the_rate_that_learns():
    search = GridSearchCV(small(epochs=4), {"lr": [1e-7, 0.05]}, cv=2, scoring="roc_auc")
    assert search.fit(X, Y).best_params_ == {"lr": 0.05} and search.best_score_ > 0.75


def test_the_regressor_predicts_in_the_units_of_y():
    y = 5000 * X.price * (1 + Y)
    predicted = DLRMRegressor(settings=SMALL, device="cpu", epochs=6).fit(X, y).predict(X)
    assert predicted.mean() == pytest.approx(y.mean(), rel=0.1)
    assert np.corrcoef(predicted, y)[0, 1] > 0.8


def test_weights_count():
    plain, weighted = (small(epochs=4).fit(X, Y, w).predict_proba(X) for w in (None, 1 + 9 * Y))
    assert weighted[:, 1].mean() > plain[:, 1].mean() + 0.15
