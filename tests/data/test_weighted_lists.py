import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dlrm.config import load_config
from dlrm.data import Scan, to_table
from dlrm.data.read.source import Source
from dlrm.errors import DlrmError
from tests.data.logs import vocabulary

BAGS = [{"a": 0.5, "x:y": 2}, {}, {"b": 1}, {"c": 2, "a": -0.25, "b": 2}, {"b": 2, "c": 0}] * 8
OTHERS = {"y": [0, 1, 1] * 13 + [0], "user": ["u", "v"] * 20, "plain": ["p|q", "q"] * 20}
PAIRS = [list(bag.items()) for bag in BAGS]
RECORDS = [[{"score": weight, "tag": tag} for tag, weight in bag] for bag in PAIRS]
IDS, WEIGHTS = [list(bag) for bag in BAGS], [list(bag.values()) for bag in BAGS]


def joined(mark):
    return [mark.join(f"{tag}:{weight}" for tag, weight in bag) for bag in PAIRS]


FORMS = {
    "map": ({"tags": pa.array(PAIRS, pa.map_(pa.string(), pa.float32()))}, None),
    "pandas' map": ({"tags": pd.Series(PAIRS)}, None),
    "records": ({"tags": RECORDS}, None),
    "arrow records": ({"tags": pa.array(RECORDS)}, None),
    "dicts": ({"tags": BAGS}, ":"),
    "text": ({"tags": joined("|")}, ":"),
    "text with nulls": ({"tags": [text or "NULL" for text in joined("|")]}, ":"),
    "lists of text": ({"tags": [text.split("|") for text in joined("|")]}, ":"),
    "printed dicts": ({"tags": list(map(str, BAGS))}, ":"),
    "two lists": ({"tags": IDS, "w": WEIGHTS}, "w"),
    "two texts": ({"tags": list(map("|".join, IDS)), "W": list(map(str, WEIGHTS))}, "w"),
}


def bags_of(encoder, batch):
    """Each row's weights by id, in the log's units, which are twice the model's."""
    words = [None, "?", *vocabulary(encoder, "tags")]
    place = [table.name for table in encoder.tables].index("tags")
    ids, weights = (np.split(t.numpy(), batch.offsets[1:-1]) for t in (batch.ids, batch.id_weights))
    bags = [*zip(ids, weights, strict=True)][place :: len(encoder.tables)]
    return [{words[n]: 2 * weight for n, weight in zip(*bag, strict=True)} for bag in bags]


@pytest.fixture
def fit_form(fit, tmp_path):
    def fit_form(columns, weights, **keys):
        pq.write_table(to_table(OTHERS | columns), tmp_path / "log.parquet")
        return fit(tmp_path / "log.parquet", overrides={"tags": {"weights": weights}}, **keys)

    return fit_form


@pytest.mark.parametrize("form", FORMS)
def test_each_id_has_its_weight(fit_form, form):
    encoder = (store := fit_form(*FORMS[form])).encoder
    weighted = {table.name: table.weighted for table in encoder.shape.tables}
    assert weighted == {"user": False, "plain": False, "tags": True} and not encoder.shape.dense
    assert [bag for batch in store.train.batches(7) for bag in bags_of(encoder, batch)] == BAGS
    assert bags_of(encoder, encoder.encode_rows(OTHERS | FORMS[form][0])) == BAGS


def test_a_map_scores_in_any_other_form(fit_form, write):
    encoder = fit_form(*FORMS["map"]).encoder
    for tags in BAGS[0], PAIRS[0], RECORDS[0], "a:0.5|x:y:2", [["a", 0.5], ["x:y", 2]]:
        row = {"user": "u", "plain": None, "tags": tags}
        lines = write(f"{json.dumps(row)}\n{json.dumps(row | {'tags': None})}", "rows.jsonl")
        (batch, _), *_ = Scan(encoder, lines, labelled=False)
        assert bags_of(encoder, batch) == [BAGS[0], {}]
        assert bags_of(encoder, encoder.encode_rows([row])) == [BAGS[0]]
        many = row | {"user": ["u", "v"], "tags": tags if isinstance(tags, dict | str) else [tags]}
        assert bags_of(encoder, encoder.encode_rows(many)) == [BAGS[0]] * 2
    assert bags_of(encoder, encoder.encode_rows(row | {"tags": RECORDS[0]})) == [BAGS[0]]
    with pytest.raises(DlrmError, match="flat list"):
        encoder.encode_rows(many | {"tags": RECORDS[0]})


@pytest.mark.parametrize("mark", [",", " ", ";"])
def test_the_mark_between_weighted_ids_is_found(fit, save, mark):
    random = np.random.default_rng(0)
    bags = [random.choice(list("abcdefg"), n, False) for n in random.integers(1, 5, 40)]
    tags = [mark.join(f"{tag}:{random.random():.2f}" for tag in bag) for bag in bags]
    path = save(pd.DataFrame(OTHERS | {"tags": tags}))
    encoder = fit(path, overrides={"tags": {"weights": ":"}}).encoder
    assert sorted(vocabulary(encoder, "tags")) == list("abcdefg")


def test_colons_are_part_of_an_id_unless_they_are_said_to_mark_weights(fit_form):
    encoder = fit_form(FORMS["text"][0], None).encoder
    assert "a:0.5" in vocabulary(encoder, "tags") and not encoder.shape.tables[-1].weighted


def test_an_empty_id_need_not_have_a_weight(fit_form):
    encoder = fit_form(*FORMS["two lists"]).encoder
    rows = {"user": "u", "plain": "p", "tags": ["a||b", "a||b"], "w": ["1|2", "1|9|2"]}
    assert bags_of(encoder, encoder.encode_rows(rows)) == [{"a": 1, "b": 2}] * 2


def test_huge_weights_are_scaled_and_clipped(fit_form):
    seconds = [[weight * 1e6 for weight in bag] for bag in WEIGHTS[:-1]] + [[1e38, -1e38]]
    store = fit_form({"tags": IDS, "w": seconds}, "w")
    bags = bags_of(store.encoder, next(store.train.batches(40)))
    assert bags == [*BAGS[:-1], {"b": 20, "c": -20}]


@pytest.mark.parametrize(
    ("form", "bad", "message"),
    [
        ("text", {"tags": "a:lots"}, "'tags': 'a:lots' has a weight that is not a finite number"),
        ("text", {"tags": "a:nan"}, "'tags': .* not a finite number"),
        ("text", {"tags": "a:"}, "'tags': .* not a finite number"),
        ("text", {"tags": "a:1|b"}, "'tags': .* has an id without ':'"),
        ("records", {"tags": [{"score": np.inf, "tag": "a"}]}, "'tags': .* not a finite number"),
        ("two lists", {"tags": ["a"], "w": [np.nan]}, "'w': .* not a finite number"),
        ("two lists", {"tags": ["a"], "w": None}, "'tags': .* has more ids than 'w' has weights"),
        ("two lists", {"tags": ["a"], "w": [1, 2]}, "'w': .* has more weights than 'tags' has ids"),
    ],
)
def test_a_bad_weight_is_named(fit_form, form, bad, message):
    columns, weights = FORMS[form]
    columns = {name: [*values[:-1], bad[name]] for name, values in columns.items()}
    with pytest.raises(DlrmError, match=rf"log\.parquet, row 40, column {message}"):
        fit_form(columns, weights)
    store = fit_form(columns, weights, skip_bad_rows=True)
    lenient = load_config(None, {"data.skip_bad_rows": True}).data
    (batch, _), *_ = Scan(store.encoder, OTHERS | columns, labelled=False, settings=lenient)
    assert len(store.train) == 39 and bags_of(store.encoder, batch) == [*BAGS[:-1], {}]


def test_weights_need_a_list_and_a_column_that_exists(fit_form):
    with pytest.raises(DlrmError, match="no column 'seconds'"):
        fit_form({"tags": IDS}, "seconds")
    with pytest.raises(DlrmError, match=r"sets weights for 'tags'.*data\.categorical"):
        fit_form(*FORMS["text"], categorical=["tags"])


@pytest.mark.parametrize("tags", [joined("|"), joined(","), list(map(json.dumps, BAGS)), BAGS])
def test_weights_that_no_setting_names_get_a_note(fit_form, tags):
    assert any("set its `weights` to ':'" in note for note in fit_form({"tags": tags}, None).notes)


def test_json_objects_take_no_room_for_other_rows_ids(write):
    path = write("".join(f'{{"tags": {{"t{n}": 0.5}}}}\n' for n in range(1000)), "log.jsonl")
    settings = load_config(None, {"data.overrides.tags.weights": ":"}).data
    [make_block] = Source.of(path, settings, ["tags"]).blocks(["tags"])
    assert make_block().table.nbytes < 2 * path.stat().st_size


@pytest.mark.parametrize("tags", [{"a": "high"}, {"a": 1, "b": None}, {"a": 1, "b": np.nan}])
def test_a_bad_weight_in_one_map_for_all_rows_is_named(fit_form, tags):
    encoder = fit_form(*FORMS["map"]).encoder
    with pytest.raises(DlrmError, match="has a weight that is not a finite number"):
        encoder.encode_rows({"user": ["u", "v", "u"], "plain": "q", "tags": tags})
