"""FlowMark beside other open watermarks, on one thread. Needs the packages in requirements.txt."""

import argparse
import os
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    speed = commands.add_parser("speed", help="model and pixel work against VideoSeal 1.0")
    speed.add_argument("source", type=Path, nargs="?", help="the video to make the clip from (default: the sample)")
    speed.add_argument("--height", type=int, default=1080)
    speed.add_argument("--seconds", type=int, default=10, help="of the clip, which is held in memory")
    speed.add_argument("--videoseal-frames", type=int, default=16, help="a multiple of 4; 150 MB each at 1080p")
    robustness = commands.add_parser("robustness", help="bit accuracy against RivaGAN and dwtDctSvd")
    robustness.add_argument("folder", type=Path, help="of videos")
    robustness.add_argument("--frames", type=int, default=9, help="from the start of each clip")
    robustness.add_argument(
        "--pixels",
        type=int,
        default=132_000,
        help="clips are scaled to this area; the default is about the least that the peers accept after the crop",
    )
    robustness.add_argument("--clips", type=int, help="use only the first so many")
    for command in (speed, robustness):
        command.add_argument("--model", metavar="FOLDER", type=Path, help="default: the shipped one")
    args = parser.parse_args()

    # The libraries read these when they are imported.
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1", ORT_DISABLE_TELEMETRY="1")
    import cv2

    from flowmark import Model

    cv2.setNumThreads(1)
    model = Model(args.model, "cpu")
    if args.command == "speed":
        from clips import SAMPLE, clip
        from peer_speed import compare_speed

        compare_speed(clip(args.source or SAMPLE, args.height, args.seconds), model, args.videoseal_frames)
    else:
        from peer_robustness import compare_robustness

        videos = sorted(path for path in args.folder.iterdir() if path.is_file() and not path.name.startswith("."))
        if not videos:
            parser.error(f"{args.folder} holds no videos")
        compare_robustness(videos[: args.clips], model, args.frames, args.pixels)


if __name__ == "__main__":
    main()
