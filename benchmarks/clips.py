"""Benchmark clips of any size and length, made once from a source file. As a script, it prints a clip's path."""

import argparse
import hashlib
import tempfile
from contextlib import closing
from fractions import Fraction
from itertools import islice
from pathlib import Path

import av
import numpy as np
from av.video.frame import PictureType
from av.video.reformatter import VideoReformatter

import flowmark
from flowmark.media.reader import read_pictures
from flowmark.storage.atomic import atomic_output

SAMPLE = Path(flowmark.__file__).parent / "sample" / "big_buck_bunny.mp4"
CACHE = Path(tempfile.gettempdir()) / "flowmark-benchmark-clips"
FRAMES_PER_SECOND = 25
LOOP_SECONDS = 10
_SAMPLE_RATE = 48_000


def clip(source: Path, height: int, seconds: int) -> Path:
    """16:9 H.264 with a tone in AAC. It plays the source forth and back, so that looping makes no cut."""
    if seconds > LOOP_SECONDS and seconds % LOOP_SECONDS:
        raise SystemExit(f"A clip lasts up to {LOOP_SECONDS} seconds or a multiple of that, not {seconds}.")
    with source.open("rb") as file:
        path = CACHE / f"{hashlib.file_digest(file, 'sha256').hexdigest()[:12]}-{height}p-{seconds}s.mp4"
    if not path.exists():
        CACHE.mkdir(exist_ok=True)
        with atomic_output(source, path, overwrite=True) as temporary:
            if seconds > LOOP_SECONDS:
                _repeat(clip(source, height, LOOP_SECONDS), temporary, seconds // LOOP_SECONDS)
            else:
                _encode_loop(source, temporary, height, seconds)
    return path


def _encode_loop(source: Path, destination: Path, height: int, seconds: int) -> None:
    count, width = seconds * FRAMES_PER_SECOND, 2 * round(height * 8 / 9)
    with closing(read_pictures(source)) as pictures:
        frames = [picture.frame for picture in islice(pictures, count // 2 + 1)]
    forth_and_back = frames + frames[-2:0:-1]
    reformatter = VideoReformatter()
    with av.open(destination, "w") as container:
        video = container.add_stream("libx264", FRAMES_PER_SECOND, {"crf": "20", "preset": "veryfast"})
        video.width, video.height, video.thread_type = width, height, "AUTO"
        audio = container.add_stream("aac", _SAMPLE_RATE, layout="mono")
        for number in range(count):
            frame = forth_and_back[min(number, count - number) % len(forth_and_back)]
            frame = reformatter.reformat(frame, width, height, "yuv420p", interpolation="BICUBIC")
            frame.pts, frame.time_base, frame.pict_type = number, Fraction(1, FRAMES_PER_SECOND), PictureType.NONE
            container.mux(video.encode(frame))
        tone = 0.1 * np.sin(2 * np.pi * 440 * np.arange(seconds * _SAMPLE_RATE) / _SAMPLE_RATE)
        sound = av.AudioFrame.from_ndarray(tone[None].astype(np.float32), "fltp", "mono")
        sound.sample_rate, sound.pts = _SAMPLE_RATE, 0
        container.mux([*video.encode(None), *audio.encode(sound), *audio.encode(None)])


def _repeat(loop: Path, destination: Path, times: int) -> None:
    """Copies packets, so that a long clip costs no encoding."""
    with av.open(loop) as template, av.open(destination, "w") as container:
        streams = [container.add_stream_from_template(stream) for stream in template.streams]
        for turn in range(times):
            with av.open(loop) as again:
                for packet in again.demux():
                    # The audio encoder's lead-in would overlap the turn before.
                    if packet.pts is None or packet.dts is None or packet.pts < 0:
                        continue
                    shift = int(turn * LOOP_SECONDS / packet.time_base)
                    packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
                    packet.stream = streams[packet.stream_index]
                    container.mux(packet)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("height", type=int)
    parser.add_argument("seconds", type=int)
    parser.add_argument("source", type=Path, nargs="?", default=SAMPLE)
    print(clip(**vars(parser.parse_args())))
