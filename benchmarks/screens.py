"""Slides and code editors: marked with `embed`'s defaults, saved again at CRF 28, preset medium, and traced."""

import argparse
import inspect
import tempfile
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
from tables import print_header, print_row

from flowmark.detection import detect_pictures
from flowmark.evaluation.copies import Copy, Release, Route, saved
from flowmark.evaluation.scoring import score_route
from flowmark.evaluation.trial import PROTOCOL_FRAMES, Trial, bit_accuracy
from flowmark.evaluation.videos import Video
from flowmark.format.payload import Code
from flowmark.model.runtime import Model

_LINES = inspect.getsource(inspect).splitlines()[200:400]
_INKS = ((86, 156, 214), (206, 145, 120), (106, 153, 85), (170, 170, 170))


def slide(paper: tuple[int, int, int], ink: tuple[int, int, int]) -> Iterator[np.ndarray]:
    rgb = np.full((720, 1280, 3), paper, np.uint8)
    cv2.putText(rgb, "Quarterly results", (80, 130), cv2.FONT_HERSHEY_DUPLEX, 2, ink, 3, cv2.LINE_AA)
    for row, text in enumerate(("Revenue grew in every region", "Costs were flat", "Two new products ship in May")):
        cv2.putText(rgb, f"- {text}", (100, 280 + 90 * row), cv2.FONT_HERSHEY_SIMPLEX, 1.2, ink, 2, cv2.LINE_AA)
    return (rgb for _ in range(PROTOCOL_FRAMES))


def editor(paper: tuple[int, int, int], rows_per_frame: int) -> Iterator[np.ndarray]:
    page = np.full((22 * len(_LINES), 1280, 3), paper, np.uint8)
    for row, text in enumerate(_LINES):
        cv2.putText(page, f"{row + 1:3}  {text}", (12, 22 * row + 18), 0, 0.5, _INKS[row % 4], 1, cv2.LINE_AA)
    return (page[rows_per_frame * number :][:720] for number in range(PROTOCOL_FRAMES))


def report(release: Release) -> None:
    video = saved(release.output.frames(), release.rate, 28, preset="medium")
    unaided = detect_pictures(video.pictures(), release.model, release.trial.key)
    row = score_route(Route("", "", lambda _: Copy(video.pictures)), release)
    answers = (unaided.id == release.trial.id, row["blind"], row["with_original"], row["wrong_id"])
    accuracy = bit_accuracy(unaided, Code(release.trial.key).word(release.trial.id))
    print_row(release.trial.path.name, f"{accuracy:.2f}", *("yes" if each else "no" for each in answers))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", type=Path, nargs="*", help="unmarked videos to try as well")
    parser.add_argument("--strength", type=float, default=1.0)
    parser.add_argument("--model")
    args = parser.parse_args()
    cv2.setNumThreads(1)
    drawn = {
        "white slide": slide((255, 255, 255), (20, 20, 20)),
        "blue slide": slide((24, 48, 96), (255, 255, 255)),
        "dark editor": editor((30, 30, 30), 0),
        "light editor, scrolling": editor((250, 250, 250), 4),
    }
    model = Model(args.model)
    print_header("The first 72 frames.", "Screen", "Bits", "Unaided", "Among 1,000", "With the original", "Wrong ID")
    with tempfile.TemporaryDirectory() as folder:
        for name, rgbs in drawn.items():
            frames = (av.VideoFrame.from_ndarray(rgb).reformat(format="yuv420p") for rgb in rgbs)
            Path(folder, name).write_bytes(Video.encoded(frames, Fraction(30), {"preset": "ultrafast", "qp": "0"}).mp4)
        for path in [*(Path(folder, name) for name in drawn), *args.recordings]:
            report(Release(Trial(path), model, args.strength))


if __name__ == "__main__":
    main()
