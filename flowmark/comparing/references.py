"""Which file a copy is held against: the one named, or those that the ledger recorded, if they are unchanged."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

from flowmark.comparing.original import Original, open_original
from flowmark.errors import FlowMarkError
from flowmark.ledger.rows import Row, was_kept
from flowmark.media.reader import video_tracks
from flowmark.storage.files import fetched, sha256_of
from flowmark.storage.listing import state_of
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

    def __init__(
        self,
        named: FileName | None,
        files: ExitStack,
        on_frame: Callable[[], object] | None,
        may_open: Callable[[Location], bool] | None = None,
    ) -> None:
        """`may_open` is asked about each file that a ledger names."""
        self._files, self._on_frame, self._may_open = files, on_frame, may_open
        self._paths: dict[Reference, Path] = {}
        self._recorded: dict[tuple[str, str, str | None], Reference | None] = {}
        self._originals: dict[tuple[Reference, int | None], Original] = {}
        self.notes: list[str] = []
        self.named = None
        if named is not None:
            video_tracks(path := files.enter_context(fetched(named)))
            self.named = Reference(ORIGINAL, Location.parse(named).uri, sha256_of(path))
            self._paths[self.named] = path

    def of(self, rows: Sequence[Row]) -> Iterator[Reference | None]:
        """The named file. Or, for each source in `rows`, a file that still has its recorded hash, if there is one."""
        if self.named:
            if rows and not any(self.named.sha256 in (row.source_sha256, row.output_sha256) for row in rows):
                self.notes.append(f"The original given is not the file recorded for this ID, {rows[0].source}.")
            yield from self.each_track(self.named)
            return
        for same in by_source(rows):
            outputs = (self._as_recorded(RECORDED_OUTPUT, r.output_uri or r.output, r.output_sha256) for r in same)
            found = self.source_of(same) or next(filter(None, outputs), None)
            yield from self.each_track(found) if found else [None]

    def source_of(self, rows: Sequence[Row]) -> Reference | None:
        """Of rows that have the same one."""
        found = (self._as_recorded(ORIGINAL, row.source, row.source_sha256, row.source_version) for row in rows)
        return next(filter(None, found), None)

    def each_track(self, reference: Reference) -> list[Reference]:
        return [reference, *(replace(reference, track=track) for track in video_tracks(self.path(reference))[1:])]

    def path(self, reference: Reference) -> Path:
        return self._paths[reference]

    def original(self, reference: Reference) -> Original:
        if (name := (reference, reference.track)) not in self._originals:
            self._originals[name] = open_original(self.path(reference), self._on_frame, reference.track)
        return self._originals[name]

    def _as_recorded(self, kind: str, uri: str, sha256: str | None, version: str | None = None) -> Reference | None:
        if (name := (kind, uri, sha256)) not in self._recorded:
            self._recorded[name] = self._unchanged(kind, uri, sha256, version)
        return self._recorded[name]

    def _unchanged(self, kind: str, uri: str, sha256: str | None, version: str | None) -> Reference | None:
        """By its hash, or by its version if it was the source of a stream that ended before it could be hashed."""
        try:
            if not was_kept(uri):
                trouble = "was not kept."
            elif self._may_open and not self._may_open(Location.parse(uri)):
                trouble = "may not be opened here."
            elif not (location := Location.parse(uri)).is_file():
                trouble = "is gone."
            else:
                path = self._files.enter_context(fetched(uri))
                reference = Reference(kind, uri, sha256_of(path))
                if reference.sha256 == sha256 or (not sha256 and version and state_of(location).version == version):
                    self._paths[reference] = path
                    return reference
                trouble = "has changed since it was recorded, so it was not used."
        except (FlowMarkError, OSError) as error:
            trouble = f"cannot be read: {error}"
        self.notes.append(f"The {kind} {uri} {trouble}")
        return None


def by_source(rows: Sequence[Row]) -> list[list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(row.source_sha256 or row.source, []).append(row)
    return list(groups.values())
