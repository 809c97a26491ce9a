"""The web application on a real socket, with real workers, but without Ray."""

import socket
import threading
from contextlib import contextmanager

import httpx
import pytest
import uvicorn

from pipelines.service.access import Credentials
from pipelines.service.app import create_app
from pipelines.service.errors import log
from pipelines.service.settings import Settings
from tests.footage import frames_of, write_video

TOKEN = "only-for-tests"


@contextmanager
def running(*keys, signer=None, **settings):
    """A client of a new service. Its `state` is the application's."""
    settings.setdefault("no_ledger", "ledger" not in settings)
    app = create_app(Settings(**settings), Credentials(keys, TOKEN, signer), "test")
    server = uvicorn.Server(uvicorn.Config(app, log_config=None))
    headers = {"Authorization": f"Bearer {TOKEN}"}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        try:
            with httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False) as client:
                client.get("/healthz").raise_for_status()
                client.state = app.state
                yield client
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="session")
def clip(sample_clip, tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("clip") / "clip.mov", frames_of(sample_clip, 8, (640, 360)))


@pytest.fixture(scope="session")
def still(sample_clip, tmp_path_factory):
    path = tmp_path_factory.mktemp("still") / "still.png"
    frames_of(sample_clip, 1, (640, 360))[0].to_image().save(path)
    return path.read_bytes()


@pytest.fixture
def service_log(caplog, monkeypatch):
    # Earlier use of Ray leaves its loggers quiet, and cut off from the root, where caplog listens.
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    caplog.set_level("WARNING", log.name)
    return caplog
