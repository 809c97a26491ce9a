"""Where in a picture the mark is: its evidence, held against the pattern of a word that is already known."""

import cv2
import numpy as np

from flowmark.format.carriers import GRID

_CELLS = 32
_LEVELLING_SIDE = 31
_DECOY_SHIFTS = ((17, 29), (37, 11), (7, 45))
_SMOOTHING_CELLS = 1.1
_LEAST_AGREEMENT = 0.75
"""That a marked cell is expected to give. Were it let fall to 0, unmarked cells would be as likely on as off."""
_FAINTEST_SHARE = 0.7
"""Marked cells differ, with the picture and the gain. The mask looks for ones this faint beside the typical."""
_MOST_LOG_ODDS = 2.0
_COHESION, _ROUNDS = 4.0, 12


def decoded_mask(evidence: np.ndarray, pattern: np.ndarray) -> np.ndarray:
    """[256, 256]: the probability that each place of a straightened map carries `pattern`."""
    agreements = _agreements(evidence, pattern)
    typical = float(np.percentile(_smoothed(agreements), 75))
    expected = max(_FAINTEST_SHARE * typical, _LEAST_AGREEMENT)
    log_odds = (expected * (agreements - expected / 2)).clip(-_MOST_LOG_ODDS, _MOST_LOG_ODDS)
    # One cell says little, but marks are erased by the region. This is the mean field of an Ising model.
    belief = np.tanh(_smoothed(log_odds))
    for _ in range(_ROUNDS):
        belief = np.tanh((log_odds + _COHESION * _smoothed(belief)) / 2)
    return cv2.resize((belief + 1) / 2, (GRID, GRID))


def _agreements(evidence: np.ndarray, pattern: np.ndarray) -> np.ndarray:
    """Of each cell. The pattern out of place shows what chance gives, whatever the decoder's spectrum."""
    power = cv2.blur(evidence * evidence, (_LEVELLING_SIDE, _LEVELLING_SIDE))
    levelled = evidence / np.sqrt(power + 1e-3 * power.mean() + 1e-12)
    own, *decoys = (
        cv2.resize(levelled * np.roll(pattern, shift, (0, 1)), (_CELLS, _CELLS), interpolation=cv2.INTER_AREA)
        for shift in ((0, 0), *_DECOY_SHIFTS)
    )
    return own / (np.std(decoys) + np.float32(1e-12))


def _smoothed(cells: np.ndarray) -> np.ndarray:
    return cv2.GaussianBlur(cells, (0, 0), _SMOOTHING_CELLS)
