"""Fits the network that tells local edits from compression, on training clips. It needs ffmpeg and torch.

    python benchmarks/fit_differences.py CLIPS WORK

WORK keeps the copies and their features, so a rerun only fits. The last lines give the odds that untouched
copies and edits reached, from which `PROVING_LOG_ODDS` is chosen. `--hold-out` keeps a fifth of the sources out.
"""

import argparse
import zlib
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
from numpy.random import Generator
from tampering import ENCODERS, Planes, Region, decode, drawn_screen, encode, tamper

import flowmark
from flowmark.comparing import differences
from flowmark.comparing.changes import PROVING_LOG_ODDS, find_suspects, link_suspects
from flowmark.comparing.comparison import compare
from flowmark.comparing.differences import Difference
from flowmark.comparing.original import open_original
from flowmark.comparing.views import CELLS, WHOLE, shrunk
from flowmark.media.reader import read_pictures

FRAMES = 36
# Codecs fail on text in their own ways, so the cases after the mixed ones are all of drawn screens.
MIXED_CASES, MIXED_SOURCES, SCREEN_SOURCES = 446, 22, 30
KINDS = ("replaced", "painted", "painted", "painted", "cloned", "cloned", "blurred", "blended", "captioned")
TREATMENTS = (
    "eq=gamma=0.75:saturation=1.4",
    "eq=contrast=1.3:brightness=0.06:saturation=0.6",
    "curves=preset=vintage",
    "hue=s=0",
    "hue=h=25",
    "colormatrix=bt601:bt709",
    "scale=in_range=pc:out_range=tv",
    "scale=in_range=tv:out_range=pc",
    "unsharp=5:5:1.5",
    "hqdn3d=6:6:9:9",
    "gblur=sigma=1.5",
    "noise=alls=9:allf=t",
    "vignette=PI/5",
    "hflip",
    "crop=iw*0.7:ih*0.7:iw*0.2:ih*0.1",
    "crop=iw*0.45:ih",
    "rotate=0.07",
    "pad=iw*1.5:ih*1.7:iw*0.2:ih*0.3:gray",
    "scale=iw/3:ih/3:flags=neighbor",
    "crop=iw*0.9:ih*0.9:iw*0.05+5*sin(n/3):ih*0.05+4*sin(n/2)",
    "zoompan=z=1+0.003*on:x=iw/2-iw/zoom/2:y=ih/2-ih/zoom/2:d=1:s=960x540",
    "perspective=20:10:W-10:-8:8:H-14:W+6:H+12,gblur=sigma=0.7,eq=gamma=1.15,vignette=PI/6,noise=alls=4:allf=t",
    "scale=400:-2,split[a][b];[a]palettegen[p];[b][p]paletteuse",
    "tmix=2",
)
# The least change, in RMS levels, that counts as an edit to be learned.
VISIBLE_LEVELS = 2.0


def sources(clips: Path, work: Path) -> list[Path]:
    """Marked clips, each beside its original: footage, frames of it held still, and drawn screens."""
    videos, marked = sorted(clips.iterdir()), []
    for number in range(len(videos) + MIXED_SOURCES + SCREEN_SOURCES):
        rng, name = np.random.default_rng(number), videos[number].stem if number < len(videos) else f"drawn{number}"
        marked.append(path := work / f"{name}.mp4")
        if not path.exists():
            if number < len(videos):
                frames = decode(videos[number], 30, FRAMES, 720) or decode(videos[number], 0, FRAMES, 720)
            elif number % 3 or number >= len(videos) + MIXED_SOURCES:
                frames = drawn_screen(rng, FRAMES)
            else:
                frames = decode(videos[rng.integers(len(videos))], 0, 1, 720) * FRAMES
            original = encode(frames, path.with_suffix(".mkv"), "-preset veryfast -crf 14")
            flowmark.embed(
                original, path, key=flowmark.Key(bytes(32)), ledger=False, encoding=flowmark.Encoding(preset="veryfast")
            )
    return marked


def is_edited(number: int) -> bool:
    return number % (2 if number < MIXED_CASES else 5) == 1


def source_of(number: int, marked: list[Path]) -> Path:
    choices = marked[:-SCREEN_SOURCES] if number < MIXED_CASES else marked[-SCREEN_SOURCES:]
    return choices[number // 2 % len(choices)]


def make_case(number: int, marked: list[Path], work: Path) -> None:
    """Untouched cases reach further in compression. Labels are 1 for an edit, and -1 for unsure."""
    rng, source = np.random.default_rng([1, number]), source_of(number, marked)
    frames = decode(source, 0, 1 if number % 23 < 2 else None)
    labels = np.zeros((len(frames), CELLS, CELLS), np.int8)
    if is_edited(number):
        clean, other = (
            [[plane.copy() for plane in planes] for planes in frames],
            decode(marked[rng.choice(len(marked))], 0, 1)[0],
        )
        for start in range(0, len(frames), 12):
            share = rng.choice([0.003, 0.008, 0.02, 0.02, 0.02, 0.02, 0.05, 0.15, 0.35])
            regions = [
                Region.anywhere(rng, frames[0][0].shape, share, start + 2 * (len(frames) > 1), start + 11)
                for _ in range(1 + (share < 0.03) * rng.integers(3))
            ]
            for region in regions:
                tamper(frames, region, rng.choice(KINDS), other, rng)
        labels = _labels(clean, frames)
    filters = list(rng.choice(TREATMENTS, rng.choice([0, 0, 0, 1, 1, 2]) * (number < MIXED_CASES), replace=False))
    if rng.random() < 0.6:
        filters.append(f"scale=iw*min(1\\,{rng.choice([360, 360, 480])}/min(iw\\,ih)):-2")
    filters.append("scale=trunc(iw/2)*2:trunc(ih/2)*2,format=yuv420p")
    codec = rng.choice(list(ENCODERS), p=[0.3, 0.3, 0.16, 0.12, 0.12] if number < MIXED_CASES else None)
    crf = rng.choice([18, 23, 28, 28, 28, 30, 35] if is_edited(number) else [20, 28, 33, 38, 42, 45, 45, 47])
    crf += rng.choice([0, 12]) * (codec in ("vp9", "av1"))
    encode(frames, work / f"case{number}.mkv", f"{ENCODERS[codec]} -crf {crf}", ",".join(filters))
    np.savez(work / f"case{number}.npz", labels=labels, source=source.stem, what=f"{codec} {crf} {filters[:-1]}")


def _labels(clean: list[Planes], edited: list[Planes]) -> np.ndarray:
    pairs = [
        np.sum([shrunk(np.square(a.astype(np.float32) - b), CELLS) for a, b in zip(*pair, strict=True)], 0)
        for pair in zip(clean, edited, strict=True)
    ]
    labels = []
    for position, energy in enumerate(pairs):
        # Codecs carry an edit into the frames and blocks around it.
        touched = cv2.dilate(np.max(pairs[max(position - 3, 0) : position + 3], 0), np.ones((3, 3), np.uint8)) > 0
        is_edit = (energy > 0.1 * cv2.dilate(energy, np.ones((3, 3), np.uint8))) & (energy > 0.3)
        is_edit &= cv2.blur(energy, (3, 3)) > VISIBLE_LEVELS**2
        labels.append(np.where(is_edit, 1, -touched.astype(int)))
    return np.array(labels, np.int8)


def measure_case(number: int, work: Path) -> None:
    case, found = np.load(work / f"case{number}.npz"), dict[int, Difference]()
    original = open_original(work / f"{case['source']}.mkv")
    result = compare(lambda: read_pictures(work / f"case{number}.mkv"), original, on_difference=found.__setitem__)
    if (result.indices != np.arange(len(result.indices))).any():
        print(f"case {number}, {case['source']}, {case['what']}: out of order", result.indices.tolist(), flush=True)
    features = np.zeros((len(case["labels"]), CELLS, CELLS, differences.FEATURES), np.float16)
    for position, difference in found.items():
        features[position][difference.shown] = difference.features
    np.save(work / f"features{number}.npy", features)


def examples(work: Path, numbers: list[int], rng: Generator, *, hard: bool) -> tuple[np.ndarray, np.ndarray]:
    """Some of the edited cells, some of the others, and if `hard`, those that the present network gets most wrong."""
    rows, truths = [], []
    for number in numbers:
        features = np.load(work / f"features{number}.npy").reshape(-1, differences.FEATURES)
        labels = np.where(features.any(1), np.load(work / f"case{number}.npz")["labels"].ravel(), -1)
        edited, others = (rng.permutation(np.flatnonzero(labels == label)) for label in (1, 0))
        odds = differences.cell_log_odds(features[others].astype(np.float32)) if hard else features[others, 12]
        chosen = np.concatenate([edited[:700], others[:500], others[np.argsort(-odds)[:500]]])
        rows.append(features[chosen])
        truths.append(labels[chosen])
    return np.concatenate(rows).astype(np.float32), np.concatenate(truths).astype(np.float32)


def fit(features: np.ndarray, truths: np.ndarray, steps: int) -> None:
    import torch

    torch.manual_seed(0)
    mean, spread = features.mean(0), features.std(0) + 0.05
    inputs, targets = torch.tensor((features - mean) / spread), torch.tensor(truths)
    layers = [torch.nn.Linear(*shape) for shape in ((differences.FEATURES, 48), (48, 24), (24, 1))]
    network = torch.nn.Sequential(layers[0], torch.nn.ReLU(), layers[1], torch.nn.ReLU(), layers[2])
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 4e-3, total_steps=steps)
    for _ in range(steps):
        batch = torch.randint(len(inputs), (1024,))
        # The noise keeps it from knowing a source by its frame's statistics.
        odds = network(inputs[batch] + 0.12 * torch.randn(1024, inputs.shape[1]))[:, 0]
        loss = torch.nn.functional.binary_cross_entropy_with_logits(odds, targets[batch], 3 - 2 * targets[batch])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
    weights, biases = (
        [each.weight.detach().numpy().T for each in layers],
        [each.bias.detach().numpy() for each in layers],
    )
    weights[0] = weights[0] / spread[:, None]
    biases[0] = biases[0] - mean @ weights[0]
    stored = {f"weights{n}": each for n, each in enumerate(weights)} | {f"bias{n}": b for n, b in enumerate(biases)}
    np.savez(differences.WEIGHTS, allow_pickle=False, **stored)
    differences.layers.cache_clear()


def trail_odds(work: Path, number: int) -> Iterator[tuple[bool, float]]:
    """Whether it is an edit, and the odds reached: for each edit, or for the whole of an untouched copy."""
    features, labels = np.load(work / f"features{number}.npy"), np.load(work / f"case{number}.npz")["labels"]
    odds = differences.cell_log_odds(features.reshape(-1, features.shape[-1]).astype(np.float32)).reshape(labels.shape)
    odds[~features.any(-1)] = -99

    def best(maps: np.ndarray) -> float:
        suspects = (each for position, cells in enumerate(maps) for each in find_suspects(position, cells, WHOLE))
        return max((trail.log_odds for trail in link_suspects(suspects)), default=0)

    if not is_edited(number):
        yield False, best(odds)
    for start in range(0, len(labels) * is_edited(number), 12):
        count, patches = cv2.connectedComponents(((labels == 1) & (odds > -99))[start : start + 12].any(0).astype("u1"))
        yield from ((True, best(np.where(patches == n, odds[start : start + 12], -99))) for n in range(1, count))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clips", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--cases", type=int, default=600)
    parser.add_argument("--hold-out", action="store_true")
    args = parser.parse_args()
    cv2.setNumThreads(1)
    args.work.mkdir(exist_ok=True)
    marked, numbers, rng = sources(args.clips, args.work), range(args.cases), np.random.default_rng(0)
    for number in numbers:
        if not (args.work / f"case{number}.npz").exists():
            make_case(number, marked, args.work)
        if not (args.work / f"features{number}.npy").exists():
            measure_case(number, args.work)
    held_out = [n for n in numbers if zlib.crc32(source_of(n, marked).stem.encode()) % 5 < args.hold_out]
    fitted = [n for n in numbers if n not in held_out]
    first = examples(args.work, fitted, rng, hard=False)
    fit(*first, steps=3000)
    features, truths = map(np.concatenate, zip(first, examples(args.work, fitted, rng, hard=True), strict=True))
    fit(features, truths, steps=10000)
    for name, chosen in [("Fitted", fitted), ("Held out", held_out)][: 1 + args.hold_out]:
        reached = [(is_edit, odds, n) for n in chosen for is_edit, odds in trail_odds(args.work, n)]
        edits = np.array([odds for is_edit, odds, _ in reached if is_edit])
        worst = sorted(((round(odds, 1), n) for is_edit, odds, n in reached if not is_edit), reverse=True)
        print(f"{name}: of {len(worst)} untouched copies, the highest odds and their cases are {worst[:8]}")
        shares = {float(odds): round(float(np.mean(edits >= odds)), 3) for odds in PROVING_LOG_ODDS + np.arange(-2, 3)}
        print(f"{name}: the shares of {len(edits)} edits that reach each log odds are {shares}")


if __name__ == "__main__":
    main()
