import re

import pytest
import torch

from dlrm.batch import InputShape, TableShape
from dlrm.config import load_config, parse_assignments
from dlrm.errors import DlrmError
from dlrm.memory import choose_placement
from dlrm.memory.capacity import host_memory
from dlrm.memory.footprint import Footprint
from dlrm.memory.placement import fit
from dlrm.parallel.world import World

GB = 10**9
TABLES = [("country", 200), ("user", 40_000_000), ("item", 10_000_000), ("shop", 90_000)]
SHAPE = InputShape(13, tuple(TableShape(*table) for table in TABLES))
"""3.2 GB at dimension 16, and as much again for Adagrad."""
USABLE = 5_200_000_000


def job(devices=1, device="cuda", shape=SHAPE, **settings):
    config = load_config(overrides={"model.dim": 16, "optimizer.name": "adagrad"} | settings)
    return Footprint(shape, config, device, devices, sharded=False)


def refusal(*arguments):
    with pytest.raises(DlrmError) as caught:
        fit(*arguments)
    return str(caught.value)


def test_auto_replicates_whenever_that_fits_and_otherwise_shards():
    assert not fit(job(2), 2048, 8 * GB).sharded
    assert fit(job(2), 2048, 6 * GB).sharded
    assert fit(job(2, **{"tables.placement": "sharded"}), 2048, 8 * GB).sharded


def test_on_several_hosts_auto_shards_if_any_table_is_large():
    assert fit(job(16), 2048, 80 * GB, several_hosts=True).sharded
    for settings in {"tables.placement": "replicated"}, {"tables.shard_above_rows": 10**8}:
        assert not fit(job(16, **settings), 2048, 80 * GB, several_hosts=True).sharded


def test_a_refusal_names_the_largest_tables_and_only_settings_that_fit():
    message = refusal(job(), 2048, USABLE)
    assert re.search(r"user \(40,000,000 rows, 5.12 GB.*item.*shop", message)
    remedies = message.split("makes it fit:\n")[1].splitlines()
    assert len(remedies) == 5
    for remedy in remedies:
        settings = parse_assignments(re.findall(r"--set (\S+)", remedy))
        devices = int(remedy.split()[1]) if "--devices" in remedy else 1
        most = int(settings.pop("data.max_ids", 2**31))
        tables = tuple(table._replace(rows=min(table.rows, most)) for table in SHAPE.tables)
        changed = job(devices, shape=InputShape(13, tables), **settings)
        assert fit(changed, 2048, USABLE).total("training", 2048) <= USABLE
    for setting in "--devices 2", "rowwise_adagrad", "bf16", "data.max_ids", "model.dim=12":
        assert setting in message


def test_a_refusal_offers_sharding_or_a_smaller_batch_where_that_is_enough():
    replicated = job(2, **{"tables.placement": "replicated"})
    assert "  --set tables.placement=sharded\n" in refusal(replicated, 2048, 5 * GB)
    batch = int(re.search(r"--batch-size (\d+)", refusal(job(), 10**7, 7 * GB))[1])
    assert fit(job(), batch, 7 * GB).total("training", batch) > 0.999 * 7 * GB


def test_a_refusal_offers_nothing_that_would_not_help():
    message = refusal(job(device="cpu"), 2048, 1 * GB)
    assert not re.search("--devices|--batch-size|adagrad|bf16", message)
    assert "No one setting" in refusal(job(device="cpu"), 2048, 1000)


def test_a_job_beyond_this_host_is_refused_before_allocating():
    shape = InputShape(1, (TableShape("huge", 2**31 - 1),))
    config = load_config(overrides={"model.dim": 4096})
    with pytest.raises(DlrmError, match=r"needs \S+ TB on each device(.|\n)*huge"):
        choose_placement(shape, config, 8, World(torch.device("cpu")))


@pytest.mark.parametrize(
    ("membership", "folder", "limit", "stat"),
    [
        ("0::/jobs/mine", "jobs", "memory.max", "anon 900\nfile 5000\nshmem 100"),
        ("4:memory:/gone/away", "memory", "memory.limit_in_bytes", "total_rss 1000\ncache 9"),
    ],
)
def test_a_control_group_above_the_process_limits_its_memory(
    tmp_path, membership, folder, limit, stat
):
    def write(path, text):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text + "\n")

    write("proc/meminfo", "MemTotal: 100 kB\nMemAvailable: 50 kB")
    write("proc/self/cgroup", f"3:cpu:/\n{membership}")
    write("sys/fs/cgroup/jobs/mine/memory.max", "max")
    assert host_memory(tmp_path) == (51_200, 102_400)
    write(f"sys/fs/cgroup/{folder}/{limit}", "8000")
    write(f"sys/fs/cgroup/{folder}/memory.stat", stat)
    assert host_memory(tmp_path) == (7000, 8000)


def test_a_network_beyond_this_host_is_refused_before_allocating():
    config = load_config(overrides={"model.top": [2**20, 2**20]})
    with pytest.raises(DlrmError, match="the network's weights need over"):
        choose_placement(InputShape(1, ()), config, 8, World(torch.device("cpu")))
