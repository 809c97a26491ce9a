"""One file through the protocol, or through chosen families of it."""

from collections.abc import Collection
from copy import copy
from functools import lru_cache, partial

import numpy as np

from flowmark.detection import detect_pictures
from flowmark.evaluation import FAMILIES, Figures, metrics, temporal
from flowmark.evaluation.copies import QUICK_ROUTES, ROUTES, SHORTEST_CLIP, Release
from flowmark.evaluation.masks import mask_figures
from flowmark.evaluation.protocol import QUICK_STILLS, QUICK_VIDEO, STILLS, VIDEO, Frames, apply_all
from flowmark.evaluation.scoring import score_route
from flowmark.evaluation.trial import PROTOCOL_FRAMES, Trial
from flowmark.format.carriers import GRID
from flowmark.media.picture import Picture
from flowmark.media.reader import is_still
from flowmark.model.runtime import Decoded, Model
from flowmark.schemes import scheme_of
from flowmark.verification import verify_pictures

_CONFIRMED_AFTER = ("h264 crf 40", "combined crf 30")


def measure(
    trial: Trial, model: Model, *, quick: bool = False, strength: float = 1.0, families: Collection[str] = FAMILIES
) -> Figures:
    """A file's quality figures, and a row for each distortion, copy and edit in time."""
    still = is_still(trial.path)
    distortions = (QUICK_STILLS if quick else STILLS) if still else (QUICK_VIDEO if quick else VIDEO)
    original, (marked, marker) = trial.frames(), trial.marked(model, strength)
    result: Figures = {"kind": "stills" if still else "videos", "quality": {}, "copies": [], "temporal": []}
    result["distortions"] = [
        {"distortion": distortion.name, "family": distortion.family}
        | trial.read(frames, model, marker.word, confirm=distortion.name in _CONFIRMED_AFTER)
        for distortion, frames in apply_all([d for d in distortions if d.family in families], marked, trial.seed)
    ]
    if "clean" in families:
        result["false_alarm"] = detect_pictures(map(Picture.from_frame, original), model, trial.key).found
    if "quality" in families:
        reader = scheme_of(model.config).reader(model, [trial.key])
        masks = mask_figures(original, marked, reader, marker.word, trial.generator("evaluation masks"))
        result["quality"] = quality(original, marked, still=still, quick=quick) | masks
    if "temporal" in families and not quick and len(marked) >= temporal.SHORTEST_CLIP:
        result["temporal"] = measure_temporal(trial, model, original, marked)
    if len(marked) >= SHORTEST_CLIP:
        release, routes = Release(trial, model, strength), QUICK_ROUTES if quick else ROUTES
        result["copies"] = [score_route(route, release) for route in routes if route.family in families]
    return result


def measure_temporal(trial: Trial, model: Model, original: Frames, marked: Frames) -> list[Figures]:
    verify = partial(verify_pictures, model=_remembering(model), key=trial.key)
    return list(temporal.run_cases(original, marked, verify, trial.generator("evaluation edits")))


def quality(original: Frames, marked: Frames, *, still: bool, quick: bool) -> Figures:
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


def _remembering(model: Model) -> Model:
    """Most edits in time only rearrange the same frames, which the decoder need not see again."""

    @lru_cache(2 * PROTOCOL_FRAMES)
    def decode_one(grid: bytes) -> Decoded:
        return model.decode(np.frombuffer(grid, np.float32).reshape(1, 3, GRID, GRID))

    def decode(grids: np.ndarray) -> Decoded:
        return Decoded(*map(np.concatenate, zip(*(decode_one(grid.tobytes()) for grid in grids), strict=True)))

    twin = copy(model)
    vars(twin)["decode"] = decode
    return twin
