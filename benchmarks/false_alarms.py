"""Checks the false-alarm bound by counting, at thresholds loose enough to be crossed.

Each trial reads a picture that has no mark under a fresh random key. If the bound is sound, the share of trials that
claim a bound of p or less is at most p.
"""

import argparse
from collections.abc import Iterator
from contextlib import closing
from itertools import cycle, islice
from pathlib import Path

import cv2
import numpy as np

from flowmark.detection import scan_pictures
from flowmark.format.carriers import WORD_SLOTS, Carriers
from flowmark.format.payload import ID_BITS, Code, false_alarm
from flowmark.keys import Key
from flowmark.marking.marker import Marker
from flowmark.media.picture import Picture
from flowmark.media.reader import is_still, read_pictures
from flowmark.model.runtime import Model
from flowmark.reading.geometry import PoseFinder
from flowmark.reading.identify import Identifier
from flowmark.reading.scan import BLOCK_FRAMES
from flowmark.reading.search import Search

THRESHOLDS = (1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6)
MARKING_KEY, MARKED_ID = Key(bytes(32)), "0" * 16


def synthetic(rng: np.random.Generator) -> Iterator[np.ndarray]:
    y, x = np.mgrid[:512, :512]
    greys = [np.full_like(x, level) for level in (0, 128, 255)] + [x // 2, (x + y) // 4]
    greys += [255 * ((x // side + y // side) % 2) for side in (1, 4, 8, 16)] + [255 * (x // 6 % 2), 255 * (y % 16 == 0)]
    greys += [128 + 100 * np.cos((x * x + y * y) / 600), 128 + 3 * np.cos(2 * np.pi * (5 * x + 3 * y) / 128)]
    for grey in greys:
        yield np.dstack([grey] * 3).astype(np.uint8)
    yield rng.integers(256, size=(512, 512, 3), dtype=np.uint8)
    # Noise that repeats exactly as the mark's tile does.
    yield np.tile(rng.integers(124, 132, (128, 128, 3), dtype=np.uint8), (4, 4, 1))
    yield cv2.putText(np.full((512, 512, 3), 255, np.uint8), "no mark here", (20, 250), 0, 2, (0, 0, 0), 3)


def unmarked_pictures(folder: Path, model: Model, rng: np.random.Generator) -> Iterator[Picture]:
    """Synthetic pictures, and each file's first picture, as it is and marked under another key."""
    yield from map(Picture.from_rgb, synthetic(rng))
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        with closing(read_pictures(path)) as pictures:
            rgb = next(pictures).rgb(768)
        marked = Picture.from_rgb(rgb)
        Marker(model, MARKING_KEY, MARKED_ID)(marked)
        yield from (Picture.from_rgb(rgb), marked)


def unmarked_clips(folder: Path) -> Iterator[list[Picture]]:
    """Two blocks of each video in turn, for ever, so that blends and drifts are tried too."""
    videos = [path for path in sorted(folder.rglob("*")) if path.is_file() and not is_still(path)]
    for path in cycle(videos):
        with closing(read_pictures(path)) as pictures:
            yield list(islice(pictures, 2 * BLOCK_FRAMES))


def row(name: str, bounds: list[float]) -> str:
    counts = (f"{int((np.array(bounds) <= p).sum()):,} ({p * len(bounds):,.6g})" for p in THRESHOLDS)
    return f"| {name} | {len(bounds):,} | {' | '.join(counts)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="unmarked videos and stills")
    parser.add_argument("--trials", type=int, default=100_000)
    parser.add_argument("--searches", type=int, default=300, help="trials of the whole of detect, with every search")
    parser.add_argument("--clips", type=int, default=100, help="the same on videos")
    parser.add_argument("--keys", type=int, default=1, help="tried in each of those")
    parser.add_argument("--model")
    args = parser.parse_args()
    cv2.setNumThreads(1)
    model, rng = Model(args.model), np.random.default_rng(0)
    pictures = list(unmarked_pictures(args.folder, model, rng))
    evidence = model.decode(np.stack([picture.grid() for picture in pictures])).evidence[:, 0]

    print(f"{len(pictures)} pictures. Trials at or under each bound, and (the most that it allows on average).\n")
    print(
        "| Test | Trials | " + " | ".join(f"{p:g}" for p in THRESHOLDS) + " |\n" + "|---" * (2 + len(THRESHOLDS)) + "|"
    )
    blind, expected = [], []
    for trial in range(args.trials):
        key = Key(rng.bytes(32))
        finder, code = PoseFinder(Carriers.of(key), model.config.word_spectrum), Code(key)
        soft = finder.slots(evidence[trial % len(pictures)], np.zeros(2)).real[WORD_SLOTS]
        blind.append(false_alarm(soft, code.word(code.decode(soft))) * 2.0**ID_BITS)
        expected.append(false_alarm(soft, code.word(MARKED_ID)))
    print(row("One blind reading", blind), row("One expected ID", expected), sep="\n", flush=True)

    def closest(clip: list[Picture]) -> float:
        identifier = Identifier(Search.of([Key(rng.bytes(32)) for _ in range(args.keys)], MARKED_ID))
        scan_pictures(clip, model, identifier)
        return identifier.closest

    print(row("All of `detect --expect`", [closest([each]) for each in islice(cycle(pictures), args.searches)]))
    print(row("The same on videos", [closest(clip) for clip in islice(unmarked_clips(args.folder), args.clips)]))


if __name__ == "__main__":
    main()
