"""`flowmark serve` on its own Ray, with MinIO. The tests share one service, and the last one stops it."""

import io
import ipaddress
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import av
import boto3
import httpx
import psutil
import pytest

from pipelines.service.downloads import CHUNK_BYTES, CHUNKS_AHEAD
from tests.footage import frames_of, write_video
from tests.pipelines.processes import free_port, is_healthy, serving, user_environment
from tests.service.clients import busy_worker, posting, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.cluster]

TOKEN = "a-token-only-for-tests"
ID, BATCH_ID = "00112233aabbccdd", "ffeeddcc99887766"


@dataclass
class Service:
    process: psutil.Popen
    client: httpx.Client
    temporary: Path
    output: Path

    def actors(self, title):
        found = []
        for child in self.process.children(recursive=True):
            with suppress(psutil.Error):
                found += [child] * (title in " ".join(child.cmdline()))
        return found

    def uploads(self):
        return list(self.temporary.glob("flowmark-scratch-*/flowmark-scratch-*/*/the upload"))

    def frozen_worker(self):
        scratch = wait_for(self.uploads)[0].parents[1]
        worker = wait_for(lambda: busy_worker(self.process, scratch))
        worker.suspend()
        return worker


@pytest.fixture(scope="module")
def clip(sample_clip, tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("clip") / "clip.mp4", frames_of(sample_clip, 8, (640, 360))).read_bytes()


@pytest.fixture(scope="module")
def service(minio, key, tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("service"), free_port()
    url, output = f"http://127.0.0.1:{port}", folder / "stderr"
    command = ["flowmark", "serve", "--port", str(port), "--max-replicas", "1", "--batch-workers", "1"]
    command += ["--allow", "s3://videos/service", "--ledger", "s3://videos/service-records"] if minio else []
    with (
        tempfile.TemporaryDirectory() as temporary,  # Ray's sockets need a short path.
        output.open("w") as stderr,
        httpx.Client(
            base_url=url, headers={"Authorization": f"Bearer {TOKEN}"}, timeout=180, trust_env=False
        ) as client,
    ):
        secrets = {"FLOWMARK_KEY": key.secret.hex(), "FLOWMARK_TOKEN": TOKEN}
        environment = user_environment(folder) | (minio or {}) | secrets | {"TMPDIR": temporary}
        with serving(command, f"{url}/healthz", environment, stderr=stderr) as process:
            wait_for(lambda: "Serving on" in output.read_text())
            yield Service(process, client, Path(temporary), output)


def test_every_listener_is_on_loopback(service):
    addresses = set()
    for process in [service.process, *service.process.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            addresses |= {each.laddr for each in process.net_connections() if each.status == psutil.CONN_LISTEN}
    assert service.client.base_url.port in {address.port for address in addresses}
    for address in addresses:
        assert ipaddress.ip_address(address.ip.removeprefix("::ffff:")).is_loopback, address


def test_a_file_is_marked_and_read(service, clip):
    marked = service.client.post(f"/v1/embed?id={ID}", content=clip)
    assert (
        marked.headers["x-flowmark-id"] == service.client.post("/v1/detect", content=marked.content).json()["id"] == ID
    )
    assert service.client.post("/v1/detect", content=clip, headers={"Authorization": "Bearer x"}).status_code == 401


def test_a_large_upload_is_not_held_in_memory(service):
    [proxy], [replica] = service.actors("ProxyActor"), service.actors("ServeReplica:flowmark:Api")

    sizes = []

    def megabytes():
        for _ in range(400):
            # Shared pages are the object store's, which only passes each piece on.
            sizes.append(sum(each.rss - each.shared for each in (proxy.memory_info(), replica.memory_info())) / 1e6)
            yield bytes(1_000_000)

    assert service.client.post("/v1/detect", content=megabytes()).status_code == 422
    assert max(sizes) - sizes[0] < 150


def test_a_slow_download_is_not_held_in_memory(service, clip):
    with av.open(io.BytesIO(clip)) as small, av.open(large := io.BytesIO(), "w", "matroska") as padded:
        video = padded.add_stream_from_template(small.streams.video[0])
        padded.add_attachment("ballast", "application/octet-stream", bytes(60_000_000))
        for packet in (each for each in small.demux(video=0) if each.size):
            packet.stream = video
            padded.mux(packet)
    wait_for(lambda: not service.uploads())
    [replica] = service.actors("ServeReplica:flowmark:Api")

    def position():
        return next((file.position for file in replica.open_files() if file.path.endswith("marked.mkv")), 0)

    with service.client.stream("POST", "/v1/embed", content=large.getvalue()) as answer:
        wait_for(lambda: position() >= CHUNKS_AHEAD * CHUNK_BYTES)
        for _ in range(20):
            service.client.get("/healthz")
        assert 0 < position() < 40e6 < int(answer.headers["content-length"]) == len(answer.read())


def test_a_client_that_leaves_takes_its_worker_and_files_with_it(service, clip):
    wait_for(lambda: not service.uploads())
    with posting(service.client, "/v1/embed?preset=veryslow", clip):
        worker = service.frozen_worker()
        assert service.client.get("/healthz").status_code == 200
    wait_for(lambda: not worker.is_running() and not service.uploads())
    with posting(service.client, "/v1/detect", clip, declared=2 * len(clip)):
        wait_for(service.uploads)
    wait_for(lambda: not service.uploads())


def test_a_batch_outlives_every_replica(service, minio, clip):
    if not minio:
        pytest.skip("needs minio")
    s3 = boto3.client(
        "s3",
        "us-east-1",
        endpoint_url=minio["AWS_ENDPOINT_URL"],
        aws_access_key_id=minio["AWS_ACCESS_KEY_ID"],
        aws_secret_access_key=minio["AWS_SECRET_ACCESS_KEY"],
    )
    contents = {"a.mp4": clip, "b.mp4": clip, "c.mp4": clip, "d.mp4": clip[:999]}
    for name, content in contents.items():
        s3.put_object(Bucket="videos", Key=f"service/in/{name}", Body=content)
    files = [{"source": f"s3://videos/service/in/{name}"} for name in contents]
    files[1] |= {"id": BATCH_ID, "labels": {"to": "acme"}}
    batch = {"destination": "s3://videos/service/out", "files": files, "labels": {"to": "all", "season": "spring"}}
    queued = service.client.post("/v1/batches", json=batch)
    assert queued.status_code == 202

    def status(wanted):
        answer = service.client.get(queued.headers["location"])
        return answer.status_code == 200 and wanted(answer.json()) and answer.json()

    before = wait_for(lambda: status(lambda batch: batch["marked"]), pause=0.2)
    first, second = service.actors("ServeReplica:")
    first.kill()
    second.kill()
    assert before["status"] == "running"
    wait_for(lambda: is_healthy(f"{service.client.base_url}/healthz"))
    after = wait_for(lambda: status(lambda batch: batch["status"] != "running"), pause=0.5)

    assert [file["status"] for file in after["files"]] == ["marked", "marked", "marked", "failed"]
    assert all(file in after["files"] for file in before["files"] if file["status"] == "marked")
    assert "truncated" in after["files"][3]["error"]
    copy = s3.get_object(Bucket="videos", Key="service/out/b.mp4")["Body"].read()
    found = service.client.post("/v1/detect", content=copy).json()
    assert found["id"] == after["files"][1]["id"] == BATCH_ID
    assert found["original"]["source"] == "s3://videos/service/in/b.mp4"
    assert found["original"]["labels"] == {"to": "acme", "season": "spring"}


def test_sigterm_lets_requests_finish_and_leaves_nothing_behind(service, clip, key):
    wait_for(lambda: not service.uploads())
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(service.client.post, "/v1/embed?preset=veryslow", content=clip)
        worker, family = service.frozen_worker(), service.process.children(recursive=True)
        service.process.terminate()
        wait_for(lambda: not is_healthy(f"{service.client.base_url}/healthz"))
        worker.resume()
        assert answer.result().status_code == 200
    assert service.process.wait(120) == 0
    assert not [each for each in psutil.wait_procs(family, 10)[1] if each.status() != psutil.STATUS_ZOMBIE]
    assert not list(service.temporary.glob("flowmark-scratch-*"))
    [said] = service.output.read_text().splitlines()
    assert key.fingerprint in said

    logs = [path.read_bytes() for path in service.temporary.rglob("*") if path.is_file()]
    assert any(b"/v1/embed" in log for log in logs)
    for secret in (TOKEN.encode(), key.secret.hex().encode(), key.secret):
        assert not any(secret in log for log in logs)
