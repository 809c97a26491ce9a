"""Copies in memory against their original, with no mark to lean on."""

import av
import cv2
import numpy as np
import pytest

from flowmark.comparing.comparison import compare
from flowmark.comparing.original import SequentialOriginal
from flowmark.comparing.treatment import Treatment
from flowmark.media.picture import Picture
from flowmark.media.round_trip import round_trip
from tests.footage import scene

WIDTH, HEIGHT = 480, 270
pytestmark = pytest.mark.slow


def compared(copy, original, crf=23, rate=24, codec="h264"):
    frames = [av.VideoFrame.from_ndarray(np.ascontiguousarray(rgb)) for rgb in copy]
    frames = round_trip(frames, codec, crf, preset="veryfast" if codec == "h264" else None).frames
    theirs = [Picture.from_rgb(rgb, seconds=n / 24) for n, rgb in enumerate(original)]
    ours = [Picture.from_frame(frame, seconds=n / rate) for n, frame in enumerate(frames)]
    return compare(lambda: ours, SequentialOriginal(lambda: theirs))


def warped(rgb, degrees=0.0, zoom=1.0):
    matrix = cv2.getRotationMatrix2D((WIDTH / 2, HEIGHT / 2), -degrees, zoom)
    return cv2.warpAffine(rgb, matrix, (WIDTH, HEIGHT), flags=cv2.INTER_CUBIC)


def inset(rgb, n):
    around = scene(1, 1, 800, 448)[0].to_ndarray()
    around[40:250, 400:774] = cv2.resize(rgb, (374, 210), interpolation=cv2.INTER_AREA)
    return around


def tilted(rgb, n):
    corners = np.float32([[0, 0], [WIDTH, 0], [WIDTH, HEIGHT], [0, HEIGHT]])
    moved = np.float32([[30, 25], [455, 5], [465, 265], [20, 240]])
    return cv2.warpPerspective(rgb, cv2.getPerspectiveTransform(corners, moved), (WIDTH, HEIGHT))


def slide(text):
    rgb = np.full((HEIGHT, WIDTH, 3), 250, np.uint8)
    for line, words in enumerate(["Results for the year", text, "Costs held at plan"]):
        cv2.putText(rgb, words, (30, 70 + 60 * line), 0, 0.9, (20, 20, 60), 2, cv2.LINE_AA)
    return rgb


TREATMENTS = {
    "none": (lambda rgb, n: rgb, lambda t: t == Treatment()),
    "scale": (lambda rgb, n: cv2.resize(rgb, (320, 180)), lambda t: t.scale == pytest.approx((2 / 3, 2 / 3), abs=0.01)),
    "crop": (lambda rgb, n: rgb[54:, 96:432], lambda t: t.crop == pytest.approx((0.2, 0.2, 0.7, 0.8), abs=0.01)),
    "mirror": (lambda rgb, n: rgb[:, ::-1], lambda t: t == Treatment(mirrored=True)),
    "mirror, crop": (lambda rgb, n: rgb[:216, 384:0:-1], lambda t: t.mirrored and t.crop.width < 0.82),
    "quarter turn": (lambda rgb, n: np.rot90(rgb, -1), lambda t: t == Treatment(rotation_degrees=90)),
    "rotation": (lambda rgb, n: warped(rgb, 7), lambda t: t.rotation_degrees == pytest.approx(7, abs=0.2)),
    "perspective": (tilted, lambda t: t.perspective),
    "inset": (inset, lambda t: t.borders == pytest.approx((0.5, 40 / 448, 374 / 800, 210 / 448), abs=0.01)),
    "bars over it": (
        lambda rgb, n: np.pad(rgb[34:-34], ((34, 34), (0, 0), (0, 0))),
        lambda t: t.crop.height == pytest.approx(0.75, abs=0.02),
    ),
    "zoom": (lambda rgb, n: warped(rgb, zoom=1 + 0.004 * n), lambda t: t.moving),
    "grading": (lambda rgb, n: (255 * (rgb / 255) ** [0.7, 0.8, 1.1]).astype(np.uint8), lambda t: t.colour > 10),
}


@pytest.mark.parametrize("name", TREATMENTS)
def test_what_was_done_to_the_whole_picture_is_described_and_is_no_change(name, footage):
    treat, is_described = TREATMENTS[name]
    result = compared([treat(rgb, n) for n, rgb in enumerate(footage[:16])], footage[:16])
    assert (result.footage, result.indices.tolist()) == ("same", list(range(16)))
    assert is_described(result.treatment), result.treatment


@pytest.mark.parametrize("codec", ["h264", "h265", "vp9", "av1"])
def test_heavy_compression_is_no_change(codec, footage):
    result = compared(footage[:20], footage[:20], crf=45, codec=codec)
    assert result.footage in ("same", "unchecked")
    assert all(index in (-1, n) for n, index in enumerate(result.indices))


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("kind", ["cloned", "painted"])
def test_a_changed_region_has_its_frames_and_its_box_in_both_files(kind, mirrored, footage):
    copy = [rgb.copy() for rgb in footage[:24]]
    for rgb in copy[6:18]:
        region = rgb[180:230, 330:384]
        region[...] = rgb[60:110, 100:154] if kind == "cloned" else region.mean((0, 1))
    (change,) = compared([rgb[:, ::-1] for rgb in copy] if mirrored else copy, footage[:24], crf=28).changes
    box = [330 / WIDTH, 180 / HEIGHT, 54 / WIDTH, 50 / HEIGHT]
    assert (change.start, change.end) == pytest.approx((6, 18), abs=1)
    assert change.original_box == pytest.approx(box, abs=0.05)
    assert change.box == pytest.approx([1 - box[0] - box[2], *box[1:]] if mirrored else box, abs=0.05)
    assert change.original_frame == change.clearest


def test_a_changed_figure_on_a_slide_is_found():
    original = [slide("Revenue up 12%")] * 8
    assert compared(original, original, crf=35).footage == "same"
    (change,) = compared([slide("Revenue up 47%")] * 8, original).changes
    assert change.box.x > 0.3 and change.box.y == pytest.approx(0.4, abs=0.08)


def test_other_footage_is_different(footage):
    other = [frame.to_ndarray() for frame in scene(2, 8, WIDTH, HEIGHT)]
    assert compared(other, footage[:8]).footage == "different"


def test_cuts_and_moves_are_followed_by_content_alone(footage):
    places = [*range(28, 36), *range(2, 10), *range(19, 13, -1)]
    assert compared([footage[n] for n in places], footage, crf=18).indices.tolist() == places


def test_frames_put_in_place_of_others_are_foreign(footage):
    copy = [*footage[:6], *(rgb[::-1, ::-1, ::-1] // 2 + 60 for rgb in [slide("x")] * 4), *footage[10:16]]
    result = compared(copy, footage[:16])
    assert (result.footage, np.flatnonzero(result.is_foreign).tolist()) == ("altered", [6, 7, 8, 9])


@pytest.mark.parametrize("rate", [12, 30])
def test_a_change_of_frame_rate_is_one_steady_offset(rate, footage):
    result = compared([footage[n * 24 // rate] for n in range(rate * 3 // 2)], footage[:36], rate=rate)
    assert len(set(result.offsets)) == 1
    assert result.treatment == Treatment(frame_rate=(24, rate))
