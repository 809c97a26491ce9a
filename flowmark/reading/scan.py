"""Reads a stream of pictures block by block, searching each shot in which the mark is lost."""

import bisect
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import mode

import numpy as np

from flowmark.format.payload import WORD_BITS
from flowmark.media.picture import Picture
from flowmark.media.shots import CutFinder
from flowmark.reading.identify import Identifier, Proof, attribute, claims, runs
from flowmark.reading.reader import LEAD_MERIT, Correction, Reader, Reading
from flowmark.reading.recovery import Recovery
from flowmark.reading.samples import WHOLE, Blend, Region, Sample, blended, grids_of
from flowmark.reading.thresholds import CARRIED, LOUD, PLAIN, SHOWN_WHEN_FITTED

BLOCK_FRAMES = 72
_STRIDE = 3
_EASY_STEP = 4
"""Among the samples, after a block that plainly carried an ID throughout."""
_SHORTEST_SHOT = 8
_SUDDEN_CHANGE, _SUDDEN_JUMP = 4.0, 3.0
_MAX_SEARCH_PAUSE = 16
_SEARCH_MARGIN = 3.0


@dataclass(frozen=True)
class Segment:
    """Frames `start` up to but not including `end` carry `id`. The first and the last were themselves read."""

    id: str
    start: int
    end: int
    start_seconds: float
    end_seconds: float
    false_alarm: float
    key_fingerprint: str | None = None
    region: Region | None = None
    """The part of the picture in which most of them were read, unless that was all of it."""


@dataclass
class _Block:
    """Samples, and the best reading of each so far."""

    samples: list[Sample]
    soft: np.ndarray
    gained: np.ndarray
    """Each one's share of what pooling added. It helps to prove an ID, but says nothing of any one frame."""
    corrections: list[Correction]
    lost: np.ndarray
    has_lead: bool = False

    def take(self, places: np.ndarray, reading: Reading) -> None:
        self.soft[places], self.gained[places] = reading.soft, reading.gained / len(places)
        for place, correction in zip(places, reading.corrections, strict=True):
            self.corrections[place] = correction

    def stand_for(self, count: int) -> None:
        """Weigh the block as that many samples, and let its blends help to prove an ID but not to place it."""
        total = (self.soft + self.gained) * (count / len(self.samples))
        self.soft[[isinstance(sample, Blend) for sample in self.samples]] = 0
        self.gained = total - self.soft

    def shots(self) -> list[np.ndarray]:
        """The places of each unbroken run of lost samples within a shot."""
        shots = np.where(self.lost, [sample.shot for sample in self.samples], -1)
        return [np.arange(start, end) for start, end in runs(shots) if self.lost[start]]


class Scan:
    """`on_frame` is given every frame's grid in turn, with the correction that it needs, once that is settled."""

    def __init__(
        self,
        reader: Reader,
        identifier: Identifier,
        region: Region | None = None,
        on_frame: Callable[[np.ndarray, Correction], None] | None = None,
    ) -> None:
        self.reader, self.identifier, self._region, self._on_frame = reader, identifier, region, on_frame
        self.was_moved = region is not None
        """Whether any sample was read in a region or under a changed pose."""
        self.times = array("d")
        """When each frame starts; after `finish`, also when the last one ends."""
        self.frames = self._settled = self._shot = 0
        self._cuts, self._motions = CutFinder(), deque[float](maxlen=_SHORTEST_SHOT)
        self._latest: Picture | None = None
        self._held: list[Sample] = []
        self._between: list[Sample] = []
        self._numbers: list[int] = []
        self._shots: list[int] = []
        self._regions: list[Region | None] = []
        self._soft: list[np.ndarray] = []
        self._gained: list[np.ndarray] = []
        self._correction = Correction()
        self._plain: Proof | None = None
        self._is_barren = False
        self._search_pause = self._blocks_until_search = 0

    def add(self, picture: Picture) -> None:
        is_cut = self._cuts.starts_shot(picture.glance())
        # A picture that appears inside another, or a cut between like scenes, changes less but just as suddenly.
        is_sudden = self._cuts.motion > max(_SUDDEN_CHANGE, _SUDDEN_JUMP * max(self._motions, default=np.inf))
        self._motions.append(self._cuts.motion)
        if starts_shot := is_cut or is_sudden:
            self._sample_latest()
            self._shot = self.frames
        fresh = is_cut or (picture.frame.key_frame and not (self._latest and self._latest.frame.key_frame))
        if fresh or starts_shot or self.frames % _STRIDE == 0:
            self._held.append(Sample(picture, self.frames, self._shot, fresh, self._region))
        elif self._on_frame:
            self._between.append(Sample(picture, self.frames, self._shot, False, self._region))
        self._latest = picture
        self.times.append(picture.seconds)
        self.frames += 1
        # A shot that has only just begun waits for the next block, so that a short excerpt is read in one piece.
        if self.frames - self._settled > BLOCK_FRAMES and self._held[-1].number == self.frames - 1:
            is_young = self.frames - self._shot <= BLOCK_FRAMES // 2
            self._read_until(self._shot if is_young else self.frames - 1)

    def finish(self) -> None:
        self._sample_latest()
        self._read_until(self.frames)
        self.times.append(self.times[-1] * self.frames / max(self.frames - 1, 1) if self.frames else 0.0)
        if len(self._soft) > 1:
            # A mark too faint for any one block may still show in their sum.
            soft = self._pooled_soft()
            rest = soft[attribute(soft, self.identifier.proofs) < 0]
            if len(rest):
                self.identifier.test(rest.sum(0))

    def agreement(self, proof: Proof, segment: Segment) -> float:
        """Of a proved ID with the median sample of a segment."""
        first, end = np.searchsorted(self._numbers, (segment.start, segment.end))
        return float(np.median(proof.agreement(self._joined(self._soft)[first:end])))

    def segments(self) -> dict[Proof, list[Segment]]:
        """The stretches that carry each ID. Marks under different keys can lie on top of each other."""
        soft = self._joined(self._soft)
        found: dict[Proof, list[Segment]] = {proof: [] for proof in self.identifier.proofs}
        for key in {proof.key for proof in found}:
            proofs, fingerprint = [proof for proof in found if proof.key == key], self.reader.keys[key].fingerprint
            labels = claims(soft, proofs, np.array(self._shots))
            for a, b in runs(labels):
                if labels[a] >= 0:
                    proof, start, end = proofs[labels[a]], self._numbers[a], self._numbers[b - 1] + 1
                    place, region = (start, end, self.times[start], self.times[end]), mode(self._regions[a:b])
                    found[proof].append(Segment(proof.id, *place, proof.false_alarm, fingerprint, region))
        return found

    def region(self, proof: Proof) -> Region | None:
        """That of the sample in which an ID reads best."""
        return self._regions[int(proof.agreement(self._pooled_soft()).argmax())]

    def unclaimed(self) -> list[tuple[int, int, np.ndarray]]:
        """The start, end and soft bits [key, bit] of each stretch within a shot that no proved ID explains."""
        soft = self._pooled_soft()
        shots = np.where(attribute(soft, self.identifier.proofs) < 0, self._shots, -1)
        return [(self._numbers[a], self._numbers[b - 1] + 1, soft[a:b].sum(0)) for a, b in runs(shots) if shots[a] >= 0]

    def word(self, segments: Sequence[Segment], key: int | None) -> np.ndarray:
        """The bits that `segments` show, or with none the whole file; by default under the key with the best pilot."""
        soft = self._pooled_soft()
        parts = [soft[slice(*np.searchsorted(self._numbers, (s.start, s.end)))] for s in segments]
        total = np.concatenate(parts or [soft]).sum(0)
        return total[total[:, WORD_BITS:].sum(1).argmax() if key is None else key, :WORD_BITS] > 0

    def _joined(self, blocks: list[np.ndarray]) -> np.ndarray:
        """[samples, key, bit]"""
        return np.concatenate(blocks) if blocks else np.zeros((0, len(self.reader.keys), WORD_BITS), np.float32)

    def _pooled_soft(self) -> np.ndarray:
        return self._joined(self._soft) + self._joined(self._gained)

    def _sample_latest(self) -> None:
        """A shot's last frame is a sample too, so that a segment can reach its end."""
        if self._latest and self._held[-1].number < self.frames - 1:
            sample = self._between.pop() if self._between else None
            self._held.append(sample or Sample(self._latest, self.frames - 1, self._shot, False, self._region))

    def _read_until(self, end: int) -> None:
        frames = sorted((each for each in self._held + self._between if each.number < end), key=lambda s: s.number)
        samples = [sample for sample in self._held if sample.number < end]
        self._held, self._between = self._held[len(samples) :], self._between[len(frames) - len(samples) :]
        self._settled = end
        if not samples:
            return
        block = self._skimmed(samples) or self._searched(samples)
        numbers = [sample.number for sample in block.samples]
        self._numbers += numbers
        self._shots += [sample.shot for sample in block.samples]
        self._regions += [each.region(how.box) for each, how in zip(block.samples, block.corrections, strict=True)]
        self._soft.append(block.soft)
        self._gained.append(block.gained)
        self._correction = block.corrections[-1]
        self.was_moved |= any(each.pose.moves or each.box != WHOLE for each in block.corrections)
        plain = (proof for proof in self.identifier.proofs if proof.agreement(block.soft).min() > PLAIN)
        self._plain = next(plain, None) if block.corrections[0] is self._correction else None
        if self._on_frame:
            for frame in frames:
                correction = block.corrections[max(bisect.bisect_right(numbers, frame.number) - 1, 0)]
                self._on_frame(frame.grid(correction.box), correction)

    def _skimmed(self, samples: list[Sample]) -> _Block | None:
        """A few of the samples, if they all plainly carry on with the last block's ID."""
        if self._plain is None:
            return None
        block, _ = self._read(_thinned(samples))
        return block if self._plain.agreement(block.soft).min() > PLAIN else None

    def _searched(self, samples: list[Sample]) -> _Block:
        """Each new shot is searched. Only the thorough search of a whole block grows rarer while it keeps failing."""
        thorough = self._blocks_until_search <= 0
        if self._is_barren:
            self._correction = Correction()
            block = self._recovered(blended(samples), thorough)
            block.stand_for(len(samples))
        if not self._is_barren or block.has_lead:
            block = self._recovered(samples, thorough)
        self._is_barren = not block.has_lead
        self._blocks_until_search -= 1
        if not block.lost.all():
            self._search_pause = self._blocks_until_search = 0
        elif thorough:
            self._search_pause = self._blocks_until_search = min(4 * self._search_pause + 3, _MAX_SEARCH_PAUSE)
        return block

    def _read(self, samples: list[Sample]) -> tuple[_Block, Reading]:
        reading = self.reader.read(grids_of(samples, self._correction.box), self._correction)
        soft, lost = reading.soft.copy(), np.ones(len(samples), bool)
        return _Block(samples, soft, np.zeros_like(soft), reading.corrections, lost), reading

    def _recovered(self, samples: list[Sample], thorough: bool) -> _Block:
        block, reading = self._read(samples)
        self._explain(block)
        self._follow(block, reading)
        if block.lost.all() and len(samples) > 1:
            fresh = np.array([sample.fresh for sample in samples])
            pooled = self.reader.pool(reading, grids_of(samples, self._correction.box), fresh)
            block.take(np.arange(len(samples)), pooled)
            block.has_lead = pooled.merit > _SEARCH_MARGIN or self.reader.may_show_mark(reading)
            if self.identifier.test(pooled.total):
                block.lost = self._lost(block.soft + block.gained)
        searched = np.flatnonzero(block.lost & thorough)
        if len(searched) > 1 or len(searched) == len(samples):
            self._search(block, searched, reading, thorough=True)
        for places in block.shots():
            first, last = samples[places[0]], samples[places[-1]]
            is_new = first.shot >= samples[0].number or not self._is_barren
            if is_new and last.number - first.number >= _SHORTEST_SHOT and not np.array_equal(places, searched):
                self._search(block, places, reading, thorough=False)
        block.has_lead |= not block.lost.all()
        return block

    def _follow(self, block: _Block, reading: Reading) -> None:
        """A mark that is lost towards an end of its shot may only have drifted."""
        for start, end in runs(np.array([sample.shot for sample in block.samples])):
            places, samples = np.arange(start, end), block.samples[start:end]
            if block.lost[[start, end - 1]].any() and 1 < block.lost[places].sum() < len(places):
                grids, times = grids_of(samples, reading.correction.box), np.array([each.number for each in samples])
                followed = self.reader.follow(grids, self.reader.part(reading, places), times)
                followed = followed and self._unbiased(followed)
                if followed and (lost := self._lost(followed.soft)).sum() < block.lost[places].sum():
                    block.take(places, followed)
                    block.lost[places] = lost

    def _unbiased(self, reading: Reading) -> Reading:
        """Along a drift, a faint sample may owe its likeness to the fit. It helps to prove an ID, and no more."""
        if not reading.drift:
            return reading
        is_shown = np.max([proof.agreement(reading.soft) for proof in self.identifier.proofs], 0) > SHOWN_WHEN_FITTED
        soft = reading.soft * is_shown[:, None, None]
        drift = [
            pose if shown else reading.correction.pose for pose, shown in zip(reading.drift, is_shown, strict=True)
        ]
        return replace(reading, soft=soft, gained=reading.total - soft.sum(0), drift=drift)

    def _search(self, block: _Block, places: np.ndarray, reading: Reading, *, thorough: bool) -> None:
        current, samples = self.reader.part(reading, places), [block.samples[place] for place in places]
        best, is_proved = Recovery(self.reader, self.identifier, samples, thorough=thorough).run(current)
        is_likely = best.merit > max(current.merit, 0) + _SEARCH_MARGIN
        block.has_lead |= is_likely and best.merit > LEAD_MERIT
        # A likely pose is worth keeping for a faint mark, but never at the cost of one under which an ID was proved.
        if is_proved or (is_likely and not self.identifier.proofs):
            block.take(places, self._unbiased(best))
        if is_proved:
            block.lost[places] = self._lost(block.soft[places] + block.gained[places])

    def _explain(self, block: _Block) -> None:
        """Try to prove an ID from the samples that carry none so far: all together, by shot, and in parts."""
        lost = block.lost = self._lost(block.soft)
        places = np.flatnonzero(lost)
        parts = [places, *block.shots(), *np.array_split(places, 2), *np.array_split(places, 4)]
        for part in {part.tobytes(): part for part in parts if len(part)}.values():
            if block.lost[part].all() and self.identifier.test(block.soft[part].sum(0), part=len(part) < len(places)):
                block.lost = self._lost(block.soft)

    def _lost(self, soft: np.ndarray) -> np.ndarray:
        proofs = self.identifier.proofs
        lost = attribute(soft, proofs) < 0
        if proofs:
            agreements = np.max([proof.agreement(soft) for proof in proofs], 0)
            # One loud sample may be a shot's first, which is marked more strongly than the rest.
            if (agreements > LOUD).sum() > 1:
                return lost | (agreements < CARRIED)
        faint = any(proof.agreement(soft[lost].sum(0)) > CARRIED for proof in proofs)
        return np.zeros_like(lost) if faint else lost


def _thinned(samples: list[Sample]) -> list[Sample]:
    """Counted from the last, which the next block's first must be able to follow on from."""
    return [each for n, each in enumerate(samples, 1 - len(samples)) if n % _EASY_STEP == 0 or each.stands_alone]
