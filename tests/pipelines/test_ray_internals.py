"""A test for each use of Ray's private parts. `serve_host` needs Serve, and has its own in test_service_config.py."""

import asyncio
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest

from pipelines import ray_internals
from pipelines.cluster import NodeType, connect, connected
from tests.pipelines.commands import CHECKOUT
from tests.pipelines.servers import HEAD_CPUS

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")]


def test_no_other_module_uses_them():
    private = re.compile(r"\bray\w*(\.\w+)*\._[a-z]|from ray\S* import .*\b_[a-z]")
    sources = [path for package in ("flowmark", "pipelines", "jobs") for path in (CHECKOUT / package).rglob("*.py")]
    assert [path.name for path in sources if private.search(path.read_text())] == ["ray_internals.py"]


def test_reread_settings_pin_a_ray_that_was_imported_earlier(monkeypatch):
    from ray._private import ray_constants
    from ray._private.authentication.authentication_token_setup import AuthenticationTokenLoader

    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    with monkeypatch.context() as patch:
        patch.setenv("RAY_AUTH_MODE", "token")
        for token in ("a" * 64, "b" * 64):
            patch.setenv("RAY_AUTH_TOKEN", token)
            ray_internals.reread_settings()
            assert token in str(AuthenticationTokenLoader.instance().get_token_for_http_header())
    ray_internals.reread_settings()
    assert not ray_constants.ENABLE_RAY_CLUSTER


def test_trainers_on_one_machine_meet_through_a_file(monkeypatch):
    import ray.cloudpickle
    import torch.distributed

    monkeypatch.setattr("ray.get", lambda results: results)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    class OneWorker(SimpleNamespace):
        def __len__(self):
            return 1

    config = ray.cloudpickle.loads(ray.cloudpickle.dumps(ray_internals.one_machine_torch_config("gloo")))
    group = OneWorker(execute=lambda step: None, execute_single_async=lambda rank, step, **given: step(**given))
    config.backend_cls().on_start(group, config)
    try:
        store = torch.distributed.distributed_c10d._get_default_store()
        while isinstance(store, torch.distributed.PrefixStore):
            store = store.underlying_store
        assert isinstance(store, torch.distributed.FileStore)
    finally:
        torch.distributed.destroy_process_group()


def test_a_replica_opens_its_port_on_one_address(monkeypatch):
    import grpc
    from ray.serve._private import replica

    monkeypatch.setattr(replica, "add_port_to_grpc_server", None)  # Fails if Serve no longer has it.
    ray_internals.bind_replica_to("127.0.0.1")
    server = grpc.server(ThreadPoolExecutor(1))
    port = replica.add_port_to_grpc_server(server, "[::]:0")
    server.start()
    try:
        listening = {each.laddr.ip for each in psutil.Process().net_connections() if each.laddr.port == port}
    finally:
        server.stop(0).wait()
    assert {address.removeprefix("::ffff:") for address in listening} == {"127.0.0.1"}


def test_a_paced_proxy_stops_reading_until_the_replica_takes_chunks(monkeypatch):
    from ray.serve._private.http_util import MessageQueue
    from ray.serve._private.proxy import HTTPProxy

    monkeypatch.setattr(HTTPProxy, "proxy_asgi_receive", HTTPProxy.proxy_asgi_receive)
    monkeypatch.setattr(HTTPProxy, "__call__", HTTPProxy.__call__)
    ray_internals.pace_transfers()
    chunks = iter([{"type": "http.request", "body": b"x", "more_body": True}] * 1000 + [{"type": "http.disconnect"}])

    async def receive():
        return next(chunks)

    async def first_taken():
        forwarding = asyncio.create_task(HTTPProxy.proxy_asgi_receive(None, receive, queue := MessageQueue()))
        await queue.wait_for_message()
        forwarding.cancel()
        return queue.get_messages_nowait()

    assert len(asyncio.run(first_taken())) == ray_internals.MAX_QUEUED_CHUNKS


@pytest.mark.cluster
def test_joining_leaves_sigterm_to_the_caller_and_shows_rays_warnings(head):
    script = """if True:
        import logging, signal
        from pipelines.cluster import connect
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            with connect():
                logging.getLogger("ray.data").warning("mind the object store")
                signal.raise_signal(signal.SIGTERM)
        except KeyboardInterrupt:
            print("unwound")
    """
    done = head.run(sys.executable, "-c", script)
    assert (done.returncode, done.stdout) == (0, "unwound\n"), done.stderr
    assert "mind the object store" in done.stderr
    assert "SIGTERM received" not in done.stderr


@pytest.mark.cluster
def test_an_autoscalers_limits_are_the_clusters(joined):
    import ray
    from ray.core.generated.autoscaler_pb2 import ClusterConfig

    groups = [{"resources": {"CPU": 8, "GPU": 2}, "max_count": 3}, {"resources": {"CPU": 16}, "max_count": 0}]
    with connect() as fixed:
        report = ray._private.worker.global_worker.gcs_client.report_cluster_config
        report(ClusterConfig(node_group_configs=groups).SerializeToString())
        try:
            scaling = connected()
        finally:
            report(ClusterConfig().SerializeToString())
        assert connected() == fixed
    assert fixed.nodes == (NodeType(HEAD_CPUS, 0, 1),)
    assert (scaling.cpus, scaling.gpus, scaling.largest_node_cpus) == (HEAD_CPUS + 24, 6, 8)
    assert scaling.cores == HEAD_CPUS


@pytest.mark.cluster
def test_a_short_queue_holds_back_a_worker_whose_blocks_are_not_read(head, tmp_path):
    # In a process of its own: a stream that is left unread when Ray shuts down can end the process that held it.
    script = """if True:
        import os, sys, time
        from pathlib import Path
        import numpy as np, ray.data
        from pipelines.cluster import connect
        from pipelines.ray_internals import keep_queue_short
        made = Path(sys.argv[1])

        def produce(_):
            for number in range(400):
                with made.open("a") as file:
                    file.write(".")
                yield {"number": np.full((1, 10_000), number)}

        with connect():
            dataset = ray.data.range(1)
            dataset.context.target_max_block_size = 1
            keep_queue_short(dataset)
            [shard] = dataset.map_batches(produce).streaming_split(1)
            for _ in zip(range(10), shard.iter_batches(batch_size=1, prefetch_batches=0)):
                time.sleep(0.2)
            os.write(1, b"made %d." % made.stat().st_size)
    """
    done = head.run(sys.executable, "-c", script, tmp_path / "made")
    made = re.search(r"made (\d+)", done.stdout)
    assert made, done.stderr
    assert 10 <= int(made[1]) < 40
