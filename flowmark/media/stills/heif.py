"""HEIC and AVIF stills. A copy has new samples in the picture's own items, and the source's other items unchanged."""

import struct
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import BinaryIO, ClassVar

import av
import cv2
import numpy as np
from av.video.reformatter import ColorRange

from flowmark.errors import InputError
from flowmark.media import planes
from flowmark.media.containers.boxes import C2PA_UUID
from flowmark.media.orientation import Orientation
from flowmark.media.picture import Picture
from flowmark.media.stills import heif_codecs, xmp
from flowmark.media.stills.heif_codecs import cut, like, paste
from flowmark.media.stills.heif_items import HIDDEN, Fields, Item, Items, Property
from flowmark.media.stills.picture_file import (
    COLOUR_TAGS,
    CREDENTIALS,
    EXIF,
    GAIN_MAP,
    ICC,
    MOTION_VIDEO,
    OTHER_PICTURES,
    PIXEL_ASPECT,
    SRGB,
    XMP,
    FilePart,
    Frame,
    PictureFile,
    colour_tags,
    quoted,
)

SEQUENCE = "the image sequence"
_ALPHA_URNS = {b"hvc1": b"urn:mpeg:hevc:2015:auxid:1\0", b"av01": b"urn:mpeg:mpegB:cicp:systems:auxiliary:alpha\0"}
_DEPTH_URNS = (b"urn:mpeg:hevc:2015:auxid:2", b"urn:mpeg:mpegB:cicp:systems:auxiliary:depth")
_XMP_TYPE = b"application/rdf+xml"
_OF_THE_BITSTREAM = (b"hvcC", b"av1C", b"a1lx", b"a1op", b"lsel")
_OF_THE_PICTURE = (*_OF_THE_BITSTREAM, b"ispe", b"pixi", b"colr", b"irot", b"imir", b"clap", b"pasp", b"free")
_SEQUENCE_BRANDS = (b"msf1", b"hevc", b"hevx", b"iso8")
_LARGEST_THUMBNAIL = 512
_TILE, _LARGEST_UNTILED = 512, 2048
_SMALLEST_HEVC = 16
# By H.273.
_IDENTITY_MATRIX, _FULL_RANGE, _HDR_TRANSFERS = 0, 0x80, (16, 18)
_UNSTATED = bytes([2, 2])
_CORNERS = np.arange(4).reshape(2, 2)


class Heif(PictureFile):
    lossy = True
    item_type: ClassVar[bytes]
    brands: ClassVar[bytes]

    @cached_property
    def _items(self) -> Items:
        return Items.read(self.read())

    @property
    def _primary(self) -> Item:
        return self._items[self._items.primary]

    def frames(self) -> Iterator[Frame]:
        self._canvas, whole = self._decoded(self._primary)
        if tags := self._colour_property(b"nclx"):
            self._canvas = _tagged(self._canvas, tags)
        self._window, orientation = _view(self._primary, self._canvas.width, self._canvas.height)
        alpha = next((item for item in self._items.items.values() if self._is_alpha(item)), None)
        yield Frame(
            Picture(cut(self._canvas, *self._window), orientation=orientation, damaged=not whole),
            alpha=self._opacity(alpha) if alpha and whole and not alpha.missing else None,
            premultiplied=bool(self._primary.targets(b"prem")),
        )
        if whole and any(item.missing for item in self._items.items.values()):
            self.source.report_damage("it ends before its items do")

    def _decoded(self, item: Item) -> tuple[av.VideoFrame, bool]:
        """The picture before any crop or turn, and whether all of it was there."""
        tiles, columns = _tiles(self._items, item)
        self.check_size(*(size := _size(item)))
        canvas, whole = None, True
        for number, tile in enumerate(tiles):
            if tile.type != self.item_type:
                raise InputError(
                    f"{self.source.name} holds a picture of type {quoted(tile.type)}, which is not supported"
                )
            self.source.check_size(*_size(tile))
            if tile.missing:
                self.source.report_damage("it ends before its picture does")
                whole = False
                if canvas:  # The rest stays grey.
                    continue
            frame = heif_codecs.decode(tile)
            canvas = canvas or like(frame, *size)
            row, column = divmod(number, columns)
            paste(canvas, frame, column * _size(tile)[0], row * _size(tile)[1])
        assert canvas
        return canvas, whole

    def _is_alpha(self, item: Item) -> bool:
        return self._items.primary in item.targets(b"auxl") and item.find(b"auxC")[4:].startswith(
            tuple(_ALPHA_URNS.values())
        )

    def _opacity(self, item: Item) -> np.ndarray:
        frame = self._decoded(item)[0]
        bits = planes.layout_of(frame.format.name).bits
        zero, span = (0, 2**bits - 1) if planes.is_full_range(frame) else (16 << bits - 8, 219 << bits - 8)
        opacity = ((planes.components(frame)[0].astype(np.float32) - zero) / span).clip(0, 1)
        left, top, width, height = self._window
        return cv2.resize(opacity, _size(self._primary))[top : top + height, left : left + width]

    def _colour_property(self, *kinds: bytes) -> bytes:
        """A grid may leave this to its tiles."""
        first_tile = _tiles(self._items, self._primary)[0][0]
        return (self._primary.find(b"colr", kinds) or first_tile.find(b"colr", kinds))[4:]

    def _parts(self) -> Iterator[FilePart]:
        if profile := self._colour_property(b"prof", b"rICC"):
            yield FilePart(ICC, profile)
        if tags := self._colour_property(b"nclx"):
            if not profile or int.from_bytes(tags[2:4]) in _HDR_TRANSFERS:
                yield from colour_tags(int.from_bytes(tags[:2]), int.from_bytes(tags[2:4]))
        elif not profile:
            frame = heif_codecs.decode(_tiles(self._items, self._primary)[0][0])
            yield from colour_tags(frame.color_primaries, frame.color_trc)
        for kind, content, _ in self._primary.properties:
            if kind not in _OF_THE_PICTURE:
                yield FilePart(f"the picture's property {quoted(kind)}", content)
            elif kind == b"pasp" and content[:4] != content[4:]:
                yield FilePart(PIXEL_ASPECT, content)
        tiles = {
            number for item in self._items.items.values() if item.type == b"grid" for number in item.targets(b"dimg")
        }
        for number, item in self._items.items.items():
            if not (item is self._primary or number in tiles or item.is_group or self._is_alpha(item)):
                yield self._part(item)
        for kind, content in self._items.inner + self._items.outer:
            if kind not in (b"hdlr", b"dinf", b"free"):
                name = {b"mpvd": MOTION_VIDEO, b"moov": SEQUENCE}.get(kind, f"the box {quoted(kind)}")
                yield FilePart(CREDENTIALS if content.startswith(C2PA_UUID) else name, content)

    def _part(self, item: Item) -> FilePart:
        subjects = [self._items.items[number] for number in item.targets(b"cdsc") if number in self._items.items]
        if subjects and self._primary not in subjects and not subjects[0].targets(b"cdsc"):
            return FilePart(self._name(subjects[0]), item.data)
        if item.type == b"Exif":
            return FilePart(EXIF, item.data[4 + int.from_bytes(item.data[:4]) :].removeprefix(b"Exif\0\0"))
        if _XMP_TYPE in item.label:
            return FilePart(XMP, item.data)
        return FilePart(self._name(item), item.data)

    def _name(self, item: Item) -> str:
        urn = item.find(b"auxC")[4:].partition(b"\0")[0]
        mapped = [
            self._items.items.get(n)
            for each in self._items.items.values()
            if each.type == b"tmap"
            for n in each.targets(b"dimg")
        ]
        if item.type == b"tmap" or item in mapped or b"gainmap" in urn:
            return GAIN_MAP
        if urn:
            return "the depth map" if urn in _DEPTH_URNS else f"the auxiliary image {quoted(urn)}"
        if _is_thumbnail(item) and self._items.primary in item.targets(b"thmb"):
            return "the thumbnail"
        return (
            OTHER_PICTURES
            if item.find(b"ispe")
            else f"the item {quoted(item.type + b' ' + item.label.strip(bytes(1)))}"
        )

    @classmethod
    def write(cls, output: BinaryIO, original: PictureFile, frames: Iterator[Frame], *, lossless: bool) -> None:
        (frame,) = frames
        items = original._copy(frame) if isinstance(original, cls) else cls._new(original, frame)
        output.write(items.to_bytes())

    def _copy(self, frame: Frame) -> Items:
        file = _about_the_picture(self._items)
        picture = file[file.primary]
        paste(self._canvas, frame.picture.frame, *self._window[:2])
        canvas = heif_codecs.encodable(self._canvas, self.item_type, native=True)
        _encode_into(file, picture, canvas)
        if canvas is not self._canvas:
            for item in {picture, *_tiles(file, picture)[0]}:
                kept = [p for p in item.properties if p.kind != b"pixi" and not p.content.startswith(b"nclx")]
                item.properties = _described(canvas, self._canvas.color_primaries, self._canvas.color_trc) + kept
        for item in file.items.values():
            if _XMP_TYPE in item.label and file.primary in item.targets(b"cdsc"):
                item.extents = [xmp.without_attachments(item.data)]
        return file

    @classmethod
    def _new(cls, original: PictureFile, frame: Frame) -> Items:
        parts, samples = original.portable(frame.picture), frame.samples()
        colours = planes.from_interleaved(samples[..., :-1] if frame.has_alpha else samples)
        depth = "" if frame.layout.bits == 8 else "10le" if frame.layout.bits <= 10 else "12le"
        colours = colours.reformat(format=("gray" if frame.layout.family == "grey" else "gbrp") + depth, threads=1)
        canvas = heif_codecs.encodable(colours, cls.item_type, native=False)
        canvas.color_primaries, canvas.color_trc = original.content(COLOUR_TAGS) or (
            _UNSTATED if ICC in parts else SRGB
        )
        described = _described(canvas, canvas.color_primaries, canvas.color_trc)
        if ICC in parts:
            described.append(Property(b"colr", b"prof" + parts[ICC]))
        file = Items(cls.brands)
        cls._add_picture(file, canvas, described, frame.picture.orientation)
        if frame.has_alpha:
            opacity = planes.from_interleaved(samples[..., -1]).reformat(format=f"gray{depth}", threads=1)
            role = Property(b"auxC", bytes(4) + _ALPHA_URNS[cls.item_type], True)
            described = [_described(opacity, *_UNSTATED)[0], role]
            alpha = cls._add_picture(file, opacity, described, frame.picture.orientation, exact=True)
            alpha.references.append((b"auxl", [file.primary]))
        about = [(b"cdsc", [file.primary])]
        if EXIF in parts:
            file.add(Item(b"Exif", [(6).to_bytes(4) + b"Exif\0\0" + parts[EXIF]], references=about))
        if XMP in parts:
            file.add(Item(b"mime", [parts[XMP]], references=about, label=b"\0" + _XMP_TYPE + b"\0"))
        return file

    @classmethod
    def _add_picture(
        cls, file: Items, frame: av.VideoFrame, described: list[Property], shown: Orientation, *, exact: bool = False
    ) -> Item:
        """HEVC has no odd sizes in 4:2:0, and phones decode large pictures only in tiles."""
        width, height = size = frame.width, frame.height
        if cls.item_type == b"hvc1":
            size = _even(width), _even(height)
        file.add(item := Item(cls.item_type, properties=[_stated_size(*size), *described]))
        if size != (width, height):
            crop = struct.pack(">IIIIiIiI", width, 1, height, 1, width - size[0], 2, height - size[1], 2)
            item.properties.append(Property(b"clap", crop, True))
        item.properties += _turns(shown)
        if cls.item_type == b"hvc1" and max(size) > _LARGEST_UNTILED:
            columns, rows = (-(-side // _TILE) for side in size)
            tile = Item(cls.item_type, properties=[_stated_size(_TILE, _TILE), *described], flags=HIDDEN)
            item.type, item.extents = b"grid", [struct.pack(">xxBBHH", rows - 1, columns - 1, *size)]
            item.references.append((b"dimg", [file.add(replace(tile)) for _ in range(rows * columns)]))
        _encode_into(file, item, frame, exact=exact)
        return item


class Heic(Heif):
    kind, signature, suffixes = "HEIC", rb"....ftyp(hei[cxms]|mif[12])", (".heic", ".heif", ".hif")
    item_type, brands, most_bits = b"hvc1", b"heic\0\0\0\0mif1heic", 12


class Avif(Heif):
    kind, signature, suffixes = "AVIF", rb"....ftyp(?!(....)*avis)(avif|mif1(....)+avif)", (".avif",)
    item_type, brands, most_bits = b"av01", b"avif\0\0\0\0mif1avifmiaf", 10


def _tiles(file: Items, item: Item) -> tuple[list[Item], int]:
    """The coded pictures that make up `item`, row by row, and the number in a row."""
    if item.type != b"grid":
        return [item], 1
    rows, columns = (count + 1 for count in Fields(item.data).take(4)[2:])
    tiles = [file[number] for number in item.targets(b"dimg")]
    if len(tiles) != rows * columns:
        raise ValueError(f"it has {len(tiles)} of {rows * columns} tiles")
    return tiles, columns


def _encode_into(file: Items, item: Item, canvas: av.VideoFrame, *, exact: bool = False) -> None:
    tiles, columns = _tiles(file, item)
    width, height = _size(tiles[0])
    coded = (width, height)
    if tiles[0].type == b"hvc1":
        coded = max(_SMALLEST_HEVC, _even(width)), max(_SMALLEST_HEVC, _even(height))
    frames = (cut(canvas, n % columns * width, n // columns * height, *coded) for n in range(len(tiles)))
    for tile, (configuration, data) in zip(tiles, heif_codecs.encode(frames, tiles[0].type, exact=exact), strict=True):
        tile.extents = [data]
        tile.properties = [configuration, *(each for each in tile.properties if each.kind not in _OF_THE_BITSTREAM)]


def _about_the_picture(file: Items) -> Items:
    """The file without its other pictures, which would be unmarked, and without what describes those."""

    def is_picture(item: Item) -> bool:
        return bool(item.find(b"ispe")) and not (item.type == b"tmap" or item.find(b"auxC") or _is_thumbnail(item))

    kept, before = {file.primary}, 0
    while len(kept) > before:
        before = len(kept)
        for number, item in file.items.items():
            subjects = item.targets(b"cdsc", b"thmb", b"auxl", b"dimg")
            if number in kept:
                kept.update(file.items.keys() & item.targets(b"dimg"))
            elif not (item.is_group or is_picture(item) or b"c2pa" in item.label) and (
                not subjects or kept & {*subjects}
            ):
                kept.add(number)
    kept |= {number for number, item in file.items.items() if item.is_group and kept >= {*item.members}}
    items = {number: replace(item) for number, item in file.items.items() if number in kept}
    for item in items.values():
        references = [(kind, [n for n in numbers if n in kept]) for kind, numbers in item.references]
        item.references = [(kind, numbers) for kind, numbers in references if numbers]
    brands = [file.brands[at : at + 4] for at in range(0, len(file.brands), 4)]
    return Items(b"".join(each for each in brands if each not in _SEQUENCE_BRANDS), file.primary, items, file.inner)


def _is_thumbnail(item: Item) -> bool:
    return bool(item.targets(b"thmb") and item.find(b"ispe")) and max(_size(item)) <= _LARGEST_THUMBNAIL


def _size(item: Item) -> tuple[int, int]:
    fields = Fields(item.find(b"ispe")[4:])
    size = fields.number(4), fields.number(4)
    if not all(size):
        raise ValueError("a picture has no size")
    return size


def _stated_size(width: int, height: int) -> Property:
    return Property(b"ispe", struct.pack(">4xII", width, height))


def _even(length: int) -> int:
    return length + length % 2


def _described(frame: av.VideoFrame, primaries: int, transfer: int) -> list[Property]:
    """The depth and colours of a frame that `encodable` converted."""
    depths = [planes.layout_of(frame.format.name).bits] * len(planes.components(frame))
    colours = struct.pack(">4sHHHB", b"nclx", primaries, transfer, heif_codecs.BT601, _FULL_RANGE)
    return [Property(b"pixi", bytes([0, 0, 0, 0, len(depths), *depths])), Property(b"colr", colours)]


def _tagged(frame: av.VideoFrame, tags: bytes) -> av.VideoFrame:
    """The container's colour tags overrule the bitstream's."""
    primaries, transfer, matrix, flags = struct.unpack(">HHHB", Fields(tags).take(7))
    if matrix == _IDENTITY_MATRIX and frame.format.name.startswith("yuv444"):
        green, blue, red = planes.components(frame)
        frame = like(frame, frame.width, frame.height, frame.format.name.replace("yuv444", "gbr"))
        for target, samples in zip(planes.components(frame), (red, green, blue), strict=True):
            target[...] = samples
    frame.color_primaries, frame.color_trc = primaries, transfer
    if matrix not in (_IDENTITY_MATRIX, *_UNSTATED):
        frame.colorspace = matrix
    frame.color_range = ColorRange.JPEG if flags & _FULL_RANGE else ColorRange.MPEG
    return frame


def _turned(array: np.ndarray, properties: list[Property]) -> np.ndarray:
    for kind, content, _ in properties:
        if kind == b"irot":
            array = np.rot90(array, int.from_bytes(content) % 4)
        elif kind == b"imir":
            array = np.flip(array, int.from_bytes(content) % 2)
    return array


def _turns(shown: Orientation) -> list[Property]:
    mirrors: list[list[Property]] = [[], [Property(b"imir", b"\1", True)]]
    choices = ([Property(b"irot", bytes([angle]), True), *mirror] for mirror, angle in product(mirrors, range(4)))
    return next(turns for turns in choices if (_turned(_CORNERS, turns) == shown.displayed(_CORNERS)).all())


def _view(item: Item, width: int, height: int) -> tuple[tuple[int, int, int, int], Orientation]:
    """The stored rectangle that is shown (left, top, width and height), and which way up."""
    rows, columns = np.broadcast_arrays(*np.ogrid[:height, :width])
    for each in item.properties:
        rows, columns = _turned(rows, [each]), _turned(columns, [each])
        if each.kind == b"clap":
            numbers = struct.unpack(">IIIIiIiI", Fields(each.content).take(32))
            across, down, right, lower = (n / max(d, 1) for n, d in zip(numbers[::2], numbers[1::2], strict=True))
            left, top = (
                max(0, int(x)) for x in (right + (rows.shape[1] - across) / 2, lower + (rows.shape[0] - down) / 2)
            )
            crop = np.s_[top : top + round(down), left : left + round(across)]
            rows, columns = rows[crop], columns[crop]
    if not rows.size:
        raise ValueError("its crop leaves nothing")
    (top, bottom), (left, right) = (sorted((int(each[0, 0]), int(each[-1, -1]))) for each in (rows, columns))
    corners = _turned(_CORNERS, item.properties)
    orientations = (Orientation.from_exif(code) for code in range(1, 9))
    shown = next(each for each in orientations if (each.displayed(_CORNERS) == corners).all())
    return (left, top, right - left + 1, bottom - top + 1), shown
