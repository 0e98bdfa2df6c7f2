"""Real processes and real signals."""

import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

import dlrm
from tests import runs
from tests.runs import assert_same_state, checkpoints, children, cli, is_alive, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds processes through /proc")

ADDRESSES = "192.0.2.1", "192.0.2.2"
ENDLESS = {"training.epochs": 100_000, "checkpoint.every_steps": 10, "model.dropout": 0.1}


@contextmanager
def running(command, errors, **options):
    with errors.open("w") as file:
        job = subprocess.Popen(command, stderr=file, stdout=subprocess.DEVNULL, **options)
    try:
        yield job
    finally:
        for pid in children(job.pid):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        job.kill()
        job.wait()


@pytest.fixture
def start(log, tmp_path):
    """Starts a job in `tmp_path/run` that never ends, and waits for its first checkpoint."""

    @contextmanager
    def started(devices, settings=()):
        run = tmp_path / "run"
        arguments = runs.train_arguments(log, run, ENDLESS | dict(settings), "--devices", devices)
        with running(runs.command(*arguments), tmp_path / "errors") as job:
            wait_until(lambda: checkpoints(run) or job.poll() is not None)
            yield job

    return started


def last_step(run):
    return max((int(path.name[5:]) for path in checkpoints(run)), default=0)


def assert_resumes_exactly(log, tmp_path, devices):
    limits = {"devices": devices, "max_steps": last_step(tmp_path / "run") + 5}
    resumed, unbroken = (runs.train(log, tmp_path / n, ENDLESS, **limits) for n in ("run", "whole"))
    assert_same_state(resumed, unbroken)


@pytest.mark.parametrize(
    ("devices", "number", "to_one_rank"),
    [(1, signal.SIGINT, False), (2, signal.SIGTERM, False), (2, signal.SIGTERM, True)],
)
def test_a_signal_saves_and_stops(start, log, tmp_path, devices, number, to_one_rank):
    with start(devices) as job:
        os.kill(children(job.pid)[-1] if to_one_rank else job.pid, number)
        assert job.wait(60) == 128 + number
    errors = (tmp_path / "errors").read_text()
    assert errors.count(f"saved at step {last_step(tmp_path / 'run')};") == 1
    assert "Traceback" not in errors
    if not to_one_rank:
        assert_resumes_exactly(log, tmp_path, devices)


@pytest.mark.parametrize(
    ("number", "message"),
    [(signal.SIGKILL, "rank 1 was killed by SIGKILL"), (signal.SIGSTOP, "rank 1 stalled")],
)
def test_a_dead_or_stalled_rank_ends_the_job_with_one_error(start, tmp_path, number, message):
    with start(3, {"training.stall_seconds": 20 if number == signal.SIGKILL else 10}) as job:
        ranks = children(job.pid)
        os.kill(ranks[1], number)
        assert job.wait(60) == 1
    errors = (tmp_path / "errors").read_text()
    assert errors.count("error") == 1 and message in errors and "Traceback" not in errors
    assert not any(map(is_alive, ranks))


def listening_addresses(pid):
    sockets = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            sockets.add(str(descriptor.readlink()))
    tables = (path for path in Path("/proc/net").glob("tcp*"))
    lines = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return {f[1].split(":")[0] for f in lines if f[3] == "0A" and f"socket:[{f[9]}]" in sockets}


def test_a_live_job_keeps_to_loopback_holds_its_folder_and_leaves_no_orphans(start, log, tmp_path):
    with start(2) as job:
        ranks = children(job.pid)
        addresses = {address for pid in [job.pid, *ranks] for address in listening_addresses(pid)}
        assert addresses == {"0100007F"}
        with pytest.raises(dlrm.DlrmError, match="another job is running"):
            runs.train(log, tmp_path / "run", ENDLESS)
        assert runs.train(log, tmp_path / "beside", devices=2, max_steps=2).steps == 2
        job.kill()
        wait_until(lambda: not any(map(is_alive, ranks)), seconds=20)


def test_a_full_disk_leaves_the_earlier_checkpoint_whole(log, tmp_path):
    settings = {"data.overrides": {"user": {"hash_rows": 150_000}}}
    runs.train(log, tmp_path, settings, max_steps=3)
    before = runs.contents(tmp_path / "checkpoints")

    def no_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**21, 2**21))

    done = cli(*runs.train_arguments(log, tmp_path, settings), preexec_fn=no_room)
    assert done.returncode == 1 and "could not write" in done.stderr
    assert "Traceback" not in done.stderr
    assert runs.contents(tmp_path / "checkpoints") == before
    assert runs.train(log, tmp_path, settings).steps == 34


@pytest.fixture
def namespaces():
    """Two hosts with an address each, and a cable between them: how to run a command on each."""
    if not all(map(shutil.which, ["unshare", "nsenter", "ip"])):
        pytest.skip("needs unshare, nsenter and ip")
    if subprocess.run(["unshare", "--net", "--uts", "true"]).returncode:
        pytest.skip("this user may not make network namespaces")
    with ExitStack() as stack:
        # A name that resolves to loopback, as Debian's does. Each ends when its input closes.
        keeper = ["unshare", "--net", "--uts", "sh", "-c", "hostname localhost; echo; cat"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        hosts = [stack.enter_context(subprocess.Popen(keeper, **pipes)) for _ in ADDRESSES]
        assert all(host.stdout.readline() for host in hosts)
        enter = [["nsenter", "--net", "--uts", f"--target={host.pid}"] for host in hosts]
        cable = f"ip link add lan type veth peer name lan netns {hosts[1].pid}"
        subprocess.run([*enter[0], *cable.split()], check=True)
        for prefix, address in zip(enter, ADDRESSES, strict=True):
            for change in f"addr add {address}/24 dev lan", "link set lan up", "link set lo up":
                subprocess.run([*prefix, "ip", *change.split()], check=True)
        yield enter


@contextmanager
def two_hosts(tmp_path, arguments, restarts, namespaces=None):
    """Two torchrun agents with one worker each: in the namespaces, or else on loopback."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    addresses = ADDRESSES if namespaces else ["127.0.0.1"] * 2

    def agent(host):
        command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
        command += ["--rdzv-backend=c10d", f"--rdzv-endpoint={addresses[0]}:{port}"]
        command += [f"--local-addr={addresses[host]}", f"--max-restarts={restarts}"]
        command += [f"--rdzv-conf=is_host={int(host == 0)}"]
        command += [runs.ROOT / "scripts/train.py", *map(str, arguments[host][1:])]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        if namespaces:
            command = namespaces[host] + command
        else:
            environment["GLOO_SOCKET_IFNAME"] = "lo"
        return running(command, tmp_path / f"errors{host}", env=environment)

    with agent(0) as first, agent(1) as second:
        yield first, second


def test_two_hosts_prepare_train_lose_a_worker_and_end_as_an_unbroken_run(
    namespaces, log, tmp_path
):
    settings, run = ENDLESS | {"training.max_steps": 200}, tmp_path / "run"
    settings |= {"tables.placement": "sharded", "tables.shard_above_rows": 10}
    arguments = [runs.train_arguments(log, run, settings)] * 2
    with two_hosts(tmp_path, arguments, 3, namespaces) as agents:
        wait_until(lambda: checkpoints(run) or agents[0].poll() is not None)
        os.kill(children(agents[1].pid)[0], signal.SIGKILL)
        assert [agent.wait(180) for agent in agents] == [0, 0]
    assert any("resuming from step" in path.read_text() for path in tmp_path.glob("errors*"))
    whole = runs.train_arguments(log, tmp_path / "whole", settings, "--devices", 2)
    runs.succeeds(*whole, env=os.environ | {"OMP_NUM_THREADS": "1"})
    assert_same_state(run, tmp_path / "whole")


def test_hosts_that_disagree_are_refused_at_the_start(log, tmp_path):
    arguments = [runs.train_arguments(log, tmp_path / "run", {"seed": seed}) for seed in (1, 2)]
    with two_hosts(tmp_path, arguments, restarts=0) as agents:
        assert all(agent.wait(120) for agent in agents)
    assert "ranks 0 and 1 disagree on seed" in (tmp_path / "errors0").read_text()
    assert not (tmp_path / "run").exists()
