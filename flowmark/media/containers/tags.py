"""Which tags are copied, and which of them did not arrive."""

import re
from collections.abc import Mapping

# These describe the old file's bytes, not its content.
_OF_THE_FILE = re.compile(r"major_brand|minor_version|compatible_brands|encoder|duration|vendor_id|\w+_umid")
_OF_THE_BITSTREAM = re.compile(r"(bps|number_of_bytes|_statistics_\w+)(-\w+)?|alpha_mode")
# One container adds these to every track, and the others do without.
_BOILERPLATE = re.compile(r"handler_name|creation_time|language=und|(bps|number_of_\w+|_statistics_\w+)(-\w+)?")

# All that the muxer writes in the iTunes form that players show.
_ITUNES = re.compile(
    r"title|artist|album_artist|composer|album|date|comment|genre|copyright|grouping|lyrics|description|synopsis|show"
    r"|episode_id|network|keywords|episode_sort|season_number|media_type|track|disc|location(-\w+)?|creation_time"
)


def copied(tags: Mapping[str, str], *, encoded_anew: bool = False) -> dict[str, str]:
    return {
        key: value
        for key, value in tags.items()
        if not _OF_THE_FILE.fullmatch(key.lower()) and not (encoded_anew and _OF_THE_BITSTREAM.fullmatch(key.lower()))
    }


def fit_itunes(tags: Mapping[str, str]) -> bool:
    return all(_ITUNES.fullmatch(key.lower()) for key in tags)


def missing(wanted: Mapping[str, str], found: Mapping[str, str]) -> list[str]:
    """Containers rename keys and reformat values, so either one arriving counts."""
    keys = {key.lower() for key in found}
    return [
        key
        for key, value in wanted.items()
        if value
        and key.lower() not in keys
        and value not in found.values()
        and not (_BOILERPLATE.fullmatch(key.lower()) or _BOILERPLATE.fullmatch(f"{key.lower()}={value}"))
    ]
