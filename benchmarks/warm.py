"""Times the Python API with its imports done and its model loaded: `CLIP OUTPUT PRESET [MODEL]`. Prints JSON."""

import json
import sys
import time
from collections.abc import Callable

from baselines import decode, transcode

from flowmark import Encoding, Model, detect, embed, verify


def measure(clip: str, output: str, preset: str, model_folder: str | None = None) -> dict[str, tuple[float, float]]:
    """CPU and wall seconds of each call."""
    model = Model(model_folder)
    detect(output, model=model)  # The command's marked file is still there, and reading it fills the caches.
    calls: dict[str, Callable[[], object]] = {
        "transcode": lambda: transcode(clip, output, preset),
        "embed": lambda: embed(clip, output, encoding=Encoding(preset=preset), overwrite=True, model=model),
        "detect": lambda: detect(output, model=model),
        "decode": lambda: decode(output),
        "verify": lambda: verify(output, model=model, ledger=False),
    }
    seconds = {}
    for name, call in calls.items():
        cpu, wall = time.process_time(), time.perf_counter()
        call()
        seconds[name] = time.process_time() - cpu, time.perf_counter() - wall
    return seconds


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:])))
