"""The sizes and fixed settings of a model. No torch here: marking and reading only need these numbers."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from flowmark.errors import InputError
from flowmark.format.carriers import INDEX_CHIPS, RADII
from flowmark.format.frame_index import INDEX_BITS
from flowmark.format.payload import WORD_BITS

POLARITY = (1, -1, -1)
"""The pattern's sign in Y, Cb and Cr. Brighter and greener moves R, G and B least for a level in each plane."""
SPECTRUM_KNOTS = (0.06, 0.08, 0.11, 0.14, 0.2, 0.27)
"""Frequencies, in cycles per grid sample, at which a spectrum gives the amplitude."""


@dataclass(frozen=True)
class Tuning:
    """What stands between a keyed model's networks and the picture. Energies are mean squared RGB levels.

    The defaults are for model folders of format 1, which store none and go on making marks of format 1.
    """

    level: float = 1.5
    """A factor on the embedder's gain."""
    least_gain: float = 0.2
    """The lowest RMS of that gain over a picture."""
    still_level: float = 1.2
    """A further factor for a still, which has one frame to be read from."""
    opening_gain: float = 0.0
    """What the first frame of a shot gets on top. Encoders put a keyframe there, and the eye has not yet settled..."""
    opening_decay: float = 0.15
    """...and the share of that which is left after each frame."""
    trace_share: float = 0.0
    """Of the energy that stays from frame to frame."""
    index_level: float = 0.5
    """A factor on the index at 720p..."""
    index_growth: float = 1.27
    """...and another for each halving of the pixels, since codecs erase a small picture's index sooner."""
    index_tilt: float = 0.75
    """For each halving below 720p, its amplitudes fall by this further power of the frequency."""
    calm_index: float = 0.4
    """The share of it left in a still picture above 720p, where it reads easily and is most of what changes."""
    smooth_energy: float = 0.26
    """The most that a smooth block of a 720p picture may get..."""
    smooth_growth: float = 1.32
    """...and a factor for each halving of the pixels, down to one: large blotches show sooner."""
    smooth_variance: float = 6.0
    """Of the luma, up to which a block is smooth..."""
    texture_worth: float = 3.0
    shading_worth: float = 0.05
    """...counting the variance within cells, and that between them, at no more than these."""
    ceiling: float = 1.1
    """The most that any block of a calm picture may get..."""
    masking_motion: float = 2.5
    """...and the motion that doubles it."""
    peak: float = 5.0
    """The most that any block ever gets. Above it, green and magenta show in hair on a paused frame."""
    usual_margin: float = 6.0
    adaptation: float = 0.35
    """A shot whose bits read at another margin than the usual one is scaled by this power of their ratio..."""
    adaptation_range: tuple[float, float] = (0.85, 1.3)
    cancellation: float = 0.5
    """...and this share of the picture's own push on each bit is cancelled."""

    def __post_init__(self) -> None:
        for name in (
            "level",
            "least_gain",
            "still_level",
            "smooth_energy",
            "smooth_variance",
            "ceiling",
            "peak",
            "masking_motion",
        ):
            if not getattr(self, name) > 0:
                raise InputError(f"The tuning's {name} must be above 0, not {getattr(self, name)}.")
        for name in ("opening_decay", "trace_share"):
            if not 0 <= getattr(self, name) < 1:
                raise InputError(f"The tuning's {name} must be at least 0 and under 1, not {getattr(self, name)}.")


@dataclass(frozen=True)
class ModelConfig:
    keyed: bool
    """Whether messages ride on the keyed basis, or on the paper's learned message and read-out layers."""
    reduction: int
    """The networks work on pixel-unshuffled pictures, this many times smaller."""
    mask_width: int
    encoder_widths: tuple[int, ...]
    mask_decoder_widths: tuple[int, ...]
    decoder_widths: tuple[int, ...]
    stem_width: int
    discriminator_width: int
    depth: int
    norm: bool
    strength: float
    """Mu of equation 3."""
    index_share: float = 0.25
    """The share of the pattern's energy that carries the frame index."""
    word_spectrum: tuple[float, ...] = (0.85, 1.0, 1.0, 0.85, 0.35, 0.12)
    index_spectrum: tuple[float, ...] = (1.0, 1.0, 1.0, 0.75, 0.15, 0.1)
    """Lower than the word's: of a change between frames, codecs keep only the coarsest part."""
    dark_mask: bool = True
    jnd: bool = True
    """Without it, every place has the same tolerance."""
    mask_predictor: bool = True
    mask_decoder: bool = True
    """Without either network, its mask is on everywhere. Its weights stay, so that checkpoints fit both ways."""
    norm_groups: int = 8
    sees_scene: bool = False
    """Whether the embedder is told the picture's size and motion."""
    tuning: Tuning = Tuning()

    @property
    def groups(self) -> int:
        return self.norm_groups if self.norm else 0

    @property
    def index_chips(self) -> int:
        return INDEX_CHIPS if self.keyed else INDEX_BITS

    @property
    def message_length(self) -> int:
        return WORD_BITS + self.index_chips

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "ModelConfig":
        settings = checked_settings(cls, values)
        settings["tuning"] = Tuning(**checked_settings(Tuning, settings.get("tuning", {})))
        return cls(**settings)


def amplitudes(spectrum: tuple[float, ...], radii: np.ndarray = RADII) -> np.ndarray:
    """The amplitude at each of `radii`, by default the carriers', over which its mean square is 1."""
    on_carriers = np.interp(RADII, SPECTRUM_KNOTS, spectrum)
    return (np.interp(radii, SPECTRUM_KNOTS, spectrum) / np.sqrt(np.mean(on_carriers**2))).astype(np.float32)


def checked_settings(kind: Any, values: dict[str, Any]) -> dict[str, Any]:
    """JSON's values as arguments for the dataclass `kind`."""
    known = [field.name for field in fields(kind)]
    if unknown := sorted(set(values) - set(known)):
        raise InputError(f"Unknown setting {unknown[0]!r}; a {kind.__name__} has {', '.join(known)}.")
    return {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}


PAPER = ModelConfig(
    keyed=False,
    reduction=1,
    mask_width=64,
    encoder_widths=(64, 128, 256, 512, 1024),
    mask_decoder_widths=(32, 64, 64, 64),
    decoder_widths=(64, 128, 256, 512, 1024),
    stem_width=64,
    discriminator_width=64,
    depth=2,
    norm=True,
    strength=1.0,
)
PAPER_SMALL = ModelConfig(
    keyed=False,
    reduction=4,
    mask_width=8,
    encoder_widths=(16, 32),
    mask_decoder_widths=(16, 16, 16),
    decoder_widths=(16, 32),
    stem_width=32,
    discriminator_width=8,
    depth=1,
    norm=True,
    strength=1.0,
    norm_groups=1,
)
COMPACT = ModelConfig(
    keyed=True,
    reduction=4,
    mask_width=8,
    encoder_widths=(16, 24, 32),
    mask_decoder_widths=(8, 8),
    decoder_widths=(32, 48, 64),
    stem_width=64,
    discriminator_width=8,
    depth=1,
    norm=False,
    strength=0.025,
    dark_mask=False,
    jnd=False,
    mask_decoder=False,
    sees_scene=True,
    tuning=Tuning(level=1.38, opening_gain=1.7, trace_share=0.26, smooth_energy=0.21),
)
