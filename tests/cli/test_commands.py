import csv
import json
import shutil
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import dlrm
from tests.runs import (
    ROOT,
    assert_same_state,
    cli,
    clicks,
    command,
    contents,
    run_here,
    succeeds,
    train_arguments,
)


def test_help_imports_no_torch():
    traced = [sys.executable, "-X", "importtime", "-m", "dlrm", "--help"]
    done = subprocess.run(traced, capture_output=True, text=True, check=True)
    assert "predict" in done.stdout and "| typer" in done.stderr and "| torch" not in done.stderr


def test_a_prepared_store_trains_to_the_same_model_as_its_file(log, trained, tmp_path, capsys):
    settings = [
        "--set=data.min_count=1",
        "--set=data.numeric_buckets=4",
        "--set=data.statistics=[]",
    ]
    store = tmp_path / "store"
    assert run_here("prepare", "--train", log, "--label", "click", "--out", store, *settings) == 0
    assert run_here(*train_arguments(store, tmp_path / "run"), "--epochs", 6) == 0
    assert "valid_auc" in capsys.readouterr().out
    assert_same_state(tmp_path / "run", trained)


def test_predict_writes_kept_text_as_it_came_and_a_probability_per_row(trained, tmp_path):
    notes = ["007", 'say "hi", twice', "=1+1", "two\nlines", "é", ""]
    rows = clicks(6).drop_columns("click").append_column("a,note", pa.array(notes))
    pyarrow.csv.write_csv(rows, tmp_path / "in.csv")
    script = [sys.executable, ROOT / "scripts/predict.py", trained, tmp_path / "in.csv"]
    subprocess.run([*script, "--out", tmp_path / "out.csv", "--keep", "a,note"], check=True)
    with (tmp_path / "out.csv").open(newline="") as file:
        header, *lines = csv.reader(file)
    assert header == ["a,note", "probability"] and [line[0] for line in lines] == notes
    np.testing.assert_allclose([float(line[1]) for line in lines], dlrm.load(trained).predict(rows))


@pytest.mark.parametrize("placement", ["replicated", "sharded"])
def test_several_devices_give_the_same_scores(trained, log, tmp_path, placement):
    flags = ["--devices=2", "--device=cpu", "--batch-size=599"]
    flags += ["--set=tables.shard_above_rows=9"] * (placement == "sharded")
    out = tmp_path / "scores.parquet"
    succeeds("predict", trained, log, "--out", out, *flags, f"--set=tables.placement={placement}")
    expected = dlrm.load(trained).predict(log)
    np.testing.assert_allclose(pq.read_table(out)["probability"], expected, atol=1e-6)


def test_evaluate_prints_its_metrics_as_text_or_json(trained, log, capsys):
    assert run_here("evaluate", trained, log, "--json") == 0
    metrics = json.loads(capsys.readouterr().out)
    names = ["auc", "log_loss", "normalized_entropy", "calibration", "accuracy", "rows"]
    assert list(metrics) == names and metrics["rows"] == 600
    assert run_here("evaluate", trained, log, "--by", "item") == 0
    text = capsys.readouterr().out
    assert f"{metrics['auc']:.4f}" in text and "\ni11 " in text


def test_a_failed_predict_leaves_the_earlier_output_and_nothing_else(trained, log, tmp_path):
    header, body = log.read_text().split("\n", 1)
    (tmp_path / "in.csv").write_text(f"{header}\n{body * 400}u1,i1,cheap,a,0\n")
    (tmp_path / "out.csv").write_text("probability\n0.5\n")
    done = cli("predict", trained, tmp_path / "in.csv", "--out", tmp_path / "out.csv")
    assert done.returncode == 1 and "cheap" in done.stderr and "Traceback" not in done.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.csv", "out.csv"]
    assert (tmp_path / "out.csv").read_text() == "probability\n0.5\n"


def test_scores_sent_to_standard_output_are_appended_where_it_is(trained, log, tmp_path):
    (tmp_path / "all.csv").write_text("earlier\n")
    with (tmp_path / "all.csv").open("a") as file:
        subprocess.run(
            command("predict", trained, log, "--out=/dev/stdout"), stdout=file, check=True
        )
    assert (tmp_path / "all.csv").read_text().startswith("earlier\nprobability\n0.")


def test_mistakes_get_a_message(trained, log, tmp_path):
    out = tmp_path / "out.csv"
    for arguments, message in [
        (["train", "--train", log, "--label", "click"], "--out"),
        (["predict", trained, log, "--out", tmp_path / "scores.json"], "cannot write .json"),
        (["train", "--out", "a", "--out=b"], "--out takes one value, but was given a and b"),
        (["predict", trained, log, "--out", out, "--out", log], "--out takes one value"),
        (["evaluate", tmp_path / "none", log, "--by", "a", "--by", "a"], "does not exist"),
        (["train", tmp_path / "none.yaml"], "no config file"),
        (["evaluate", tmp_path / "none", log], "does not exist"),
        (["evaluate", trained, log, "--set", "model.dim=3"], "fixed by training"),
        (["predict", trained, log, "--out", log], "part of the input"),
        (["predict", trained, log, "--out", out, "--keep", "usr"], "usr"),
    ]:
        assert message in run_here(*arguments)
    assert not out.exists()


def test_only_an_earlier_file_of_scores_is_replaced_and_it_keeps_its_mode(
    trained, log, tmp_path, monkeypatch
):
    monkeypatch.setenv("HOME", str(tmp_path))
    new, link, notes = tmp_path / "new.csv", tmp_path / "link.csv", tmp_path / "notes.csv"
    pyarrow.csv.write_csv(clicks(seed=1).append_column("probability", [[0.5] * 600]), new)
    link.symlink_to(new)
    notes.write_text("mine")
    bids, program = tmp_path / "bids.csv", tmp_path / "program.txt"
    bids.write_text("ad,clicked,probability\n1,0,0.5\n")
    program.write_text("import this\nprobability\n")
    before = contents(tmp_path) | contents(log.parent)
    for source, out in (
        (new, log),
        ("~/new.csv", new),
        (new, link),
        (link, new),
        (log, new),
        (log, notes),
        (log, bids),
        (log, program),
    ):
        assert "--out" in run_here("predict", trained, source, "--out", out)
    assert contents(tmp_path) | contents(log.parent) == before
    for out in tmp_path / "scores.csv.gz", tmp_path / "scores.parquet":
        assert run_here("predict", trained, log, "--out", out, "--keep", "user") == 0
        out.chmod(0o600)
        assert run_here("predict", trained, log, "--out", out) == 0
        assert out.stat().st_mode & 0o777 == 0o600
    assert pq.read_table(out).column_names == ["probability"]


def test_generate_and_plots_replace_nothing_of_the_users(log, tmp_path):
    mine, photo = tmp_path / "mine.csv", tmp_path / "photo.png"
    for path in mine, photo:
        path.write_text("mine")
    assert "--force" in run_here("generate", mine, "--rows", 5)
    assert "no earlier plot" in run_here("bench", "--train", log, "--plot", photo)
    assert mine.read_text() == photo.read_text() == "mine"
    assert run_here("generate", mine, "--rows", 5, "--force") == 0
    assert len(mine.read_text().splitlines()) == 6


def test_a_run_inside_its_input_is_never_read(log, tmp_path):
    shutil.copy(log, tmp_path / "log.csv")
    for steps, source in enumerate([tmp_path / "*", tmp_path, tmp_path / "**"], 1):
        assert run_here(*train_arguments(source, tmp_path / "run"), "--max-steps", steps) == 0


def test_features_override_the_roles_of_a_config(trained, tmp_path):
    flags = ["--out", tmp_path, "--features", "user,price", "--max-steps", 1]
    assert run_here("train", trained / "config.yaml", *flags) == 0
    assert dlrm.load(tmp_path).encoder.settings.feature_columns() == ["user", "price"]


def test_devices_take_the_inputs_blocks_in_turn(trained, tmp_path):
    rows = clicks(5000).append_column("n", [np.arange(5000)])
    (tmp_path / "in").mkdir()
    for n in range(5):  # A block each, one of them empty.
        part = rows.slice(n * 1250, 1250 * (n != 4))
        write = pq.write_table if n % 2 else pyarrow.csv.write_csv
        write(
            part.set_column(0, "user", [[f"new{n}"] * len(part)]) if n == 1 else part,
            tmp_path / f"in/{n}",
        )
    out = tmp_path / "scores.csv"
    done = succeeds("predict", trained, tmp_path / "in", "--out", out, "--keep=n", "--devices=3")
    scores = pyarrow.csv.read_csv(out)
    assert scores["n"].to_pylist() == list(range(5000)) and "1,250 ids" in done.stderr
    np.testing.assert_allclose(
        scores["probability"], dlrm.load(trained).predict(tmp_path / "in"), atol=1e-6
    )
