"""What `verify` makes of re-encoded and altered sound, for each clip of a folder that has some. It needs ffmpeg."""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path

from tables import print_header, print_row
from tampering import ffmpeg

from flowmark.comparing.sound import Passage, compare_sound, sound_tracks
from flowmark.media.reader import duration_seconds

ENCODINGS = (
    "-c:a aac -b:a 128k",
    "-c:a aac -b:a 32k -ac 1 -ar 22050",
    "-c:a libmp3lame -b:a 64k -ar 44100",
    "-c:a libopus -b:a 24k",
    "-c:a ac3 -b:a 96k -ar 48000",
    "-c:a libvorbis -q:a 0 -af volume=0.3",
    "-c:a aac -af loudnorm -ar 48000",
)
ALTERATIONS = {
    "Replaced by another clip's": ("-map 1:a", "-map 1:a -af areverse"),
    "Muted for a second": tuple(f"-af volume=0:enable='between(t,{at},{at + 1})'" for at in (0.5, 2.2)),
    "Shifted by 200 ms": ("-af adelay=200:all=1", "-af atrim=0.2,asetpts=PTS-STARTPTS"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clips", type=Path)
    clips, results = (
        [path for path in sorted(parser.parse_args().clips.iterdir()) if sound_tracks(path)],
        defaultdict(list),
    )
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "copy.mkv")
        for clip, other in zip(clips, [*clips[1:], clips[0]], strict=True):
            seconds = duration_seconds(clip) - 0.1
            for name, choices in {"Re-encoded": ENCODINGS, **ALTERATIONS}.items():
                for options in choices:
                    own = [] if "-map" in options else ["-map", "0:a:0"]
                    ffmpeg(
                        "-i",
                        clip,
                        "-i",
                        other,
                        "-map",
                        "0:v:0",
                        *own,
                        "-c:v",
                        "copy",
                        "-t",
                        seconds,
                        *options.split(),
                        copy,
                    )
                    sound, changes = compare_sound(copy, clip, [Passage(0, seconds, 0)], seconds)
                    results[name].append(is_right := sound == ("same" if name == "Re-encoded" else "altered"))
                    if not is_right:
                        print(f"Missed: {clip.name}, {options}: {sound}", *changes, flush=True)
    print_header(f"Of {len(clips)} clips", "Sound", "Right")
    for name, each in results.items():
        print_row(name, f"{sum(each)} of {len(each)}")


if __name__ == "__main__":
    main()
