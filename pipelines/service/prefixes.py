"""The storage that requests may name."""

import os
import re
from dataclasses import dataclass

from flowmark.errors import InputError
from flowmark.storage.location import SCHEMES, Location
from pipelines.service.settings import Settings

_RECORDS = ".flowmark-batches"


class ForbiddenError(InputError):
    """A request names storage outside the allowed prefixes."""


@dataclass(frozen=True)
class Prefixes:
    writable: tuple[Location, ...]
    read_only: tuple[Location, ...]

    @classmethod
    def of(cls, settings: Settings) -> "Prefixes":
        return cls(tuple(map(Location.parse, settings.allow)), tuple(map(Location.parse, settings.allow_read)))

    @property
    def records(self) -> Location:
        """Where the service keeps its batches."""
        return self.writable[0] / _RECORDS

    def for_reading(self, text: str) -> Location:
        return self._within(text, self.read_only + self.writable, "read")

    def may_read(self, place: Location) -> bool:
        try:
            return bool(self.for_reading(place.uri))
        except ForbiddenError:
            return False

    def for_writing(self, text: str) -> Location:
        return self._within(text, self.writable, "write")

    def _within(self, text: str, allowed: tuple[Location, ...], verb: str) -> Location:
        """The innermost prefix decides, so that masters stay read-only inside a writable folder."""
        place, records = _real(text), [self.records] if self.writable else []
        around = [each for each in (*records, *self.read_only, *self.writable) if place and _holds(each, place)]
        if place and max(around, key=lambda each: len(each.uri), default=None) in allowed:
            return place
        may = f"It may {verb} under {', '.join(map(str, allowed))}." if allowed else "It was given no --allow prefix."
        raise ForbiddenError(f"The service may not {verb} {text!r}. {may}")


def _real(text: str) -> Location | None:
    """Where a name leads once links are followed. None for one that stores may read in different ways."""
    if re.search(r"[\0-\x1f]", text) or {".", ".."} & set(re.split(r"[/\\]", text)):
        return None
    if text.startswith(SCHEMES):
        return None if "//" in text.partition("://")[2] else Location(text.rstrip("/"))
    return Location(os.path.realpath(text)) if text.startswith("/") else None


def _holds(prefix: Location, place: Location) -> bool:
    return f"{place}/".startswith(f"{prefix.uri.rstrip('/')}/")
