"""One file through the protocol: marked by `embed`'s marker, read by `detect`'s scan, which is told nothing."""

from functools import partial

import av
import numpy as np

from flowmark.detection import detect_pictures
from flowmark.evaluation import Figures, metrics, temporal
from flowmark.evaluation.protocol import QUICK_STILLS, QUICK_VIDEO, STILLS, VIDEO, Frames, apply_all
from flowmark.evaluation.trial import Trial
from flowmark.media.picture import Picture
from flowmark.media.reader import is_still
from flowmark.model.runtime import Model
from flowmark.schemes import scheme_of
from flowmark.verification import verify_pictures

_CONFIRMED_AFTER = ("h264 crf 40", "combined crf 30")


def measure(
    trial: Trial,
    model: Model,
    *,
    quick: bool = False,
    strength: float = 1.0,
) -> Figures:
    """A file's quality figures, and a row for each distortion."""
    still = is_still(trial.path)
    distortions = (QUICK_STILLS if quick else STILLS) if still else (QUICK_VIDEO if quick else VIDEO)
    original, (marked, marker) = trial.frames(), trial.marked(model, strength)
    rows = [
        {"distortion": distortion.name, "family": distortion.family}
        | trial.read(frames, model, marker.word, confirm=distortion.name in _CONFIRMED_AFTER)
        for distortion, frames in apply_all(distortions, marked, trial.seed)
    ]
    quality = _quality(original, marked, still=still, quick=quick)
    quality["mask_accuracy"] = mask_accuracy(trial, original[0], marked[0], model, marker.word)
    false_alarm = detect_pictures(map(Picture.from_frame, original), model, trial.key).found
    result = {"kind": "stills" if still else "videos", "quality": quality, "false_alarm": false_alarm}
    edits = [] if quick or len(marked) < temporal.SHORTEST_CLIP else measure_temporal(trial, model, original, marked)
    return result | {"distortions": rows, "temporal": edits}


def measure_temporal(trial: Trial, model: Model, original: Frames, marked: Frames) -> list[Figures]:
    rng = np.random.default_rng(list(trial.key.stream("evaluation edits", 8)))
    return list(temporal.run_cases(original, marked, partial(verify_pictures, model=model, key=trial.key), rng))


def _quality(original: Frames, marked: Frames, *, still: bool, quick: bool) -> Figures:
    figures: Figures = {"psnr": metrics.psnr(original, marked), "ssim": metrics.ssim(original, marked)}
    if smooth := metrics.smooth_block_rms(original, marked):
        figures |= {"smooth_rms": smooth.rgb, "smooth_luma_rms": smooth.luma}
    if len(original) > 1:
        figures["flicker"] = metrics.flicker(original, marked)
    if not quick:
        figures["lpips"] = metrics.lpips_distance(original, marked)
    if not quick and not still and min(original[0].width, original[0].height) >= 64:
        vmaf = metrics.vmaf(original, marked)
        figures |= {"vmaf": vmaf.score, "vmaf_ratio": vmaf.ratio}
        figures["bitrate_growth"] = metrics.bitrate_growth(original, marked)
    return figures


def mask_accuracy(
    trial: Trial, original: av.VideoFrame, marked: av.VideoFrame, model: Model, word: np.ndarray
) -> float:
    before, after = (Picture.from_frame(frame).grid()[None] for frame in (original, marked))
    predicted = model.embed(before, scheme_of(model.config).message(trial.key, word)[None]).mask
    return float(np.mean((model.decode(after).mask > 0.5) == (predicted > 0.5)))
