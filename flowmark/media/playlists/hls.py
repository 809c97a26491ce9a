"""The renditions of an HLS playlist (RFC 8216)."""

import re
from collections.abc import Iterator
from pathlib import Path

from flowmark.errors import InputError
from flowmark.media.playlists.folder import Folder, Piece, Renditions, join, playlist_bytes


def renditions(playlist: Path, folder: Folder) -> Renditions:
    lines = _lines(playlist)
    variants, sounds, variant = [], [], None
    for line in lines:
        tag, _, value = line.partition(":")
        if tag == "#EXT-X-STREAM-INF":
            variant = _attributes(value)
        elif tag == "#EXT-X-MEDIA" and (media := _attributes(value)).get("TYPE") == "AUDIO" and "URI" in media:
            sounds.append(join("", media["URI"]))
        elif variant is not None and not line.startswith("#"):
            variants.append((int(variant.get("BANDWIDTH", 0)), join("", line)))
            variant = None
    if not variants:
        return Renditions([_pieces(lines, "")], [])
    videos = [address for _, address in sorted(variants, reverse=True) if address not in sounds]
    return Renditions(
        [_pieces_at(address, folder) for address in videos],
        [_pieces_at(address, folder) for address in dict.fromkeys(sounds)],
    )


def _pieces_at(address: str, folder: Folder) -> Iterator[Piece]:
    yield from _pieces(_lines(folder.file(address)), address)


def _pieces(lines: list[str], base: str) -> Iterator[Piece]:
    header, span, end, has_begun = None, None, 0, False
    for line in lines:
        tag, _, value = line.partition(":")
        if tag == "#EXT-X-KEY" and _attributes(value).get("METHOD") != "NONE":
            raise InputError("its segments are encrypted")
        elif tag == "#EXT-X-BYTERANGE":
            span = value
        elif tag == "#EXT-X-MAP":
            named = _attributes(value)
            piece = _piece(join(base, named["URI"]), named.get("BYTERANGE"), 0)
            if not header and not has_begun:
                yield (header := piece)
            elif piece != header:
                raise InputError("it joins separately encoded MP4 streams; give a playlist of one of them")
        elif tag == "#EXT-X-DISCONTINUITY" and header and has_begun:
            raise InputError("it joins separately encoded MP4 streams; give a playlist of one of them")
        elif not line.startswith("#"):
            yield (piece := _piece(join(base, line), span, end))
            span, end, has_begun = None, piece.start + (piece.length or 0), True


def _piece(address: str, span: str | None, previous_end: int) -> Piece:
    if span is None:
        return Piece(address)
    length, _, start = span.partition("@")
    return Piece(address, int(start or previous_end), int(length))


def _lines(playlist: Path) -> list[str]:
    lines = playlist_bytes(playlist).decode("utf-8-sig", "surrogateescape").split("\n")
    if not lines[0].startswith("#EXTM3U"):
        raise InputError(f"{playlist.name} does not begin with #EXTM3U")
    return list(filter(None, map(str.strip, lines)))


def _attributes(text: str) -> dict[str, str]:
    return {name: value.strip('"') for name, value in re.findall(r'(?:^|,)\s*([A-Z0-9-]+)=("[^"]*"|[^,]*)', text)}
