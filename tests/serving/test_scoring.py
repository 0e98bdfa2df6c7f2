import json

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from starlette.exceptions import HTTPException

import dlrm
from dlrm.serving import scoring
from dlrm.serving.limits import MAX_ROWS, read_query
from dlrm.serving.monitoring import Monitor
from dlrm.serving.watcher import ModelWatcher

ROW = {"user": "u4", "item": "i1", "shop": "7", "price": 3.5, "tags": "a|b", "time": 1700000000}
ODD = {
    "user": ["u1", "new", "", "é", 4, ["u1"], {"a": 1}],
    "shop": ["260", 260, 260.0, 1e-7, 2.0**60, 10**30, True],
    "price": [1, -2, "7.5", "n/a", "cheap", 10**30, 10**400, 2**53 + 1, float("inf"), False, []],
    "tags": ["c", "", "['a', 'b']", ["a", "c"], ["a|b"], [], [None, 1], [["a"]], 3, {"a": "b"}],
    "time": [
        *(1705000000, 1705000000123, 1705000000.5, "1705000000", 20240131, 2024013112, 5, True),
        *("2024-01-31", "2024-01-31T10:00:00+02:00", "01/02/2024", "13/02/2024", "02/13/2024"),
    ],
}
ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=1), inner),
    max_leaves=4,
)
CHANGES = st.sampled_from([{name: v} for name, values in ODD.items() for v in [None, *values]])
ROWS = st.one_of(
    CHANGES.map(ROW.__or__),
    CHANGES.map(ROW.__or__),
    st.dictionaries(st.sampled_from([*ROW, "User", "other"]), ANY_JSON, max_size=2).map(ROW.__or__),
    st.sampled_from([{k: v for k, v in ROW.items() if k != name} for name in ROW]),
)
CANDIDATES = ROWS.map(lambda row: row | {"item": ["i1", "i2", "i3"]})


@pytest.fixture(scope="module")
def watcher(timed_run):
    return ModelWatcher(timed_run, {})


def query(rows):
    return read_query(json.dumps({"rows": rows}).encode())


def together(watcher, requests):
    return scoring.score_together(watcher.predictor, list(map(query, requests)), Monitor(watcher))


def assert_scored_as_alone(watcher, requests):
    for rows, answer in zip(requests, together(watcher, requests), strict=True):
        try:
            alone = watcher.predictor.predict(rows)
        except dlrm.DlrmError as error:
            assert isinstance(answer, scoring.UnreadableRowsError) and str(answer) == str(error)
        else:
            np.testing.assert_allclose(answer["probability"], alone, atol=1e-6, rtol=0)


@settings(max_examples=60)
@given(st.lists(ROWS | st.lists(ROWS, max_size=2) | CANDIDATES, min_size=1, max_size=8))
@example([[], {}, ROW | {"user": [], "item": [["i1"]]}])
def test_a_request_is_answered_as_it_is_alone(watcher, requests):
    assert_scored_as_alone(watcher, requests)


@pytest.mark.parametrize("column", ODD)
def test_no_value_changes_how_its_neighbour_is_read(watcher, column):
    rows = [ROW | {column: value} for value in [None, *ODD[column]]]
    for n, first in enumerate(rows):
        for second in rows[:n]:
            assert_scored_as_alone(watcher, [[first], [second]])


def test_plain_requests_are_parsed_as_one_table(watcher, monkeypatch):
    parsed, scan = [], scoring.Scan
    monkeypatch.setattr(scoring, "Scan", lambda *a, **k: parsed.append(a[1]) or scan(*a, **k))
    together(watcher, [ROW, [ROW, ROW], ROW | {"price": 2, "user": None}])
    assert list(map(len, parsed)) == [4]


@pytest.mark.parametrize(
    ("rows", "status"),
    [
        ("log.csv", 400),
        (["log.csv"], 400),
        ([ROW, 3], 400),
        (None, 400),
        ([{}] * (MAX_ROWS + 1), 413),
        (ROW | {"item": ["i1"] * (MAX_ROWS + 1)}, 413),
        (ROW | {"item": dict.fromkeys(range(MAX_ROWS + 1), "i1")}, 413),
        (ROW | {"item": ["i1"] * 1000, "user": "u" * 100_000}, 413),
        (ROW | {"item": ["i1"] * 1000, "tags": [["a"] * 100_000]}, 413),
        ([{str(n): 1} for n in range(4000)], 413),
    ],
    ids=lambda value: type(value).__name__,
)
def test_paths_and_rows_past_the_limits_are_refused_unread(rows, status):
    with pytest.raises(HTTPException) as refused:
        query(rows)
    assert refused.value.status_code == status
