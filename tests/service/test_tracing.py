"""A service with two keys and two ledgers: its own, and that of an earlier archive."""

import hashlib

import pytest

import flowmark
from flowmark.ledger import open_ledgers
from tests.service.conftest import running

pytestmark = pytest.mark.slow

OLD_KEY = flowmark.Key(bytes(range(1, 33)))
OLD_ID = "00112233aabbccdd"


@pytest.fixture(scope="module")
def root(clip, tmp_path_factory):
    root = tmp_path_factory.mktemp("tracing")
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
