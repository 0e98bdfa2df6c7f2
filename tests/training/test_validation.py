import pandas as pd
import pytest

import dlrm
from tests import runs


@pytest.mark.parametrize("devices", [1, 3])
def test_validation_gives_what_evaluate_does_with_weights_and_auc_per_user(tmp_path, devices):
    log, valid = (tmp_path / name for name in ("log.csv", "valid.csv"))
    for seed, path in enumerate([log, valid]):
        rows = pd.read_csv(runs.write_clicks(path, rows=2500, seed=seed))
        rows.assign(weight=1 + rows.index // 1000).to_csv(path, index=False)
    settings = {"training.stop_on": "user_auc", "data.user": "user", "data.weight": "weight"}
    settings |= {"tables.placement": "sharded", "tables.shard_above_rows": 10}
    run = runs.train(log, tmp_path / "run", settings, valid=valid, devices=devices, max_steps=9)
    expected = dlrm.load(run).evaluate(valid, user="user")
    [logged] = runs.logged(run, "valid")
    assert expected["users"] > 25
    assert {name: logged[name] for name in expected} == pytest.approx(expected, abs=1e-4)
