"""The search for a lost mark: in the whole picture, in its parts, and along a drift.

Regions and drifts are chosen by edges, the pilot and what the frames have in common, never by a key's code. So however
many are tried, only the readings that are tested count against the false-alarm bound, and `Identifier` counts those.
"""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from flowmark.reading.borders import corners_inside_border
from flowmark.reading.geometry import MAX_POSES
from flowmark.reading.identify import Identifier
from flowmark.reading.outlines import framing, outlines
from flowmark.reading.reader import DRIFT_RUN, Correction, Reader, Reading, Words
from flowmark.reading.samples import WHOLE, Sample, grids_of
from flowmark.reading.search import Search

_MOST_PILOT_WORDS = 32
_OUTLINES, _THOROUGH_OUTLINES = 2, 4


class Recovery:
    """For one group of samples. Unless `thorough`, it follows only leads strong enough for a blind proof."""

    def __init__(self, reader: Reader, identifier: Identifier, samples: list[Sample], *, thorough: bool) -> None:
        self._reader, self._identifier, self._samples, self._thorough = reader, identifier, samples, thorough
        self._fresh = np.array([sample.fresh for sample in samples])

    def run(self, current: Reading) -> tuple[Reading, bool]:
        """The first reading that proves an ID, or else the likeliest; and whether it proves one."""
        if followed := self._followed(current):
            return followed, True
        plain = current if current.correction.is_none else self._reader.read(grids_of(self._samples), Correction())
        best = self._pooled(plain)
        if self._proves(best):
            return best, True
        for reading in self._readings(plain):
            if reading.merit > best.merit:
                best = reading
                if self._proves(reading) or self._proves(best := self._pooled(reading)):
                    return best, True
        for start in self._drift_starts(plain, best):
            if start.correction is not current.correction and (followed := self._followed(start)):
                return followed, True
        if self._thorough and (words := _few_words(self._identifier.search)):
            grids, aspect = grids_of(self._samples), self._samples[0].aspect(WHOLE)
            for reading in self._reader.recover_known(grids, aspect, plain, words):
                if self._identifier.test_posed(reading.soft.sum(0), MAX_POSES):
                    return reading, True
        return best, False

    def _readings(self, plain: Reading) -> Iterator[Reading]:
        samples, reader = self._samples, self._reader
        grids = grids_of(samples)
        border = corners_inside_border(grids)
        candidates = outlines(samples, _THOROUGH_OUTLINES if self._thorough else _OUTLINES)
        framings = (framing(corners) for corners in (border, *candidates) if corners is not None)
        corrections = [Correction(pose, box=box) for box, pose in framings]
        # A glimpse of each outline decides which deserves to have all of its frames read.
        glimpses = [reader.glimpse(grids_of(samples, each.box), each) for each in corrections]
        chosen = sorted(glimpses, key=lambda each: -each.merit)[: 1 + self._thorough]
        if border is not None and not any(glimpse is glimpses[0] for glimpse in chosen):
            chosen.append(glimpses[0])
        for glimpse in chosen:
            box = glimpse.correction.box
            yield from reader.recover_inside(
                grids_of(samples, box), samples[0].aspect(box), glimpse, thorough=self._thorough
            )
        yield from reader.recover(grids, samples[0].aspect(WHOLE), plain, thorough=self._thorough)

    def _drift_starts(self, plain: Reading, best: Reading) -> Iterator[Reading]:
        yield best
        if self._thorough and len(self._samples) > 2 * DRIFT_RUN:
            # A drifting mark is smeared in the sum, but not in its first few samples.
            opening, aspect = self._reader.part(plain, np.arange(DRIFT_RUN)), self._samples[0].aspect(WHOLE)
            readings = self._reader.recover_inside(grids_of(self._samples), aspect, opening, thorough=True)
            yield from (reading for reading in islice(readings, 1) if reading.correction.pose.moves)

    def _pooled(self, reading: Reading) -> Reading:
        if len(self._samples) == 1:
            return reading
        return self._reader.pool(reading, grids_of(self._samples, reading.correction.box), self._fresh)

    def _followed(self, reading: Reading) -> Reading | None:
        """Frames that were aligned with each other look alike even without a mark, so only a proof counts here."""
        grids = grids_of(self._samples, reading.correction.box)
        followed = self._reader.follow(grids, reading, np.array([sample.number for sample in self._samples]))
        return followed if followed and (self._proves(followed) or self._proves(self._pooled(followed))) else None

    def _proves(self, reading: Reading) -> bool:
        return self._identifier.test(reading.total) is not None


def _few_words(search: Search) -> Words:
    """Those worth a search for the pose of their own: the expected ones, or a list's only one."""
    lists = [known for known in search.lists if search.expected or len(known.ids) == 1]
    if sum(len(known.ids) for known in lists) > _MOST_PILOT_WORDS:
        return []
    pairs = [(search.places[known.key_fingerprint], video_id) for known in lists for video_id in known.ids]
    return [(search.keys[key], search.codes[key].word(video_id)) for key, video_id in pairs]
