"""What a copy of a still or animation lacks, found by comparing the parts of the two files."""

import math
from collections.abc import Iterator

from flowmark.media.stills import exif, xmp
from flowmark.media.stills.picture_file import EXIF, XMP, FilePart, PictureFile

_DEFAULT_DPI = (1, 72, 96)  # What programs write when no one has chosen a resolution.
_MOST_TAGS_NAMED = 8


def losses(original: PictureFile, copy: PictureFile | None) -> list[str]:
    """`copy` is None for a video, which has no place for any part."""
    kept = {_comparable(part) for part in copy.parts} if copy else set()
    lost = [
        name
        for part in original.parts
        if _comparable(part) not in kept
        for name in (_exif_losses(part.content, copy) if part.name == EXIF else [part.name])
    ]
    if _is_chosen(original.dpi) and not (copy and _same_dpi(original.dpi, copy.dpi)):
        lost.append("the print resolution")
    if original.animated and original.plays != (copy.plays if copy else 1):
        lost.append("the loop count")
    return list(dict.fromkeys(lost))


def _comparable(part: FilePart) -> FilePart:
    """XMP rightly loses its mention of what is listed by itself."""
    return FilePart(XMP, xmp.without_attachments(part.content)) if part.name == XMP else part


def _exif_losses(block: bytes, copy: PictureFile | None) -> Iterator[str]:
    from PIL.ExifTags import GPSTAGS, TAGS

    before, after = exif.Tags.of(block), exif.Tags.of(copy.content(EXIF) if copy else b"")
    kept = set(after.leaves())
    names = [
        (GPSTAGS if parent == exif.GPS else TAGS).get(number, str(number))
        for parent, number, tag in before.without({*exif.LAYOUT_TAGS, exif.ORIENTATION}).leaves()
        if (parent, number, tag) not in kept
    ]
    if names:
        more = f" and {len(names) - _MOST_TAGS_NAMED} more" if len(names) > _MOST_TAGS_NAMED else ""
        yield f"EXIF tags ({', '.join(sorted(names)[:_MOST_TAGS_NAMED])}{more})"
    if before.continues and not after.continues:
        yield "the EXIF thumbnail"


def _is_chosen(dpi: tuple[float, float] | None) -> bool:
    return dpi is not None and not any(_same_dpi(dpi, (usual, usual)) for usual in (0, *_DEFAULT_DPI))


def _same_dpi(first: tuple[float, float] | None, second: tuple[float, float] | None) -> bool:
    """JPEG rounds it to a whole number."""
    return bool(first and second and math.dist(first, second) < 1)
