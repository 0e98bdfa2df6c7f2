import json
import re
import sys
from html.parser import HTMLParser

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import dlrm
from dlrm.checkpoint import RunFolder
from dlrm.data.rng import shuffled
from dlrm.explain import sample
from dlrm.explain.explanation import explain
from tests.runs import run_here, train

MARKUP = '<script>alert("$\\frac{")</script>'
PLANTED = {"user", "price", "tags", "time"}
NOISE = {MARKUP, "noise_number", "noise_list"}


def planted(rows, seed):
    """One column of each role decides the click, and the others are noise."""
    random = np.random.default_rng(seed)
    user, price = random.integers(0, 20, rows), random.normal(size=rows)
    tags, noise = ([list(random.choice(list("abcd"), n % 3)) for n in range(rows)] for _ in "12")
    seconds = random.integers(0, 3 * 86_400, rows)
    logit = 2 * (user % 2) + price + [2 * ("a" in bag) for bag in tags] + 2 * (seconds > 86_400) - 3
    return pa.table(
        {
            "user": [f"u{n}" for n in user],
            MARKUP: [f"i{n}" for n in random.integers(0, 20, rows)],
            "price": price,
            "noise_number": random.normal(size=rows),
            "tags": tags,
            "noise_list": list(random.permutation(np.array(noise, object))),
            "time": pa.array(1_704_067_200 + seconds, pa.timestamp("s")),
            "click": random.random(rows) < 1 / (1 + np.exp(-logit)),
        }
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    counted = {"data.statistics": [["user"], ["user", MARKUP]]}
    return train(planted(4000, 0), tmp_path_factory.mktemp("planted") / "run", counted).path


@pytest.fixture(scope="module")
def model(run):
    return dlrm.load(run)


@pytest.fixture(scope="module")
def rows():
    return planted(3000, 1)


@pytest.fixture(scope="module")
def file(rows, tmp_path_factory):
    pq.write_table(rows, path := tmp_path_factory.mktemp("rows") / "test.parquet")
    return path


def test_planted_columns_rank_above_noise(run, model, file, capsys):
    assert run_here("explain", run, file, "--json") == 0
    found = json.loads(capsys.readouterr().out)
    features = found["features"]
    assert {feature["name"] for feature in features[:4]} == PLANTED
    assert {f["name"] for f in features if abs(f["importance"]) < 0.01} == NOISE
    assert all(0 < feature["spread"] < 0.02 for feature in features)
    assert found["metrics"] == pytest.approx(model.evaluate(file))


def test_importance_is_the_loss_on_a_file_with_that_column_shuffled(model, rows):
    def auc_with_shuffled(name, repeat):
        order = shuffled(np.arange(len(rows)), "explain", name, repeat)
        changed = rows.drop_columns(name).append_column(name, rows[name].take(order))
        return model.evaluate(changed)["auc"]

    found = explain(model, rows, 2)
    for name, importance, spread in found.features:
        losses = [found.metrics["auc"] - auc_with_shuffled(name, repeat) for repeat in range(2)]
        assert [importance, spread] == pytest.approx([np.mean(losses), np.std(losses, ddof=1)])


@pytest.mark.parametrize(("limit", "value"), [("MAX_ROWS", 3000), ("MAX_BYTES", 200_000)])
def test_a_long_sorted_file_is_shuffled_in_a_sample_of_all_of_it(
    model, rows, monkeypatch, limit, value
):
    whole = {name: loss for name, loss, _ in explain(model, rows, 2).features}
    monkeypatch.setattr(sample, limit, value)
    found = explain(model, pa.concat_tables([rows] * 20).sort_by("time"), 2)
    assert found.metrics["rows"] == 60_000 and 2000 < found.shuffled_rows <= 3000
    assert {name: loss for name, loss, _ in found.features} == pytest.approx(whole, abs=0.025)


def test_days_and_unknown_ids_are_those_of_the_rows(model, rows):
    place = np.arange(len(rows))
    rows = rows.set_column(0, "user", pc.if_else(place % 4 == 0, "new", rows["user"]))
    times = pc.if_else(place < 10, None, rows["time"])
    rows = rows.drop_columns("time").append_column("time", times)
    found = explain(model, rows, 2)
    days = model.evaluate(rows.append_column("day", times.cast(pa.date32())), by="day")["by"]
    assert list(found.by_day) == ["2024-01-01", "2024-01-02", "2024-01-03"]
    for day, metrics in found.by_day.items():
        assert metrics == pytest.approx(days[day], abs=2e-3)
    assert found.unknown_ids() == {"user": 0.25, MARKUP: 0, "tags": 0, "noise_list": 0}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.images = set(), [], {}
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            self.images[dict(attributes)["alt"]] = dict(attributes)["src"]

    def handle_data(self, data):
        self.texts.append(data)


def test_the_report_stands_alone_and_keeps_names_as_text(run, file, tmp_path):
    report = tmp_path / "report.html"
    assert run_here("explain", run, file, "--report", report) == 0
    page = Page(report)
    assert page.texts.count(MARKUP) == 2 and "2024-01-03" in page.texts
    assert not page.tags & {"script", "link", "a"} and not re.search("://", report.read_text())
    assert {"Learning curves", "Calibration", "ROC", "AUC by day"} <= page.images.keys()
    assert all(source.startswith("data:") for source in page.images.values())


def test_with_one_class_importance_is_in_log_loss(run, rows, tmp_path, capsys):
    pq.write_table(rows.filter(rows["click"]), file := tmp_path / "clicks.parquet")
    (report := tmp_path / "report.html").write_text('<meta name="generator" content="dlrm">')
    assert run_here("explain", RunFolder(run).best().path, file, "--report", report) == 0
    assert "importance (log_loss)" in capsys.readouterr().out
    assert "ROC" not in Page(report).images and "Learning curves" in Page(report).images


def test_mistakes_are_named(run, rows, file, tmp_path, monkeypatch):
    pq.write_table(rows[:0], empty := tmp_path / "empty.parquet")
    assert "no labelled rows" in run_here("explain", run, empty)
    assert "is not a report" in run_here("explain", run, file, "--report", file)
    assert "no folder" in run_here("explain", run, file, "--report", tmp_path / "no/report.html")
    assert "cannot change model.dim" in run_here("explain", run, file, "--set=model.dim=3")
    monkeypatch.setitem(sys.modules, "dlrm.explain.report", None)
    assert 'pip install ".[explain]"' in run_here("explain", run, file, "--report", "report.html")
