"""Following a copy through an original, and keeping the evidence of some of its frames."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np
from av.video.frame import PictureType

from flowmark.comparing.following import Follower, Match
from flowmark.comparing.library import Library
from flowmark.comparing.original import Original
from flowmark.format.carriers import WORD_SLOTS, Carriers
from flowmark.format.trace import TRACE_SIGNS
from flowmark.keys import Key
from flowmark.media.picture import Picture
from flowmark.media.shots import CutFinder
from flowmark.tracing.evidence import Subtractor

_STRIDE = 3
_SUDDEN_CHANGE, _SUDDEN_JUMP, _RECENT_FRAMES = 4.0, 3.0, 8
_LOST_SAMPLES_KEPT = 12


@dataclass(frozen=True)
class _Sample:
    position: int
    picture: Picture
    count: int
    """Of the samples before it."""
    starts_shot: bool
    end_seconds: float


class Readings:
    """`records` has one for each sample that showed the original, in order."""

    def __init__(self, original: Original, keys: Sequence[Key]) -> None:
        self.keys, self._library = keys, Library(original)
        self._follower, self._subtractor, self._carriers = Follower(self._library), Subtractor(), Carriers.stacked(keys)
        self._record = np.dtype(
            [
                ("position", np.int64),
                ("number", np.int64),  # In the original.
                ("seconds", np.float64, 2),  # When it starts and ends.
                ("stretch", np.int64),  # Changes wherever the original was lost.
                ("passage", np.int64),  # Changes at each cut as well.
                ("is_fresh", bool),  # Coded from nothing, so its noise is new.
                ("opens_shot", bool),  # In the original, so that it was marked more strongly.
                ("waves", np.float32, TRACE_SIGNS),
                ("bits", np.float32, (len(keys), len(WORD_SLOTS))),
            ]
        )
        self._records = bytearray()
        self._stretch = self._passage = self._next_count = 0

    @property
    def records(self) -> np.ndarray:
        return np.frombuffer(bytes(self._records), self._record)

    @property
    def original_frames(self) -> int:
        return self._library.frames

    def read(self, pictures: Iterable[Picture]) -> Iterator[int]:
        """Yields how many frames it has passed, so that the caller can stop."""
        lost = deque[_Sample](maxlen=_LOST_SAMPLES_KEPT)
        for sample in _samples(pictures):
            if sample.starts_shot:
                self._follower.expect_new_shot(sample.position)
                lost.clear()
            match = self._follower.follow(sample.position, sample.picture, None, None)
            if match.is_lost:
                lost.append(sample)
            else:
                # A search may fail on a shot's first frames, which hold most of its evidence.
                for each, found in [*self._retried(lost, sample, match), (sample, match)]:
                    self._keep(each, found)
                lost.clear()
            yield sample.position + 1

    def _retried(self, lost: Iterable[_Sample], sample: _Sample, match: Match) -> Iterator[tuple[_Sample, Match]]:
        seconds = self._library.original.seconds
        for each in lost:
            number = seconds.searchsorted(seconds[match.number] + each.picture.seconds - sample.picture.seconds)
            if not (found := self._follower.retry(each.picture, int(number), match.placement)).is_lost:
                yield each, found

    def _keep(self, sample: _Sample, match: Match) -> None:
        library = self._library
        beside = library.views(n for n in (match.number - 1, match.number + 1) if 0 <= n < library.frames)
        evidence = self._subtractor.evidence(match.view, library.view(match.number), beside)
        slots = (evidence.carriers * self._carriers.phasors.conj()).real.sum(-2)
        # Where the picture stands still, only the clock says which frame it is.
        number = match.timed if match.allows(match.timed) else match.number
        follows_gap, self._next_count = sample.count != self._next_count, sample.count + 1
        self._stretch += follows_gap
        self._passage += (starts_passage := follows_gap or sample.starts_shot)
        place = sample.position, number, (sample.picture.seconds, sample.end_seconds), self._stretch, self._passage
        is_fresh = sample.picture.frame.key_frame or starts_passage
        opens_shot = match.number == 0 or (sample.starts_shot and sample.count > 0 and not follows_gap)
        self._records += np.array(
            (*place, is_fresh, opens_shot, evidence.waves, slots[:, WORD_SLOTS]), self._record
        ).tobytes()


def _samples(pictures: Iterable[Picture]) -> Iterator[_Sample]:
    """Keyframes, both ends of each shot, and every few frames between. A B-frame only repeats its neighbours."""
    cuts, motions, counter = CutFinder(), deque[float](maxlen=_RECENT_FRAMES), count()
    last: Picture | None = None
    position = taken = -1
    started = is_due = False
    for position, picture in enumerate(pictures):
        is_cut = cuts.starts_shot(picture.glance())
        # A picture that appears inside another changes less, but just as suddenly.
        starts_shot = is_cut or cuts.motion > max(_SUDDEN_CHANGE, _SUDDEN_JUMP * max(motions, default=np.inf))
        motions.append(cuts.motion)
        if last and (is_due or starts_shot):
            taken = position - 1
            yield _Sample(taken, last, next(counter), started, picture.seconds)
        is_key = picture.frame.key_frame and not (last and last.frame.key_frame)
        stride = _STRIDE * (2 if picture.frame.pict_type == PictureType.B else 1)
        last, started, is_due = picture, starts_shot, starts_shot or is_key or position - taken >= stride
    if last:
        yield _Sample(position, last, next(counter), started, last.seconds * (position + 1) / max(position, 1))
