"""The ledger's rows, and which of an output's rows still count."""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from flowmark.errors import InputError
from flowmark.keys import Key, hide_keys
from flowmark.text import printable

MAX_LABEL_BYTES = 16_384


@dataclass(frozen=True, kw_only=True)
class Row:
    source: str
    source_version: str | None = None
    source_sha256: str | None = None
    output: str
    """Relative to the destination, in an archive's ledger. Otherwise the full address."""
    output_uri: str | None = field(default=None, compare=False)
    """The full address. It is not stored but worked out on reading, so it follows an archive that is moved."""
    output_version: str | None = None
    output_sha256: str | None = None
    id: str | None = None
    labels: dict[str, str] = field(default_factory=dict, hash=False)
    frames: int | None = None
    psnr: float | None = None
    margin: float | None = None
    strength: float | None = None
    codec: str | None = None
    not_carried: str | None = None
    previous_id: str | None = None
    format: int | None = None
    """Of the mark."""
    model: str | None = None
    model_uri: str | None = None
    key_fingerprint: str | None = None
    status: str
    """With an ID: pending, marked or replaced. Without: failed or ignored."""
    error: str | None = None
    time_ns: int
    settings: str | None = None
    """What an archive was asked for, as JSON."""

    def covers(self, other: "Row") -> bool:
        """Whether both are rows of one copy, and the other has no label that this one lacks."""
        # A stream's first row is written before its first byte, so it has no hash yet.
        is_announced = other.status == "pending" and other.output_sha256 is None
        same_copy = (self.id, self.error) == (other.id, other.error) and (
            is_announced or self.output_sha256 == other.output_sha256
        )
        return same_copy and self.labels.items() >= other.labels.items()


def was_kept(address: str) -> bool:
    """Whether a row's source or output was ever a file. An upload or a pipe only passed through."""
    return not address.startswith(("upload://", "pipe://"))


def check_labels(labels: Mapping[str, str] | None, key: Key | None = None) -> dict[str, str]:
    """The labels as a ledger will keep them. Given the key, one that holds it is refused."""
    if not isinstance(labels, Mapping | None):
        raise InputError(f"Labels are a mapping of names to text, not a {type(labels).__name__}.")
    checked = dict(labels or {})
    for name, value in checked.items():
        shown = hide_keys(repr(name))
        if not isinstance(name, str) or not name.strip() or printable(name) != name:
            raise InputError(f"A label's name must be one line of text, unlike {shown}.")
        if not isinstance(value, str) or storable(value) != value:
            raise InputError(f"The value of the label {shown} must be Unicode text.")
        if key and (key.appears_in(name) or key.appears_in(value)):
            raise InputError(f"The label {shown} holds the key, which a ledger must never see.")
    size = sum(len((name + value).encode()) for name, value in checked.items())
    if size > MAX_LABEL_BYTES:
        raise InputError(f"The labels take {size:,} bytes; a copy's may take {MAX_LABEL_BYTES:,}.")
    return checked


def storable(text: str) -> str:
    """Parquet holds only UTF-8, so other bytes of a file's name are kept as escapes."""
    return text.encode(errors="backslashreplace").decode()


def time_after(rows: Sequence[Row]) -> int:
    """Now, or later if the machine that wrote these rows had its clock ahead."""
    return max([time.time_ns(), *(row.time_ns + 1 for row in rows)])


def settle(rows: Iterable[Row]) -> list[Row]:
    """One output's history, oldest first: a row for each copy ever made, and the failures that nothing has followed.

    The result is the same in whatever order and however often rows are met, so writers need no lock.
    """
    history: list[Row] = []
    copies, sources, replaced = defaultdict[str, list[Row]](list), set(), False
    for row in sorted(rows, key=lambda row: (row.time_ns, row.status), reverse=True):
        if row.id is None:
            if row.source not in sources:
                history.append(row)
        elif not any(later.covers(row) for later in copies[row.id]):
            copies[row.id].append(row)
            history.append(replace(row, status="replaced") if replaced else row)
            replaced |= row.status != "pending"
        sources.add(row.source)
    return history[::-1]
