"""The routes: `POST /predict`, `GET /health` and `GET /metrics`."""

import asyncio
import hmac
import time
from typing import Any

from prometheus_client import generate_latest
from pydantic_core import to_json
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from dlrm.serving import limits
from dlrm.serving.batcher import Batcher
from dlrm.serving.monitoring import Monitor
from dlrm.serving.scoring import Answer, UnreadableRowsError
from dlrm.serving.watcher import ModelWatcher


def build_app(watcher: ModelWatcher, token: str) -> Starlette:
    """An empty `token` lets everyone in."""
    service = _Service(watcher, token)
    routes = [
        Route("/predict", service.predict, methods=["POST"]),
        Route("/health", service.health),
        Route("/metrics", service.metrics),
    ]
    return Starlette(routes=routes, exception_handlers={HTTPException: _refusal})


class _Service:
    def __init__(self, watcher: ModelWatcher, token: str) -> None:
        self._watcher, self._token = watcher, token.encode()
        self._monitor = Monitor(watcher)
        self._batcher = Batcher(watcher, self._monitor)
        self._queued_requests = self._queued_bytes = 0

    async def predict(self, request: Request) -> Response:
        start, status = time.perf_counter(), 500
        try:
            self._authorize(request)
            response, status = _json(await self._answer(request)), 200
            return response
        except HTTPException as refusal:
            status = refusal.status_code
            raise
        finally:
            self._monitor.requests.labels(status).inc()
            self._monitor.latency.observe(time.perf_counter() - start)

    async def health(self, request: Request) -> Response:
        """Open to probes, but paths are for those with the token."""
        details = {"model": str(self._watcher.checkpoint), "problem": self._watcher.problem}
        return _json({"status": "ok"} | (details if self._has_token(request) else {}))

    async def metrics(self, request: Request) -> Response:
        self._authorize(request)
        text = generate_latest(self._monitor.registry)
        return Response(text, media_type="text/plain; version=0.0.4")

    async def _answer(self, request: Request) -> Answer:
        """A request counts as queued from its first byte until it is answered."""
        body = bytearray()
        self._queued_requests += 1
        try:
            self._check_room(int(request.headers.get("content-length", 0)))
            async with asyncio.timeout(limits.MAX_BODY_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    self._queued_bytes += len(chunk)
                    self._check_room(len(body))
            return await self._batcher.submit(limits.read_query(bytes(body)))
        except UnreadableRowsError as error:
            raise HTTPException(422, str(error)) from None
        except (TimeoutError, ClientDisconnect):
            problem = f"the body did not arrive within {limits.MAX_BODY_SECONDS} seconds"
            raise HTTPException(408, problem, {"Connection": "close"}) from None
        finally:
            self._queued_requests -= 1
            self._queued_bytes -= len(body)

    def _check_room(self, body_bytes: int) -> None:
        if body_bytes > limits.MAX_BODY_BYTES:
            raise HTTPException(413, f"a body holds at most {limits.MAX_BODY_BYTES >> 20} MiB")
        if (
            self._queued_requests > limits.MAX_QUEUED_REQUESTS
            or self._queued_bytes > limits.MAX_QUEUED_BYTES
        ):
            raise HTTPException(429, "the queue is full: try again", {"Retry-After": "1"})

    def _authorize(self, request: Request) -> None:
        if not self._has_token(request):
            advice = "send the header Authorization: Bearer TOKEN"
            raise HTTPException(401, advice, {"WWW-Authenticate": "Bearer"})

    def _has_token(self, request: Request) -> bool:
        if not self._token:
            return True
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        matches = hmac.compare_digest(given.encode("latin-1"), self._token)
        return scheme.lower() == "bearer" and matches


async def _refusal(_: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return _json({"error": error.detail}, status_code=error.status_code, headers=error.headers)


def _json(content: Any, **options: Any) -> Response:
    return Response(to_json(content), media_type="application/json", **options)
