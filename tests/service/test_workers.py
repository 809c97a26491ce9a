"""Decoders that crash, hang or take long. Signals stand in for the files that would cause that."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import psutil
import pytest

from tests.service.clients import busy_worker, wait_for
from tests.service.conftest import running

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def client(key):
    with running(key, workers=1) as client:
        yield client


@pytest.fixture
def embed(clip):
    """Starts an embed, and gives its answer to come."""
    with ThreadPoolExecutor() as pool:
        yield lambda client: pool.submit(client.post, "/v1/embed?preset=veryslow", content=clip.read_bytes())


def frozen_worker(client, known=()):
    worker = wait_for(lambda: busy_worker(psutil.Process(), client.state.uploads.scratch, known))
    worker.suspend()
    return worker


@pytest.mark.parametrize(
    ("end", "status", "cause"), [(signal.SIGSEGV, 422, "crashed"), (signal.SIGKILL, 503, "memory")]
)
def test_a_workers_death_fails_one_request(client, embed, still, end, status, cause):
    answer, crashed = embed(client), []
    for _ in range(2):  # A single crash is put down to the machine, and the file is tried again.
        crashed.append(worker := frozen_worker(client, crashed))
        worker.send_signal(end)
        with suppress(psutil.NoSuchProcess):
            worker.resume()
    assert answer.result().status_code == status
    assert cause in answer.result().json()["error"]
    assert client.post("/v1/detect", content=still).status_code == 200


def test_a_bug_in_a_worker_is_a_500_with_its_traceback_in_the_log(client, still, monkeypatch, service_log):
    with monkeypatch.context() as patch:
        patch.setattr(client.state.champion, "current", replace(client.state.champion.current, folder=1j))
        answer = client.post("/v1/detect", content=still)
    assert answer.status_code == 500
    assert "TypeError" not in answer.text
    assert "TypeError" in service_log.text and 'upload_work.py", line' in service_log.text
    assert client.post("/v1/detect", content=still).status_code == 200
    assert 'route="/v1/detect",status="500"} 1.0' in client.get("/metrics").text


@pytest.mark.parametrize(("limit", "cause"), [("stall_seconds", "hung"), ("time_limit_seconds", "limit of 2 s")])
def test_a_hung_worker_is_killed(key, embed, limit, cause):
    with running(key, **{limit: 2}) as client:
        answer, worker = embed(client), frozen_worker(client)
        assert answer.result().status_code == 422
        assert cause in answer.result().json()["error"]
        wait_for(lambda: not worker.is_running())


def test_long_requests_leave_the_short_lane(client, embed, still, monkeypatch):
    lanes = client.state.lanes
    monkeypatch.setattr("pipelines.service.workers.SHORT_SECONDS", 0.2)
    first, worker = embed(client), frozen_worker(client)
    try:
        wait_for(lambda: lanes.requests == {"reading": 0, "marking": 0, "long": 1})
        second = embed(client)
        wait_for(lambda: lanes.requests == {"reading": 0, "marking": 0, "long": 2})
        monkeypatch.setattr("pipelines.service.workers.SHORT_SECONDS", 100)
        assert client.post("/v1/embed", content=still).status_code == 200
        assert not first.done() and not second.done()
    finally:
        worker.resume()
    assert first.result().status_code == second.result().status_code == 200
