import json
import shutil
from dataclasses import replace
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image, ImageDraw

import flowmark
from flowmark.evaluation.videos import filtered
from flowmark.format.carriers import Carriers, repeat
from flowmark.format.payload import Code, signs
from flowmark.ledger import Ledger, open_ledgers
from flowmark.marking.patterns import Patterns
from flowmark.media.picture import Picture
from flowmark.model.config import POLARITY
from flowmark.reading.search import Search
from flowmark.reports.summaries import describe_detection
from flowmark.tracing import trace_pictures
from flowmark.tracing.leads import find_leads
from pipelines.cli import main
from tests.footage import frames_of, scene, write_video
from tests.test_format import GOLDEN
from tests.tracing.conftest import ANN, BOB, CAT, FRAMES

pytestmark = pytest.mark.slow
ISSUED = [ANN, BOB, CAT, *(f"{n:016x}" for n in range(997))]


def saved(path, frames, *filters, crf=20):
    frames = list(filtered(frames, Fraction(25), *filters))
    return write_video(path, frames, preset="veryfast", crf=str(crf), threads="1")


def pictures(frames):
    return [Picture.from_frame(frame, seconds=number / 25) for number, frame in enumerate(frames)]


def traced(path, issue, key):
    return trace_pictures(pictures(frames_of(path)), pictures(frames_of(issue.original)), key, ISSUED)


def with_tile(frames, model, key, amplitudes):
    """Adds IDs' tiles and nothing else, as a forger or format 1 would."""
    tiles = Patterns(model.config, Carriers.of(key), with_index=False)
    change = sum(amplitude * repeat(tiles.word(signs(Code(key).word(name)))) for name, amplitude in amplitudes.items())
    for picture in (changed := pictures(frames)):
        picture.add(np.array(POLARITY, "f4")[:, None, None] * change)
    return [picture.frame for picture in changed]


@pytest.fixture(scope="module")
def average(issue, tmp_path_factory):
    copies = zip(*map(issue.frames, (ANN, BOB, CAT)), strict=True)
    means = (np.rint(np.mean([frame.to_ndarray() for frame in each], 0)).astype("u1") for each in copies)
    frames = [av.VideoFrame.from_ndarray(each, format="yuv420p") for each in means]
    return saved(tmp_path_factory.mktemp("average") / "average.mp4", frames, crf=16)


@pytest.mark.parametrize(
    "filters",
    [
        ("crop=500:280:100:40", "lutyuv=y=256*pow(val/255\\,1.2)", "drawbox=40:220:300:30:white:fill"),
        ("hflip", "fps=30", "scale=480:270", "pad=640:480:40:120:gray"),
    ],
    ids=["regraded crop", "mirrored in a page"],
)
def test_a_reframed_copy_is_traced(filters, issue, key, tmp_path):
    result = traced(saved(tmp_path / "copy.mp4", issue.frames(BOB), *filters), issue, key)
    assert [(mark.id, mark.source) for mark in result.marks] == [(BOB, "trace layer")]


def test_an_unmarked_reencode_has_no_mark(issue, key, tmp_path):
    copy = saved(tmp_path / "copy.mp4", frames_of(issue.original))
    result = flowmark.detect(copy, original=issue.original, key=key, ledger=issue.ledger)
    assert (describe_detection(result), result.marks, result.notes) == ("no mark", (), ())


def test_an_excerpt_and_a_splice_are_placed(issue, key, tmp_path):
    other = [frame.reformat(640, 360, "yuv420p") for frame in scene(0, 20)]
    frames = [*other, *issue.frames(ANN)[:12], *issue.frames(BOB)[12:], *other]
    segments = traced(saved(tmp_path / "copy.mp4", frames, crf=14), issue, key).segments
    spans = {each.id: (each.start, each.end) for each in segments}
    assert len(segments) == 2 and spans[ANN][0] == 20 and spans[BOB][1] == 20 + FRAMES
    assert 26 <= spans[ANN][1] <= 32 <= spans[BOB][0] <= 38


def test_a_screenshot_and_a_still_are_traced(issue, key, tmp_path):
    issue.frames(CAT)[17].to_image().save(tmp_path / "shot.png")
    (mark,) = traced(tmp_path / "shot.png", issue, key).marks
    assert (mark.id, mark.frame, mark.original_frame) == (CAT, 0, 17)

    frames_of(issue.original)[0].to_image().save(photo := tmp_path / "photo.png")
    flowmark.embed(photo, tmp_path / "marked.png", id=ANN, key=key)
    Image.open(tmp_path / "marked.png").resize((160, 90), Image.Resampling.BOX).save(tmp_path / "small.png")
    (mark,) = flowmark.detect(tmp_path / "small.png", original=photo, key=key).marks
    assert (mark.id, mark.source) == (ANN, "trace layer")


def test_a_slide_is_traced(key, tmp_path):
    ImageDraw.Draw(slide := Image.new("RGB", (640, 360), "white")).text((60, 80), "Results", "black", font_size=60)
    original = write_video(tmp_path / "slide.mp4", [av.VideoFrame.from_image(slide)] * 12)
    flowmark.embed(original, tmp_path / "marked.mp4", id=ANN, key=key, ledger=False)
    copy = saved(tmp_path / "copy.mp4", frames_of(tmp_path / "marked.mp4"), crf=23)
    result = trace_pictures(pictures(frames_of(copy)), pictures(frames_of(original)), key, ISSUED)
    assert [mark.id for mark in result.marks] == [ANN]


def test_the_command_names_all_of_an_average_and_writes_the_page(issue, average, tmp_path, capsys):
    options = ["--original", issue.original, "--ledger", issue.ledger, "--key-file", GOLDEN / "key-1.txt", "--json"]
    assert main(list(map(str, ["detect", average, *options, "--report", tmp_path / "page.html"]))) == 0
    result, page = json.loads(capsys.readouterr().out), (tmp_path / "page.html").read_text()
    assert {mark["id"] for mark in result["marks"]} == {row["id"] for row in result["originals"]} == {ANN, BOB, CAT}
    assert result["marks"][0]["id"] == result["id"] and result["false_alarm"] < 1e-6
    assert all(text in page for text in (ANN, BOB, "&lt;b&gt;Cat")) and page.count("<img") == 6


def test_the_ledger_leads_to_the_original_by_itself(issue, average, key):
    result = flowmark.detect(average, key=key, ledger=issue.ledger)
    assert {(mark.id, mark.compared_with.uri) for mark in result.marks} == {
        (each, str(issue.original)) for each in (ANN, BOB, CAT)
    }


def test_a_plain_copy_opens_no_original(issue, key):
    result = flowmark.detect(issue.folder / f"{ANN}.mp4", key=key, ledger=issue.ledger)
    assert [(mark.id, mark.source, mark.compared_with) for mark in result.marks] == [(ANN, "tile", None)]


def test_a_faint_tile_gives_a_lead_and_noise_seldom_does(issue, key):
    search, rng = Search.of(key, ledger=issue.ledger), np.random.default_rng(0)
    unmarked = [[(n, n + 10, rng.standard_normal((1, 128))) for n in (0, 10, 20)] for _ in range(100)]
    assert sum(bool(find_leads(each, search)) for each in unmarked) < 20
    unmarked[0][1][2][0, :112] += 0.7 * signs(Code(key).word(BOB))
    lead = find_leads(unmarked[0], search)[0]
    assert (lead.id, lead.frames) == (BOB, range(10, 20))


@pytest.mark.parametrize("trouble", ["is gone", "has changed", "may not be opened"])
def test_a_lost_original_is_never_no_mark(trouble, issue, key, tmp_path):
    row = next(open_ledgers(issue.ledger).rows(ids=[ANN]))
    Ledger.at(tmp_path).append([replace(row, source=str(moved := tmp_path / "moved.mp4"))])
    if trouble == "has changed":
        shutil.copy(issue.folder / f"{BOB}.mp4", moved)
    frames_of(issue.original)[0].to_image().save(tmp_path / "shot.png")
    result = flowmark.detect(
        tmp_path / "shot.png", expect=ANN, key=key, ledger=tmp_path, may_open=lambda _: "may not" not in trouble
    )
    assert describe_detection(result).startswith("undetermined") and f"{moved} {trouble}" in result.notes[0]


def test_an_original_that_is_wrong_or_missing_is_said_to_be(issue, key, tmp_path):
    other = write_video(tmp_path / "other.mp4", scene(1, 4, 192, 128))
    result = flowmark.detect(other, original=issue.original, key=key, ledger=issue.ledger)
    assert result.undetermined and result.notes[0].startswith("No frame could be matched")
    with pytest.raises(flowmark.InputError, match=r"nowhere\.mp4"):
        flowmark.detect(other, original=tmp_path / "nowhere.mp4", key=key)


@pytest.mark.parametrize("is_same_key", [True, False])
def test_the_earlier_id_of_a_file_marked_twice_is_named(is_same_key, issue, key, tmp_path):
    later_key, later = key if is_same_key else flowmark.Key(bytes(32)), "5" * 16
    flowmark.embed(issue.folder / f"{ANN}.mp4", twice := tmp_path / "twice.mp4", id=later, key=later_key)
    read = flowmark.detect(twice, original=issue.original, key=key, ledger=issue.ledger)
    assert {mark.id for mark in read.marks} == ({ANN, later} if is_same_key else {ANN})
    recorded = flowmark.detect(
        twice, original=False, key=later_key, ledger=[issue.ledger, flowmark.ledger.default_location()]
    )
    assert [mark.id for mark in recorded.marks] == [later, ANN] and recorded.originals[1].labels == {"to": "Ann"}


def test_a_copied_tile_does_not_name_its_owner(issue, model, key, tmp_path):
    forged = saved(tmp_path / "forged.mp4", with_tile(issue.frames(ANN), model, key, {BOB: 3}), crf=12)
    assert flowmark.detect(forged, original=False, key=key, ledger=issue.ledger).id == BOB
    result = flowmark.detect(forged, original=issue.original, key=key, ledger=issue.ledger)
    assert [mark.id for mark in result.marks] == [ANN] and BOB not in {each.id for each in result.segments}
    assert "was copied onto this file" in result.notes[0]


def test_a_mark_of_format_1_is_read_against_its_original(issue, model, key, tmp_path):
    frames = with_tile(frames_of(issue.original), model, key, {BOB: 0.8})
    (mark,) = traced(saved(tmp_path / "copy.mp4", frames, "crop=500:280:100:40"), issue, key).marks
    assert (mark.id, mark.source) == (BOB, "tile")


def test_frames_in_memory_are_read_against_theirs(issue, key):
    original = np.stack([frame.to_ndarray(format="rgb24") for frame in frames_of(issue.original, 4)])
    marker = flowmark.Watermarker(key)
    mixed = (marker.embed(original / 255, ANN) + marker.embed(original / 255, BOB)) / 2
    assert {mark.id for mark in marker.detect(mixed, original=original, known=ISSUED).marks} == {ANN, BOB}
