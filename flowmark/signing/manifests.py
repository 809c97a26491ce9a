"""The manifests that are kept beside a ledger, each under the SHA-256 of the copy that it signs."""

import io
import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from itertools import islice
from typing import TYPE_CHECKING, Any

from flowmark.errors import UnrecordedError
from flowmark.signing.library import confined_context
from flowmark.storage.location import Location
from flowmark.text import printable

if TYPE_CHECKING:
    from flowmark.ledger import Row

_MOST_COPIES = 16
"""A manifest of an archive can give one ID to any number of files, and each costs a request."""
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Credentials:
    """Those of a copy as it was issued. They say nothing of what has been done to it since."""

    id: str
    output_sha256: str
    uri: str
    """Of the kept manifest store, a .c2pa file."""
    manifest: dict[str, Any] | None = field(hash=False)
    """The copy's own manifest, as c2pa-python shows it. None without the `sign` extra."""


def keep_manifest(ledger: Location, output_sha256: str, manifest: bytes) -> None:
    """Call it before the copy's row is written, so that no signed copy goes out without it."""
    try:
        with _place(ledger, output_sha256).staged() as draft:
            draft.write_bytes(manifest)
    except OSError as error:
        raise UnrecordedError(f"Could not keep the manifest in {ledger}: {error.strerror or error}.") from error


def kept_credentials(ledgers: Sequence[Location], rows: Iterable["Row"]) -> tuple[Credentials, ...]:
    """For the first of these copies that were signed. Trouble with a manifest must not hide the ID."""
    copies = {row.output_sha256: row.id for row in rows if row.id and row.output_sha256}
    found = []
    for sha256 in islice(filter(re.compile("[0-9a-f]{64}").fullmatch, copies), _MOST_COPIES):
        try:
            if place := next(filter(Location.is_file, (_place(ledger, sha256) for ledger in ledgers)), None):
                found.append(Credentials(copies[sha256], sha256, place.uri, _active_manifest(place)))
        except OSError as error:
            _log.warning("The Content Credentials of %s could not be read. %s", copies[sha256], printable(error))
    return tuple(found)


def describe_credentials(credentials: Credentials) -> str:
    signature = (credentials.manifest or {}).get("signature_info", {})
    signer = signature.get("common_name") or signature.get("issuer")
    by = f", signed in the name of {signer}" if signer else ""
    return printable(f"Content Credentials of {credentials.id} as it was issued{by}: {credentials.uri}")


def _place(ledger: Location, output_sha256: str) -> Location:
    folder = ledger.parent if ledger.name.endswith(".parquet") else ledger
    return folder / "manifests" / f"{output_sha256}.c2pa"


def _active_manifest(place: Location) -> dict[str, Any] | None:
    if find_spec("c2pa") is None:
        return None
    import c2pa

    store = io.BytesIO(place.read_bytes())
    try:
        with confined_context() as context, c2pa.Reader("application/c2pa", store, context=context) as reader:
            return reader.get_active_manifest()
    except c2pa.C2paError as error:
        raise OSError(f"{place} is damaged: {error}") from error
