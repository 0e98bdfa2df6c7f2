import json

import pytest

from dlrm.cli import main
from dlrm.memory import MemoryReport


@pytest.fixture
def dlrm(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments])
        assert not ended.value.code
        return capsys.readouterr().out

    return run


def test_each_format_shows_the_same_report(dlrm):
    command = "memory", "configs/bench/mlperf-full.yaml", "--devices", 8, "--batch-size", 800
    command += "--device", "cuda", "--device-gb", 80, "--quantize", "int8"
    found = MemoryReport.from_json(dlrm(*command, "--format", "json"))
    assert found == MemoryReport.from_yaml(dlrm(*command, "--format", "yaml"))
    assert found.to_table() + "\n" == dlrm(*command)
    assert (found.samples_per_device, found.capacity_bytes) == (100, 80 * 10**9)
    libraries = found.layers[-1].inference.buffers
    assert found.inference.fixed_bytes - libraries == pytest.approx(187_767_399 * 132, rel=1e-3)


def test_a_log_and_the_run_trained_on_it_give_the_same_sizes(dlrm, tmp_path):
    log, run = tmp_path / "log.csv", tmp_path / "run"
    rows = (f"{n % 3 == 0:d},{n * 0.37},u{n % 40},t{n % 5}|t{n % 7}" for n in range(400))
    log.write_text("\n".join(["click,price,user,tags", *rows]))
    data = "--train", log, "--label", "click", "--lists", "tags", "--set", "kernels=reference"
    from_log = MemoryReport.from_json(dlrm("memory", *data, "--format", "json"))
    assert {"tables/user", "tables/tags"} <= {layer.name for layer in from_log.layers}

    dlrm("train", *data, "--out", run, "--max-steps", 1)
    log.unlink()
    assert MemoryReport.from_json(dlrm("memory", run, "--format", "json")) == from_log
    new_day = "--set", f"training.init_from={run}", "--set", "kernels=reference"
    inherited = MemoryReport.from_json(dlrm("memory", *new_day, "--format", "json"))
    assert inherited.inference.fixed_bytes == from_log.inference.fixed_bytes
    timed = json.loads(dlrm("bench", run, "--seconds", 0.01, "--json"))
    assert [row["batch_size"] for row in timed] == [from_log.batch_size] * 2
