"""What `verify` makes of untouched and tampered copies, given the original. It needs ffmpeg.

    python benchmarks/verify_targets.py CLIPS WORK [--only untouched regions ...] [--rounds N]

Each clip's first 48 frames are marked by `embed`, with six drawn screens and three held frames beside them. WORK keeps
the copies, so a rerun only verifies. Each miss is printed, and then a table.
"""

import argparse
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from numpy.random import Generator
from tables import print_header, print_row
from tampering import ENCODERS, Planes, Region, decode, drawn_screen, encode, tamper

import flowmark
from flowmark.reports.summaries import describe_verification
from flowmark.verification import Verification

FRAMES, RATE, KEY = 48, 24, flowmark.Key(bytes(range(32)))
Checks = Iterator[tuple[str, bool]]


@dataclass
class Clip:
    original: Path
    marked: Path
    other: Path
    """Another clip's original."""
    is_footage: bool
    rng: Generator
    round: int

    def verify(
        self, name: str, frames: Callable[[], list[Planes]], codec: str, crf: int, side: int = 0
    ) -> Verification:
        copy = self.marked.with_name(f"{self.marked.stem} {self.round} {name} {codec} {crf} {side}.mkv")
        if not copy.exists():
            scale = f"scale=trunc(iw*min(1\\,{side}/min(iw\\,ih))/2)*2:-2" if side else "null"
            encode(frames(), copy.with_suffix(".nut"), f"{ENCODERS[codec]} -crf {crf} -f matroska", scale, RATE).rename(
                copy
            )
        self.last = copy.stem, flowmark.verify(copy, original=self.original, key=KEY, ledger=False)
        return self.last[1]


def untouched(clip: Clip) -> Checks:
    for crfs in ((18, 23, 28, 30, 30), (35, 40, 45, 45)):
        for codec in ("h264", "h265", "vp9", "av1"):
            crf, side = int(clip.rng.choice(crfs)), int(clip.rng.choice([360, 360, 480, 0]))
            result = clip.verify("untouched", lambda: decode(clip.marked), codec, crf, side)
            if crf <= 30:
                yield "Untouched, up to CRF 30: `intact`", result.verdict == "intact"
            yield "Untouched, up to CRF 45: not `edited`", result.verdict != "edited"


def regions(clip: Clip) -> Checks:
    """Three edits in each copy, one after another."""
    for remarked in (False, True) if clip.is_footage else ():
        shape, kinds = decode(clip.marked, 0, 1)[0][0].shape, clip.rng.permutation(["replaced", "painted", "cloned"])
        places = [Region.anywhere(clip.rng, shape, 0.02, start, start + RATE // 2) for start in (2, 18, 34)]
        rng = np.random.default_rng(clip.rng.integers(2**32))

        def edited(
            remarked: bool = remarked, kinds: np.ndarray = kinds, places: list = places, rng: Generator = rng
        ) -> list:
            frames = decode(clip.original if remarked else clip.marked)
            for kind, region in zip(kinds, places, strict=True):
                tamper(frames, region, kind, decode(clip.other, 0, 1)[0], rng)
            return _with_mark_of(clip, frames) if remarked else frames

        result = clip.verify(f"regions {remarked}", edited, "h264", 28)
        for kind, region in zip(kinds, places, strict=True):
            truth = np.array([region.x, region.y, region.width, region.height]) / np.tile(shape[::-1], 2)
            during = (change for change in result.changes if change.start < region.end and region.start < change.end)
            overlap = max((_iou(np.array(change.box), truth) for change in during), default=0)
            for name in (f"Region {kind}", "Region, with the mark copied back" if remarked else "Region, of any kind"):
                yield f"{name}: found", overlap > 0
                yield f"{name}: found with IoU 0.5", overlap >= 0.5
        yield "Regions: no other change or edit", len(result.changes) <= 3 and not result.edits


def forgeries(clip: Clip) -> Checks:
    def forged() -> list[Planes]:
        like = decode(clip.marked, 0, 1)[0]
        other = [[cv2.resize(a, b.shape[::-1]) for a, b in zip(each, like, strict=True)] for each in decode(clip.other)]
        return _with_mark_of(clip, other)

    if clip.is_footage and not clip.round:
        yield (
            "Mark on other footage: `different`",
            clip.verify("forged", forged, "h264 veryfast", 18).footage == "different",
        )


def cuts(clip: Clip) -> Checks:
    gone, added = clip.rng.integers(1, 11, 2).tolist()
    cut_at, insert_at = int(clip.rng.integers(4, 12)), int(clip.rng.integers(26, 44))

    def edited() -> list[Planes]:
        frames = decode(clip.marked)
        other = [
            [cv2.resize(a, b.shape[::-1]) for a, b in zip(each, frames[0], strict=True)]
            for each in decode(clip.other, 0, added)
        ]
        return [*frames[:cut_at], *frames[cut_at + gone : insert_at], *other, *frames[insert_at:]]

    if clip.is_footage:
        result = clip.verify("cuts", edited, "h264", 35)
        for start, new, old in ((cut_at, 0, gone), (insert_at - gone, added, 0)):
            errors = (max(abs(e.start - start), abs(e.added - new), abs(e.removed - old)) for e in result.edits)
            yield "Cuts and insertions at CRF 35: within 1 frame", min(errors, default=9) <= 1
        yield "Cuts and insertions: no other change or edit", len(result.edits) <= 2 and not result.changes


def _with_mark_of(clip: Clip, frames: list[Planes]) -> list[Planes]:
    """The exact difference that marking made, which is more than any forger has."""
    return [
        [
            (plane.astype(np.int16) + new - old).clip(0, 255).astype(np.uint8)
            for plane, new, old in zip(*each, strict=True)
        ]
        for each in zip(frames, decode(clip.marked), decode(clip.original), strict=True)
    ]


def _iou(a: np.ndarray, b: np.ndarray) -> float:
    shared = (np.minimum(a[:2] + a[2:], b[:2] + b[2:]) - np.maximum(a[:2], b[:2])).clip(0).prod()
    return float(shared / (a[2:].prod() + b[2:].prod() - shared))


def originals(videos: list[Path], work: Path) -> Iterator[Path]:
    for number in range(len(videos) + 9):
        extra = number - len(videos)
        path = work / f"{videos[number].stem if extra < 0 else f'screen{extra}' if extra < 6 else f'held{extra}'}.mp4"
        if not path.with_suffix(".mov").exists():
            if extra < 0:
                frames = decode(videos[number], 0, FRAMES)
            elif extra < 6:
                frames = drawn_screen(np.random.default_rng([7, extra]), FRAMES)
            else:
                frames = decode(videos[extra % len(videos)], 0, 1, 720) * FRAMES
            encode(frames, path, "-preset veryfast -crf 14", rate=RATE)
            flowmark.embed(path, path.with_suffix(".mov"), key=KEY, ledger=False)
        yield path


def main() -> None:
    trials = {each.__name__: each for each in (untouched, regions, forgeries, cuts)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clips", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--only", nargs="+", choices=trials, default=trials)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    cv2.setNumThreads(1)
    args.work.mkdir(exist_ok=True)
    videos, results = sorted(args.clips.iterdir()), defaultdict(list)
    paths = list(originals(videos, args.work))
    for turn, name, number in np.ndindex(args.rounds, len(trials), len(paths)):
        rng, other = np.random.default_rng([turn, name, number]), paths[(number + 1 + turn) % len(videos)]
        clip = Clip(paths[number], paths[number].with_suffix(".mov"), other, number < len(videos), rng, turn)
        for check, passed in [*trials.values()][name](clip) if [*trials][name] in args.only else ():
            results[check].append(passed)
            if not passed:
                copy, found = clip.last
                print(
                    f"Missed: {check}: {copy}: {found.verdict}",
                    *describe_verification(found)[2:],
                    sep="\n  ",
                    flush=True,
                )
    print_header("Given the original", "Copies", "Right", "Share")
    for check, each in sorted(results.items()):
        print_row(check, f"{sum(each)} of {len(each)}", f"{np.mean(each):.1%}")


if __name__ == "__main__":
    main()
