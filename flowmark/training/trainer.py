"""One stage of training, a step at a time. It knows nothing of Ray, shards or MLflow."""

import math
from collections.abc import Callable, Iterable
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
from flowmark.training.channel import draw_route
from flowmark.training.marking import Batch, to_tensors
from flowmark.training.networks import Networks, Pass, cheap_losses
from flowmark.training.recipe import Recipe
from flowmark.training.samples import Sample
from flowmark.training.transcoding import SNAPSHOT_STEP

_CHANCE = 0.52
_PIXEL_WEIGHT_RATE = 0.01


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
        self._optimisers: dict[str, torch.optim.Optimizer] = {
            name: torch.optim.AdamW(module.parameters(), betas=(0.9, 0.98), fused=True)
            for name, module in self._modules.items()
        }
        self._progress = checkpoint.Progress(pixel_weight=recipe.objective.pixel)
        if previous is not None and (previous / WEIGHTS).is_file():
            checkpoint.fill(self.networks, safetensors.torch.load_file(previous / WEIGHTS), previous)
        elif previous is not None:
            self._progress.pixel_weight = checkpoint.load(previous, self._modules, {}).pixel_weight
        self._autoencoder = Autoencoder(self.stage.autoencoder).to(device) if self.stage.autoencoder else None
        critic = _Critic(self._discriminator, recipe.objective.gradient_penalty)
        self._forward: nn.Module = wrap(self.networks) if wrap else self.networks
        self._critic: nn.Module = wrap(critic) if wrap else critic

    @property
    def steps_done(self) -> int:
        return self._progress.steps

    def step(self, samples: Sample) -> dict[str, float]:
        stage, objective, step = self.stage, self.recipe.objective, self.steps_done
        # Seeded by the step, so that a resumed run draws what the interrupted one would have.
        rng = np.random.default_rng([self.recipe.seed, stage.number, step, self._rank])
        torch.manual_seed(rng.integers(2**62))
        batch = to_tensors(samples, self._device)
        routes = [draw_route(stage, step, rng, self._autoencoder) for _ in batch["frames"]]
        result: Pass = self._forward(batch, routes, rng, stage.uses_dark_mask)
        terms = cheap_losses(result, batch, objective.coverage, self.recipe.model.keyed)
        costly_crops = self._costly_crops(batch, result) if (step + 1) % objective.costly_every == 0 else None
        if costly_crops:
            terms |= self._costly_losses(*costly_crops)
        weights = {name: getattr(objective, name) for name in terms} | {"pixel": self._progress.pixel_weight}
        total = torch.stack([weights[name] * term for name, term in terms.items()]).sum()

        metrics = {f"loss/{name}": term.item() for name, term in (terms | {"total": total}).items()}
        self._descend("networks", total, metrics)
        if costly_crops and objective.adversarial:
            critic_loss = self._critic(*costly_crops)
            metrics["loss/discriminator"] = critic_loss.item()
            self._descend("discriminator", critic_loss, metrics)
        metrics |= {
            "bit_accuracy": result.accuracy.item(),
            "psnr": -10 * math.log10(metrics["loss/pixel"] + 1e-12),
            "mask_coverage": result.marked.embedding.mask.mean().item(),
            "learning_rate": stage.rate(step),
            "severity": stage.severity(step),
            "pixel_weight": self._progress.pixel_weight,
        }
        self._advance(metrics)
        return metrics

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

    def _descend(self, name: str, loss: Tensor, metrics: dict[str, float]) -> None:
        optimiser = self._optimisers[name]
        optimiser.zero_grad()
        loss.backward()
        norm = nn.utils.clip_grad_norm_(self._modules[name].parameters(), 1.0)
        if not (loss.isfinite() and norm.isfinite()):
            culprits = [term for term, value in metrics.items() if not math.isfinite(value)] or ["the gradient"]
            raise TrainingError(
                f"Stage {self.stage.number}, step {self.steps_done}: {', '.join(culprits)} is not finite. The last "
                f"checkpoint is sound; lower the stage's learning_rate (now {self.stage.learning_rate})."
            )
        for group in optimiser.param_groups:
            group["lr"] = self.stage.rate(self.steps_done)
        optimiser.step()

    def _advance(self, metrics: dict[str, float]) -> None:
        progress, target = self._progress, self.recipe.objective.target_psnr
        progress.steps += 1
        if target is not None:
            excess = min(10 ** ((target - metrics["psnr"]) / 10) - 1, 2)
            progress.pixel_weight = max(progress.pixel_weight * math.exp(_PIXEL_WEIGHT_RATE * excess), 1.0)
        progress.accuracy += (metrics["bit_accuracy"] - progress.accuracy) * max(1 / progress.steps, 0.02)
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
        return validation.validate(self.networks, self.stage, [to_tensors(b, self._device) for b in batches])

    def pictures(self, samples: Sample) -> dict[str, np.ndarray]:
        return validation.pictures(self.networks, self.stage, to_tensors(samples, self._device))
