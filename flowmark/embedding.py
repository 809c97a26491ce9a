"""`embed`: a marked copy of a file, read back and recorded before it is given its name."""

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, Literal, cast

import numpy as np

from flowmark.detection import prove_grids
from flowmark.errors import FlowMarkError, InputError, UnreadableMarkError
from flowmark.format.payload import ID_DIGITS, Code, new_id, parse_id, word_text
from flowmark.keys import Key, KeySource, resolve_key
from flowmark.ledger import Ledger, Row, check_labels, ledger_for_writing
from flowmark.marking.marker import Marker, check_strength
from flowmark.media.containers.kinds import STREAMS
from flowmark.media.inputs import MediaName, is_open_file, is_piped_in
from flowmark.media.openable import Openable
from flowmark.media.picture import Picture
from flowmark.media.reader import is_still, read_pictures, sample_grids, video_tracks
from flowmark.media.rewrite import Encoding, Rewritten, rewrite
from flowmark.model.runtime import Model, ModelSource, load_model
from flowmark.schemes import scheme_of
from flowmark.signing import Signer, check_signable, keep_manifest
from flowmark.storage.atomic import atomic_output, write_errors_named
from flowmark.storage.attributes import attributes_for
from flowmark.storage.files import fetched, sha256_of
from flowmark.storage.listing import state_of
from flowmark.storage.location import FileName, Location

BOOSTS = (1.0, 1.6, 2.5)
"""When the mark does not read back, it is written again this many times as strong as asked."""
_SMALLEST_SIDE = 96
_READ_BACK_PLACES = 5
THOROUGH_STRIDE, THOROUGH_SAMPLES = 6, 48
_DEFAULT_ENCODING = Encoding()


@dataclass(frozen=True)
class Embedded:
    id: str
    word: str
    frames: int
    """Of the first video track."""
    psnr: float
    """Of the mark alone, before the codec; the lowest of the tracks."""
    strength: float
    """As asked, unless the mark had to be strengthened to read back."""
    margin: float
    """How many standard deviations a bit stood clear of the noise in the output; the lowest of the tracks."""
    codec: str
    not_carried: tuple[str, ...]
    previous_id: str | None
    """Another ID that the source already carried under this key."""
    format: int
    model: str
    """The fingerprint of the weights."""
    key_fingerprint: str
    labels: dict[str, str] = field(default_factory=dict, hash=False)
    ledger: str | None = None
    """Where the marking is recorded."""
    manifest: bytes | None = field(default=None, repr=False)
    """The C2PA manifest store that the copy was signed with."""

    def as_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "manifest"} | {
            "signed": bool(self.manifest)
        }

    def with_manifest(self, manifest: bytes) -> "Embedded":
        """The source's own credentials are then no loss, since the manifest holds them as its parent's."""
        return replace(
            self, manifest=manifest, not_carried=tuple(what for what in self.not_carried if "C2PA" not in what)
        )

    def row(self, **columns: Any) -> Row:
        """This marking as a ledger's row. `columns` must name the source and the output, and may set any other."""
        known = {name: value for name, value in vars(self).items() if name not in ("word", "ledger", "manifest")}
        known |= {"not_carried": "; ".join(self.not_carried) or None, "status": "marked", "time_ns": time.time_ns()}
        return Row(**known | columns)


def embed(
    source: MediaName,
    destination: MediaName,
    *,
    container: str | None = None,
    id: str | None = None,
    strength: float = 1.0,
    encoding: Encoding = _DEFAULT_ENCODING,
    overwrite: bool = False,
    labels: Mapping[str, str] | None = None,
    ledger: FileName | Ledger | Literal[False] | None = None,
    key: KeySource = None,
    model: ModelSource = None,
    model_uri: str | None = None,
    signer: Signer | None = None,
    on_frame: Callable[[], object] | None = None,
) -> Embedded:
    """Write `source` to `destination` with `id`, or a new random one, in every frame.

    Either may be in object storage, an open binary file, or "-" for standard input or output. An output that has no
    name is a stream in the `container` mkv, webm, ts or mp4, by default the source's.

    The marking is recorded with its `labels` and `model_uri` in `ledger`: the default one for None, and none for False.
    """
    video_id = new_id() if id is None else parse_id(id)
    check_strength(strength)
    if check_labels(labels) and ledger is False:
        raise InputError("Labels are kept only in a ledger, so they would be lost without one.")
    if container is not None and not (is_open_file(destination) and f".{container}" in STREAMS):
        names = ", ".join(suffix[1:] for suffix in STREAMS)
        raise InputError(f"A stream's container is one of {names}. A file's is chosen by its extension alone.")
    book = ledger_for_writing(ledger)
    if is_piped_in(source) or is_open_file(destination):
        from flowmark.streaming import embed_stream

        if signer:
            raise InputError("A signature covers the whole of a source and its copy, so neither may be a pipe.")
        return embed_stream(
            source,
            destination,
            container=container,
            video_id=video_id,
            strength=strength,
            encoding=encoding,
            overwrite=overwrite,
            labels=labels,
            book=book,
            key=key,
            model=model,
            model_uri=model_uri,
            on_frame=on_frame,
        )
    source, destination = cast(FileName, source), cast(FileName, destination)
    if signer:
        check_signable(Path(str(destination)).suffix)
    original, copy = Location.parse(source), Location.parse(destination)
    with fetched(source) as path, ExitStack() as after_naming:
        video_tracks(path)  # Bad input is refused before a key or a ledger is made for it.
        attributes, version = attributes_for(original, copy), state_of(original).version
        inputs = [source, book.location] if book else [source]
        with atomic_output(inputs, destination, overwrite=overwrite, attributes=attributes) as draft:
            job = _Job(path, draft, video_id, load_model(model), resolve_key(key, create=True), on_frame)
            labels = check_labels(labels, job.key)
            if book:
                book.check_writable()
            result = job.run_until_readable(strength, encoding)
            if signer:
                with write_errors_named(destination):
                    result = result.with_manifest(_sign_in_place(draft, path, video_id, signer))
            result = replace(result, not_carried=result.not_carried + attributes.not_carried, labels=labels)
            if book is None:
                return result
            hashes = {"source_sha256": sha256_of(path), "output_sha256": sha256_of(draft)}
            if state_of(original).version != version:
                raise FlowMarkError(f"{source} changed while it was being marked, so nothing was written.")
            row = result.row(
                source=original.uri, source_version=version, output=copy.uri, model_uri=model_uri, **hashes
            )
            if result.manifest:
                keep_manifest(book.location, hashes["output_sha256"], result.manifest)
            after_naming.enter_context(book.recording(row))
    book.tidy()
    return replace(result, ledger=book.location.uri)


def _sign_in_place(draft: Path, source: Path, video_id: str, signer: Signer) -> bytes:
    with source.open("rb") as parent, draft.open("rb") as unsigned:
        draft.unlink()
        with draft.open("w+b") as signed:
            return signer.sign(parent, unsigned, signed, draft.suffix, video_id)


def never_readable(source: Openable, output_name: str) -> UnreadableMarkError:
    """For when the last of the BOOSTS has failed."""
    with closing(read_pictures(source)) as pictures:
        frame = next(pictures).frame
    cause = "The picture is too small or too noisy, or the encoding too coarse: lower --crf or use --lossless."
    if min(frame.width, frame.height) < _SMALLEST_SIDE:
        cause = f"At {frame.width}x{frame.height} it is too small: a mark needs about {_SMALLEST_SIDE} pixels each way."
    return UnreadableMarkError(
        f"The mark could not be read back from {output_name} even at {BOOSTS[-1]:g} times the strength, so "
        f"nothing was written. {cause}"
    )


@dataclass
class _Job:
    source: Path
    draft: Path
    video_id: str
    model: Model
    key: Key
    on_frame: Callable[[], object] | None

    def run_until_readable(self, strength: float, encoding: Encoding) -> Embedded:
        for boost in BOOSTS:
            with suppress(UnreadableMarkError):
                return self._run(strength * boost, encoding)
        raise never_readable(self.source, self.draft.name)

    def _run(self, strength: float, encoding: Encoding) -> Embedded:
        still = is_still(self.source)
        markers: list[Marker] = []

        def make_marker() -> Callable[[Picture], None]:
            markers.append(marker := Marker(self.model, self.key, self.video_id, strength, still=still))

            def mark(picture: Picture) -> None:
                marker(picture)
                if self.on_frame:
                    self.on_frame()

            return mark

        result = rewrite(self.source, self.draft, make_marker, encoding, overwrite=True)
        psnr = min(marker.psnr for marker in markers)
        return read_back(self.source, self.draft, result, self.video_id, strength, psnr, self.model, self.key)


def read_back(
    source: Openable,
    draft: Openable,
    written: Rewritten,
    video_id: str,
    strength: float,
    psnr: float,
    model: Model,
    key: Key,
) -> Embedded:
    """Raises UnreadableMarkError unless `detect` will find the ID in every track of the finished draft."""
    margin = min(_margin(draft, track, video_id, model, key) for track in video_tracks(draft))
    previous_id, _ = prove_grids(_spread_grids(source, None), model, key)
    return Embedded(
        id=video_id,
        word=word_text(Code(key).word(video_id)),
        frames=written.frames[0],
        psnr=psnr,
        strength=strength,
        margin=margin,
        codec=written.codec,
        not_carried=tuple(written.not_carried),
        previous_id=previous_id if previous_id != video_id else None,
        format=scheme_of(model.config).mark_format,
        model=model.fingerprint,
        key_fingerprint=key.fingerprint,
    )


def _margin(draft: Openable, track: int, video_id: str, model: Model, key: Key) -> float:
    for sample in (_spread_grids, _opening_grids):
        grids = sample(draft, track)
        # The first frame is marked more strongly than the rest, so it cannot speak for them.
        if (margin := proved_margin(grids[len(grids) > 1 :], video_id, model, key)) is not None:
            return margin
    raise UnreadableMarkError


def proved_margin(grids: np.ndarray, video_id: str, model: Model, key: Key) -> float | None:
    """None unless the grids prove the ID. One of 28 digits can only be confirmed; any other must be found unaided."""
    found, margin = prove_grids(grids, model, key, None if len(video_id) == ID_DIGITS else video_id, limit=1e-8)
    return margin if found == video_id else None


def _spread_grids(path: Openable, track: int | None) -> np.ndarray:
    return sample_grids(path, _READ_BACK_PLACES, track)


def _opening_grids(path: Openable, track: int | None) -> np.ndarray:
    with closing(read_pictures(path, track)) as pictures:
        chosen = islice(pictures, 0, THOROUGH_STRIDE * THOROUGH_SAMPLES, THOROUGH_STRIDE)
        return np.stack([picture.grid() for picture in chosen])
