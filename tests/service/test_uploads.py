import io
import json
import select

import av
import pillow_heif
import pytest
from PIL import Image

from pipelines.service.uploads import fitted
from tests.footage import frames_of
from tests.pipelines.commands import flowmark_here
from tests.service.clients import posting, status_of, wait_for
from tests.service.conftest import TOKEN, running

pytestmark = pytest.mark.slow

ID = "00112233aabbccdd"


@pytest.fixture(scope="module")
def client(key):
    with running(key, max_upload_mb=8, workers=1, queue=1) as client:
        yield client


def scratch_files(client):
    return list(client.state.uploads.scratch.iterdir())


def test_a_video_comes_back_in_its_container_and_reads_as_on_the_command_line(client, clip, key, tmp_path, monkeypatch):
    answer = client.post("/v1/embed", params={"id": "0x0011-2233-AABB-CCDD"}, content=clip.read_bytes())
    assert answer.status_code == 200
    assert answer.headers["content-type"] == "video/quicktime"
    assert [answer.headers[f"x-flowmark-{name}"] for name in ("id", "frames", "not-carried")] == [ID, "8", "[]"]
    with av.open(io.BytesIO(answer.content)) as container:
        assert container.metadata["major_brand"] == "qt  "

    (marked := tmp_path / "marked.mov").write_bytes(answer.content)
    monkeypatch.setenv("FLOWMARK_KEY", key.secret.hex())
    schemas = client.get("/openapi.json").json()["components"]["schemas"]
    for command, schema in (("detect", "Detection"), ("verify", "Verification")):
        read = client.post(f"/v1/{command}", content=answer.content).json()
        assert read["id"] == ID
        assert read == json.loads(flowmark_here(command, marked, "--json").stdout)
        assert set(read) <= set(schemas[schema]["properties"])
    wait_for(lambda: not scratch_files(client))


def test_a_still_gets_a_random_id_and_may_change_format(client, still):
    answer = client.post("/v1/embed?container=tiff", content=iter([still[:1000], still[1000:]]))
    assert Image.open(io.BytesIO(answer.content)).format == "TIFF"
    video_id = answer.headers["x-flowmark-id"]
    assert client.post(f"/v1/detect?expect={video_id}", content=answer.content).json()["id"] == video_id
    described = client.get("/openapi.json").json()["paths"]["/v1/embed"]["post"]["responses"]["200"]["headers"]
    assert {name for name in answer.headers if name.startswith("x-flowmark")} <= set(map(str.lower, described))


def bitmap():
    Image.new("RGB", (64, 64)).save(data := io.BytesIO(), "BMP")
    return data.getvalue()


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/v1/detect", b"", "the upload is empty"),
        ("/v1/detect", b"ffconcat version 1.0\nfile a.ts\n", "the upload is not a video or still"),
        ("/v1/embed", b"\0\0\0\x18ftypisom" + bytes(100), "the upload is truncated or damaged"),
        ("/v1/embed", bitmap(), "container="),
        ("/v1/embed?label=acme", b"x", "NAME=VALUE"),
        ("/v1/embed?label=to=acme", b"x", "only in a ledger"),
        ("/v1/embed?id=xyz", b"x", "not hexadecimal"),
        ("/v1/embed?ID=00112233aabbccdd", b"x", "query.ID"),
        ("/v1/embed?strength=nan", b"x", "strength"),
        ("/v1/embed?crf=20&lossless=true", b"x", "exclude each other"),
        ("/v1/embed?container=../x.mp4", b"x", "'mkv'"),
        ("/v1/verify?frames=0", b"x", "frames"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_answered_with_its_cause(client, path, body, cause):
    answer = client.post(path, content=body)
    assert answer.status_code == 422
    assert cause in answer.json()["error"]
    assert str(client.state.uploads.scratch) not in answer.text


def test_a_form_is_told_what_to_send(client, still):
    answer = client.post("/v1/detect", files={"file": still})
    assert answer.status_code == 415
    assert "--data-binary" in answer.json()["error"]


def test_too_large_a_body_is_refused_before_it_is_sent(client):
    for path, size in (("/v1/embed", 8_000_001), ("/v1/batches", 16_000_001)):
        with posting(client, path, b"", declared=size) as connection:
            assert status_of(connection) == 413
    assert client.post("/v1/detect", content=iter([bytes(1_000_000)] * 9)).status_code == 413
    wait_for(lambda: not scratch_files(client))


def test_a_full_lane_refuses_at_once_and_the_others_go_on(client, still, monkeypatch):
    monkeypatch.setattr("pipelines.service.workers.LAGGING_SECONDS", 600)
    with posting(client, "/v1/embed", b"x", declared=99), posting(client, "/v1/embed", b"x", declared=99):
        wait_for(lambda: client.state.lanes.requests["marking"] == 2)
        with posting(client, "/v1/embed", b"", declared=99) as third:
            assert status_of(third) == 429
        assert client.post("/v1/detect", content=still).json()["found"] is False
        metrics = client.get("/metrics").text
    assert 'flowmark_lane_requests{lane="marking",replica="test"} 2.0' in metrics
    assert 'flowmark_requests_total{replica="test",route="/v1/embed",status="429"} 1.0' in metrics
    wait_for(lambda: not scratch_files(client))


def test_uploads_that_trickle_hold_no_place_and_are_cut_off(client, still, monkeypatch):
    monkeypatch.setattr("pipelines.service.workers.LAGGING_SECONDS", 600)
    with posting(client, "/v1/detect", b"x", declared=99), posting(client, "/v1/detect", b"x", declared=99):
        wait_for(lambda: client.state.lanes.requests["reading"] == 2)
        monkeypatch.setattr("pipelines.service.workers.LAGGING_SECONDS", 0)
        assert client.post("/v1/detect", content=still).status_code == 200
    monkeypatch.setattr("pipelines.service.access.MAX_SECONDS_BEHIND", 0.5)
    with posting(client, "/v1/detect", b"x", declared=9999) as connection:
        while not select.select([connection], [], [], 0.1)[0]:
            connection.send(b"x")
        assert status_of(connection) == 408


@pytest.mark.parametrize("entries", [[f"tag é{n}" for n in range(3000)], ["x" * 70_000, "a track"]])
def test_a_long_list_of_losses_is_cut_to_fit_a_header(entries):
    *kept, rest = fitted(entries)
    assert len(json.dumps([*kept, rest])) < 2100
    assert kept and set(kept) < set(entries)
    assert rest.startswith(f"and {len(entries) - len(kept):,} more")


def test_thousands_of_lost_tags_give_a_small_header(client, clip, tmp_path):
    with av.open(clip) as source, av.open(tagged := tmp_path / "tagged.mkv", "w") as output:
        output.metadata.update({f"TAG_NUMBER_{n}": "x" for n in range(3000)})
        stream = output.add_stream_from_template(source.streams.video[0])
        for packet in filter(lambda packet: packet.size, source.demux()):
            packet.stream = stream
            output.mux(packet)
    answer = client.post("/v1/embed?container=ts&preset=ultrafast", content=tagged.read_bytes())
    assert json.loads(answer.headers["x-flowmark-not-carried"])
    assert sum(len(name) + len(value) + 4 for name, value in answer.headers.raw) < 4096


@pytest.mark.parametrize("given", ["", "Bearer", "Bearer wrong", f"Basic {TOKEN}", f"Bearer {TOKEN}x", b"Bearer \xe9"])
def test_only_health_and_docs_go_without_the_token(client, given):
    headers = {"Authorization": given}
    for path, methods in client.get("/openapi.json", headers=headers).json()["paths"].items():
        for method, described in methods.items():
            status = client.request(method, path, headers=headers).status_code
            assert status == (200 if path == "/healthz" else 401)
            assert str(status) in described["responses"]
            assert ("security" in described) == (status == 401)
    assert client.get("/docs", headers=headers).status_code == 200


@pytest.mark.parametrize(("kind", "frames"), [("gif", 3), ("webp", 3), ("avif", 1), ("heic", 1)])
def test_a_picture_comes_back_in_its_own_format(client, clip, kind, frames):
    first, *rest = (frame.to_image() for frame in frames_of(clip, frames, (320, 180)))
    picture = io.BytesIO()
    if kind == "heic":
        pillow_heif.from_pillow(first).save(picture)
    else:
        first.save(picture, kind, save_all=True, append_images=rest)
    answer = client.post(f"/v1/embed?id={ID}", content=picture.getvalue())
    assert (answer.headers["content-type"], answer.headers["x-flowmark-frames"]) == (f"image/{kind}", str(frames))
    assert client.post("/v1/detect", content=answer.content).json()["id"] == ID
