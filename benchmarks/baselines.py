"""The work without a mark. As a script: `transcode SOURCE DESTINATION PRESET` or `decode SOURCE`.

Each imports only what it needs, because start-up is part of what is measured.
"""

import sys
from pathlib import Path


def transcode(source: str, destination: str, preset: str) -> None:
    from flowmark.media.rewrite import Encoding, rewrite

    rewrite(Path(source), Path(destination), lambda: lambda picture: None, Encoding(preset=preset), overwrite=True)


def decode(source: str) -> None:
    import av

    with av.open(source) as container:
        container.streams.video[0].thread_type = "AUTO"
        for _ in container.decode(video=0):
            pass


if __name__ == "__main__":
    (transcode if sys.argv[1] == "transcode" else decode)(*sys.argv[2:])
