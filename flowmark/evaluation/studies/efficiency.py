"""Table 4: the size and cost of each preset's networks. Neither depends on the weights, so these are untrained."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from flowmark.evaluation.studies import plots
from flowmark.evaluation.studies.study import Figures, Setup, StudyResult, progress
from flowmark.format.payload import WORD_BITS
from flowmark.keys import Key
from flowmark.media.picture import Picture
from flowmark.model.config import COMPACT, PAPER
from flowmark.model.decoder import Decoder
from flowmark.model.embedder import Embedder
from flowmark.schemes import scheme_of

PRESETS = {"compact": COMPACT, "paper": PAPER}
_FRAMES_PER_SECOND = 24
_EMBED_EVERY = 4
_TIMED_FOR_SECONDS = 1.0


def run(setup: Setup) -> StudyResult:
    grid = Picture.from_frame(setup.trials[0].frames(1)[0]).grid()
    rows = [_measure(name, grid, setup.model.device) for name in progress(list(PRESETS), "preset")]
    figure, panels = plots.panels(2, height=2, share_y=True)
    for panel, unit in zip(panels, ("gflops", "cpu_seconds"), strict=True):
        for side in ("embed", "extract"):
            plots.dots(panel, rows, "preset", f"{side}_{unit}")
        panel.set(xscale="log", ymargin=0.6)
    panels[0].set_xlabel("GFLOPs a frame")
    panels[1].set_xlabel("CPU seconds a second of video")
    panels[0].legend(["embed", "extract"], loc="lower left")
    return StudyResult(rows, plots.drawn(figure))


@torch.no_grad()
def _measure(preset: str, grid: np.ndarray, device: str) -> Figures:
    config, picture = PRESETS[preset], torch.tensor(grid[None])
    message = scheme_of(config).message(Key.generate(), np.ones(WORD_BITS)).astype(np.float32)
    sides = {
        "embed": (
            Embedder(config),
            (picture, torch.tensor(message[None]), torch.zeros(1, 2)),
            _FRAMES_PER_SECOND / _EMBED_EVERY,
        ),
        "extract": (Decoder(config), (picture,), _FRAMES_PER_SECOND),
    }
    figures: Figures = {"preset": preset}
    for side, (network, inputs, calls) in sides.items():
        with FlopCounterMode(display=False) as counter:
            network(*inputs)
        figures[f"{side}_parameters"] = sum(weight.numel() for weight in network.parameters())
        figures[f"{side}_gflops"] = counter.get_total_flops() / 1e9
        figures[f"{side}_cpu_seconds"] = calls * _least_seconds(partial(network, *inputs), time.process_time)
        if device == "cuda":
            on_gpu = partial(_on_gpu, network.cuda(), [each.cuda() for each in inputs])
            figures[f"{side}_gpu_seconds"] = calls * _least_seconds(on_gpu, time.perf_counter)
    return figures


def _on_gpu(network: nn.Module, inputs: list[torch.Tensor]) -> None:
    network(*inputs)
    torch.cuda.synchronize()


def _least_seconds(call: Callable[[], object], clock: Callable[[], float]) -> float:
    times: list[float] = []
    while len(times) < 2 or sum(times) < _TIMED_FOR_SECONDS:
        start = clock()
        call()
        times.append(clock() - start)
    return min(times)
