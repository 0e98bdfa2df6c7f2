import json
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

from dlrm.config import load_config, load_settings
from dlrm.data import Scan, UnseenRows, prepare
from dlrm.data.encode.rows import Rows
from dlrm.errors import DlrmError
from tests.data.logs import vocabulary

HISTORY = {"history": "item"}


def watch_frame(rows=400, seed=0, items=20, longest=6):
    random = np.random.default_rng(seed)
    histories = [random.integers(items, size=n) for n in random.integers(longest + 1, size=rows)]
    return pd.DataFrame(
        {
            "history": [[f"i{n}" for n in history] for history in histories],
            "item": [f"i{n}" for n in random.integers(items, size=rows)],
            "tags": random.choice(["a|b", "b", "c|a|d"], rows),
            "y": random.integers(2, size=rows),
        }
    )


def spelled(encoder, sequence):
    """Each row's ids as text. An unknown one is `?`."""
    words = [None, "?", *vocabulary(encoder, "item")]
    assert all(sorted(row, key=lambda n: n >= 0) == row for row in sequence.tolist())
    return [[words[n] for n in row if n >= 0] for row in sequence.tolist()]


@pytest.fixture
def encoder(fit, save):
    return fit(save(watch_frame(), "log.parquet"), sequences=HISTORY).encoder


@pytest.mark.parametrize("join", [None, "|".join, " ".join, ",".join, str])
def test_a_history_keeps_its_latest_ids_in_order(fit, save, join):
    frame = watch_frame()
    written = frame.assign(history=frame.history.map(join)) if join else frame
    path = save(written, "log.csv" if join else "log.parquet")
    store = fit(path, sequences=HISTORY, max_length=4)
    assert [table.name for table in store.encoder.shape.tables] == ["item", "tags"]
    assert store.encoder.shape.sequences == (("history", "item", 4),)
    expected = [history[-4:] for history in frame.history]
    for batches in (
        store.train.batches(64),
        (b for b, _ in Scan(store.encoder, path, labelled=True)),
    ):
        found = torch.cat([batch.sequences[0] for batch in batches])
        assert found.dtype == torch.int32 and spelled(store.encoder, found) == expected


PRINTED = {
    "NumPy's integers": lambda ids: str(list(np.array(ids, int))),
    "NumPy's text": lambda ids: str(list(np.array(ids, str))),
    "NumPy's floats": lambda ids: str(np.array([*ids, np.nan], float)),
    "None among text": lambda ids: str([None, *map(str, ids), None, None]),
    "JSON's null": lambda ids: json.dumps([None, *ids]),
}


@pytest.mark.parametrize("form", PRINTED)
def test_a_printed_history_holds_the_items_own_ids(fit, save, form):
    histories = [[1, 20, 3], [], [20]] * 10
    frame = pd.DataFrame({"history": histories, "item": [1, 20, 3] * 10, "y": [0, 1] * 15})
    printed = frame.assign(history=frame.history.map(PRINTED[form]))
    ours, plain = (fit(save(each), sequences=HISTORY) for each in (printed, frame))
    assert ours.fingerprint == plain.fingerprint


@pytest.mark.parametrize(
    ("pad", "at_end", "join", "keys"),
    [
        (0, True, None, {}),
        (-1, False, str, {}),
        (0, False, lambda ids: str(np.array(ids)), {}),
        (-1, True, lambda ids: str(np.array(ids, float)), {}),
        ("<PAD>", True, " ".join, {}),
        (99, True, None, {"missing": [99]}),
    ],
)
def test_a_padded_history_reads_as_the_plain_one(fit, save, pad, at_end, join, keys):
    frame, kind = watch_frame(), type(pad)
    frame["item"] = [kind(int(id[1:]) + 1) for id in frame["item"]]
    frame["history"] = [[kind(int(id[1:]) + 1) for id in ids] for ids in frame.history]
    fill = [[pad] * (12 - len(ids)) for ids in frame.history]
    lists = [ids + f if at_end else f + ids for ids, f in zip(frame.history, fill, strict=True)]
    padded = frame.assign(history=[*map(join or list, lists)])
    settings = {"sequences": HISTORY, "max_length": 4}
    path = save(padded, "padded.csv" if join else "padded.parquet")
    ours = fit(path, overrides={"history": keys}, **settings)
    plain = fit(save(frame, "plain.parquet"), **settings)
    assert ours.fingerprint == plain.fingerprint
    assert any(f"padded with '{pad}'" in note for note in ours.notes) == (not keys)
    scored = (ours.encoder.encode_rows(each[:9]).sequences[0] for each in (padded, frame))
    assert torch.equal(*scored)


def test_a_new_day_can_name_its_padding(fit, save, encoder):
    frame = watch_frame()
    padded = save(frame.assign(history=[[*ids, "none"] for ids in frame.history]), "day.parquet")
    later = fit(padded, base=encoder, overrides={"history": {"missing": ["none"]}})
    assert later.fingerprint == fit(save(frame, "plain.parquet"), base=encoder).fingerprint


@pytest.mark.parametrize("items, length", [(2, 2), (2, 3), (3, 8), (50, 5)])
def test_an_item_that_is_called_0_is_no_padding(fit, save, items, length):
    ids = np.random.default_rng(0).integers(items, size=(400, length + 1))
    frame = pd.DataFrame({"history": list(ids[:, 1:]), "item": ids[:, 0], "y": [0, 1] * 200})
    store = fit(save(frame, "log.parquet"), sequences=HISTORY)
    assert (store.encoder.encode_rows(frame).sequences[0] >= 0).all()


def test_only_what_printing_added_is_taken_out(fit, save):
    ids = ["a null b", "nanny", "x-None", "No. 1. x"]
    frame = pd.DataFrame({"history": [[*ids, None]] * 8, "item": ids * 2, "y": [0, 1] * 4})
    encoder = fit(save(frame), sequences=HISTORY).encoder
    assert sorted(vocabulary(encoder, "item")) == sorted(ids)
    with pytest.raises(DlrmError, match="has lost its middle"):
        encoder.encode_rows({"history": str(np.arange(2000)), "item": "nanny"})


@pytest.mark.parametrize(
    ("change", "note"),
    [
        (list, None),
        (lambda ids: [word[1:] for word in ids], r"100% of the ids in history, such as '\d+', are"),
        (">".join, "history.list_separator"),
        (lambda _: [], "history is empty in every row"),
    ],
)
def test_a_history_that_does_not_hold_the_items_ids_gets_a_warning(fit, save, change, note):
    frame = watch_frame()
    store = fit(save(frame.assign(history=frame.history.map(change))), sequences=HISTORY)
    warnings = [each for each in store.notes if each.startswith("warning")]
    assert re.search(note, *warnings) if note else not warnings


def test_a_history_that_only_clicks_have_stops_the_run(fit, save):
    frame = watch_frame(1000)
    frame["history"] = [[*row.history, "x"] * row.y for row in frame.itertuples()]
    with pytest.raises(DlrmError, match=r"given away by history.*how long it is"):
        fit(save(frame, "log.parquet"), sequences=HISTORY)


def test_the_other_inputs_are_as_without_the_history(fit, save):
    path = save(watch_frame(), "log.parquet")
    ours, plain = fit(path, sequences=HISTORY), fit(path, ignore=["history"])
    ours, plain = (next(store.train.batches(400)) for store in (ours, plain))
    assert torch.equal(ours.offsets, plain.offsets) and len(ours.ids) == len(plain.ids)


def test_a_hashed_item_has_the_same_row_in_a_history(fit, save):
    store = fit(save(watch_frame(), "log.parquet"), sequences=HISTORY, hash_rows=1000)
    batch = store.encoder.encode_rows([{"item": "new", "history": ["i1", "new"], "tags": None}])
    assert batch.sequences[0][0, -1] == batch.ids[0] != batch.sequences[0][0, -2]
    (scanned, _), *_ = Scan(store.encoder, watch_frame(), labelled=False)
    assert torch.equal(scanned.sequences[0], next(store.train.batches(400)).sequences[0])


def test_an_event_counts_once_however_many_later_histories_repeat_it(fit, save):
    events = [f"i{n % 3}" for n in range(200)]
    events[50] = "once"
    events[100:200:20] = ["often"] * 5
    rows = [{"history": events[n : n + 10], "item": "i0", "y": n % 2} for n in range(190)]
    encoder = fit(save(pd.DataFrame(rows), "log.parquet"), sequences=HISTORY, min_count=5).encoder
    assert sorted(vocabulary(encoder, "item")) == ["i0", "i1", "i2", "often"]


def test_the_length_is_the_logs_longest_and_stays(fit, save):
    first = fit(save(watch_frame(), "one.parquet"), sequences=HISTORY, valid=[])
    longer = save(watch_frame(seed=1, items=30, longest=70), "two.parquet")
    later = fit(longer, base=first.encoder)
    for encoder in first.encoder, first.final_encoder, later.encoder:
        assert encoder.shape.sequences[0].length == 6
    assert later.encoder.extends(first.encoder) and "i29" in vocabulary(later.encoder, "item")
    assert fit(longer, sequences=HISTORY).encoder.shape.sequences[0].length == 50
    with pytest.raises(DlrmError, match=r"data\.max_length is 9"):
        fit(longer, base=first.encoder, max_length=9)


@pytest.mark.parametrize(
    "history", [[["i1", "new", "i2"]], "i1|new|i2", pa.array([["i1", "new", "i2"]])]
)
def test_a_history_given_once_is_encoded_once(encoder, history):
    rows = {"item": ["i1", "i2", "i3"], "history": history, "tags": "a"}
    scan = Scan(encoder, rows, labelled=False)
    (block,) = scan.blocks()
    for batch in block.rows.batch(), encoder.encode_rows(rows):
        assert len(batch) == 3 and spelled(encoder, batch.sequences[0]) == [["i1", "?", "i2"]]
    assert scan.id_counts["history"] == (1, 3)
    joined = Rows.joined([block.rows] * 2).batch()
    assert spelled(encoder, joined.sequences[0]) == [["i1", "?", "i2"]] * 6


def test_a_flat_history_is_never_taken_for_a_column(encoder):
    rows = {"history": ["i1", "i2", "i3"], "tags": "a"}
    for form in list, np.array, pd.Series, pa.array, iter, lambda _: torch.arange(3):
        with pytest.raises(DlrmError, match=r"flat list.*\[\[1, 2, 3\]\]"):
            encoder.encode_rows(
                rows | {"item": ["i4", "i5", "i6"], "history": form(rows["history"])}
            )
    assert spelled(encoder, encoder.encode_rows(rows | {"item": "i4"}).sequences[0]) == [
        rows["history"]
    ]
    each = encoder.encode_rows({"history": ["i1|i2", "i3"], "item": ["i4", "i5"], "tags": "a"})
    assert spelled(encoder, each.sequences[0]) == [["i1", "i2"], ["i3"]]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"sequences": "history=itme"}, "no column 'itme'"),
        ({"sequences": "history=tags"}, "'tags', which must hold one id a row"),
        ({"sequences": "history=y"}, "is in data.label"),
        ({"sequences": "history=history"}, "is in data.sequences"),
        ({"sequences": HISTORY, "ignore": ["item"]}, "is in data.ignore"),
        ({"sequences": HISTORY, "lists": ["history"]}, "more than one role"),
        ({"sequences": "history"}, "as in history=item"),
        ({"sequences": HISTORY, "max_length": 2000}, "1024"),
        ({"max_length": 5}, "no effect without --sequence"),
        ({"sequences": HISTORY, "overrides": {"history": {"dim": 4}}}, "no effect on a column"),
    ],
)
def test_a_sequence_that_cannot_be_is_refused(fit, save, keys, message):
    with pytest.raises(DlrmError, match=message):
        fit(save(watch_frame(), "log.parquet"), **keys)


def test_whole_numbers_that_a_history_refers_to_are_ids(fit, save):
    frame = pd.DataFrame({"seen": [[1, 2], [3]] * 30, "x": range(60), "y": [0, 0, 1] * 20})
    encoder = fit(save(frame, "log.parquet"), sequences="Seen=X").encoder
    assert encoder.settings.sequences == {"seen": "x"} and len(vocabulary(encoder, "x")) == 60


@pytest.mark.parametrize("items", [10, 1000])
def test_a_history_built_after_the_event_stops_the_run(fit, save, items):
    frame = watch_frame(1000, items=items)
    frame["history"] = [row.history + [row.item] * row.y or ["x"] for row in frame.itertuples()]
    frame["history"] = [
        [*row.history, "x"] if row.history[-1] == row.item and not row.y else row.history
        for row in frame.itertuples()
    ]
    path = save(frame, "log.parquet")
    with pytest.raises(DlrmError, match="given away by history: whether it holds the row's own"):
        fit(path, sequences=HISTORY)
    assert fit(path, sequences=HISTORY, overrides={"history": {"leak_check": False}})


def test_training_hides_some_ids_of_a_history(fit, save):
    store = fit(save(watch_frame(2000), "log.parquet"), sequences=HISTORY)
    edit = UnseenRows(store.encoder, store.train, 0.1).editor(0)
    (before,), (after,) = (next(store.train.batches(2000, edit=e)).sequences for e in (None, edit))
    changed = before != after
    assert 120 < changed.sum() < 240 and (after[changed] == 1).all() and before[changed].min() > 1


def test_the_exported_encoder_names_its_sequences(encoder, tmp_path):
    encoder.export(tmp_path / "exported")
    content = json.loads((tmp_path / "exported/encoder.json").read_text())
    assert content["sequences"] == [
        {"name": "history", "table": "item", "length": 6, "padding": []}
    ]
    assert content["list_separators"]["history"] == "|"


def test_the_flag_takes_a_column_out_of_the_role_that_a_config_gave_it():
    keys = {"data.lists": ["a", "b"], "data.sequences": {"c": "item", "d": "item"}}
    data = load_settings(None, keys, sequence=["a=item, e=query"], ignore=["c"]).data
    assert (data.lists, data.sequences) == (["b"], {"d": "item", "a": "item", "e": "query"})


def test_a_store_serves_tables_of_any_width(fit, save, tmp_path):
    path = save(watch_frame(), "log.parquet")
    store = fit(path, overrides={"item": {"dim": 4}, "tags": {"collisions": 2}})
    assert store.fingerprint == fit(path).fingerprint

    def sizes(keys, base=None):
        config = load_config(None, {"data.train": store.path, **keys})
        shape = prepare(config, tmp_path / "unused", base).final_encoder.shape
        return {table.name: (table.dim, table.collisions) for table in shape.tables}

    assert sizes({}) == {"item": (4, 0), "history": (None, 0), "tags": (None, 2)}
    assert sizes({"data.overrides.Item.dim": 8, "data.overrides.Item.collisions": 3})["item"] == (
        8,
        3,
    )
    with pytest.raises(DlrmError, match="keeps each table's dim"):
        sizes({"data.overrides.item.dim": 8}, store.encoder)
    with pytest.raises(DlrmError, match=r"data\.overrides\.item\.dim is 8, but .* with 4"):
        fit(path, base=store.encoder, overrides={"item": {"dim": 8}})
    with pytest.raises(DlrmError, match="sets dim for 'y'"):
        sizes({"data.overrides.y.dim": 8})
    with pytest.raises(DlrmError, match=r"data\.overrides\.item\.collisions: .* 2"):
        sizes({"data.overrides.item.collisions": 1})
