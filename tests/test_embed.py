import os

import av
import cv2
import numpy as np
import pytest
import torch
from PIL import Image

import flowmark
from flowmark.errors import UnreadableMarkError
from flowmark.evaluation import metrics
from flowmark.media.round_trip import round_trip
from tests.footage import frames_of, write_video

ID = "00112233aabbccdd"


@pytest.mark.slow
def test_the_reported_psnr_is_that_of_the_lossless_output(source, key, tmp_path):
    lossless = flowmark.Encoding(lossless=True, preset="ultrafast")
    result = flowmark.embed(source, tmp_path / "out.mp4", key=key, encoding=lossless)
    original, written = frames_of(source), frames_of(tmp_path / "out.mp4")
    assert (result.frames, len(result.id), result.strength, result.previous_id) == (48, 16, 1, None)
    assert result.psnr == pytest.approx(metrics.psnr(original[::5], written[::5]), abs=0.6)
    assert result.psnr > 45
    assert flowmark.detect(tmp_path / "out.mp4", key=key).word == result.word


def screen(number):
    page = np.full((360, 640, 3), 255, np.uint8)
    for line in range(8):
        cv2.putText(page, f"line {line + number // 4} of some text", (20, 30 + 40 * line), 0, 0.7, (0, 0, 0))
    return page


def letterboxed(number):
    picture = np.zeros((360, 640, 3), np.uint8)
    picture[110:250] = np.roll(np.linspace((30, 60, 90), (200, 180, 120), 640), 3 * number, 0)
    return picture


CONTENT = {
    "black": lambda number: np.zeros((360, 640, 3), np.uint8),
    "white": lambda number: np.full((360, 640, 3), 255, np.uint8),
    "flat": lambda number: np.full((360, 640, 3), (70, 110, 160), np.uint8),
    "screen": screen,
    "letterboxed": letterboxed,
}


@pytest.mark.parametrize("frames", [1, 12])
@pytest.mark.parametrize("content", CONTENT)
def test_hard_content_is_marked_readably(content, frames, key, tmp_path):
    source = write_video(tmp_path / "in.mp4", [av.VideoFrame.from_ndarray(CONTENT[content](n)) for n in range(frames)])
    result = flowmark.embed(source, tmp_path / "out.mp4", id=ID, key=key)
    assert flowmark.detect(tmp_path / "out.mp4", key=key).id == ID
    assert result.psnr > 42


@pytest.mark.parametrize(("name", "mode"), [("a.jpg", "RGB"), ("a.png", "RGBA"), ("a.webp", "RGB"), ("a.tif", "L")])
def test_stills_are_marked(name, mode, source, key, tmp_path):
    frames_of(source, 1)[0].to_image().convert(mode).save(tmp_path / name)
    flowmark.embed(tmp_path / name, tmp_path / f"marked-{name}", id=ID, key=key)
    assert flowmark.detect(tmp_path / f"marked-{name}", key=key).id == ID
    with Image.open(tmp_path / f"marked-{name}") as still:
        assert still.mode == mode


def test_a_mark_that_cannot_be_read_back_leaves_no_file(key, tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)
    source = write_video(tmp_path / "in.mp4", [av.VideoFrame.from_ndarray(noise)])
    with pytest.raises(UnreadableMarkError, match=r"could not be read back.*At 16x16 it is too small"):
        flowmark.embed(source, tmp_path / "out.mp4", key=key)
    assert list(tmp_path.iterdir()) == [source]


def test_a_coarse_encoding_gets_a_stronger_mark(source, key, tmp_path):
    short = write_video(tmp_path / "in.mp4", frames_of(source, 6))
    result = flowmark.embed(short, tmp_path / "out.mp4", id=ID, key=key, encoding=flowmark.Encoding(crf=40))
    assert result.strength > 1
    assert flowmark.detect(tmp_path / "out.mp4", key=key).id == ID


@pytest.mark.slow
def test_marking_a_marked_file_names_the_earlier_id(marked, key, tmp_path):
    short = write_video(tmp_path / "in.mp4", frames_of(marked, 6))
    assert flowmark.embed(short, tmp_path / "out.mp4", id="f" * 16, key=key).previous_id == ID
    assert flowmark.detect(tmp_path / "out.mp4", key=key).id == "f" * 16


def test_a_long_id_is_only_ever_confirmed(source, key, tmp_path):
    short, long_id = write_video(tmp_path / "in.mp4", frames_of(source, 6)), "0123456789abcdef" + "5" * 12
    result = flowmark.embed(short, tmp_path / "out.mp4", id=long_id, key=key)
    blind = flowmark.detect(tmp_path / "out.mp4", key=key, ledger=False)
    assert not blind.found
    assert sum(a == b for a, b in zip(blind.word, result.word, strict=True)) > 108
    assert flowmark.detect(tmp_path / "out.mp4", expect=long_id, key=key).id == long_id
    assert flowmark.detect(tmp_path / "out.mp4", key=key).id == long_id


@pytest.mark.parametrize("strength", [0, -1, 9, float("nan")])
def test_a_bad_strength_is_refused(strength, source, key, tmp_path):
    with pytest.raises(flowmark.InputError, match="strength"):
        flowmark.embed(source, tmp_path / "out.mp4", strength=strength, key=key)


@pytest.mark.parametrize(
    "name", ["rotated_90_phone.mov", "rotated_and_mirrored.mp4", "two_video_two_audio_two_subtitle.mp4"]
)
@pytest.mark.slow
def test_real_files_read_as_displayed_and_on_every_track(name, shared, key, tmp_path):
    from flowmark.detection import detect_pictures
    from flowmark.media.picture import Picture
    from flowmark.media.reader import read_pictures, video_tracks

    flowmark.embed(shared / "awkward" / name, tmp_path / name, id=ID, key=key)
    for track in video_tracks(tmp_path / name):
        baked = (Picture.from_rgb(picture.rgb()) for picture in read_pictures(tmp_path / name, track))
        assert detect_pictures(baked, flowmark.Model(), key).id == ID


@pytest.mark.parametrize(
    "convert",
    [lambda clip: clip, lambda clip: torch.tensor(clip).permute(0, 3, 1, 2) / 255, lambda clip: clip[0] / 255],
)
def test_frames_come_back_marked_in_their_own_type(convert, source, key):
    frames = convert(np.stack([frame.to_ndarray(format="rgb24") for frame in frames_of(source, 4)]))
    watermarker = flowmark.Watermarker(key)
    result = watermarker.embed(frames, ID)
    assert (type(result), result.dtype, result.shape) == (type(frames), frames.dtype, frames.shape)
    assert (watermarker.detect(result).id, watermarker.detect(frames).id) == (ID, None)


def test_frames_marked_in_chunks_are_one_intact_video(source, key):
    clip = np.stack([frame.to_ndarray(format="rgb24") for frame in frames_of(source, 12)])
    watermarker = flowmark.Watermarker(key)
    chunks = [watermarker.embed(clip[start : start + 6], ID, first_index=start) for start in (0, 6)]
    assert watermarker.verify(np.concatenate(chunks)).indices == list(range(12))


@pytest.mark.parametrize("frames", [np.zeros((4, 64, 64)), np.full((64, 64, 3), 255.0), [[0]]])
def test_frames_of_another_kind_are_refused(frames, key):
    with pytest.raises(flowmark.InputError, match="Frames must be"):
        flowmark.Watermarker(key).embed(frames, ID)


def test_av1_leaves_the_process_on_ordinary_scheduling(source, key, tmp_path):
    short, policies = write_video(tmp_path / "in.mp4", frames_of(source, 4)), set()

    def note_policy():
        policies.add(os.sched_getscheduler(0))

    encoding = flowmark.Encoding("av1", preset="ultrafast")
    flowmark.embed(short, tmp_path / "out.mp4", key=key, encoding=encoding, on_frame=note_policy)
    round_trip(frames_of(short, 1), "av1", 40)
    note_policy()
    assert policies == {os.SCHED_OTHER}
