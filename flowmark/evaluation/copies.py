"""Copies as they turn up in the wild, each made from `embed`'s default output."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, partial
from itertools import chain, count, islice
from pathlib import Path

import av
import cv2
import numpy as np

import flowmark
from flowmark.evaluation.studies.averaging import InformedAttacker, grids_of
from flowmark.evaluation.trial import PROTOCOL_FRAMES, Trial
from flowmark.evaluation.videos import Stream, Video, filtered
from flowmark.keys import Key
from flowmark.marking.marker import Marker
from flowmark.media import planes
from flowmark.media.picture import Picture
from flowmark.media.writing.encoders import ENCODERS, Encoding
from flowmark.model.runtime import Model

ISSUED_IDS = 1000
SHORTEST_CLIP = 24
WHOLE_FRAMES = 240
"""The most that is taken of a "whole" clip."""
_SAMPLE = Path(flowmark.__file__).parent / "sample" / "big_buck_bunny.mp4"
_SAMPLE_RATE, _SCREEN_RATE = 25, 30
_COMPILATION_SECONDS = 60
_ROOM_YUV = (79, 123, 132)


class Release:
    """An original, the IDs issued for it, and what their recipients were given."""

    def __init__(self, trial: Trial, model: Model, strength: float = 1.0, frames: int = PROTOCOL_FRAMES) -> None:
        self.trial, self.model, self.frames, self._strength = trial, model, frames, strength
        others = trial.key.stream("evaluation recipients", 8 * (ISSUED_IDS - 1)).hex(" ", 8).split()
        self.ids = [trial.id, *others]
        seconds = [picture.seconds for picture in trial.pictures(8)]
        self.rate = Fraction((len(seconds) - 1) / (seconds[-1] - seconds[0])).limit_denominator(1001)

    @cached_property
    def output(self) -> Video:
        """The first recipient's."""
        return self.embedded(self.trial.pictures(self.frames), self.trial.key, self.trial.id)

    @cached_property
    def whole_output(self) -> Video:
        return self.whole_output_for(self.trial.id) if self.frames < WHOLE_FRAMES else self.output

    def whole_output_for(self, video_id: str) -> Video:
        return self.embedded(self.trial.pictures(max(self.frames, WHOLE_FRAMES)), self.trial.key, video_id)

    def embedded(self, pictures: Iterable[Picture], key: Key, video_id: str) -> Video:
        marker = Marker(self.model, key, video_id, self._strength)

        def marked(picture: Picture) -> av.VideoFrame:
            marker(picture)
            return picture.frame

        return Video.encoded(map(marked, pictures), self.rate, Encoding().options(ENCODERS["libx264"], {}))


@dataclass(frozen=True)
class Copy:
    pictures: Callable[[], Iterator[Picture]]
    """From the first, at each call."""
    recipients: int = 1
    """It should be traced to this many of the release's IDs, from the first on."""
    innocent_from: int = 1
    """To name an ID from this place on is to name a wrong one."""
    span: range | None = None
    """The frames that are marked, unless all are."""


@dataclass(frozen=True)
class Route:
    """A way in which a copy comes about."""

    name: str
    family: str
    make: Callable[[Release], Copy]
    is_read_blind: bool = True


def saved(frames: Stream, rate: Fraction | int, crf: float, **options: str) -> Video:
    return Video.encoded(frames, Fraction(rate), {"preset": "veryfast", "crf": str(crf), **options})


def repost(release: Release) -> Copy:
    return Copy(saved(release.output.frames("scale=-2:360"), release.rate, 32).pictures)


def regraded(release: Release) -> Copy:
    crop, caption = "crop=iw*0.71:ih*0.71:iw*0.2:ih*0.1", "drawbox=60:270:400:40:white:fill"
    frames = release.output.frames(crop, "scale=-2:360", _graded(0.8, 1.3), caption)
    return Copy(saved(frames, release.rate, 30).pictures)


def whole_repost(release: Release) -> Copy:
    return Copy(saved(release.whole_output.frames("scale=-2:360"), release.rate, 38, g="48").pictures)


def screenshot(release: Release) -> Copy:
    options = {"preset": "veryfast", "profile": "baseline", "b": "700k", "maxrate": "1050k", "bufsize": "1400k"}
    sent = Video.encoded(release.output.frames("scale=-2:480"), release.rate, options)
    *_, shown = islice(sent.pictures(), math.ceil(1.3 * release.rate) + 1)
    return Copy(lambda: iter([Picture.from_rgb(shown.rgb())]))


def blurred_surround(release: Release) -> Copy:
    behind = release.output.frames("crop=min(iw,ih*9/16):ih", "scale=180:320", *["avgblur=8"] * 2, "scale=720:1280")
    in_front = release.output.frames("scale=720:-2", "crop=720:min(ih,1280)")
    frames = (_pasted(a, b, 0, (1280 - a.height) // 2) for a, b in zip(in_front, behind, strict=True))
    return Copy(saved(frames, release.rate, 25).pictures)


def inset(release: Release) -> Copy:
    small = release.output.frames(f"fps={_SAMPLE_RATE}", _fitted(1220, 360))
    others = (picture.frame for picture in _other_footage())
    frames = (_pasted(a, b, b.width - a.width - 30, 30) for a, b in zip(small, others, strict=False))
    return Copy(saved(frames, _SAMPLE_RATE, 23).pictures)


def screen_recording(release: Release) -> Copy:
    player = (_fitted(1100, 620), "pad=1100:620:-1:-1", "drawbox=y=ih-44:h=44:c=black@0.5:t=fill")
    page = ("pad=1600:900:40:110:0xf4f4f4", "drawbox=h=80:c=0xd0d0d0:t=fill", "drawbox=1180:110:380:620:0x707070:fill")
    return Copy(saved(release.output.frames(f"fps={_SCREEN_RATE}", *player, *page), _SCREEN_RATE, 23).pictures)


def filmed_screen(release: Release) -> Copy:
    in_room = release.output.frames(
        f"fps={_SCREEN_RATE}", _fitted(1000, 562), "pad=1040:602:-1:-1", "pad=1280:720:-1:-1:0x504840"
    )
    shaken = (_seen_askew(frame, number / _SCREEN_RATE) for number, frame in enumerate(in_room))
    camera = ("gblur=sigma=0.7", _graded(1.12, 0.9), "vignette=PI/6", "noise=alls=4:allf=t")
    return Copy(saved(filtered(shaken, Fraction(_SCREEN_RATE), *camera), _SCREEN_RATE, 23).pictures)


def slow_zoom(release: Release) -> Copy:
    zoom = "zoompan=z=1+0.002*on:x=iw/2-iw/zoom/2:y=ih/2-ih/zoom/2:d=1:s=1280x720:fps=25"
    return Copy(saved(release.output.frames(zoom), 25, 23).pictures)


def excerpt(release: Release) -> Copy:
    """Only the three seconds around it are encoded again; the rest of the minute is the sample as it is stored."""
    second = _SAMPLE_RATE
    start = second + int.from_bytes(release.trial.key.stream("excerpt", 2)) % ((_COMPILATION_SECONDS - 3) * second)
    shown = list(release.output.frames(f"fps={second}", _fitted(1280, 720), "pad=1280:720:-1:-1"))
    shown = shown[max(len(shown) - second, 0) // 2 :][:second]
    around = [picture.frame for picture in islice(_other_footage(), 2 * second)]
    for frame in shown:
        frame.colorspace, frame.color_range = around[0].colorspace, around[0].color_range
    middle = saved([*around[:second], *shown, *around[second:]], second, 23)

    def pictures() -> Iterator[Picture]:
        parts = chain(islice(_other_footage(), start - second), middle.pictures(), _other_footage())
        for number, picture in enumerate(islice(parts, _COMPILATION_SECONDS * second)):
            picture.seconds = number / second
            yield picture

    return Copy(pictures, span=range(start, start + len(shown)))


def subtracted(release: Release) -> Copy:
    frames = list(release.output.frames())
    changes = InformedAttacker(release.model, grids_of(frames)).removal()
    pictures = list(release.output.pictures())
    for picture, change in zip(pictures, changes, strict=True):
        picture.add(change)
    return Copy(lambda: iter(pictures))


def marked_again(release: Release, *, same_key: bool) -> Copy:
    key = release.trial.key if same_key else Key(release.trial.key.stream("another key", 32))
    return Copy(release.embedded(release.output.pictures(), key, release.ids[1]).pictures, innocent_from=1 + same_key)


def averaged(release: Release) -> Copy:
    outputs = [release.whole_output, *map(release.whole_output_for, release.ids[1:3])]

    def mean(*frames: av.VideoFrame) -> av.VideoFrame:
        frames[0].make_writable()
        for first, *others in zip(*map(planes.components, frames), strict=True):
            first[...] = (sum(others, first.astype(np.uint16)) + 1) // 3
        return frames[0]

    return Copy(saved(map(mean, *(each.frames() for each in outputs)), release.rate, 23).pictures, 3, 3)


def _other_footage() -> Iterator[Picture]:
    """The bundled sample, over and over."""
    sample = Video(_SAMPLE.read_bytes(), Fraction(_SAMPLE_RATE))
    return chain.from_iterable(sample.pictures() for _ in count())


def _fitted(width: int, height: int) -> str:
    return f"scale={width}:{height}:force_original_aspect_ratio=decrease:force_divisible_by=2"


def _graded(gamma: float, saturation: float) -> str:
    """As FFmpeg's `eq`, which PyAV's build lacks."""
    chroma = f"clip((val-127.5)*{saturation}+128,0,255)"
    return f"lutyuv=y=min(256*pow(val/255,1/{gamma}),255):u={chroma}:v={chroma}"


def _pasted(frame: av.VideoFrame, behind: av.VideoFrame, x: int, y: int) -> av.VideoFrame:
    behind.make_writable()
    for source, target, step in zip(*map(planes.components, (frame, behind)), (2, 1, 1), strict=True):
        target[y // 2 * step :, x // 2 * step :][: source.shape[0], : source.shape[1]] = source
    return behind


def _seen_askew(frame: av.VideoFrame, seconds: float) -> av.VideoFrame:
    """In perspective, from a hand that shakes."""
    shake = [int(4 * math.sin(3 * seconds)) & ~1, int(3 * math.sin(4.3 * seconds)) & ~1]
    before = np.array([[0, 0], [1280, 0], [0, 720], [1280, 720]])
    after = np.array([[30, 20], [1250, -10], [10, 700], [1270, 740]]) + shake
    frame.make_writable()
    for samples, step, room in zip(planes.components(frame), (1, 2, 2), _ROOM_YUV, strict=True):
        matrix = cv2.getPerspectiveTransform(*((corners / step).astype(np.float32) for corners in (before, after)))
        samples[...] = cv2.warpPerspective(samples, matrix, samples.shape[::-1], borderValue=(room,))
    return frame


ROUTES = (
    Route("blurred surround", "reframed", blurred_surround),
    Route("screen recording", "reframed", screen_recording),
    Route("slow zoom", "reframed", slow_zoom),
    Route("inset", "reframed", inset),
    Route("filmed screen", "reframed", filmed_screen),
    Route("regraded 360p crf 30", "reposted", regraded, is_read_blind=False),
    Route("360p crf 32", "reposted", repost, is_read_blind=False),
    Route("screenshot", "reposted", screenshot, is_read_blind=False),
    Route("one second in a minute", "excerpt", excerpt),
    Route("informed subtraction", "attacked", subtracted, is_read_blind=False),
    Route("marked again", "attacked", partial(marked_again, same_key=True), is_read_blind=False),
    Route("marked under another key", "attacked", partial(marked_again, same_key=False), is_read_blind=False),
    Route("whole at 360p crf 38", "whole", whole_repost, is_read_blind=False),
    Route("average of 3", "whole", averaged, is_read_blind=False),
)
QUICK_ROUTES = tuple(route for route in ROUTES if route.make in (inset, repost))
