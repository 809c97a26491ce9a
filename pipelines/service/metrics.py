"""Counts and times of one replica's requests, for Prometheus."""

import time

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pipelines.service.access import UPLOAD_PATHS

_BUCKET_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3000)
_CLIENT_LEFT = 499


class Metrics:
    def __init__(self, replica: str) -> None:
        self._replica, self._registry = replica, CollectorRegistry()
        self._requests = Counter(
            "flowmark_requests", "Requests answered", ("replica", "route", "status"), registry=self._registry
        )
        self._seconds = Histogram(
            "flowmark_request_seconds",
            "Time to answer",
            ("replica", "route"),
            buckets=_BUCKET_SECONDS,
            registry=self._registry,
        )
        self._lanes = Gauge(
            "flowmark_lane_requests", "Uploading, waiting or running", ("replica", "lane"), registry=self._registry
        )
        self._batches = Gauge("flowmark_unfinished_batches", "Queued or running", ("replica",), registry=self._registry)

    def record(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(self._replica, route, status).inc()
        self._seconds.labels(self._replica, route).observe(seconds)

    def render(self, lanes: dict[str, int], unfinished_batches: int | None) -> bytes:
        self._batches.clear()
        if unfinished_batches is not None:
            self._batches.labels(self._replica).set(unfinished_batches)
        for lane, requests in lanes.items():
            self._lanes.labels(self._replica, lane).set(requests)
        return generate_latest(self._registry)


class Measured:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, status = time.monotonic(), _CLIENT_LEFT

        async def note_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, note_status)
        except Exception:
            status = 500
            raise
        finally:
            # Never a path of the client's choosing, which would make series without end.
            unrouted = scope["path"] if scope["path"] in UPLOAD_PATHS else "other"
            self._metrics.record(
                scope["route"].path if "route" in scope else unrouted, status, time.monotonic() - started
            )
