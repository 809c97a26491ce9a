"""Animated AVIF: an MP4 track, with its first frame and its metadata also as items."""

import struct
from collections.abc import Iterator
from fractions import Fraction
from typing import BinaryIO

import av

from flowmark.media.containers.boxes import find_box, handler_of, split_boxes
from flowmark.media.reading.source import Source
from flowmark.media.stills import codecs, heif_codecs
from flowmark.media.stills.as_video import encode_as_video
from flowmark.media.stills.heif import SEQUENCE, Avif
from flowmark.media.stills.heif_items import Fields
from flowmark.media.stills.picture_file import FilePart, Frame, PictureFile

_QUANTISER = 10
_DEEP_FLAG = 0x40


class AvifAnimation(Avif):
    signature, animates = rb"....ftyp(....)*avis", True

    def __init__(self, source: Source, file: BinaryIO) -> None:
        super().__init__(source, file)
        boxes = dict(split_boxes(self.read()))
        self._has_items = b"meta" in boxes
        tracks = [content for kind, content in split_boxes(boxes.get(b"moov", b"")) if kind == b"trak"]
        self._has_sound = any(handler_of(track) == b"soun" for track in tracks)
        self._track = next((each for each in tracks if handler_of(each) in (b"pict", b"vide")), b"")
        ticks_a_second = _after_dates(find_box(self._track, b"mdia", b"mdhd"))[0].number(4) or 1
        times = find_box(self._track, b"mdia", b"minf", b"stbl", b"stts")
        for frames, ticks in struct.iter_unpack(">II", times[8:]):
            self.delays += [Fraction(ticks, ticks_a_second)] * min(frames, self.size - len(self.delays))
        self.plays = self._plays()

    def _plays(self) -> int:
        """The edit list may say that it repeats until the track's length is reached. Without one, players loop."""
        edits = Fields(find_box(self._track, b"edts", b"elst") or bytes([0, 0, 0, 1]) + bytes(8))
        version, repeats, _ = edits.number(1), edits.number(3) & 1, edits.number(4)
        header, size = _after_dates(find_box(self._track, b"tkhd"))
        once, length = edits.number(8 if version else 4), int.from_bytes(header.take(8 + size)[8:])
        plays = -(-length // once) if once else 0
        return 1 if not repeats else 0 if plays > 0xFFFF or length == 256**size - 1 else plays

    def frames(self) -> Iterator[Frame]:
        image = codecs.open_image(self)
        for number in range(self.frame_count):
            image.seek(number)
            yield codecs.pillow_frame(self, image)

    def _parts(self) -> Iterator[FilePart]:
        if self._has_items:
            yield from (part for part in super()._parts() if part.name != SEQUENCE)
        if self._has_sound:
            yield FilePart("the sound")
        configuration = find_box(self._track, b"mdia", b"minf", b"stbl", b"stsd").partition(b"av1C")[2]
        if int.from_bytes(configuration[2:3]) & _DEEP_FLAG:
            yield FilePart("sample depth beyond 8 bits")

    @classmethod
    def write(cls, output: BinaryIO, original: PictureFile, frames: Iterator[Frame], *, lossless: bool) -> None:
        with av.open(output, "w", format="avif", container_options={"loop": str(original.plays)}) as container:
            encode_as_video(container, original, frames, "libsvtav1", heif_codecs.svt_options(_QUANTISER))


def _after_dates(box: bytes) -> tuple[Fields, int]:
    """The rest of a track's or a medium's header, and how many bytes its times have."""
    size = 8 if any(box[:1]) else 4
    return Fields(box[4 + 2 * size :]), size
