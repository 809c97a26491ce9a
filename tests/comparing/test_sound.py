from fractions import Fraction

import av
import numpy as np
import pytest

from flowmark.comparing.sound import Passage, compare_sound
from tests.footage import scene

RATE, SECONDS = 48_000, 6
WHOLE = [Passage(0, SECONDS, 0)]


def voice(seed):
    """Syllables of changing pitch over a faint hiss."""
    rng, times = np.random.default_rng(seed), np.arange(RATE * SECONDS) / RATE
    pitch, loudness = (np.interp(times, np.linspace(0, SECONDS, 40), rng.uniform(*r, 40)) for r in ((90, 260), (0, 1)))
    phase = 2 * np.pi * np.cumsum(pitch) / RATE
    return 0.15 * loudness * sum(np.sin(n * phase) / n for n in range(1, 12)) + rng.normal(0, 0.003, len(times))


def write(path, *sounds, codec="flac", bit_rate=None):
    with av.open(path, "w") as container:
        video = container.add_stream("ffv1", 1, width=96, height=64)
        tracks = [container.add_stream(codec, RATE, layout="mono") for _ in sounds]
        for track in tracks if bit_rate else ():
            track.bit_rate = bit_rate
        for frame in [*scene(0, SECONDS), None]:
            container.mux(video.encode(frame))
        for track, sound in zip(tracks, sounds, strict=True):
            frame = av.AudioFrame.from_ndarray(sound[None].astype(np.float32), "flt", "mono")
            frame.rate, frame.pts, frame.time_base = RATE, 0, Fraction(1, RATE)
            container.mux([*track.encode(frame), *track.encode(None)])
    return path


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write(tmp_path_factory.mktemp("sound") / "original.mkv", voice(0))


@pytest.fixture
def judged(original, tmp_path):
    def judge(*sounds, passages=WHOLE, **encoding):
        copy = write(tmp_path / "copy.mkv", *sounds, **{"codec": "aac", "bit_rate": 64_000} | encoding)
        return compare_sound(copy, original, passages, SECONDS)

    return judge


@pytest.mark.parametrize(
    ("codec", "bit_rate"), [("aac", 24_000), ("libopus", 12_000), ("mp2", 64_000), ("ac3", 64_000)]
)
@pytest.mark.parametrize("volume", [1, 0.2])
def test_encoding_and_volume_are_no_change(codec, bit_rate, volume, judged):
    assert judged(volume * voice(0), codec=codec, bit_rate=bit_rate) == ("same", [])


@pytest.mark.parametrize(("kind", "instead"), [("muted", np.zeros(RATE)), ("replaced", voice(1)[:RATE])])
def test_a_second_of_other_sound_is_found_and_placed(kind, instead, judged):
    sound = voice(0)
    sound[2 * RATE : 3 * RATE] = instead
    verdict, changes = judged(sound)
    assert verdict == "altered" and kind in {change.kind for change in changes}
    assert (changes[0].start_seconds, changes[-1].end_seconds) == pytest.approx((2, 3), abs=0.3)


@pytest.mark.parametrize("seconds", [0.2, -0.2, 1.5])
def test_a_shift_is_measured(seconds, judged):
    verdict, (change,) = judged(np.roll(voice(0), round(seconds * RATE)))
    assert (verdict, change.kind, change.shift_seconds) == ("altered", "shifted", pytest.approx(seconds, abs=0.03))


def test_other_sound_is_found_even_in_a_second_track(judged):
    assert judged(voice(1))[0] == judged(voice(0), voice(1))[0] == "altered"


def test_sound_that_was_cut_with_its_pictures_is_the_same(judged):
    sound = np.concatenate([voice(0)[3 * RATE :], voice(0)[: 3 * RATE]])
    assert judged(sound, passages=[Passage(0, 3, 3), Passage(3, 6, -3)]) == ("same", [])


def test_sound_that_came_or_went_is_told_from_none(original, judged, tmp_path):
    mute = write(tmp_path / "mute.mkv")
    assert judged() == ("removed", [])
    assert compare_sound(mute, mute, WHOLE, SECONDS) == (None, [])
    assert {change.kind for change in compare_sound(original, mute, WHOLE, SECONDS)[1]} == {"added"}
    assert compare_sound(write(tmp_path / "silent.mkv", 0 * voice(0)), mute, WHOLE, SECONDS) == ("same", [])
