"""Experiments, mostly the paper's. Each is a module whose `run` takes a `Setup` and gives a `StudyResult`."""

from dataclasses import dataclass, fields

from flowmark.errors import InputError

TRAINING_STUDIES = ("ablation", "message-length", "mask-ratio")
STUDIES = ("strength", "occlusion", "efficiency", "secrets", *TRAINING_STUDIES, "attacks", "footage")
FOOTAGE_FRAMES = 240
"""The footage study's default, since it counts seconds."""
USUAL_AUTOENCODER = "stabilityai/sd-vae-ft-mse"


@dataclass(frozen=True)
class Budget:
    """How much a study measures and trains."""

    files: int = 6
    frames: int = 24
    steps: int = 120
    """Of each short run, over its three stages."""
    samples: int = 256
    """Clips and stills to train on. A quarter as many windows are measured."""
    seeds: int = 3
    """Runs of the unchanged recipe, whose spread is the noise."""
    tuning_steps: int = 0
    """Of stage 4, against the autoencoder."""

    def __post_init__(self) -> None:
        for name, value in ((field.name, getattr(self, field.name)) for field in fields(self)):
            least = {"steps": 3, "tuning_steps": 0}.get(name, 1)
            if value < least:
                raise InputError(f"--{name.replace('_', '-')} is {value}; it must be {least} or more.")
