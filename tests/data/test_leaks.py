"""A column that gives the label away stops the run, unless its role was named."""

import numpy as np
import pandas as pd
import pytest

from dlrm.errors import DlrmError
from tests.data.logs import click_frame

ROWS = 4000
RANDOM = np.random.default_rng(1)
LOG = click_frame(ROWS)
NOISE = RANDOM.random(ROWS)


def outcomes(clicked):
    return {
        "landing": np.where(clicked, "shop", None),
        "dwell": np.where(clicked & (NOISE < 0.9), NOISE * 50, np.nan),
        "stars": np.where(clicked, 4, 1) + (NOISE * 2).astype(int),
        "watched": clicked + NOISE,
        "revenue": np.where(clicked & (NOISE < 0.7), NOISE * 99, 0),
        "order": [f"o{n}" if click else None for n, click in enumerate(clicked & (NOISE < 0.6))],
        "events": np.where(clicked, "view|click", "view|scroll"),
        "bought_at": pd.Series(pd.Timestamp("2024-01-01")).repeat(ROWS).where(clicked).to_numpy(),
    }


@pytest.mark.parametrize("rate", [0.02, 0.3, 0.8])
def test_every_leak_is_named_with_the_ways_on(fit, save, rate):
    clicked = RANDOM.random(ROWS) < rate
    leaks = outcomes(clicked)
    with pytest.raises(DlrmError, match="is given away") as error:
        fit(save(LOG.assign(y=clicked, **leaks)), valid=[])
    ignored = str(error.value).split("--ignore ")[1].split(", ")[0]
    assert set(ignored.split(",")) == set(leaks)
    for way in "--features", "--categorical landing,order", "--lists events", "--timestamps bought":
        assert way in str(error.value)


def test_a_leak_can_be_left_out_or_kept(fit, save):
    path = save(LOG.assign(stars=outcomes(LOG.y.to_numpy() == 1)["stars"]))
    allowed = fit(path, features=["User Id", "item_id", "price"])
    assert allowed.fingerprint == fit(path, ignore=["stars"]).fingerprint
    assert allowed.encoder.roles()["ignore"] == ["stars"]
    assert "stars" in fit(path, numeric=["stars"]).encoder.roles()["numeric"]
    with pytest.raises(DlrmError, match="given away by stars"):
        fit(path, features=["user_id", "stars"])


@pytest.mark.parametrize("ids", [10, 300, 2000])
@pytest.mark.parametrize("rates", [(0.05, 0.95), (0, 0.5), (0.8, 1), (0, 0.03)])
def test_an_id_that_is_merely_strong_is_no_leak(fit, save, ids, rates):
    shop = RANDOM.integers(ids, size=ROWS)
    log = LOG.assign(shop_id=shop, y=np.where(shop % 3, *rates) > NOISE)
    assert "shop_id" in fit(save(log), valid=[]).encoder.roles()["categorical"]


@pytest.mark.parametrize(("label", "message"), [(1, "no negatives"), (0, "no positives")])
def test_one_class_is_refused(fit, save, label, message):
    with pytest.raises(DlrmError, match=message):
        fit(save(LOG.assign(y=label)))


def test_kuairands_outcomes_are_found_and_its_features_pass(shared, fit):
    path = shared / "data/kuairand/train.parquet"
    with pytest.raises(DlrmError, match="given away by long_view, play_time_ms:"):
        fit(path, label="is_click", valid=[])
    assert fit(path, label="is_click", valid=[], ignore=["long_view", "play_time_ms"])


@pytest.mark.parametrize(
    ("file", "label"),
    [
        ("census/train.parquet", "label"),
        ("movielens-next/train.parquet", "label"),
        ("movielens-later/train.parquet", "liked"),
        ("bank/bank-additional.csv", "y"),
    ],
)
def test_the_public_sets_features_pass(shared, fit, file, label):
    assert fit(shared / "data" / file, label=label, valid=[]).encoder.roles()["ignore"] == []


@pytest.mark.parametrize("start", [0.5, 0.85])
@pytest.mark.parametrize("holdout", ["tail", "random"])
def test_a_leak_that_begins_late_is_found(fit, save, start, holdout):
    dwell = pd.Series(LOG.y * NOISE).where(LOG.index >= start * ROWS)
    with pytest.raises(DlrmError, match="given away by dwell"):
        fit(save(LOG.assign(dwell=dwell)), valid=[], holdout=holdout)


def test_a_lists_length_may_leak_but_a_few_sure_items_do_not(fit, save):
    pages = ["|".join(RANDOM.choice(list("abcdefgh"), 2 + click)) for click in LOG.y]
    with pytest.raises(DlrmError, match="given away by pages"):
        fit(save(LOG.assign(pages=pages)))
    assert fit(save(LOG.assign(y=(LOG.item_id < 3) | (NOISE < 0.03))))
