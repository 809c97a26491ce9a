"""Tiny sources for archives, and what must hold for any archive at any moment."""

import hashlib
import json
import tempfile
from functools import cache
from pathlib import Path

import av
import numpy as np

import flowmark
from flowmark.ledger.folder import FOLDER, Ledger
from flowmark.storage.listing import walk
from flowmark.storage.location import Location
from flowmark.storage.scratch import DRAFT_SUFFIX
from tests.footage import frames_of, write_video


@cache
def _footage():
    return frames_of(Path(flowmark.__file__).parent / "sample/big_buck_bunny.mp4", 12, (384, 216))


def clip(path, frames=3, codec="libx264", **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    return write_video(path, _footage()[:frames], codec, **options)


def averaged(path, *copies):
    frames = (np.mean([frame.to_ndarray() for frame in each], 0) for each in zip(*map(frames_of, copies), strict=True))
    return write_video(path, [av.VideoFrame.from_ndarray(each.round().astype("u1"), "yuv420p") for each in frames])


def still(path):
    _footage()[0].to_image().save(path)
    return path


def counts(done):
    summary = json.loads(done.stdout)
    assert "error" not in summary, summary["error"]
    return summary["marked"], summary["skipped"], summary["failed"]


def rows(destination):
    return [row for history in Ledger(Location.parse(destination)).histories() for row in history]


def outputs(destination):
    """Each output's row, which must have the hash of its very bytes."""
    destination, recorded = Location.parse(destination), {(r.output, r.output_sha256): r for r in rows(destination)}
    names = [name for name, _ in walk(destination, destination / FOLDER) if not name.endswith(DRAFT_SUFFIX)]
    with tempfile.NamedTemporaryFile() as copy:
        contents = {name: (destination / name).on_disk(Path(copy.name)).read_bytes() for name in names}
    return {name: recorded[name, hashlib.sha256(content).hexdigest()] for name, content in contents.items()}
