"""A frame's components as arrays, and the two pixel loops that run on every frame."""

import re
import threading
from dataclasses import dataclass
from functools import cache, lru_cache

import av
import cv2
import numpy as np
from av.video.reformatter import ColorRange, Interpolation, VideoReformatter

_PLANAR = re.compile(r"((yuv[aj]?4\d\dp|gbra?p|gray)(9|1[0246])?)([lb]e)?")
_PACKED = re.compile(r"(a?rgba?|a?bgra?|0rgb|0bgr|rgb0|bgr0|ya)(8|16|24|48|64)?([lb]e)?")
_INTERLEAVED = (("gray", "ya8", "rgb24", "rgba"), ("gray16be", "ya16be", "rgb48be", "rgba64be"))
PROBE_SHAPE = (43, 59)
"""Primes, so that the points keep step neither with blocks nor with the mark's tile."""

# swscale's default conversion from YUV to RGB is darker by about a level.
ACCURATE = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT


@dataclass(frozen=True)
class SampleLayout:
    """What a pixel format can hold, whatever the order of its bytes."""

    family: str  # "yuv", "rgb" or "grey"
    bits: int
    alpha: bool
    chroma_step: tuple[int, int]  # luma samples per chroma sample, across and down


@cache
def layout_of(pixel_format: str) -> SampleLayout:
    described = av.VideoFormat(pixel_format, 64, 64)
    if described.has_palette:
        return SampleLayout("rgb", 8, False, (1, 1))
    alpha = len(described.components) in (2, 4)
    colours = len(described.components) - alpha
    family = "grey" if colours == 1 else "rgb" if described.is_rgb or pixel_format.startswith("xyz") else "yuv"
    bits = max(8, *(component.bits for component in described.components))
    return SampleLayout(family, bits, alpha, (64 // described.chroma_width(), 64 // described.chroma_height()))


def is_full_range(frame: av.VideoFrame) -> bool:
    family = layout_of(frame.format.name).family
    if family == "yuv":
        return frame.color_range == ColorRange.JPEG or frame.format.name.startswith("yuvj")
    return family == "rgb" or frame.color_range != ColorRange.MPEG


def addressable(frame: av.VideoFrame) -> av.VideoFrame:
    """The frame itself if `components` can view it, or else the same samples in a planar format."""
    name = frame.format.name
    if _PLANAR.fullmatch(name) or (_PACKED.fullmatch(name) and frame.format.components[0].bits >= 8):
        return frame
    layout = layout_of(name)
    alpha = "a" if layout.alpha or (frame.format.has_palette and _palette_has_alpha(frame)) else ""
    depth = "" if layout.bits == 8 else f"{layout.bits if layout.bits in (10, 12) else 16}le"
    if layout.family == "yuv":
        sampling = {(2, 2): "420", (2, 1): "422"}.get(layout.chroma_step, "444")
        return frame.reformat(format=f"yuv{alpha}{sampling}p{depth}", threads=1)
    if layout.family == "grey":
        return frame.reformat(format="ya16le" if alpha else f"gray{depth}", threads=1)
    return frame.reformat(format=f"gbr{alpha}p{depth}", threads=1)


def _palette_has_alpha(frame: av.VideoFrame) -> bool:
    opacity = np.frombuffer(bytes(frame.planes[1]), np.uint32) >> 24
    return bool((opacity[_samples(frame, 0, 1)] < 255).any())


def components(frame: av.VideoFrame) -> list[np.ndarray]:
    """Views of Y, Cb, Cr, or of R, G, B, or of grey. Alpha is left out."""
    name = frame.format.name
    family = layout_of(name).family
    if _PLANAR.fullmatch(name):
        return [_samples(frame, plane, 1) for plane in {"yuv": (0, 1, 2), "rgb": (2, 0, 1), "grey": (0,)}[family]]
    order = re.sub(r"(8|16|24|48|64).*", "", name)
    interleaved = _samples(frame, 0, len(order))
    return [interleaved[:, order.index(letter) :: len(order)] for letter in ("rgb" if family == "rgb" else "y")]


def interleaved(frame: av.VideoFrame) -> np.ndarray:
    """[height, width, channels] of grey or RGB, then any alpha, in 8 or 16 bits."""
    layout = layout_of(frame.format.name)
    channels = (1 if layout.family == "grey" else 3) + layout.alpha
    if layout.family == "yuv" and layout.bits > 8:  # swscale overflows on the direct way to packed RGB.
        frame = frame.reformat(format="gbrap16le" if layout.alpha else "gbrp16le", interpolation=ACCURATE, threads=1)
    packed = frame.reformat(format=_INTERLEAVED[layout.bits > 8][channels - 1], interpolation=ACCURATE, threads=1)
    return _with_plain_rows(_samples(packed, 0, channels)).reshape(frame.height, frame.width, channels)


def from_interleaved(samples: np.ndarray) -> av.VideoFrame:
    height, width, channels = np.atleast_3d(samples).shape
    frame = av.VideoFrame(width, height, _INTERLEAVED[samples.itemsize > 1][channels - 1])
    _samples(frame, 0, channels)[...] = samples.reshape(height, -1)
    return frame


def _samples(frame: av.VideoFrame, index: int, per_pixel: int) -> np.ndarray:
    plane = frame.planes[index]
    dtype = np.dtype("u1" if layout_of(frame.format.name).bits == 8 else ">u2" if frame.format.is_big_endian else "<u2")
    strides = (abs(plane.line_size), dtype.itemsize)
    rows = np.ndarray((plane.height, plane.width * per_pixel), dtype, memoryview(plane), strides=strides)
    return rows[::-1] if plane.line_size < 0 else rows


def _with_plain_rows(samples: np.ndarray) -> np.ndarray:
    """`samples` itself if OpenCV and swscale can work on it in place, or else a copy."""
    if samples.dtype.isnative and samples.strides[1] == samples.itemsize and samples.strides[0] > 0:
        return samples
    return samples.astype(samples.dtype.newbyteorder("="), order="C")


@lru_cache(maxsize=64)
def _scaler(thread: int, shape: tuple[int, ...], bits: int) -> VideoReformatter:
    """Setting a scaler up costs more than running it, and it serves one thread at a time."""
    return VideoReformatter()


def squeezed(samples: np.ndarray, bits: int, side: int) -> np.ndarray:
    """The component as a float32 square in its own levels: area means, or bilinear where it is enlarged."""
    samples = _with_plain_rows(samples)
    height, width = (min(side, length) for length in samples.shape)
    if (height, width) == samples.shape:
        small = samples.astype(np.float32)
    else:
        # swscale averages straight into 16 bits, several times faster than OpenCV does in floating point.
        aligned = samples if bits in (8, 16) else samples << (16 - bits)
        frame = av.VideoFrame.from_numpy_buffer(aligned, "gray" if bits == 8 else "gray16le")
        scaler = _scaler(threading.get_ident(), samples.shape, bits)
        means = scaler.reformat(frame, width, height, "gray16le", interpolation="AREA", threads=1)
        small = _samples(means, 0, 1) * np.float32(2.0 ** (bits - 16))
    return small if small.shape == (side, side) else cv2.resize(small, (side, side), interpolation=cv2.INTER_LINEAR)


def add_stretched(samples: np.ndarray, bits: int, change: np.ndarray) -> None:
    """Stretch `change` over the component and add it, rounding once."""
    height, width = samples.shape
    if height < change.shape[0] or width < change.shape[1]:
        size = (min(width, change.shape[1]), min(height, change.shape[0]))
        change = cv2.resize(change, size, interpolation=cv2.INTER_AREA)
    change = cv2.resize(change, (width, height), interpolation=cv2.INTER_LINEAR)

    plain = _with_plain_rows(samples)
    cv2.add(plain, change, dst=plain, dtype=cv2.CV_8U if bits == 8 else cv2.CV_16U)
    if bits not in (8, 16):
        np.minimum(plain, 2**bits - 1, out=plain)
    if plain is not samples:
        samples[...] = plain


def probe(samples: np.ndarray) -> np.ndarray:
    """The samples at points spread over the picture, the same points in every component."""
    return samples[_probe_points(samples.shape)].astype(np.float32)


@lru_cache(maxsize=64)
def _probe_points(shape: tuple[int, ...]) -> tuple[np.ndarray, ...]:
    return np.ix_(*((2 * np.arange(n) + 1) * side // (2 * n) for n, side in zip(PROBE_SHAPE, shape, strict=True)))
