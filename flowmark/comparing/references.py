"""Which file a copy is held against: the one named, or those that the ledger recorded, if they are unchanged."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import cast

from flowmark.comparing.original import Original, open_original
from flowmark.errors import FlowMarkError
from flowmark.ledger.rows import Row, was_kept
from flowmark.media.reader import video_tracks
from flowmark.storage.files import fetched, sha256_of
from flowmark.storage.location import FileName, Location

ORIGINAL, RECORDED_OUTPUT = "original", "recorded output"


@dataclass(frozen=True)
class Reference:
    kind: str
    """The original, or the recorded output."""
    uri: str
    sha256: str
    track: int | None = field(default=None, compare=False)
    """The video track, if not the first."""


class References:
    """Each file is fetched, hashed and opened once, and lasts as long as `files`. `notes` tells of those not used."""

    def __init__(self, named: FileName | None, files: ExitStack, on_frame: Callable[[], object] | None) -> None:
        self._files, self._on_frame = files, on_frame
        self._paths: dict[Reference, Path | None] = {}
        self._originals: dict[tuple[Reference, int | None], Original] = {}
        self.notes: list[str] = []
        self._named = None
        if named is not None:
            video_tracks(path := files.enter_context(fetched(named)))
            self._named = Reference(ORIGINAL, Location.parse(named).uri, sha256_of(path))
            self._paths[self._named] = path

    def of(self, rows: Sequence[Row]) -> Iterator[Reference | None]:
        """The named file. Or, for each source in `rows`, a file that still has its recorded hash, if there is one."""
        if self._named:
            if rows and not any(self._named.sha256 in (row.source_sha256, row.output_sha256) for row in rows):
                self.notes.append(f"The original given is not the file recorded for this ID, {rows[0].source}.")
            yield from self._each_track(self._named)
            return
        for source in dict.fromkeys(row.source_sha256 for row in rows):
            same = [row for row in rows if row.source_sha256 == source]
            choices = [Reference(ORIGINAL, row.source, str(source)) for row in same]
            choices += [
                Reference(RECORDED_OUTPUT, row.output_uri or row.output, str(row.output_sha256)) for row in same
            ]
            found = next(filter(self._is_as_recorded, choices), None)
            yield from self._each_track(found) if found else [None]

    def path(self, reference: Reference) -> Path:
        return cast(Path, self._paths[reference])

    def original(self, reference: Reference) -> Original:
        if (name := (reference, reference.track)) not in self._originals:
            self._originals[name] = open_original(self.path(reference), self._on_frame, reference.track)
        return self._originals[name]

    def _each_track(self, reference: Reference) -> list[Reference]:
        return [reference, *(replace(reference, track=track) for track in video_tracks(self.path(reference))[1:])]

    def _is_as_recorded(self, reference: Reference) -> bool:
        if reference not in self._paths:
            self._paths[reference] = _unchanged(reference, self._files, self.notes)
        return self._paths[reference] is not None


def _unchanged(reference: Reference, files: ExitStack, notes: list[str]) -> Path | None:
    name = f"The {reference.kind} {reference.uri}"
    if not was_kept(reference.uri):
        notes.append(f"{name} was not kept.")
        return None
    try:
        if not Location.parse(reference.uri).is_file():
            notes.append(f"{name} is gone.")
        elif sha256_of(path := files.enter_context(fetched(reference.uri))) == reference.sha256:
            return path
        else:
            notes.append(f"{name} has changed since it was recorded, so it was not used.")
    except (FlowMarkError, OSError) as error:
        notes.append(f"{name} cannot be read: {error}")
    return None
