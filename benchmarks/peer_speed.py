"""Frames per CPU second of model and pixel work, without any codec: FlowMark against VideoSeal 1.0."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import videoseal
from omegaconf import OmegaConf
from tables import print_header, print_row
from videoseal.augmentation.augmenter import get_dummy_augmenter
from videoseal.models import Videoseal, build_embedder, build_extractor
from videoseal.modules.jnd import JND

from flowmark import Key, Model
from flowmark.detection import detect_pictures
from flowmark.marking.marker import Marker
from flowmark.media.picture import Picture
from flowmark.media.reader import read_pictures
from flowmark.reading.reader import Correction
from flowmark.schemes import scheme_of

KEY, ID = Key(bytes(32)), "0123456789abcdef"
_WARM_UP_FRAMES = 4


def compare_speed(clip: Path, model: Model, videoseal_frames: int) -> None:
    pictures = list(read_pictures(clip))
    rgb = torch.from_numpy(np.stack([picture.rgb() for picture in pictures[:videoseal_frames]]))
    tensors = rgb.movedim(3, 1).contiguous() / 255
    print_header(
        f"{pictures[0].frame.height}p, one thread, no codec. FlowMark: {len(pictures)} yuv420p frames. VideoSeal 1.0: "
        f"{len(tensors)} frames, already float RGB; random weights, every fourth frame, low-resolution JND.",
        *("Work", "Method", "Frames per CPU second", "Against VideoSeal"),
    )
    peer = _videoseal()
    with torch.inference_mode():
        peer_rates = {
            "Embed": _rate(lambda frames: peer.embed(frames, lowres_attenuation=True), tensors),
            "Read": _rate(peer.detect, tensors),
        }

    def report(work: str, method: str, rate: float) -> None:
        print_row(work, method, f"{rate:.1f}", f"{rate / peer_rates[work]:.1f}x")

    def embed(chosen: Sequence[Picture]) -> None:
        marker = Marker(model, KEY, ID)
        for picture in chosen:
            marker(picture)

    def detect(chosen: Sequence[Picture]) -> None:
        if detect_pictures(chosen, model, KEY).id != ID and chosen is pictures:
            raise SystemExit("FlowMark did not read its own mark, so its time would be that of a failed search.")

    def read_every_frame(chosen: Sequence[Picture]) -> None:
        reader = scheme_of(model.config).reader(model, [KEY])
        for picture in chosen:
            reader.read(picture.grid()[None], Correction())

    report("Embed", "VideoSeal", peer_rates["Embed"])
    # Marking is in place, so it warms up on pictures of its own.
    spare = [Picture.from_rgb(frame.numpy()) for frame in rgb[:_WARM_UP_FRAMES]]
    report("Embed", "FlowMark", _rate(embed, pictures, spare))
    report("Read", "VideoSeal, every frame", peer_rates["Read"])
    report("Read", "FlowMark, as `detect --scan-all` samples frames", _rate(detect, pictures))
    report("Read", "FlowMark, every frame", _rate(read_every_frame, pictures))


def _rate(work: Callable[[Any], object], frames: Any, warm_up: Sequence[Picture] = ()) -> float:
    work(warm_up or frames[:_WARM_UP_FRAMES])
    started = time.process_time()
    work(frames)
    return len(frames) / (time.process_time() - started)


def _videoseal() -> Videoseal:
    """Built from its card, since `videoseal.load` downloads weights, which do not change the speed."""
    card = OmegaConf.load(Path(videoseal.__file__).parent / "cards" / "videoseal_1.0.yaml")
    args = card.args
    return Videoseal(
        build_embedder(card.embedder.model, card.embedder.params, args.nbits, args.hidden_size_multiplier),
        build_extractor(card.extractor.model, card.extractor.params, args.img_size_proc, args.nbits),
        get_dummy_augmenter(),
        attenuation=JND(in_channels=1, out_channels=1),  # The card's jnd_1_1, whose file is not in the package.
        scaling_w=args.scaling_w,
        scaling_i=args.scaling_i,
        img_size=args.img_size_proc,
        chunk_size=args.videoseal_chunk_size,
        step_size=args.videoseal_step_size,
    ).eval()
