"""One file under one key and ID: marked by `embed`'s marker, and read by `detect`'s scan, which is told nothing."""

import hashlib
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import av
import numpy as np

from flowmark.detection import Detection, detect_pictures
from flowmark.evaluation import Figures
from flowmark.evaluation.protocol import Frames
from flowmark.format.payload import word_text
from flowmark.keys import Key
from flowmark.marking.marker import Marker
from flowmark.media.orientation import Orientation
from flowmark.media.picture import Picture
from flowmark.media.reader import is_still, read_pictures
from flowmark.model.runtime import Model

PROTOCOL_FRAMES = 72


@dataclass(frozen=True)
class Trial:
    """A file's key and ID. They follow from its name and the seed, so that runs can be compared."""

    path: Path
    seed: int = 0

    @property
    def key(self) -> Key:
        return Key(hashlib.sha256(f"{self.seed}/{self.path.name}".encode()).digest())

    @property
    def id(self) -> str:
        return self.key.stream("evaluation id", 8).hex()

    def generator(self, purpose: str) -> np.random.Generator:
        return np.random.default_rng(list(self.key.stream(purpose, 8)))

    def pictures(self, count: int = PROTOCOL_FRAMES) -> Iterator[Picture]:
        """The first ones, with their frames turned upright."""
        still = is_still(self.path)
        with closing(read_pictures(self.path)) as pictures:
            for picture in islice(pictures, count):
                is_upright = not still and picture.orientation == Orientation()
                frame = picture.frame if is_upright else av.VideoFrame.from_ndarray(picture.rgb())
                yield Picture.from_frame(frame, seconds=picture.seconds)

    def frames(self, count: int = PROTOCOL_FRAMES) -> Frames:
        return [picture.frame for picture in self.pictures(count)]

    def marked(self, model: Model, strength: float = 1.0, count: int = PROTOCOL_FRAMES) -> tuple[Frames, Marker]:
        pictures = list(self.pictures(count))
        marker = Marker(model, self.key, self.id, strength, still=is_still(self.path))
        for picture in pictures:
            marker(picture)
        return [picture.frame for picture in pictures], marker

    def read(self, frames: Frames, model: Model, word: np.ndarray, *, confirm: bool = False) -> Figures:
        detection = detect_pictures(map(Picture.from_frame, frames), model, self.key)
        row = {
            "bit_accuracy": bit_accuracy(detection, word),
            "exact_id": detection.id == self.id,
            "wrong_id": bool(named_ids(detection) - {self.id}),
        }
        if confirm:
            row["confirmed"] = (
                row["exact_id"] or detect_pictures(map(Picture.from_frame, frames), model, self.key, self.id).found
            )
        return row


def bit_accuracy(detection: Detection, word: np.ndarray) -> float:
    return float(np.mean([a == b for a, b in zip(detection.word, word_text(word), strict=True)]))


def named_ids(detection: Detection) -> set[str]:
    return {each for each in (detection.id, *(segment.id for segment in detection.segments)) if each}
