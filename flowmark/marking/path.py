"""From the embedder's gain to the one that the pattern gets. `embed` runs it on arrays, and training on tensors, with gradients.

`xp` is numpy or torch. Maps are [..., S, S], and *cells* are the embedder's, 4 x 4 samples of the grid.
"""

from types import ModuleType
from typing import Any

from flowmark.marking.scene import Scene
from flowmark.model.config import Tuning

Maps = Any
CELL = 4
# Rounding adds a twelfth of a squared level, or less to a mark that it often rounds away.
_ROUNDING_ENERGY, _ROUNDING_SHARE = 1 / 12, 0.24


def hiding_power(xp: ModuleType, luma: Maps, tuning: Tuning) -> Maps:
    """For each cell, the mean squared RGB error that its surroundings hide."""
    means, squares = _cell_means(luma - 128), _cell_means((luma - 128) ** 2)
    variance = _pair_means(xp, squares) - _pair_means(xp, means) ** 2
    # Shading, as on a cheek, has a large variance and hides nothing.
    texture = _pair_means(xp, squares - means * means)
    variance = xp.minimum(variance, tuning.texture_worth * texture + tuning.shading_worth * variance)
    # A cell is as smooth as the smoothest block that it is part of.
    variance = xp.minimum(variance[..., 1:, :], variance[..., :-1, :])
    variance = xp.minimum(variance[..., 1:], variance[..., :-1])
    return tuning.smooth_energy * xp.clip(variance / tuning.smooth_variance, 1, None) ** 1.5


def pattern_energy(xp: ModuleType, steady: Maps, index_rms: Any) -> Maps:
    """Around each cell. The index counts at its mean: fitted to one frame's, the limit would fail on the next."""
    pairs = _pair_means(xp, _cell_means(steady * steady))
    return _means_of_four(pairs) + index_rms**2


def floored(xp: ModuleType, gain: Maps, tuning: Tuning) -> Maps:
    """The networks may give little to flat or black areas, but a picture may have nothing else."""
    missing = tuning.least_gain**2 - (gain * gain).mean(axis=(-2, -1), keepdims=True)
    return (gain * gain + xp.clip(missing, 1e-6, None)) ** 0.5


def opening_factor(scene: Scene, tuning: Tuning) -> Any:
    return 1 + tuning.opening_gain * tuning.opening_decay**scene.frames_since_cut


def limited_gain(xp: ModuleType, gain: Maps, hidden: Maps, energy: Maps, scene: Scene, tuning: Tuning) -> Maps:
    """The gain of each cell: raised after a cut, and then held to what the cell hides once the mark is rounded."""
    opening = opening_factor(scene, tuning)
    ceiling = tuning.ceiling * (1 + scene.motion / tuning.masking_motion) * opening**2
    allowed = 1 / (hidden**-4 + ceiling**-4) ** 0.25 / scene.level_cost
    unrounded = allowed - xp.clip(_ROUNDING_SHARE * allowed, None, _ROUNDING_ENERGY)
    wanted = tuning.level * opening * gain
    # A soft minimum, so that a gain over the limit still has a gradient.
    return wanted * (1 + (wanted * wanted * energy / unrounded) ** 4) ** -0.125


def _halved(maps: Maps) -> Maps:
    rows = maps[..., ::2, :] + maps[..., 1::2, :]
    return (rows[..., ::2] + rows[..., 1::2]) / 4


def _cell_means(maps: Maps) -> Maps:
    return _halved(_halved(maps))


def _means_of_four(maps: Maps) -> Maps:
    rows = maps[..., 1:, :] + maps[..., :-1, :]
    return (rows[..., 1:] + rows[..., :-1]) / 4


def _pair_means(xp: ModuleType, cells: Maps) -> Maps:
    """[..., n + 1, n + 1]: of the 2 x 2 cells around each corner."""
    rows = xp.concatenate([cells[..., :1, :], cells, cells[..., -1:, :]], -2)
    return _means_of_four(xp.concatenate([rows[..., :1], rows, rows[..., -1:]], -1))
