"""Screen content and cartoons, drawn at random: flat colours and hard edges, of which a corpus seldom has enough."""

import string
from collections.abc import Callable

import cv2
import numpy as np
from numpy.random import Generator

_LETTERS = np.array(list(string.ascii_lowercase * 3 + string.digits + "()=.,:_" + " " * 16))
_FONTS = (cv2.FONT_HERSHEY_SIMPLEX, cv2.FONT_HERSHEY_DUPLEX, cv2.FONT_HERSHEY_PLAIN, cv2.FONT_HERSHEY_COMPLEX)
Size = tuple[int, int]


def slide(size: Size, frames: int, rng: Generator) -> list[np.ndarray]:
    """RGB frames of a title, a few lines and a bar chart, over which only the pointer moves."""
    width, height = size
    paper, ink = _theme(rng)
    page = np.full((height, width, 3), paper, np.uint8)
    cv2.rectangle(page, (0, 0), (width, int(height * rng.uniform(0, 0.2))), _colour(rng), cv2.FILLED)
    _write(page, height * rng.uniform(0.06, 0.12), [ink], rng.uniform(0.4, 0.9), rng)
    for bar in range(rng.integers(6)):
        left, top = int(width * (0.55 + 0.07 * bar)), int(height * rng.uniform(0.3, 0.8))
        cv2.rectangle(page, (left, top), (left + width // 20, int(0.9 * height)), _colour(rng), cv2.FILLED)
    start, step = rng.uniform(0, 1, 2) * size, rng.normal(0, 2, 2)
    return [cv2.circle(page.copy(), _point(start + n * step), 4, ink, cv2.FILLED) for n in range(frames)]


def editor(size: Size, frames: int, rng: Generator) -> list[np.ndarray]:
    """Small coloured text beside a panel. It may scroll."""
    width, height = size
    paper, ink = _theme(rng)
    speed = int(rng.choice((0, 0, 1, 4)))
    page = np.full((height + speed * frames, width, 3), paper, np.uint8)
    _write(page, rng.uniform(12, 28), [ink, ink, _colour(rng), _colour(rng)], rng.uniform(0.5, 1), rng)
    page[:, int(width * rng.uniform(0.7, 1)) :] = _theme(rng)[0]
    return [page[n * speed : n * speed + height].copy() for n in range(frames)]


def cartoon(size: Size, frames: int, rng: Generator) -> list[np.ndarray]:
    """Outlined shapes, some of them moving, on a gradient."""
    width, height = size
    sky = np.linspace(_colour(rng), _colour(rng), height)[:, None].repeat(width, 1).astype(np.uint8)
    pictures = [sky.copy() for _ in range(frames)]
    for _ in range(rng.integers(4, 20)):
        centre, axes = rng.uniform(0, 1, 2) * size, _point(rng.uniform(0.03, 0.3, 2) * height)
        step, angle, fill = rng.normal(0, 3, 2) * (rng.random() < 0.3), rng.uniform(0, 180), _colour(rng)
        for n, picture in enumerate(pictures):
            for colour, thickness in ((fill, cv2.FILLED), ((20, 20, 20), 2)):
                cv2.ellipse(picture, _point(centre + n * step), axes, angle, 0, 360, colour, thickness, cv2.LINE_AA)
    return pictures


KINDS: tuple[Callable[[Size, int, Generator], list[np.ndarray]], ...] = (slide, editor, cartoon)


def _write(page: np.ndarray, line_height: float, inks: list[list[int]], width_share: float, rng: Generator) -> None:
    font = int(rng.choice(_FONTS))
    scale = cv2.getFontScaleFromHeight(font, round(0.6 * line_height))
    for baseline in np.arange(line_height, len(page), line_height):
        if rng.random() < 0.8:
            length = int(width_share * rng.random() * page.shape[1] / (0.45 * line_height)) + 1
            corner, ink = _point(np.array([line_height * rng.integers(1, 4), baseline])), inks[rng.integers(len(inks))]
            cv2.putText(page, "".join(rng.choice(_LETTERS, length)), corner, font, scale, ink, 1, cv2.LINE_AA)


def _theme(rng: Generator) -> tuple[list[int], list[int]]:
    """Paper and ink."""
    light, dark = (rng.integers(low, low + 30) + rng.integers(0, 11, 3) for low in (228, 5))
    light = light.clip(0, 255)
    return (light.tolist(), dark.tolist()) if rng.random() < 0.5 else (dark.tolist(), light.tolist())


def _colour(rng: Generator) -> list[int]:
    return rng.integers(30, 240, 3).tolist()


def _point(place: np.ndarray) -> tuple[int, int]:
    return round(place[0]), round(place[1])
