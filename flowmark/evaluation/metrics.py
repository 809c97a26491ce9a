"""How visible and how costly a mark is. Every metric takes a clip's original frames and its marked ones.

A still is a clip of one frame. Levels are those of 8-bit samples. The costly metrics look at every `step`-th frame,
and at the first two, whose mark is stronger.
"""

import gc
import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import av
import av.filter
import cv2
import numpy as np

from flowmark.errors import InputError
from flowmark.evaluation.protocol import Frames
from flowmark.media.picture import BT709, shown_matrix
from flowmark.media.round_trip import EXACT_CONVERSION, round_trip
from flowmark.storage.scratch import scratch_folder

if TYPE_CHECKING:
    from torch import nn


SSIM_WINDOW, SSIM_SIGMA = 11, 1.5
LPIPS_CROP = 256
_OPENING_FRAMES = 2
BLOCK = 32
SMOOTH_DEVIATION = 2.0
LIMITED_LUMA_WEIGHTS = np.array([[0.299, 0.587, 0.114]]) * 219 / 255


@dataclass(frozen=True)
class Vmaf:
    score: float
    ratio: float
    """`score` over that of the source against itself, which is under 100 for clips with little motion."""


@dataclass(frozen=True)
class SmoothBlockRms:
    luma: float
    rgb: float


def psnr(original: Frames, marked: Frames) -> float:
    """In dB, from one mean squared error over every frame in unrounded RGB. Infinite for equal clips."""
    error = np.mean([_mean_square(_rgb(b) - _rgb(a)) for a, b in _pairs(original, marked)])
    return 10 * math.log10(255**2 / error) if error else math.inf


def ssim(original: Frames, marked: Frames, step: int = 36) -> float:
    """SSIM with the standard Gaussian window, averaged over R, G and B of every `step`-th frame."""
    pairs = _pairs(original, marked, smallest_side=SSIM_WINDOW)
    return _sampled_mean(lambda a, b: _ssim(_rgb(a), _rgb(b)), pairs, step)


def _ssim(a: np.ndarray, b: np.ndarray) -> float:
    def local_mean(values: np.ndarray) -> np.ndarray:
        edge = SSIM_WINDOW // 2
        return cv2.GaussianBlur(values, (SSIM_WINDOW, SSIM_WINDOW), SSIM_SIGMA)[edge:-edge, edge:-edge]

    # Written around the difference, which float32 holds precisely; the usual form subtracts nearly equal sums.
    mean_a, mean_b = local_mean(a), local_mean(b)
    squared_shift = np.square(mean_a - mean_b)
    squared_means = mean_a * mean_a + mean_b * mean_b
    difference_variance = local_mean(np.square(a - b)) - squared_shift
    variances = local_mean(a * a + b * b) - squared_means
    luminance = 1 - squared_shift / (squared_means + (0.01 * 255) ** 2)
    structure = 1 - difference_variance / (variances + (0.03 * 255) ** 2)
    return float((luminance * structure).mean(dtype=np.float64))


def lpips_distance(original: Frames, marked: Frames, step: int = 36) -> float:
    """LPIPS-VGG on the central 256x256 pixels, unscaled, of every `step`-th frame."""
    import torch

    def centre(frame: av.VideoFrame) -> torch.Tensor:
        top, left = (max(side - LPIPS_CROP, 0) // 2 for side in (frame.height, frame.width))
        return torch.from_numpy(_rgb(frame)[None, top : top + LPIPS_CROP, left : left + LPIPS_CROP] / 255).movedim(3, 1)

    pairs = _pairs(original, marked, smallest_side=16)
    return _sampled_mean(lambda a, b: _lpips()(centre(a), centre(b)).item(), pairs, step)


@cache
def _lpips() -> "nn.Module":
    from flowmark.model.lpips import load_lpips

    return load_lpips()


def vmaf(original: Frames, marked: Frames) -> Vmaf:
    """The mean VMAF of all frames, by libvmaf's default model."""
    score = _vmaf(_pairs(original, marked, smallest_side=64))
    return Vmaf(score, score / _vmaf(_pairs(original, original)))


def _vmaf(pairs: Sequence[tuple[av.VideoFrame, av.VideoFrame]]) -> float:
    with scratch_folder() as folder:
        log = folder / "vmaf.json"
        _run_libvmaf(pairs, log)
        gc.collect()  # The log is written when the filter graph is freed.
        return json.loads(log.read_text())["pooled_metrics"]["vmaf"]["mean"]


def _run_libvmaf(pairs: Sequence[tuple[av.VideoFrame, av.VideoFrame]], log: Path) -> None:
    graph = av.filter.Graph()
    scorer = graph.add("libvmaf", log_fmt="json", log_path=str(log))
    sink = graph.add("buffersink")
    scorer.link_to(sink)
    sources = []
    for frame, scorer_input in zip(pairs[0], (1, 0), strict=True):  # libvmaf takes the reference second.
        source = graph.add_buffer(width=frame.width, height=frame.height, format=frame.format, time_base=Fraction(1))
        in_order, planar = graph.add("setpts", "N"), graph.add("format", "yuv420p")
        graph.link_nodes(source, in_order, planar)
        planar.link_to(scorer, 0, scorer_input)
        sources.append(source)
    graph.configure()
    for pair in [*pairs, (None, None)]:
        for source, pushed in zip(sources, pair, strict=True):
            source.push(pushed)
        try:
            while True:
                sink.pull()
        except (av.BlockingIOError, av.EOFError):
            continue


def flicker(original: Frames, marked: Frames, step: int = 6) -> float:
    """The RMS change of the mark from every `step`-th frame to the next one, in RGB levels. Zero for a still."""
    pairs = _pairs(original, marked)
    changes = [
        _mean_square((_rgb(next_b) - _rgb(next_a)) - (_rgb(b) - _rgb(a)))
        for (a, b), (next_a, next_b) in zip(pairs[::step], pairs[1::step], strict=False)
    ]
    return math.sqrt(np.mean(changes)) if changes else 0.0


def smooth_block_rms(original: Frames, marked: Frames, step: int = 7) -> SmoothBlockRms | None:
    """The mark's RMS, in levels, that 90% of the smooth 32-pixel blocks of every `step`-th frame stay under.

    A block is smooth when its original luma has a standard deviation under 2 levels. None when no block is.
    """
    rms = np.concatenate([np.stack(list(_smooth_block_rms(a, b)), axis=1) for a, b in _pairs(original, marked)[::step]])
    return SmoothBlockRms(*np.percentile(rms, 90, axis=0).tolist()) if len(rms) else None


def _smooth_block_rms(original: av.VideoFrame, marked: av.VideoFrame) -> Iterator[np.ndarray]:
    smooth = _blocks(_luma(original)).std(axis=1) < SMOOTH_DEVIATION
    for levels in (_luma, _rgb):
        yield np.sqrt(np.square(_blocks(levels(marked) - levels(original))[smooth]).mean(axis=1))


def _blocks(picture: np.ndarray) -> np.ndarray:
    """One row of samples for each whole block."""
    rows, columns, channels = picture.shape[0] // BLOCK, picture.shape[1] // BLOCK, picture.shape[2]
    whole = picture[: rows * BLOCK, : columns * BLOCK].reshape(rows, BLOCK, columns, BLOCK * channels)
    return whole.swapaxes(1, 2).reshape(rows * columns, BLOCK * BLOCK * channels)


def bitrate_growth(original: Frames, marked: Frames) -> float:
    """How much larger the whole marked clip is in H.264 at CRF 23: 0.05 is 5%."""
    _pairs(original, marked)
    return round_trip(marked, "h264", 23).size_bytes / round_trip(original, "h264", 23).size_bytes - 1


def _pairs(original: Frames, marked: Frames, smallest_side: int = 1) -> list[tuple[av.VideoFrame, av.VideoFrame]]:
    if not original or len(original) != len(marked):
        raise InputError(f"Clips must be equally long and not empty; got {len(original)} and {len(marked)} frames.")
    sizes = {(frame.width, frame.height) for frame in (*original, *marked)}
    if len(sizes) > 1:
        raise InputError(f"Frames must be of one size, but have sizes {sorted(sizes)}.")
    width, height = sizes.pop()
    if min(width, height) < smallest_side:
        raise InputError(f"This metric needs {smallest_side} pixels a side or more, but frames are {width}x{height}.")
    return list(zip(original, marked, strict=True))


def _sampled_mean(
    metric: Callable[[av.VideoFrame, av.VideoFrame], float],
    pairs: Sequence[tuple[av.VideoFrame, av.VideoFrame]],
    step: int,
) -> float:
    """An estimate of the mean over all frames. Each sampled frame stands for those up to the next one."""
    chosen = [*range(min(_OPENING_FRAMES, len(pairs))), *range(_OPENING_FRAMES, len(pairs), step)]
    return float(np.average([metric(*pairs[n]) for n in chosen], weights=np.diff([*chosen, len(pairs)])))


def _mean_square(values: np.ndarray) -> float:
    return cv2.norm(values, cv2.NORM_L2SQR) / values.size


def _rgb(frame: av.VideoFrame) -> np.ndarray:
    """[H, W, 3] float32 levels, clipped to the gamut like a display's, but not rounded to 8 bits."""
    if not frame.format.is_rgb:
        pixel_format, per_level = "gbrp16le", 256  # swscale puts YUV's white at 255 * 256, not at 65535.
    elif frame.format.components[0].bits > 8:
        pixel_format, per_level = "rgb48le", 257
    else:
        pixel_format, per_level = "rgb24", 1
    matrix = "ITU709" if shown_matrix(frame) == BT709 else None
    samples = frame.to_ndarray(format=pixel_format, src_colorspace=matrix, interpolation=EXACT_CONVERSION, threads=1)
    return np.multiply(samples, 1 / per_level, dtype=np.float32)


def _luma(frame: av.VideoFrame) -> np.ndarray:
    """[H, W, 1] float32 levels: an 8-bit Y plane as it is, otherwise limited-range BT.601 luma above black."""
    first = frame.format.components[0]
    if frame.format.is_planar and first.is_luma and first.bits == 8:
        plane = np.frombuffer(memoryview(frame.planes[0]), np.uint8).reshape(frame.height, -1, 1)
        return plane[:, : frame.width].astype(np.float32)
    return cv2.transform(_rgb(frame), LIMITED_LUMA_WEIGHTS).reshape(frame.height, frame.width, 1)
