"""Bit accuracy and PSNR on the same clips: FlowMark against invisible-watermark's RivaGAN and dwtDctSvd."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import av
import imwatermark
import numpy as np
import onnxruntime
from imwatermark.rivaGan import RivaWatermark
from tables import print_header, print_row

from flowmark import Model
from flowmark.evaluation.metrics import psnr
from flowmark.evaluation.protocol import VIDEO, Frames, apply_all
from flowmark.evaluation.trial import Trial
from flowmark.format.payload import WORD_BITS
from flowmark.marking.marker import Marker
from flowmark.media.picture import Picture
from flowmark.media.round_trip import EXACT_CONVERSION

NAMES = ("clean", "h264 crf 23", "h264 crf 30", "h264 crf 40", "crop 0.71", "combined crf 30")
PEER_BITS = 32
# The frames that FlowMark's scan reads of a short clip.
_READ_STRIDE = 3
_PEERS_STRENGTH = 2.25  # Nearer to their PSNR.


def compare_robustness(videos: Sequence[Path], model: Model, frames: int, pixels: int) -> None:
    _load_rivagan()
    methods: dict[str, Callable[[Trial, Frames], list[float]]] = {
        f"FlowMark, {WORD_BITS} bits": partial(_flowmark, model, 1.0),
        f"FlowMark at strength {_PEERS_STRENGTH:g}": partial(_flowmark, model, _PEERS_STRENGTH),
        f"RivaGAN, {PEER_BITS} bits": partial(_peer, "rivaGan"),
        f"dwtDctSvd, {PEER_BITS} bits": partial(_peer, "dwtDctSvd"),
    }
    print_header(
        f"Bit accuracy on the first {frames} frames of each clip, scaled to {pixels:,} pixels for all three. All "
        "frames are marked and every third is read: the peers vote by majority, and FlowMark sums its evidence.",
        *("Clip", "Method", "PSNR", *NAMES),
    )
    rows: dict[str, list[list[float]]] = {name: [] for name in methods}
    for trial in map(Trial, videos):
        original = [_scaled(frame, pixels) for frame in trial.frames(frames)]
        for name, method in methods.items():
            rows[name].append(method(trial, original))
            _print(f"{trial.path.name}, {original[0].width}x{original[0].height}", name, rows[name][-1])
    for name in methods:
        _print(f"**Mean of {len(videos)}**", name, np.mean(rows[name], 0).tolist())


def _print(clip: str, method: str, figures: Sequence[float]) -> None:
    print_row(clip, method, f"{figures[0]:.1f}", *(f"{accuracy:.3f}" for accuracy in figures[1:]))


def _scaled(frame: av.VideoFrame, pixels: int) -> av.VideoFrame:
    scale = math.sqrt(pixels / (frame.width * frame.height))
    width, height = (2 * math.ceil(scale * side / 2) for side in (frame.width, frame.height))
    return frame.reformat(width, height, "yuv420p", interpolation="BICUBIC", threads=1)


def _figures(trial: Trial, original: Frames, marked: Frames, accuracy: Callable[[Frames], float]) -> list[float]:
    """PSNR, then the accuracy after each of NAMES."""
    distortions = [distortion for distortion in VIDEO if distortion.name in NAMES]
    found = {distortion.name: accuracy(frames) for distortion, frames in apply_all(distortions, marked, trial.seed)}
    return [psnr(original, marked), *(found[name] for name in NAMES)]


def _flowmark(model: Model, strength: float, trial: Trial, original: Frames) -> list[float]:
    marker, marked = Marker(model, trial.key, trial.id, strength), []
    for frame in original:
        copy = av.VideoFrame.from_ndarray(frame.to_ndarray().copy(), "yuv420p")
        copy.colorspace, copy.color_range = frame.colorspace, frame.color_range
        marker(Picture.from_frame(copy))
        marked.append(copy)
    return _figures(trial, original, marked, lambda frames: trial.read(frames, model, marker.word)["bit_accuracy"])


def _peer(method: str, trial: Trial, original: Frames) -> list[float]:
    bits = trial.key.bits("peer message", PEER_BITS)
    encoder, decoder = imwatermark.WatermarkEncoder(), imwatermark.WatermarkDecoder("bits", PEER_BITS)
    encoder.set_watermark("bits", bits)

    def accuracy(frames: Frames) -> float:
        votes = np.mean([decoder.decode(_bgr(frame).to_ndarray(), method) for frame in frames[::_READ_STRIDE]], 0)
        return float(np.mean(np.where(votes == 0.5, 0.5, (votes > 0.5) == bits)))

    # Their PSNR is taken against the BGR that they are given, so that the conversion is not held against them.
    given = [_bgr(frame) for frame in original]
    marked = [np.ascontiguousarray(encoder.encode(frame.to_ndarray(), method)) for frame in given]
    return _figures(trial, given, [av.VideoFrame.from_ndarray(bgr, "bgr24") for bgr in marked], accuracy)


def _bgr(frame: av.VideoFrame) -> av.VideoFrame:
    return frame.reformat(format="bgr24", interpolation=EXACT_CONVERSION, threads=1)


def _load_rivagan() -> None:
    """As its `loadModel` does, but on one thread."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    RivaWatermark.encoder, RivaWatermark.decoder = (
        onnxruntime.InferenceSession(Path(imwatermark.__file__).with_name(f"rivagan_{part}.onnx"), options)
        for part in ("encoder", "decoder")
    )
