import html
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace
from datetime import UTC, datetime
from importlib.metadata import version

import av
import numpy as np
import pytest

from flowmark.comparing.changes import Box, Change
from flowmark.comparing.references import Reference
from flowmark.comparing.sound import SoundChange
from flowmark.comparing.treatment import Treatment
from flowmark.ledger import Row
from flowmark.reports.layout import MAX_PICTURED
from flowmark.reports.page import report_page
from flowmark.reports.summaries import describe_edit, describe_stretch, describe_verdict
from flowmark.timeline.edits import Edit
from flowmark.timeline.verdict import Stretch
from flowmark.verification import Verification
from pipelines.cli import main

FRAMES, LEVELS_PER_FRAME, PHONE_WIDTH = 60, 4, 360
ID = "0123456789abcdef"
AWKWARD_NAME = "<img src=x>&amp; $name 'é' " + "long" * 20 + ".mkv"

INTACT = Verification("intact", ID, list(range(FRAMES)), granularity=1, original_frames=FRAMES, seconds=2.4)
EDITED = Verification(
    "edited",
    ID,
    [*range(5, 15), *range(25, 35), *[None] * 10, *range(35, 45), *[None] * 6, *range(51, 65)],
    edits=[
        Edit("trim_start", 0, 0, removed=5, source_start=0),
        Edit("cut", 10, 10, removed=10, source_start=15, start_seconds=0.4, end_seconds=0.4),
        Edit("insert", 20, 30, added=10, start_seconds=0.8, end_seconds=1.2),
        Edit("trim_end", 60, 60, removed=5, source_start=65, start_seconds=2.4, end_seconds=2.4),
    ],
    undetermined=[Stretch(40, 46, True, 1.6, 1.84)],
    original_frames=70,
    seconds=2.4,
)
ALTERED = replace(
    INTACT,
    verdict="edited",
    footage="altered",
    changes=[Change(24, 36, Box(0.25, 0.25, 0.25, 0.5), 30, 35, Box(0.5, 0.25, 0.25, 0.5))],
    sound_changes=[SoundChange("shifted", 0, 2.4, 0.2)],
    treatment=Treatment(mirrored=True),
    notes=["<i>a note"],
    sha256="ab" * 32,
    key_fingerprint="f00d" * 4,
    false_alarm=3e-12,
    original=Row(source="a.mp4", output="b.mp4", labels={"recipient": "<b>Ann"}, status="marked", time_ns=0),
)
RESULTS = {
    "intact": INTACT,
    "edited": EDITED,
    "undetermined": Verification("undetermined", ID, [None] * FRAMES, undetermined=[Stretch(0, FRAMES, False, 0, 2.4)]),
    "unmarked": Verification("unmarked", None, [None] * FRAMES, seconds=2.4),
    "many": replace(EDITED, edits=[Edit("swap", n, n + 1, source_start=n ^ 1) for n in range(MAX_PICTURED + 4)]),
}

# Reports have no script, so a page around them measures what the browser made of each.
INSPECTOR = """<pre></pre><script>
const level = image => {
  const canvas = document.createElement("canvas").getContext("2d");
  canvas.drawImage(image, 0, 0);
  return canvas.getImageData(8, 8, 1, 1).data[1];
};
const look = frame => {
  const page = frame.contentDocument, all = (selector, root = page) => [...root.querySelectorAll(selector)];
  const plot = page.querySelector(".plot > svg")?.getBoundingClientRect();
  const across = x => (x - plot.left) / plot.width, up = y => (plot.bottom - y) / plot.height;
  const boxes = selector => all(`.plot > svg ${selector}`).map(shape => shape.getBoundingClientRect())
    .map(box => [across(box.left), across(box.right), up(box.bottom), up(box.top)]);
  return {
    heading: page.querySelector("h1").innerText,
    text: page.body.innerText,
    width: page.documentElement.scrollWidth,
    outside: all("script, [href], [src]:not([src^='data:'])").length,
    shapes: Object.fromEntries(["order", "changed", "foreign", "unreadable"].map(kind => [kind, boxes("." + kind)])),
    marks: all(".picture i").map(mark => [mark.getBoundingClientRect(), mark.previousSibling.getBoundingClientRect()])
      .map(([a, b]) => [(a.x - b.x) / b.width, (a.y - b.y) / b.height, a.width / b.width, a.height / b.height]),
    tops: all(".picture").map(each => each.getBoundingClientRect().top),
    items: all("li").map(item => ({text: item.innerText, levels: all("img", item).map(level)})),
  };
};
onload = () => document.querySelector("pre").textContent =
  JSON.stringify(Object.fromEntries([...document.querySelectorAll("iframe")].map(each => [each.name, look(each)])));
</script>"""


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    """Each frame's brightness tells its number."""
    path = tmp_path_factory.mktemp("video") / AWKWARD_NAME
    with av.open(path, "w") as container:
        stream = container.add_stream("ffv1", 25, width=64, height=36, pix_fmt="bgr0")
        for number in range(FRAMES):
            grey = np.full((36, 64, 3), LEVELS_PER_FRAME * number, np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(grey)))
        container.mux(stream.encode(None))
    return path


@pytest.fixture(scope="module")
def shown(video, tmp_path_factory):
    """What Chromium shows of each report, on a phone's width."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    folder = tmp_path_factory.mktemp("reports")
    for name, result in RESULTS.items():
        (folder / f"{name}.html").write_text(report_page(result, video), "utf-8")
    altered = replace(ALTERED, compared_with=Reference("original", str(video), "cd" * 32))
    (folder / "altered.html").write_text(report_page(altered, video), "utf-8")
    truncated = folder / "truncated.mkv"
    truncated.write_bytes(video.read_bytes()[: video.stat().st_size * 2 // 3])
    (folder / "damaged.html").write_text(report_page(replace(EDITED, damage="<b>it ends early"), truncated), "utf-8")

    frames = [
        f"<iframe name={page.stem} src={page.name} width={PHONE_WIDTH}></iframe>" for page in folder.glob("*.html")
    ]
    (folder / "inspector.html").write_text(INSPECTOR + "".join(frames))
    command = [
        chromium,
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
        *("--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"),
        *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
        f"--user-data-dir={folder / 'profile'}",
        *("--allow-file-access-from-files", "--dump-dom", (folder / "inspector.html").as_uri()),
    ]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=120).stdout
    return json.loads(html.unescape(re.search("<pre>(.*?)</pre>", dom)[1]))


def pictured_frames(page):
    return [[round(level / LEVELS_PER_FRAME) for level in item["levels"]] for item in page["items"]]


@pytest.mark.parametrize("name", RESULTS)
def test_the_page_gives_verdict_id_and_file_name_and_fits_a_phone(shown, name):
    page, result = shown[name], RESULTS[name]
    assert page["heading"].lower() == result.verdict
    assert describe_verdict(result) in page["text"]
    assert AWKWARD_NAME in page["text"]
    assert (ID in page["text"]) == bool(page["shapes"]["order"]) == (name != "unmarked")
    assert page["width"] <= PHONE_WIDTH
    assert page["outside"] == 0


def test_each_finding_has_its_sentence_time_and_frames(shown):
    page = shown["edited"]
    sentences = [*map(describe_edit, EDITED.edits), *map(describe_stretch, EDITED.undetermined)]
    times = ["00:00.00", "00:00.40", "00:00.80 to 00:01.20", "00:02.40", "00:01.60 to 00:01.84"]
    for item, sentence, time in zip(page["items"], sentences, times, strict=True):
        assert sentence in item["text"]
        assert time in item["text"]
    assert pictured_frames(page) == [[0], [9, 10], [19, 24, 30], [59], [39, 42, 46]]


def test_the_plot_puts_frames_and_findings_in_their_places(shown):
    def across(kind):
        return FRAMES * np.array(shown["edited"]["shapes"][kind])[:, :2]

    assert np.allclose(across("changed"), [[0, 0], [10, 10], [60, 60]], atol=0.5)
    assert np.allclose(across("foreign"), [[20, 30]], atol=0.5)
    assert np.allclose(across("unreadable"), [[40, 46]], atol=0.5)
    assert np.allclose(shown["edited"]["shapes"]["order"], [[0, 1, 5 / 70, 65 / 70]], atol=0.02)
    assert not any(shown["intact"]["shapes"][kind] for kind in ("changed", "foreign", "unreadable"))


def test_findings_past_the_stated_cap_are_listed_without_pictures(shown):
    assert [bool(frames) for frames in pictured_frames(shown["many"])] == [True] * MAX_PICTURED + [False] * 5
    assert f"first {MAX_PICTURED}" in shown["many"]["text"]
    assert f"first {MAX_PICTURED}" not in shown["edited"]["text"]


def test_a_damaged_file_keeps_the_pictures_before_the_damage(shown):
    page = shown["damaged"]
    assert "<b>it ends early" in page["text"]
    assert pictured_frames(page)[:2] == [[0], [9, 10]]
    assert "No picture" in page["items"][3]["text"]


def test_the_line_breaks_at_jumps_and_gaps_and_follows_reversals(video):
    page = report_page(replace(INTACT, indices=[0, 1, 2, None, 9, 7, 6, 5, 3, 3], original_frames=10), video)
    strokes = np.array(re.findall(r"M(\d+) (\d+) (\d+) (\d+)", page), int) // 100
    lines = [(x0, 9 - y0, x1, 9 - y1) for x0, y0, x1, y1 in strokes.tolist() if x0 != x1]
    assert lines == [(0, 0, 2, 2), (5, 7, 7, 5), (8, 3, 9, 3)]
    assert [4, 0, 4, 0] in strokes.tolist()
    assert 3 not in strokes[:, 0]


@pytest.mark.parametrize("shuffled", [False, True])
def test_the_plot_of_a_long_video_stays_small(video, shuffled):
    indices = np.random.default_rng(0).permutation(200_000) if shuffled else np.arange(200_000)
    assert len(report_page(replace(INTACT, indices=indices.tolist()), video)) < 100_000


def test_a_change_is_boxed_in_the_original_and_the_copy_side_by_side(shown):
    page = shown["altered"]
    assert pictured_frames(page) == [[35, 30], []]
    assert np.allclose(page["marks"], [[0.5, 0.25, 0.25, 0.5], [0.25, 0.25, 0.25, 0.5]], atol=0.02)
    assert page["tops"][0] == page["tops"][1]
    assert "The sound comes 0.20 s late" in page["items"][1]["text"]


def test_the_page_opens_with_what_was_checked_and_holds_the_record(shown):
    text = shown["altered"]["text"]
    assert text.index("What was checked") < text.index("Mirrored") < text.index("<i>a note") < text.index("Change 1")
    for fact in ("ab" * 32, "cd" * 32, "f00d" * 4, "<b>Ann", "Under 3e-12", f"FlowMark {version('flowmark-video')}"):
        assert fact in text
    assert f"{datetime.now(UTC):%Y-%m-}" in text


def test_a_report_replaces_an_earlier_one_but_never_a_file_that_it_read(video, key, tmp_path, monkeypatch):
    monkeypatch.setenv("FLOWMARK_KEY", key.secret.hex())
    before, report, link = video.read_bytes(), tmp_path / "report.html", tmp_path / "link.html"
    report.write_text("earlier")
    link.symlink_to(original := shutil.copy(video, tmp_path / "original.mkv"))
    for name, code in ((report, 0), (link, 2)):
        assert main(["verify", str(video), "--original", str(original), "--report", str(name)]) == code
    assert "<h1>Intact" in report.read_text("utf-8")
    assert original.read_bytes() == before
