"""Soft bits from grids, under a known or a recovered change of geometry and colour."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import cv2
import numpy as np

from flowmark.format.carriers import GRID, PILOT_SLOTS, WORD_SLOTS, Carriers, slot_symbols
from flowmark.format.payload import WORD_BITS, signs
from flowmark.keys import Key
from flowmark.marking.patterns import message_cover
from flowmark.model.runtime import Model
from flowmark.reading.geometry import Fit, PoseFinder
from flowmark.reading.mask import decoded_mask
from flowmark.reading.pooling import pooled
from flowmark.reading.pose import Pose, homography
from flowmark.reading.samples import WHOLE, Box

_DECISIVE_MERIT = 25.0
LEAD_MERIT = 5.0
"""Unmarked footage seldom reaches it, and a mark that can be proved nearly always does."""
DRIFT_RUN = 3
"""Samples over which a slow drift does little harm."""
_FAINT_RANGE = 70.0
_OUTLINE_SEARCH = 2.0
"""The log of the number of outlines tried."""
_ZOOMED_OUT = Pose(homography(2 * np.eye(2)))
_SOFT_SLOTS = np.concatenate([WORD_SLOTS, PILOT_SLOTS])
Words = Sequence[tuple[Key, np.ndarray]]


@dataclass(frozen=True, eq=False)
class Correction:
    """What is undone before the decoder sees a grid."""

    pose: Pose = field(default_factory=Pose)
    hue_quarters: int = 0
    contrast: float = 1.0
    box: Box = WHOLE
    """The part of the picture from which the grid is to be made."""

    @property
    def is_none(self) -> bool:
        return not self.pose.moves and not self.hue_quarters and self.contrast == 1 and self.box == WHOLE

    def apply(self, grid: np.ndarray) -> np.ndarray:
        grid = self.pose.straighten_grid(grid)
        for _ in range(self.hue_quarters):
            grid = np.stack([grid[0], 256 - grid[2], grid[1]])
        if self.contrast != 1:
            grid = 128 + np.float32(self.contrast) * (grid - np.array([grid[0].mean(), 128, 128], "f4")[:, None, None])
        return grid


@dataclass(frozen=True)
class Reading:
    correction: Correction
    soft: np.ndarray
    """[N, key, bit]: the word's 112, positive for a 1, and then the pilot's if there is one."""
    maps: np.ndarray | None = None
    """A keyed model's evidence from each grid, straightened."""
    evidence: np.ndarray | None = None
    """All of it in one map."""
    log_odds: float = 0.0
    log_search: float = 0.0
    gained: np.ndarray | float = 0.0
    """[key, bit]: what pooling adds to the sum of `soft`."""
    drift: Sequence[Pose] = ()
    """Each grid's own pose, if they differ."""

    @property
    def total(self) -> np.ndarray:
        return self.soft.sum(0) + self.gained

    @property
    def corrections(self) -> list[Correction]:
        return [replace(self.correction, pose=pose) for pose in self.drift] or [self.correction] * len(self.soft)

    @property
    def merit(self) -> float:
        """Log odds of a mark against none, less what the search for `correction` explains."""
        return self.log_odds - self.log_search


class Reader(ABC):
    """Reads grids as they are. A kind of mark that shows its own geometry can do more."""

    def __init__(self, model: Model, keys: Sequence[Key]) -> None:
        self.model, self.keys = model, keys

    @abstractmethod
    def read(self, grids: np.ndarray, correction: Correction) -> Reading: ...

    @abstractmethod
    def mask(self, grid: np.ndarray, correction: Correction, word: np.ndarray, key: int = 0) -> np.ndarray:
        """[256, 256]: how likely each place of the corrected grid is to be marked, given the word that was read."""

    def pool(self, reading: Reading, grids: np.ndarray, fresh: np.ndarray) -> Reading:
        """A closer reading of the same `grids` together."""
        return reading

    def part(self, reading: Reading, places: np.ndarray) -> Reading:
        """The reading of some of the grids."""
        return Reading(reading.correction, reading.soft[places])

    def may_show_mark(self, reading: Reading) -> bool:
        """Whether any one of the grids is a lead by itself. Without a pilot, that cannot be ruled out."""
        return True

    def glimpse(self, grids: np.ndarray, correction: Correction) -> Reading:
        """Of the first grid and the mean of all: enough to tell whether they are worth reading."""
        return self.read(_first_and_mean(grids), correction)

    def follow(self, grids: np.ndarray, reading: Reading, times: np.ndarray) -> Reading | None:
        """A reading with a pose for each grid, if `reading` shows a mark in some of them."""
        return None

    def recover(self, grids: np.ndarray, aspect: float, plain: Reading, *, thorough: bool) -> Iterator[Reading]:
        """Readings under the likeliest corrections, cheapest first. `plain` is the reading with none."""
        return iter(())

    def recover_inside(
        self, grids: np.ndarray, aspect: float, glimpse: Reading, *, thorough: bool
    ) -> Iterator[Reading]:
        """The same for a part of the picture, of which there is only a glimpse so far."""
        return iter(())

    def recover_known(self, grids: np.ndarray, aspect: float, plain: Reading, words: Words) -> Iterator[Reading]:
        """The same with each whole word as the pilot. This search favours them: count MAX_POSES against each."""
        return iter(())

    def _decode(self, grids: np.ndarray, correction: Correction) -> np.ndarray:
        return self.model.decode(np.stack([correction.apply(grid) for grid in grids])).evidence


class LearnedReader(Reader):
    def read(self, grids: np.ndarray, correction: Correction) -> Reading:
        return Reading(correction, self.logits(grids, correction)[..., :WORD_BITS])

    def mask(self, grid: np.ndarray, correction: Correction, word: np.ndarray, key: int = 0) -> np.ndarray:
        """The network's own, which has no use for the word."""
        return cv2.resize(self.model.decode(correction.apply(grid)[None]).mask[0, 0], (GRID, GRID))

    def logits(self, grids: np.ndarray, correction: Correction) -> np.ndarray:
        """[N, key, bit]: the word, and then the index's chips."""
        covers = np.stack([message_cover(key, self.model.config.message_length) for key in self.keys])
        return self._decode(grids, correction)[:, None] * covers


class KeyedReader(Reader):
    def __init__(self, model: Model, keys: Sequence[Key]) -> None:
        super().__init__(model, keys)
        self.finder = PoseFinder(Carriers.stacked(keys), model.config.word_spectrum)

    def read(self, grids: np.ndarray, correction: Correction, log_search: float = 0.0) -> Reading:
        return self._reading(self._evidence(grids, correction), correction, log_search)

    def mask(self, grid: np.ndarray, correction: Correction, word: np.ndarray, key: int = 0) -> np.ndarray:
        pattern = self.finder.only(key).pattern(slot_symbols(signs(word)), correction.pose.shift)
        return decoded_mask(self._evidence(grid[None], correction)[0], pattern)

    def part(self, reading: Reading, places: np.ndarray) -> Reading:
        assert reading.maps is not None
        return self._reading(reading.maps[places], reading.correction)

    def pool(self, reading: Reading, grids: np.ndarray, fresh: np.ndarray) -> Reading:
        assert reading.maps is not None
        correction, shift = reading.correction, reading.correction.pose.shift
        if reading.drift:
            grids = np.stack([each.apply(grid) for each, grid in zip(reading.corrections, grids, strict=True)])
            correction = Correction()
        evidence = pooled(reading.maps, self._evidence(grids.mean(0)[None], correction)[0], fresh)
        soft, plain = self.finder.slots(evidence, shift).real[:, _SOFT_SLOTS], reading.soft.sum(0)
        soft *= np.linalg.norm(plain, axis=1, keepdims=True) / (np.linalg.norm(soft, axis=1, keepdims=True) + 1e-12)
        return replace(reading, gained=soft - plain, evidence=evidence, log_odds=self.finder.log_odds(evidence, shift))

    def may_show_mark(self, reading: Reading) -> bool:
        assert reading.maps is not None
        return any(self.finder.log_odds(each, reading.correction.pose.shift) > LEAD_MERIT for each in reading.maps)

    def glimpse(self, grids: np.ndarray, correction: Correction) -> Reading:
        maps = self._evidence(_first_and_mean(grids), correction)
        evidence = pooled(maps[:1], maps[-1], np.zeros(1, bool))
        fit = self.finder.unscaled(evidence)
        return replace(
            self._reading(maps, correction), evidence=evidence, log_odds=fit.log_odds, log_search=fit.log_search
        )

    def follow(self, grids: np.ndarray, reading: Reading, times: np.ndarray) -> Reading | None:
        assert reading.maps is not None
        pose = reading.correction.pose
        odds = [self.finder.log_odds(each, pose.shift) for each in reading.maps]
        anchor = int(np.argmax(odds))
        around = reading.maps[max(anchor - DRIFT_RUN // 2, 0) : anchor + DRIFT_RUN // 2 + 1].sum(0)
        merit = max(odds[anchor], self.finder.log_odds(around, pose.shift)) - np.log(len(grids))
        if len(grids) < DRIFT_RUN or merit < LEAD_MERIT:
            return None
        key = int(reading.soft[anchor, :, WORD_BITS:].sum(1).argmax())
        drift = [pose.then(each) for each in self.finder.only(key).follow(reading.maps, pose.shift, times, anchor)]
        corrections = replace(reading, drift=drift).corrections
        maps = np.concatenate([self._evidence(grid[None], each) for grid, each in zip(grids, corrections, strict=True)])
        return replace(self._reading(maps, reading.correction), drift=drift)

    def _reading(self, maps: np.ndarray, correction: Correction, log_search: float = 0.0) -> Reading:
        shift, evidence = correction.pose.shift, maps.sum(0)
        soft = self.finder.slots(maps[:, None], shift).real[..., _SOFT_SLOTS]
        return Reading(correction, soft, maps, evidence, self.finder.log_odds(evidence, shift), log_search)

    def _evidence(self, grids: np.ndarray, correction: Correction) -> np.ndarray:
        maps = self._decode(grids, correction)[:, 0]
        return maps if correction.pose.is_unchanged else maps * correction.pose.visible()

    def recover(self, grids: np.ndarray, aspect: float, plain: Reading, *, thorough: bool) -> Iterator[Reading]:
        probe, contrast = _first_and_mean(grids)[0 if thorough else -1 :], _contrast_to_restore(grids)
        if contrast > 1:
            plain = self.read(grids, Correction(contrast=contrast), 2.0)
            yield plain
        yield from self._repose(grids, aspect, plain, self.finder, thorough)
        for quarters in (1, 3, 2) if thorough else ():
            turned = Correction(hue_quarters=quarters, contrast=contrast)
            if self.read(probe, turned).merit > 5:
                yield self.read(grids, turned, 3.0)
        # A tight crop enlarges the mark past the band that the decoder listens to.
        zoomed_out = self.read(probe, Correction(_ZOOMED_OUT, contrast=contrast))
        yield from self._repose(grids, aspect, zoomed_out, self.finder, thorough)

    def recover_inside(
        self, grids: np.ndarray, aspect: float, glimpse: Reading, *, thorough: bool
    ) -> Iterator[Reading]:
        if glimpse.merit > 0:
            # An outline is mostly exact, and a pose fitted to a faint mark is not.
            yield self.read(grids, glimpse.correction, _OUTLINE_SEARCH)
        if glimpse.merit > LEAD_MERIT or thorough:
            for reading in self._repose(grids, aspect, glimpse, self.finder, thorough and glimpse.merit > LEAD_MERIT):
                yield reading
                # All the frames together show the pose more exactly than the glimpse did.
                yield from self._repose(grids, aspect, reading, self.finder, False)

    def recover_known(self, grids: np.ndarray, aspect: float, plain: Reading, words: Words) -> Iterator[Reading]:
        carriers, bits = Carriers.stacked([key for key, _ in words]), np.stack([word for _, word in words])
        finder = PoseFinder(carriers, self.model.config.word_spectrum, slot_symbols(signs(bits)))
        yield from self._repose(grids, aspect, plain, finder, True)

    def _repose(
        self, grids: np.ndarray, aspect: float, view: Reading, finder: PoseFinder, thorough: bool
    ) -> Iterator[Reading]:
        assert view.evidence is not None
        fits = finder.search(view.evidence, aspect, thorough=thorough)
        best = fits[0]
        # A pose refined by a known word would no longer be one of a countable set.
        if finder is self.finder and (thorough or best.merit > 0):
            refined = (self._refined(view.evidence, fit) for fit in fits[: 1 if best.merit > _DECISIVE_MERIT else 3])
            best = max(refined, key=lambda fit: fit.merit)
        if best.merit > (-1 if thorough else LEAD_MERIT):
            pose = view.correction.pose.then(best.pose)
            yield self.read(grids, replace(view.correction, pose=pose), best.log_search)

    def _refined(self, evidence: np.ndarray, fit: Fit) -> Fit:
        pose = self.finder.only(fit.key).refine(evidence, fit.pose)
        odds = self.finder.log_odds(pose.straighten_map(evidence), pose.shift)
        # Eight free numbers always fit a little better.
        return max(fit, Fit(pose, odds, fit.log_search + 6 + 0.02 * max(odds, 0)), key=lambda each: each.merit)


def _first_and_mean(grids: np.ndarray) -> np.ndarray:
    return np.stack([grids[0], grids.mean(0)][: len(grids)])


def _contrast_to_restore(grids: np.ndarray) -> float:
    darkest, brightest = np.percentile(grids[:, 0, ::4, ::4], (0.5, 99.5))
    return min(2 * _FAINT_RANGE / max(brightest - darkest, 1), 8) if brightest - darkest < _FAINT_RANGE else 1.0
