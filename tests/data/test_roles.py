import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dlrm.data.schema import infer
from dlrm.errors import DlrmError
from tests.data.logs import as_csv, scanned, shop_rows, vocabulary


def log_of(name, values):
    return as_csv([[n % 2, "k", value] for n, value in enumerate(values)], ["y", "kind", name])


def role_of(store, name):
    return next(role for role, names in store.encoder.roles().items() if name in names)


@pytest.mark.parametrize(
    ("name", "values", "role"),
    [
        ("userId", [5, 9, 5], "categorical"),
        ("movie", ["5.0", "", "7.0"], "categorical"),
        ("orderid", [5, 9, 5], "categorical"),
        ("prepaid", [5, 9, 5], "numeric"),
        ("C14", [20345, 15701], "categorical"),
        ("os", [19, 13], "categorical"),
        ("device_type", [1, 0, 4], "categorical"),
        ("hour", [9, 23], "numeric"),
        ("revenue", [20240131, 20240201], "numeric"),
        ("paid", [5, 9, 5], "numeric"),
        ("user_age", [25, "?", 31], "numeric"),
        ("ratio", ["1e-05", "inf", "-.5"], "numeric"),
        ("agent", ["007", "12"], "categorical"),
        ("token", [10**19 + 1, 10**19 + 2], "categorical"),
        ("version", ["1.2.3", "1.2.4"], "categorical"),
        ("rooms", [1, 2, "4+"], "categorical"),
        ("genres", ["a|b", "a", ""], "lists"),
        ("timestamp", [858350384, 1519235950], "timestamps"),
        ("time_spent", [30, 4000], "numeric"),
        ("when", ["2024-01-31", "2024-02-01T10:00:00Z"], "timestamps"),
        ("nothing", ["", ""], "ignore"),
    ],
)
def test_roles_follow_from_names_and_values(fit, write, name, values, role):
    assert role_of(fit(write(log_of(name, values * 10))), name) == role


def integer_columns():
    generator = np.random.default_rng(0)
    ranks = generator.zipf(1.2, 5000) % 400
    scattered = generator.choice(90_000, 400, replace=False)[ranks]
    return {
        "popular": ("kunde", scattered, "categorical"),
        "even": ("kunde", generator.integers(0, 500, 5000), "categorical"),
        "named_as_amounts": ("kunde_views", scattered, "numeric"),
        "round": ("gehalt", scattered * 100, "numeric"),
        "counts": ("besuche", ranks, "numeric"),
        "bell": ("gewicht", generator.normal(500, 60, 5000).astype(int), "numeric"),
        "mostly_zero": ("umsatz", generator.integers(1, 9999, 5000) * (ranks > 300), "numeric"),
    }


@pytest.mark.parametrize("case", integer_columns())
def test_integers_with_unknown_names_are_ids_if_they_repeat_as_ids_do(fit, write, case):
    name, values, role = integer_columns()[case]
    store = fit(write(log_of(name, values)))
    assert (role_of(store, name), bool(store.notes)) == (role, role == "categorical")


@pytest.mark.parametrize("form", ["%y%m%d%H", "%Y%m%d", "%Y%m%d%H", "%Y%m%d%H%M%S"])
@pytest.mark.parametrize("keys", [{}, {"timestamps": ["hour"]}])
def test_times_written_as_digits_are_times_beside_unix_times(fit, write, form, keys):
    days = pd.date_range("2014-10-21", periods=30)

    def log(times):
        rows = [[n % 2, time, 1701020304 + n] for n, time in enumerate(times)]
        return write(as_csv(rows, ["y", "hour", "ts"]))

    assert fit(log(days.strftime(form)), **keys).fingerprint == fit(log(days)).fingerprint


def test_an_impossible_date_is_not_a_day_in_1970(fit, write):
    encoder = fit(write(log_of("date", [20240131, 20240201]))).encoder
    with pytest.raises(DlrmError, match="20241345 is not a time"):
        scanned(encoder, {"kind": "k", "date": [20241345]})


def test_a_time_after_the_training_period_reads_as_its_end(fit, write):
    encoder = fit(write(log_of("date", pd.date_range("2024-01-01", periods=9)))).encoder
    last, later = scanned(encoder, {"kind": "k", "date": ["2024-01-09", "2024-06-01"]})
    assert later[0] == pytest.approx(last[0], abs=1e-3)


@pytest.mark.parametrize("twin", ["drama", "Drama.", "\N{FULLWIDTH LATIN CAPITAL LETTER D}rama"])
def test_keywords_that_nearly_match_stay_apart_with_a_note(fit, write, twin):
    store = fit(write(log_of("genre", ["Drama", "Comedy", twin])))
    assert len(vocabulary(store.encoder, "genre")) == 3
    assert store.notes == [f"genre holds both 'Drama' and {twin!r}, which are different ids"]


@pytest.mark.parametrize(
    ("early", "late", "role"),
    [("12", "A12", "categorical"), ("", "1.5", "numeric"), ("a", "a|b", "lists")],
)
@pytest.mark.parametrize("skip", [False, True])
def test_inferred_roles_hold_for_the_whole_input(fit, write, monkeypatch, early, late, role, skip):
    monkeypatch.setattr(infer, "_SAMPLE_ROWS", 100)
    files = [write(log_of("x", [early] * 900), "1.csv"), write(log_of("x", [late] * 100), "2.csv")]
    store = fit(files, skip_bad_rows=skip)
    assert (role_of(store, "x"), len(store.train)) == (role, 1000)


@pytest.mark.parametrize("keys", [{}, {"hash_rows": 10}])
def test_a_column_with_a_new_id_in_each_row_is_left_out_unless_named(fit, write, keys):
    path = write(log_of("request", [f"r{n}" for n in range(100)]))
    store = fit(path, **keys)
    assert role_of(store, "request") == "ignore"
    assert store.notes == ["request is left out: it has a different value in each row"]
    assert role_of(fit(path, categorical=["request"], **keys), "request") == "categorical"


def test_ids_that_repeat_only_late_are_kept(fit, write, monkeypatch):
    monkeypatch.setattr(infer, "_SAMPLE_ROWS", 50)
    days = [write(log_of("who", [f"u{n}" for n in range(100)]), f"{day}.csv") for day in "12"]
    assert len(vocabulary(fit(days).encoder, "who")) == 100


def test_a_stated_role_changes_only_its_column(fit, write):
    assert fit(write(as_csv(shop_rows())), numeric=["USER_ID"]).encoder.roles() == {
        "categorical": ["city"],
        "numeric": ["user_id", "price"],
        "lists": ["tags"],
        "timestamps": ["time"],
        "vector_columns": [],
        "sequences": {},
        "ignore": [],
    }


def test_stating_the_inferred_roles_gives_the_same_store(fit, write):
    rows = [[f"r{n}", *row] for n, row in enumerate(shop_rows())]
    path = write(as_csv(rows, ["request", "y", "user_id", "city", "price", "tags", "time"]))
    inferred = fit(path)
    assert fit(path, **inferred.encoder.roles()).fingerprint == inferred.fingerprint


def test_a_leading_row_number_is_left_out(fit, write):
    path = write(as_csv([[n + 1, n % 2, n] for n in range(30)], ["row", "y", "age"]))
    assert [role_of(fit(path), name) for name in ("row", "age")] == ["ignore", "numeric"]


def test_binary_ids_are_ids(fit, tmp_path):
    ids = pa.array([b"\xff" * 16, b"\xfe" * 16], pa.uuid())
    pq.write_table(pa.table({"y": [0, 1], "who": ids}), tmp_path / "log.parquet")
    assert len(vocabulary(fit(tmp_path / "log.parquet").encoder, "who")) == 2


def test_columns_that_hold_neither_ids_nor_numbers_are_left_out(fit, tmp_path):
    columns = {"y": [0, 1], "a": ["x", "z"], "ragged": [[0.5], [0.5, 1]], "about": [{"k": 1}] * 2}
    pq.write_table(pa.table({n: list(c) for n, c in columns.items()}), tmp_path / "log.parquet")
    store = fit(tmp_path / "log.parquet")
    assert store.encoder.roles()["ignore"] == ["ragged", "about"]
    assert len(store.notes) == 2


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"label": None}, "--label"),
        ({"numeric": ["prize"]}, r"no column 'prize' \(is it 'price'\?\)"),
        ({"numeric": ["price"], "ignore": ["price"]}, "'price' is given more than one role"),
        ({"categorical": ["y"]}, "'y' is given more than one role"),
        ({"numeric": ["city"]}, "line 2, column 'city': 'Zürich' is not a number"),
        ({"timestamps": ["city"]}, "'Zürich' is not a time"),
        ({"ignore": ["user_id", "city", "price", "tags", "time"]}, "no column to learn from"),
        ({"overrides": {"price": {"min_count": 2}}}, "min_count for 'price'.*no effect"),
        ({"hash_rows": 9, "max_ids": 5}, "no effect beside data.hash_rows"),
        ({"hash_rows": 9, "overrides": {"city": {"min_count": 2}}}, "'city', which is hashed"),
        ({"positive": "click"}, "'1' looks like a click, but data.positive is 'click'"),
        ({"positive": "5"}, "no training row's label is '5'"),
        ({"features": ["prize"]}, "no column 'prize'"),
        ({"features": ["y", "city"]}, "disagree on y"),
        ({"features": ["city"], "numeric": ["price"]}, "disagree on price"),
        ({"holdout": "tail"}, "no effect beside data.valid"),
        ({"weight": "price"}, "column 'price'.*is not a weight"),
    ],
)
def test_settings_that_do_not_fit_the_file_are_refused(fit, write, keys, message):
    with pytest.raises(DlrmError, match=message):
        fit(write(as_csv(shop_rows())), **keys)
