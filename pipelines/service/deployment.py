"""The service as a Ray Serve application. A Serve config names `pipelines.service.deployment:build`."""

import threading
from contextlib import ExitStack
from dataclasses import fields
from typing import Any

import ray
from fastapi import FastAPI
from pydantic import TypeAdapter
from ray import serve

from flowmark.errors import InputError
from flowmark.storage.scratch import scratch_folder
from pipelines import ray_internals, telemetry
from pipelines.cluster import is_private
from pipelines.service.access import Credentials
from pipelines.service.settings import Settings

_SPARE_REQUESTS = 64  # Room for health checks, polls and refusals while every lane is full.


def build(args: dict[str, Any]) -> serve.Application:
    names = [field.name for field in fields(Settings)]
    if unknown := sorted(set(args) - set(names)):
        raise InputError(f"Unknown settings: {', '.join(unknown)}. Choose from {', '.join(names)}.")
    alone = {name: [args[name]] for name in ("key_file", "ledger") if isinstance(args.get(name), str)}
    given = {name: value for name, value in (args | alone).items() if value is not None}
    return application(TypeAdapter(Settings).validate_python(given))


def application(settings: Settings, credentials: "ray.ObjectRef[Credentials] | None" = None) -> serve.Application:
    """Serve stores these arguments, so `credentials` is only a reference. Without it, each node must have its own."""
    api = serve.deployment(
        Api,
        ray_actor_options={"num_cpus": settings.workers, "num_gpus": settings.gpus},
        max_ongoing_requests=sum(settings.places.values()) + _SPARE_REQUESTS,
        max_queued_requests=_SPARE_REQUESTS,
        autoscaling_config={
            "min_replicas": settings.min_replicas,
            "max_replicas": settings.max_replicas or settings.min_replicas,
            "target_ongoing_requests": settings.workers,
            "upscale_delay_s": 10,
        },
        graceful_shutdown_wait_loop_s=0.5,
        graceful_shutdown_timeout_s=settings.time_limit_seconds,
    )
    batches = serve.deployment(Batches, ray_actor_options={"num_cpus": 0}, graceful_shutdown_wait_loop_s=0.5)
    return api.bind(settings, credentials, batches.bind(settings, credentials) if settings.allow else None)


@serve.ingress()
class Api:
    async def __init__(  # type: ignore[misc]
        self, settings: Settings, shared: "ray.ObjectRef[Credentials] | None", _batches: object
    ) -> None:
        """`_batches` is never called: being an argument is what deploys it."""
        self._settings, self._credentials = settings, await _prepare_replica(settings, shared)

    def __serve_build_asgi_app__(self) -> FastAPI:
        from pipelines.service.app import create_app

        return create_app(self._settings, self._credentials, serve.get_replica_context().replica_id.unique_id)


class Batches:
    """One replica, which Serve replaces if it dies."""

    async def __init__(self, settings: Settings, shared: "ray.ObjectRef[Credentials] | None") -> None:  # type: ignore[misc]
        from pipelines.service.batch_runner import BatchRunner

        self._resources, stopped = ExitStack(), threading.Event()
        credentials = await _prepare_replica(settings, shared)
        scratch = self._resources.enter_context(scratch_folder())
        runner = BatchRunner(settings, credentials, scratch, alone=is_private())
        self._resources.callback(stopped.set)
        self._thread = threading.Thread(target=runner.run_until, args=[stopped], daemon=True)
        self._thread.start()

    def check_health(self) -> None:
        if not self._thread.is_alive():
            raise RuntimeError("The batch runner has stopped.")

    def __del__(self) -> None:
        self._resources.close()


async def _prepare_replica(settings: Settings, shared: "ray.ObjectRef[Credentials] | None") -> Credentials:
    telemetry.switch_off()
    ray_internals.bind_replica_to(ray.util.get_node_ip_address())  # Peers dial only this address.
    credentials = await shared if shared else Credentials.load(settings)
    credentials.check_address(ray_internals.serve_host())
    return credentials
