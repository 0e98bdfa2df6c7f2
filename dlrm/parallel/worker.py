"""One rank's process: takes a device, joins the others, and runs the job."""

import functools
import json
import os
import pkgutil
import re
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, get_args

import torch
import torch.distributed as dist

from dlrm.config import DeviceKind
from dlrm.errors import DlrmError, StoppedError
from dlrm.parallel import mailbox
from dlrm.parallel.network import choose_interface
from dlrm.parallel.torchrun import under_torchrun
from dlrm.parallel.world import LostPeerError, World

_STARTUP_SECONDS = 120.0
"""Ranks finish importing torch at different times, so they may wait this long to first meet."""
_ARCH = re.compile(r"(?:sm|compute)_(\d+)")


def choose_device(kind: DeviceKind, index: int = 0, count: int = 1) -> torch.device:
    """Device `index` of the `count` that are wanted on this host."""
    if kind not in get_args(DeviceKind):
        raise DlrmError(f"device is auto, cpu or cuda, not {kind!r}")
    gpus = 0 if kind == "cpu" else torch.cuda.device_count()
    if kind != "cuda" and not gpus:
        return torch.device("cpu")
    if count > gpus:
        raise DlrmError(
            f"{count} GPU(s) asked for, but this host has {gpus}: lower --devices, "
            "or use --device cpu"
        )
    if not torch.cuda.is_available():
        raise DlrmError(
            f"this host's NVIDIA driver cannot run CUDA {torch.version.cuda}, which torch was "
            "built for: update the driver, install a torch that suits it, or use --device cpu"
        )
    _check_card(index)
    return torch.device("cuda", index)


def _check_card(index: int) -> None:
    """Refuses a card that is older than all that this torch has kernels for."""
    major, minor = torch.cuda.get_device_capability(index)
    built = [int(found[1]) for found in map(_ARCH.match, torch.cuda.get_arch_list()) if found]
    if 10 * major + minor < min(built, default=0):
        raise DlrmError(
            f"{torch.cuda.get_device_name(index)} is sm_{major}{minor}, but this torch has kernels "
            f"from sm_{min(built)} on: install a torch built for the card, or use --device cpu"
        )


def connect(
    device: torch.device,
    rank: int,
    size: int,
    store: dist.Store,
    stall_seconds: float,
    backend: str | None = None,
) -> World:
    """Joins the ranks that share `store`: over NCCL on GPUs, and over gloo on CPUs."""
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(device)
    store.set(f"arrived/{rank}", "")
    try:
        startup = timedelta(seconds=max(stall_seconds, _STARTUP_SECONDS))
        store.wait([f"arrived/{other}" for other in range(size)], startup)
        timeout = timedelta(seconds=stall_seconds)
        backend = backend or ("nccl" if on_gpu else "gloo")
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
        return World(device, rank, size, dist.new_group(backend="gloo", timeout=timeout))
    except RuntimeError as error:
        raise LostPeerError(f"rank {rank} could not reach the other devices: {error}") from error


def run_here(
    job: dict[str, Any], devices: int | None, on_message: Callable[[Any], Any] | None
) -> Any:
    """Runs the job in this process: alone, or as one of torchrun's ranks."""
    target = pkgutil.resolve_name(job["target"])
    if not under_torchrun():
        world = World(choose_device(job["device"]))
        world.ask_launcher = on_message
        return target(world, job["payload"])
    size = int(os.environ["WORLD_SIZE"])
    if devices not in (None, size):
        raise DlrmError(f"--devices is {devices}, but torchrun started {size} processes")
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", size))
    device = choose_device(job["device"], int(os.environ["LOCAL_RANK"]), local_size)
    store, rank, _ = next(dist.rendezvous("env://"))
    store = _fresh_keys(store, rank, size)
    if local_size < size:
        choose_interface(store, rank, size)
    world = connect(device, rank, size, store, job["stall_seconds"])
    world.local_size, world.ask_launcher = local_size, on_message
    result = target(world, job["payload"])
    dist.destroy_process_group()
    return result


def _fresh_keys(store: dist.Store, rank: int, size: int) -> dist.Store:
    """A part of torchrun's store that no earlier attempt has written stale addresses to.

    Each agent has its own restart count, so that cannot be the prefix. Every rank posts a random
    token, and rank 0 answers each token with its own, which becomes the prefix.
    """
    token = os.urandom(8).hex()
    store.set(f"dlrm/token/{rank}", token)
    if rank > 0:
        name = store.get(f"dlrm/answer/{token}").decode()
        store.add(f"dlrm/{name}/answered", 1)
        return dist.PrefixStore(f"dlrm/{name}", store)
    while store.add(f"dlrm/{token}/answered", 0) < size - 1:
        for other in range(1, size):
            store.set(f"dlrm/answer/{store.get(f'dlrm/token/{other}').decode()}", token)
        threading.Event().wait(0.05)
    return dist.PrefixStore(f"dlrm/{token}", store)


def _exit_with_parent() -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    os._exit(1)


def _run_supervised(folder: Path, rank: int, size: int) -> dict[str, Any]:
    job = json.loads((folder / "job.json").read_text())
    try:
        device = choose_device(job["device"], rank, size)
        torch.set_num_threads(max(torch.get_num_threads() // size, 1))
        if device.type == "cpu" and sys.platform == "linux":
            # Gloo's receiver spins on a lock that a sender holds, if it may take the sender's core.
            with suppress(OSError):
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        target = pkgutil.resolve_name(job["target"])
        store = dist.FileStore(str(folder / "store"), size)
        world = connect(device, rank, size, store, job["stall_seconds"])
        if job["listening"]:
            world.ask_launcher = functools.partial(mailbox.ask, folder)
        result = target(world, job["payload"])
        world.all_reduce_max()
        return {"result": result}
    except StoppedError as error:
        return {"stopped": [str(error), error.signal_number]}
    except LostPeerError as error:
        return {"lost": str(error)}
    except (DlrmError, OSError, torch.OutOfMemoryError) as error:
        return {"error": str(error)}
    except Exception:
        return {"crash": traceback.format_exc()}


def main() -> None:
    folder, rank, size = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    outcome = _run_supervised(folder, rank, size)
    (folder / f"outcome-{rank}.json").write_text(json.dumps(outcome))
    sys.stdout.flush()
    sys.stderr.flush()
    # An orderly shutdown would wait on collectives that a dead peer will never finish.
    os._exit(0)


if __name__ == "__main__":
    main()
