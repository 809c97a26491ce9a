"""The robustness protocol: VideoSeal's, which the paper follows, and an `extra` family of everyday edits.

Everything works at the frames' own size, on the picture as stored, so turn frames upright first. Colour edits and the
blur follow torchvision's definitions, in 8 bits.
"""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import av
import cv2
import numpy as np
from av.video.reformatter import VideoReformatter
from numpy.random import Generator

from flowmark.media.round_trip import EXACT_CONVERSION, CodecName, round_trip

Frames = list[av.VideoFrame]
RgbEdit = Callable[[np.ndarray, Generator], np.ndarray]
"""Makes a new [H, W, 3] uint8 RGB picture from another. Every frame of a clip gets a generator in the same state."""

GREY_WEIGHTS = np.array([0.299, 0.587, 0.114])
LEVELS = np.arange(256)
X264_MAX_CRF = 51


@dataclass(frozen=True)
class Transcode:
    """A video codec. A rung of a platform's ladder also limits the picture's short side and the bitrate."""

    codec: CodecName
    crf: int
    short_side: int | None = None
    bitrate: int | None = None

    def __call__(self, frames: Frames) -> Frames:
        size = frames[0].width, frames[0].height
        if self.short_side and self.short_side < min(size):
            width, height = (2 * round(side * self.short_side / min(size) / 2) for side in size)
            reformatter = VideoReformatter()
            frames = [reformatter.reformat(f, width, height, interpolation="BICUBIC", threads=1) for f in frames]
        return round_trip(frames, self.codec, self.crf, bitrate=self.bitrate).frames


@dataclass(frozen=True)
class JpegCompression:
    quality: int

    def __call__(self, frames: Frames) -> Frames:
        return [av.VideoFrame.from_ndarray(self._compress(rgb)) for rgb in _pictures(frames)]

    def _compress(self, rgb: np.ndarray) -> np.ndarray:
        _, data = cv2.imencode(".jpg", cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR), [cv2.IMWRITE_JPEG_QUALITY, self.quality])
        return np.asarray(cv2.imdecode(data, cv2.IMREAD_COLOR_RGB))


@dataclass(frozen=True)
class Distortion:
    """A compression, then edits of the picture. Either may be absent."""

    name: str
    family: str
    compression: Transcode | JpegCompression | None = None
    edits: tuple[RgbEdit, ...] = ()

    def apply(self, frames: Frames, rng: Generator) -> Frames:
        """The distorted clip, in any pixel format. `frames` is left as it was."""
        frames = self.compression(frames) if self.compression else list(frames)
        return _edited(_pictures(frames), self.edits, rng) if self.edits else frames


def apply_all(distortions: Sequence[Distortion], frames: Frames, seed: int) -> Iterator[tuple[Distortion, Frames]]:
    """Each distortion with its result, grouped so that every compression and conversion to RGB runs only once.

    Random draws depend on the seed and the distortion's name alone, so a subset sees the same ones as the whole.
    """
    for compression in dict.fromkeys(distortion.compression for distortion in distortions):
        compressed = compression(frames) if compression else list(frames)
        pictures: list[np.ndarray] = []
        for distortion in distortions:
            if distortion.compression != compression:
                continue
            if distortion.edits:
                pictures = pictures or list(_pictures(compressed))
                rng = np.random.default_rng([seed, zlib.crc32(distortion.name.encode())])
                yield distortion, _edited(pictures, distortion.edits, rng)
            else:
                yield distortion, compressed


def _pictures(frames: Frames) -> Iterator[np.ndarray]:
    reformatter = VideoReformatter()
    for frame in frames:
        yield reformatter.reformat(frame, format="rgb24", interpolation=EXACT_CONVERSION, threads=1).to_ndarray()


def _edited(pictures: Iterable[np.ndarray], edits: Sequence[RgbEdit], rng: Generator) -> Frames:
    seed = rng.integers(2**63)
    frames = []
    for rgb in pictures:
        same_draws = np.random.default_rng(seed)
        for edit in edits:
            rgb = edit(rgb, same_draws)
        frames.append(av.VideoFrame.from_ndarray(np.ascontiguousarray(rgb)))
    return frames


def _map_levels(rgb: np.ndarray, table: np.ndarray) -> np.ndarray:
    return cv2.LUT(rgb, table.round().clip(0, 255).astype(np.uint8))


def brightness(factor: float, rgb: np.ndarray, rng: Generator) -> np.ndarray:
    return _map_levels(rgb, factor * LEVELS)


def contrast(factor: float, rgb: np.ndarray, rng: Generator) -> np.ndarray:
    mean_grey = GREY_WEIGHTS @ np.array(cv2.mean(rgb))[:3]
    return _map_levels(rgb, factor * LEVELS + (1 - factor) * mean_grey)


def saturation(factor: float, rgb: np.ndarray, rng: Generator) -> np.ndarray:
    return cv2.transform(rgb, factor * np.eye(3) + (1 - factor) * GREY_WEIGHTS)


def hue(turns: float, rgb: np.ndarray, rng: Generator) -> np.ndarray:
    hsv = cv2.cvtColor(rgb.astype(np.float32), cv2.COLOR_RGB2HSV)  # An 8-bit hue would add errors of several levels.
    degrees = hsv[..., 0] + 360 * turns
    hsv[..., 0] = degrees - 360 * np.floor(degrees / 360)
    return cv2.convertScaleAbs(cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB))


def blur(kernel: int, rgb: np.ndarray, rng: Generator) -> np.ndarray:
    return cv2.GaussianBlur(rgb, (kernel, kernel), 0.15 * kernel + 0.35)


def median(kernel: int, rgb: np.ndarray, rng: Generator) -> np.ndarray:
    return cv2.medianBlur(rgb, kernel)


def flip(rgb: np.ndarray, rng: Generator) -> np.ndarray:
    return cv2.flip(rgb, 1)


def rotate(degrees: float, rgb: np.ndarray, rng: Generator) -> np.ndarray:
    """Anticlockwise, filling with black. Only a right angle changes the canvas."""
    if degrees == 90:
        return cv2.rotate(rgb, cv2.ROTATE_90_COUNTERCLOCKWISE)
    height, width = rgb.shape[:2]
    matrix = cv2.getRotationMatrix2D(((width - 1) / 2, (height - 1) / 2), degrees, 1)
    return cv2.warpAffine(rgb, matrix, (width, height))


def resize(edge_ratio: float, rgb: np.ndarray, rng: Generator) -> np.ndarray:
    height, width = (round(side * edge_ratio) for side in rgb.shape[:2])
    return cv2.resize(rgb, (width, height), interpolation=cv2.INTER_AREA)


def crop(edge_ratio: float, rgb: np.ndarray, rng: Generator) -> np.ndarray:
    height, width = (round(side * edge_ratio) for side in rgb.shape[:2])
    top, left = rng.integers(rgb.shape[0] - height + 1), rng.integers(rgb.shape[1] - width + 1)
    return rgb[top : top + height, left : left + width]


def perspective(scale: float, rgb: np.ndarray, rng: Generator) -> np.ndarray:
    """Move each corner inward by up to `scale` times half a side, filling with black."""
    height, width = rgb.shape[:2]
    unit_corners = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])
    moved = np.abs(unit_corners - rng.uniform(0, scale / 2, (4, 2)))
    before, after = ((corners * (width - 1, height - 1)).astype(np.float32) for corners in (unit_corners, moved))
    return cv2.warpPerspective(rgb, cv2.getPerspectiveTransform(before, after), (width, height))


def letterbox(rgb: np.ndarray, rng: Generator) -> np.ndarray:
    """Black bars along both long sides, as thick as those that make 16:9 into 4:3."""
    height, width = rgb.shape[:2]
    above, beside = (height // 6, 0) if width >= height else (0, width // 6)
    return cv2.copyMakeBorder(rgb, above, above, beside, beside, cv2.BORDER_CONSTANT, value=(0, 0, 0))


def square_crop(rgb: np.ndarray, rng: Generator) -> np.ndarray:
    side = min(rgb.shape[:2])
    top, left = (rgb.shape[0] - side) // 2, (rgb.shape[1] - side) // 2
    return rgb[top : top + side, left : left + side]


def logo_and_captions(rgb: np.ndarray, rng: Generator) -> np.ndarray:
    """An opaque disc in the top right corner, and two lines of text on a black box near the bottom."""
    height, width = rgb.shape[:2]
    covered = rgb.copy()
    radius = min(height, width) // 10
    cv2.circle(covered, (width - 3 * radius // 2, 3 * radius // 2), radius, (220, 30, 30), cv2.FILLED, cv2.LINE_AA)
    covered[height * 78 // 100 : height * 94 // 100, width // 10 : width - width // 10] = 0
    font_scale = min(height / 520, width / 800)
    for line, baseline in (("Somebody added these captions", 0.845), ("after the video had been marked.", 0.915)):
        (line_width, _), _ = cv2.getTextSize(line, cv2.FONT_HERSHEY_SIMPLEX, font_scale, 2)
        origin = ((width - line_width) // 2, round(height * baseline))
        cv2.putText(covered, line, origin, cv2.FONT_HERSHEY_SIMPLEX, font_scale, (255, 255, 255), 2, cv2.LINE_AA)
    return covered


def _sweep(family: str, edit: Callable[..., np.ndarray], *strengths: float) -> list[Distortion]:
    return [Distortion(f"{edit.__name__} {s:g}", family, edits=(partial(edit, s),)) for s in strengths]


def _transcodes(family: str, codec: CodecName, *crfs: int) -> list[Distortion]:
    return [Distortion(f"{codec} crf {crf}", family, Transcode(codec, min(crf, X264_MAX_CRF))) for crf in crfs]


def _jpegs(*qualities: int) -> list[Distortion]:
    return [Distortion(f"jpeg {quality}", "compression", JpegCompression(quality)) for quality in qualities]


def _ladder(platform: str, *rungs: Transcode) -> list[Distortion]:
    """Our guess at a platform's settings, which are not published."""
    return [Distortion(f"{platform} imitation {rung.short_side}p {rung.codec}", "extra", rung) for rung in rungs]


def _named(distortions: Sequence[Distortion], *names: str) -> tuple[Distortion, ...]:
    by_name = {distortion.name: distortion for distortion in distortions}
    return tuple(by_name[name] for name in names)


_CLEAN = Distortion("clean", "clean")
_FLIP = Distortion("flip", "geometric", edits=(flip,))
_CROP_AND_DARKEN = (partial(crop, 0.71), partial(brightness, 0.5))
_EVERYDAY_EDITS = (
    Distortion("letterbox", "extra", edits=(letterbox,)),
    Distortion("square crop", "extra", edits=(square_crop,)),
    Distortion("logo and captions", "extra", edits=(logo_and_captions,)),
    Distortion("greyscale", "extra", edits=(partial(saturation, 0),)),
)

VIDEO = (
    _CLEAN,
    *_sweep("valuemetric", brightness, 0.5, 1.5),
    *_sweep("valuemetric", contrast, 0.5, 1.5),
    *_sweep("valuemetric", saturation, 0.5, 1.5),
    *_sweep("valuemetric", hue, 0.25),
    *_sweep("valuemetric", blur, 9),
    *_sweep("valuemetric", median, 9),
    _FLIP,
    *_sweep("geometric", rotate, 10, 90),
    *_sweep("geometric", resize, 0.55, 0.71),
    *_sweep("geometric", crop, 0.55, 0.71),
    *_sweep("geometric", perspective, 0.5),
    *_jpegs(40),
    *_transcodes("compression", "h264", 30, 40, 50, 60),
    *_transcodes("compression", "h264rgb", 30, 40, 50, 60),
    *_transcodes("compression", "h265", 30, 40, 50),
    *(Distortion(f"combined crf {crf}", "combined", Transcode("h264", crf), _CROP_AND_DARKEN) for crf in (30, 40, 50)),
    *_transcodes("extra", "h264", 23),
    *_transcodes("extra", "vp9", 35),
    *_transcodes("extra", "av1", 35),
    *_EVERYDAY_EDITS,
    *_ladder(
        "youtube",
        Transcode("vp9", 32, 720, 1_500_000),
        Transcode("av1", 35, 480, 600_000),
        Transcode("h264", 26, 360, 600_000),
    ),
    *_ladder("facebook", Transcode("h264", 27, 720, 2_000_000), Transcode("h264", 30, 360, 400_000)),
)

_FACTORS = (0.1, 0.25, 0.5, 0.75, 1, 1.25, 1.5, 1.75, 2)
_KERNELS = (3, 5, 9, 13, 17)
_EDGE_RATIOS = (0.32, 0.45, 0.55, 0.63, 0.71, 0.77, 0.84, 0.89, 0.95, 1)

STILLS = (
    _CLEAN,
    *_sweep("valuemetric", brightness, *_FACTORS),
    *_sweep("valuemetric", contrast, *_FACTORS),
    *_sweep("valuemetric", hue, *(tenths / 10 for tenths in range(-4, 6))),
    *_sweep("valuemetric", blur, *_KERNELS),
    *_sweep("valuemetric", median, *_KERNELS),
    _FLIP,
    *_sweep("geometric", rotate, 5, 10, 30, 45, 90),
    *_sweep("geometric", resize, *_EDGE_RATIOS),
    *_sweep("geometric", crop, *_EDGE_RATIOS),
    *_sweep("geometric", perspective, *(tenths / 10 for tenths in range(1, 9))),
    *_jpegs(40, 50, 60, 70, 80, 90),
    *(
        Distortion(f"combined jpeg {quality}", "combined", JpegCompression(quality), _CROP_AND_DARKEN)
        for quality in (40, 60, 80)
    ),
    *_EVERYDAY_EDITS,
)

_QUICK_EDITS = ("clean", "brightness 1.5", "blur 9", "rotate 10", "crop 0.55", "perspective 0.5")
QUICK_VIDEO = _named(VIDEO, *_QUICK_EDITS, "h264 crf 23", "h264 crf 30", "h264 crf 40", "combined crf 30")
QUICK_STILLS = _named(STILLS, *_QUICK_EDITS, "jpeg 40", "combined jpeg 40")
