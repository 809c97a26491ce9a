"""Everything that decides what a training run learns, and the presets."""

import json
import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from flowmark.errors import InputError
from flowmark.format.carriers import GRID
from flowmark.format.payload import WORD_BITS
from flowmark.model.config import COMPACT, PAPER, PAPER_SMALL, ModelConfig, Tuning, checked_settings
from flowmark.schemes import scheme_of
from flowmark.training.clips import CLIP_FRAMES

# Stored only when changed. A run is known by a hash of its settings, so older runs would otherwise begin again.
_UNSTATED = {
    "dark_mask": True,
    "jnd": True,
    "mask_predictor": True,
    "mask_decoder": True,
    "distortions": True,
    "autoencoder": None,
    "autoencoder_share": 0.0,
    "word_bits": WORD_BITS,
    "norm_groups": 8,
    "clips_per_pass": None,
    "embedder_rate_share": 1.0,
    "first_pixel_weight": None,
    "quick_codecs": True,
    "unmarked_mask": 0.0,
    "warm_start_accuracy": None,
    "warm_start_ramp": 1,
    "sees_scene": False,
    "tuning": asdict(Tuning()),
    "trace": 0.0,
    "bitrate": 0.0,
    "platform_share": 0.0,
    "tunes_mask": False,
    "coded_frames": CLIP_FRAMES,
    "short_sides": (420, 1200),
    "true_size_share": 0.0,
    "drawn_share": 0.0,
}
_QUICK_PRESETS = {"h264": "medium", "h265": "superfast", "vp9": "8", "av1": "11"}
_REAL_PRESETS = {"h264": "medium", "h265": "medium", "vp9": "2", "av1": "8"}


@dataclass(frozen=True)
class Objective:
    """The weight of each loss. The defaults are section 4.1's."""

    mask_ratio: float = 25.0
    pixel: float = 1.0
    lpips: float = 0.3
    total_variation: float = 2.0
    temporal_change: float = 0.5
    adversarial: float = 0.5
    bits: float = 20.0
    mask: float = 0.5
    gradient_penalty: float = 10.0
    coverage: float = 0.5
    """Rho of equation 1."""
    margin: float = 0.0
    """Rewards a keyed model's signal-to-noise ratio, which is far less noisy to learn from than the bits."""
    smooth_excess: float = 0.0
    """Penalises what a keyed model asks for beyond the limiter's grant, where it would otherwise stop learning."""
    trace: float = 0.0
    """Rewards a keyed model's gain in quiet areas, where the trace layer reads best."""
    bitrate: float = 0.0
    """Penalises what a keyed model's mark would add to a clip's size, which is most in calm ones."""
    target_psnr: float | None = None
    """If set, the pixel weight is steered so that the mark keeps this PSNR over the corpus."""
    costly_every: int = 1
    """LPIPS and the discriminator run on every n-th step..."""
    costly_side: int = GRID
    costly_frames: int | None = None
    """...on a square of this side from this many frames of each pass."""
    unmarked_mask: float = 0.0
    """Equation 9 on an unmarked frame of each clip. Without it, the mask decoder guesses the mask from the picture."""
    warm_start_accuracy: float | None = None
    """If set, the picture losses wait for this bit accuracy, since they wipe out a mark that cannot be read yet..."""
    warm_start_ramp: int = 1
    """...and then rise to their weights over this many steps."""

    def __post_init__(self) -> None:
        for name in ("costly_every", "warm_start_ramp"):
            if getattr(self, name) < 1:
                raise InputError(f"The objective's {name} must be at least 1, not {getattr(self, name)}.")
        if self.warm_start_accuracy is not None and not 0.5 < self.warm_start_accuracy < 1:
            raise InputError(f"warm_start_accuracy must be between 0.5 and 1, not {self.warm_start_accuracy}.")


@dataclass(frozen=True)
class Stage:
    number: int
    steps: int
    learning_rate: float
    batch_size: int = 6
    frames: int = 16
    """Frames of each sample that a step trains on."""
    clips_per_pass: int | None = None
    """A step adds up the gradients of so many clips at a time: the same step, in less memory."""
    embedder_rate_share: float = 1.0
    """The embedder's share of the rate. Codecs answer it hundreds of steps late, so a quick one overshoots."""
    first_pixel_weight: float | None = None
    """In place of the last stage's. Steering is too slow for the jump in the bit loss that codecs bring."""
    warmup_steps: int = 0
    noise_delay: int = 0
    noise_ramp: int = 1
    pose_share: float = 1.0
    """The share of samples with stage 2's distortions that are also flipped, cropped or turned."""
    min_crop_area: float = 0.7
    max_degrees: float = 0.0
    rehearsal_share: float = 0.25
    """In stage 3, the share of samples that skip the codec and rehearse stage 2, so that it is not forgotten."""
    stacked_share: float = 0.0
    """In stage 3, the share of samples that get stage 2's distortions on top of the codec."""
    platform_share: float = 0.0
    """In stage 3, the share of clips that get a first encode and are scaled down, before their codec."""
    tunes_mask: bool = False
    """Whether the mask predictor goes on learning after stage 1."""
    grey_share: float = 0.0
    """The share of distorted samples that also lose their colour, so that the decoder can read luma alone."""
    codecs: tuple[tuple[str, float, float, float], ...] = (
        ("vp9", 1, 28, 40),
        ("h264", 1, 30, 40),
        ("h265", 1, 32, 40),
        ("av1", 1, 28, 40),
    )
    """Name, relative frequency, and the range of CRF."""
    quick_codecs: bool = True
    """Whether codecs run at quick presets, or at those that platforms use."""
    stall_steps: int = 10_000
    """Accuracy at chance for this many steps stops the run."""
    reuse: int = 1
    snapshot_every: int = 50
    max_staleness: int = 400
    log_every: int = 50
    checkpoint_every: int = 2000
    distortions: bool = True
    """Without them, stages 2 and 3 train on clean frames."""
    autoencoder: str | None = None
    autoencoder_share: float = 0.0
    """The share of samples that this autoencoder, a name on Hugging Face or a folder, reconstructs."""

    def __post_init__(self) -> None:
        counts = ("steps", "batch_size", "frames", "clips_per_pass", "noise_ramp", "reuse", "stall_steps")
        rates = ("learning_rate", "embedder_rate_share", "first_pixel_weight")
        for name in (*counts, *rates, "snapshot_every", "log_every", "checkpoint_every"):
            if getattr(self, name) is not None and getattr(self, name) <= 0:
                raise InputError(f"Stage {self.number}'s {name} must be above 0, not {getattr(self, name)}.")
        if unknown := {name for name, *_ in self.codecs} - _REAL_PRESETS.keys():
            raise InputError(
                f"Stage {self.number}'s codecs must be among {', '.join(_REAL_PRESETS)}, not {min(unknown)}."
            )
        if self.max_staleness < self.snapshot_every:
            raise InputError(f"Stage {self.number}'s max_staleness must be at least its snapshot_every.")
        if not (0 < self.autoencoder_share <= 1 if self.autoencoder else self.autoencoder_share == 0):
            raise InputError(
                f"Stage {self.number}'s autoencoder_share is {self.autoencoder_share}; it must be above 0 and at most "
                "1 with an autoencoder, and 0 without one."
            )

    @property
    def uses_codecs(self) -> bool:
        return self.number >= 3 and self.distortions

    @property
    def uses_dark_mask(self) -> bool:
        return self.number > 1

    @property
    def trains_mask_predictor(self) -> bool:
        return self.number == 1 or self.tunes_mask

    def codec_preset(self, codec: str) -> str:
        return (_QUICK_PRESETS if self.quick_codecs else _REAL_PRESETS)[codec]

    def severity(self, step: int) -> float:
        """0 in stage 1 and until the delay has passed, then rising to 1."""
        if self.number == 1 or not self.distortions:
            return 0.0
        return min(max((step - self.noise_delay) / self.noise_ramp, 0.0), 1.0)

    def rate(self, step: int) -> float:
        """The cosine schedule, after a linear warm-up."""
        warmth = min((step + 1) / (self.warmup_steps + 1), 1.0)
        return self.learning_rate * warmth * (1 + math.cos(math.pi * step / self.steps)) / 2


@dataclass(frozen=True)
class Recipe:
    name: str
    model: ModelConfig
    objective: Objective
    stages: tuple[Stage, ...]
    window: int = GRID
    """The side of a training picture. Below 256 it is a part of the frame, and codecs work on its native pixels."""
    seed: int = 0
    word_bits: int = WORD_BITS
    """A keyed model can train on a word of another length, dealt over the same carriers. Its marks still have 112."""
    coded_frames: int = CLIP_FRAMES
    """The length of the clips that stage 3 gives to codecs."""
    short_sides: tuple[int, int] = (420, 1200)
    """A window is cut as if from a frame whose short side is in this range..."""
    true_size_share: float = 0.0
    """...except in this share of video samples, which keep their frame's own size."""
    drawn_share: float = 0.0
    """The share of samples that are drawn slides, editors and cartoons in place of the corpus's."""

    def __post_init__(self) -> None:
        if [stage.number for stage in self.stages] not in ([1, 2, 3], [1, 2, 3, 4]):
            raise InputError("A recipe needs stages 1, 2 and 3, and optionally 4, in that order.")
        if not 2 <= self.coded_frames <= CLIP_FRAMES:
            raise InputError(f"coded_frames must be from 2 to {CLIP_FRAMES}, not {self.coded_frames}.")
        windows, lengths = scheme_of(self.model).windows, scheme_of(self.model).word_lengths
        if self.window not in windows:
            raise InputError(f"This model's window must be one of {windows}, not {self.window}.")
        if self.word_bits not in lengths:
            raise InputError(
                f"This model's word_bits must be from {lengths[0]} to {lengths[-1]}, not {self.word_bits}."
            )

    def finetuned(self) -> "Recipe":
        """For going on from this recipe's model: a short, gentle stage 3, at full severity from its first step."""
        if self.name == "finetune":
            return self
        third = self._continued(most_steps=2000, rate_share=0.1)
        return replace(self, name="finetune", stages=(*self.stages[:2], third))

    def against(self, autoencoder: str) -> "Recipe":
        """With section 4.3's fine-tuning as stage 4: stage 3 goes on gently, and some samples are reconstructed."""
        fourth = self._continued(most_steps=5000, rate_share=0.25)
        fourth = replace(fourth, number=4, autoencoder=autoencoder, autoencoder_share=0.125)
        return replace(self, stages=(*self.stages[:3], fourth))

    def _continued(self, most_steps: int, rate_share: float) -> Stage:
        third = self.stages[2]
        steps, rate = min(third.steps, most_steps), third.learning_rate * rate_share
        return replace(third, steps=steps, learning_rate=rate, noise_delay=-1, noise_ramp=1)

    def to_dict(self) -> dict[str, Any]:
        stated = asdict(self, dict_factory=lambda pairs: dict(pair for pair in pairs if pair not in _UNSTATED.items()))
        return json.loads(json.dumps(stated))

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Recipe":
        stages = [Stage(**checked_settings(Stage, stage)) for stage in values["stages"]]
        parts: dict[str, Any] = {
            "model": ModelConfig.from_dict(values["model"]),
            "objective": Objective(**checked_settings(Objective, values["objective"])),
            "stages": tuple(replace(stage, codecs=tuple(map(tuple, stage.codecs))) for stage in stages),  # type: ignore[arg-type]
        }
        return cls(**checked_settings(cls, values) | parts)


def _paper() -> Recipe:
    objective = Objective(unmarked_mask=0.25, warm_start_accuracy=0.9, warm_start_ramp=10_000)
    first = Stage(1, 100_000, 1e-4, clips_per_pass=1, quick_codecs=False)
    second = replace(first, number=2, steps=200_000, learning_rate=5e-5, noise_delay=5000, noise_ramp=20_000)
    third = replace(second, number=3, learning_rate=2e-5, noise_delay=3000)
    return Recipe("paper", PAPER, objective, (first, replace(second, grey_share=0.5), third))


def _paper_small() -> Recipe:
    paper = _paper()
    objective = replace(
        paper.objective, warm_start_ramp=200, target_psnr=36.0, costly_every=16, costly_side=64, costly_frames=1
    )
    small: dict[str, Any] = {"batch_size": 3, "frames": 2, "warmup_steps": 20, "pose_share": 0.1, "stall_steps": 500}
    small |= {"noise_delay": 50, "noise_ramp": 400, "checkpoint_every": 500, "clips_per_pass": None}
    first, second, third = (replace(stage, **small) for stage in paper.stages)
    third = replace(third, embedder_rate_share=0.01, first_pixel_weight=8e3, noise_delay=0, noise_ramp=100)
    stages = (
        replace(first, steps=2500, learning_rate=2e-3, reuse=6),
        replace(second, steps=2000, learning_rate=1e-3, reuse=6),
        replace(third, steps=700, learning_rate=4e-4, reuse=8),
    )
    return Recipe("paper-small", PAPER_SMALL, objective, stages)


def _compact() -> Recipe:
    objective = Objective(
        mask_ratio=0.5,
        pixel=1.4e4,
        temporal_change=300.0,
        adversarial=0.05,
        bits=0.5,
        mask=0.0,
        coverage=0.95,
        margin=1.0,
        smooth_excess=0.03,
        trace=0.08,
        bitrate=0.45,
        target_psnr=51.5,
        costly_every=32,
        costly_side=64,
        costly_frames=2,
    )
    first = Stage(
        1,
        300,
        3e-3,
        batch_size=8,
        frames=2,
        warmup_steps=30,
        pose_share=0.3,
        min_crop_area=0.45,
        max_degrees=10,
        rehearsal_share=0.1,
        stacked_share=0.1,
        grey_share=0.04,
        codecs=(("h264", 14, 20, 44), ("h265", 3, 24, 44), ("vp9", 1, 32, 56), ("av1", 0.5, 32, 56)),
        platform_share=0.3,
        tunes_mask=True,
        stall_steps=300,
        reuse=4,
        snapshot_every=100,
        max_staleness=1500,
        log_every=100,
        checkpoint_every=1000,
    )
    second = replace(first, number=2, steps=300, learning_rate=2.5e-3, noise_delay=20, noise_ramp=100)
    third = replace(first, number=3, steps=15_000, learning_rate=8e-4, noise_delay=-1, noise_ramp=1)
    # The mark is so faint in a sample that the decoder learns its noise by heart if it comes up more often.
    third = replace(third, reuse=3, embedder_rate_share=2.0)
    data: dict[str, Any] = {"coded_frames": 3, "short_sides": (300, 1200), "true_size_share": 0.5, "drawn_share": 0.06}
    return Recipe("compact", COMPACT, objective, (first, second, third), window=GRID // 2, **data)


def _smoke() -> Recipe:
    compact = _compact()
    brief: dict[str, Any] = {"steps": 6, "batch_size": 2, "warmup_steps": 1, "noise_delay": 1, "noise_ramp": 2}
    often: dict[str, Any] = {"reuse": 2, "snapshot_every": 2, "log_every": 2, "checkpoint_every": 3}
    stages = tuple(replace(stage, learning_rate=3e-4, **brief, **often) for stage in compact.stages)
    return replace(compact, name="smoke", objective=replace(compact.objective, costly_every=3), stages=stages)


PRESETS = {
    "compact": _compact,
    "finetune": lambda: _compact().finetuned(),
    "paper": _paper,
    "paper-small": _paper_small,
    "smoke": _smoke,
}


def load_recipe(name_or_path: str | Path) -> Recipe:
    """A preset by name, or a recipe from a JSON file."""
    if name_or_path in PRESETS:
        return PRESETS[str(name_or_path)]()
    try:
        return Recipe.from_dict(json.loads(Path(name_or_path).read_bytes()))
    except OSError as error:
        raise InputError(f"{name_or_path} is neither a preset ({', '.join(PRESETS)}) nor a readable file.") from error
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{name_or_path} is not a valid recipe: {error}") from error
