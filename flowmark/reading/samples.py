"""Frames that are held until their block is read, so that any part of them can still be cut out in full detail."""

import math
from dataclasses import dataclass, replace
from itertools import groupby
from numbers import Integral
from typing import NamedTuple

import av
import numpy as np

from flowmark.errors import InputError
from flowmark.format.carriers import GRID
from flowmark.media import planes
from flowmark.media.picture import Picture

_MOST_PIXELS = 1920 * 1200
_LEAST_SIDE = 16
_BLENDED_SAMPLES = 8
"""About a second, so that an excerpt of that length fills at least half of one blend."""


@dataclass(frozen=True)
class Region:
    """In pixels, from the top left corner of the picture as it is displayed."""

    x: int
    y: int
    width: int
    height: int

    @classmethod
    def of(cls, given: "Region | tuple[int, int, int, int]") -> "Region":
        values = tuple(vars(given).values()) if isinstance(given, Region) else given
        if not (isinstance(values, tuple | list) and len(values) == 4 and all(isinstance(v, Integral) for v in values)):
            raise InputError(f"A region is four whole numbers of pixels: x, y, width and height, not {given!r}.")
        if min(values[:2]) < 0 or min(values[2:]) < _LEAST_SIDE:
            raise InputError(f"A region starts at 0 or more and has sides of {_LEAST_SIDE} or more, not {given!r}.")
        return cls(*map(int, values))

    def __str__(self) -> str:
        return f"{self.x},{self.y},{self.width},{self.height}"


class Box(NamedTuple):
    """A part of a picture, in shares of its width and height."""

    left: float = 0.0
    top: float = 0.0
    right: float = 1.0
    bottom: float = 1.0

    def within(self, outer: Region) -> Region:
        left, right = (round(share * outer.width) for share in (self.left, self.right))
        top, bottom = (round(share * outer.height) for share in (self.top, self.bottom))
        return Region(outer.x + left, outer.y + top, max(right - left, 1), max(bottom - top, 1))


WHOLE = Box()


class Sample:
    """One frame, or the `region` of it to which reading is confined."""

    def __init__(self, picture: Picture, number: int, shot: int, fresh: bool, region: Region | None) -> None:
        self.number, self.shot = number, shot
        self.fresh = fresh
        """Whether an encoder probably coded it from nothing."""
        self.stands_alone = fresh or shot == number
        """Whether it is read by itself even where others are thinned out or blended."""
        self._is_confined, self._extent = region is not None, region or _extent(picture)
        picture = _cut(picture, region) if region else picture
        self._grids: dict[Box, np.ndarray] = {}
        if (excess := picture.frame.width * picture.frame.height / _MOST_PIXELS) > 1:
            self._grids[WHOLE] = picture.grid()
            frame = picture.frame
            width, height = (max(side // math.ceil(excess**0.5), 1) for side in (frame.width, frame.height))
            picture = replace(picture, frame=frame.reformat(width, height, interpolation="AREA", threads=1))
        self.picture = picture

    def grid(self, box: Box = WHOLE) -> np.ndarray:
        if box not in self._grids:
            whole = {kept: grid for kept, grid in self._grids.items() if kept == WHOLE}
            self._grids = whole | {box: self._grid_of(box)}
        return self._grids[box]

    def _grid_of(self, box: Box) -> np.ndarray:
        return (self.picture if box == WHOLE else _cut(self.picture, box.within(_extent(self.picture)))).grid(GRID)

    def aspect(self, box: Box) -> float:
        return self.picture.aspect * (box.right - box.left) / (box.bottom - box.top)

    def region(self, box: Box) -> Region | None:
        """None for the whole frame."""
        return box.within(self._extent) if self._is_confined or box != WHOLE else None


class Blend(Sample):
    """The mean of samples of one shot, which keeps their mark and costs one run of the decoder.

    It has the last one's number, but shows nothing about any one frame.
    """

    def __init__(self, members: list[Sample]) -> None:
        vars(self).update(vars(members[-1]), _grids={}, stands_alone=True)
        self._members = members

    def _grid_of(self, box: Box) -> np.ndarray:
        return grids_of(self._members, box).mean(0)


def blended(samples: list[Sample]) -> list[Sample]:
    """A few that stand for all of them."""
    few: list[Sample] = []
    for (alone, _), group in groupby(samples, lambda sample: (sample.stands_alone, sample.shot)):
        run = list(group)
        parts = np.array_split(np.arange(len(run)), max(round(len(run) / _BLENDED_SAMPLES), 1))
        few += run if alone else [Blend([run[place] for place in part[::-2][::-1]]) for part in parts]
    return few


def grids_of(samples: list[Sample], box: Box = WHOLE) -> np.ndarray:
    return np.stack([sample.grid(box) for sample in samples])


def _extent(picture: Picture) -> Region:
    size = picture.frame.width, picture.frame.height
    return Region(0, 0, *size[:: -1 if picture.orientation.transposed else 1])


def _cut(picture: Picture, region: Region) -> Picture:
    whole, shown = _extent(picture), picture.orientation.displayed
    if region.x + region.width > whole.width or region.y + region.height > whole.height:
        raise InputError(f"The region {region} reaches outside the picture, which is {whole.width} x {whole.height}.")
    width, height = (region.width, region.height)[:: -1 if picture.orientation.transposed else 1]
    frame = av.VideoFrame(width, height, picture.frame.format.name)
    frame.color_range = picture.frame.color_range
    for source, target in zip(*(map(shown, planes.components(each)) for each in (picture.frame, frame)), strict=True):
        top, left = region.y * source.shape[0] // whole.height, region.x * source.shape[1] // whole.width
        target[...] = source[top : top + target.shape[0], left : left + target.shape[1]]
    return replace(picture, frame=frame)
