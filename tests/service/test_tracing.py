"""A service with two keys and two ledgers: its own, and that of an earlier archive."""

import hashlib
import shutil

import av
import pytest

import flowmark
from flowmark.ledger import open_ledgers
from flowmark.signing import Signer
from tests.certificates import validated
from tests.footage import frames_of, write_video
from tests.pipelines.archives import averaged
from tests.service.clients import posting, status_of, wait_for
from tests.service.conftest import running

pytestmark = pytest.mark.slow

OLD_KEY = flowmark.Key(bytes(range(1, 33)))
OLD_ID = "00112233aabbccdd"


@pytest.fixture(scope="module")
def root(clip, tmp_path_factory):
    root = tmp_path_factory.mktemp("tracing")
    (root / "masters").mkdir()
    shutil.copy(clip, root / "masters/clip.mov")
    (root / "masters/link.mov").symlink_to(clip)
    flowmark.embed(clip, root / "old.mov", id=OLD_ID, key=OLD_KEY, ledger=root / "old", labels={"to": "acme"})
    return root


@pytest.fixture(scope="module")
def client(key, root):
    with running(
        key, OLD_KEY, ledger=(str(root / "own"), str(root / "old")), allow_read=(str(root / "masters"),)
    ) as client:
        yield client


def test_an_upload_is_recorded_and_traced_at_once(client, root, still, key):
    asked = {"label": ["to=Zoë & co", "deal=a=b"], "name": "poster.png"}
    marked = client.post("/v1/embed", params=asked, content=still)
    [row] = open_ledgers(root / "own").rows(ids=[marked.headers["x-flowmark-id"]])
    assert [row.source_sha256, row.output_sha256] == [
        hashlib.sha256(each).hexdigest() for each in (still, marked.content)
    ]
    assert row.key_fingerprint == key.fingerprint
    original = client.post("/v1/detect", content=marked.content).json()["original"]
    assert original["labels"] == {"to": "Zoë & co", "deal": "a=b"}
    assert original["source"].startswith("upload://") and original["source"].endswith("/poster.png")


def test_every_key_ledger_and_expected_id_is_tried(client, root, clip):
    expect = {"expect": [OLD_ID, "f" * 16]}
    found = client.post("/v1/detect", params=expect, content=(root / "old.mov").read_bytes()).json()
    assert (found["id"], found["key_fingerprint"]) == (OLD_ID, OLD_KEY.fingerprint)
    assert (found["original"]["source"], found["original"]["labels"]) == (str(clip), {"to": "acme"})


def test_no_copy_is_sent_without_its_record(client, root, still):
    (root / "own").mkdir(exist_ok=True)
    (root / "own").rename(root / "aside")
    (root / "own").touch()
    try:
        assert client.post("/v1/embed", content=still).status_code == 503
    finally:
        (root / "own").unlink()
        (root / "aside").rename(root / "own")


def test_a_damaged_ledger_is_not_the_uploads_fault(client, root, still):
    (part := root / "old/flowmark-ledger/journal-1.parquet").write_bytes(b"PAR1")
    answer = client.post("/v1/detect", content=still)
    part.unlink()
    assert answer.status_code == 503 and part.name in answer.json()["error"]


def test_a_label_may_not_hold_the_key(client, still, key):
    answer = client.post("/v1/embed", params={"label": f"note={key.secret.hex()}"}, content=still)
    assert answer.status_code == 422 and key.secret.hex() not in answer.text


def recoded(path, folder, paint=False):
    frames = frames_of(path, 8, (640, 360))
    if paint:
        pictures = [frame.to_image() for frame in frames]
        for picture in pictures:
            picture.paste("magenta", (300, 120, 420, 220))
        frames = [av.VideoFrame.from_image(picture).reformat(format="yuv420p") for picture in pictures]
    return write_video(folder / "recoded.mp4", frames).read_bytes()


def test_verify_compares_with_the_ledgers_original_and_can_show_the_change(client, root, clip, tmp_path):
    painted = recoded(root / "old.mov", tmp_path, paint=True)
    result = client.post("/v1/verify", content=painted).json()
    assert (result["verdict"], result["footage"], result["compared_with"]["uri"]) == ("edited", "altered", str(clip))
    page = client.post("/v1/verify?report=true", content=painted)
    assert page.headers["content-type"].startswith("text/html") and page.headers["x-flowmark-verdict"] == "edited"
    assert page.text.count("data:image/jpeg") >= 2


def test_detect_names_every_recipient_and_opens_only_allowed_originals(client, root, clip, key, tmp_path):
    ids, original = ["a" * 16, "b" * 16], f"{root}/masters/clip.mov"
    for each in ids:
        flowmark.embed(original, tmp_path / f"{each}.mp4", id=each, key=key, ledger=root / "own")
    average = averaged(tmp_path / "average.mp4", *(tmp_path / f"{each}.mp4" for each in ids)).read_bytes()
    for asked in ({"original": original}, {}):
        marks = client.post("/v1/detect", params=asked, content=average).json()["marks"]
        assert sorted((mark["id"], mark["compared_with"]["uri"]) for mark in marks) == [
            (each, original) for each in ids
        ]
    page = client.post("/v1/detect", params={"original": original, "report": True}, content=average)
    assert page.headers["x-flowmark-verdict"] == "found" and all(each in page.text for each in ids)

    outside = client.post(f"/v1/detect?expect={OLD_ID}", content=clip.read_bytes())
    assert outside.headers["x-flowmark-verdict"] == "undetermined"
    assert f"{clip} may not be opened" in outside.json()["notes"][0]
    assert not client.post(f"/v1/detect?expect={OLD_ID}&no_original=true", content=clip.read_bytes()).json()["notes"]


def test_detect_reads_a_region(client, root):
    old = (root / "old.mov").read_bytes()
    assert client.post("/v1/detect?region=0,0,640,360", content=old).json()["id"] == OLD_ID
    for region in ("0,0,640", "0,0,1,1", "600,300,640,360"):
        assert client.post(f"/v1/detect?region={region}", content=old).status_code == 422


def test_a_signed_upload_leads_back_to_its_manifest(client, key, still, certificates, tmp_path):
    assert client.post("/v1/embed?sign=true", content=still).status_code == 422
    with running(key, signer=Signer.load(certificates.chain, certificates.key), ledger=(str(tmp_path),)) as signing:
        marked, plain = (signing.post(f"/v1/embed{asked}", content=still) for asked in ("", "?sign=false"))
        [credentials] = signing.post("/v1/detect", content=marked.content).json()["credentials"]
    assert (marked.headers["x-flowmark-signed"], plain.headers["x-flowmark-signed"]) == ("true", "false")
    assert validated(marked.content, certificates)["validation_state"] == "Trusted"
    assert credentials["output_sha256"] == hashlib.sha256(marked.content).hexdigest()


def test_a_copy_of_an_upload_is_intact_only_by_its_hash_or_a_named_original(client, root, clip, tmp_path):
    (marked := tmp_path / "marked.mov").write_bytes(client.post("/v1/embed", content=clip.read_bytes()).content)
    assert client.post("/v1/verify", content=marked.read_bytes()).json()["verdict"] == "intact"
    copy = recoded(marked, tmp_path)
    alone = client.post("/v1/verify", content=copy).json()
    assert (alone["verdict"], alone["footage"]) == ("undetermined", "unchecked")
    assert "was not kept" in alone["notes"][0]
    named = client.post("/v1/verify", params={"original": f"{root}/masters/clip.mov"}, content=copy).json()
    assert (named["verdict"], named["compared_with"]["uri"]) == ("intact", f"{root}/masters/clip.mov")


@pytest.mark.parametrize("name", ["ROOT/old.mov", "ROOT/masters/../old.mov", "ROOT/masters/link.mov", "the upload", ""])
@pytest.mark.parametrize("route", ["detect", "verify"])
def test_an_original_outside_the_prefixes_is_refused(client, root, still, name, route):
    asked = {"original": name.replace("ROOT", str(root)), "report": True}
    assert client.post(f"/v1/{route}", params=asked, content=still).status_code == 403


def test_a_link_made_during_the_upload_is_refused_too(client, root, clip, still):
    with posting(
        client, f"/v1/verify?report=true&original={root}/masters/late.mov", still[:9], len(still)
    ) as connection:
        wait_for(lambda: list(client.state.uploads.scratch.glob("*/the upload")))
        (root / "masters/late.mov").symlink_to(clip)
        connection.sendall(still[9:])
        assert status_of(connection) == 403
