"""What marking costs in each picture format: `python benchmarks/pictures.py`. Needs the `dev` extra."""

import tempfile
import time
from contextlib import closing
from itertools import islice
from pathlib import Path

import pillow_heif
from PIL import Image
from tables import print_header, print_row

import flowmark
from flowmark.media.reader import read_pictures

_SAMPLE = Path(flowmark.__file__).parent / "sample" / "big_buck_bunny.mp4"
_STILLS = [(suffix, suffix) for suffix in (".jpg", ".png", ".webp", ".tif", ".gif", ".heic", ".avif")]
_ANIMATIONS = [*((suffix, suffix) for suffix in (".gif", ".png", ".webp", ".avif")), (".gif", ".mp4")]
_ANIMATION_FRAMES, _ANIMATION_SIDE = 48, 480


def measure(frames: list[Image.Image], old: str, new: str, key: flowmark.Key) -> None:
    with tempfile.TemporaryDirectory() as folder:
        source, copy = Path(folder, f"source{old}"), Path(folder, f"copy{new}")
        if frames[1:]:
            frames[0].save(source, save_all=True, append_images=frames[1:], duration=40)
        else:
            frames[0].save(source)
        start = time.process_time()
        result = flowmark.embed(source, copy, key=key, ledger=False)
        seconds = time.process_time() - start
        found = flowmark.detect(copy, key=key, ledger=False).id == result.id
        sizes = (f"{path.stat().st_size / 1000:,.0f}" for path in (source, copy))
        name = f"`{old}`" if old == new else f"`{old}` to `{new}`"
        print_row(name, *sizes, f"{seconds:.1f}", f"{result.margin:.1f}", "yes" if found else "NO")


def main() -> None:
    pillow_heif.register_heif_opener()
    key = flowmark.Key(bytes(range(32)))
    flowmark.detect(_SAMPLE, key=key, ledger=False)  # Loads the model.
    with closing(read_pictures(_SAMPLE)) as pictures:
        still = [Image.fromarray(next(pictures).rgb())]
        animation = [Image.fromarray(each.rgb(_ANIMATION_SIDE)) for each in islice(pictures, _ANIMATION_FRAMES)]
    for frames, pairs in ((still, _STILLS), (animation, _ANIMATIONS)):
        caption = f"{len(frames)} x {frames[0].width}x{frames[0].height}"
        print_header(caption, "Format", "Source, kB", "Copy, kB", "CPU seconds", "Margin", "Found")
        for old, new in pairs:
            measure(frames, old, new, key)


if __name__ == "__main__":
    main()
