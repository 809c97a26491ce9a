"""What the search of unmarked footage costs beside a plain decode. The videos are read as one, for up to a minute."""

import argparse
import time
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from tables import print_header, print_row

from flowmark.detection import detect_pictures
from flowmark.keys import Key
from flowmark.media.picture import Picture
from flowmark.media.reader import read_pictures
from flowmark.model.runtime import Model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", type=Path, nargs="+")
    parser.add_argument("--frames", type=int, default=1500)
    parser.add_argument("--model")
    args = parser.parse_args()
    model = Model(args.model)

    def pictures() -> Iterator[Picture]:
        return islice(chain.from_iterable(map(read_pictures, args.videos)), args.frames)

    start = time.process_time()
    frames = sum(1 for _ in pictures())
    decoded = time.process_time()
    detect_pictures(pictures(), model, Key(bytes(32)))
    decode, search = decoded - start, time.process_time() - decoded
    print_header("CPU seconds in a warm process.", "Frames", "Decode", "Decode and search", "Ratio")
    print_row(f"{frames:,}", f"{decode:.1f}", f"{search:.1f}", f"{search / decode:.1f}x")


if __name__ == "__main__":
    main()
