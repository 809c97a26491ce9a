"""Comparing a copy's pictures with its original's, in one pass and a short record of each frame."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, pairwise

import numpy as np

from flowmark.comparing.alignment import outline_distance
from flowmark.comparing.changes import (
    PROVING_LOG_ODDS,
    Change,
    Suspect,
    box_around,
    find_suspects,
    link_suspects,
    proving_log_odds,
)
from flowmark.comparing.differences import Difference, Differencer
from flowmark.comparing.following import DISTANCE_FLOOR, FAR_DISTANCE, LOST_DISTANCE, Follower, Match, is_clearly_nearer
from flowmark.comparing.library import Library
from flowmark.comparing.ordering import changed_rates, find_order, frame_period
from flowmark.comparing.original import Original
from flowmark.comparing.sound import Passage
from flowmark.comparing.treatment import Treatment, describe_treatment, displayed_size
from flowmark.comparing.views import placed
from flowmark.media.picture import Picture
from flowmark.timeline.anchors import UNKNOWN

_CANDIDATES = 16
_RECORD = np.dtype(
    [
        ("numbers", np.int32, _CANDIDATES),
        ("distances", np.float16, _CANDIDATES),
        ("placement", np.float32, (3, 3)),
        ("seconds", np.float64),
        ("colour_shift", np.float32),
        ("is_foreign", bool),
        ("is_checked", bool),
    ]
)
_VOUCHING_DISTANCE, _VOUCHING_SHARE = 0.25, 0.12
"""In a frame that is more worn than this, or shows less of the original, an edit could go unseen."""
_DOUBTFUL_LOG_ODDS = PROVING_LOG_ODDS - 1.5
_RETRY_RATIO, _RETRY_REACH = 3, 600


@dataclass(frozen=True)
class Comparison:
    indices: np.ndarray
    """Each frame's number in the original, or UNKNOWN."""
    is_foreign: np.ndarray
    """Whether it surely is not the original's."""
    is_checked: np.ndarray
    """Whether it was compared closely enough to vouch for what no change names."""
    offsets: np.ndarray | None
    """Where the frame rate was converted: how many of its frames the original's clock is ahead of the copy's."""
    seconds: np.ndarray
    """One more than there are frames: the last is when the copy ends."""
    original_seconds: np.ndarray
    changes: Sequence[Change]
    treatment: Treatment | None
    is_search_conclusive: bool
    """Whether footage of the original, however framed, would have been found."""

    @property
    def footage(self) -> str:
        if (self.indices == UNKNOWN).all():
            return "different" if self.is_search_conclusive and self.is_foreign.mean() > 0.5 else "unchecked"
        if self.changes or self.is_foreign.any():
            return "altered"
        return "same" if self.is_checked.all() else "unchecked"

    def passages(self) -> Iterator[Passage]:
        """The stretches that play on as the original does."""
        steps = self.indices - np.arange(len(self.indices)) if self.offsets is None else self.offsets
        steps = np.where(self.indices == UNKNOWN, np.inf, steps)
        for start, end in pairwise([0, *(np.flatnonzero(steps[1:] != steps[:-1]) + 1).tolist(), len(steps)]):
            if self.indices[start] != UNKNOWN:
                # Where the same frames play faster or slower, the sound is held to the passage's beginning.
                opening = slice(start, min(start + 12, end))
                offset = np.median(self.original_seconds[self.indices[opening]] - self.seconds[opening])
                yield Passage(float(self.seconds[start]), float(self.seconds[end]), float(offset))


def compare(
    read: Callable[[], Iterable[Picture]],
    original: Original,
    claimed: np.ndarray | None = None,
    *,
    is_framed_whole: bool = False,
    on_difference: Callable[[int, Difference], object] | None = None,
) -> Comparison:
    """`read` gives the copy's pictures, maybe twice. The rest is what their mark says, if it was read.

    `claimed` is each one's index, or UNKNOWN. `is_framed_whole` is whether the mark still fills the picture, upright.
    """
    walk = _Walk(Library(original), on_difference=on_difference)
    claimed = np.zeros(0, int) if claimed is None else claimed
    known = np.flatnonzero(claimed != UNKNOWN)
    for position, picture in enumerate(read()):
        later = known[min(int(known.searchsorted(position)), len(known) - 1)] if len(known) else None
        lead = None if later is None else max(int(claimed[later] - later) + position, 0)
        walk.add(picture, lead if later == position else None, lead)
    if retries := walk.retries():
        for position, picture in enumerate(islice(read(), max(retries) + 1)):
            if position in retries:
                walk.retry(position, picture, *retries[position])
    claimed = np.pad(claimed, (0, max(len(walk.records) - len(claimed), 0)), constant_values=UNKNOWN)
    return walk.conclude(claimed, is_framed_whole)


class PassingComparison:
    """Compares pictures on their way to another reader, so that an untouched copy is decoded only once."""

    def __init__(self, original: Original) -> None:
        self._walk: _Walk | None = _Walk(Library(original), searches=False)

    def watch(self, pictures: Iterable[Picture]) -> Iterator[Picture]:
        for position, picture in enumerate(pictures):
            match = self._walk and self._walk.add(picture, None, None)
            if match and (match.distance > FAR_DISTANCE or not match.allows(position)):
                self._walk = None
            yield picture

    def if_untouched(self, claimed: np.ndarray) -> Comparison | None:
        """Anything else needs `compare`, which has the indices from the start, and searches."""
        places = np.arange(len(claimed))
        if self._walk is None or ((claimed != places) & (claimed != UNKNOWN)).any():
            return None
        comparison = self._walk.conclude(claimed, is_framed_whole=False)
        is_whole = len(places) == len(comparison.original_seconds) and (comparison.indices == places).all()
        return comparison if is_whole and comparison.footage == "same" else None


class _Walk:
    def __init__(
        self,
        library: Library,
        *,
        searches: bool = True,
        on_difference: Callable[[int, Difference], object] | None = None,
    ) -> None:
        self._library, self._on_difference = library, on_difference
        self._follower, self._differencer = Follower(library, searches=searches), Differencer()
        self._records = bytearray()
        self._suspects: dict[int, list[Suspect]] = {}
        self._size = (0.0, 0.0)

    @property
    def records(self) -> np.ndarray:
        return np.frombuffer(self._records, _RECORD)

    def add(self, picture: Picture, index: int | None, lead: int | None) -> Match:
        position, self._size = len(self.records), displayed_size(picture)
        self._records += bytes(_RECORD.itemsize)
        match = self._follower.follow(position, picture, index, lead)
        self._record(position, picture, match)
        is_suspect = any(each.log_odds > _DOUBTFUL_LOG_ODDS for each in self._suspects.get(position, ()))
        if is_suspect and (better := self._follower.reconsider(position, picture, match)) is not match:
            self._record(position, picture, better)
        return match

    def retries(self) -> dict[int, tuple[int, np.ndarray]]:
        """Frames that matched poorly, each with the frame and the placement that the next good one leads back to."""
        records = self.records
        nearest, numbers = records["distances"][:, 0].astype(float), records["numbers"][:, 0]
        if not (matched := nearest <= LOST_DISTANCE).any():
            return {}
        good = np.flatnonzero(
            nearest <= min(_RETRY_RATIO * (np.median(nearest[matched]) + DISTANCE_FLOOR), LOST_DISTANCE)
        )
        retries = {}
        for position in np.setdiff1d(np.arange(good[-1]), good).tolist():
            later = good[good.searchsorted(position)]
            number, placement = int(numbers[later] - later + position), records["placement"][later]
            is_tried = number in records["numbers"][position] and (placement == records["placement"][position]).all()
            if later - position <= _RETRY_REACH and number >= 0 and not is_tried:
                retries[position] = number, placement.astype(float)
        return retries

    def retry(self, position: int, picture: Picture, number: int, placement: np.ndarray) -> None:
        match = self._follower.retry(picture, number, placement)
        if is_clearly_nearer(match.distance, float(self.records["distances"][position, 0])):
            self._record(position, picture, match)

    def conclude(self, claimed: np.ndarray, is_framed_whole: bool) -> Comparison:
        records, original_seconds = self.records, self._library.original.seconds
        shown, is_checked = records["seconds"], records["is_checked"].copy()
        candidates = records["numbers"], records["distances"]
        order = find_order(*candidates, claimed[: len(records)], records["is_foreign"], shown, original_seconds)
        seconds = np.append(shown, shown[-1] + frame_period(shown))
        changes = []
        for trail in link_suspects(each for position in sorted(self._suspects) for each in self._suspects[position]):
            change = trail.change()
            if trail.log_odds >= proving_log_odds(float(records["distances"][change.clearest, 0])):
                changes.append(_located(change, order.indices, records["placement"], seconds))
            elif trail.log_odds >= _DOUBTFUL_LOG_ODDS:
                is_checked[change.start : change.end] = False
        return Comparison(
            indices=order.indices,
            is_foreign=records["is_foreign"],
            is_checked=is_checked,
            offsets=order.offsets if order.by_time else None,
            seconds=seconds,
            original_seconds=original_seconds,
            changes=sorted(changes, key=lambda change: change.start),
            treatment=self._treatment(records[order.indices != UNKNOWN], shown),
            is_search_conclusive=(self._library.is_searched_whole or bool((claimed != UNKNOWN).any()))
            and (is_framed_whole or self._follower.has_seen_landmarks),
        )

    def _treatment(self, matched: np.ndarray, seconds: np.ndarray) -> Treatment | None:
        if not len(matched):
            return None
        some, first = matched[:: -(-len(matched) // 200)], self._library.any_picture()
        rates = changed_rates(self._library.original.seconds, seconds)
        bars = self._follower.bars.added_to(self._library.view(int(matched["numbers"][len(matched) // 2, 0])).luma)
        sizes = displayed_size(first), self._size
        return describe_treatment(some["placement"].astype(float), sizes, bars, some["colour_shift"], rates)

    def _record(self, position: int, picture: Picture, match: Match) -> None:
        record = self.records[position]
        nearest = match.nearest(_CANDIDATES)
        record["numbers"], record["distances"] = UNKNOWN, 2
        record["distances"][: len(nearest)] = match.distances[nearest]
        record["placement"], record["seconds"] = match.placement / match.placement[2, 2], picture.seconds
        original = self._library.view(match.number)
        outline = outline_distance(match.view, original)
        is_unlike = match.is_lost and outline > LOST_DISTANCE
        record["is_foreign"], record["is_checked"] = is_unlike and not picture.damaged, False
        self._suspects.pop(position, None)
        # What a decoder guessed after damage is no one's edit.
        if match.is_lost or picture.damaged:
            return
        record["numbers"][: len(nearest)] = match.numbers[nearest]
        beside = [n for n in (match.number - 1, match.number + 1) if 0 <= n < self._library.frames]
        difference = self._differencer.between(match.view, original, self._library.views(beside))
        if self._on_difference:
            self._on_difference(position, difference)
        share = difference.shown.mean() / self._follower.bars.lit_share(original.luma)
        record["colour_shift"] = difference.colour_shift
        record["is_checked"] = max(match.distance, outline) < _VOUCHING_DISTANCE and share > _VOUCHING_SHARE
        if suspects := find_suspects(position, difference.log_odds(), match.placement):
            self._suspects[position] = suspects


def _located(change: Change, indices: np.ndarray, placements: np.ndarray, seconds: np.ndarray) -> Change:
    return replace(
        change,
        original_frame=int(indices[change.clearest]),
        original_box=box_around(placed(np.linalg.inv(placements[change.clearest]), change.box.corners())),
        start_seconds=float(seconds[change.start]),
        end_seconds=float(seconds[change.end]),
    )
