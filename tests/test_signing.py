import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from PIL import Image

import flowmark
from flowmark import Encoding, FlowMarkError, InputError, Signer
from flowmark.ledger import open_ledgers
from flowmark.media.reader import read_pictures
from flowmark.storage.files import sha256_of
from pipelines.cli import main
from tests.certificates import issue, validated
from tests.footage import frames_of, write_video
from tests.media.clips import copied_packets, copy, frames_in, scene, write_clip

ID = "00112233aabbccdd"
FAST = Encoding(preset="ultrafast")


@pytest.fixture(scope="module")
def signer(certificates):
    return Signer.load(certificates.chain, certificates.key)


@pytest.fixture(scope="module")
def clip(sample_clip, tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("clip") / "master.mkv", frames_of(sample_clip, 6, (480, 270)))


@pytest.fixture
def server():
    """It notes each request, and refuses it."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests.append(self.path)
            self.send_error(404)

        do_POST = do_GET

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def sign(signer, source, unsigned, signed):
    with source.open("rb") as parent, unsigned.open("rb") as before, signed.open("w+b") as after:
        signer.sign(parent, before, after, signed.suffix, ID)
    return signed


def assertions(manifest):
    return {each["label"]: each["data"] for each in manifest["assertions"]}


def test_a_signed_copy_is_trusted_and_has_its_source_as_parent(clip, signer, certificates, key, model, tmp_path):
    first, second = tmp_path / "first.mp4", tmp_path / "second.mov"
    flowmark.embed(clip, first, signer=signer, encoding=FAST, key=key, model=model, ledger=False)
    result = flowmark.embed(first, second, id=ID, signer=signer, encoding=FAST, key=key, model=model)

    store = validated(second.read_bytes(), certificates)
    manifest = store["manifests"][store["active_manifest"]]
    assert store["validation_state"] == "Trusted" and not result.not_carried
    (parent,) = manifest["ingredients"]
    assert parent["relationship"] == "parentOf"
    assert parent["active_manifest"] == validated(first.read_bytes(), certificates)["active_manifest"]
    said = assertions(manifest)
    assert [each["action"] for each in said["c2pa.actions.v2"]["actions"]] == ["c2pa.opened", "c2pa.watermarked.bound"]
    assert said["c2pa.soft-binding"]["blocks"][0]["value"] == ID
    assert next(open_ledgers().rows()).output_sha256 == sha256_of(second)


def test_a_stripped_copy_leads_back_to_its_manifest(clip, certificates, key, model, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("FLOWMARK_KEY", key.secret.hex())
    signed, ledger = tmp_path / "signed.mp4", tmp_path / "ledger"
    options = ["--sign", certificates.chain, "--sign-key", certificates.key, "--ledger", ledger, "--json"]
    assert main([*map(str, ["embed", clip, signed, "--id", ID, "--label", "to=Annabel", *options])]) == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out)["signed"]

    stripped = write_video(tmp_path / "stripped.mkv", frames_of(signed), crf="18")
    detection = flowmark.detect(stripped, model=model, ledger=ledger)
    (found,) = detection.credentials
    assert found.manifest["label"] == validated(signed.read_bytes(), certificates)["active_manifest"]
    assert assertions(found.manifest)["c2pa.soft-binding"]["blocks"][0]["value"] == ID

    written = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert certificates.key.read_bytes().splitlines()[2] not in written + "".join(printed).encode()
    assert b"Annabel" not in signed.read_bytes() and b"master" not in signed.read_bytes()

    next(ledger.rglob("*.c2pa")).write_bytes(b"garbled")
    again = flowmark.detect(stripped, model=model, ledger=ledger)
    assert (again.id, again.credentials) == (ID, ())


def test_another_signers_manifest_becomes_the_parent(shared, signer, certificates, tmp_path):
    source = shared / "reported" / "c2pa_video.mp4"
    signed = sign(signer, source, write_clip(tmp_path / "marked.mp4"), tmp_path / "signed.mp4")
    store = validated(signed.read_bytes(), certificates)
    assert store["validation_state"] == "Trusted"
    assert store["manifests"].keys() > validated(source.read_bytes(), certificates)["manifests"].keys()


@pytest.mark.parametrize("suffix", [".mp4", ".mov", ".m4v", ".3gp", ".avi"])
def test_signing_leaves_every_track_as_it_was(suffix, signer, certificates, tmp_path):
    options = {} if suffix == ".avi" else {"movflags": "faststart"}
    unsigned = write_clip(tmp_path / f"unsigned{suffix}", audio="aac", options={"bf": "0"}, muxer_options=options)
    signed = sign(signer, unsigned, unsigned, tmp_path / f"signed{suffix}")
    assert validated(signed.read_bytes(), certificates)["validation_state"] == "Trusted"
    assert copied_packets(signed) == copied_packets(unsigned)
    assert len(frames_in(signed)) == len(list(read_pictures(signed))) == 10


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif", ".gif", ".avif", ".heic"])
def test_a_still_is_signed_and_keeps_its_picture(suffix, signer, certificates, tmp_path):
    Image.fromarray(scene()).save(source := tmp_path / ("source.gif" if suffix == ".gif" else "source.png"))
    copy(source, unsigned := tmp_path / f"unsigned{suffix}")
    signed = sign(signer, unsigned, unsigned, tmp_path / f"signed{suffix}")
    assert validated(signed.read_bytes(), certificates)["validation_state"] == "Trusted"
    (before,), (after,) = read_pictures(unsigned), read_pictures(signed)
    assert (before.rgb() == after.rgb()).all()


def test_a_source_with_a_phones_trailer_can_be_a_parent(signer, certificates, tmp_path):
    unsigned, source = write_clip(tmp_path / "unsigned.mp4"), tmp_path / "source.mp4"
    source.write_bytes(unsigned.read_bytes() + b"after the last box")
    signed = sign(signer, source, unsigned, tmp_path / "signed.mp4")
    assert validated(signed.read_bytes(), certificates)["validation_state"] == "Trusted"


def test_a_container_without_a_place_for_it_is_refused_before_the_work(clip, signer, key, tmp_path):
    with pytest.raises(InputError, match=r"no place for a signature in a \.mkv file; write one of \.mp4"):
        flowmark.embed(clip, tmp_path / "out.mkv", signer=signer, key=key, on_frame=pytest.fail)
    assert not list(tmp_path.iterdir())


def test_a_manifest_that_the_source_only_points_to_is_not_fetched(signer, certificates, server, tmp_path):
    xmp = (
        '<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
        f'<rdf:Description xmlns:dcterms="http://purl.org/dc/terms/" dcterms:provenance="{server.url}/a.c2pa"/>'
        "</rdf:RDF></x:xmpmeta>"
    )
    Image.fromarray(scene()).save(source := tmp_path / "source.jpg", xmp=xmp.encode())
    signed = sign(signer, source, source, tmp_path / "signed.jpg")
    assert validated(signed.read_bytes(), certificates)["validation_state"] == "Trusted"
    assert server.requests == []


def test_a_time_stamp_is_asked_for_when_wanted_and_not_done_without(clip, certificates, server, key, model, tmp_path):
    signer = Signer.load(certificates.chain, certificates.key, f"{server.url}/stamp")
    with pytest.raises(FlowMarkError, match="C2PA signing failed"):
        flowmark.embed(clip, tmp_path / "out.mp4", signer=signer, encoding=FAST, key=key, model=model)
    assert server.requests == ["/stamp"] and not list(tmp_path.iterdir()) and not list(open_ledgers().rows())


@pytest.mark.parametrize(
    ("make_key", "algorithm"),
    [
        (lambda: ec.generate_private_key(ec.SECP384R1()), "es384"),
        (lambda: ec.generate_private_key(ec.SECP521R1()), "es512"),
        (lambda: rsa.generate_private_key(65537, 2048), "ps256"),
        (ed25519.Ed25519PrivateKey.generate, "ed25519"),
    ],
)
def test_the_key_chooses_the_algorithm(make_key, algorithm, tmp_path):
    files = issue(tmp_path, make_key())
    assert Signer.load(files.chain, files.key).algorithm == algorithm


def test_what_cannot_sign_is_refused_without_showing_the_key(certificates, tmp_path):
    expired, secret = issue(tmp_path, days_left=-1), certificates.key.read_text()
    for chain, its_key, cause in [
        (expired.chain, expired.key, "does not accept this certificate"),
        (expired.chain, certificates.key, "does not belong"),
        (certificates.key, certificates.chain, "must be PEM certificates"),
        (certificates.chain, certificates.chain, "must be a PEM private key"),
        (certificates.chain, secret, "Cannot read the signing key"),
    ]:
        with pytest.raises(InputError, match=cause) as refusal:
            Signer.load(chain, its_key)
        assert secret.splitlines()[2] not in str(refusal.value)


def test_one_file_may_hold_both_and_the_key_stays_out_of_the_chain(certificates, tmp_path):
    (both := tmp_path / "both.pem").write_bytes(certificates.key.read_bytes() + certificates.chain.read_bytes())
    signer = Signer.load(both, both)
    assert signer.chain == certificates.chain.read_bytes() and "PRIVATE" not in repr(signer)
