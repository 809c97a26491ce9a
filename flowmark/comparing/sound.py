"""Whether a copy's sound is the original's, at the times that its pictures say."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import av
import numpy as np

from flowmark.media.reader import duration_seconds, read_pictures
from flowmark.media.reading.decoding import packets
from flowmark.media.reading.source import Source
from flowmark.media.stills.reading import picture_format

RATE = 8000
"""Codecs keep the waveform this far down, and only imitate what lies above."""
_PASSAGE_SECONDS, _SEARCH_SECONDS = 4.0, 2.0
SYNC_SECONDS = 0.14
"""Changes of frame rate move sound by less, and so do encoders' lead-ins: that of HE-AAC is 0.115 s."""
_EDGE_SECONDS = 0.15
_BLOCK = RATE // 4
_SHORTEST_SECONDS = 2 * _EDGE_SECONDS + _BLOCK / RATE + 0.01
_BAND_EDGES_HZ = np.geomspace(100, 3300, 11)
_SILENCE = 10 ** (-62 / 10)
"""As a mean square. Codecs may drop anything below it, or add as much."""
_SAME_WAVE, _RELATED_WAVE = 0.9, 0.3
_MUTED_RATIO, _MOST_GAIN = 0.03, 1000
_CHANGED_DECIBELS = 4.0
_GAP_SECONDS, _LONGEST_SKIP_SECONDS = 0.06, 20


@dataclass(frozen=True)
class SoundChange:
    kind: str
    """muted, replaced, added or shifted."""
    start_seconds: float
    end_seconds: float
    shift_seconds: float = 0.0
    """How much later the sound comes than it did."""


@dataclass(frozen=True)
class Passage:
    """A stretch of the copy whose pictures come `offset` seconds later in the original."""

    start: float
    end: float
    offset: float


def sound_tracks(path: Path) -> list[int]:
    source = Source.of(path)
    if picture_format(source):
        return []
    with source.container() as container:
        return [stream.index for stream in container.streams.audio]


def compare_sound(
    copy: Path, original: Path, passages: Sequence[Passage], end: float
) -> tuple[str | None, list[SoundChange]]:
    """Each of the copy's tracks must be one of the original's. The copy's pictures stop at `end` seconds."""
    own, others = sound_tracks(copy), sound_tracks(original)
    if not own:
        return "removed" if others else None, []
    shortest = _SHORTEST_SECONDS if len(passages) > 1 else _BLOCK / RATE
    passages = [passage for passage in passages if passage.end - passage.start >= shortest]
    if not passages:
        return "unchecked", []
    # Sound may go on after the last picture.
    if passages[-1].end == end and (whole := duration_seconds(copy)) > end + _SHORTEST_SECONDS:
        passages = [*passages, Passage(end, whole, passages[-1].offset)]
    changes: list[SoundChange] = []
    for position, track in enumerate(own):
        best = None
        rivals: list[int | None] = [*others[position:], *others[:position]]
        for other in rivals or [None]:
            try:
                found = _changes(_Track(copy, track), _Track(original, other), passages)
            except (av.FFmpegError, _NoDecoderError):
                return "unchecked", []
            best = found if best is None or _length(found) < _length(best) else best
            if not best:
                break
        changes += best or []
    return "altered" if changes else "same", changes


class _NoDecoderError(Exception):
    pass


class _Track:
    """A track in mono, timed from the file's first picture. None is silence. Reading on is cheap; going back seeks."""

    def __init__(self, path: Path, track: int | None) -> None:
        self._source, self._track = Source.of(path, []), track
        first = next(read_pictures(path, damage=[])).frame
        self._origin = float((first.pts or 0) * (first.time_base or 0))
        self._held = np.zeros(0, np.float32)
        self._held_from: int | None = None
        self._pieces: Iterator[tuple[int, np.ndarray]] = iter(())

    def read(self, start_seconds: float, count: int) -> np.ndarray:
        start = round(start_seconds * RATE)
        if self._held_from is None or not 0 <= start - self._held_from <= _LONGEST_SKIP_SECONDS * RATE:
            self._pieces, self._held, self._held_from = self._decoded(start_seconds), self._held[:0], start
        pieces, end = [self._held], self._held_from + len(self._held)
        while end < start + count and (piece := next(self._pieces, None)):
            at, samples = piece
            # Timestamps are rounded, so only a clear gap or overlap is one.
            if abs(at - end) > _GAP_SECONDS * RATE or end == self._held_from:
                silence = min(max(at - end, 0), count + _LONGEST_SKIP_SECONDS * RATE)
                samples = np.concatenate([np.zeros(silence, np.float32), samples[max(end - at, 0) :]])
            pieces.append(samples)
            end += len(samples)
        self._held, self._held_from = np.concatenate(pieces)[start - self._held_from :], start
        return np.pad(self._held[:count], (0, max(count - len(self._held), 0)))

    def _decoded(self, start_seconds: float) -> Iterator[tuple[int, np.ndarray]]:
        if self._track is None:
            return
        with self._source.container() as container:
            stream = next(each for each in container.streams.audio if each.index == self._track)
            if stream.codec_context is None:
                raise _NoDecoderError
            if start_seconds > _LONGEST_SKIP_SECONDS:
                container.seek(round((self._origin + start_seconds - _SEARCH_SECONDS) * av.time_base))
            shape, resampler, at = None, av.AudioResampler(), 0
            for packet in packets(self._source, container):
                for frame in stream.decode(packet) if packet.stream_index == self._track else ():
                    if shape != (shape := (frame.format.name, frame.layout.name, frame.rate)):
                        resampler = av.AudioResampler("flt", "mono", RATE)
                    if frame.time is not None:
                        at = round((frame.time - self._origin) * RATE)
                    frame.pts = None
                    for mono in resampler.resample(frame):
                        yield at, mono.to_ndarray()[0]
                        at += mono.samples


def _changes(copy: _Track, original: _Track, passages: Sequence[Passage]) -> list[SoundChange]:
    changes: list[SoundChange] = []
    reach = round(_SEARCH_SECONDS * RATE)
    for passage in passages:
        margin = min(_EDGE_SECONDS, (passage.end - passage.start - _BLOCK / RATE) / 2)
        start, end = passage.start + margin, passage.end - margin
        edges = np.linspace(start, end, 2 + max(int((end - start) / _PASSAGE_SECONDS - 0.5), 0)).tolist()
        for begin, stop in pairwise(edges):
            count = round((stop - begin) * RATE)
            theirs = original.read(begin + passage.offset - _SEARCH_SECONDS, count + 2 * reach)
            for change in _passage_changes(copy.read(begin, count), theirs):
                change = replace(
                    change,
                    start_seconds=round(begin + change.start_seconds, 3),
                    end_seconds=round(begin + change.end_seconds, 3),
                )
                if changes and changes[-1].kind == change.kind and changes[-1].end_seconds > change.start_seconds - 0.3:
                    change = replace(changes.pop(), end_seconds=change.end_seconds)
                changes.append(change)
    return changes


def _passage_changes(own: np.ndarray, theirs: np.ndarray) -> Iterator[SoundChange]:
    """`theirs` reaches equally far past `own` on both sides."""
    reach, seconds = (len(theirs) - len(own)) // 2, len(own) / RATE
    likeness = _likeness(own, theirs)
    in_sync = np.arange(reach - int(SYNC_SECONDS * RATE), reach + int(SYNC_SECONDS * RATE) + 1)
    place, anywhere = int(in_sync[likeness[in_sync].argmax()]), int(likeness.argmax())
    # A steady tone or a loop fits as well at other delays, so a shift must fit clearly better.
    if likeness[anywhere] > 0.6 and 1.02 - likeness[place] > 2 * (1.02 - likeness[anywhere]):
        yield SoundChange("shifted", 0, seconds, round((reach - anywhere) / RATE, 3))
        return
    is_related = likeness[place] > _RELATED_WAVE
    place = place if is_related else reach
    starts = np.linspace(0, len(own) - _BLOCK, -(-len(own) // _BLOCK)).astype(int)
    kinds = _block_kinds(*(_spectra(each, starts) for each in (own, theirs[place:])), is_related=is_related)
    for start, kind in zip(starts.tolist(), kinds, strict=True):
        if kind:
            yield SoundChange(kind, start / RATE, (start + _BLOCK) / RATE)


def _likeness(own: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """The correlation at each delay, whatever its phase, with hum and rumble held down."""
    own, theirs = (np.diff(each.astype(float), prepend=each[0]) for each in (own, theirs))
    size, delays = 1 << len(theirs).bit_length(), len(theirs) - len(own) + 1
    products = 2 * np.fft.ifft(np.fft.rfft(theirs, size) * np.fft.rfft(own, size).conj(), size)[:delays]
    energies = np.concatenate([[0], np.cumsum(theirs * theirs)])
    floor = 1e-3 * _SILENCE * len(own)
    return np.abs(products) / np.sqrt((own @ own + floor) * (energies[len(own) :] - energies[:delays] + floor))


def _spectra(samples: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """[blocks, frequencies], scaled so that their squares add up to the mean square."""
    window = np.minimum(4 * np.hanning(_BLOCK), 1)
    spectra = np.fft.rfft(samples[starts[:, None] + np.arange(_BLOCK)] * window) * np.sqrt(2) / _BLOCK
    return spectra[:, : int(_BAND_EDGES_HZ[-1] * _BLOCK / RATE)]


def _block_kinds(own: np.ndarray, theirs: np.ndarray, *, is_related: bool) -> list[str | None]:
    """A codec keeps each band's waveform or at least its loudness. A change of volume is no change."""
    edges = (_BAND_EDGES_HZ[:-1] * _BLOCK / RATE).astype(int)
    ours, old, shared = (
        np.add.reduceat(a * b.conj(), edges, axis=1) for a, b in ((own, own), (theirs, theirs), (own, theirs))
    )
    ours, old = ours.real, old.real
    loudness, old_loudness = ours.sum(1), old.sum(1)
    kept_share = np.abs(shared).sum(1) / np.sqrt(loudness * old_loudness + 1e-24)
    alike = (kept_share > 0.7) & (old_loudness > _SILENCE / 100)
    gain = float(np.median(loudness[alike] / old_loudness[alike])) if alike.any() else 1.0
    gain = min(max(gain, 1 / _MOST_GAIN), _MOST_GAIN)
    old, old_loudness = gain * old, gain * old_loudness
    # Where a codec is seen to keep a faint sound, it has no excuse to drop part of it.
    faintest = float(np.clip(np.median(old_loudness) / 30, _SILENCE / 100, _SILENCE)) if is_related else _SILENCE
    silence = faintest * max(gain, 1)
    masked = silence / 3 + 0.01 * np.maximum(loudness, old_loudness)[:, None]
    decibels = np.sqrt(np.square(10 * np.log10((ours + masked) / (old + masked))).mean(1))
    is_audible = np.maximum(loudness, old_loudness) > 4 * silence
    is_changed = is_audible & (kept_share < _SAME_WAVE) & ((decibels > _CHANGED_DECIBELS) | (kept_share < 0.35))
    if not is_related:
        is_changed |= is_audible & (kept_share < 0.6)
    is_muted = (old_loudness > 4 * silence) & (loudness < _MUTED_RATIO * old_loudness / 10)
    kinds = np.select([is_muted, is_changed & (old_loudness < silence), is_changed], ["muted", "added", "replaced"], "")
    return [kind or None for kind in kinds.tolist()]


def _length(changes: Sequence[SoundChange]) -> float:
    return sum(change.end_seconds - change.start_seconds for change in changes)
