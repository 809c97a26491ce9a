from dataclasses import dataclass, replace
from pathlib import Path

import pytest

import flowmark
from flowmark.ledger import Ledger, open_ledgers
from tests.footage import frames_of, write_video

ANN, BOB, CAT = "00112233aabbccdd", "ffeeddcc99887766", "0123456789abcdef"
FRAMES = 24


@dataclass(frozen=True)
class Issue:
    """An original, three recipients' copies, and a ledger with 997 more."""

    folder: Path
    original: Path
    ledger: Path

    def frames(self, video_id):
        return frames_of(self.folder / f"{video_id}.mp4")


@pytest.fixture(scope="package")
def issue(sample_clip, key, tmp_path_factory):
    folder = tmp_path_factory.mktemp("issue")
    original, ledger = write_video(folder / "original.mp4", frames_of(sample_clip, FRAMES, (640, 360))), folder / "book"
    for video_id, name in ((ANN, "Ann"), (BOB, "Bob"), (CAT, "<b>Cat")):
        flowmark.embed(original, folder / f"{video_id}.mp4", id=video_id, key=key, ledger=ledger, labels={"to": name})
    row = next(open_ledgers(ledger).rows())
    others = (replace(row, id=f"{n:016x}", output=f"/out/{n}.mp4", output_sha256=f"{n:064x}") for n in range(997))
    Ledger.open(ledger).append(others)
    return Issue(folder, original, ledger)
