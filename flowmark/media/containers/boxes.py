"""Naming the boxes of MP4 and QuickTime files, and carrying over those that FFmpeg's muxer drops or paraphrases.

They are tags of every vendor, cover art, the descriptions of timed-metadata tracks, and some HDR and 360-degree data.
The muxer is made to leave room in the `moov` box, which is then replaced in place, so that no media offset moves.
"""

import io
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import BinaryIO

from flowmark.media.openable import Openable

IsoBox = tuple[bytes, bytes]  # Type and content.

_USER_DATA = (b"udta", b"meta", b"uuid")
_TRACK_DATA = (*_USER_DATA, b"tapt", b"tgas", b"txas", b"load")
_PICTURE_DATA = (b"amve", b"mdcv", b"clli", b"st3d", b"sv3d", b"gama", b"clap")
_DOLBY_VISION = (b"dvcC", b"dvvC", b"dvwC")
_XMP_UUID = bytes.fromhex("be7acfcb97a942e89c71999491e3afac")
_SAMPLE_DESCRIPTIONS = (b"mdia", b"minf", b"stbl", b"stsd")
_DATA_REFERENCES = (b"mdia", b"minf", b"dinf", b"dref")
_DESCRIPTIONS_HEADER, _VISUAL_HEADER = 8, 78
_SOUND_HEADERS = {b"\0\1": 44, b"\0\2": 64}  # By QuickTime's version. Otherwise 28.

_PARENTS = frozenset(b"moov trak mdia minf stbl tref udta meta ilst".split())
C2PA_UUID = bytes.fromhex("d8fec3d61b0e483c92975828877ec481")
C2PA_NAME = "C2PA content credentials"
_UUIDS = {_XMP_UUID: "XMP", C2PA_UUID: C2PA_NAME}
_HEADERS_AND_INDEXES = (
    "ftyp styp mdat free skip wide pdin moof mfra sidx ssix mvex iods mvhd tkhd edts mdhd hdlr vmhd smhd nmhd sthd "
    "gmhd dinf stts ctts cslg stss stps sdtp stsc stsz stz2 stco co64 sgpd sbgp keys tapt tgas load "
)
_CODEC_SETTINGS = (
    "avcC hvcC lhvC av1C vpcC vvcC esds d263 dvc1 glbl btrt ACLR APRG ARES wave chan chnl pcmC srat dOps dac3 dec3 "
    "dfLa alac damr ddts dmlp "
)
# FFmpeg turns these into properties of a frame, chapters or tags, which are compared as such.
_TRANSLATED = (
    "colr pasp fiel clap mdcv clli amve SmDm CoLL st3d sv3d dvcC dvvC dvwC chap chpl tmcd kind name ---- aART akID "
    "apID catg cpil covr cprt desc disk egid FIRM gnre hdvd HMMT keyw ldes loci manu modl pcst pgap purd rtng soaa "
    "soal soar soco sonm sosn stik trkn tven tves tvnn tvsh tvsn ©ART ©PRD ©alb ©aut ©chp ©cmt ©com ©cpy ©day ©dir "
    "©dis ©ed1 ©enc ©fmt ©gen ©grp ©hst ©inf ©lyr ©mak ©mod ©nam ©ope ©prd ©prf ©req ©src ©st3 ©swr ©too ©trk ©url "
    "©wrn ©wrt ©xyz"
)
_UNLISTED = frozenset((_HEADERS_AND_INDEXES + _CODEC_SETTINGS + _TRANSLATED).encode("latin-1").split())
_DEEPEST = 8


@dataclass(frozen=True)
class Movie:
    """The boxes of a source file."""

    moov: bytes
    xmp: list[IsoBox]
    streamable: bool  # The index comes before the media.

    @classmethod
    def read(cls, file: BinaryIO) -> "Movie":
        moov, xmp, order = b"", [], []
        for kind, _, length in _walk(file):
            order.append(kind)
            if kind == b"moov" and not moov:
                moov = file.read(length)
            elif kind == b"uuid" and length > 16 and file.read(16) == _XMP_UUID:
                xmp.append((kind, _XMP_UUID + file.read(length - 16)))
        return cls(moov, xmp, [kind for kind in order if kind in (b"moov", b"mdat")][:1] == [b"moov"])

    def chapter_tracks(self) -> set[int]:
        """The IDs of the tracks that hold chapter titles."""
        lists = (find_box(track, b"tref", b"chap") for track in _tracks(self.moov).values())
        return {int.from_bytes(ids[at : at + 4]) for ids in lists for at in range(0, len(ids), 4)}

    def room_needed(self) -> int:
        """No less than `graft` can add to the `moov` box."""
        tracks = _tracks(self.moov).values()
        carried = [join_boxes(_only(boxes, (*_TRACK_DATA, b"tref"))) for boxes in (self.moov, *tracks)]
        carried += [find_box(track, *_SAMPLE_DESCRIPTIONS) + find_box(track, b"mdia", b"hdlr") for track in tracks]
        return sum(len(each) + 64 for each in carried)

    def graft(self, path: Openable, data_tracks: set[int], dolby_vision_tracks: set[int]) -> None:
        """Put our boxes into the finished file at `path`, whose tracks have the same IDs as ours."""
        originals = _tracks(self.moov)

        def grafted(track: bytes) -> bytes:
            number = _track_id(track)
            original = originals.get(number)
            if original is None or (number not in data_tracks and handler_of(original) != handler_of(track)):
                return track
            if number in data_tracks:
                track = _take(track, original, (b"tref",))
                track = _edit(track, (b"mdia", b"hdlr"), lambda _: find_box(original, b"mdia", b"hdlr"))
                track = _edit(track, _SAMPLE_DESCRIPTIONS, lambda _: find_box(original, *_SAMPLE_DESCRIPTIONS))
            elif handler_of(track) == b"vide":
                kinds = _PICTURE_DATA + (_DOLBY_VISION if number in dolby_vision_tracks else ())
                descriptions = find_box(original, *_SAMPLE_DESCRIPTIONS)
                track = _edit(track, _SAMPLE_DESCRIPTIONS, lambda ours: _with_picture_data(ours, descriptions, kinds))
            return _take(track, original, _TRACK_DATA)

        with path.open("rb+") as file:
            start, length = next((start, length) for kind, start, length in _walk(file) if kind == b"moov")
            written = [(kind, grafted(box) if kind == b"trak" else box) for kind, box in split_boxes(file.read(length))]
            moov = _with_chapter_list(_take(join_boxes(written), self.moov, _USER_DATA), join_boxes(written))
            file.seek(start)
            file.write(join_boxes([(b"moov", moov), (b"free", bytes(length - len(moov) - 8))]))
            file.seek(0, io.SEEK_END)
            file.write(join_boxes(self.xmp))


def refers_elsewhere(file: BinaryIO) -> bool:
    """Whether a track's media lies in another file, as in a reference movie. The demuxer leaves such a track empty."""
    moov = next((file.read(length) for kind, _, length in _walk(file) if kind == b"moov"), b"")
    for track in _tracks(moov).values():
        descriptions = split_boxes(find_box(track, *_SAMPLE_DESCRIPTIONS)[_DESCRIPTIONS_HEADER:])
        used = {int.from_bytes(description[6:8]) for _, description in descriptions}
        for number, (_, reference) in enumerate(
            split_boxes(find_box(track, *_DATA_REFERENCES)[_DESCRIPTIONS_HEADER:]), 1
        ):
            self_contained, location = int.from_bytes(reference[:4]) & 1, reference[4:].strip(b"\0")
            if number in used and location and not self_contained:
                return True
    return False


def step(header: bytes) -> tuple[int, int] | None:
    """The bytes from a box's start to the next box, and the least that it has. None if it is no box."""
    header = header.ljust(16, b"\xff")
    size = int.from_bytes(header[8:16] if header[:4] == b"\0\0\0\1" else header[:4])
    if size == 0 and header[4:8] == b"mdat":  # It lasts to the end.
        return sys.maxsize, 8
    return (size, size) if size >= 8 and _is_type(header[4:8]) else None


def parts(file: BinaryIO, *, is_whole: bool = True) -> list[str]:
    """Names for the boxes that hold something of their own, and for anything after a whole file's last box."""
    names: list[str] = []
    end = 0
    for kind, _, length in _walk(file):
        if not _is_type(kind):
            break
        end = file.tell() + length
        names += _names([(kind, file.read(length if kind in _PARENTS else min(length, 16)))], "")
    file.seek(end)
    if is_whole and len(file.read(4096).strip(b"\0")) >= 8:  # Less is padding.
        names.append(f"{file.seek(0, io.SEEK_END) - end:,} bytes after the last box")
    return names


def _names(boxes: list[IsoBox], path: str) -> Iterator[str]:
    for kind, content in boxes:
        if kind in _UNLISTED or not _is_type(kind):  # QuickTime's tags have numbers for types.
            continue
        name = path + kind.decode("latin-1").strip()
        if kind == b"uuid":
            yield _UUIDS.get(content[:16], f"box {name} {content[:16].hex()}")
        elif kind in _PARENTS and path.count("/") < _DEEPEST:
            has_version = kind == b"meta" and content[4:8] != b"hdlr"
            yield from _names(split_boxes(content[4 * has_version :]), f"{name}/")
        elif kind != b"stsd":
            yield f"box {name}"
        if kind == b"trak" and handler_of(content) in (b"vide", b"soun"):
            for _, entry in split_boxes(find_box(content, *_SAMPLE_DESCRIPTIONS)[_DESCRIPTIONS_HEADER:]):
                header = _VISUAL_HEADER if handler_of(content) == b"vide" else _SOUND_HEADERS.get(entry[8:10], 28)
                yield from _names(split_boxes(entry[header:]), f"{name}/mdia/minf/stbl/stsd/")


def _is_type(kind: bytes) -> bool:
    return kind.decode("latin-1").isprintable()


def _walk(file: BinaryIO) -> Iterator[tuple[bytes, int, int]]:
    """Each box's type, start and length of content, with the file positioned at that content."""
    end, start = file.seek(0, io.SEEK_END), 0
    while start + 8 <= end:
        file.seek(start)
        size, kind = int.from_bytes(file.read(4)), file.read(4)
        size = int.from_bytes(file.read(8)) if size == 1 else size or end - start
        length = start + size - file.tell()
        if length < 0 or start + size > end:
            return
        yield kind, start, length
        start += size


def split_boxes(data: bytes) -> list[IsoBox]:
    file = io.BytesIO(data)
    return [(kind, file.read(length)) for kind, _, length in _walk(file)]


def join_boxes(boxes: list[IsoBox]) -> bytes:
    return b"".join((len(content) + 8).to_bytes(4) + kind + content for kind, content in boxes)


def _only(data: bytes, kinds: tuple[bytes, ...]) -> list[IsoBox]:
    return [box for box in split_boxes(data) if box[0] in kinds]


def find_box(data: bytes, *path: bytes) -> bytes:
    for kind in path:
        data = next((content for _, content in _only(data, (kind,))), b"")
    return data


def _edit(data: bytes, path: tuple[bytes, ...], change: Callable[[bytes], bytes]) -> bytes:
    if not path:
        return change(data)
    return join_boxes(
        [(kind, _edit(box, path[1:], change) if kind == path[0] else box) for kind, box in split_boxes(data)]
    )


def _take(ours: bytes, theirs: bytes, kinds: tuple[bytes, ...]) -> bytes:
    """Our boxes, with theirs in place of those of these types."""
    return join_boxes([box for box in split_boxes(ours) if box[0] not in kinds] + _only(theirs, kinds))


def _with_chapter_list(moov: bytes, written: bytes) -> bytes:
    """The muxer's own list stays, since it forgets to link the chapter track to a video that has a timecode."""
    written_tags, tags = find_box(written, b"udta"), find_box(moov, b"udta")
    if not find_box(written_tags, b"chpl"):
        return moov
    return _take(moov, join_boxes([(b"udta", _take(tags, written_tags, (b"chpl",)))]), (b"udta",))


def _tracks(moov: bytes) -> dict[int, bytes]:
    return {_track_id(track): track for _, track in _only(moov, (b"trak",))}


def _track_id(track: bytes) -> int:
    header = find_box(track, b"tkhd")
    return int.from_bytes(header[20:24] if header[:1] == b"\1" else header[12:16])


def handler_of(track: bytes) -> bytes:
    return find_box(track, b"mdia", b"hdlr")[8:12]


def _with_picture_data(ours: bytes, theirs: bytes, kinds: tuple[bytes, ...]) -> bytes:
    original = b"".join(entry[_VISUAL_HEADER:] for _, entry in split_boxes(theirs[_DESCRIPTIONS_HEADER:])[:1])
    (codec, entry), *later = split_boxes(ours[_DESCRIPTIONS_HEADER:])
    present = split_boxes(entry[_VISUAL_HEADER:])
    missing = [box for box in _only(original, kinds) if box[0] not in dict(present)]
    if not missing:
        return ours
    return ours[:_DESCRIPTIONS_HEADER] + join_boxes(
        [(codec, entry[:_VISUAL_HEADER] + join_boxes(present + missing)), *later]
    )
