"""Small test clips, cut from the bundled sample."""

from contextlib import closing
from fractions import Fraction
from itertools import islice

import av
from av.video.frame import PictureType

from flowmark.media.reader import read_pictures


def frames_of(path, count=None, size=None):
    with closing(read_pictures(path)) as pictures:
        return [picture.frame.reformat(*size or ()) for picture in islice(pictures, count)]


def write_video(path, frames, codec="libx264", **options):
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, 25, options or {"preset": "ultrafast", "qp": "0"})
        stream.width, stream.height = frames[0].width, frames[0].height
        for position, frame in enumerate(frames):
            frame.pts, frame.time_base, frame.pict_type = position, Fraction(1, 25), PictureType.NONE
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path
