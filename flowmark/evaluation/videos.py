"""Videos that are kept encoded in memory, and FFmpeg's filters on their frames."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from io import BytesIO
from itertools import chain

import av
import av.filter
from av.video.frame import PictureType

from flowmark.media.picture import Picture
from flowmark.media.reader import read_pictures

Stream = Iterable[av.VideoFrame]


@dataclass(frozen=True)
class Video:
    mp4: bytes
    rate: Fraction

    @classmethod
    def encoded(cls, frames: Stream, rate: Fraction, options: Mapping[str, str]) -> "Video":
        """By libx264 on one thread, so that it can be repeated. An odd last row or column is dropped."""
        file, even = BytesIO(), filtered(frames, rate, "crop=trunc(iw/2)*2:trunc(ih/2)*2:0:0", "format=yuv420p")
        first = next(even)
        with av.open(file, "w", "mp4") as container:
            stream = container.add_stream("libx264", rate, dict(options))
            stream.width, stream.height, stream.thread_count = first.width, first.height, 1
            stream.codec_context.colorspace, stream.codec_context.color_range = first.colorspace, first.color_range
            for number, frame in enumerate(chain([first], even)):
                frame.pts, frame.time_base, frame.pict_type = number, 1 / rate, PictureType.NONE
                container.mux(stream.encode(frame))
            container.mux(stream.encode())
        return cls(file.getvalue(), rate)

    def pictures(self) -> Iterator[Picture]:
        return read_pictures(BytesIO(self.mp4))

    def frames(self, *filters: str) -> Iterator[av.VideoFrame]:
        frames = (picture.frame for picture in self.pictures())
        return filtered(frames, self.rate, *filters) if filters else frames


def filtered(frames: Stream, rate: Fraction, *filters: str) -> Iterator[av.VideoFrame]:
    """Frames of one size through a chain of filters, each written as on FFmpeg's command line."""
    frames = iter(frames)
    first, graph = next(frames), av.filter.Graph()
    graph.threads = 1
    layout = f"video_size={first.width}x{first.height}:pix_fmt={first.format.name}:time_base={1 / rate}"
    source = graph.add("buffer", f"{layout}:colorspace={first.colorspace}:range={first.color_range}:frame_rate={rate}")
    steps = [graph.add(*each.split("=", 1)) for each in (f"setpts=N/({rate})/TB", f"fps={rate}", *filters)]
    graph.link_nodes(source, *steps, graph.add("buffersink")).configure()
    for frame in chain([first], frames, [None]):
        graph.vpush(frame)
        with suppress(av.BlockingIOError, av.EOFError):
            while True:
                yield graph.vpull()
