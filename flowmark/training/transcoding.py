"""Stage 3's samples: a clip is marked by a recent snapshot of the embedder and goes through a real codec."""

from typing import cast

import numpy as np
import safetensors.torch
import torch

from flowmark.media import planes
from flowmark.media.round_trip import CodecName, round_trip
from flowmark.model.embedder import Embedder
from flowmark.training.clips import CLIP_FRAMES
from flowmark.training.distortions import drop_frames, window_average
from flowmark.training.marking import mark_clips, to_tensors
from flowmark.training.recipe import Recipe
from flowmark.training.samples import Sample, native_clip, random_message, windows

SNAPSHOT_STEP = "step"
_TEMPORAL_EDIT_SHARE = 0.2
_MILDEST_CRF = 18
_QUICK_PRESETS = {"h264": "medium", "h265": "superfast", "vp9": "8", "av1": "11"}


class Transcoder:
    def __init__(self, recipe: Recipe, stage_number: int = 3) -> None:
        self._recipe = recipe
        self._stage = recipe.stages[stage_number - 1]
        self._embedder = Embedder(recipe.model).eval()
        self._step = 0

    def load_snapshot(self, snapshot: bytes) -> None:
        tensors = safetensors.torch.load(snapshot)
        self._step = int(tensors.pop(SNAPSHOT_STEP))
        self._embedder.load_state_dict(tensors)

    def __call__(self, data: bytes, rng: np.random.Generator) -> Sample:
        """A sample with `sent`, the snapshot's residual, and `received`, what came out of the codec."""
        recipe, side = self._recipe, self._recipe.window
        clip_frames = native_clip(data, CLIP_FRAMES, recipe, rng)
        message = random_message(recipe, CLIP_FRAMES, rng)
        frames = windows(clip_frames, side)
        with torch.inference_mode():
            clip = to_tensors({name: values[None] for name, values in (message | {"frames": frames}).items()}, "cpu")
            sent = mark_clips(self._embedder, clip, hold=4 if recipe.model.keyed else 1).residual[0].numpy()
        for frame, residual in zip(clip_frames, sent, strict=True):
            for plane, change in zip(planes.components(frame), residual, strict=True):
                planes.add_stretched(plane, 8, change)

        codec, crf = self._draw_codec(rng)
        decoded = round_trip(clip_frames, codec, crf, preset=_QUICK_PRESETS[codec]).frames
        received = self._edit_in_time(windows(decoded, side), codec, rng)

        # Twice the frames that a step uses, so that a reused sample is not quite the same twice.
        kept = np.sort(rng.permutation(CLIP_FRAMES)[: 2 * self._stage.frames])
        per_frame = {"frames": frames, "sent": sent, "received": received}
        per_frame |= {name: message[name] for name in ("signs", "index_tiles") if name in message}
        return message | {n: values[kept] for n, values in per_frame.items()} | {"snapshot_step": np.array(self._step)}

    def _draw_codec(self, rng: np.random.Generator) -> tuple[CodecName, float]:
        odds = np.array([frequency for _, frequency, _, _ in self._stage.codecs])
        name, _, lowest, highest = self._stage.codecs[rng.choice(len(odds), p=odds / odds.sum())]
        crf = _MILDEST_CRF + self._stage.severity(self._step) * (rng.uniform(lowest, highest) - _MILDEST_CRF)
        return cast(CodecName, name), crf

    def _edit_in_time(self, frames: np.ndarray, codec: CodecName, rng: np.random.Generator) -> np.ndarray:
        severity = self._stage.severity(self._step)
        if rng.random() >= _TEMPORAL_EDIT_SHARE:
            return frames
        if codec == "vp9":
            return np.tensordot(window_average(len(frames), severity, rng), frames, 1)
        return frames[drop_frames(len(frames), severity, rng)] if codec == "h264" else frames
