"""Small test clips: cut from the bundled sample, or drawn."""

from contextlib import closing
from fractions import Fraction
from itertools import islice

import av
import numpy as np
from av.video.frame import PictureType
from PIL import Image

from flowmark.media.reader import read_pictures


def frames_of(path, count=None, size=None):
    with closing(read_pictures(path)) as pictures:
        return [picture.frame.reformat(*size or ()) for picture in islice(pictures, count)]


def scene(seed, frames, width=96, height=64):
    """Smooth colours that drift a pixel each frame."""
    coarse = np.random.default_rng(seed).integers(40, 216, (height // 8, (width + frames) // 8, 3), np.uint8)
    wide = np.asarray(Image.fromarray(coarse).resize((width + frames, height), Image.Resampling.BICUBIC))
    return [av.VideoFrame.from_ndarray(wide[:, start : start + width].copy()) for start in range(frames)]


def write_video(path, frames, codec="libx264", *, pixel_format="yuv420p", rotation=0, faststart=False, **options):
    with av.open(path, "w", options={"movflags": "faststart"} if faststart else {}) as container:
        stream = container.add_stream(codec, 25, options or {"preset": "ultrafast", "qp": "0"})
        stream.width, stream.height, stream.pix_fmt = frames[0].width, frames[0].height, pixel_format
        if rotation:
            stream.set_display_rotation(rotation)
        for position, frame in enumerate(frames):
            frame.pts, frame.time_base, frame.pict_type = position, Fraction(1, 25), PictureType.NONE
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path
