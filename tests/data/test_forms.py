"""However a log was saved, it gives the clean file's result or a message that names the cause."""

import gzip
import io
import json
import unicodedata

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dlrm.config import DataConfig
from dlrm.data import Scan
from dlrm.data.read import text
from dlrm.errors import DlrmError
from tests.data.logs import COLUMNS, as_csv, samples_of, scanned, shop_rows

ROWS = shop_rows()
CLEAN = as_csv(ROWS)


def respelled(column, change):
    at = COLUMNS.index(column)
    return [[*row[:at], change(row[at]), *row[at + 1 :]] for row in ROWS]


def labels(no, yes):
    return as_csv(respelled("y", {"0": no, "1": yes}.get))


def times(change):
    return as_csv(respelled("time", lambda cell: change(pd.Timestamp(int(cell), unit="s"))))


def frame():
    return pd.read_csv(io.StringIO(CLEAN))


def parquet():
    table = pa.Table.from_pandas(frame().astype({"user_id": "float32", "city": "category"}))
    tags = pa.array([row[4].split("|") if row[4] else None for row in ROWS])
    table = table.set_column(4, "tags", tags).set_column(0, "y", table["y"].cast(pa.bool_()))
    sink = io.BytesIO()
    pq.write_table(table.set_column(5, "time", table["time"].cast(pa.timestamp("s"))), sink, 25)
    return sink.getvalue()


def json_lines():
    rows = [row.dropna().to_dict() for _, row in frame().iterrows()]
    rows = [row | {"tags": row["tags"].split("|")} if "tags" in row else row for row in rows]
    order = dict.fromkeys(COLUMNS)
    return "\n".join(json.dumps(row) for row in [order | rows[0], *rows[1:]]) + "\n\n"


FORMS = {
    "tabs.tsv": as_csv(ROWS, delimiter="\t"),
    "semicolons.csv": as_csv(ROWS, delimiter=";"),
    "pipes.txt": as_csv(ROWS, delimiter="|"),
    "quoted.csv": as_csv(ROWS, quoting=1),
    "crlf.csv": as_csv(ROWS, lineterminator="\r\n"),
    "cr.csv": as_csv(ROWS, lineterminator="\r"),
    "unended.csv": CLEAN.rstrip("\n"),
    "marked.csv": "\ufeff" + CLEAN,
    "blanks.csv": "\n" + CLEAN.replace("\n1,", "\n\n,,,,,\n  \n , ,,,,\n,,\n1,", 3) + "\n\n",
    "titled.csv": "Clicks, by user\n# y is the label\nExported,,,,,\n\n" + CLEAN,
    "units.csv": CLEAN.replace("\n", "\n-,,,(EUR),,[s]\n", 1),
    "ruled.csv": CLEAN.replace("\n", "\n-,---,----,-----,----,----\n", 1),
    "grouped.csv": "Result,Who,Where,Cost,What,When\n" + CLEAN,
    "joined.csv": as_csv(ROWS[:20]) + as_csv(ROWS[20:]),
    "commented_header.csv": "# " + CLEAN,
    "spaced.csv": as_csv(ROWS, quoting=1).replace('","', '", "'),
    "padded.csv": as_csv([[f" {cell} " for cell in row] for row in ROWS]),
    "trailing.csv": CLEAN.replace("\n", ",\n"),
    "indexed.csv": frame().to_csv(),
    "accents.csv": unicodedata.normalize("NFD", CLEAN),
    "minus.csv": CLEAN.replace("-", "\N{MINUS SIGN}"),
    "signs.csv": labels("-1", "+1"),
    "truth.csv": labels("False", "TRUE"),
    "answers.csv": labels("no", "Yes"),
    "float_labels.csv": labels("0.0", "1.0"),
    "float_ids.csv": as_csv(respelled("user_id", lambda cell: cell + ".0")),
    "missing_words.csv": as_csv(respelled("price", lambda cell: cell or "N/A")),
    "bracketed.csv": as_csv(respelled("tags", lambda cell: str(cell.split("|") if cell else []))),
    "milliseconds.csv": as_csv(respelled("time", lambda cell: cell + "000")),
    "iso.csv": times(str),
    "zoned.csv": times(lambda t: t.tz_localize("UTC").tz_convert("+02:00").isoformat()),
    "utc.csv": times(lambda t: f"{t} UTC"),
    "log.csv.gz": gzip.compress(CLEAN.encode()),
    "log.csv.zst": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "log.parquet": parquet(),
    "log.jsonl": json_lines(),
}
CONFIGURED = {
    "headerless": ("# a comment\n" + as_csv(ROWS, header=None), {"columns": COLUMNS}),
    "header_as_well": (CLEAN, {"columns": COLUMNS}),
    "utf-16": (CLEAN.encode("utf-16"), {"encoding": "utf-16"}),
    "cp1252": (CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
    "carets": (as_csv(ROWS, delimiter="^"), {"delimiter": "^"}),
    "named_positive": (labels("view", "Click."), {"positive": "click"}),
    "lists": (CLEAN.replace("|", "::"), {"list_separator": "::"}),
    "decimal": (as_csv(respelled("price", lambda cell: cell.replace(".", ","))), {"decimal": ","}),
    "dates": (times(lambda t: f"{t:%d/%m/%Y %X}"), {"time_format": "%d/%m/%Y %X"}),
}


@pytest.fixture
def clean(fit, write):
    return fit(write(CLEAN, "clean.csv"))


@pytest.mark.parametrize("name", FORMS)
def test_a_resaved_log_trains_and_scores_as_the_clean_one(fit, write, clean, name):
    path = write(FORMS[name], name)
    assert fit(path).fingerprint == clean.fingerprint
    assert scanned(clean.encoder, path, labelled=True) == samples_of(clean.train.batches(7))


@pytest.mark.parametrize("name", CONFIGURED)
def test_settings_describe_other_forms_and_stay_with_the_encoder(fit, write, clean, name):
    content, keys = CONFIGURED[name]
    path, expected = write(content), samples_of(clean.train.batches(7))
    store = fit(path, **keys)
    assert store.fingerprint == clean.fingerprint
    assert scanned(store.encoder, path, labelled=True) == expected
    assert scanned(clean.encoder, path, labelled=True, settings=DataConfig(**keys)) == expected


def test_folders_and_globs_are_read_in_natural_order(fit, write, clean, tmp_path):
    for number, start in (1, 0), (2, 20), (10, 40):
        write(as_csv(ROWS[start : start + 20]), f"days/day_{number}")
    write("", "days/_SUCCESS")
    other = write(as_csv(ROWS[:1]), "other.csv")
    for pattern in tmp_path / "days", tmp_path / "days" / "day_*":
        train = fit(pattern, valid=[str(other)]).train
        assert samples_of(train.batches(9)) == samples_of(clean.train.batches(9))


@pytest.mark.parametrize(
    "convert",
    [
        lambda rows: rows,
        lambda rows: rows.convert_dtypes(),
        lambda rows: rows.astype(object),
        lambda rows: rows.to_dict("list"),
        lambda rows: rows.to_dict("records"),
        lambda rows: {name: values.to_numpy() for name, values in rows.items()},
        pa.Table.from_pandas,
        pl.from_pandas,
        lambda rows: pl.from_pandas(rows).with_columns(
            pl.col("city").cast(pl.Categorical), pl.col("tags").str.split("|")
        ),
    ],
)
def test_frames_score_as_the_file(write, clean, convert):
    assert scanned(clean.encoder, convert(frame())) == scanned(clean.encoder, write(CLEAN))


def test_scoring_takes_other_orders_cases_and_extra_columns_and_no_label(write, clean):
    other = (
        frame()
        .drop(columns="y")
        .assign(extra="x")
        .iloc[:, ::-1]
        .rename(columns=lambda name: name.replace("_", " ").title())
    )
    path = write(other.to_csv(index=False), "other.csv")
    assert scanned(clean.encoder, path) == scanned(clean.encoder, write(CLEAN))


def test_a_headerless_file_may_lack_its_label_when_scored(fit, write):
    encoder = fit(write(as_csv(ROWS, header=None)), columns=COLUMNS).encoder
    unlabelled = write(as_csv([row[1:] for row in ROWS], header=None), "new.csv")
    assert scanned(encoder, unlabelled) == scanned(encoder, write(CLEAN))


def test_a_headerless_file_loses_its_title_but_not_a_sparse_first_row(fit, write):
    store = fit(write("Export\n1,\n0,x\n"), columns=["y", "a"])
    assert len(store.train) == 2
    assert "title or comment lines passed over: 2" in store.notes


def test_blank_rows_are_counted_but_a_lone_column_has_none(fit, write):
    assert "blank rows passed over: 6" in fit(write("y,a\n1,x\n\n,\n \n0,z\n")).notes
    encoder = fit(write("y,a\n1,x\n0,z\n")).encoder
    assert len(scanned(encoder, write("a\nx\n\nz\n"))) == 3


def test_a_first_row_of_dashes_is_data_where_other_rows_have_them(fit, write):
    encoder = fit(write("y,a,b\n1,x,1\n0,z,2\n")).encoder
    assert len(scanned(encoder, write("a,b\n-,-\nx,-\n"))) == 2


def test_thousands_points_are_read_once_the_decimal_mark_is_stated(fit, write):
    def stored(values, **keys):
        return fit(
            write("y;a\n" + "".join(f"{n % 2};{v}\n" for n, v in enumerate(values))), **keys
        ).fingerprint

    pointed = ["1.369", "52", "12.040", "2.000"]
    assert stored(pointed, decimal=".") == stored([1.369, 52, 12.04, 2])
    assert stored([*pointed, "1.200.300", "1.000,5"] * 3, decimal=",") == stored(
        [1369, 52, 12040, 2000, 1200300, 1000.5] * 3
    )
    with pytest.raises(DlrmError, match=r"'1\.5' is not a number"):
        stored(["1,5", "1.5"], decimal=",")


@pytest.mark.parametrize(
    "values", [["92.893", "93.994", "93.200", "0"], ["1.313", "4.855", "4.962", "4.86", "5"]]
)
def test_three_honest_decimals_are_fractions(fit, write, values):
    store = fit(
        write(as_csv([[n % 2, v] for n, v in enumerate(values)], ["y", "a"])),
        numeric_transform="none",
    )
    dense = [dense[0] for dense, *_ in samples_of(store.train.batches(9))]
    assert dense == pytest.approx(list(map(float, values)))


def test_a_lone_list_column_is_not_split_into_columns(fit, write):
    encoder = fit(write("y,a\n1,x|z\n0,x\n")).encoder
    assert [bags for _, bags, _, _ in scanned(encoder, write("a\nx|z\nz|x\n"))] == [
        [[2, 3]],
        [[3, 2]],
    ]


def test_any_text_survives_any_cut_into_chunks_and_is_kept_exactly(fit, write, monkeypatch):
    encoder = fit(write("y,a\n1,x\n0,z\n")).encoder
    monkeypatch.setattr(text, "CHUNK_BYTES", 16)

    @given(st.lists(st.text('07 ",\r\n|é', max_size=8), min_size=1, max_size=20))
    def check(notes):
        content = as_csv([["x", note] for note in notes], ["a", "note"], lineterminator="\r\n")
        scan = Scan(
            encoder, write(content), labelled=False, keep=["note"], settings=DataConfig(quoted=True)
        )
        assert [note for _, kept in scan for note in kept["note"].to_pylist()] == notes

    check()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("y,a\n", "no rows|no column"),
        ("a,b\n1,2\n", "no column 'y'.*data.columns"),
        ("clicked,a\nn,x\ny,z\nn,z\n", "no column 'y'. Its columns are clicked, a"),
        ("y,a\n1,1.369\n0,52\n1,12.040\n0,2.000\n", "column 'a'.*'1.369'.*data.decimal"),
        ("y,a\n1,1.369.000\n0,52.100\n1,12.040\n", "thousands mark"),
        ("y,a,a\n1,2,3\n", "more than one column named 'a'"),
        ("y,a\n1,x\n\n0,x,z\n", r"log.csv, line 4: expected 2 fields, found 3"),
        ('y,a\n1,"two\nlines"\n\n,x\n', r"log.csv, line 5, column 'y': '' is a missing label"),
        ("Title\ny,a\n1,x\n2,x\n", r"line 4, column 'y': '2' is not a label.*data.positive"),
        ("y,a\n1,x\n0,x\n-1,x\n", "both 0 and -1"),
        ('y,a\n1,x\n0,"x\n1,z\n', "line 3: a quote is never closed"),
        ("y;a\n1;1,5\n0;2,5\n", r"line 2, column 'a': '1,5' is not a number.*data.decimal"),
        ("y,a\n" + "1,5\n" * 30 + "0,oops\n", r"line 32, column 'a': 'oops' is not a number"),
        ("y,a\n1,x\n0,Zürich\n".encode("cp1252"), "line 3 is not UTF-8.*data.encoding"),
        ("y,a\n1,x\n".encode("utf-16-le"), "data.encoding"),
        (b"PAR1 and no more", "cannot read"),
        ("y" + ",c" * 4096 + "\n", "4,097 columns; the limit is 4,096"),
        (
            "y,a\n1," + "x" * (17 << 20) + "\n",
            "line 2 starts a row longer than the limit of 16 MiB",
        ),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_file_that_cannot_be_read_gets_its_cause(fit, write, content, message):
    with pytest.raises(DlrmError, match=message):
        fit(write(content))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("log.csv.gz", gzip.compress(CLEAN.encode())[:-30], "cannot read"),
        ("log.jsonl", '{"y": 1, "a": "x"}\n{"y": 1,\n', "line 2.*not a JSON object"),
        ("log.jsonl", '{"y": 1, "a": "x"}\n\n{"a": "x"}\n', "line 3, column 'y'.*missing label"),
    ],
    ids=["cut", "garbled", "unlabelled"],
)
def test_damage_in_other_formats_is_located(fit, write, name, content, message):
    with pytest.raises(DlrmError, match=message):
        fit(write(content, name))


def test_a_bad_row_far_into_a_file_has_its_line(fit, write):
    path = write("y,a\n" + f"1,{'x' * 100}\n" * 50_000 + "maybe,x\n")
    with pytest.raises(DlrmError, match="line 50002, column 'y': 'maybe'"):
        fit(path)


def test_a_block_may_lose_every_row(write, clean):
    path = write(as_csv(respelled("price", lambda _: "oops")) + "\n")
    scan = Scan(clean.encoder, path, labelled=True, settings=DataConfig(skip_bad_rows=True))
    assert list(scan) == []
    assert "bad rows skipped: 60" in scan.notes[1]


def test_bad_rows_are_skipped_and_counted_on_request(fit, write, clean):
    lines = CLEAN.splitlines(keepends=True)
    lines[5:5] = ["1,2\n", ",100,Bonn,1,a,1700000000\n", "1,100,Bonn,oops,a,1700000000\n"]
    path = write("".join(lines))
    store = fit(path, skip_bad_rows=True)
    assert store.fingerprint == clean.fingerprint
    scan = Scan(store.encoder, path, labelled=True, keep=["price"])
    assert [len(kept) for _, kept in scan] == [len(ROWS)]
    assert scan.notes[0].startswith(f"bad rows skipped: 3, such as {path}, line 6")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("new.csv", "a,b,c\n?\nx,oops,oops\n\nz,2,2\n1,2,3,4\n"),
        ("new.jsonl", '?\n{"a":"x","b":"oops","c":"oops"}\n\n{"a":"z","b":2,"c":2}\n{\n'),
    ],
    ids=["text", "json"],
)
def test_scoring_keeps_a_place_for_each_bad_row(fit, write, name, content):
    encoder = fit(write("y,a,b,c\n1,x,1,1\n0,z,2,2\n"), skip_bad_rows=True).encoder
    scan = Scan(encoder, write(content, name), labelled=False, keep=["b"])
    batches, kept = zip(*scan, strict=True)
    mended = {"a": [None, "x", "z", None], "b": [None, None, 2, None], "c": [None, None, 2, None]}
    assert samples_of(batches) == scanned(encoder, mended)
    assert pa.concat_tables(kept)["b"].to_pylist() == [None, "oops", "2", None]
    assert "missing values for what is unreadable: 3" in scan.notes[1]


def test_bad_rows_of_a_frame_keep_their_places_too(fit, write, caplog):
    encoder = fit(write("y,a,b\n1,x,1\n0,z,2\n"), skip_bad_rows=True).encoder
    rows = [{"a": "x", "b": "oops"}, {"a": "z", "b": "2"}]
    expected = scanned(encoder, {"a": ["x", "z"], "b": [None, 2]})
    assert scanned(encoder, pl.DataFrame(rows)) == expected
    views = pa.schema(dict.fromkeys("ab", pa.string_view()))
    assert scanned(encoder, pa.Table.from_pylist(rows, views)) == expected
    assert samples_of([encoder.encode_rows(rows)]) == expected
    assert "unreadable: 1" in caplog.text
    with pytest.raises(DlrmError, match="not one value"):
        scanned(encoder, {"a": [["x"], ["z"]], "b": [1, 2]})
