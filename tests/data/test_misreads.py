"""Logs as other tools leave them give the plain file's rows, or a message that names the cause."""

import json
import pickle
from datetime import timedelta

import numpy as np
import pandas as pd
import pytest
import torch

from dlrm.config import DataConfig
from dlrm.data import Scan
from dlrm.errors import DlrmError
from tests.data.logs import click_frame, samples_of, scanned, vocabulary

ROWS = 1200
LOG = click_frame(ROWS)
RANDOM = np.random.default_rng(2)
TIMES = pd.date_range("2024-01-01", periods=ROWS, freq="37min")
PARTITIONED = LOG.assign(dt=TIMES.strftime("%Y-%m-%d"), country=np.tile(["DE", "U S"], ROWS // 2))


def role_of(store, name):
    return next(role for role, names in store.encoder.roles().items() if name in names)


def test_hive_partitions_are_columns_wherever_the_input_starts(fit, save, tmp_path):
    PARTITIONED.to_parquet(tmp_path / "hive", partition_cols=["dt", "country"], index=False)
    flat = save(PARTITIONED.sort_values(["dt", "country"], ignore_index=True), "flat.parquet")
    store = fit(tmp_path / "hive", valid=[])
    assert store.fingerprint == fit(flat, valid=[]).fingerprint
    day = PARTITIONED.query("dt == '2024-01-02' and country == 'DE'")
    for rows in "hive/dt=2024-01-02/country=DE", "hive/*-01-02/*DE/*.parquet":
        assert scanned(store.encoder, tmp_path / rows) == scanned(store.encoder, day)


def test_a_folder_name_that_all_files_share_is_no_feature(fit, save):
    encoder = fit(save(LOG, "lr=0.1/split=train/log.csv")).encoder
    assert scanned(encoder, LOG) and encoder.roles()["ignore"] == ["lr", "split"]


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_a_column_that_only_later_parts_have_is_missing_in_the_first(fit, save, suffix):
    save(PARTITIONED[:200].drop(columns="country"), f"parts/0.{suffix}")
    folder = save(PARTITIONED[200:].reset_index(drop=True), f"parts/1.{suffix}").parent
    whole = save(PARTITIONED.assign(country=PARTITIONED.country[200:]))
    store = fit(folder, valid=[])
    assert store.fingerprint == fit(whole, valid=[]).fingerprint
    assert scanned(store.encoder, folder) == scanned(store.encoder, whole)
    assert "country is missing in some files" in store.notes[0]


def test_a_column_that_one_part_renames_is_refused(fit, save):
    first = save(LOG[:600], "parts/0.csv")
    save(LOG[600:].rename(columns={"user_id": "member"}), "parts/1.csv")
    with pytest.raises(DlrmError, match="no column 'user_id', but has 'member'"):
        fit(first.parent, valid=[])
    assert fit(first.parent, valid=[], categorical=["user_id", "member"])


def test_a_stranger_among_the_parts_is_refused(fit, save, write):
    encoder = fit(folder := save(LOG, "parts/0.csv")).encoder
    write("Exported by\nthe night job\n", "parts/notes.txt")
    for attempt in lambda: fit(folder.parent, valid=[]), lambda: scanned(encoder, folder.parent):
        with pytest.raises(DlrmError, match=r"notes\.txt has no column"):
            attempt()


@pytest.mark.parametrize("pattern", ["spark", "spark/*", "spark/**"])
def test_markers_empty_parts_runs_and_stores_are_no_input(fit, save, write, tmp_path, pattern):
    clean = fit(save(LOG, "spark/part-0.csv"), valid=[], out=tmp_path / "spark/store")
    for name in "part-1.csv", "part-2.csv.gz", "part-3.json", "README.md", "run/.run.lock":
        write("", f"spark/{name}")
    for name in "_SUCCESS", "_temporary/part-9.csv", "run/run.json", "run/metrics.jsonl":
        write('{"a": 1}\n', f"spark/{name}")
    save(LOG[:0], "spark/part-4.csv")
    assert fit(tmp_path / pattern, valid=[]).fingerprint == clean.fingerprint


def test_many_small_files_are_one_log_whose_rows_are_located(fit, save):
    files = [save(LOG[start : start + 7], f"many/{start}.csv") for start in range(0, ROWS, 7)]
    assert fit(files[0].parent, valid=[]).fingerprint == fit(save(LOG), valid=[]).fingerprint
    files[100].write_text(files[100].read_text() + "1,1,1,maybe\n")
    with pytest.raises(DlrmError, match=r"many/700\.csv, line 9, column 'y'"):
        fit(files[0].parent, valid=[])


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_a_frames_index_is_no_feature_unless_it_has_a_name(fit, tmp_path, suffix):
    path = tmp_path / f"log.{suffix}"
    by_label = LOG.sort_values("y").set_axis(np.arange(ROWS) // 2).sample(frac=1, random_state=0)
    getattr(by_label, f"to_{suffix}")(path)
    assert fit(path).encoder.settings.feature_columns() == ["user_id", "item_id", "price"]
    getattr(LOG.set_index("user_id"), f"to_{suffix}")(path)
    assert role_of(fit(path), "user_id") == "categorical"


@pytest.mark.parametrize("last", ['12 inch"', "plain", '"Quoted" title'])
@pytest.mark.parametrize("place", [1, 4])
def test_stray_quotes_never_swallow_rows(fit, write, last, place):
    log = LOG.astype(str)
    log.insert(place, "title", "show")
    log.loc[10, "title"], log.loc[900, "title"] = '"Weird one', last
    path = write("".join("\t".join(row) + "\n" for row in [log.columns, *log.values]))
    for keys in {}, {"skip_bad_rows": True}:
        with pytest.raises(DlrmError, match=r"line 12: a quote.*data\.quoted=false"):
            fit(path, **keys)
    store = fit(path, quoted=False)
    assert len(store.train) == ROWS and '"Weird one' in vocabulary(store.encoder, "title")


def test_stray_quotes_are_found_beside_honest_ones(fit, write):
    lines = [f"{n % 2},title {n % 9},{n}" for n in range(300)]
    lines[5], lines[100], lines[200] = '1,"two\nlines",5', '0,"Best deal,100', '0,nail 5",200'
    with pytest.raises(DlrmError, match="line 103: a quote"):
        fit(write("\n".join(["y,title,n", *lines[:150], "short", *lines[150:]])))


def test_text_over_several_lines_stays_one_cell(fit, save):
    store = fit(save(LOG.assign(review=np.tile(["Good,\nreally", "Bad"], ROWS // 2))))
    assert sorted(vocabulary(store.encoder, "review")) == ["Bad", "Good,\nreally"]


def joined(lists, mark):
    return [mark.join(map(str, items)) for items in lists]


LISTS = {
    "triples": RANDOM.integers(30, size=(ROWS, 3)),
    "hundreds": RANDOM.integers(100, 130, size=(ROWS, 3)),
    "rare": [RANDOM.integers(10**7, size=n) for n in RANDOM.integers(8, size=ROWS)],
    "sorted": [
        sorted(RANDOM.choice(list("abcdefgh"), n, False)) for n in RANDOM.integers(1, 4, ROWS)
    ],
}


@pytest.mark.parametrize("kind", LISTS)
@pytest.mark.parametrize("mark", [" ", "^", ",", ", ", ";"])
def test_lists_may_be_joined_by_any_usual_mark(fit, save, kind, mark):
    piped = fit(save(LOG.assign(seen=joined(LISTS[kind], "|")), "piped.csv"))
    path = save(LOG.assign(seen=joined(LISTS[kind], mark)))
    store = fit(path)
    assert store.fingerprint == fit(path, lists=["seen"]).fingerprint == piped.fingerprint
    request = LOG[:9].assign(seen=joined(LISTS[kind][:9], "|"))
    assert scanned(store.encoder, request) == scanned(piped.encoder, request)


@pytest.mark.parametrize(
    "spell",
    [
        lambda ids: "{" + ",".join(ids) + "}",
        lambda ids: str(tuple(ids)),
        ":".join,
        "_".join,
    ],
)
def test_lists_may_be_written_as_other_programs_do(fit, save, spell):
    piped = fit(save(LOG.assign(seen=joined(LISTS["triples"], "|")), "piped.csv"))
    spelled = [spell(list(map(str, ids))) for ids in LISTS["triples"]]
    assert fit(save(LOG.assign(seen=spelled))).fingerprint == piped.fingerprint


def test_sparks_lists_keep_their_words_and_vectors_are_no_ids(fit, save):
    cities = RANDOM.choice(["[New York, Paris]", "[Paris]", "[]"], ROWS)
    store = fit(save(LOG.assign(cities=cities, vector=[str([p, -p]) for p in LOG.price])))
    assert sorted(vocabulary(store.encoder, "cities")) == ["New York", "Paris"]
    assert role_of(store, "vector") == "vector_columns"


def test_scoring_lists_joined_by_another_mark_is_refused_until_it_is_stated(fit, save):
    piped = save(LOG.assign(seen=joined(LISTS["triples"], "|")), "piped.csv")
    encoder, path = fit(piped).encoder, save(LOG.assign(seen=joined(LISTS["triples"], " ")))
    with pytest.raises(DlrmError, match=r"'seen'.*joined by ' '.*data\.list_separator"):
        scanned(encoder, path)
    assert scanned(encoder, path, settings=DataConfig(list_separator=" ")) == scanned(
        encoder, piped
    )


@pytest.mark.parametrize(
    "words",
    [
        ["New York", "York", "San Jose", "New Delhi", "San Juan", "West New York", "Los Angeles"],
        [f"{last}, {first}" for first in ("Ann", "Bo", "Cy") for last in ("Lee", "Ng", "Roy")],
        [f"{a}/{b}" for a in ("JFK", "LAX", "SFO") for b in ("JFK", "LAX", "SFO")],
        [f"{kind} {n}" for kind in ("show", "film") for n in range(20)],
        [f"{width}x{height}/{dpi}" for width in (3, 4) for height in (5, 6) for dpi in (7, 8)],
        [f"{major}.{minor}.{patch}" for major in (1, 2) for minor in (1, 2) for patch in (10, 11)],
    ],
)
def test_an_id_of_several_words_stays_one_id(fit, save, words):
    store = fit(save(LOG.assign(about=RANDOM.choice(words, ROWS))))
    assert sorted(vocabulary(store.encoder, "about")) == sorted(words)


@pytest.mark.parametrize(
    "word", ["unknown", "\N{EM DASH}", "n.a.", "#DIV/0!", "on request", "<5", "."]
)
@pytest.mark.parametrize("every", [2, 100, 500])
def test_a_placeholder_among_numbers_is_a_missing_value(fit, save, word, every):
    gaps = LOG.index % every == 1
    empty = save(LOG.assign(price=LOG.price.mask(gaps)), "empty.csv")
    path = save(LOG.assign(price=LOG.price.astype(str).mask(gaps, word)))
    store = fit(path)
    assert store.fingerprint == fit(path, numeric=["price"]).fingerprint == fit(empty).fingerprint
    assert scanned(store.encoder, path) == scanned(store.encoder, empty)


def test_amounts_with_odd_cells_among_them_are_not_taken_for_ids(fit, save):
    with pytest.raises(DlrmError, match=r"line 2, column 'price': 'about .* is not a number"):
        fit(
            save(
                LOG.assign(
                    price=LOG.price.astype(str).mask(
                        LOG.index % 9 == 0, "about " + LOG.price.astype(str)
                    )
                )
            )
        )


@pytest.mark.parametrize(
    "name", ["candidate", "updated_by", "mandate", "date_user", "time_zone_id"]
)
def test_ids_of_the_size_of_unix_times_stay_ids(fit, save, name):
    assert (
        role_of(fit(save(LOG.assign(**{name: 10**9 + 7919 * LOG.item_id}))), name) == "categorical"
    )


DATES = [
    "%d %b %Y",
    "%B %d, %Y",
    "%m/%d/%Y",
    "%d/%m/%Y",
    "%d.%m.%Y",
    "%Y/%m/%d",
    "%m/%d/%y",
    "%Y%m%d",
]
CLOCKS = [
    "%m/%d/%Y %H:%M",
    "%d-%b-%y %I:%M %p",
    "%d/%b/%Y:%X +0000",
    "%a %b %d %X %Y",
    "%Y%m%d%H%M",
    "%Y-%m-%d %X +0000 UTC",
]


@pytest.mark.parametrize("form", DATES + CLOCKS)
def test_dates_train_and_score_alike_in_any_spelling(fit, save, form):
    times = TIMES.floor("D") if form in DATES else TIMES
    plain, path = (
        save(LOG.assign(time=times), "iso.csv"),
        save(LOG.assign(time=times.strftime(form))),
    )
    iso, other = fit(plain), fit(path)
    assert other.fingerprint == iso.fingerprint
    expected = scanned(iso.encoder, plain)
    assert scanned(iso.encoder, path) == scanned(other.encoder, plain) == expected
    assert scanned(other.encoder, pd.read_csv(path)[50:51]) == expected[50:51]


def test_dates_that_could_mean_two_things_are_refused(fit, save):
    encoder, days = fit(save(LOG.assign(time=TIMES), "iso.csv")).encoder, TIMES[:300].floor("D")
    early = save(LOG[:300].assign(time=days.strftime("%d/%m/%Y")))
    serial = LOG[:300].assign(time=(days - pd.Timestamp("1899-12-30")).days)
    for attempt in (
        lambda: fit(early),
        lambda: scanned(encoder, early),
        lambda: scanned(encoder, serial),
    ):
        with pytest.raises(DlrmError, match=r"column 'time'.*data\.time_format"):
            attempt()
    stated = scanned(encoder, early, settings=DataConfig(time_format="%d/%m/%Y"))
    assert stated == scanned(encoder, LOG[:300].assign(time=days))


def test_seconds_from_the_start_of_a_log_may_be_named_as_times(fit, save):
    store = fit(save(LOG.assign(clock=LOG.index * 600)), timestamps=["clock"])
    assert len(vocabulary(store.encoder, "clock:day")) == 9


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1 3:1 10:0.5\n0 2:1 11:1\n", "libsvm format"),
        ("1 0:3:1 1:10:1\n0 0:2:1 1:11:1\n", "libffm format"),
        ("1 |user u3 |item i7 price:3\n-1 |user u2 |item i9\n", "Vowpal Wabbit format"),
        ("1 2 'tag| a:1 b\n-1 | b c\n", "Vowpal Wabbit format"),
        (b"PK\3\4\x14\0\x06\xff", "Excel workbook"),
        (pickle.dumps(LOG), "a pickle"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_other_formats_are_named(fit, write, content, message):
    with pytest.raises(DlrmError, match=message):
        fit(write(content, "log.dat"))


@pytest.fixture
def tagged(fit, save):
    log = LOG.assign(tags=joined(LISTS["sorted"], "|"), wait=pd.to_timedelta(LOG.price, "min"))
    return fit(save(log, "log.parquet")).encoder, log


def test_python_rows_in_any_form_encode_as_their_frame(tagged):
    encoder, log = tagged
    expected, few = scanned(encoder, log[:40]), log[:40]
    coarse = few.astype({"wait": "timedelta64[ms]"})
    native = [
        row | {"wait": timedelta(seconds=row["wait"].total_seconds())}
        for row in few.to_dict("records")
    ]
    for rows in few.to_dict(), few.to_dict("records"), few.to_dict("series"), coarse, native:
        assert samples_of([encoder.encode_rows(rows)]) == expected
    assert scanned(encoder, {name: iter(values) for name, values in few.items()}) == expected
    assert scanned(pickle.loads(pickle.dumps(encoder)), few) == expected


def test_each_row_encodes_as_it_does_alone(tagged, write):
    encoder, _ = tagged
    rows = [
        {"user_id": 1, "item_id": 2.0, "price": 3, "tags": "a|b", "wait": 60},
        {"userId": "2", "Item Id": 3, "price": "4.5", "tags": ["c"], "wait": None},
        {"user_id": None, "item_id": True, "price": 1e3, "tags": [], "wait": 1.5},
    ]
    alone = [sample for row in rows for sample in scanned(encoder, row)]
    assert scanned(encoder, rows) == alone
    assert scanned(encoder, write("\n".join(map(json.dumps, rows)), "rows.jsonl")) == alone
    with pytest.raises(DlrmError, match="no 'user_id', but has 'uid'"):
        scanned(encoder, [rows[0], {"uid": 2, "item_id": 3, "price": 1, "tags": "", "wait": 1}])


def test_joined_lists_are_candidates_and_a_set_of_candidates_is_refused(tagged):
    encoder, _ = tagged
    user = {"user_id": 1, "item_id": 2, "price": 3, "wait": 4}
    expected = scanned(encoder, [user | {"tags": "a|b"}, user | {"tags": "c"}])
    assert scanned(encoder, user | {"tags": ["a|b", "c"]}) == expected
    assert scanned(encoder, user | {"tags": ["a", "b"]}) == expected[:1]
    tensors = user | {"tags": "a", "item_id": list(torch.tensor([1, 2]))}
    assert scanned(encoder, tensors) == scanned(encoder, tensors | {"item_id": [1, 2]})
    with pytest.raises(DlrmError, match="one index in different orders"):
        scanned(encoder, user | {"tags": "a", "item_id": LOG.item_id, "price": LOG.price[::-1]})
    with pytest.raises(DlrmError, match="'item_id' is a set"):
        scanned(encoder, user | {"tags": "a", "item_id": {1, 2}})


def test_kept_columns_stay_as_each_part_wrote_them(fit, save):
    first = save(LOG[:2], "parts/a.parquet")
    save(LOG[:2].assign(user_id=["0030", "x"]), "parts/b.parquet")
    scan = Scan(fit(save(LOG)).encoder, first.parent, labelled=False, keep=["user_id", "y"])
    assert [kept.to_pydict() for _, kept in scan] == [
        {"user_id": LOG.user_id[:2].astype(str).tolist(), "y": LOG.y[:2].tolist()},
        {"user_id": ["0030", "x"], "y": LOG.y[:2].tolist()},
    ]
