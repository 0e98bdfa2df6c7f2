import json
import runpy
import sys

import pytest

from dlrm.batch import InputShape, TableShape
from dlrm.bench import runner
from dlrm.bench.plan import Plan
from dlrm.bench.sweep import benchmark
from dlrm.cli import main
from dlrm.config import load_config
from dlrm.data import generate
from dlrm.memory import report

KAGGLE = "configs/bench/kaggle.yaml"
SMALL = ["inputs.table_rows=[5,3000]", "model.bottom=[8]", "model.top=[32]", "kernels=reference"]


def bench(*flags, settings=()):
    assignments = [word for setting in [*SMALL, *settings] for word in ("--set", setting)]
    main(["bench", KAGGLE, "--device", "cpu", "--seconds", "0.01", *assignments, *flags])


@pytest.fixture
def output(capsys):
    def run(*flags, settings=()):
        with pytest.raises(SystemExit) as ended:
            bench(*flags, settings=settings)
        assert not ended.value.code
        text = capsys.readouterr().out
        return json.loads(text) if "--json" in flags else text

    return run


def test_each_system_is_timed_in_each_mode_and_batch_size(output, tmp_path):
    plot = tmp_path / "bench.png"
    rows = output(
        "--batch-size", "1,64", "--against", "pytorch,floor", "--json", "--plot", str(plot)
    )
    assert [(row["mode"], row["batch_size"], row["system"]) for row in rows] == [
        (mode, size, system)
        for mode in ("train", "predict")
        for size in (1, 64)
        for system in ("dlrm", "pytorch", "floor")
    ]
    for row in rows:
        low, high = row["ms_quartiles"]
        assert 0 < row["data_ms"] < low <= row["ms_per_step"] <= high
        assert row["samples_per_s"] == pytest.approx(1000 * row["batch_size"] / row["ms_per_step"])
        assert row["communication_ms"] == row["bytes_sent"] == 0
        if row["system"] == "dlrm":
            assert 0.2 < row["zero_activations"] < 0.8
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("has_bf16", [False, True])
def test_a_peer_counts_in_its_fastest_precision_and_the_floor_in_ours(
    output, monkeypatch, has_bf16
):
    monkeypatch.setattr("dlrm.model.precision.cpu_has_bf16", lambda: has_bf16)
    rows = output("--batch-size", "16", "--against", "pytorch,floor", "--json")
    tried = ["bf16", "fp32"] if has_bf16 else ["fp32"]
    assert [sorted(row["ms_by_precision"]) for row in rows] == [["fp32"], tried, ["fp32"]] * 2
    for row in rows:
        times = row["ms_by_precision"]
        assert row["ms_per_step"] == times[row["precision"]] == min(times.values())


def test_the_peers_time_the_default_model_of_a_small_log(tmp_path, capsys):
    generate(log := tmp_path / "log.tsv", 300)
    flags = "--against pytorch,floor --batch-size 8 --seconds 0.01 --json --set kernels=reference"
    with pytest.raises(SystemExit) as ended:
        main(["bench", "--train", str(log), "--label", "label", "--device", "cpu", *flags.split()])
    assert not ended.value.code
    rows = json.loads(capsys.readouterr().out)
    assert [row["system"] for row in rows] == ["dlrm", "pytorch", "floor"] * 2


def test_two_sharded_processes_send_what_the_memory_report_projects():
    shape = InputShape(3, (TableShape("small", 40), TableShape("large", 200_000, 4)))
    overrides = {"tables.placement": "sharded", "model.bottom": [], "model.top": []}
    config = load_config(KAGGLE, overrides | {"kernels": "reference", "device": "cpu"})
    train, predict = benchmark(shape, config, Plan(devices=(2,), batch_sizes=(512,), seconds=0.01))
    assert (train.devices, train.tables) == (2, "sharded fp32")
    assert 0 < train.communication_ms < train.ms_per_step
    projected = sum(report(shape, config, 2, 512).traffic.model_dump().values())
    assert train.bytes_sent == pytest.approx(projected, rel=0.1)
    assert 0 < predict.bytes_sent < train.bytes_sent


def test_table_types_and_precision_reach_the_model(output):
    flags = "--batch-size", "8", "--json", "--ragged", "--uniform", "--quantize", "int8"
    rows = output(*flags, "--precision", "bf16", settings=["tables.dtype=bf16"])
    assert [(row["tables"], row["precision"]) for row in rows] == [
        ("replicated bf16", "fp32"),
        ("replicated int8", "bf16"),
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a CPU's peak memory")
def test_peak_memory_is_within_a_tenth_of_the_report():
    shape = InputShape(13, (TableShape("large", 3_000_000), TableShape("small", 100)))
    config = load_config(KAGGLE, {"device": "cpu"})
    plan = Plan(batch_sizes=(512,), modes=("train",), seconds=0.01)
    benchmark(shape._replace(tables=shape.tables[1:]), config, plan)  # Loads the kernels.
    (row,) = benchmark(shape, config, plan)
    assert row.peak_bytes == pytest.approx(report(shape, config, 1, 512).total_bytes, rel=0.1)


def test_a_missing_peer_is_named_and_the_rest_are_timed(output, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, runner._PEERS["torchrec"].split(":")[0], None)
    table = output("--peers", "--mode", "predict", "--batch-size", "4")
    assert [line.split()[0] for line in table.splitlines()[2:]] == ["dlrm", "pytorch", "floor"]
    assert "torchrec is left out" in caplog.text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--devices", "1,x"], "--devices takes positive"),
        (["--batch-size", "0"], "--batch-size takes positive"),
        (["--against", "keras"], "--against takes some of pytorch"),
        (["--from-host"], "--from-host needs a GPU"),
        (["--plot", "missing/bench.png"], "folder that exists"),
        (["--mode", "train", "--quantize", "int8"], "are for scoring"),
        (["--set", "optimizer.lr=1e30"], "diverged"),
        (["--set", "inputs.table_rows=null", "--set", "inputs.dense=null"], "sizes are unknown"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(flags, message):
    with pytest.raises(SystemExit, match=message):
        bench(*flags)


def test_the_script_compares_with_the_fastest_peer():
    script = runpy.run_path("scripts/benchmark.py")
    times = {"dlrm": 2, "pytorch": 3, "pytorch-per-table": 8, "floor": 2.5}
    result = {name: {"ms_per_step": ms, "precision": "fp32"} for name, ms in times.items()}
    result["dlrm"]["zero_activations"], result["pytorch"]["precision"] = 0.5, "bf16"
    assert script["markdown_row"](next(script["cpu_cases"]()), result) == (
        "| train kaggle, 128 | 2 fp32 | 3 bf16 | 8 fp32 |  | 2.5 fp32 | 1.50x | 50% |"
    )
