"""One stage of training, a step at a time. It knows nothing of Ray, shards or MLflow."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from flowmark.errors import TrainingError
from flowmark.model.autoencoder import Autoencoder
from flowmark.model.colour import to_rgb
from flowmark.model.discriminator import Discriminator
from flowmark.model.export import save_model
from flowmark.model.folder import WEIGHTS
from flowmark.model.lpips import load_lpips
from flowmark.training import checkpoint, losses, validation
from flowmark.training.channel import Route, draw_route
from flowmark.training.marking import Batch, split, to_tensors
from flowmark.training.networks import Networks, Pass
from flowmark.training.recipe import Recipe
from flowmark.training.samples import Sample
from flowmark.training.transcoding import SNAPSHOT_STEP

_CHANCE = 0.52
_PICTURE_LOSSES = {"pixel", "lpips", "total_variation", "temporal_change", "adversarial"}
_PIXEL_WEIGHT_RATE = 0.01


def _adamw(*parts: tuple[nn.Module, float]) -> torch.optim.Optimizer:
    groups = [{"params": module.parameters(), "rate_share": share} for module, share in parts]
    return torch.optim.AdamW(groups, betas=(0.9, 0.98), fused=True)


class _Critic(nn.Module):
    """Equation 6 as one forward pass, which is what data-parallel wrappers expect."""

    def __init__(self, discriminator: Discriminator, penalty_weight: float) -> None:
        super().__init__()
        self.discriminator, self.penalty_weight = discriminator, penalty_weight

    def forward(self, real: Tensor, fake: Tensor) -> Tensor:
        return losses.discriminator_loss(self.discriminator, real, fake, self.penalty_weight)


class Trainer:
    """`previous` is a checkpoint or a model folder with the first weights. `wrap` makes a module data-parallel."""

    def __init__(
        self,
        recipe: Recipe,
        stage_number: int,
        device: torch.device | str = "cpu",
        previous: Path | None = None,
        wrap: Callable[[nn.Module], nn.Module] | None = None,
        rank: int = 0,
    ) -> None:
        self.recipe, self.stage = recipe, recipe.stages[stage_number - 1]
        self._device, self._rank = device, rank
        torch.manual_seed(recipe.seed)
        self.networks = Networks(recipe.model).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.networks.embedder.mask_predictor.requires_grad_(self.stage.trains_mask_predictor)
        self._discriminator = Discriminator(recipe.model.discriminator_width).to(device)
        self._modules: dict[str, nn.Module] = {"networks": self.networks, "discriminator": self._discriminator}
        self._optimisers = {
            "networks": _adamw((self.networks.embedder, self.stage.embedder_rate_share), (self.networks.decoder, 1)),
            "discriminator": _adamw((self._discriminator, 1)),
        }
        self._progress = checkpoint.Progress(recipe.objective.pixel)
        if previous is None and recipe.objective.warm_start_accuracy is not None:
            self._progress.picture_share = 0.0
        if previous is not None and (previous / WEIGHTS).is_file():
            checkpoint.fill(self.networks, safetensors.torch.load_file(previous / WEIGHTS), previous)
        elif previous is not None:
            earlier = checkpoint.load(previous, self._modules, {})
            self._progress = checkpoint.Progress(earlier.pixel_weight, picture_share=earlier.picture_share)
        self._progress.pixel_weight = self.stage.first_pixel_weight or self._progress.pixel_weight
        self._autoencoder = Autoencoder(self.stage.autoencoder).to(device) if self.stage.autoencoder else None
        critic = _Critic(self._discriminator, recipe.objective.gradient_penalty)
        self._forward: nn.Module = wrap(self.networks) if wrap else self.networks
        self._critic: nn.Module = wrap(critic) if wrap else critic

    @property
    def steps_done(self) -> int:
        return self._progress.steps

    def step(self, samples: Sample) -> dict[str, float]:
        stage, step = self.stage, self.steps_done
        # Seeded by the step, so that a resumed run draws what the interrupted one would have.
        rng = np.random.default_rng([self.recipe.seed, stage.number, step, self._rank])
        torch.manual_seed(rng.integers(2**62))
        batch = to_tensors(samples, self._device)
        routes = [draw_route(stage, step, rng, self._autoencoder) for _ in batch["frames"]]
        for optimiser in self._optimisers.values():
            optimiser.zero_grad()
        metrics: dict[str, float] = defaultdict(float)
        done = 0
        for part in split(batch, stage.clips_per_pass):
            first, done = done, done + len(part["frames"])
            share = (done - first) / len(routes)
            with self._accumulating(is_last=done == len(routes)):
                for name, value in self._add_gradients(part, routes[first:done], rng, share).items():
                    metrics[name] += share * value.item()
        self._descend("networks", metrics)
        if "loss/discriminator" in metrics:
            self._descend("discriminator", metrics)
        metrics = {
            **metrics,
            "psnr": -10 * math.log10(metrics["loss/pixel"] + 1e-12),
            "learning_rate": stage.rate(step),
            "severity": stage.severity(step),
            "pixel_weight": self._progress.pixel_weight,
            "picture_share": self._progress.picture_share,
        }
        self._advance(metrics)
        return metrics

    def _accumulating(self, *, is_last: bool) -> ExitStack:
        """Data-parallel trainers exchange their gradients once, after a step's last pass."""
        stack = ExitStack()
        for module in (self._forward, self._critic):
            if isinstance(module, nn.parallel.DistributedDataParallel) and not is_last:
                stack.enter_context(module.no_sync())
        return stack

    def _add_gradients(self, batch: Batch, routes: list[Route], rng: np.random.Generator, share: float) -> Batch:
        """One pass, forwards and backwards, over this share of a step's clips. Returns its figures."""
        objective, progress = self.recipe.objective, self._progress
        result: Pass = self._forward(batch, routes, rng, self.stage.uses_dark_mask, objective.unmarked_mask > 0)
        terms = self.networks.cheap_losses(result, batch, objective.coverage)
        crops = self._costly_crops(batch, result) if (self.steps_done + 1) % objective.costly_every == 0 else None
        if crops:
            terms |= self._costly_losses(*crops)
        weights = {name: getattr(objective, name) for name in terms} | {"pixel": progress.pixel_weight}
        weights |= {name: weights[name] * progress.picture_share for name in _PICTURE_LOSSES & terms.keys()}
        terms["total"] = torch.stack([weights[name] * term for name, term in terms.items()]).sum()
        (share * terms["total"]).backward()
        if crops and objective.adversarial:
            terms["discriminator"] = self._critic(*crops)
            (share * terms["discriminator"]).backward()
        figures = {f"loss/{name}": term for name, term in terms.items()}
        return figures | {"bit_accuracy": result.accuracy, "mask_coverage": result.embedding.mask.mean()}

    @cached_property
    def _lpips(self) -> nn.Module:
        return load_lpips().to(self._device)

    def _costly_crops(self, batch: Batch, result: Pass) -> tuple[Tensor, Tensor]:
        side, count = self.recipe.objective.costly_side, self.recipe.objective.costly_frames
        original, marked = (
            to_rgb(clips.transpose(0, 1).flatten(0, 1)[:count, :, :side, :side])
            for clips in (batch["frames"], batch["frames"] + result.change)
        )
        return original, marked

    def _costly_losses(self, original: Tensor, marked: Tensor) -> dict[str, Tensor]:
        terms = {}
        if self.recipe.objective.lpips:
            terms["lpips"] = self._lpips(marked, original).mean()
        if self.recipe.objective.adversarial:
            frozen = {name: weight.detach() for name, weight in self._discriminator.named_parameters()}
            terms["adversarial"] = losses.adversarial_loss(
                lambda rgb: torch.func.functional_call(self._discriminator, frozen, rgb), marked
            )
        return terms

    def _descend(self, name: str, metrics: dict[str, float]) -> None:
        optimiser = self._optimisers[name]
        norm = nn.utils.clip_grad_norm_(self._modules[name].parameters(), 1.0)
        culprits = [term for term, value in metrics.items() if term.startswith("loss/") and not math.isfinite(value)]
        if culprits or not norm.isfinite():
            raise TrainingError(
                f"Stage {self.stage.number}, step {self.steps_done}: {', '.join(culprits) or 'the gradient'} is not "
                f"finite. The last checkpoint is sound; lower the learning_rate (now {self.stage.learning_rate})."
            )
        for group in optimiser.param_groups:
            group["lr"] = group["rate_share"] * self.stage.rate(self.steps_done)
        optimiser.step()

    def _advance(self, metrics: dict[str, float]) -> None:
        progress, objective = self._progress, self.recipe.objective
        progress.steps += 1
        if objective.target_psnr is not None and progress.picture_share == 1:
            excess = min(10 ** ((objective.target_psnr - metrics["psnr"]) / 10) - 1, 2)
            progress.pixel_weight = max(progress.pixel_weight * math.exp(_PIXEL_WEIGHT_RATE * excess), 1.0)
        progress.accuracy += (metrics["bit_accuracy"] - progress.accuracy) * max(1 / progress.steps, 0.02)
        if progress.picture_share > 0 or progress.accuracy >= (objective.warm_start_accuracy or 0):
            progress.picture_share = min(progress.picture_share + 1 / objective.warm_start_ramp, 1.0)
        progress.steps_at_chance = progress.steps_at_chance + 1 if progress.accuracy < _CHANCE else 0
        if progress.steps_at_chance >= self.stage.stall_steps:
            raise TrainingError(
                f"Stage {self.stage.number}: bit accuracy has been at chance ({progress.accuracy:.2f}) for "
                f"{progress.steps_at_chance} steps. Raise the model's strength or the weight of the bit loss, lower "
                "the picture losses, or lengthen noise_delay and noise_ramp."
            )

    def snapshot(self) -> bytes:
        """The embedder, for `Transcoder.load_snapshot`."""
        tensors = checkpoint.portable(self.networks.embedder.state_dict())
        return safetensors.torch.save(tensors | {SNAPSHOT_STEP: torch.tensor(self.steps_done)})

    def save(self, folder: Path) -> None:
        checkpoint.save(folder, self.recipe, self._modules, self._optimisers, self._progress)

    def restore(self, folder: Path) -> None:
        self._progress = checkpoint.load(folder, self._modules, self._optimisers)

    def export(self, folder: Path) -> None:
        """Write the model that `embed` and `detect` use."""
        save_model(folder, self.networks.embedder, self.networks.decoder, self.recipe.to_dict())

    def validate(self, batches: Iterable[Sample]) -> dict[str, float]:
        parts = (part for each in batches for part in split(to_tensors(each, self._device), self.stage.clips_per_pass))
        return validation.validate(self.networks, self.stage, parts)

    def pictures(self, samples: Sample) -> dict[str, np.ndarray]:
        """The first frame of each sample, side by side."""
        clips = split(to_tensors(samples, self._device), 1)
        columns = [validation.pictures(self.networks, self.stage, clip) for clip in clips]
        return {name: np.hstack([column[name] for column in columns]) for name in columns[0]}
