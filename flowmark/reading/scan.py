"""Reads a stream of pictures block by block, searching for the geometry whenever the mark is lost."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from flowmark.format.payload import WORD_BITS
from flowmark.media.picture import Picture
from flowmark.media.shots import CutFinder
from flowmark.reading.geometry import MAX_POSES
from flowmark.reading.identify import Identifier, Proof, attribute
from flowmark.reading.reader import Correction, Reader, Reading, Words
from flowmark.reading.search import Search
from flowmark.reading.thresholds import CARRIED, LOUD, PLAIN

BLOCK_FRAMES = 72
_STRIDE, _EASY_STRIDE = 3, 12
_MAX_SEARCH_PAUSE = 8
_SEARCH_MARGIN = 3.0
_MOST_PILOT_WORDS = 32


@dataclass(frozen=True)
class Segment:
    """Frames `start` up to but not including `end` carry `id`, give or take the few between two samples."""

    id: str
    start: int
    end: int
    start_seconds: float
    end_seconds: float
    false_alarm: float
    key_fingerprint: str | None = None


@dataclass
class _Block:
    grids: list[np.ndarray] = field(default_factory=list)
    fresh: list[bool] = field(default_factory=list)
    aspect: float = 1.0


class Scan:
    def __init__(self, reader: Reader, identifier: Identifier) -> None:
        self.reader, self.identifier = reader, identifier
        self._correction = Correction()
        self._sampled = [self._correction]  # Of each sample in the last block.
        self.frames = 0
        self.was_moved = False
        """Whether any sample was read under a changed pose."""
        self._numbers: list[int] = []
        self._seconds: list[float] = []
        self._last_seconds = 0.0
        self._soft: list[np.ndarray] = []
        self._block, self._cuts = _Block(), CutFinder()
        self._stride, self._after_keyframe = _STRIDE, False
        self._search_pause = self._blocks_until_search = 0

    def add(self, picture: Picture, grid: np.ndarray | None = None) -> bool:
        """Take the next picture. Returns whether it completed a block, and so settled `correction` for its frames."""
        # Sampling at cuts too catches a splice that is shorter than the stride.
        is_keyframe = picture.frame.key_frame
        fresh = self._cuts.starts_shot(picture.glance()) or (is_keyframe and not self._after_keyframe)
        self._after_keyframe = is_keyframe
        if fresh or self.frames % self._stride == 0:
            self._block.fresh.append(fresh)
            self._block.grids.append(picture.grid() if grid is None else grid)
            self._block.aspect = picture.aspect
            self._numbers.append(self.frames)
            self._seconds.append(picture.seconds)
        self.frames += 1
        self._last_seconds = picture.seconds
        if self.frames % BLOCK_FRAMES:
            return False
        self._read_block()
        return True

    def finish(self) -> None:
        self._read_block()
        if len(self._soft) > 1:
            # A mark too faint for any one block may still show in their sum.
            soft = self.soft()
            rest = soft[attribute(soft, self.identifier.proofs) < 0]
            if len(rest):
                self.identifier.test(rest.sum(0))

    @property
    def seconds(self) -> float:
        """When the last frame ends."""
        return self._last_seconds * self.frames / max(self.frames - 1, 1)

    def correction(self, frame: int) -> Correction:
        """For a frame of the last block: that under which the sample at or before it read."""
        numbers = self._numbers[-len(self._sampled) :]
        return self._sampled[max(bisect.bisect_right(numbers, frame) - 1, 0)]

    def agreement(self, proof: Proof, segment: Segment) -> float:
        """Of a proved ID with the median sample of a segment."""
        first, end = np.searchsorted(self._numbers, (segment.start, segment.end))
        return float(np.median(proof.agreement(self.soft()[first:end])))

    def soft(self) -> np.ndarray:
        """[samples, key, bit]"""
        return np.concatenate(self._soft) if self._soft else np.zeros((0, len(self.reader.keys), WORD_BITS), np.float32)

    def segments(self) -> dict[Proof, list[Segment]]:
        """The stretches that carry each ID. Marks under different keys can lie on top of each other."""
        soft, numbers, seconds = self.soft(), [*self._numbers, self.frames], [*self._seconds, self.seconds]
        found: dict[Proof, list[Segment]] = {proof: [] for proof in self.identifier.proofs}
        for key in {proof.key for proof in found}:
            proofs, fingerprint = [proof for proof in found if proof.key == key], self.reader.keys[key].fingerprint
            labels = attribute(soft, proofs)
            if (labels < 0).all() and proofs[0].agreement(soft.sum(0)) > CARRIED:
                labels[:] = 0  # Proved by the sum of samples that are each too faint to place.
            for a, b in pairwise([0, *(np.flatnonzero(np.diff(labels)) + 1).tolist(), len(labels)]):
                if a < b and labels[a] >= 0:
                    proof, place = proofs[labels[a]], (numbers[a], numbers[b], seconds[a], seconds[b])
                    found[proof].append(Segment(proof.id, *place, proof.false_alarm, fingerprint))
        return found

    def word(self, segments: Sequence[Segment], key: int | None) -> np.ndarray:
        """The bits that `segments` show, or with none the whole file; by default under the key with the best pilot."""
        soft = self.soft()
        parts = [soft[slice(*np.searchsorted(self._numbers, (s.start, s.end)))] for s in segments]
        total = np.concatenate(parts or [soft]).sum(0)
        return total[total[:, WORD_BITS:].sum(1).argmax() if key is None else key, :WORD_BITS] > 0

    def _read_block(self) -> None:
        block, self._block = self._block, _Block()
        if not block.grids:
            return
        grids = np.stack(block.grids)
        reading = self.reader.read(grids, self._correction)
        lost, fresh = self._unexplained(reading.soft), np.array(block.fresh)
        if lost.all() and len(grids) > 1:
            reading = self.reader.pool(reading, grids, fresh)
            if self._test(reading):
                lost = self._lost(reading.soft)
        soft = reading.soft
        self._sampled = [self._correction] * len(grids)
        if lost.any() and self._search_is_due(lost):
            better = self._search(grids[lost], fresh[lost], block.aspect, reading if lost.all() else None)
            if better is not None:
                soft[lost] = better.soft
                self._sampled = [better.correction if was_lost else self._correction for was_lost in lost]
                self._correction = self._sampled[-1]
        self._soft.append(soft)
        self.was_moved |= any(each.pose.moves for each in self._sampled)
        agreements = [proof.agreement(soft).min() for proof in self.identifier.proofs]
        self._stride = _EASY_STRIDE if max(agreements, default=0) > PLAIN else _STRIDE

    def _unexplained(self, soft: np.ndarray) -> np.ndarray:
        """Which samples carry no proved ID, after trying to prove one from them, whole and in parts."""
        lost = self._lost(soft)
        for parts in (1, 2, 4):
            for part in np.array_split(np.flatnonzero(lost), parts):
                if len(part) and lost[part].all() and self.identifier.test(soft[part].sum(0), part=parts > 1):
                    lost = self._lost(soft)
        return lost

    def _lost(self, soft: np.ndarray) -> np.ndarray:
        proofs = self.identifier.proofs
        lost = attribute(soft, proofs) < 0
        if proofs:
            agreements = np.max([proof.agreement(soft) for proof in proofs], 0)
            lost |= (agreements < CARRIED) & (agreements.max() > LOUD)
        faint = any(proof.agreement(soft[lost].sum(0)) > CARRIED for proof in proofs)
        return np.zeros_like(lost) if faint else lost

    def _search_is_due(self, lost: np.ndarray) -> bool:
        """Searches that keep failing, as on a long unmarked file, grow rarer."""
        self._blocks_until_search -= 1
        return self._blocks_until_search < 0 and (bool(lost.all()) or int(lost.sum()) > 1)

    def _search(self, grids: np.ndarray, fresh: np.ndarray, aspect: float, current: Reading | None) -> Reading | None:
        """A reading of `grids` that beats the one under the current correction."""
        current = current or self.reader.read(grids, self._correction)
        is_plain = self._correction.is_none
        plain = current if is_plain else self.reader.read(grids, Correction())
        best, proof = self._first_proved(grids, aspect, plain, try_plain=not is_plain)
        if not proof and best is not plain and len(grids) > 1:
            best = self.reader.pool(best, grids, fresh)
            proof = self._test(best)
        self._search_pause = 0 if proof else min(2 * self._search_pause + 1, _MAX_SEARCH_PAUSE)
        self._blocks_until_search = self._search_pause
        # A likely pose is worth keeping for a faint mark, but never at the cost of one under which an ID was proved.
        is_likely = not self.identifier.proofs and best.merit > max(current.merit, 0) + _SEARCH_MARGIN
        return best if proof or is_likely else None

    def _first_proved(
        self, grids: np.ndarray, aspect: float, plain: Reading, *, try_plain: bool
    ) -> tuple[Reading, Proof | None]:
        """The first reading that proves an ID, or else the likeliest."""
        identifier, best = self.identifier, plain
        if try_plain and (proof := self._test(plain)):
            return plain, proof
        for reading in self.reader.recover(grids, aspect, plain):
            if reading.merit > best.merit:
                best = reading
                if proof := self._test(reading):
                    return reading, proof
        if words := _few_words(identifier.search):
            for reading in self.reader.recover_known(grids, aspect, plain, words):
                if proof := identifier.test_posed(reading.soft.sum(0), MAX_POSES):
                    return reading, proof
        return best, None

    def _test(self, reading: Reading) -> Proof | None:
        return self.identifier.test(reading.soft.sum(0))


def _few_words(search: Search) -> Words:
    """Those worth a search for the pose of their own: the expected ones, or a list's only one."""
    lists = [known for known in search.lists if search.expected or len(known.ids) == 1]
    if sum(len(known.ids) for known in lists) > _MOST_PILOT_WORDS:
        return []
    pairs = [(search.places[known.key_fingerprint], video_id) for known in lists for video_id in known.ids]
    return [(search.keys[key], search.codes[key].word(video_id)) for key, video_id in pairs]
