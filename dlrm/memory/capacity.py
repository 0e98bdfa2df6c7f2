"""How much memory a device has, and how much of it is free."""

import os
from collections.abc import Iterator
from pathlib import Path

import torch

_CGROUP_LAYOUTS = {
    "": ("memory.max", "anon", "shmem"),
    "memory": ("memory.limit_in_bytes", "total_rss", "total_shmem"),
}
"""By controller (none in version 2): the limit's file, and the uses that cannot be evicted."""


def free_and_total(device: torch.device, local_devices: int) -> tuple[int, int]:
    """A GPU's own bytes, or an equal share of the host's for each of its CPU processes."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return free + cached, total
    free, total = host_memory()
    return free // local_devices, total // local_devices


def host_memory(root: Path = Path("/")) -> tuple[int, int]:
    """The host's free and total bytes, within the limits of this process's control groups."""
    if not (root / "proc/meminfo").exists():
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return total, total
    kilobytes = read_counters(root / "proc/meminfo")
    free, total = kilobytes["MemAvailable"] * 1024, kilobytes["MemTotal"] * 1024
    for limit, used in _cgroup_limits(root):
        free, total = min(free, max(limit - used, 0)), min(total, limit)
    return free, total


def read_counters(path: Path) -> dict[str, int]:
    """The numbers in one of Linux's files of `name value` lines."""
    lines = [line.split() for line in path.read_text().splitlines()]
    return {
        words[0].rstrip(":"): int(words[1]) for words in lines if words[1:] and words[1].isdigit()
    }


def _cgroup_limits(root: Path) -> Iterator[tuple[int, int]]:
    """The limit and use of this process's group and of each one above it."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controller, group = line.split(":", 2)
        if controller not in _CGROUP_LAYOUTS:
            continue
        limit_name, *uses = _CGROUP_LAYOUTS[controller]
        path = Path(group.lstrip("/"))
        for level in path, *path.parents:
            folder = root / "sys/fs/cgroup" / controller / level
            limit_file, stat_file = folder / limit_name, folder / "memory.stat"
            if limit_file.exists() and (limit := limit_file.read_text().strip()).isdigit():
                stat = read_counters(stat_file) if stat_file.exists() else {}
                yield int(limit), sum(stat.get(use, 0) for use in uses)
