"""Short trainings in one process, all on the same samples, and measured on the same held-out ones."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean

import numpy as np

from flowmark.evaluation.studies import plots
from flowmark.evaluation.studies.study import Figures, Setup, StudyResult, progress
from flowmark.storage.scratch import scratch_folder
from flowmark.training.clips import first_clips
from flowmark.training.recipe import Recipe, Stage, load_recipe
from flowmark.training.replay import replay, stack
from flowmark.training.samples import Sample, native_clip, random_message, windows
from flowmark.training.switches import with_every_part
from flowmark.training.trainer import Trainer
from flowmark.training.transcoding import Transcoder

# At compact's own settings, so short a run would hardly call LPIPS, and its mask would stay on everywhere.
_COSTLY_EVERY, _FIRST_RATE, _MASK_RATIO_WEIGHT = 8, 8e-3, 5.0
_CODEC_REUSE = 16
_TRAINED_PER_MEASURED = 4
_MEASURED_TOGETHER = 4


def shortened(stage: Stage, steps: int) -> Stage:
    tenth = steps // 10
    return replace(
        stage,
        steps=steps,
        warmup_steps=min(stage.warmup_steps, tenth),
        noise_delay=-1,
        noise_ramp=min(stage.noise_ramp, 1 + tenth),
        reuse=_CODEC_REUSE if stage.uses_codecs else 1,
    )


def short_recipe(setup: Setup) -> Recipe:
    """`compact` with all the paper's parts, half of the budget's steps in stage 1 and a quarter in each other."""
    compact = with_every_part(load_recipe("compact"))
    (first, *later), quarter = compact.stages, max(setup.budget.steps // 4, 1)
    first = shortened(replace(first, learning_rate=_FIRST_RATE), setup.budget.steps - 2 * quarter)
    stages = (first, *(shortened(stage, quarter) for stage in later))
    objective = replace(compact.objective, costly_every=_COSTLY_EVERY, mask_ratio=_MASK_RATIO_WEIGHT)
    return replace(compact, stages=stages, objective=objective, seed=setup.seed)


class ShortRuns:
    """For variants of `recipe` with its window and number of frames."""

    def __init__(self, setup: Setup, recipe: Recipe) -> None:
        self._setup, self._recipe = setup, recipe

    def compare(self, variants: Sequence[tuple[Figures, Recipe]]) -> list[Figures]:
        """Train and measure each variant. The one that is the recipe itself is repeated with other seeds."""
        runs = [
            (case, replace(recipe, seed=recipe.seed + repeat))
            for case, recipe in variants
            for repeat in range(self._setup.budget.seeds if recipe == self._recipe else 1)
        ]
        return [
            case | {"seed": each.seed} | self._measure(self._train_all(each)) for case, each in progress(runs, "run")
        ]

    def train(self, recipe: Recipe, stage_number: int, previous: Path | None) -> Trainer:
        trainer = Trainer(recipe, stage_number, self._setup.model.device, previous)
        rng = np.random.default_rng([recipe.seed, stage_number])
        samples = self._transcoded(trainer, rng) if trainer.stage.uses_codecs else self._plain(recipe, rng)
        for batch in islice(replay(samples, trainer.stage, rng), trainer.stage.steps):
            trainer.step(batch)
        return trainer

    def _train_all(self, recipe: Recipe) -> Trainer:
        with scratch_folder() as folder:
            for stage in recipe.stages:
                trainer = self.train(recipe, stage.number, folder if stage.number > 1 else None)
                trainer.save(folder)
        return trainer

    def _plain(self, recipe: Recipe, rng: np.random.Generator) -> Iterator[Sample]:
        # Messages have a generator of their own, so that their length does not change which pictures are drawn.
        (messages,) = rng.spawn(1)
        while True:
            yield _sample(self._training_frames[rng.integers(len(self._training_frames))], recipe, messages)

    def _transcoded(self, trainer: Trainer, rng: np.random.Generator) -> Iterator[Sample]:
        """These cannot be shared between runs: the codec has to see each run's own mark."""
        transcoder, corpus = Transcoder(trainer.recipe, trainer.stage.number), self._setup.corpus
        while True:
            transcoder.load_snapshot(trainer.snapshot())
            yield transcoder(corpus[int(rng.integers(len(corpus)))], rng.spawn(1)[0])

    def _measure(self, trainer: Trainer) -> Figures:
        rng = np.random.default_rng(self._setup.seed)
        samples = [_sample(frames, trainer.recipe, rng) for frames in self._held_out_frames]
        starts = range(0, len(samples), _MEASURED_TOGETHER)
        figures = trainer.validate(stack(samples[start : start + _MEASURED_TOGETHER]) for start in starts)
        clean = figures.pop("bit_accuracy/clean")
        return {
            "psnr": figures["psnr"],
            "clean_accuracy": clean,
            "robust_accuracy": fmean(value for name, value in figures.items() if name.startswith("bit_accuracy/")),
            "mask_coverage": figures["mask_coverage"],
            "mask_accuracy": figures["mask_accuracy"],
        }

    @cached_property
    def _training_frames(self) -> list[np.ndarray]:
        return self._windows(self._setup.corpus, self._setup.budget.samples)

    @cached_property
    def _held_out_frames(self) -> list[np.ndarray]:
        count = -(-self._setup.budget.samples // _TRAINED_PER_MEASURED)
        return self._windows([first_clips(trial.path, 1)[0] for trial in self._setup.trials], count)

    def _windows(self, rows: Sequence[bytes], count: int) -> list[np.ndarray]:
        recipe, rng = self._recipe, np.random.default_rng(self._setup.seed)
        clips = (native_clip(row, recipe.stages[0].frames, recipe, rng) for row in islice(cycle(rows), count))
        return [windows(clip, recipe.window) for clip in clips]


def _sample(frames: np.ndarray, recipe: Recipe, rng: np.random.Generator) -> Sample:
    return {"frames": frames, **random_message(recipe, len(frames), rng)}


def sweep_result(rows: list[Figures], across: str, *also: str) -> StudyResult:
    """Figure 6's form: accuracies and PSNR against one setting."""
    figure, (accuracy, quality) = plots.panels(2)
    plots.lines(accuracy, rows, across, "clean_accuracy", "robust_accuracy", *also)
    plots.lines(quality, rows, across, "psnr")
    return StudyResult(rows, plots.drawn(figure))
