"""The search for a lost mark: in the whole picture, in its parts, and along a drift.

Regions and drifts are chosen by edges, the pilot and what the frames have in common, never by a key's code. So however
many are tried, only the readings that are tested count against the false-alarm bound, and `Identifier` counts those.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import numpy as np

from flowmark.reading.borders import corners_inside_border
from flowmark.reading.geometry import MAX_POSES
from flowmark.reading.identify import Identifier
from flowmark.reading.outlines import framing, outlines
from flowmark.reading.reader import DRIFT_RUN, Correction, Reader, Reading, Words
from flowmark.reading.samples import WHOLE, Sample, blended, grids_of
from flowmark.reading.search import Search

_MOST_PILOT_WORDS = 32
_OUTLINES, _THOROUGH_OUTLINES = 2, 4


class Recovery:
    """For one group of samples. Unless `thorough`, it follows only leads strong enough for a blind proof."""

    def __init__(self, reader: Reader, identifier: Identifier, samples: list[Sample], *, thorough: bool) -> None:
        self._reader, self._identifier, self._samples, self._thorough = reader, identifier, samples, thorough
        self._few = blended(samples)
        """Candidates are tried on these, and only a lead is read in all the samples."""

    def run(self, current: Reading) -> tuple[Reading, bool]:
        """The first reading that proves an ID, or else the likeliest; and whether it proves one."""
        if followed := self._followed(current):
            return followed, True
        plain = current if current.correction.is_none else self._reader.read(grids_of(self._samples), Correction())
        best = pooled = self._pooled(plain, self._samples)
        if self._proves(best):
            return best, True
        for candidate in self._candidates(pooled):
            if not candidate.correction.is_none and (lead := self._pooled(candidate, self._few)).merit > 0:
                reading = self._in_full(lead)
                if self._proves(reading):
                    return reading, True
                best = max(best, reading, key=lambda each: each.merit)
        for start in self._drift_starts(plain, best):
            if start.correction is not current.correction and (followed := self._followed(start)):
                return followed, True
        if self._thorough and (words := _few_words(self._identifier.search)):
            grids, aspect = grids_of(self._samples), self._samples[0].aspect(WHOLE)
            for posed in self._reader.recover_known(grids, aspect, pooled, words):
                if self._identifier.test_posed((reading := self._pooled(posed, self._samples)).total, MAX_POSES):
                    return reading, True
        return best, False

    def _candidates(self, plain: Reading) -> Iterator[Reading]:
        few, reader, thorough = self._few, self._reader, self._thorough
        grids = grids_of(few)
        border = corners_inside_border(grids)
        candidates = outlines(few, _THOROUGH_OUTLINES if thorough else _OUTLINES)
        framings = (framing(corners) for corners in (border, *candidates) if corners is not None)
        corrections = [Correction(pose, box=box) for box, pose in framings]
        # A glimpse of each outline decides which deserves a search of its own.
        glimpses = [reader.glimpse(grids_of(few, each.box), each) for each in corrections]
        chosen = sorted(glimpses, key=lambda each: -each.merit)[: 1 + thorough]
        if border is not None and not any(glimpse is glimpses[0] for glimpse in chosen):
            chosen.append(glimpses[0])
        for glimpse in chosen:
            box = glimpse.correction.box
            yield from reader.recover_inside(grids_of(few, box), few[0].aspect(box), glimpse, thorough=thorough)
        yield from reader.recover(grids, few[0].aspect(WHOLE), plain, thorough=thorough)

    def _in_full(self, lead: Reading) -> Reading:
        if self._few == self._samples:
            return lead
        reading = self._reader.read(grids_of(self._samples, lead.correction.box), lead.correction)
        return self._pooled(replace(reading, log_search=lead.log_search), self._samples)

    def _drift_starts(self, plain: Reading, best: Reading) -> Iterator[Reading]:
        yield best
        if self._thorough and len(self._samples) > 2 * DRIFT_RUN:
            # A drifting mark is smeared in the sum, but not in its first few samples.
            opening, aspect = self._reader.part(plain, np.arange(DRIFT_RUN)), self._samples[0].aspect(WHOLE)
            readings = self._reader.recover_inside(grids_of(self._samples), aspect, opening, thorough=True)
            yield from (reading for reading in islice(readings, 1) if reading.correction.pose.moves)

    def _pooled(self, reading: Reading, samples: list[Sample]) -> Reading:
        if len(samples) == 1:
            return reading
        fresh = np.array([sample.fresh for sample in samples])
        return self._reader.pool(reading, grids_of(samples, reading.correction.box), fresh)

    def _followed(self, reading: Reading) -> Reading | None:
        """Frames that were aligned with each other look alike even without a mark, so only a proof counts here."""
        grids = grids_of(self._samples, reading.correction.box)
        followed = self._reader.follow(grids, reading, np.array([sample.number for sample in self._samples]))
        if followed and (self._proves(followed) or self._proves(followed := self._pooled(followed, self._samples))):
            return followed
        return None

    def _proves(self, reading: Reading) -> bool:
        return self._identifier.test(reading.total) is not None


def _few_words(search: Search) -> Words:
    """Those worth a search for the pose of their own: the expected ones, or a list's only one."""
    lists = [known for known in search.lists if search.expected or len(known.ids) == 1]
    if sum(len(known.ids) for known in lists) > _MOST_PILOT_WORDS:
        return []
    pairs = [(search.places[known.key_fingerprint], video_id) for known in lists for video_id in known.ids]
    return [(search.keys[key], search.codes[key].word(video_id)) for key, video_id in pairs]
