"""`embed` from a pipe or into one. There is one pass, so the mark is read back and strengthened as it goes."""

import secrets
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, cast

import numpy as np

from flowmark.detection import prove_grids
from flowmark.embedding import BOOSTS, THOROUGH_SAMPLES, THOROUGH_STRIDE, Embedded, proved_margin
from flowmark.errors import FlowMarkError, InputError, UnreadableMarkError
from flowmark.format.payload import word_text
from flowmark.keys import Key, KeySource, resolve_key
from flowmark.ledger import Ledger, Row, check_labels
from flowmark.marking.marker import Marker
from flowmark.media.containers.kinds import CONTAINERS, STREAMS, ContainerKind
from flowmark.media.inputs import MediaName, is_open_file, is_piped_in, opened_pipe, shown_name
from flowmark.media.openable import Draft
from flowmark.media.picture import Picture
from flowmark.media.pipes import Outlet, PipedSource, piped_source
from flowmark.media.reading.source import Source, format_name
from flowmark.media.stills.reading import picture_format
from flowmark.media.writing.encoders import Encoding
from flowmark.media.writing.transcode import rewrite_video
from flowmark.model.runtime import Model, ModelSource, load_model
from flowmark.schemes import scheme_of
from flowmark.storage.atomic import atomic_output
from flowmark.storage.attributes import attributes_for
from flowmark.storage.files import fetched, sha256_of
from flowmark.storage.listing import state_of
from flowmark.storage.location import FileName, Location
from flowmark.storage.scratch import scratch_folder

_SAMPLES_A_LOOK = 4
"""So a look comes every 24 frames."""
_LOOKS_TO_RAISE, _LOOKS_TO_LOWER = 3, 10
_LOOKS_TO_FAIL = THOROUGH_SAMPLES // _SAMPLES_A_LOOK
"""As many as a file's mark is given."""
_CARD_SHARE = 0.75
"""A picture with this much in one flat shade is a title or credits, where the limiter leaves little room for a mark."""


def embed_stream(
    source: MediaName,
    destination: MediaName,
    *,
    container: str | None,
    video_id: str,
    strength: float,
    encoding: Encoding,
    overwrite: bool,
    labels: Mapping[str, str] | None,
    book: Ledger | None,
    key: KeySource,
    model: ModelSource,
    model_uri: str | None,
    on_frame: Callable[[], object] | None,
) -> Embedded:
    with ExitStack() as after_naming, _opened(source) as (opened, origin), ExitStack() as writing:
        kind = _kind(opened, destination, container)  # Bad input is refused before a key or a ledger is made for it.
        marking = _Marking(load_model(model), resolve_key(key, create=True), video_id, strength, on_frame)
        labels = check_labels(labels, marking.key)
        columns: dict[str, Any] = {"source": origin.uri if origin else _pipe_address(), "model_uri": model_uri}
        columns["source_version"] = origin and state_of(origin).version
        if book:
            book.check_writable()
        target: Draft
        if kind.streamed:
            columns["output"] = _pipe_address()
            announce = partial(book.append, [marking.first_row(labels, columns)]) if book else lambda: None
            target = writing.enter_context(_outlet(destination, announce))
        else:
            copy = Location.parse(destination := cast(FileName, destination))
            columns["output"], inputs = copy.uri, [book.location] if book else []
            attributes = attributes_for(Location(str(opened.origin)), copy)
            target = writing.enter_context(
                atomic_output(inputs, destination, overwrite=overwrite, attributes=attributes)
            )
        name = "the stream" if kind.streamed else str(destination)
        result = replace(marking.run(opened, target, name, kind, encoding), labels=labels)
        if book is None:
            return result
        if isinstance(opened, PipedSource):
            columns["source_sha256"] = opened.inlet.sha256.hexdigest()
        else:
            columns["source_sha256"] = sha256_of(cast(Path, opened.origin))
        if origin and state_of(origin).version != columns["source_version"]:
            raise FlowMarkError(f"{origin} changed while it was being marked, so the stream may be a mixture.")
        if isinstance(target, Outlet):
            with suppress(OSError):  # The stream is out, and its first row traces it as well.
                book.append([result.row(output_sha256=target.sha256.hexdigest(), **columns)])
        else:
            row = result.row(output_sha256=sha256_of(cast(Path, target)), **columns)
            after_naming.enter_context(book.recording(row))
    book.tidy()
    return replace(result, ledger=book.location.uri)


def _pipe_address() -> str:
    """Each is new, or in the ledger every stream would replace the one before."""
    return f"pipe://{secrets.token_hex(8)}"


@contextmanager
def _opened(source: MediaName) -> Iterator[tuple[Source, Location | None]]:
    if is_piped_in(source):
        with opened_pipe(source) as pipe, piped_source(pipe, shown_name(source)) as piped:
            yield piped, None
    else:
        with fetched(source := cast(FileName, source)) as path:
            yield Source.of(path), Location.parse(source)


@contextmanager
def _outlet(destination: MediaName, on_release: Callable[[], None]) -> Iterator[Outlet]:
    with scratch_folder() as scratch, ExitStack() as stack:
        if destination == "-":  # Unbuffered, so that nothing is left to send at exit after the reader has gone.
            destination = stack.enter_context(open(sys.stdout.fileno(), "wb", buffering=0, closefd=False))
        yield Outlet(cast(BinaryIO, destination), scratch / "opening", on_release)


def _kind(source: Source, destination: MediaName, container: str | None) -> ContainerKind:
    if picture_format(source):
        raise InputError(f"{source.name} is a still or an animation, and those are marked only from file to file")
    with source.container() as opened:
        source.footage(opened)
        own = next((kind for kind in STREAMS.values() if kind.demuxer == format_name(opened)), STREAMS[".mkv"])
    if is_open_file(destination):
        return STREAMS[f".{container}"] if container else own
    if not (kind := CONTAINERS.get(Path(str(destination)).suffix.lower())):
        raise InputError(f"cannot write a video as {destination}; the name must end in one of {', '.join(CONTAINERS)}")
    return kind


@dataclass
class _Marking:
    model: Model
    key: Key
    video_id: str
    strength: float
    on_frame: Callable[[], object] | None
    tracks: list["_Track"] = field(default_factory=list)

    def first_row(self, labels: dict[str, str], columns: dict[str, Any]) -> Row:
        """It is written before any of the stream is sent, and is all there is if the stream is cut off."""
        known: dict[str, Any] = {"id": self.video_id, "labels": labels, "strength": self.strength, **self._makers}
        return Row(status="pending", time_ns=time.time_ns(), **known, **columns)

    def run(self, source: Source, target: Draft, name: str, kind: ContainerKind, encoding: Encoding) -> Embedded:
        def make_marker() -> Callable[[Picture], None]:
            self.tracks.append(track := _Track(self))
            return track.mark

        def watch(number: int, picture: Picture) -> None:
            self.tracks[number].watch(picture)

        written = rewrite_video(source, target, name, kind, make_marker, encoding, watch=watch)
        previous_id, _ = prove_grids(np.stack(self.tracks[0].unmarked), self.model, self.key)
        return Embedded(
            id=self.video_id,
            word=word_text(self.tracks[0].marker.word),
            frames=written.frames[0],
            psnr=min(track.marker.psnr for track in self.tracks),
            strength=self.strength * BOOSTS[max(track.highest_level for track in self.tracks)],
            margin=min(track.final_margin() for track in self.tracks),
            codec=written.codec,
            not_carried=tuple(written.not_carried),
            previous_id=previous_id if previous_id != self.video_id else None,
            **self._makers,
        )

    @property
    def _makers(self) -> dict[str, Any]:
        mark_format = scheme_of(self.model.config).mark_format
        return {"format": mark_format, "model": self.model.fingerprint, "key_fingerprint": self.key.fingerprint}


class _Track:
    """`mark` runs on the caller's thread, and `watch` on the writer's, some frames behind."""

    def __init__(self, marking: _Marking) -> None:
        self.marker = Marker(marking.model, marking.key, marking.video_id, marking.strength)
        self.unmarked: list[np.ndarray] = []
        self.highest_level = self._level = 0  # Among the BOOSTS.
        self._marking = marking
        self._unproved: deque[np.ndarray] = deque()
        self._margin: float | None = None
        self._frames = self._misses = self._hits = 0

    def mark(self, picture: Picture) -> None:
        if len(self.unmarked) < _SAMPLES_A_LOOK and self.marker.frames % THOROUGH_STRIDE == 0:
            self.unmarked.append(picture.grid())
        self.marker.strength = self._marking.strength * BOOSTS[self._level]
        self.highest_level = max(self.highest_level, self._level)
        self.marker(picture)
        if self._marking.on_frame:
            self._marking.on_frame()

    def watch(self, picture: Picture) -> None:
        if self._frames % THOROUGH_STRIDE == 0:
            self._unproved.append(picture.grid())
            if len(self._unproved) % _SAMPLES_A_LOOK == 0:
                self._look()
        self._frames += 1

    def final_margin(self) -> float:
        if self._margin is None and self._unproved:
            self._prove()
        if self._margin is None:
            raise _unreadable(f"in any of the {self._frames:,} frames")
        return self._margin

    def _look(self) -> None:
        """Samples add up until they prove the ID, as they do for `detect`."""
        latest = [self._unproved[-back] for back in range(1, _SAMPLES_A_LOOK + 1)]
        if self._prove():
            self._hits, self._misses = 0 if self._misses else self._hits + 1, 0
            if self._hits == _LOOKS_TO_LOWER:
                self._level, self._hits = max(self._level - 1, 0), 0
            return
        if (flat_share := min(map(_flat_share, latest))) == 1:  # Black between items says nothing of the strength.
            for _ in latest:
                self._unproved.pop()
            return
        can_rise = self._level + 1 < len(BOOSTS)
        self._hits, self._misses = 0, self._misses + (can_rise or flat_share < _CARD_SHARE)
        if can_rise and self._misses == _LOOKS_TO_RAISE:
            self._level, self._misses = self._level + 1, 0
        elif not can_rise and self._misses == _LOOKS_TO_FAIL:
            raise _unreadable(
                f"even at {BOOSTS[-1]:g} times the strength, so marking stopped at frame {self._frames:,}"
            )
        while len(self._unproved) > THOROUGH_SAMPLES - _SAMPLES_A_LOOK:
            self._unproved.popleft()

    def _prove(self) -> bool:
        margin = proved_margin(np.stack(self._unproved), self._marking.video_id, self._marking.model, self._marking.key)
        if margin is not None:
            self._margin = margin if self._margin is None else min(margin, self._margin)
            self._unproved.clear()
        return margin is not None


def _flat_share(grid: np.ndarray) -> float:
    return float(np.mean(np.abs(grid[0] - np.median(grid[0])) < 2))


def _unreadable(where: str) -> UnreadableMarkError:
    return UnreadableMarkError(
        f"The mark could not be read back {where}. Whatever was sent may not be traceable. The picture is too small "
        "or too noisy, or the encoding too coarse: raise --bitrate or --strength, or lower --crf."
    )
