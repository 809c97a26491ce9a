"""Which originals a file is read against, and which IDs are tested against each."""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice

from flowmark.comparing.references import Reference, References, by_source
from flowmark.errors import FlowMarkError
from flowmark.format.trace import LAYERED_FORMAT
from flowmark.keys import Key
from flowmark.ledger import Row
from flowmark.media.picture import Picture
from flowmark.reading.search import Search
from flowmark.tracing.leads import Lead
from flowmark.tracing.proof import Suspects
from flowmark.tracing.readings import Readings
from flowmark.tracing.trace import TRACING_SHARE, Mark, Traced, trace

MOST_ORIGINALS = 3
"""Of those to which the ledger leads."""
_DOUBTING_CHANCE = 1e-3
"""A lead this good that cannot be followed leaves the file undetermined."""


class Inquiry:
    """About one file. Each of `tracks` gives the pictures of one of its tracks, afresh at each call."""

    def __init__(
        self,
        tracks: Sequence[Callable[[], Iterable[Picture]]],
        search: Search,
        references: References,
        by_tile: Sequence[Mark],
        *,
        may_stop: bool,
    ) -> None:
        self._tracks, self._search, self._references = tracks, search, references
        self._by_tile, self._may_stop = by_tile, may_stop
        self.results: list[Traced] = []
        self.notes = references.notes
        self.is_incomplete = False
        """Whether something that should have been checked could not be."""

    def against_named(self, reference: Reference) -> None:
        ledgers, keys = self._search.ledgers, self._search.keys
        self._trace(reference, TRACING_SHARE)
        if not any(each.is_aligned for each in self.results):
            self._lacks(unmatched_note(f"the original given, {reference.uri}"))
        elif makers := ledgers.makers(reference.sha256):
            self._lacks(
                f"The original given is itself a marked copy, so its own ID cannot be read against it. "
                f"It was made from {makers[0].source}."
            )
        elif not any(ledgers.issued(key, (reference.uri, reference.sha256)) for key in keys):
            if self._search.lists:
                self.notes.append("No ledger has this file as an original, so every ID that is known was tried.")
            else:
                self._lacks("There were no IDs to try against the original. Give the ledger, or the IDs to expect.")

    def against_recorded(self, rows: Sequence[Row], leads: Sequence[Lead]) -> None:
        """The originals of `rows`, and those of `leads` if their footage is where the lead points."""
        sources: dict[str, tuple[list[Row], Lead | None]] = {}
        for lead in [None, *leads]:
            own = self._search.ledgers.originals([lead.id], lead.key).get(lead.id, []) if lead else rows
            for same in by_source(own):
                sources.setdefault(same[0].source_sha256 or same[0].source, (same, lead))
            if len(sources) >= MOST_ORIGINALS:
                break
        for same, lead in (chosen := list(sources.values())[:MOST_ORIGINALS]):
            try:
                reference = self._references.source_of(same)
                if reference and (lead is None or self._shows(reference, lead.frames)):
                    self._trace(reference, TRACING_SHARE / len(chosen), is_led=lead is not None)
            except FlowMarkError as error:  # The user did not ask for this file, so it must not cost the answer.
                reference = None
                self.notes.append(f"The original {same[0].source} cannot be read: {error}")
            if reference is None:
                self.is_incomplete |= lead is None or lead.chance < _DOUBTING_CHANCE
                reason = "A faint trace suggests it, so" if lead else "To read the file against it,"
                self.notes.append(f"{reason} give it as the original, if you have it elsewhere.")

    def _lacks(self, note: str) -> None:
        self.is_incomplete = True
        self.notes.append(note)

    def _shows(self, reference: Reference, frames: range) -> bool:
        """By two frames, so that a lead which chance gave costs little."""
        step = max(len(frames) // 2, 1)
        for track in self._references.each_track(reference):
            for read in self._tracks:
                readings = Readings(self._references.original(track), self._search.keys)
                pictures = islice(read(), frames.start + step // 2, frames.stop, step)
                if any(len(readings.records) for _ in readings.read(pictures)):
                    return True
        return False

    def _trace(self, reference: Reference, share: float, *, is_led: bool = False) -> None:
        search, tracks = self._search, self._references.each_track(reference)
        issued = [search.ledgers.issued(key, (reference.uri, reference.sha256)) for key in search.keys]
        is_recorded = any(issued)
        issued = issued if is_recorded else [search.ledgers.issued(key) for key in search.keys]
        suspects = [self._suspects(key, ids, is_led) for key, ids in zip(search.keys, issued, strict=True)]
        for track in tracks:
            for read in self._tracks:
                # The same footage may have been marked from another file too, such as a second export.
                others = (self._suspects(key, search.ledgers.issued(key), is_led) for key in search.keys if is_recorded)
                self.results.append(
                    trace(
                        read(),
                        self._references.original(track),
                        suspects,
                        others,
                        share=share / (len(tracks) * len(self._tracks)),
                        may_stop=self._may_stop,
                        reference=track,
                    )
                )

    def _suspects(self, key: Key, formats: dict[str, int], is_led: bool) -> Suspects:
        read = [mark.id for mark in self._by_tile if mark.key_fingerprint == key.fingerprint]
        known = self._search.ledgers.known_ids(key) if is_led else ()
        return suspects_of(self._search, key, formats, read, len(known.ids) if known else 0)


def suspects_of(
    search: Search, key: Key, formats: dict[str, int], read: Sequence[str], chosen_among: int = 0
) -> Suspects:
    """Issued IDs with their `formats`, those that the caller named, and those that were `read` blind."""
    named = [known.ids for known in search.named if known.key_fingerprint == key.fingerprint]
    layered = {video_id for video_id, mark in formats.items() if mark >= LAYERED_FORMAT}
    return Suspects(key, [list(formats), *named], layered, read, chosen_among)


def unmatched_note(original: str) -> str:
    return f"No frame could be matched with {original}. Is it the right one?"
