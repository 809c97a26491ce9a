"""Marking a long video in parts, on any machines and in any order, and joining them into what `embed` would write.

Parts are kept in storage, each under a name that only the same source, ID, model and settings give. No step holds the
master or its copy on the local disk.
"""

import hashlib
import math
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import av

from flowmark.embedding import Embedded, read_back
from flowmark.errors import FlowMarkError
from flowmark.keys import Key
from flowmark.marking.marker import Marker
from flowmark.media.parts.cutting import Cutting, Part, cut
from flowmark.media.parts.encoding import encode_part
from flowmark.media.parts.joining import join_parts
from flowmark.media.parts.large_files import HashedFile, LargeFile, PagedFile, SharedFile, SpooledFile
from flowmark.media.parts.part_file import PART_FORMAT, BrokenPartError, Encoded, PartEnd, read_records, write_record
from flowmark.media.picture import Picture
from flowmark.media.reading.source import Source
from flowmark.media.scheduling import codec_threads
from flowmark.media.writing.encoders import Encoding
from flowmark.media.writing.transcode import PictureChange
from flowmark.model.runtime import Model
from flowmark.signing import Signer
from flowmark.storage.attributes import Attributes
from flowmark.storage.listing import state_of
from flowmark.storage.location import Location

PART_SECONDS = 60.0
_MOST_BYTES_A_PIXEL = 8
_ENCODED_PIXELS_A_THREAD = 3840 * 2160
"""Copies are encoded side by side only while they need no more memory than one in 4K."""


OnAccess = Callable[[], object]
"""Called whenever a file is read or written."""


def open_large(location: Location, on_access: OnAccess) -> LargeFile:
    return SharedFile(location.uri, location.open(), on_access)


@dataclass(frozen=True)
class Master:
    location: Location
    version: str

    @classmethod
    def at(cls, location: Location) -> "Master":
        state = state_of(location)
        if state.version is None:
            raise FlowMarkError(f"{location} {state.problem}")
        return cls(location, state.version)

    def survey(self, suffix: str, encoding: Encoding, part_seconds: float, on_access: OnAccess) -> "Survey":
        """Hash and cut it in one reading. Raises IndivisibleError if the file needs a single pass."""
        with open_large(self.location, on_access) as file, HashedFile(file) as hashed:
            cutting = cut(Source.of(hashed), suffix, encoding, part_seconds)
            return Survey(self, hashed.sha256(), cutting)

    def check_unchanged(self) -> None:
        if state_of(self.location).version != self.version:
            raise FlowMarkError(f"{self.location} changed while it was being marked")


@dataclass(frozen=True)
class Survey:
    master: Master
    sha256: str
    cutting: Cutting


@dataclass(frozen=True)
class PartedCopy:
    """One recipient's copy of a master."""

    id: str
    strength: float
    folder: Location
    """Where its parts are kept."""


@dataclass(frozen=True)
class JoinedCopy:
    embedded: Embedded
    draft: Location
    """A local file, or in object storage a folder of pages."""
    size: int
    sha256: str

    def publish(self, output: Location, attributes: Attributes | None, *, overwrite: bool) -> None:
        """As `Location.publish` does."""
        if self.draft.is_local:
            output.publish(Path(self.draft.path), attributes, overwrite=overwrite)
            return
        with (
            PagedFile(self.draft, lambda: None, self.size) as pages,
            output.writing(attributes, overwrite=overwrite, most_bytes=self.size) as file,
        ):
            shutil.copyfileobj(pages.open(), file)


@dataclass(frozen=True)
class PartMarker:
    """`on_frame` is called for each frame of each copy."""

    survey: Survey
    model: Model
    key: Key
    on_frame: Callable[[], object] = lambda: None
    on_access: OnAccess = lambda: None

    def place(self, copy: PartedCopy, part: Part) -> Location:
        cutting = self.survey.cutting
        made_by = (PART_FORMAT, av.__version__, self.model.fingerprint, self.key.fingerprint, cutting.headers_digest)
        asked = (self.survey.sha256, copy.id, copy.strength, cutting.suffix, cutting.settings, part)
        return copy.folder / f"{part.first_frame:08}-{hashlib.sha256(repr((made_by, asked)).encode()).hexdigest()[:32]}"

    def mark(self, part: Part, copies: Sequence[PartedCopy], scratch: Path) -> None:
        """Keep this part of each copy that lacks it. The master's bytes are fetched once for all."""
        wanted = [copy for copy in copies if not self.place(copy, part).is_file()]
        if not wanted:
            return
        at_once = max(1, _ENCODED_PIXELS_A_THREAD * (codec_threads() or 1) // self.survey.cutting.pixels)
        with ExitStack() as stack:
            file = stack.enter_context(open_large(self.survey.master.location, self.on_access))
            if len(wanted) > at_once and not self.survey.master.location.is_local:
                file = stack.enter_context(SpooledFile(file, scratch))
            for start in range(0, len(wanted), at_once):
                self._mark_side_by_side(file, part, wanted[start : start + at_once])

    def join(self, copy: PartedCopy, draft: Location, signer: Signer | None = None) -> JoinedCopy:
        """Write the whole copy to `draft`, with a neighbour if it is signed, and read it back as `embed` does."""
        cutting, psnrs = self.survey.cutting, list[float]()
        with ExitStack() as stack:
            master = stack.enter_context(open_large(self.survey.master.location, self.on_access))
            file = stack.enter_context(self._new_draft(draft.parent / f"unsigned-{draft.name}" if signer else draft))
            written = join_parts(Source.of(master), cutting, self._kept(copy, psnrs), file)
            errors = (part.frames * 10 ** (-psnr / 10) for part, psnr in zip(cutting.parts, psnrs, strict=True))
            psnr = -10 * math.log10(sum(errors) / cutting.frames)
            embedded = read_back(master, file, written, copy.id, copy.strength, psnr, self.model, self.key)
            if signer:
                unsigned, file = file, stack.enter_context(self._new_draft(draft))
                manifest = signer.sign(master.open(), unsigned.open(), file.open(), cutting.suffix, copy.id)
                embedded = embedded.with_manifest(manifest)
            sha256 = file.sha256()
            file.store()
        return JoinedCopy(embedded, draft, file.size, sha256)

    def _mark_side_by_side(self, file: LargeFile, part: Part, copies: Sequence[PartedCopy]) -> None:
        most_bytes = _MOST_BYTES_A_PIXEL * self.survey.cutting.pixels * part.frames
        markers = [
            Marker(self.model, self.key, each.id, each.strength, first_index=part.first_frame) for each in copies
        ]
        with ExitStack() as stack:
            outputs = [stack.enter_context(self.place(copy, part).writing(most_bytes=most_bytes)) for copy in copies]
            changes = map(self._counted, markers)
            encode_part(Source.of(file), self.survey.cutting, part, list(zip(changes, outputs, strict=True)))
            file.check()
            self.survey.master.check_unchanged()
            for marker, output in zip(markers, outputs, strict=True):
                write_record(output, PartEnd(marker.psnr))

    def _counted(self, marker: Marker) -> PictureChange:
        def mark(picture: Picture) -> None:
            marker(picture)
            self.on_frame()

        return mark

    def _kept(self, copy: PartedCopy, psnrs: list[float]) -> Iterator[Encoded]:
        """A damaged part is deleted, so that it is marked again."""
        for part in self.survey.cutting.parts:
            place = self.place(copy, part)
            try:
                with place.open() as file:
                    for record in read_records(file):
                        if isinstance(record, PartEnd):
                            psnrs.append(record.psnr)
                        else:
                            yield record
            except (BrokenPartError, FileNotFoundError) as error:
                place.delete()
                raise BrokenPartError(f"Its part {place} is missing or damaged") from error

    def _new_draft(self, place: Location) -> LargeFile:
        if place.is_local:
            return SharedFile(place.uri, Path(place.path).open("w+b"), self.on_access)
        return PagedFile(place, self.on_access)
