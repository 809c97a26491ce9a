"""Running the service in the foreground until it is told to stop."""

import logging
import os
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from flowmark.errors import FlowMarkError, InputError
from flowmark.keys import Key
from flowmark.storage.scratch import scratch_folder
from pipelines.cluster import Cluster, connect
from pipelines.service.access import Credentials
from pipelines.service.ledgers import ServiceLedgers
from pipelines.service.models import Models
from pipelines.service.prefixes import Prefixes
from pipelines.service.settings import Settings

APPLICATION = "flowmark"


def serve_until_stopped(settings: Settings, host: str, port: int) -> str:
    """Returns the URL that was served. All that can be checked is checked before Ray starts."""
    credentials = Credentials.load(settings)
    credentials.check_address(host)
    port = _free_port(host, port)
    settings = _with_checked_paths(settings, credentials.keys)
    url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
    os.environ.setdefault("RAY_worker_niceness", "0")  # By default Ray's workers yield to every other program.
    with connect() as cluster, _deployed(_fitted(settings, cluster), cluster, credentials, host, port):
        if not (cluster.embedded or settings.ledger or settings.no_ledger):
            print("Each node records and traces in its own default ledger. Name a shared --ledger.", file=sys.stderr)
        print(f"Serving on {url}, with key {credentials.keys[0].fingerprint}. Docs: {url}/docs", file=sys.stderr)
        with suppress(KeyboardInterrupt):
            while True:
                signal.pause()
    return url


def _free_port(host: str, port: int) -> int:
    if not 0 <= port <= 65535:
        raise InputError(f"The port must be from 0 to 65535, not {port}.")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        # As Serve binds it, so that the port of a service that has just stopped counts as free.
        with socket.socket(family) as trial, socket.socket(family) as caller:
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            trial.bind((host, port))
            address = trial.getsockname()
            caller.settimeout(2)
            taken = caller.connect_ex(address) == 0  # Two Serve proxies would share a port without a word.
    except OSError as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from error
    if taken:
        raise InputError(f"Cannot listen on {host}, port {port}: Address already in use.")
    return int(address[1])


def _with_checked_paths(settings: Settings, keys: tuple[Key, ...]) -> Settings:
    """Replicas have another working directory, so paths become absolute."""
    with scratch_folder() as scratch:
        model = Models(scratch).fetch(settings.model)
    prefixes, ledgers = Prefixes.of(settings), ServiceLedgers(settings)
    ledgers.snapshot().check_keys(keys)
    if ledgers.written:
        ledgers.written.check_writable()
    return replace(
        settings,
        model=str(model.folder) if settings.model and not model.uri else settings.model,
        ledger=tuple(ledger.location.uri for ledger in ledgers.all) if settings.ledger else (),
        allow=tuple(map(str, prefixes.writable)),
        allow_read=tuple(map(str, prefixes.read_only)),
    )


def _fitted(settings: Settings, cluster: Cluster) -> Settings:
    """Serve would wait for ever for resources that are not there."""
    free_cpus = int(cluster.cpus) - bool(settings.allow)  # Batches need one.
    if settings.workers > cluster.largest_node_cpus or settings.workers * settings.min_replicas > free_cpus:
        raise InputError(
            f"{settings.min_replicas} x {settings.workers} workers do not fit in {free_cpus} CPUs, on nodes of at most "
            f"{cluster.largest_node_cpus:g}. Lower --workers or --min-replicas."
        )
    if settings.gpus * settings.min_replicas > cluster.gpus:
        raise InputError(f"The replicas need {settings.gpus * settings.min_replicas:g} GPUs of {cluster.gpus:g}.")
    usable = min(free_cpus, cluster.cores) if cluster.embedded else free_cpus
    return replace(
        settings,
        max_replicas=settings.max_replicas or max(settings.min_replicas, usable // settings.workers),
        batch_workers=settings.batch_workers or (max(1, cluster.cores // 2) if cluster.embedded else None),
    )


@contextmanager
def _deployed(settings: Settings, cluster: Cluster, credentials: Credentials, host: str, port: int) -> Iterator[None]:
    import ray
    from ray import serve

    from pipelines.service.deployment import application
    from pipelines.service.proxy import CONTROLLER_OPTIONS

    logging.getLogger("ray.serve").disabled = cluster.embedded
    if serve.status().applications:
        raise InputError("Serve already runs applications on this cluster. Add this one with `serve deploy`.")
    try:
        serve.start(http_options={"host": host, "port": port}, controller_options=CONTROLLER_OPTIONS)
        serve.run(application(settings, ray.put(credentials)), name=APPLICATION)
        yield
        with suppress(TimeoutError):
            serve.delete(APPLICATION)  # Gives running requests a minute to finish.
    except (RuntimeError, ray.exceptions.RayError) as error:
        raise FlowMarkError(f"The service did not start: {str(error).strip().splitlines()[-1]}") from error
    finally:
        serve.shutdown()
