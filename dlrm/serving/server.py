"""Listens, serves until a signal comes, and then finishes what is in flight."""

import gc
import ipaddress
import os
import signal
import socket
from pathlib import Path
from typing import Any

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from dlrm.errors import DlrmError
from dlrm.parallel.signals import on_stop_signals
from dlrm.serving.app import build_app
from dlrm.serving.malloc import keep_freed_pages
from dlrm.serving.watcher import ModelWatcher

TOKEN_VARIABLE = "DLRM_TOKEN"
_SHUTDOWN_SECONDS = 25
"""Kubernetes kills after 30."""


def serve(run: Path, host: str, port: int, **load_options: Any) -> None:
    """Prints its URL once the model is warm. `load_options` are those of `dlrm.load`."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except (socket.gaierror, UnicodeError) as error:
        raise DlrmError(f"--host {host!r} is no address: {error}") from None
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not token and not ipaddress.ip_address(address[0]).is_loopback:
        raise DlrmError(
            f"--host {host} can be reached from other machines: set {TOKEN_VARIABLE} to a secret, "
            "which clients then send as a bearer token"
        )
    # Collections hold up every request: keep them small, and away from torch's lasting objects.
    gc.set_threshold(2000)
    gc.freeze()
    keep_freed_pages()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C need not wait for the loading thread.
    watcher = ModelWatcher(run, load_options)
    config = uvicorn.Config(
        build_app(watcher, token),
        loop="uvloop",
        http=HttpToolsProtocol,
        ws="none",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
    )
    server = uvicorn.Server(config)
    # Uvicorn raises the signal again once it has finished, which would make that a failure.
    with (
        socket.create_server(address, family=family, backlog=config.backlog) as listener,
        on_stop_signals(lambda _: setattr(server, "should_exit", True)),
        watcher.watching(),
    ):
        name = f"[{host}]" if ":" in host else host
        print(f"http://{name}:{listener.getsockname()[1]}", flush=True)
        server.run([listener])
