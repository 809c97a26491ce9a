"""What training earns: the bit margin of models after compression, all held to the first one's error on each clip."""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
from tables import print_header, print_row

from flowmark.evaluation import metrics
from flowmark.evaluation.protocol import Frames, Transcode
from flowmark.evaluation.trial import Trial
from flowmark.format.payload import WORD_BITS, signs
from flowmark.marking.marker import Marker
from flowmark.media.picture import Picture
from flowmark.model.decoder import Decoder
from flowmark.model.embedder import Embedder
from flowmark.model.export import load_networks, save_model
from flowmark.model.runtime import Model
from flowmark.reading.reader import Correction, KeyedReader
from flowmark.storage.scratch import scratch_folder

CODECS = {"H.264 CRF 40": Transcode("h264", 40), "360p, CRF 30": Transcode("h264", 30, 360)}
_MID_SHOT = 640
_MOST_TRIES, _CLOSE_DB = 6, 0.05


def baselines(model: Model, folder: Path) -> dict[str, Model]:
    """A new embedder gives one gain everywhere, and a new decoder is the classic detector."""
    _, decoder = load_networks(model.folder)
    save_model(folder / "constant", Embedder(model.config), decoder, {})
    save_model(folder / "untrained", Embedder(model.config), Decoder(model.config), {})
    return {"Constant gain, same decoder": Model(folder / "constant"), "Untrained": Model(folder / "untrained")}


def marked(trial: Trial, model: Model, first_index: int, psnr: float | None) -> tuple[Frames, Marker]:
    """Only the level is changed to reach `psnr`, so the limiter stays the same."""
    config = model.config
    for _ in range(_MOST_TRIES):
        frames, marker = trial.frames(), Marker(model, trial.key, trial.id, first_index=first_index)
        for frame in frames:
            marker(Picture.from_frame(frame))
        if psnr is None or abs(marker.psnr - psnr) < _CLOSE_DB:
            break
        level = model.config.tuning.level * 10 ** ((marker.psnr - psnr) / 17)
        model.config = replace(config, tuning=replace(config.tuning, level=level))
    model.config = config
    return frames, marker


def margin(trial: Trial, model: Model, frames: Frames, word: np.ndarray) -> float:
    """In standard deviations, from every third frame, pooled as `detect` does."""
    reader, grids = KeyedReader(model, [trial.key]), np.stack([Picture.from_frame(f).grid() for f in frames[::3]])
    reading = reader.pool(reader.read(grids, Correction()), grids, np.arange(len(grids)) == 0)
    bits = reading.total[0, :WORD_BITS] * signs(word)
    return float(bits.mean() / bits.std())


def compare(trials: list[Trial], models: dict[str, Model], first_index: int) -> None:
    rows: dict[str, list[list[float]]] = {name: [] for name in models}
    for trial in trials:
        psnr = None
        for name, model in models.items():
            frames, marker = marked(trial, model, first_index, psnr)
            psnr = psnr or marker.psnr
            margins = [margin(trial, model, codec(frames), marker.word) for codec in CODECS.values()]
            rows[name].append([marker.psnr, metrics.bitrate_growth(trial.frames(), frames), *margins])
    first = np.array(next(iter(rows.values())))
    print_header(f"{len(trials)} clips", "Model", "PSNR", "Bitrate growth", *CODECS, "Against the first, dB")
    for name, figures in ((name, np.array(each)) for name, each in rows.items()):
        psnr, growth, *margins = figures.mean(0)
        decibels = 20 * np.log10(figures[:, 2:].sum(1).clip(0.05) / first[:, 2:].sum(1))
        spread = f"{decibels.mean():+.1f} ± {decibels.std() / len(trials) ** 0.5:.1f}"
        print_row(name, f"{psnr:.1f}", f"{growth:.1%}", *(f"{each:.2f}" for each in margins), spread)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clips", nargs="+", type=Path)
    parser.add_argument("--model", type=Path, help="default: the shipped one")
    parser.add_argument("--against", type=Path, action="append", help="another model, in place of the baselines")
    parser.add_argument("--mid-shot", action="store_true", help="mark each clip as a part from within a shot")
    args = parser.parse_args()
    model = Model(args.model)
    with scratch_folder() as folder:
        others = {path.name: Model(path) for path in args.against} if args.against else baselines(model, folder)
        compare(list(map(Trial, args.clips)), {"Trained": model} | others, _MID_SHOT * args.mid_shot)


if __name__ == "__main__":
    main()
