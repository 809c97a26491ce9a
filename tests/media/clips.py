"""Small generated media, and plain PyAV views of a file to compare against."""

import io
from fractions import Fraction
from functools import cache

import av
import cv2
import numpy as np

from flowmark.media import pipes
from flowmark.media.containers.kinds import STREAMS
from flowmark.media.reader import read_pictures
from flowmark.media.rewrite import Encoding, rewrite
from flowmark.media.writing.transcode import rewrite_video

RATE = 25
SHORT_GOPS = {"g": "10", "sc_threshold": "0"}
_OPTIONS = {
    "libvpx": {"auto-alt-ref": "0"},
    "libx265": {"x265-params": "log-level=none"},
    "libsvtav1": {"preset": "12"},
    "mjpeg": {"strict": "-1"},
}


def smooth_noise(height, width, sigma, seed=0):
    """Three channels of unit variance."""
    noise = np.random.default_rng(seed).normal(size=(height, width, 3)).astype(np.float32)
    noise = cv2.GaussianBlur(noise, (0, 0), sigma)
    return noise / noise.std()


@cache
def _backdrop(width, height):
    return (128 + 25 * smooth_noise(height, width, 4)).clip(0, 255).astype(np.uint8)


def scene(width=96, height=64, number=0):
    return np.roll(_backdrop(width, height), 2 * number, axis=1)


def residual(levels=2.0, sigma=12):
    return np.ascontiguousarray(levels * smooth_noise(256, 256, sigma, seed=1).transpose(2, 0, 1))


def gains(change, pattern):
    """How much of `pattern` is in `change`, for Y, Cb and Cr."""
    return (change * pattern).sum(axis=(1, 2)) / np.square(pattern).sum(axis=(1, 2))


def frame_of(pixel_format, width=96, height=64, number=0):
    alpha = np.broadcast_to(np.linspace(0, 255, width).astype(np.uint8), (height, width))
    frame = av.VideoFrame.from_ndarray(np.dstack([scene(width, height, number), alpha]), "rgba")
    if pixel_format.startswith(("yuv", "nv", "p0", "yuyv")):
        scale = "JPEG" if pixel_format.startswith("yuvj") else "MPEG"
        return frame.reformat(format=pixel_format, dst_colorspace="ITU601", dst_color_range=scale)
    return frame.reformat(format=pixel_format)


def interlaced(frame, first_field):
    graph = av.filter.Graph()
    source = graph.add_buffer(width=frame.width, height=frame.height, format=frame.format, time_base=frame.time_base)
    graph.link_nodes(source, graph.add("setfield", first_field), graph.add("buffersink")).configure()
    graph.vpush(frame)
    return graph.vpull()


def write_clip(
    path,
    codec="libx264",
    pixel_format="yuv420p",
    size=(96, 64),
    frames=10,
    *,
    times_ms=None,
    options=None,
    audio=None,
    settings=None,
    first_field=None,
    prepare=None,
    muxer=None,
    muxer_options=None,
):
    """`settings` are attributes of the encoder. `prepare(container, video)` may add streams and return packets."""
    with av.open(
        f"file:{path}", "w", format=muxer, container_options=muxer_options, metadata_errors="surrogateescape"
    ) as container:
        video = container.add_stream(codec, RATE, _OPTIONS.get(codec, {}) | (options or {}))
        video.width, video.height, video.pix_fmt = *size, pixel_format
        video.codec_context.thread_count = 1
        if times_ms:
            video.codec_context.time_base = Fraction(1, 1000)
        for name, value in (settings or {}).items():
            setattr(video.codec_context, name, value)
        sound = container.add_stream(audio, 48000, layout="mono") if audio else None
        extra = prepare(container, video) if prepare else None
        container.start_encoding()
        container.mux(extra or [])
        for number, pts in enumerate(times_ms or range(frames)):
            frame = frame_of(pixel_format, *size, number)
            frame.pts, frame.time_base = pts, video.codec_context.time_base
            for tag in ("colorspace", "color_primaries", "color_trc"):
                setattr(frame, tag, getattr(video.codec_context, tag))
            container.mux(video.encode(interlaced(frame, first_field) if first_field else frame))
        container.mux(video.encode(None))
        if sound:
            wave = np.sin(np.arange(48000 * frames // RATE, dtype=np.float32) / 20)[None] / 4
            tone = av.AudioFrame.from_ndarray(wave, "fltp", "mono")
            tone.sample_rate, tone.pts, tone.time_base = 48000, 0, Fraction(1, 48000)
            container.mux(sound.encode(tone) + sound.encode(None))
    return path


def packet_for(stream, data, pts_ms=0, duration_ms=200):
    packet = av.Packet(data)
    packet.stream, packet.time_base = stream, Fraction(1, 1000)
    packet.pts, packet.dts, packet.duration, packet.is_keyframe = pts_ms, pts_ms, duration_ms, True
    return packet


def add_subtitles(container, _video):
    with av.open(io.BytesIO(b"1\n00:00:00,040 --> 00:00:00,240\nHello\n\n"), format="srt") as text:
        stream = container.add_stream_from_template(text.streams[0])
    stream.metadata["language"] = "fra"
    stream.disposition = av.stream.Disposition.forced
    return [packet_for(stream, b"Hello", 40)]


def remux(source, destination, edit):
    """Copy a file's packets, each replaced by `edit(packet)`."""
    with av.open(source) as old, av.open(destination, "w") as new:
        streams = [new.add_stream_from_template(stream, opaque=True) for stream in old.streams]
        for packet in old.demux():
            if packet.size:
                stream = streams[packet.stream_index]
                packet = edit(packet)
                packet.stream = stream
                new.mux(packet)
    return destination


def frames_in(path, track=0):
    with av.open(f"file:{path}", metadata_errors="ignore") as container:
        return list(container.decode(video=track))


def times_in(path, track=0):
    return [round(frame.time, 4) for frame in frames_in(path, track)]


def copied_packets(path):
    """The bytes and times of everything but video, by stream."""
    with av.open(f"file:{path}", metadata_errors="ignore") as container:
        found = {stream.index: [] for stream in container.streams if stream.type != "video"}
        for packet in container.demux():
            if packet.size and packet.stream_index in found:
                found[packet.stream_index].append((bytes(packet), round(float(packet.pts * packet.time_base), 3)))
    return list(found.values())


def copy(source, destination, **encoding):
    return rewrite(source, destination, lambda: lambda picture: None, Encoding(**encoding))


def mark(source, destination, pattern, **encoding):
    """Rewrite with `pattern` added, and return the result with the gains read from the first picture."""
    result = rewrite(source, destination, lambda: lambda picture: picture.add(pattern), Encoding(**encoding))
    return result, gains(next(read_pictures(destination)).grid() - next(read_pictures(source)).grid(), pattern)


class Pipe(io.RawIOBase):
    """It cannot seek, and gives a little at a time."""

    def __init__(self, data, then=None):
        self.taken, self._data, self._then = 0, data, then

    def read(self, size):
        piece = self._data[self.taken : self.taken + min(size, 997)]
        if not piece and self._then:
            raise self._then
        self.taken += len(piece)
        return piece


def stream(source, destination, change=lambda picture: None, watch=None, **encoding):
    """The transcoder alone, from a pipe to a pipe."""
    pipe = source if isinstance(source, Pipe) else Pipe(source.read_bytes())
    with pipes.piped_source(pipe, "the input") as piped, destination.open("wb") as file:
        outlet = pipes.Outlet(file, destination.with_name(f"opening of {destination.name}"), lambda: None)
        kind = STREAMS[destination.suffix]
        return rewrite_video(piped, outlet, "the stream", kind, lambda: change, Encoding(**encoding), watch=watch)
