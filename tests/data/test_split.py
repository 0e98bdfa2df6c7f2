"""No row both trains and validates, and the rows held out are kept for the final model."""

import os
import shutil

import numpy as np
import pandas as pd
import pytest

from dlrm.config import load_config
from dlrm.data import UnseenRows, prepare
from dlrm.data.encode import history
from dlrm.errors import DlrmError
from tests.data.logs import click_frame, vocabulary

NUMBERED = {"numeric_transform": "none", "numeric": ["n"], "ignore": ["price"]}
LOG = click_frame(6000).assign(n=np.arange(6000))


def numbers(samples):
    return {n for batch in samples.batches(4096) for n in batch.dense[:, 0].int().tolist()}


@pytest.mark.parametrize("pattern", ["days", "days/day_*", "**/*.csv"])
@pytest.mark.parametrize("link", [None, os.symlink, os.link])
def test_a_validation_file_never_trains(fit, save, tmp_path, pattern, link):
    *_, valid = (save(LOG[1500 * day :][:1500], f"days/day_{day}.csv") for day in range(4))
    if link:
        link(valid, valid := tmp_path / "latest")
    store = fit(tmp_path / pattern, valid=[str(valid)], **NUMBERED)
    assert (numbers(store.train), store.held_out) == (set(range(4500)), None)
    assert numbers(store.valid) == set(range(4500, 6000))
    assert store.notes[0].startswith("training on 3 file(s), without the validation file")


def test_a_file_and_a_link_to_it_are_read_once(fit, save, tmp_path):
    path = save(LOG, "twice/day.csv")
    (tmp_path / "twice/latest.csv").symlink_to("day.csv")
    once = fit(path, valid=[]).fingerprint
    assert fit(path.parent, valid=[]).fingerprint == fit([path, path], valid=[]).fingerprint == once


@pytest.mark.parametrize(
    ("name", "message"), [("log.csv", "both"), ("copy.parquet", "also trained")]
)
def test_validating_on_nothing_but_training_rows_is_refused(fit, save, name, message):
    with pytest.raises(DlrmError, match=message):
        fit(save(LOG), valid=[str(save(LOG, name))])


def test_validation_rows_that_also_train_are_not_validated_on(fit, save):
    store = fit(save(LOG[:4000]), valid=[str(save(LOG[3000:], "valid.csv"))], **NUMBERED)
    assert numbers(store.valid) == set(range(4000, 6000))
    assert "the 2,000 of 3,000 rows that were never trained on" in store.notes[-1]


@pytest.mark.parametrize("holdout", ["auto", "tail"])
def test_rows_that_two_exports_share_never_validate_and_train(fit, save, holdout):
    store = fit(
        [save(LOG[:5800], "1.csv"), save(LOG[3000:], "2.csv")],
        valid=[],
        holdout=holdout,
        **NUMBERED,
    )
    assert len(numbers(store.valid)) >= 200 and not numbers(store.valid) & numbers(store.train)


@pytest.mark.parametrize("times", [2, LOG.y * 3 + 1])
def test_copies_of_a_row_stay_on_one_side(fit, save, times):
    log = LOG.loc[LOG.index.repeat(times)].sample(frac=1, random_state=0)
    store = fit(save(log), valid=[], **NUMBERED)
    assert len(store.valid) > 900 and not numbers(store.valid) & numbers(store.train)


def test_a_row_is_known_again_with_a_late_click_and_another_export_time(fit, save):
    first = fit(
        save(LOG[:4000].assign(export="2024-01-01", y=LOG.y * (LOG.n % 3 > 0))),
        valid=[],
        **NUMBERED,
    )
    second = fit(
        save(LOG[2000:].assign(export="2024-01-02"), "2.csv"), valid=[], base=first.final_encoder
    )
    assert min(numbers(second.valid)) >= 4000


@pytest.mark.parametrize("columns", [["item_id", "y"], ["user_id", "item_id", "y"]])
def test_rows_that_only_look_alike_all_count(fit, save, columns):
    first, second = (save(click_frame(seed=seed)[columns], f"{seed}.csv") for seed in (1, 2))
    assert len(fit(first, valid=[str(second)]).valid) == 3000
    assert len(fit([first, second], valid=[]).valid) == 600
    assert len(fit(second, valid=[], base=fit(first, valid=[]).final_encoder).valid) == 300


@pytest.mark.parametrize("remembered", [history.SKETCH_ROWS, 1500])
@pytest.mark.parametrize("shuffled", [False, True])
def test_a_sliding_window_validates_on_rows_that_no_ancestor_learned(
    fit, save, monkeypatch, remembered, shuffled
):
    monkeypatch.setattr(history, "SKETCH_ROWS", remembered)
    base, learned = None, set()
    for n, window in enumerate([LOG[:3000], LOG[1000:4000], LOG[4000:5000], LOG[:6000]]):
        window = window.sample(frac=1, random_state=n) if shuffled else window
        store = fit(save(window, f"{n}.csv"), valid=[], base=base, **NUMBERED)
        assert len(store.valid) >= 100 and not numbers(store.valid) & learned
        assert numbers(store.train) | numbers(store.held_out) == set(window.n)
        base, learned = store.final_encoder, learned | set(window.n)


def test_rows_that_were_all_learned_before_validate_nothing(fit, save):
    path = save(LOG)
    first = fit(path, valid=[])
    again = fit(path, valid=[], base=first.final_encoder)
    assert (len(again.train), len(again.valid), again.held_out) == (6000, 0, None)
    assert "nothing is validated" in again.notes[-1]
    with pytest.raises(DlrmError, match="behind --init-from"):
        fit(
            save(click_frame(seed=1).assign(n=0), "new.csv"),
            valid=[str(path)],
            base=first.final_encoder,
        )
    with pytest.raises(DlrmError, match="has learned its validation rows"):
        prepare(load_config(None, {"data.train": str(first.path)}), path, first.final_encoder)


def test_only_the_final_vocabulary_knows_the_held_out_ids(fit, save):
    log = LOG.assign(item_id=LOG.item_id.mask(LOG.n >= 5400, 777))
    store = fit(save(log), valid=[], holdout="tail", **NUMBERED)
    known = vocabulary(store.encoder, "item_id")
    assert "777" not in known and vocabulary(store.final_encoder, "item_id") == [*known, "777"]
    assert numbers(store.held_out) == numbers(store.valid) == set(range(5400, 6000))
    assert next(store.valid.batches(600)).ids[:, 1].unique().tolist() == [1]
    assert next(store.held_out.batches(600)).ids[:, 1].unique().tolist() == [52]


def test_new_ids_take_the_rows_of_the_least_recently_seen(fit, save):
    base = None
    for day, (ids, expected) in enumerate(
        [("aaaabbbcc", "abc"), ("aacc", "abc"), ("ddcc", "adc"), ("eeff" + "f" * 5, "fde")]
    ):
        frame = pd.DataFrame({"id": list(ids), "y": np.arange(len(ids)) % 2})
        encoder = fit(save(frame, f"{day}.csv"), base=base, max_ids=3).encoder
        assert "".join(vocabulary(encoder, "id")) == expected
        assert not base or encoder.extends(base)
        base, changed = encoder, base and encoder.new_rows(base)
    assert changed["id"].tolist() == [2, 4]


def test_a_new_day_may_state_a_default_that_the_base_had_changed(fit, save):
    base = fit(save(LOG), negative_rate=0.2).encoder
    path = save(click_frame(seed=1).assign(n=0), "new.csv")
    assert fit(path, base=base).encoder.settings.negative_rate == 0.2
    assert fit(path, base=base, negative_rate=1).encoder.settings.negative_rate == 1


@pytest.mark.parametrize("tags", ["", "a|b"])
def test_rows_that_only_a_later_day_looks_up_get_a_share_of_training(fit, save, tags):
    times = pd.date_range("2024-01-01", periods=6000, freq="30s")  # From Monday to Wednesday.
    store = fit(save(LOG.drop(columns="n").assign(time=times, tags=tags)))
    edit = UnseenRows(store.encoder, store.train, 0.01).editor(0)
    plain, edited = (
        next(store.train.batches(6000, edit=e)).ids.view(6000, -1) for e in (None, edit)
    )
    tables = [table.name for table in store.encoder.tables]
    shown = {
        name: set(edited[:, n].tolist()) - set(plain[:, n].tolist())
        for n, name in enumerate(tables)
    }
    assert shown["user_id"] == shown["time:day"] == shown.get("tags", {1}) == {1}
    assert (shown["time:weekday"], shown["time:hour"]) == ({4, 5, 6, 7}, set())
    assert (plain != edited).sum(1).max() == 1


def test_a_store_with_any_damaged_byte_is_prepared_again_or_refused(save, tmp_path):
    config = load_config(None, {"data.train": str(save(LOG[:300])), "data.label": "y"})
    whole = prepare(config, tmp_path / "whole")
    files = [path for path in whole.path.rglob("*.*") if path.stat().st_size]
    assert len(files) > 20
    for n, file in enumerate(files):
        out = shutil.copytree(whole.path, tmp_path / str(n))
        content = bytearray(file.read_bytes())
        content[len(content) // 2] ^= 1
        (out / file.relative_to(whole.path)).write_bytes(content)
        with pytest.raises(DlrmError, match="damaged"):
            prepare(load_config(config, {"data.train": str(out)}), tmp_path / "unused")
        if n % 6 == 0:
            assert prepare(config, out).fingerprint == whole.fingerprint
            assert (out / file.relative_to(whole.path)).read_bytes() == file.read_bytes()


TIMES = pd.Series(pd.date_range("2024-01-01", periods=6000, freq="1min"))


def test_a_log_nearly_in_time_order_holds_out_its_tail(fit, save):
    late = pd.to_timedelta(np.random.default_rng(0).exponential(30, 6000), "min")
    store = fit(save(LOG.assign(time=TIMES - late)), valid=[], **NUMBERED)
    assert numbers(store.valid) == set(range(5400, 6000)) and "nearly in order" in store.notes[-1]


@pytest.mark.parametrize("holdout", ["auto", "time"])
def test_a_reversed_or_shuffled_log_can_hold_out_its_latest_rows(fit, save, holdout):
    log = LOG.assign(time=TIMES)
    log = log[::-1] if holdout == "auto" else log.sample(frac=1, random_state=0)
    store = fit(save(log), valid=[], holdout=holdout, **NUMBERED)
    assert numbers(store.valid) == set(range(5400, 6000))


def test_users_can_be_held_out_whole(fit, save):
    store = fit(save(LOG), valid=[], holdout="user", user="user_id", **NUMBERED)
    train, valid = (set(LOG.user_id[list(numbers(rows))]) for rows in (store.train, store.valid))
    assert 4 < len(valid) < 20 and not train & valid and len(train | valid) == 100
    assert len(set(store.valid.spread(6000).users)) == len(valid)
