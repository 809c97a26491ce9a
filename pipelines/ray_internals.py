"""Every use of Ray's private parts. Each has a test in tests/pipelines/test_ray_internals.py, to run on a new Ray.

The imports are local, since few callers need Serve, and only trainers have torch.
"""

import asyncio
import time
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from flowmark.storage.scratch import scratch_folder

MAX_QUEUED_CHUNKS = 32  # Of an upload; each is a few hundred kB at most.
RECEIPT = "flowmark.receipt"
_CHUNK_PAUSE_SECONDS = 0.002
_FULL_QUEUE_PAUSE_SECONDS = 0.1


def autoscaler_groups() -> list[Any]:
    """Each with `resources` and `max_count`, which is negative for no limit. A fixed cluster has none."""
    from ray._private.state import state

    config = state.get_cluster_config()
    return list(config.node_group_configs) if config else []


def reread_settings() -> None:
    """Have Ray take up a private head's environment. It reads that on import, which may have come earlier."""
    from ray._private import ray_constants
    from ray._private.authentication.authentication_token_setup import AuthenticationTokenLoader

    ray_constants.ENABLE_RAY_CLUSTER = False
    AuthenticationTokenLoader.instance().reset_cache()


def leave_signals_alone() -> None:
    """`ray.init` would take over SIGTERM, and answer it by aborting with a native stack."""
    from ray._private import ray_constants, utils

    ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER = True
    utils.set_sigterm_handler = lambda sigterm_handler: None


def keep_queue_short(dataset: Any) -> None:
    """Keep a dataset's workers only a few blocks ahead of its readers. Ray would first fill half the object store."""
    from ray.data._internal.execution import backpressure_policy as backpressure

    class ShortQueue(backpressure.DownstreamCapacityBackpressurePolicy):
        OBJECT_STORE_BUDGET_UTIL_THRESHOLD = -1.0

        def max_task_output_bytes_to_read(self, op: Any) -> int | None:
            limit = super().max_task_output_bytes_to_read(op)
            if limit == 0:
                time.sleep(_FULL_QUEUE_PAUSE_SECONDS)  # While every worker is held back, Ray's scheduler would spin.
            return limit

    dataset.context.downstream_capacity_backpressure_ratio = 1.0
    policies = [*backpressure.ENABLED_BACKPRESSURE_POLICIES, ShortQueue]
    dataset.context.set_config(backpressure.ENABLED_BACKPRESSURE_POLICIES_CONFIG_KEY, policies)


def one_machine_torch_config(backend: str) -> Any:
    """A `TorchConfig` whose trainers meet through a file, because torch's TCP store listens on every interface."""
    import ray
    from ray.train.torch import config as ray_torch

    class FileBackend(ray_torch._TorchBackend):
        def on_start(self, worker_group: Any, backend_config: Any) -> None:
            worker_group.execute(ray_torch._set_torch_distributed_env_vars)
            self._scratch, ranks = ExitStack(), range(len(worker_group))
            store = f"file://{self._scratch.enter_context(scratch_folder())}/store"
            settings = {"backend": backend_config.backend, "world_size": len(ranks), "init_method": store}
            join = ray_torch._setup_torch_process_group
            ray.get([worker_group.execute_single_async(rank, join, world_rank=rank, **settings) for rank in ranks])

        def on_shutdown(self, worker_group: Any, backend_config: Any) -> None:
            super().on_shutdown(worker_group, backend_config)
            self._scratch.close()

    @dataclass
    class OneMachineConfig(ray_torch.TorchConfig):
        @property
        def backend_cls(self) -> Any:
            return FileBackend

    return OneMachineConfig(backend=backend)


def serve_host() -> str:
    """The address on which Serve's proxies listen."""
    from ray.serve.context import _get_global_client

    client = _get_global_client()
    assert client
    return client.http_config.host


def bind_replica_to(address: str) -> None:
    """A replica would open its gRPC port on every interface, and Serve has no setting for it."""
    from ray._common.network_utils import build_address
    from ray._common.tls_utils import add_port_to_grpc_server
    from ray.serve._private import replica

    replica.add_port_to_grpc_server = lambda server, _: add_port_to_grpc_server(server, build_address(address, 0))


def pace_transfers() -> None:
    """Left alone, Serve queues in memory all of a fast upload, and all that a slow client has yet to download.

    So its proxy waits for room before it reads, and gives the replica a receipt for each chunk that it has passed on.
    """
    from ray.serve._private.proxy import HTTPProxy

    forward, answer = HTTPProxy.proxy_asgi_receive, HTTPProxy.__call__
    replicas_queue: ContextVar[list[Any]] = ContextVar("queue")  # A list, since another task of the request fills it.

    async def answer_with_receipts(proxy: Any, scope: Any, receive: Any, send: Any) -> None:
        async def send_and_confirm(message: Any) -> None:
            await send(message)
            if message.get("more_body") and queues:
                queues[0].put_nowait({"type": RECEIPT})

        replicas_queue.set(queues := list[Any]())
        await answer(proxy, scope | {RECEIPT: True}, receive, send_and_confirm)

    async def forward_paced(proxy: Any, receive: Any, queue: Any) -> int | None:
        async def receive_when_there_is_room() -> Any:
            while len(queue._message_queue) >= MAX_QUEUED_CHUNKS:
                await asyncio.sleep(_CHUNK_PAUSE_SECONDS)
            return await receive()

        replicas_queue.get([]).append(queue)
        return await forward(proxy, receive_when_there_is_room, queue)

    HTTPProxy.proxy_asgi_receive = forward_paced  # type: ignore[assignment]
    HTTPProxy.__call__ = answer_with_receipts  # type: ignore[assignment]
