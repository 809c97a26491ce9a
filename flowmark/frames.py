"""Marking and reading frames that are already in memory, as arrays or tensors."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import av
import numpy as np

from flowmark.comparing.original import SequentialOriginal
from flowmark.detection import Detection, scan_pictures, traced, with_trace
from flowmark.errors import InputError
from flowmark.format.payload import parse_id
from flowmark.keys import KeySource, resolve_key
from flowmark.ledger import LedgerSource
from flowmark.marking.marker import Marker, check_strength
from flowmark.media import planes
from flowmark.media.picture import Picture
from flowmark.model.runtime import ModelSource, load_model
from flowmark.reading.identify import Identifier
from flowmark.reading.search import Expected, Known, Search
from flowmark.tracing.inquiry import suspects_of, unmatched_note
from flowmark.tracing.trace import trace
from flowmark.verification import Verification, verify_pictures

Frames = Any
"""An RGB array or tensor: [T, H, W, 3] or [T, 3, H, W], or a still without T; uint8, or float in 0..1."""
_FRAMES_PER_SECOND = 24


class Watermarker:
    """`embed`, `detect` and `verify` for frames. Nothing is encoded, so nothing is read back."""

    def __init__(self, key: KeySource = None, model: ModelSource = None) -> None:
        self._key, self._model = resolve_key(key), load_model(model)

    def embed(self, frames: Frames, id: str, *, strength: float = 1.0, first_index: int = 0) -> Frames:
        """A marked copy, of the same type and layout. For a video in chunks, give each one's `first_index`."""
        check_strength(strength)
        array = _as_array(frames)
        marked = np.empty_like(array)
        marker = Marker(self._model, self._key, parse_id(id), strength, still=array.ndim == 3, first_index=first_index)
        for picture, target in zip(_pictures(array), _channels_first(marked), strict=True):
            marker(picture)
            samples = np.stack(planes.components(picture.frame))
            target[...] = samples if array.dtype == np.uint8 else samples / 65535
        return marked if isinstance(frames, np.ndarray) else frames.new_tensor(marked)

    def detect(
        self,
        frames: Frames,
        *,
        original: Frames | None = None,
        expect: Expected = None,
        known: Known = (),
        ledger: LedgerSource = None,
    ) -> Detection:
        """Against the `original`'s frames, every ID that is expected, `known` or in the ledger is tried."""
        search, array = Search.of(self._key, expect, known, ledger), _as_array(frames)
        detection = scan_pictures(_pictures(array), self._model, Identifier(search))
        if original is not None:
            theirs, read = list(_pictures(_as_array(original))), [each.id for each in traced(detection, search).marks]
            suspects = suspects_of(search, self._key, search.ledgers.issued(self._key), read)
            result = trace(_pictures(array), SequentialOriginal(lambda: theirs), [suspects])
            detection = with_trace(detection, [result], search)
            if not result.is_aligned:
                detection = replace(detection, undetermined=True, notes=(unmatched_note("the original"),))
        return traced(detection, search)

    def verify(
        self,
        frames: Frames,
        *,
        original: Frames | None = None,
        expect: Expected = None,
        original_frames: int | None = None,
    ) -> Verification:
        """Only against the `original`'s frames can the verdict be intact. Times assume 24 frames a second."""
        pictures = _pictures(_as_array(frames))
        theirs = None if original is None else list(_pictures(_as_array(original)))
        return verify_pictures(pictures, self._model, self._key, expect, original_frames, theirs)


def _as_array(frames: Frames) -> np.ndarray:
    if hasattr(frames, "detach"):
        frames = (frames.float() if frames.is_floating_point() else frames).detach().cpu().numpy()
    if not isinstance(frames, np.ndarray):
        raise InputError(f"Frames must be a numpy array or a torch tensor, not a {type(frames).__name__}.")
    if frames.ndim not in (3, 4) or not frames.size or 3 not in (frames.shape[-1], frames.shape[-3]):
        raise InputError(f"Frames must be RGB of shape [T, H, W, 3] or [T, 3, H, W], not {list(frames.shape)}.")
    if frames.dtype != np.uint8 and not (frames.dtype.kind == "f" and frames.min() >= -0.01 and frames.max() <= 1.01):
        raise InputError(f"Frames must be uint8, or floats from 0 to 1, not {frames.dtype} up to {frames.max()}.")
    return frames


def _channels_first(array: np.ndarray) -> np.ndarray:
    """A view [T, 3, H, W]."""
    clip = array[None] if array.ndim == 3 else array
    return np.moveaxis(clip, 3, 1) if clip.shape[3] == 3 else clip


def _pictures(array: np.ndarray) -> Iterator[Picture]:
    for position, rgb in enumerate(_channels_first(array)):
        is_bytes = array.dtype == np.uint8
        frame = av.VideoFrame(rgb.shape[2], rgb.shape[1], "gbrp" if is_bytes else "gbrp16le")
        for target, channel in zip(planes.components(frame), rgb, strict=True):
            target[...] = channel if is_bytes else np.rint(channel.astype(np.float32).clip(0, 1) * 65535)
        yield Picture(frame, position / _FRAMES_PER_SECOND)
