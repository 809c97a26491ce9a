"""Writing a marked still with the source's depth, alpha, inks and metadata."""

import io
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import av
import numpy as np

from flowmark.errors import InputError
from flowmark.media import planes
from flowmark.media.reading.source import Source
from flowmark.media.stills.reading import Still, page_count, read_stills
from flowmark.media.writing.result import PictureChange, Rewritten
from flowmark.storage.atomic import write_errors_named

if TYPE_CHECKING:
    from PIL.Image import Exif

STILL_SUFFIXES = {".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG", ".webp": "WEBP", ".tif": "TIFF", ".tiff": "TIFF"}

# The coarsest step is then 5 and most are 1 or 2, which a pattern of half a level survives in luma and chroma.
_JPEG_QUALITY = 98
_JPEG_SUBSAMPLING = {(2, 2): "4:2:0", (2, 1): "4:2:2"}
_JPEG_MAX_SEGMENT = 65533
_WEBP_MAX_SIDE = 16383
# Segments and chunks that describe the old encoding, point into the old file, or sign its bytes.
_STALE_SEGMENTS = (b"JFIF\0", b"Adobe", b"MPF\0", b"JP")
_STALE_CHUNKS = (b"IHDR", b"IDAT", b"IEND", b"PLTE", b"tRNS", b"bKGD", b"sBIT", b"hIST", b"iDOT", b"caBX")
_TIFF_LAYOUT_TAGS = (
    *(254, 255, 256, 257, 258, 259, 262, 266, 273, 277, 278, 279, 280, 281, 284, 292, 293, 317, 320, 322, 323),
    *(324, 325, 330, 338, 339, 340, 341, 347, 513, 514, 529, 530, 531, 532),
)
_XMP_TAG, _ICC_TAG = 700, 34675
_MIN_PAPER = 64


def rewrite_still(
    source: Source, path: Path, destination: Path, make_marker: Callable[[], PictureChange], *, lossless: bool
) -> Rewritten:
    """Write to `path`, the stand-in for `destination`."""
    kind = STILL_SUFFIXES[destination.suffix.lower()]
    still = next(read_stills(source))
    if (pages := page_count(still.image)) > 1:
        raise InputError(f"{source.name} has {pages} pages or frames; save them as separate stills, or as a video")
    if obstacle := _obstacle(still, kind, lossless):
        instead = ".png" if still.inks is None else ".tiff"
        raise InputError(
            f"{source.name} cannot be written as {destination.suffix} without losing {obstacle}; "
            f"write it as {instead} instead"
        )

    unmarked = planes.interleaved(still.picture.frame).copy() if still.inks is not None else None
    make_marker()(still.picture)
    samples = planes.interleaved(still.picture.frame)
    if still.inks is not None and unmarked is not None:
        samples = _marked_inks(still.inks, samples.astype(np.float32) - unmarked)
    if kind == "WEBP":
        data = _webp(still, samples, lossless or not _is_lossy(still))
    else:
        data = {"JPEG": _jpeg, "PNG": _png, "TIFF": _tiff}[kind](still, samples)
    with write_errors_named(destination):
        path.write_bytes(data)
    return Rewritten([1], kind.lower(), _not_carried(still, kind))


def _obstacle(still: Still, kind: str, lossless: bool) -> str | None:
    frame = still.picture.frame
    layout = planes.layout_of(frame.format.name)
    metadata = _metadata(still)
    obstacles = {
        "its alpha": layout.alpha and kind == "JPEG",
        f"its {layout.bits}-bit depth": layout.bits > 8 and kind in ("JPEG", "WEBP"),
        "its CMYK inks": still.inks is not None and kind in ("PNG", "WEBP"),
        "exactness, as JPEG has no lossless mode": lossless and kind == "JPEG",
        "its size": kind == "WEBP" and max(frame.width, frame.height) > _WEBP_MAX_SIDE,
        "its metadata of over 64 kB": kind == "JPEG"
        and still.kind != "JPEG"
        and max(len(metadata.get(name, b"")) for name in ("exif", "xmp")) > _JPEG_MAX_SEGMENT - 32,
    }
    return next((label for label, applies in obstacles.items() if applies), None)


def _not_carried(still: Still, kind: str) -> list[str]:
    xmp = _metadata(still).get("xmp", b"")
    texts = getattr(still.image, "text", {}).keys() - {"XML:com.adobe.xmp"}
    losses = {
        "the palette: the still is now true colour": still.image.mode in ("1", "P", "PA"),
        "embedded previews, depth maps and gain maps": "mp" in still.image.info or b"hdrgm:" in xmp,
        "the motion photo's video": b"MotionPhoto" in xmp or b"MicroVideo" in xmp,
        "content credentials (C2PA), which sign the unmarked bytes": b"jumdc2pa" in still.data,
        "comments and IPTC tags": kind != still.kind
        and bool(texts or {"comment", "photoshop"} & still.image.info.keys()),
    }
    return [label for label, lost in losses.items() if lost]


def _is_lossy(still: Still) -> bool:
    if still.kind != "WEBP":
        return still.kind in ("JPEG", "AVIF")
    position = 12
    while still.data[position : position + 4] not in (b"VP8 ", b"VP8L", b""):
        position += 8 + (int.from_bytes(still.data[position + 4 : position + 8], "little") + 1) // 2 * 2
    return still.data[position : position + 4] == b"VP8 "


def _marked_inks(inks: np.ndarray, rgb_change: np.ndarray) -> np.ndarray:
    """Make the change with cyan, magenta and yellow. Under heavy black it would take too much ink, and fades."""
    paper = np.maximum(255 - inks[..., 3:], _MIN_PAPER)
    marked = inks.copy()
    marked[..., :3] = np.rint(inks[..., :3] - rgb_change * 255 / paper).clip(0, 255)
    return marked


def _descriptive_tags(still: Still) -> "Exif":
    exif = still.image.getexif()
    for tag in _TIFF_LAYOUT_TAGS:
        exif.pop(tag, None)
    return exif


def _metadata(still: Still) -> dict[str, Any]:
    """EXIF, ICC profile, XMP and resolution, as arguments of Pillow's `save`."""
    info = still.image.info
    metadata = {name: info[name] for name in ("exif", "icc_profile", "xmp", "dpi") if info.get(name)}
    if isinstance(metadata.get("xmp"), str):
        metadata["xmp"] = metadata["xmp"].encode()
    if "exif" in metadata and not metadata["exif"].startswith(b"Exif\0\0"):
        metadata["exif"] = b"Exif\0\0" + metadata["exif"]
    if "exif" not in metadata and (exif := _descriptive_tags(still)):
        held_apart = {tag: exif.pop(tag) for tag in (_XMP_TAG, _ICC_TAG) if tag in exif}
        metadata["exif"] = exif.tobytes()
        exif.update(held_apart)
    return metadata


def _saved(samples: np.ndarray, mode: str, kind: str, **options: Any) -> bytes:
    from PIL import Image

    file = io.BytesIO()
    Image.frombytes(mode, samples.shape[1::-1], samples.tobytes()).save(file, kind, **options)
    return file.getvalue()


def _mode(samples: np.ndarray) -> str:
    return ("L", "LA", "RGB", "RGBA")[samples.shape[2] - 1]


def _jpeg(still: Still, samples: np.ndarray) -> bytes:
    frame = still.picture.frame
    layout = planes.layout_of(frame.format.name)
    mode = _mode(samples) if still.inks is None else "CMYK"
    if layout.family == "yuv":
        # The encoder averages each block of repeated chroma back to the very sample that we have.
        luma, *chroma = planes.components(frame)
        across, down = layout.chroma_step
        chroma = [each.repeat(down, 0).repeat(across, 1)[: frame.height, : frame.width] for each in chroma]
        samples, mode = np.dstack([luma, *chroma]), "YCbCr"
    metadata = _metadata(still)
    if still.kind == "JPEG":
        metadata = {"dpi": metadata.get("dpi", (0, 0)), "extra": b"".join(_segments(still))}
    subsampling = _JPEG_SUBSAMPLING.get(layout.chroma_step, "4:4:4")
    progressive = bool(still.image.info.get("progressive"))
    return _saved(
        samples, mode, "JPEG", quality=_JPEG_QUALITY, subsampling=subsampling, progressive=progressive, **metadata
    )


def _segments(still: Still) -> Iterator[bytes]:
    for name, content in cast(Any, still.image).applist:
        if name == "COM" or not content.startswith(_STALE_SEGMENTS):
            marker = 0xFFFE if name == "COM" else 0xFFE0 + int(name.removeprefix("APP"))
            yield marker.to_bytes(2) + (len(content) + 2).to_bytes(2) + content


def _webp(still: Still, samples: np.ndarray, lossless: bool) -> bytes:
    effort_or_quality = 50 if lossless else 100
    return _saved(
        samples, _mode(samples), "WEBP", lossless=lossless, quality=effort_or_quality, exact=True, **_metadata(still)
    )


def _png(still: Still, samples: np.ndarray) -> bytes:
    """FFmpeg encodes the samples, since Pillow has no 16-bit colour; the other chunks are the source's."""
    frame = planes.from_interleaved(samples)
    encoder = cast(av.VideoCodecContext, av.CodecContext.create("png", "w"))
    encoder.width, encoder.height, encoder.pix_fmt = frame.width, frame.height, frame.format.name
    encoder.options = {"pred": "paeth"}
    encoded = b"".join(bytes(packet) for packet in encoder.encode(frame) + encoder.encode(None))
    described = still.data if still.kind == "PNG" else _png_stub(still)
    header, *picture = (chunk for name, chunk in _chunks(encoded) if name in (b"IHDR", b"IDAT", b"IEND"))
    kept = (chunk for name, chunk in _chunks(described) if name not in _STALE_CHUNKS)
    return b"".join([encoded[:8], header, *kept, *picture])


def _png_stub(still: Still) -> bytes:
    """A one-pixel PNG with the metadata of a still of another kind."""
    from PIL.PngImagePlugin import PngInfo

    metadata, texts = _metadata(still), PngInfo()
    if "xmp" in metadata:
        texts.add_itxt("XML:com.adobe.xmp", metadata["xmp"])
    return _saved(np.zeros((1, 1), np.uint8), "L", "PNG", pnginfo=texts, **metadata)


def _chunks(png: bytes) -> Iterator[tuple[bytes, bytes]]:
    position, name = 8, b""
    while position + 12 <= len(png) and name != b"IEND":
        name, end = png[position + 4 : position + 8], position + 12 + int.from_bytes(png[position : position + 4])
        yield name, png[position:end]
        position = end


def _tiff(still: Still, samples: np.ndarray) -> bytes:
    """One deflated strip after Pillow's tag directory. Its own writer has no 16-bit colour."""
    from PIL.ExifTags import Base as Tag

    metadata, tags = _metadata(still), _descriptive_tags(still)
    height, width, channels = samples.shape
    differences = np.diff(samples, axis=1, prepend=np.zeros_like(samples[:, :1]))
    strip = zlib.compress(differences.astype(samples.dtype.newbyteorder("<" if tags.endian == "<" else ">")).tobytes())
    tags.bigtiff = False
    tags.update(
        {
            Tag.ImageWidth: width,
            Tag.ImageLength: height,
            Tag.BitsPerSample: (samples.itemsize * 8,) * channels,
            Tag.Compression: 8,
            Tag.PhotometricInterpretation: 5 if still.inks is not None else 2 if channels > 2 else 1,
            Tag.StripOffsets: 0,  # Pillow counts this from the end of the directory.
            Tag.SamplesPerPixel: channels,
            Tag.RowsPerStrip: height,
            Tag.StripByteCounts: len(strip),
            Tag.Predictor: 2,
        }
    )
    if channels in (2, 4) and still.inks is None:
        tags[Tag.ExtraSamples] = 2
    if "dpi" in metadata and Tag.XResolution not in tags:
        tags.update({Tag.XResolution: metadata["dpi"][0], Tag.YResolution: metadata["dpi"][1], Tag.ResolutionUnit: 2})
    tags.update(
        {tag: metadata[name] for tag, name in ((_XMP_TAG, "xmp"), (_ICC_TAG, "icc_profile")) if name in metadata}
    )
    return tags.tobytes().removeprefix(b"Exif\0\0") + strip
