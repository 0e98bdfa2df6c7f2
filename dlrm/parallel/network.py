"""Tells gloo which network interface the other hosts can reach."""

import fcntl
import ipaddress
import os
import socket
import struct
import sys
from contextlib import suppress

import torch.distributed as dist

_SIOCGIFADDR = 0x8915
_LOOPBACK = "127.0.0.1"


def choose_interface(store: dist.Store, rank: int, size: int) -> None:
    """Gloo listens where the host's name resolves to, which on Debian and Ubuntu is loopback.

    There it gets the interface that leads to the master, or on the master to another host.
    """
    mine = _address_toward(os.environ["MASTER_ADDR"])
    store.set(f"address/{rank}", mine)
    is_named = not _is_loopback(_address_toward(socket.gethostname()))
    if is_named or "GLOO_SOCKET_IFNAME" in os.environ or sys.platform != "linux":
        return
    for other in range(size):
        if _is_loopback(mine):
            mine = _address_toward(store.get(f"address/{other}").decode())
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # It has no IPv4 address.
                answer = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", name.encode()))
                if socket.inet_ntoa(answer[20:24]) == mine:
                    os.environ["GLOO_SOCKET_IFNAME"] = name


def _address_toward(host: str) -> str:
    """This host's own IPv4 address on the route to `host`. Nothing is sent."""
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((host, 1))
        return probe.getsockname()[0]
    return _LOOPBACK


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
