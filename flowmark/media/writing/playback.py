"""Decoding a track's packets as they leave its encoder, to see what a viewer will get."""

from collections.abc import Callable, Iterable
from typing import cast

import av

from flowmark.media.orientation import Orientation
from flowmark.media.picture import Picture
from flowmark.media.scheduling import codec_threads

_DECODERS = {"av1": "libdav1d"}  # FFmpeg's own needs hardware.


class Playback:
    def __init__(
        self, encoder: av.VideoCodecContext, orientation: Orientation, watch: Callable[[Picture], None]
    ) -> None:
        self._orientation, self._watch = orientation, watch
        codec = encoder.codec.canonical_name
        self._decoder = cast(av.VideoCodecContext, av.CodecContext.create(_DECODERS.get(codec, codec), "r"))
        for name in ("width", "height", "pix_fmt", "color_range", "extradata", "codec_tag", "bits_per_coded_sample"):
            setattr(self._decoder, name, getattr(encoder, name))
        self._decoder.thread_type, self._decoder.thread_count = "AUTO", codec_threads(live=True)

    def play(self, packets: Iterable[av.Packet | None]) -> None:
        """None stands for the end."""
        for packet in packets:
            for frame in self._decoder.decode(packet):
                self._watch(Picture.from_frame(frame, orientation=self._orientation))
