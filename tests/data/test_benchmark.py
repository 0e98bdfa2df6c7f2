from dlrm.bench.preparing import time_form


def test_the_benchmark_runs_the_real_command_beside_arrow(tmp_path):
    timing = time_form("lists", 500, tmp_path, repeats=1, settings=[], compare=True)
    assert len((tmp_path / "500.lists.csv").read_text().splitlines()) == 501
    assert len(timing.read_seconds) == 2
    assert 50e6 < timing.peak_bytes < 2e9
