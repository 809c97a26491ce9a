"""Following a copy through its original, frame by frame, and searching again whenever the likeness drops."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from flowmark.comparing.alignment import Landmarks, distances, refined, shares_a_part, usual_placements
from flowmark.comparing.library import Library
from flowmark.comparing.views import WHOLE, Bars, CopyFrame, GridView
from flowmark.format.frame_index import INDEX_PERIOD
from flowmark.media.picture import Picture

DISTANCE_FLOOR = 0.002
"""Distances are compared as ratios, above what the mark itself adds."""
CODEC_RATIO = 1.65
"""A codec that holds a picture back leaves it up to this many times farther from its own frame than from another."""
LOST_DISTANCE = 0.45
"""Beyond it, a picture is the original's only if a part of it plainly is. CRF 45 at 360p mostly stays under it."""
FAR_DISTANCE = 0.1
"""Beyond it, another frame or placement is worth a search. CRF 30 mostly stays under it."""
_CLOSE_DISTANCE, _HOPELESS_DISTANCE = 0.02, 0.6
_AMPLE_LANDMARKS = 300
_BETTER = 0.7
_NEAR, _WIDE = 3, 40
_SHAKE_MEMORY, _SHAKE_CHECK = 12, 16
_FIRST_PAUSE, _LOST_PAUSE, _LONGEST_PAUSE = 6, 20, 200
_LANDMARK_SIDE = 800


@dataclass(frozen=True)
class Match:
    """A copy's frame under one placement, against some of the original's."""

    placement: np.ndarray
    view: GridView
    numbers: np.ndarray
    distances: np.ndarray
    expected: tuple[int, ...] = ()
    timed: int = -1
    """The frame that was expected by the clock."""
    is_lost: bool = False

    @cached_property
    def number(self) -> int:
        return int(self.numbers[self.distances.argmin()])

    @cached_property
    def distance(self) -> float:
        return float(self.distances.min())

    def nearest(self, count: int) -> np.ndarray:
        """Places in `numbers`: the nearest frame's, then those that were expected, which may be as near."""
        order = self.distances.argsort(kind="stable")
        is_other = ~np.isin(self.numbers[order[1:]], self.expected)
        return np.append(order[0], order[1:][is_other.argsort(kind="stable")])[:count]

    def allows(self, number: int, reach: int = 0) -> bool:
        """Whether compression could explain why this frame, or one within `reach` of it, is not the nearest."""
        own = self.distances[np.abs(self.numbers - number) <= reach].min(initial=np.inf)
        return bool(own + DISTANCE_FLOOR <= CODEC_RATIO * (self.distance + DISTANCE_FLOOR))

    def beats(self, other: "Match") -> bool:
        return is_clearly_nearer(self.distance, other.distance)


def is_clearly_nearer(distance: float, other: float) -> bool:
    return distance + DISTANCE_FLOOR < _BETTER * (other + DISTANCE_FLOOR)


class Follower:
    """It expects the copy to go on frame for frame or second for second, until the pictures contradict that."""

    def __init__(self, library: Library, *, searches: bool = True) -> None:
        self._library, self._searches, self.bars = library, searches, Bars()
        self._placement = WHOLE
        self._frame_offset, self._time_offset = 0, 0.0
        self._usual = _CLOSE_DISTANCE / 2
        self._shaken_until = self._search_due = self._shake_check_due = 0
        self._pause = _FIRST_PAUSE
        self._was_lost, self._last_found = False, -1
        self.has_seen_landmarks = False
        """Whether a search had enough of them in both pictures to find any placement."""

    def follow(self, position: int, picture: Picture, index: int | None, lead: int | None) -> Match:
        """`index` is what the frame's mark says, and `lead` what that of a later frame suggests."""
        frame = CopyFrame(picture, self.bars)
        by_count, by_time = position + self._frame_offset, self._frame_at(picture.seconds + self._time_offset)
        claimed = [] if index is None else self._unwrapped(index, by_count)[:1]
        resumed = [self._last_found + 1] * self._was_lost
        numbers = self._around([*claimed, by_count, by_time, *resumed], _NEAR, at_hand=position)
        match = self._match(frame.view(self._placement), self._placement, numbers)
        has_dropped = match.distance > 2 * self._usual + DISTANCE_FLOOR
        if has_dropped and not any(map(match.allows, claimed)):
            wide = self._match(match.view, match.placement, self._around(resumed or [by_count], _WIDE))
            match = self._recentred(wide, numbers) if wide.beats(match) else match
        is_check_due = position >= self._shake_check_due
        self._shake_check_due = (position // _SHAKE_CHECK + 1) * _SHAKE_CHECK
        if has_dropped or position < self._shaken_until or is_check_due:
            match = self._steadied(frame, match, position, [*claimed, by_count][0])
        if self._is_search_due(position, match, is_confirmed=any(map(match.allows, claimed))):
            leads = [] if lead is None else self._unwrapped(lead, by_count)
            match = self._recentred(self._searched(frame, match, leads, self._clipped(by_count)), numbers)
        self._was_lost = self._is_lost(match)
        if not self._was_lost:
            self._adopt(match, position, picture.seconds, by_count, by_time, claimed)
        elif self._last_found < 0 and match.distance < _HOPELESS_DISTANCE:
            self._placement = match.placement
        expected = (*claimed, by_count, by_time, by_time + 1, position)
        return replace(match, expected=expected, timed=by_time, is_lost=self._was_lost)

    def expect_new_shot(self, position: int) -> None:
        """However long the likeness has been lost, it may come back here."""
        self._pause, self._search_due = _LOST_PAUSE if self._was_lost else _FIRST_PAUSE, position

    def retry(self, picture: Picture, number: int, placement: np.ndarray) -> Match:
        """A second look, from where the frames after this one were found."""
        match = self._settled(CopyFrame(picture, self.bars), placement, self._around([number], _NEAR), number)
        return replace(match, is_lost=self._is_lost(match))

    def reconsider(self, position: int, picture: Picture, match: Match) -> Match:
        """Before a frame is called altered: it may be an unaltered frame from elsewhere in the same scene."""
        if position < self._search_due or not self._searches:
            return match
        self._postpone_search(position)
        better = self._recentred(self._first_close(match, self._elsewhere(match)), match.numbers)
        if not better.beats(match):
            return match
        self._adopt(better, position, picture.seconds, -1, -1, [])
        return better

    def _is_lost(self, match: Match) -> bool:
        return match.distance > LOST_DISTANCE and not shares_a_part(match.view, self._library.view(match.number))

    def _adopt(
        self, match: Match, position: int, seconds: float, by_count: int, by_time: int, claimed: list[int]
    ) -> None:
        self._placement, self._last_found = match.placement, match.number
        self._usual = min(match.distance, 1.02 * self._usual) if match.distance < 2 * self._usual else match.distance
        is_read = any(map(match.allows, claimed))
        number = claimed[0] if is_read else match.number
        if is_read or not match.allows(by_count):
            self._frame_offset = number - position
        if abs(number - by_time) > 1 and (is_read or not match.allows(by_time, 1)):
            self._time_offset = float(self._library.original.seconds[number]) - seconds

    def _is_search_due(self, position: int, match: Match, *, is_confirmed: bool) -> bool:
        """At once when the likeness is lost, and ever more rarely while it stays poor."""
        if self._is_lost(match):
            if not self._was_lost:
                self.expect_new_shot(position)
        elif match.distance < max(3 * self._usual, FAR_DISTANCE if position or is_confirmed else _CLOSE_DISTANCE):
            return False
        if position < self._search_due or not self._searches:
            return False
        self._postpone_search(position)
        return True

    def _postpone_search(self, position: int) -> None:
        self._search_due, self._pause = position + self._pause, min(2 * self._pause, _LONGEST_PAUSE)

    def _steadied(self, frame: CopyFrame, match: Match, position: int, expected: int) -> Match:
        """A placement moves only when it must, since moving it could hide a frame dropped from a pan."""
        loose = self._match(match.view, match.placement, match.numbers, shaken=True)
        if loose.distance + DISTANCE_FLOOR / 2 < 0.8 * (match.distance + DISTANCE_FLOOR / 2):
            self._shaken_until = position + _SHAKE_MEMORY
        elif position >= self._shaken_until:
            return match
        return self._nearest_or_expected(frame, loose, expected)

    def _nearest_or_expected(self, frame: CopyFrame, match: Match, expected: int) -> Match:
        """In a pan, a neighbouring frame fits about as well under a shifted placement. It must fit clearly better."""

        def fitted_to(number: int) -> Match:
            placement, view = refined(frame, match.placement, match.view, self._library.view(number))
            return self._match(view, placement, match.numbers, shaken=True)

        if match.number == expected or expected not in match.numbers or abs(match.number - expected) > 2 * _NEAR:
            return fitted_to(match.number)
        nearest, kept = fitted_to(match.number), fitted_to(expected)
        return kept if kept.allows(expected) and not nearest.beats(kept) else nearest

    def _searched(self, frame: CopyFrame, match: Match, leads: list[int], expected: int) -> Match:
        return self._first_close(match, self._attempts(frame, match, leads, expected))

    def _first_close(self, best: Match, attempts: Iterable[Match | None]) -> Match:
        """None parts the attempts into rounds, each dearer than the last, which only a poor match goes on to."""
        for attempt in attempts:
            if attempt is None and best.distance < FAR_DISTANCE:
                break
            # Among many placements, one that shows little of the original can fit it by chance.
            if attempt is not None and attempt.beats(best) and attempt.distance < _HOPELESS_DISTANCE:
                best = attempt
                if best.distance < _CLOSE_DISTANCE:
                    break
        return best

    def _attempts(self, frame: CopyFrame, match: Match, leads: list[int], expected: int) -> Iterator[Match | None]:
        library, picture = self._library, frame.picture
        led = [self._match(match.view, match.placement, self._around([lead], _NEAR)) for lead in leads]
        yield from led
        if led:
            yield None
        likely = list(dict.fromkeys([*leads, expected]))
        numbers = self._around(likely, _NEAR)
        placements = usual_placements(picture.aspect, library.any_picture().aspect)
        usual = min((self._match(frame.view(each), each, numbers) for each in placements), key=lambda m: m.distance)
        yield usual
        if not leads:
            yield from self._elsewhere(match)
        yield None
        yield self._settled(frame, usual.placement, numbers, likely[0])
        sides: dict[bool, Landmarks] = {}
        for candidates in (likely, library.spread_frames()):
            for mirrored in (False, True):
                yield None
                own = sides[mirrored] = sides.get(mirrored) or Landmarks.of(picture, _LANDMARK_SIDE, mirrored=mirrored)
                counts = (len(each.points) for each in (own, *map(library.landmarks, candidates)))
                self.has_seen_landmarks |= min(counts) >= _AMPLE_LANDMARKS
                found = [(*each, n) for n in candidates for each in library.landmarks(n).placements_in(own)]
                for _, placement, number in sorted(found, key=lambda each: -each[0])[:2]:
                    reach = _NEAR if number in leads else _WIDE
                    yield self._settled(frame, placement, self._around([number], reach), likely[0])
            if leads and candidates is likely:
                yield None
                yield from self._elsewhere(match)

    def _elsewhere(self, match: Match) -> Iterator[Match]:
        for number in self._library.lookalikes(match.view):
            yield self._match(match.view, match.placement, self._around([number], _NEAR))

    def _settled(self, frame: CopyFrame, placement: np.ndarray, numbers: np.ndarray, expected: int) -> Match:
        """Frame and placement are found in turns, since in a moving shot either can stand in for the other."""
        match, tried = self._match(frame.view(placement), placement, numbers, shaken=True), set[int]()
        while match.number not in tried and len(tried) < 8:
            tried.add(match.number)
            placement, view = refined(frame, match.placement, match.view, self._library.view(match.number))
            match = self._match(view, placement, np.union1d(numbers, self._around([match.number], _NEAR)), shaken=True)
        return match if match.number == expected else self._nearest_or_expected(frame, match, expected)

    def _recentred(self, match: Match, numbers: np.ndarray) -> Match:
        """With the neighbours of its nearest frame, beside those that were expected."""
        wanted = np.union1d(numbers, self._around([match.number], _NEAR))
        if not len(missing := np.setdiff1d(wanted, match.numbers)):
            return match
        more = self._match(match.view, match.placement, missing)
        return replace(
            match, numbers=np.append(match.numbers, missing), distances=np.append(match.distances, more.distances)
        )

    def _match(self, view: GridView, placement: np.ndarray, numbers: np.ndarray, *, shaken: bool = False) -> Match:
        numbers = np.sort(numbers)
        return Match(placement, view, numbers, distances(view, self._library.views(numbers.tolist()), shaken=shaken))

    def _around(self, centres: Iterable[int], reach: int, at_hand: int = -1) -> np.ndarray:
        near = {n for centre in map(self._clipped, centres) for n in range(centre - reach, centre + reach + 1)}
        near |= {at_hand} if self._library.holds(at_hand) else set()
        return np.array(sorted(n for n in near if 0 <= n < self._library.frames))

    def _clipped(self, number: int) -> int:
        return min(max(number, 0), self._library.frames - 1)

    def _frame_at(self, seconds: float) -> int:
        return self._clipped(int(self._library.original.seconds.searchsorted(seconds + 1e-3, "right")) - 1)

    def _unwrapped(self, index: int, expected: int) -> list[int]:
        """The frames that carry an index, nearest to the expected one first."""
        return sorted(range(index % INDEX_PERIOD, self._library.frames, INDEX_PERIOD), key=lambda n: abs(n - expected))
