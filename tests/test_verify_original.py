"""`verify` on real files, with the original from the ledger or by name."""

import shutil

import av
import numpy as np
import pytest
from PIL import Image

import flowmark
from flowmark.storage.files import sha256_of
from tests.footage import frames_of, scene, write_video

ID = "00112233aabbccdd"
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def frames(sample_clip):
    return frames_of(sample_clip, 30, (640, 360))


@pytest.fixture
def recorded(frames, key, tmp_path):
    """A master and its marked output, both in the default ledger."""
    master, output = write_video(tmp_path / "master.mp4", frames), tmp_path / "output.mp4"
    flowmark.embed(master, output, id=ID, key=key, encoding=flowmark.Encoding(preset="veryfast"))
    return master, output


@pytest.fixture
def verify(key, tmp_path):
    def verify(frames, **options):
        return flowmark.verify(
            write_video(tmp_path / "copy.mp4", frames, crf="20", preset="veryfast"), key=key, **options
        )

    return verify


def outcome(result):
    return result.verdict, result.order, result.footage, result.sound


def named(result):
    return [(edit.kind, edit.start, edit.added, edit.removed) for edit in result.edits]


def test_the_recorded_output_is_intact_without_being_read(recorded, key, tmp_path):
    master, output = recorded
    master.unlink()
    read = []
    result = flowmark.verify(shutil.move(output, tmp_path / "leak.mp4"), key=key, on_frame=lambda: read.append(1))
    assert (outcome(result), result.id, result.indices) == (("intact", "intact", "same", None), ID, list(range(30)))
    assert result.is_identical and not read


def test_a_copy_is_held_against_the_best_file_that_is_still_as_recorded(recorded, verify):
    master, output = recorded
    marked = frames_of(output)
    result = verify(marked)
    assert outcome(result) == ("intact", "intact", "same", None)
    assert (result.compared_with.uri, result.compared_with.sha256, result.notes) == (str(master), sha256_of(master), [])

    write_video(master, scene(0, 4))
    result = verify(marked)
    assert (result.verdict, result.compared_with.kind) == ("intact", "recorded output")
    assert f"{master} has changed" in result.notes[0]

    output.unlink()
    result = verify(marked)
    assert (result.verdict, result.footage, result.compared_with) == ("undetermined", "unchecked", None)
    assert f"{output} is gone" in result.notes[1]


def test_edits_in_time_and_in_the_picture_are_listed_together(recorded, verify):
    marked = frames_of(recorded[1])
    arrays = [frame.to_ndarray() for frame in marked[:8] + marked[15:26]]
    for planes in arrays[10:16]:
        planes[240:300, 440:520] = planes[80:140, 130:210]
    result = verify([av.VideoFrame.from_ndarray(planes, "yuv420p") for planes in arrays])
    assert outcome(result) == ("edited", "edited", "altered", None)
    assert named(result) == [("cut", 8, 0, 7), ("trim_end", 19, 0, 4)]
    (change,) = result.changes
    assert (change.start, change.end, change.start_seconds) == (10, 16, pytest.approx(0.4))


def test_frames_replaced_one_for_one_or_added_at_the_end_are_edits(recorded, verify):
    marked, other = frames_of(recorded[1]), scene(3, 5, 640, 360)
    result = verify([*marked[:10], *other, *marked[15:], *scene(4, 3, 640, 360)])
    assert sorted(named(result)) == [("drop", 15, 0, 5), ("insert", 10, 5, 0), ("insert", 30, 3, 0)]


def test_a_mark_copied_onto_other_footage_is_never_intact(recorded, frames, verify):
    other = [frame.reformat(640, 360, "yuv420p").to_ndarray().astype(int) for frame in scene(5, 30)]
    pairs = zip(other, frames_of(recorded[1]), frames, strict=True)
    forged = [(planes + new.to_ndarray() - old.to_ndarray()).astype(np.uint8) for planes, new, old in pairs]
    forged = [av.VideoFrame.from_ndarray(planes, "yuv420p") for planes in forged]
    result = verify(forged)
    assert (result.id, result.verdict, result.footage) == (ID, "edited", "different")
    assert verify(forged, ledger=False).verdict == "undetermined"


def test_an_id_that_two_sources_share_accuses_neither(recorded, key, verify, tmp_path):
    second = write_video(tmp_path / "second.mp4", scene(6, 12, 320, 180))
    flowmark.embed(second, tmp_path / "second output.mp4", id=ID, key=key)
    marked = frames_of(recorded[1])
    assert verify(marked).verdict == "intact"
    for path in recorded:
        path.unlink()
    assert verify(marked).verdict == "undetermined"


def test_a_named_original_is_compared_though_the_mark_is_gone(frames, verify, tmp_path):
    master = write_video(tmp_path / "master.mp4", frames[:8])
    assert (verify(frames[:8], original=master).verdict, verify(frames[:8], original=master).id) == ("intact", None)
    assert verify(scene(7, 4, 320, 180), original=master).verdict == "unmarked"
    with pytest.raises(flowmark.InputError, match="does not exist"):
        verify(frames[:2], original=tmp_path / "mister.mp4")


def test_stills_are_compared_too(frames, key, tmp_path):
    frames[0].to_image().save(tmp_path / "a.png")
    flowmark.embed(tmp_path / "a.png", tmp_path / "b.png", key=key)
    picture = Image.open(tmp_path / "b.png")
    picture.save(tmp_path / "c.jpg", quality=85)
    assert flowmark.verify(tmp_path / "c.jpg", key=key).verdict == "intact"
    assert flowmark.verify(tmp_path / "c.jpg", key=key, ledger=False).verdict == "undetermined"
    picture.paste(picture.crop((130, 80, 210, 140)), (440, 240))
    picture.save(tmp_path / "d.jpg", quality=85)
    (change,) = flowmark.verify(tmp_path / "d.jpg", key=key).changes
    assert change.box == pytest.approx((440 / 640, 240 / 360, 80 / 640, 60 / 360), abs=0.05)


def test_frames_in_memory_are_compared_with_theirs(frames, key):
    watermarker, original = flowmark.Watermarker(key), np.stack([f.to_ndarray(format="rgb24") for f in frames[:8]])
    marked = watermarker.embed(original, ID)
    assert outcome(watermarker.verify(marked, original=original)) == ("intact", "intact", "same", None)
    marked[:, 200:260, 300:380] = 90
    assert watermarker.verify(marked, original=original).footage == "altered"


def test_a_screenshot_is_held_against_its_own_frame(frames, key, tmp_path):
    frames[20].to_image().save(tmp_path / "shot.png")
    result = flowmark.verify(tmp_path / "shot.png", original=write_video(tmp_path / "master.mp4", frames), key=key)
    assert (result.verdict, result.indices, result.edits) == ("intact", [20], [])
    assert "frame 20 of the original" in result.notes[0]


def test_a_first_picture_that_a_transcoder_held_is_no_edit(frames, verify, tmp_path):
    held = [av.VideoFrame.from_ndarray(frames[0].to_ndarray(), "yuv420p") for _ in range(3)]
    result = verify([*held, *frames[:10]], original=write_video(tmp_path / "master.mp4", frames[:10]))
    assert (result.verdict, result.indices[:4]) == ("intact", [0] * 4)
