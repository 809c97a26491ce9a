"""Naming what did not arrive, by looking at the finished file."""

from av.container import InputContainer

from flowmark.media.containers import tags
from flowmark.media.planes import layout_of
from flowmark.media.writing.track_encoding import Track

_SIDE_DATA = {
    "MASTERING_DISPLAY_METADATA": "HDR mastering display metadata",
    "CONTENT_LIGHT_LEVEL": "HDR content light levels",
    "AMBIENT_VIEWING_ENVIRONMENT": "HDR ambient viewing environment",
    "DYNAMIC_HDR_PLUS": "HDR10+ dynamic metadata",
    "DYNAMIC_HDR_VIVID": "HDR Vivid dynamic metadata",
    "DOVI_METADATA": "Dolby Vision metadata",
    "ICC_PROFILE": "ICC profile",
    "SPHERICAL": "360-degree projection",
    "STEREO3D": "stereoscopic layout",
    "AFD": "active format description",
}
_UNSPECIFIED = 2


def track_losses(before: Track, after: Track) -> list[str]:
    old, new = before.first.frame, after.first.frame
    lost = [label for name, label in _SIDE_DATA.items() if name in old.side_data and name not in new.side_data]
    colour_tags = ("colorspace", "color_primaries", "color_trc")
    old_layout, new_layout = layout_of(old.format.name), layout_of(new.format.name)
    changes = {
        "colour tags": any(getattr(old, tag) not in (0, _UNSPECIFIED, getattr(new, tag)) for tag in colour_tags),
        "interlacing flags": old.interlaced_frame and not new.interlaced_frame,
        "pixel aspect ratio": abs(after.pixel_aspect / before.pixel_aspect - 1) > 0.001,
        "rotation": before.first.orientation != after.first.orientation,
        f"pixel format {old.format.name}, now {new.format.name}": old_layout != new_layout,
    }
    lost += [label for label, changed in changes.items() if changed]
    return [f"{label} (video track {before.stream.index})" for label in lost]


def tag_losses(before: InputContainer, after: InputContainer, places: dict[int, int]) -> list[str]:
    """`places` gives each written stream's index in the output."""
    lost = [f"tag {key}" for key in tags.missing(tags.copied(before.metadata), after.metadata | _all_tags(after))]
    if len(after.chapters()) < len(before.chapters()):
        lost.append("chapters")
    if "timecode" in _all_tags(before, "data") and "timecode" not in map(str.lower, after.metadata | _all_tags(after)):
        lost.append("timecode")
    for old, new in places.items():
        wanted = tags.copied(before.streams[old].metadata, encoded_anew=True)
        found = _all_tags(after, "data") | (after.streams[new].metadata if new < len(after.streams) else {})
        lost += [f"tag {key} of track {old}" for key in tags.missing(wanted, after.metadata | found)]
    return lost


def _all_tags(container: InputContainer, of_type: str | None = None) -> dict[str, str]:
    streams = (stream for stream in container.streams if of_type in (None, stream.type))
    return {key: value for stream in streams for key, value in stream.metadata.items()}
