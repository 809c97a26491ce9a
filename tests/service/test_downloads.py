import asyncio

import pytest

from pipelines.ray_internals import RECEIPT
from pipelines.service import downloads


@pytest.mark.parametrize(
    ("paced", "answers", "chunks"),
    [(False, [], 20), (True, [RECEIPT] * 12, 20), (True, [RECEIPT] * 3, 11), (True, ["http.disconnect"], 8)],
)
def test_a_download_goes_only_as_far_as_its_receipts_allow(paced, answers, chunks, monkeypatch, tmp_path):
    monkeypatch.setattr(downloads, "CHUNK_BYTES", 10)
    (tmp_path / "a.mp4").write_bytes(content := bytes(range(200)))
    sent, waiting = [], list(answers)

    async def receive():
        if not waiting:
            raise TimeoutError
        return {"type": waiting.pop()}

    async def send(message):
        sent.append(message)

    asyncio.run(downloads.Download(tmp_path / "a.mp4", "video/mp4", {})({RECEIPT: paced}, receive, send))

    assert b"".join(message["body"] for message in sent[1:]) == content[: 10 * chunks]
    assert sent[-1]["more_body"] == (chunks < 20)
