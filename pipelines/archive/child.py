"""All that a worker does with a file's contents. It runs in the worker's child process."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import cv2

from flowmark.detection import Detection, detect
from flowmark.embedding import Embedded, embed, never_readable
from flowmark.errors import InputError, UnreadableMarkError
from flowmark.format.payload import KnownIds
from flowmark.keys import Key
from flowmark.ledger import Ledger, Ledgers
from flowmark.masters import JoinedCopy, Master, PartedCopy, PartMarker, Survey, open_large
from flowmark.media.containers.kinds import CONTAINERS
from flowmark.media.containers.naming import own_suffix
from flowmark.media.errors import NotMediaError, NoVideoTrackError
from flowmark.media.parts.cutting import Part, expected_parts
from flowmark.media.reader import header_frame_count, video_tracks
from flowmark.media.reading.source import Source
from flowmark.media.stills.writing import STILL_SUFFIXES
from flowmark.media.writing.encoders import Encoding
from flowmark.signing import Signer, check_signable
from flowmark.storage.location import Location
from pipelines.archive.request import mirrored_name, suffix_of
from pipelines.isolation import Report, ReportingModel

# Pictures and video under these names must never pass for documents, although they cannot be marked.
_OTHER_MEDIA = re.compile(
    r"\.(jxl|jp2|j2[ck]|jpe|jfif|psd|exr|dpx|cin|tga|p[bgp]m|dng|cr[23]|nef|arw|raf|orf|rw2"
    r"|r3d|braw|ari|crm|yuv|qt|f4v|3g2|asf|divx|m2t|mod|tod|insv|lrv|swf|m3u8|mpd)"
)


def _format(source: Path | BinaryIO, suffix: str) -> str:
    """If the output's `suffix` does not choose one, the source's own is kept."""
    chosen = suffix if suffix in CONTAINERS | STILL_SUFFIXES else own_suffix(source)
    if chosen is None:
        raise InputError("Its format cannot be written; in a manifest, give it an output ending in .mkv or .png")
    return chosen


def _opened_if_whole(places: Sequence[Location], keys: Sequence[Key], known: Sequence[KnownIds]) -> Ledgers:
    """Another node may have no ledger at the same path, or one of its own."""
    try:
        ledgers = Ledgers(map(Ledger.open, places), named=False)
    except (InputError, OSError):
        return Ledgers()
    own = {key.fingerprint: ids.ids for key in keys if (ids := ledgers.known_ids(key))}
    return ledgers if all(set(each.ids) <= set(own.get(each.key_fingerprint, ())) for each in known) else Ledgers()


class Headers:
    """What needs no model and no key."""

    def __init__(self, report: Report) -> None:
        self._report = report

    def expected_parts(self, source: Location, suffix: str, encoding: Encoding, part_seconds: float) -> int:
        try:
            with open_large(source, self._report) as file:
                return expected_parts(Source.of(file), _format(file.open(), suffix), encoding, part_seconds)
        except InputError:  # The single pass says what the file is, and what is wrong with it.
            return 1

    def sha256(self, location: Location) -> str:
        with open_large(location, self._report) as file:
            return file.sha256()

    def survey(self, master: Master, suffix: str, encoding: Encoding, part_seconds: float, signed: bool) -> Survey:
        with open_large(master.location, self._report) as file:
            suffix = _format(file.open(), suffix)
        if signed:
            check_signable(suffix)
        return master.survey(suffix, encoding, part_seconds, self._report)

    def never_readable(self, source: Location, output_name: str) -> UnreadableMarkError:
        with open_large(source, self._report) as file:
            return never_readable(file, output_name)


class Child(Headers):
    def __init__(
        self, report: Report, model_folder: Path, device: str, keys: list[Key], known: tuple[KnownIds, ...]
    ) -> None:
        cv2.setNumThreads(1)
        super().__init__(report)
        self._keys, self._known = keys, known
        self._ledgers: Ledgers | None = None
        self._frames, self._expected_frames = 0, 0
        self._model = ReportingModel(model_folder, device, self._show_progress)

    def is_media(self, path: Path, name: str) -> bool:
        """Whether the file is a video or still, or was meant to be one."""
        suffix = suffix_of(name)
        named_so = (
            suffix in CONTAINERS | STILL_SUFFIXES or mirrored_name(name) != name or _OTHER_MEDIA.fullmatch(suffix)
        )
        try:
            video_tracks(path)
        except NoVideoTrackError:
            return bool(named_so) and suffix != ".ogg"  # Most Ogg files are sound.
        except NotMediaError:
            return bool(named_so) and not name.startswith("._")  # macOS keeps a file's attributes under its name.
        return True

    def embed(
        self,
        source: Path,
        folder: Path,
        suffix: str,
        video_id: str,
        strength: float,
        encoding: Encoding,
        signer: Signer | None,
    ) -> tuple[Path, Embedded]:
        written = folder / f"marked{_format(source, suffix)}"
        self._frames, self._expected_frames = 0, header_frame_count(source) or 0
        return written, embed(
            source,
            written,
            id=video_id,
            strength=strength,
            encoding=encoding,
            overwrite=True,
            key=self._keys[0],
            ledger=False,
            model=self._model,
            signer=signer,
            on_frame=self._count_frame,
        )

    def mark_part(self, survey: Survey, part: Part, copies: Sequence[PartedCopy], scratch: Path) -> int:
        """Returns how many frames that took, which is none if the part was kept."""
        self._part_marker(survey, part.frames * len(copies)).mark(part, copies, scratch)
        return self._frames

    def join(self, survey: Survey, copy: PartedCopy, draft: Location, signer: Signer | None) -> JoinedCopy:
        return self._part_marker(survey, 0).join(copy, draft, signer)

    def detect(
        self, path: Path, name: str, ledgers: tuple[Location, ...], options: dict[str, Any], page: Path | None
    ) -> Detection:
        """A node that cannot see the driver's ledgers still has their IDs, but no way to the originals."""
        if self._ledgers is None:
            self._ledgers = _opened_if_whole(ledgers, self._keys, self._known)
        known = () if self._ledgers else self._known
        given: dict[str, Any] = {
            "key": self._keys,
            "ledger": self._ledgers,
            "model": self._model,
            "on_frame": self._show_progress,
        }
        result = detect(path, known=known, **given, **options)
        result = replace(result, damage=result.damage and result.damage.replace(str(path), name))
        if known and options["original"] is None and not result.found:
            result = replace(
                result, notes=(*result.notes, "Its worker cannot see the ledger, so no original was tried.")
            )
        if page and result.marks:
            from flowmark.reports.detection_page import detection_page

            page.write_text(detection_page(result, path, name=Location(name).name), "utf-8")
        return result

    def _part_marker(self, survey: Survey, expected_frames: int) -> PartMarker:
        self._frames, self._expected_frames = 0, expected_frames
        return PartMarker(survey, self._model, self._keys[0], self._count_frame, self._show_progress)

    def _count_frame(self) -> None:
        self._frames += 1
        self._show_progress()

    def _show_progress(self) -> None:
        self._report(self._frames, min(self._frames / self._expected_frames, 1) if self._expected_frames else 0)
