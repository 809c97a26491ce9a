"""What has been seen of an original, within a fixed memory, and searching it for a picture."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache

import numpy as np

from flowmark.comparing.alignment import Landmarks
from flowmark.comparing.original import Original
from flowmark.comparing.views import CELLS, GridView, shrunk
from flowmark.errors import FlowMarkError
from flowmark.media.picture import Picture

_VIEWS_KEPT, _PICTURES_KEPT = 160, 12
_LONGEST_SKIP = 48
_SPAN_FRAMES = 250
_SPANS_TRIED, _SPANS_KEPT = 6, 24
_LANDMARK_SIDE, _LANDMARK_FRAMES, _LANDMARK_SPACING = 560, 10, 30


class Library:
    def __init__(self, original: Original) -> None:
        self.original, self.frames = original, len(original.seconds)
        self._views: OrderedDict[int, GridView] = OrderedDict()
        self._pictures: OrderedDict[int, Picture] = OrderedDict()
        self._reading: Iterator[tuple[int, Picture]] | None = None
        self._next = 0
        self._span_starts = np.union1d(original.keyframes, np.arange(0, self.frames, _SPAN_FRAMES))
        self.is_searched_whole = self.frames <= _SPANS_TRIED * _SPAN_FRAMES
        self.landmarks = lru_cache(2 * _LANDMARK_FRAMES)(self._landmarks)
        self._thumbnails = lru_cache(_SPANS_KEPT)(self._span_thumbnails)

    def views(self, numbers: Iterable[int]) -> list[GridView]:
        """Of rising numbers."""
        return [self.view(number) for number in numbers]

    def view(self, number: int) -> GridView:
        if number not in self._views:
            self._read_up_to(number)
        self._views.move_to_end(number)
        return self._views[number]

    def holds(self, number: int) -> bool:
        return number in self._views

    def any_picture(self) -> Picture:
        """For its size and shape."""
        return next(iter(self._pictures.values()))

    def lookalikes(self, copy: GridView) -> Iterator[int]:
        """The frame most like `copy` in a short original, or in each of the likeliest spans of a long one."""
        if self.is_searched_whole:
            yield int(_likeness(self._thumbnails(0, self.frames), copy).argmax())
            return
        keyframes, thumbnails = self._keyframe_thumbnails
        edges, budget = np.append(self._span_starts, self.frames).tolist(), _SPANS_TRIED * _SPAN_FRAMES
        likeliest = np.searchsorted(self._span_starts, keyframes[np.argsort(-_likeness(thumbnails, copy))])
        for span in dict.fromkeys(max(each - back, 0) for each in likeliest[:budget].tolist() for back in (0, 1)):
            start, end = edges[span : span + 2]
            yield start + int(_likeness(self._thumbnails(start, end), copy).argmax())
            if (budget := budget - (end - start)) <= 0:
                return

    def spread_frames(self) -> list[int]:
        """Where to look for landmarks when nothing says which part of the original a picture shows."""
        frames = np.arange(self.frames) if self.is_searched_whole else self.original.keyframes
        count = min(_LANDMARK_FRAMES, 1 + self.frames // _LANDMARK_SPACING, len(frames))
        return frames[(2 * np.arange(count) + 1) * len(frames) // (2 * count)].tolist()

    def _landmarks(self, number: int) -> Landmarks:
        return Landmarks.of(self._picture(number), _LANDMARK_SIDE)

    def _picture(self, number: int) -> Picture:
        return self._pictures.get(number) or next(self.original.pictures(number))[1]

    def _read_up_to(self, wanted: int) -> None:
        keyframes = self.original.keyframes
        keyframe = keyframes[keyframes.searchsorted(wanted, "right") - 1]
        if self._reading is None or wanted < self._next or keyframe > self._next + _LONGEST_SKIP:
            # Footage that plays backwards would otherwise decode its whole group again for each frame.
            self._reading = self.original.pictures(max(wanted - _LONGEST_SKIP, keyframe))
        for number, picture in self._reading:
            self._next = number + 1
            if number >= wanted - _LONGEST_SKIP:
                # A packet that gave no frame leaves a number out; the next frame stands in for it.
                _remember(self._views, min(number, wanted), GridView(picture.grid()), _VIEWS_KEPT)
                _remember(self._pictures, number, picture, _PICTURES_KEPT)
            if number >= wanted:
                return
        raise FlowMarkError(f"The original ends after {self._next:,} of the {self.frames:,} frames that it lists.")

    def _span_thumbnails(self, start: int, end: int) -> np.ndarray:
        numbered = zip(range(start, end), self.original.pictures(start), strict=False)
        return np.stack([GridView(picture.grid()).thumbnail() for _, (_, picture) in numbered])

    @cached_property
    def _keyframe_thumbnails(self) -> tuple[np.ndarray, np.ndarray]:
        numbers, thumbnails, due = [], [], 0
        # Where every frame is a keyframe, a few in each span say as much.
        for number, picture in self.original.keyframe_pictures():
            if number >= due:
                numbers.append(number)
                thumbnails.append(GridView(picture.grid()).thumbnail().astype(np.float16))
                due = number + _LONGEST_SKIP // 2
        return np.array(numbers), np.stack(thumbnails)


def _remember(cache: OrderedDict, number: int, value: object, size: int) -> None:
    cache[number] = value
    if len(cache) > size:
        cache.popitem(last=False)


def _likeness(thumbnails: np.ndarray, copy: GridView) -> np.ndarray:
    shown = np.ones(CELLS**2, np.float32) if copy.shown is None else shrunk(copy.shown, CELLS).ravel()
    return thumbnails @ (copy.thumbnail() * shown) / np.sqrt(np.square(thumbnails) @ shown + 1e-3)
