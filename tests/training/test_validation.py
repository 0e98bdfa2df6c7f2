import pytest

import dlrm
from tests import runs


@pytest.mark.parametrize("devices", [1, 3])
def test_validation_gives_what_evaluate_does_with_auc_per_user(log, tmp_path, devices):
    valid = runs.write_clicks(tmp_path / "valid.csv", rows=2500, seed=1)
    settings = {"training.stop_on": "user_auc", "data.user": "user"}
    settings |= {"tables.placement": "sharded", "tables.shard_above_rows": 10}
    run = runs.train(log, tmp_path / "run", settings, valid=valid, devices=devices, max_steps=9)
    expected = dlrm.load(run).evaluate(valid, user="user")
    [logged] = runs.logged(run, "valid")
    assert expected["users"] > 25
    assert {name: logged[name] for name in expected} == pytest.approx(expected, abs=1e-4)
