"""Restating a frame's HDR metadata for the encoders, which do not take it from the frame."""

import struct

import av

_DOLBY_RPU_START = b"\0\0\0\1\x7c\x01"  # An HEVC start code and the header of NAL unit type 62.


def static_params(frame: av.VideoFrame, encoder: str) -> dict[str, str]:
    """Mastering display and content light level, as settings for x264, x265 or SVT-AV1."""
    params = {}
    mastering = frame.side_data.get("MASTERING_DISPLAY_METADATA")
    if mastering is not None:
        *terms, has_primaries, has_luminance = struct.unpack("22i", bytes(mastering))
        if has_primaries and has_luminance:
            *xy, darkest, brightest = (top / (bottom or 1) for top, bottom in zip(terms[::2], terms[1::2], strict=True))
            if encoder == "libsvtav1":
                numbers = [f"{value:.5f}" for value in (*xy, brightest, darkest)]
            else:
                numbers = [str(round(value * 50000)) for value in xy]
                numbers += [str(round(value * 10000)) for value in (brightest, darkest)]
            key = "master-display" if encoder == "libx265" else "mastering-display"
            params[key] = "G({2},{3})B({4},{5})R({0},{1})WP({6},{7})L({8},{9})".format(*numbers)
    light = frame.side_data.get("CONTENT_LIGHT_LEVEL")
    if light is not None:
        key = {"libx265": "max-cll", "libsvtav1": "content-light"}.get(encoder, "cll")
        params[key] = "{},{}".format(*struct.unpack("2I", bytes(light)))
    return params


def dolby_vision_unit(frame: av.VideoFrame) -> bytes:
    """The frame's Dolby Vision metadata as the NAL unit that ends its HEVC packet, or nothing."""
    rpu = frame.side_data.get("DOVI_RPU_BUFFER")
    return b"" if rpu is None else _DOLBY_RPU_START + bytes(rpu)
