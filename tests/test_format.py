"""The stored formats of marks and models. The reader here follows docs/format.md and uses nothing from the library."""

import hashlib
from pathlib import Path

import av
import cv2
import numpy as np
import pytest

import flowmark
from flowmark.format.trace import TraceLayer

GOLDEN = Path(__file__).parent / "golden"
KEY, ID = bytes(range(32)), "0123456789abcdef"


def stream(label, length, context=b""):
    return np.frombuffer(hashlib.shake_256(b"flowmark/1/" + label + b"\0" + KEY + context).digest(length), np.uint8)


def word_of(video_id):
    rows = np.unpackbits(stream(b"code", 65 * 14)).reshape(65, 112)
    return (np.unpackbits(np.frombuffer(bytes.fromhex(video_id), np.uint8)) @ rows[:64] + rows[64]) % 2


def all_chips(word):
    rows = stream(b"index", 65536 * 16).reshape(65536, 16).copy()
    order = sorted(range(65536), key=lambda row: rows[row, :8].tobytes())
    rows[order, :2] = np.arange(65536).astype(">u2").view(np.uint8).reshape(-1, 2)
    return np.unpackbits(rows ^ stream(b"index cover", 16, np.packbits(word).tobytes()), axis=1)


def slots_of(grid):
    listed = sorted((u * u + v * v, v, u) for u in range(1, 32) for v in range(-32, 32) if v and u * u + v * v >= 17)
    phases = 2 * np.pi * stream(b"phases", 768).view(">u2") / 65536
    detail = grid - cv2.blur(grid, (9, 9))
    spectrum = np.fft.fft2((detail / (cv2.blur(detail**2, (7, 7)) + 1)).reshape(4, 64, 4, 64).sum((0, 2)))
    return np.array(
        [
            sum(
                spectrum[listed[n][1:]] * np.exp(-1j * phases[128 * r + s]) for r, n in enumerate((s, 255 - s, 256 + s))
            )
            for s in range(128)
        ]
    )


def grids_of(path):
    with av.open(path) as container:
        for frame in container.decode(video=0):
            y, cb, cr = frame.to_ndarray(format="yuv444p").astype("f4")
            yield cv2.resize(y - cb - cr, (256, 256), interpolation=cv2.INTER_AREA)


def test_a_reader_written_from_the_specification_reads_the_golden_video():
    grids, word = list(grids_of(GOLDEN / "marked-1.mp4")), word_of(ID)
    in_phase = slots_of(np.mean(grids, 0)).real
    assert (in_phase[4::8] > 0).all()
    assert (np.delete(in_phase, np.s_[4::8]) > 0).tolist() == word.tolist()
    codewords = 2 * all_chips(word).astype("f4") - 1
    indices = [(codewords @ slots_of(grid - np.mean(grids, 0)).imag.astype("f4")).argmax() for grid in grids]
    assert indices == list(range(8))


def trace_agreement(differences, word):
    """Of grids less their originals, by their frames' numbers."""
    listed = sorted((u * u + v * v, v, u) for u in range(1, 16) for v in range(-16, 16) if v)
    waves, total = [(v, u) for radius, v, u in listed if 36 <= radius < 256], np.zeros(644)
    for number, difference in differences.items():
        spectrum = np.fft.fft2(difference)
        cover = 2.0 * np.unpackbits(stream(b"trace cover", 81, (number // 64).to_bytes(8, "big")))[:644] - 1
        total += cover * [part for wave in waves for part in (spectrum[wave].real, spectrum[wave].imag)]
    own = 2.0 * np.unpackbits(stream(b"trace", 81, np.packbits(word).tobytes()))[:644] - 1
    return total @ own / np.linalg.norm(total)


def test_a_reader_written_from_the_specification_reads_the_golden_trace_layer():
    marked, original = (np.stack(list(grids_of(GOLDEN / f"{name}-2.mp4"))) for name in ("marked", "original"))
    for number in (0, 63, 64):
        assert trace_agreement({number: (marked - original)[number]}, word_of(ID)) > 5
    assert abs(trace_agreement({64: (marked - original)[0]}, word_of(ID))) < 4
    assert abs(trace_agreement(dict(enumerate(marked - original)), word_of("f" * 16))) < 4
    in_phase = slots_of((marked - original).mean(0)).real
    assert np.mean((np.delete(in_phase, np.s_[4::8]) > 0) == word_of(ID)) > 0.95


def test_the_trace_layer_is_as_specified_past_the_end_of_the_index(key):
    for number in (0, 70_000):
        pattern = TraceLayer(key, word_of(ID)).pattern(number)
        assert trace_agreement({number: pattern}, word_of(ID)) == pytest.approx(644**0.5)
        assert pattern.std() == pytest.approx(1, abs=1e-5)


def test_the_golden_trace_layer_reads_against_its_original(key):
    result = flowmark.detect(GOLDEN / "marked-2.mp4", original=GOLDEN / "original-2.mp4", expect=ID, key=key)
    assert [(mark.id, mark.source) for mark in result.marks] == [(ID, "trace layer")]


def test_the_golden_video_and_still_read_with_the_shipped_model(key):
    result = flowmark.verify(GOLDEN / "marked-1.mp4", key=key)
    assert (result.id, result.order, result.indices) == (ID, "intact", list(range(8)))
    assert flowmark.detect(GOLDEN / "marked-1.jpg", key=key).id == ID


def test_the_golden_model_reads_what_another_model_marked(key):
    assert flowmark.detect(GOLDEN / "marked-1.mp4", key=key, model=GOLDEN / "model-1").id == ID
