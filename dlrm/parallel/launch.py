"""Runs a function once per device: in this process, in new ones, or in those of torchrun."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dlrm.config import DeviceKind
from dlrm.errors import DlrmError, StoppedError
from dlrm.parallel import mailbox
from dlrm.parallel.signals import on_stop_signals
from dlrm.parallel.torchrun import under_torchrun

OnMessage = Callable[[Any], Any] | None

_MAX_PROCESSES = 64
_POLL_SECONDS = 0.02
_GRACE_SECONDS = 3.0
"""After one rank loses its peers, how long the one at fault has to show itself."""


def launch(
    target: Callable[..., Any] | str,
    payload: Any,
    devices: int | None,
    device: DeviceKind,
    stall_seconds: float = 300.0,
    on_message: OnMessage = None,
) -> Any:
    """Calls `target(world, payload)` on every device, and returns rank 0's result.

    `target` is an importable function, or its `module:name`, which spares this process the import.
    One rank may call `on_message`, which runs in this process, as `world.ask_launcher`. Where
    processes are started, all that passes must fit JSON. Under torchrun each gets its own result.
    """
    if not isinstance(target, str):
        target = f"{target.__module__}:{target.__name__}"
    job = {"target": target, "payload": payload, "device": device, "stall_seconds": stall_seconds}
    if not starts_processes(devices):
        from dlrm.parallel.worker import run_here

        return run_here(job, devices, on_message)
    assert devices is not None
    if devices > _MAX_PROCESSES:
        raise DlrmError(
            f"--devices starts at most {_MAX_PROCESSES} processes; use torchrun for more"
        )
    with tempfile.TemporaryDirectory(prefix="dlrm-") as folder:
        Path(folder, "job.json").write_text(json.dumps(job | {"listening": bool(on_message)}))
        return _supervise(Path(folder), devices, on_message)


def starts_processes(devices: int | None) -> bool:
    return devices not in (None, 1) and not under_torchrun()


def _supervise(folder: Path, devices: int, on_message: OnMessage) -> Any:
    # The ranks meet through a file and talk over loopback: no fixed port, nothing for other hosts.
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "PYTHONPATH": os.pathsep.join(path or str(Path.cwd()) for path in sys.path),
    }
    workers: list[subprocess.Popen[bytes]] = []

    def forward(number: int) -> None:
        for worker in workers:
            worker.send_signal(number)

    try:
        with on_stop_signals(forward):
            for rank in range(devices):
                command = [sys.executable, "-P", "-m", "dlrm.parallel.worker", str(folder)]
                # A worker exits when its input closes, so none outlives this process.
                # In its own group it gets Ctrl-C once, from here, and not from the terminal too.
                workers.append(
                    subprocess.Popen(
                        [*command, str(rank), str(devices)],
                        stdin=subprocess.PIPE,
                        env=environment,
                        process_group=0,
                    )
                )
            return _await_result(folder, workers, on_message)
    finally:
        for worker in workers:
            worker.kill()
        for worker in workers:
            worker.communicate()


def _await_result(
    folder: Path, workers: list[subprocess.Popen[bytes]], on_message: OnMessage
) -> Any:
    """Rank 0's result, or the error of the rank at fault and of no other."""
    outcomes: dict[int, dict[str, Any]] = {}
    deadline = float("inf")
    while len(outcomes) < len(workers) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        if on_message:
            mailbox.answer(folder, on_message)
        for rank, worker in enumerate(workers):
            if rank in outcomes or worker.poll() is None:
                continue
            outcome = outcomes[rank] = _outcome(folder, rank, worker.returncode)
            if "lost" in outcome:
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
    for outcome in outcomes.values():
        if "lost" in outcome:
            silent = ", ".join(str(rank) for rank in range(len(workers)) if rank not in outcomes)
            raise DlrmError(
                f"rank {silent} stalled: it gave no answer within training.stall_seconds"
                if silent
                else outcome["lost"]
            )
    if "stopped" in outcomes[0]:
        raise StoppedError(*outcomes[0]["stopped"])
    return outcomes[0]["result"]


def _outcome(folder: Path, rank: int, status: int) -> dict[str, Any]:
    """What an ended rank left. Raises if the fault was its own."""
    path = folder / f"outcome-{rank}.json"
    if status in (-signal.SIGINT, -signal.SIGTERM):
        raise StoppedError(f"stopped by {signal.Signals(-status).name}", -status)
    if status < 0:
        raise DlrmError(f"rank {rank} was killed by {signal.Signals(-status).name}")
    if status > 0 or not path.exists():
        raise DlrmError(f"rank {rank} exited with status {status}")
    outcome = json.loads(path.read_text())
    if "error" in outcome:
        raise DlrmError(outcome["error"])
    if "crash" in outcome:
        raise RuntimeError(f"rank {rank} failed:\n{outcome['crash']}")
    return outcome
