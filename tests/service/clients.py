"""Waiting for a service, and being an awkward client of it."""

import socket
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil


def wait_for(condition, pause=0.02):
    deadline = time.monotonic() + 600
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(pause)
    return value


def busy_worker(ancestor, scratch, known=()):
    """A process that is in the middle of an upload: it works in the request's folder."""
    for process in set(ancestor.children(recursive=True)) - set(known):
        with suppress(psutil.Error):
            if scratch in Path(process.cwd()).parents:
                return process


@contextmanager
def posting(client, path, sent, declared=None):
    """A connection on which a body of `declared` bytes was announced, and `sent` has been sent."""
    with socket.create_connection((client.base_url.host, client.base_url.port), timeout=120) as connection:
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {declared or len(sent)}\r\n"
        connection.sendall(f"{head}Authorization: {client.headers.get('Authorization')}\r\n\r\n".encode() + sent)
        yield connection


def status_of(connection):
    return int(connection.recv(4096).split()[1])
