"""`embed`: a marked copy of a file, read back before it is given its name."""

import os
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from flowmark.detection import prove_grids
from flowmark.errors import UnreadableMarkError
from flowmark.format.payload import ID_DIGITS, new_id, parse_id, word_text
from flowmark.keys import Key, KeySource, resolve_key
from flowmark.marking.marker import Marker, check_strength
from flowmark.media.picture import Picture
from flowmark.media.reader import is_still, read_pictures, sample_grids, video_tracks
from flowmark.media.rewrite import Encoding, rewrite
from flowmark.model.runtime import Model, ModelSource, load_model

BOOSTS = (1.0, 1.6, 2.5)
"""When the mark does not read back, it is written again this many times as strong as asked."""
_SMALLEST_SIDE = 96
_READ_BACK_PLACES = 4
_THOROUGH_STRIDE, _THOROUGH_SAMPLES = 6, 48
_DEFAULT_ENCODING = Encoding()


@dataclass(frozen=True)
class Embedded:
    id: str
    word: str
    frames: int
    """Of the first video track."""
    psnr: float
    """Of the mark alone, before the codec; the lowest of the tracks."""
    strength: float
    """As asked, unless the mark had to be strengthened to read back."""
    margin: float
    """How many standard deviations a bit stood clear of the noise in the output; the lowest of the tracks."""
    codec: str
    not_carried: tuple[str, ...]
    previous_id: str | None
    """Another ID that the source already carried under this key."""


def embed(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    id: str | None = None,
    strength: float = 1.0,
    encoding: Encoding = _DEFAULT_ENCODING,
    overwrite: bool = False,
    key: KeySource = None,
    model: ModelSource = None,
    on_frame: Callable[[], object] | None = None,
) -> Embedded:
    """Write `source` to `destination` with `id`, or a new random one, in every frame."""
    source, destination = Path(source), Path(destination)
    video_id = new_id() if id is None else parse_id(id)
    check_strength(strength)
    video_tracks(source)  # Bad input is refused before a key is made for it.
    job = _Job(source, destination, video_id, load_model(model), resolve_key(key, create=True), on_frame)
    for boost in BOOSTS:
        try:
            return job.run(strength * boost, encoding, overwrite)
        except UnreadableMarkError:
            continue
    raise UnreadableMarkError(
        f"The mark could not be read back from {destination.name} even at {BOOSTS[-1]:g} times the strength, so "
        f"nothing was written. {_likely_cause(source)}"
    )


def _likely_cause(source: Path) -> str:
    with closing(read_pictures(source)) as pictures:
        frame = next(pictures).frame
    if min(frame.width, frame.height) < _SMALLEST_SIDE:
        return f"At {frame.width}x{frame.height} it is too small: a mark needs about {_SMALLEST_SIDE} pixels each way."
    return "The picture is too small or too noisy, or the encoding too coarse: lower --crf or use --lossless."


@dataclass
class _Job:
    source: Path
    destination: Path
    video_id: str
    model: Model
    key: Key
    on_frame: Callable[[], object] | None

    def run(self, strength: float, encoding: Encoding, overwrite: bool) -> Embedded:
        still = is_still(self.source)
        markers: list[Marker] = []
        margins: list[float] = []

        def make_marker() -> Callable[[Picture], None]:
            markers.append(marker := Marker(self.model, self.key, self.video_id, strength, still=still))

            def mark(picture: Picture) -> None:
                marker(picture)
                if self.on_frame:
                    self.on_frame()

            return mark

        def check(written: Path) -> None:
            margins.extend(self._read_back(written, track) for track in video_tracks(written))

        result = rewrite(self.source, self.destination, make_marker, encoding, overwrite=overwrite, check=check)
        return Embedded(
            id=self.video_id,
            word=word_text(markers[0].word),
            frames=result.frames[0],
            psnr=min(marker.psnr for marker in markers),
            strength=strength,
            margin=min(margins),
            codec=result.codec,
            not_carried=tuple(result.not_carried),
            previous_id=self._previous_id(),
        )

    def _read_back(self, written: Path, track: int) -> float:
        """The margin of a track in which `detect` will find the ID."""
        # An ID of 28 digits can only ever be confirmed. Any other must be found unaided.
        expect = None if len(self.video_id) == ID_DIGITS else self.video_id
        for sample in (_spread_grids, _opening_grids):
            found, margin = prove_grids(sample(written, track), self.model, self.key, expect, limit=1e-8)
            if found == self.video_id:
                return margin
        raise UnreadableMarkError

    def _previous_id(self) -> str | None:
        found, _ = prove_grids(_spread_grids(self.source, None), self.model, self.key)
        return found if found != self.video_id else None


def _spread_grids(path: Path, track: int | None) -> np.ndarray:
    return sample_grids(path, _READ_BACK_PLACES, track)


def _opening_grids(path: Path, track: int | None) -> np.ndarray:
    with closing(read_pictures(path, track)) as pictures:
        chosen = islice(pictures, 0, _THOROUGH_STRIDE * _THOROUGH_SAMPLES, _THOROUGH_STRIDE)
        return np.stack([picture.grid() for picture in chosen])
