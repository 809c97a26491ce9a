"""Keeping a still's XMP true when files that were attached to the still are left out.

The packet is edited as text, so that all else in it stays byte for byte.
"""

import re

_DIRECTORY = re.compile(rb"<(G?Container:Directory)\b.*?</\1>", re.DOTALL)
_ENTRY = re.compile(rb"<rdf:li\b[^>]*/>|<rdf:li\b.*?</rdf:li>", re.DOTALL)
_GAIN_MAP_FLAG = rb"hdrgm:Version"
_MOTION_FLAGS = rb"G?Camera:(?:MotionPhoto|MicroVideo)\w*"
_PADDING, _LENGTH = rb"\w*Item:Padding", rb"\w*Item:Length"


def without_attachments(packet: bytes) -> bytes:
    return _without(_DIRECTORY.sub(b"", packet), _GAIN_MAP_FLAG, _MOTION_FLAGS)


def with_gain_map_alone(packet: bytes) -> bytes:
    """For a file in which the gain map directly follows the picture, and nothing else does."""

    def entry(found: re.Match[bytes]) -> bytes:
        if re.search(rb"[\"'>]Primary[\"'<]", found[0]):
            return _without(found[0], _PADDING, _LENGTH)
        return _without(found[0], _PADDING) if re.search(rb"[\"'>]GainMap[\"'<]", found[0]) else b""

    return _without(_DIRECTORY.sub(lambda directory: _ENTRY.sub(entry, directory[0]), packet), _MOTION_FLAGS)


def _without(packet: bytes, *names: bytes) -> bytes:
    """A property may be an attribute or an element."""
    name = b"|".join(names)
    return re.sub(rb"\s(?:%b)\s*=\s*(?:\"[^\"]*\"|'[^']*')|<(%b)>[^<]*</\1>" % (name, name), b"", packet)
