"""Signing a marked copy: its manifest has the source as parent, the watermarking as action, and the ID as binding."""

import io
import os
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO

from flowmark.errors import FlowMarkError, InputError
from flowmark.extras import require
from flowmark.media.errors import UnfitError
from flowmark.signing.library import confined_context

SOFT_BINDING_ALGORITHM = "flowmark.id.1"
_MEDIA_TYPES = {
    suffix: media_type
    for media_type, suffixes in {
        "video/mp4": ".mp4 .m4v .3gp",
        "video/quicktime": ".mov",
        "video/avi": ".avi",
        "image/jpeg": ".jpg .jpeg",
        "image/png": ".png .apng",
        "image/webp": ".webp",
        "image/tiff": ".tif .tiff",
        "image/gif": ".gif",
        "image/avif": ".avif",
        "image/heic": ".heic .heif .hif",
    }.items()
    for suffix in suffixes.split()
}
_OPAQUE = "application/octet-stream"
_ALGORITHMS_BY_CURVE = {"secp256r1": "es256", "secp384r1": "es384", "secp521r1": "es512"}
_MOST_PEM_BYTES = 1 << 20


def check_signable(suffix: str) -> None:
    if suffix.lower() not in _MEDIA_TYPES:
        raise UnfitError(
            f"C2PA has no place for a signature in a {suffix or 'nameless'} file; write one of "
            f"{', '.join(_MEDIA_TYPES)}, or do not sign it"
        )


@dataclass(frozen=True)
class Signer:
    """A certificate chain with its private key, made by `load`. Only the fingerprint is ever shown."""

    fingerprint: str
    """The SHA-256 of the signer's own certificate."""
    algorithm: str
    chain: bytes = field(repr=False)
    private_key: bytes = field(repr=False)
    timestamp_url: str | None = field(default=None, repr=False)

    @classmethod
    def load(
        cls, chain: str | os.PathLike[str], key: str | os.PathLike[str], timestamp_url: str | None = None
    ) -> "Signer":
        """From two PEM files, which are shown to sign. Errors quote neither name, since one may be the key itself."""
        require("sign", "Signing")
        from cryptography import x509
        from cryptography.exceptions import UnsupportedAlgorithm
        from cryptography.hazmat.primitives import hashes
        from cryptography.hazmat.primitives import serialization as forms

        if timestamp_url is not None and not re.fullmatch(r"https?://[\w.:\[\]-]+(/\S*)?", timestamp_url):
            raise InputError("The time-stamp server's address must have the form http[s]://HOST[:PORT][/PATH].")
        chain_text, key_text = _read(chain, "certificate chain"), _read(key, "signing key")
        try:
            certificates = x509.load_pem_x509_certificates(chain_text)
        except ValueError:
            raise InputError("The certificate chain must be PEM certificates, the signer's own first.") from None
        try:
            secret = forms.load_pem_private_key(key_text, None)
        except (ValueError, TypeError, UnsupportedAlgorithm):
            raise InputError("The signing key must be a PEM private key without a passphrase.") from None
        if secret.public_key() != certificates[0].public_key():
            raise InputError("The signing key does not belong to the first certificate of the chain.")
        signer = cls(
            certificates[0].fingerprint(hashes.SHA256()).hex(),
            _algorithm(secret),
            b"".join(each.public_bytes(forms.Encoding.PEM) for each in certificates),
            secret.private_bytes(forms.Encoding.PEM, forms.PrivateFormat.PKCS8, forms.NoEncryption()),
        )
        signer._try_out()
        return replace(signer, timestamp_url=timestamp_url)

    def sign(self, source: BinaryIO, unsigned: BinaryIO, signed: BinaryIO, suffix: str, video_id: str) -> bytes:
        """Write `unsigned`, the marked copy of `source`, to `signed` with a manifest, and return that.

        All three must be seekable, and `signed` readable too.
        """
        check_signable(suffix)
        # In the library's callbacks Ctrl-C would pass for the end of the file, so they are kept off the main thread.
        thread = ThreadPoolExecutor(1, "flowmark-signer")
        try:
            arguments = (source, _type_to_read(source), unsigned, signed, _MEDIA_TYPES[suffix.lower()], video_id)
            return thread.submit(self._sign, *arguments).result()
        finally:
            thread.shutdown(wait=False)

    def _sign(
        self, source: BinaryIO, source_type: str, unsigned: BinaryIO, signed: BinaryIO, media_type: str, video_id: str
    ) -> bytes:
        import c2pa

        identity = c2pa.C2paSignerInfo(self.algorithm, self.chain, self.private_key, self.timestamp_url)
        source.seek(0)
        try:
            with (
                confined_context(self.timestamp_url) as context,
                c2pa.Signer.from_info(identity) as signer,
                c2pa.Builder(_manifest_definition(video_id), context=context) as builder,
            ):
                builder.set_intent(c2pa.C2paBuilderIntent.EDIT)
                builder.add_ingredient({"relationship": "parentOf"}, source_type, source)
                return builder.sign(signer, media_type, unsigned, signed)
        except c2pa.C2paError as error:
            raise FlowMarkError(f"C2PA signing failed: {error}") from error

    def _try_out(self) -> None:
        from PIL import Image

        Image.new("L", (1, 1)).save(picture := io.BytesIO(), "PNG")
        try:
            self.sign(picture, io.BytesIO(picture.getvalue()), io.BytesIO(), ".png", "0" * 16)
        except FlowMarkError as error:
            raise InputError(
                f"C2PA does not accept this certificate ({error.__cause__}). It must be in date, not self-signed, and "
                "meant for digital signatures, with an extended key usage such as email protection."
            ) from None


def _type_to_read(source: BinaryIO) -> str:
    """A movie without credentials is not parsed, since the library refuses the trailer that some phones add."""
    from flowmark.media.containers import boxes
    from flowmark.media.containers.naming import own_suffix

    media_type = _MEDIA_TYPES.get(own_suffix(source) or "", _OPAQUE)
    is_movie = media_type in ("video/mp4", "video/quicktime")
    return _OPAQUE if is_movie and boxes.C2PA_NAME not in boxes.parts(source) else media_type


def _manifest_definition(video_id: str) -> dict[str, Any]:
    """It names no file and no label, since whoever gets the copy can read it."""
    binding = {"alg": SOFT_BINDING_ALGORITHM, "blocks": [{"scope": {}, "value": video_id}]}
    return {
        "claim_generator_info": [{"name": "FlowMark"}],
        "assertions": [
            {"label": "c2pa.actions", "created": True, "data": {"actions": [{"action": "c2pa.watermarked.bound"}]}},
            {"label": "c2pa.soft-binding", "created": True, "data": binding},
        ],
    }


def _algorithm(secret: object) -> str:
    from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

    match secret:
        case ec.EllipticCurvePrivateKey() if secret.curve.name in _ALGORITHMS_BY_CURVE:
            return _ALGORITHMS_BY_CURVE[secret.curve.name]
        case rsa.RSAPrivateKey():
            return "ps256"
        case ed25519.Ed25519PrivateKey():
            return "ed25519"
    raise InputError("C2PA signs only with P-256, P-384, P-521, RSA and Ed25519 keys.")


def _read(path: str | os.PathLike[str], what: str) -> bytes:
    try:
        with Path(path).open("rb") as file:
            return file.read(_MOST_PEM_BYTES)
    except OSError as error:
        raise InputError(f"Cannot read the {what}'s file: {error.strerror}.") from None
