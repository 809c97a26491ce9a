"""Stage 3's samples, in three steps: decode a clip, mark it with a snapshot of the embedder, put it through a codec.

Only the second step needs the networks, and it sees only grids, so it can run in another process, on a GPU.
"""

from contextlib import nullcontext
from typing import cast

import av
import numpy as np
import safetensors.torch
import torch
from av.video.reformatter import VideoReformatter

from flowmark.media import planes
from flowmark.media.round_trip import CodecName, round_trip
from flowmark.model.blocks import half_precision
from flowmark.model.embedder import Embedder
from flowmark.training.distortions import drop_frames, window_average
from flowmark.training.marking import mark_clips, to_tensors
from flowmark.training.recipe import Recipe, Stage
from flowmark.training.samples import PER_FRAME, Sample, native_clip, sample_of, windows

SNAPSHOT_STEP = "step"
_TEMPORAL_EDIT_SHARE = 0.2
_MILDEST_CRF = 18
_HELD_FRAMES = 4
_PLATFORM_SCALES = (0.35, 0.8)
_PLATFORM_CRF_CUT = 6


def decode(data: bytes, recipe: Recipe, rng: np.random.Generator) -> tuple[list[av.VideoFrame], Sample]:
    """A row's frames as the codec will get them, and the same as grids with a random message."""
    clip = native_clip(data, recipe.coded_frames, recipe, rng)
    return clip, sample_of(clip, recipe, rng)


class SnapshotEmbedder:
    """The embedder as it was at a recent step."""

    def __init__(self, recipe: Recipe, device: str = "cpu") -> None:
        self._device = torch.device(device)
        self._embedder = Embedder(recipe.model).eval().to(device)
        self.step = -1

    def load(self, snapshot: bytes) -> None:
        tensors = safetensors.torch.load(snapshot)
        self.step = int(tensors.pop(SNAPSHOT_STEP))
        self._embedder.load_state_dict(tensors)

    def mark(self, sample: Sample) -> Sample:
        """What marking adds to a sample: `sent`, the residual, and `snapshot_step`."""
        with torch.inference_mode(), half_precision(self._device) if self._device.type == "cuda" else nullcontext():
            batch = to_tensors({name: values[None] for name, values in sample.items()}, self._device)
            sent = mark_clips(self._embedder, batch, hold=_HELD_FRAMES).residual[0]
        return {"sent": sent.float().cpu().numpy(), "snapshot_step": np.array(self.step)}


def transcode(clip: list[av.VideoFrame], marked: Sample, stage: Stage, rng: np.random.Generator) -> Sample:
    """Add the residual to `clip`, in place. The sample gains `received`, which is what came out of the codec."""
    for frame, residual in zip(clip, marked["sent"], strict=True):
        for plane, change in zip(planes.components(frame), residual, strict=True):
            planes.add_stretched(plane, 8, change)

    severity = stage.severity(int(marked["snapshot_step"]))
    codec, crf = _draw_codec(stage, severity, rng)
    if rng.random() < stage.platform_share * severity:
        clip, crf = _as_a_platform_gets_it(clip, rng), max(crf - _PLATFORM_CRF_CUT, _MILDEST_CRF)
    decoded = round_trip(clip, codec, crf, preset=stage.codec_preset(codec)).frames
    received = _edit_in_time(windows(decoded, marked["frames"].shape[-1]), codec, severity, rng)

    # Twice the frames that a step uses, so that a reused sample is not quite the same twice.
    # The keyframe is one of them: under heavy compression it holds nearly all that is left.
    kept = np.sort(np.append(0, 1 + rng.permutation(len(clip) - 1))[: 2 * stage.frames])
    sample = marked | {"received": received}
    return {name: values[kept] if name in PER_FRAME else values for name, values in sample.items()}


class Transcoder:
    """All three steps in this process."""

    def __init__(self, recipe: Recipe, stage_number: int = 3) -> None:
        self._recipe, self._stage = recipe, recipe.stages[stage_number - 1]
        self._embedder = SnapshotEmbedder(recipe)
        self.load_snapshot = self._embedder.load

    def __call__(self, data: bytes, rng: np.random.Generator) -> Sample:
        clip, sample = decode(data, self._recipe, rng)
        return transcode(clip, sample | self._embedder.mark(sample), self._stage, rng)


def _as_a_platform_gets_it(clip: list[av.VideoFrame], rng: np.random.Generator) -> list[av.VideoFrame]:
    """Encoded as `embed` would, and scaled down to a rung of a ladder."""
    scale, reformatter = rng.uniform(*_PLATFORM_SCALES), VideoReformatter()
    width, height = (max(2 * round(side * scale / 2), 16) for side in (clip[0].width, clip[0].height))
    released = round_trip(clip, "h264", _MILDEST_CRF, preset="veryfast").frames
    return [reformatter.reformat(frame, width, height, interpolation="BICUBIC", threads=1) for frame in released]


def _draw_codec(stage: Stage, severity: float, rng: np.random.Generator) -> tuple[CodecName, float]:
    odds = np.array([frequency for _, frequency, _, _ in stage.codecs])
    name, _, lowest, highest = stage.codecs[rng.choice(len(odds), p=odds / odds.sum())]
    return cast(CodecName, name), _MILDEST_CRF + severity * (rng.uniform(lowest, highest) - _MILDEST_CRF)


def _edit_in_time(frames: np.ndarray, codec: CodecName, severity: float, rng: np.random.Generator) -> np.ndarray:
    if rng.random() >= _TEMPORAL_EDIT_SHARE:
        return frames
    if codec == "vp9":
        return np.tensordot(window_average(len(frames), severity, rng), frames, 1)
    return frames[drop_frames(len(frames), severity, rng)] if codec == "h264" else frames
