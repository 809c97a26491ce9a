"""From the embedder's gain to the one that the pattern gets. `embed` runs it on arrays, and training on tensors.

`xp` is numpy or torch. Maps are [..., S, S]. Gains have one value for each *cell*, of 4 x 4 samples of the grid.
"""

from types import ModuleType
from typing import Any

from flowmark.marking.scene import Scene
from flowmark.model.config import Tuning

Maps = Any
CELL = 4
_ROUNDS, _STEP = 3, 0.3
# Rounding adds a twelfth of a squared level, or less to a mark that it often rounds away.
_ROUNDING_ENERGY, _ROUNDING_SHARE = 1 / 12, 0.24


def hiding_power(xp: ModuleType, luma: Maps, scene: Scene, tuning: Tuning) -> Maps:
    """For each cell, the mean squared RGB error that its surroundings hide."""
    centred = luma - 128
    means, squares = _cell_means(centred), _cell_means(centred * centred)
    variance = _corner_means(xp, squares) - _corner_means(xp, means) ** 2
    # Shading, as on a cheek, has a large variance and hides nothing.
    texture = _corner_means(xp, squares - means * means)
    variance = xp.minimum(variance, tuning.texture_worth * texture + tuning.shading_worth * variance)
    # A cell is as smooth as the smoothest block that it is part of.
    variance = xp.minimum(variance[..., 1:, :], variance[..., :-1, :])
    variance = xp.minimum(variance[..., 1:], variance[..., :-1])
    busyness = xp.clip(variance / tuning.smooth_variance, 1, None)
    smooth_energy = tuning.smooth_energy * tuning.smooth_growth ** xp.clip(scene.smallness, None, 1)
    return smooth_energy * busyness * xp.sqrt(busyness)


def highest_gain(xp: ModuleType, hidden: Maps, steady: Maps, index_rms: Any, scene: Scene) -> Maps:
    """The gain at which the pattern, once rounded, has the `hidden` energy around each cell.

    The index counts as noise on the `steady` part: fitted to one frame's, the limit would fail on the next.
    """
    allowed = hidden / scene.level_cost
    sizes = xp.stack([abs(steady[..., y::CELL, x::CELL]) for y, x in ((0, 1), (1, 3), (2, 0), (3, 2))])
    unrounded = allowed - xp.clip(_ROUNDING_SHARE * allowed, None, _ROUNDING_ENERGY)
    gain = xp.sqrt(unrounded / (_around(xp, (sizes * sizes).mean(0)) + index_rms**2))
    for _ in range(_ROUNDS):
        levels, spread = gain * sizes, 1.2 * index_rms * gain + 0.06
        rounded = 0.5 + 0.5 * xp.tanh((levels - 0.5) / spread) + xp.clip(levels * levels - 1, 0, None)
        gain = gain * (_around(xp, rounded.mean(0) / allowed) + 0.05) ** -_STEP
    return gain


def floored(xp: ModuleType, gain: Maps, tuning: Tuning) -> Maps:
    """The networks may give little to flat or black areas, but a picture may have nothing else."""
    missing = tuning.least_gain**2 - (gain * gain).mean(axis=(-2, -1), keepdims=True)
    return xp.sqrt(gain * gain + xp.clip(missing, 1e-6, None))


def opening_factor(scene: Scene, tuning: Tuning) -> Any:
    return 1 + tuning.opening_gain * tuning.opening_decay**scene.frames_since_cut


def limited(gain: Maps, highest: Maps, scene: Scene, tuning: Tuning) -> Maps:
    """The gain under the ceiling, raised after a cut, and then held to the peak and to the highest in each cell."""
    ceiling = (tuning.ceiling * (1 + scene.motion / tuning.masking_motion) / scene.level_cost) ** 0.5
    raised = _soft_minimum(tuning.level * gain, ceiling) * opening_factor(scene, tuning)
    return _soft_minimum(_soft_minimum(raised, (tuning.peak / scene.level_cost) ** 0.5), highest)


def _soft_minimum(gain: Maps, limit: Maps) -> Maps:
    """A gain over its limit still has a gradient."""
    excess = (gain / limit) ** 2
    return gain * (1 + (excess * excess) ** 2) ** -0.125


def _cell_means(maps: Maps) -> Maps:
    rows = maps[..., ::CELL, :] + maps[..., 1::CELL, :] + maps[..., 2::CELL, :] + maps[..., 3::CELL, :]
    return (rows[..., ::CELL] + rows[..., 1::CELL] + rows[..., 2::CELL] + rows[..., 3::CELL]) / CELL**2


def _means_of_four(maps: Maps) -> Maps:
    rows = maps[..., 1:, :] + maps[..., :-1, :]
    return (rows[..., 1:] + rows[..., :-1]) / 4


def _corner_means(xp: ModuleType, cells: Maps) -> Maps:
    """[..., n + 1, n + 1]: of the four cells around each corner."""
    rows = xp.concatenate([cells[..., :1, :], cells, cells[..., -1:, :]], -2)
    return _means_of_four(xp.concatenate([rows[..., :1], rows, rows[..., -1:]], -1))


def _around(xp: ModuleType, cells: Maps) -> Maps:
    return _means_of_four(_corner_means(xp, cells))
