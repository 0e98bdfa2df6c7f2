"""The public data sets, as they are published."""

from pathlib import Path

import pytest

from dlrm.config import DataConfig, load_config
from dlrm.data import Scan, prepare
from dlrm.errors import DlrmError
from tests.data.logs import scanned

CONFIGS = Path(__file__).parents[2] / "configs"


@pytest.mark.parametrize(
    ("config", "train", "test", "rows", "clicks", "roles"),
    [
        ("adult.yaml", "adult/adult.data", "adult/adult.test", 16_281, 3846, [8, 6, 0]),
        ("bank.yaml", "bank/bank-additional.csv", "bank", 4119, 451, [10, 9, 1]),
    ],
)
def test_a_short_config_is_enough(shared, tmp_path, config, train, test, rows, clicks, roles):
    config = load_config(CONFIGS / config, {"data.train": str(shared / "data" / train)})
    encoder = prepare(config, tmp_path / "store").encoder
    labels = [batch.labels for batch, _ in Scan(encoder, shared / "data" / test, labelled=True)]
    assert (sum(map(len, labels)), sum(map(sum, labels))) == (rows, clicks)
    assert [len(encoder.roles()[role]) for role in ("categorical", "numeric", "ignore")] == roles


def test_movielens_needs_only_its_label(shared, fit):
    assert fit(shared / "data/movielens/test.csv", label="liked").encoder.roles() == {
        "categorical": ["userId", "movieId"],
        "numeric": ["year"],
        "lists": ["genres"],
        "timestamps": ["timestamp"],
        "vector_columns": [],
        "sequences": {},
        "ignore": [],
    }


def test_criteos_text_and_its_parquet_copy_agree_or_say_why_not(shared, fit):
    folder = shared / "data/criteo-terabyte"
    encoder = fit(folder / "day_0", label=None).encoder
    with pytest.raises(DlrmError, match=r"data\.hex_ids=true"):
        scanned(encoder, folder / "day_11.parquet")
    settings = DataConfig(hex_ids=True)
    text, copy = (
        scanned(encoder, folder / name, labelled=True, settings=settings)
        for name in ("day_11", "day_11.parquet")
    )
    assert text[1:] == copy


def test_training_on_criteos_text_and_its_parquet_copy_says_why_their_ids_differ(shared, fit):
    files = [shared / "data/criteo-terabyte" / name for name in ("day_11", "day_11.parquet")]
    with pytest.raises(DlrmError, match=r"data\.hex_ids=true"):
        fit(files, label=None)
    assert fit(files, label=None, hex_ids=True).notes == []
