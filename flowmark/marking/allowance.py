"""How much mark a shot can hide and how much it needs, from its size and motion. The numbers are measured."""

from dataclasses import dataclass

import numpy as np

_LEAST_INDEX_GAIN = 0.28
_USUAL_PIXELS = 1280 * 720
# Motion is the mean change from frame to frame, in levels.
_MOTIONS = (0.0, 1.0, 2.6, 4.0, 6.0, 12.0)
_WORD_LEVELS = (1.78, 1.78, 1.78, 1.9, 2.1, 2.3)
_INDEX_LEVELS = (0.3, 0.75, 0.98, 1.03, 1.18, 1.45)
_CEILINGS = (0.5, 0.85, 0.86, 1.32, 2.3, 4.0)
_MASKINGS = (1.0, 1.0, 1.0, 1.3, 2.0, 2.0)


@dataclass(frozen=True)
class Allowance:
    word_level: float
    """A factor on the networks' gain."""
    index_level: float
    index_tilt: float
    least_index_gain: float
    """An encoder skips changes below some size wherever they are, so the index has a floor."""
    ceiling: float
    """The most that any block may change, in mean squared RGB levels. A calm picture can be studied."""
    masking: float
    """How many times more than in a still picture a given texture hides."""

    @classmethod
    def of_video(cls, pixels: int, motion: float) -> "Allowance":
        # In a small picture the pattern is finer in pixels, and codecs keep less of it.
        smallness = _USUAL_PIXELS / pixels
        # Only a large picture gets less for being still: there the mark reads easily, and costs most bitrate.
        motion = max(motion, float(np.interp(smallness, (0.7, 1, 4), (0, 2.6, 4))))
        word, index, ceiling, masking = (
            float(np.interp(motion, _MOTIONS, values)) for values in (_WORD_LEVELS, _INDEX_LEVELS, _CEILINGS, _MASKINGS)
        )
        # Below 540p even CRF 18 erases the usual index, so it is made stronger and coarser.
        tiny = float(np.interp(smallness, (1.8, 3), (0, 1)))
        return cls(
            word_level=word * (1 + 0.1 * tiny),
            index_level=index * (1 + 0.8 * tiny),
            index_tilt=1.5 * tiny,
            least_index_gain=_LEAST_INDEX_GAIN * float(np.clip(smallness**0.3, 0.8, 1.5)),
            ceiling=ceiling * (1 + 0.2 * tiny),
            masking=masking,
        )


STILL = Allowance(word_level=2.1, index_level=0, index_tilt=0, least_index_gain=0, ceiling=3.5, masking=1)
