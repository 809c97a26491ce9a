import json
from dataclasses import astuple
from functools import partial

import cv2
import numpy as np
import pytest

import flowmark
from flowmark.detection import detect_pictures
from flowmark.evaluation.protocol import VIDEO, Distortion, brightness, crop, hue, perspective, rotate
from flowmark.format.payload import Code, signs
from flowmark.ledger import Ledgers
from flowmark.media.orientation import Orientation
from flowmark.media.picture import Picture
from flowmark.media.round_trip import round_trip
from flowmark.reading.reader import Correction, KeyedReader
from flowmark.reading.samples import Region, Sample
from flowmark.reading.search import Search
from flowmark.reports.summaries import describe_detection
from flowmark.timeline.order import read_order
from pipelines.cli import main
from tests.footage import frames_of, scene, write_video

pytestmark = pytest.mark.slow
ID, OTHER_ID = "00112233aabbccdd", "ffeeddcc99887766"
OTHER_KEYS = [flowmark.Key(bytes([n] * 32)) for n in range(9)]
SURVIVED = ("flip", "rotate 10", "rotate 90", "resize 0.55", "crop 0.55", "perspective 0.5", "letterbox", "square crop")
SURVIVED += ("brightness 0.5", "hue 0.25", "logo and captions", "h264 crf 23")


def white_frame(rgb, rng):
    return cv2.copyMakeBorder(rgb, 90, 30, 50, 200, cv2.BORDER_CONSTANT, value=(255, 255, 255))


EDITS = [distortion for distortion in VIDEO if distortion.name in SURVIVED] + [
    Distortion("upside down", "", edits=(partial(rotate, 90), partial(rotate, 90))),
    Distortion("turned and cropped", "", edits=(partial(rotate, 7), partial(crop, 0.7))),
    Distortion(
        "perspective with no border", "", edits=(partial(perspective, 0.12), lambda rgb, _: rgb[40:-40, 70:-70])
    ),
    Distortion("white frame", "", edits=(white_frame,)),
    Distortion("opposite hue", "", edits=(partial(hue, 0.5),)),
    Distortion("very dark", "", edits=(partial(brightness, 0.2),)),
]


@pytest.mark.parametrize("edit", EDITS, ids=lambda edit: edit.name)
def test_the_id_is_read_blind_after_an_edit(edit, marked, model, key):
    frames = edit.apply(frames_of(marked, 12), np.random.default_rng(0))
    detection = detect_pictures(map(Picture.from_frame, frames), model, key)
    assert (detection.found, detection.id) == (True, ID)
    assert detection.false_alarm < 1e-6


def test_an_unmarked_file_and_a_wrong_key_give_no_mark(source, marked, key):
    for detection in (flowmark.detect(source, key=key), flowmark.detect(marked, key=flowmark.Key(bytes(32)))):
        assert (detection.found, detection.id, detection.segments) == (False, None, ())
        assert len(detection.word) == 112


def test_expecting_another_id_fails_and_names_the_real_one(marked, key):
    detection = flowmark.detect(marked, expect=OTHER_ID, key=key)
    assert (detection.found, detection.id) == (False, None)
    assert [segment.id for segment in detection.segments] == [ID]


def test_a_known_id_is_confirmed_where_blind_reading_fails(marked, key, tmp_path):
    for crf in range(30, 44, 2):
        copy = write_video(tmp_path / "copy.mp4", frames_of(marked), crf=str(crf))
        if not flowmark.detect(copy, key=key).found:
            break
    else:
        pytest.fail("every copy read blind")
    assert flowmark.detect(copy, expect=ID.upper(), key=key).id == ID
    assert flowmark.detect(copy, known=[OTHER_ID, ID], key=key).id == ID
    assert not flowmark.detect(copy, expect=OTHER_ID, key=key).found


def test_a_splice_reports_both_ids_with_their_times(marked, marked_again, key, tmp_path):
    spliced = write_video(tmp_path / "spliced.mp4", frames_of(marked, 30) + frames_of(marked_again)[27:])
    detection = flowmark.detect(spliced, key=key)
    assert detection.id == ID
    assert [(s.id, s.start, s.end) for s in detection.segments] == [(ID, 0, 28), (OTHER_ID, 30, 51)]
    assert detection.segments[1].start_seconds == pytest.approx(1.2)


def test_a_long_file_is_not_read_to_its_end_unless_asked(marked, marked_again, key, tmp_path):
    first, second = (frames_of(path, size=(480, 270)) for path in (marked, marked_again))
    long = write_video(tmp_path / "long.mp4", first * 7, preset="ultrafast", qp="0", g="24")
    quick, whole = flowmark.detect(long, key=key), flowmark.detect(long, scan_all=True, key=key)
    assert (quick.id, quick.segments) == (ID, ())
    assert [(s.id, s.start, s.end) for s in whole.segments] == [(ID, 0, 336)]
    mixed = write_video(tmp_path / "mixed.mp4", first * 5 + second * 2, preset="ultrafast", qp="0", g="24")
    assert [segment.id for segment in flowmark.detect(mixed, key=key).segments] == [ID, OTHER_ID]


def test_a_marked_excerpt_is_found_inside_other_footage(source, marked, key, tmp_path):
    plain, excerpt = frames_of(source, size=(640, 360)), frames_of(marked, 24, (640, 360))
    (segment,) = flowmark.detect(write_video(tmp_path / "x.mp4", plain * 2 + excerpt + plain), key=key).segments
    assert (segment.id, segment.start, segment.end) == (ID, 96, 120)


def rgbs_of(path, count, size):
    return [frame.to_ndarray(format="rgb24") for frame in frames_of(path, count, size)]


def detect_rgbs(rgbs, model, key):
    return detect_pictures(map(Picture.from_rgb, rgbs), model, key)


def test_a_cropped_excerpt_is_found_while_the_thorough_search_pauses(source, marked, model, key):
    other = [rgb[::-1] for rgb in rgbs_of(source, 1, (384, 216))]
    excerpt = [rgb[20:236, 60:444] for rgb in rgbs_of(marked, 25, (480, 270))]
    (segment,) = detect_rgbs(other * 131 + excerpt + other * 10, model, key).segments
    assert (segment.id, segment.start, segment.end) == (ID, 131, 156)


def test_frames_that_were_not_read_are_not_claimed(source, marked, marked_again, model, key):
    """The footage runs on, so no cut shows where each mark ends."""
    plain, first, second = (rgbs_of(path, 48, (480, 270)) for path in (source, marked, marked_again))
    detection = detect_rgbs(plain[:5] + first[5:17] + second[17:29] + first[29:41] + plain[41:], model, key)
    found = [(segment.id, segment.start, segment.end) for segment in detection.segments]
    assert found == [(ID, 6, 16), (OTHER_ID, 18, 28), (ID, 30, 40)]


def over_its_blur(rgb, number):
    canvas = cv2.resize(cv2.blur(rgb[:, 160:320], (31, 31)), (480, 854))
    canvas[292:562] = rgb
    return canvas


def inset(rgb, number):
    canvas = scene(0, 12, 1120, 632)[number].to_ndarray()
    canvas[40:310, 600:1080] = rgb
    return canvas


def in_a_player(rgb, number):
    page = np.full((720, 1280, 3), 244, np.uint8)
    page[:60], page[90:660, 1020:1250], page[90:660, 30:990] = 208, 112, 0
    page[240:510, 270:750] = rgb
    return page


def filmed(rgb, number):
    screen = cv2.copyMakeBorder(rgb, 12, 12, 12, 12, cv2.BORDER_CONSTANT)
    corners = np.float32([[90, 70], [590, 50], [600, 375], [80, 355]]) + np.float32(2 * np.sin(number / 3))
    matrix = cv2.getPerspectiveTransform(np.float32([[0, 0], [504, 0], [504, 294], [0, 294]]), corners)
    room = scene(1, 1, 720, 432)[0].to_ndarray()
    return cv2.warpPerspective(screen, matrix, (720, 432), room, borderMode=cv2.BORDER_TRANSPARENT)


@pytest.mark.parametrize(
    ("place", "region"),
    [
        (over_its_blur, (0, 292, 480, 270)),
        (inset, (600, 40, 480, 270)),
        (in_a_player, (270, 240, 480, 270)),
        (filmed, (94, 64, 494, 300)),
    ],
)
def test_a_picture_inside_another_is_found_with_its_region(place, region, marked, model, key):
    rgbs = [place(rgb, number) for number, rgb in enumerate(rgbs_of(marked, 12, (480, 270)))]
    order = read_order(map(Picture.from_rgb, rgbs), model, Search.of(key))
    assert (order.detection.id, order.is_framed_whole) == (ID, False)
    assert astuple(order.detection.region) == pytest.approx(region, abs=6)
    assert order.detection.segments[0].region == order.detection.region
    assert order.anchors.indices[:8].tolist() == list(range(8))


def test_a_slow_zoom_is_followed_from_block_to_block(marked, model, key):
    forth = rgbs_of(marked, 48, (640, 360))
    zooms = (cv2.getRotationMatrix2D((260, 200), 0, 1.1 + 0.002 * number) for number in range(96))
    rgbs = [cv2.warpAffine(rgb, zoom, (640, 360)) for rgb, zoom in zip(forth + forth[::-1], zooms, strict=True)]
    segments = detect_rgbs(rgbs, model, key).segments
    assert (segments[0].start, segments[-1].end) == (0, 96)
    assert sum(segment.end - segment.start for segment in segments if segment.id == ID) >= 80


def test_following_a_zoom_stops_where_the_mark_does(source, marked, model, key):
    rgbs = rgbs_of(marked, 21, (480, 270)) + rgbs_of(source, 48, (480, 270))[21:]
    zooms = (cv2.getRotationMatrix2D((240, 135), 0, 1 + 0.003 * number) for number in range(48))
    detection = detect_rgbs([cv2.warpAffine(*each, (480, 270)) for each in zip(rgbs, zooms, strict=True)], model, key)
    assert [(segment.id, segment.start, segment.end) for segment in detection.segments] == [(ID, 0, 19)]


def test_an_excerpt_that_fades_in_is_found_among_blends_and_placed(source, marked, model, key):
    plain, excerpt = rgbs_of(source, 48, (480, 270)), rgbs_of(marked, 48, (480, 270))
    rgbs = (plain + plain[::-1]) * 2 + plain[:12] + excerpt[12:37] + plain[37:] + plain[::-1]
    segments = detect_rgbs(rgbs, model, key).segments
    assert [(segment.id, segment.start, segment.end) for segment in segments] == [(ID, 204, 229)]


def test_a_region_chooses_between_two_pictures(marked, marked_again, key, tmp_path, capsys, monkeypatch):
    pair = [rgbs_of(path, 6, (480, 270)) for path in (marked, marked_again)]
    frames = [Picture.from_rgb(np.hstack(both)).frame for both in zip(*pair, strict=True)]
    copy = write_video(tmp_path / "pair.mp4", frames)
    left = flowmark.detect(copy, key=key, region=(0, 0, 480, 270))
    assert (left.id, left.region) == (ID, Region(0, 0, 480, 270))
    monkeypatch.setenv("FLOWMARK_KEY", key.secret.hex())
    assert main(["detect", str(copy), "--region", "480,0,480,270", "--json"]) == 0
    right = json.loads(capsys.readouterr().out)
    assert (right["id"], right["region"]) == (OTHER_ID, {"x": 480, "y": 0, "width": 480, "height": 270})
    for region, complaint in (((481, 0, 480, 270), "960 x 270"), ((0, 0, 0, 99), "sides"), ((0, 0, 0.5), "four whole")):
        with pytest.raises(flowmark.InputError, match=complaint):
            flowmark.detect(copy, key=key, region=region)


@pytest.mark.parametrize("exif", [1, 3, 6, 7])
def test_a_region_is_measured_on_the_picture_as_displayed(exif):
    picture = Picture.from_frame(scene(2, 1)[0], orientation=Orientation.from_exif(exif))
    part = Sample(picture, 0, 0, True, Region(5, 9, 31, 20)).picture
    assert np.array_equal(part.rgb(), picture.rgb()[9:29, 5:36])


def test_a_truncated_copy_is_traced_and_reported_as_damaged(marked, key, tmp_path):
    whole = write_video(tmp_path / "whole.mkv", frames_of(marked)).read_bytes()
    (tmp_path / "cut.mkv").write_bytes(whole[: len(whole) // 2])
    detection = flowmark.detect(tmp_path / "cut.mkv", key=key)
    assert detection.id == ID
    assert "truncated" in detection.damage


def test_reading_goes_on_past_damage_and_a_part_read_file_is_never_called_unmarked(marked, key, tmp_path):
    whole = write_video(tmp_path / "whole.ts", frames_of(marked, size=(640, 360)), preset="ultrafast", qp="4", g="8")
    data, place = whole.read_bytes(), 188 * 40
    (damaged := tmp_path / "damaged.ts").write_bytes(data[:place] + data[place + 188 :])
    detection = flowmark.detect(damaged, key=key)
    assert (detection.id, detection.segments[-1].end) == (ID, 48)
    assert "damaged.ts" in detection.damage
    verification = flowmark.verify(damaged, key=key)
    assert (verification.verdict, verification.indices[-1]) == ("undetermined", 47)

    (short := tmp_path / "short.ts").write_bytes(damaged.read_bytes()[: 188 * (len(data) // 188 // 12)])
    assert describe_detection(flowmark.detect(short, key=OTHER_KEYS[0])).startswith("undetermined: the file was read")
    assert flowmark.verify(short, key=OTHER_KEYS[0]).verdict == "undetermined"


@pytest.mark.parametrize("edit", [(), (partial(rotate, 7), partial(crop, 0.7))], ids=["plain", "turned"])
def test_the_matching_key_is_found_among_ten(edit, marked, model, key, tmp_path):
    frames = Distortion("", "", edits=edit).apply(frames_of(marked, 12), np.random.default_rng(0))
    copy, keys = write_video(tmp_path / "copy.mp4", frames), [*OTHER_KEYS[:6], key, *OTHER_KEYS[6:]]
    detection = flowmark.detect(copy, expect=[OTHER_ID, ID], key=keys)
    assert (detection.id, detection.key_fingerprint) == (ID, key.fingerprint)
    order = read_order(map(Picture.from_frame, frames), model, Search.of(keys))
    assert (order.anchors.indices[:8].tolist(), order.is_framed_whole) == (list(range(8)), not edit)


def test_each_keys_mark_is_traced_to_its_own_row(source, key, tmp_path):
    """One lies on top of the other, with the same ID, and each is in a ledger of its own."""
    short, first, second = write_video(tmp_path / "a.mp4", frames_of(source, 8)), tmp_path / "b.mp4", tmp_path / "c.mp4"
    keys, ledgers = [key, OTHER_KEYS[0]], [tmp_path / "one", tmp_path / "two"]
    flowmark.embed(short, first, id=ID, key=keys[0], labels={"recipient": "Ann"}, ledger=ledgers[0])
    flowmark.embed(first, second, id=ID, key=keys[1], labels={"recipient": "Bo"}, ledger=ledgers[1])
    assert flowmark.detect(first, key=keys, ledger=ledgers).original.labels == {"recipient": "Ann"}
    both = flowmark.detect(second, key=keys, ledger=ledgers)
    assert {segment.key_fingerprint for segment in both.segments} == {each.fingerprint for each in keys}
    assert {row.labels["recipient"] for row in both.originals} == {"Ann", "Bo"}


def test_the_default_ledger_names_the_original_and_its_ids_are_not_read_for_a_plain_mark(
    source, key, tmp_path, monkeypatch
):
    short, copy = write_video(tmp_path / "a.mp4", frames_of(source, 4)), tmp_path / "b.mp4"
    flowmark.embed(short, copy, key=key, labels={"recipient": "Ann"})
    assert flowmark.detect(copy, key=key, ledger=False).original is None
    monkeypatch.delattr(Ledgers, "known_ids")
    original = flowmark.detect(copy, key=key).original
    assert (original.source, original.labels) == (str(short), {"recipient": "Ann"})


def test_pooling_reads_a_heavily_compressed_copy_better_than_the_plain_sum(marked, key, model):
    frames = round_trip(frames_of(marked), "h264", 36).frames[::3]
    grids, reader = np.stack([Picture.from_frame(frame).grid() for frame in frames]), KeyedReader(model, [key])
    plain = reader.read(grids, Correction())
    pooled = reader.pool(plain, grids, np.arange(len(grids)) == 0)
    before, after = (reading.total[0, :112] * signs(Code(key).word(ID)) for reading in (plain, pooled))
    assert after.mean() / after.std() > 1.05 * before.mean() / before.std()
