import multiprocessing
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars
import pyarrow.compute as pc
import pytest

import dlrm
from tests.runs import checkpoints, clicks, logged, train


@pytest.fixture(scope="module")
def model(trained):
    return dlrm.load(trained)


def test_every_form_of_rows_scores_alike(model, log):
    table, expected = clicks().drop_columns("click"), model.predict(log)
    forms = [
        table,
        table.to_pandas(),
        polars.from_arrow(table),
        table.to_pydict(),
        table.to_pylist(),
    ]
    for rows in forms:
        np.testing.assert_allclose(model.predict(rows), expected, atol=1e-6)
    np.testing.assert_allclose(model.predict(log, batch_size=7), expected, atol=1e-6)
    np.testing.assert_allclose(model.predict(table.to_pylist()[3]), expected[3:4], atol=1e-6)
    assert model.predict([]).shape == model.predict(table.slice(0, 0)).shape == (0,)


def test_lone_values_stand_for_every_candidate(model):
    items, user = ["i1", "i2", "never seen"], {"user": "u4", "price": 3.5, "tags": "a|b"}
    one_by_one = [model.predict(user | {"item": item})[0] for item in items]
    np.testing.assert_allclose(model.predict(user | {"item": items}), one_by_one, atol=1e-6)
    assert len(set(one_by_one)) == 3


def test_threads_do_not_disturb_each_other(model):
    requests = [clicks(1 + 300 * (seed % 4), seed) for seed in range(24)]
    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(model.predict, requests))
    for rows, scores in zip(requests, together, strict=True):
        np.testing.assert_allclose(scores, model.predict(rows), atol=1e-6)


def test_a_checkpoint_scores_with_nothing_else_at_hand(trained, log, tmp_path):
    last, ignore = checkpoints(trained)[-1], shutil.ignore_patterns("optimizer.*")
    copy = shutil.copytree(last, tmp_path / "copy", ignore=ignore)
    np.testing.assert_array_equal(dlrm.load(copy).predict(log), dlrm.load(last).predict(log))


def test_int8_tables_score_nearly_alike(trained, model, log):
    quantized = dlrm.load(trained, quantize="int8")
    assert quantized.model.tables.weight.element_size() == 1
    assert 0 < np.abs(quantized.predict(log) - model.predict(log)).max() < 0.01


def test_metrics_by_a_column_are_those_of_its_rows_alone(model):
    rows = clicks(seed=3)
    results = model.evaluate(rows, by="item", user="item")
    for item, metrics in results["by"].items():
        alone = model.evaluate(rows.filter(pc.field("item") == item), user="item")
        assert metrics == pytest.approx(alone, 1e-4)
    weighted = sum(group["auc"] * group["rows"] for group in results["by"].values()) / len(rows)
    assert (results["user_auc"], results["users"]) == (pytest.approx(weighted), 12)


def test_probabilities_are_corrected_for_down_sampling(tmp_path):
    run = train(clicks(8000), tmp_path, {"data.negative_rate": 0.3})
    assert dlrm.load(run).evaluate(clicks(8000, 1))["calibration"] == pytest.approx(1, abs=0.1)
    assert logged(run, "valid")[-1]["calibration"] == pytest.approx(1, abs=0.15)


def test_changes_to_the_model_reach_scores_that_were_being_replayed(trained):
    predictor, rows = dlrm.load(trained), clicks(4).to_pylist()
    network, calls = predictor.model, []
    before = [predictor.predict(rows) for _ in range(5)][-1]
    network.share_memory()
    for _ in range(5):
        np.testing.assert_array_equal(predictor.predict(rows), before)
    network.load_state_dict({key: 0 * v for key, v in network.state_dict().items()}, assign=True)
    assert all((predictor.predict(rows) == 0.5).all() for _ in range(5))
    network.network.top.register_forward_hook(lambda *_: calls.append(None))
    assert len([predictor.predict(rows) for _ in range(5)]) == len(calls)
    network.bfloat16()
    with pytest.raises(TypeError, match="fp32 only"):
        predictor.predict(rows)


def test_a_forked_server_scores_too(model, log):
    expected = model.predict(log)
    with multiprocessing.get_context("fork").Pool(1, _FORKED.append, [model]) as pool:
        np.testing.assert_array_equal(pool.apply_async(score_forked, [log]).get(60), expected)


_FORKED = []


def score_forked(log):
    return _FORKED[0].predict(log)


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_pickled_model_scores_alike_in_another_process(trained, log, quantize):
    model = dlrm.load(trained, quantize=quantize)
    expected = [model.predict(log, batch_size=50) for _ in range(2)][-1]
    program = (
        "import pickle, sys, dlrm; model = pickle.load(sys.stdin.buffer); "
        "print(*model.predict(sys.argv[1]))"
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", program, log], input=pickle.dumps(model)
    )
    np.testing.assert_allclose(list(map(float, printed.split())), expected, atol=1e-6)


def test_requests_from_new_users_are_noted_once(trained, caplog):
    model = dlrm.load(trained)
    with caplog.at_level("INFO", "dlrm"):
        for user in range(50):
            model.predict(
                {"user": f"new{user}", "item": ["i1", f"i{user}"], "price": 1, "tags": "a"}
            )
    assert caplog.text.count("most ids are unknown in user") == 1 and len(caplog.records) == 2


def test_groups_come_in_order_and_with_their_own_users(model):
    rows = clicks(seed=3).append_column("day", [[str(n % 12 - 1) for n in range(600)]])
    groups = model.evaluate(rows, by="day", user="item")["by"]
    assert list(groups) == [str(day) for day in range(-1, 11)]
    alone = model.evaluate(rows.filter(pc.field("day") == "3"), user="item")
    assert groups["3"] == pytest.approx(alone, 1e-4)
    assert list(model.evaluate(rows, by="item")["by"]) == [f"i{n}" for n in range(12)]
