"""The paper's losses, unweighted, on RGB in [0, 1]. Equation 5 is `flowmark.model.lpips`."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

Judge = Callable[[Tensor], Tensor]
"""Maps [N, 3, H, W] pictures to logits that they are unmarked: one for each picture, or a map of them."""


def mask_ratio_loss(mask: Tensor, ratio: float) -> Tensor:
    """Equation 1: how far each of the [N, ...] masks is from covering `ratio` of its picture."""
    return (mask.flatten(1).mean(1) - ratio).square().mean()


def pixel_loss(marked: Tensor, original: Tensor) -> Tensor:
    """Equation 4, as a mean over elements."""
    return F.mse_loss(marked, original)


def discriminator_loss(discriminator: Judge, real: Tensor, fake: Tensor, penalty_weight: float) -> Tensor:
    """Equation 6, the discriminator's side. No gradient reaches whatever made `fake`."""
    real, fake = real.detach(), fake.detach()
    confusion = _cross_entropy(discriminator(real), 1) + _cross_entropy(discriminator(fake), 0)
    return confusion + penalty_weight * _gradient_penalty(discriminator, real, fake)


def adversarial_loss(discriminator: Judge, fake: Tensor) -> Tensor:
    """Equation 6, the encoder's side: marked pictures should pass for unmarked ones."""
    return _cross_entropy(discriminator(fake), 1)


def _cross_entropy(logits: Tensor, label: float) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, label))


def _gradient_penalty(discriminator: Judge, real: Tensor, fake: Tensor) -> Tensor:
    share = torch.rand(len(real), 1, 1, 1, device=real.device)
    between = (share * real + (1 - share) * fake).requires_grad_()
    scores = discriminator(between).reshape(len(real), -1).mean(1)
    (slope,) = torch.autograd.grad(scores.sum(), between, create_graph=True)
    return (slope.flatten(1).norm(dim=1) - 1).square().mean()


def total_variation_loss(residual: Tensor) -> Tensor:
    """Equation 7 on [..., H, W]: the steps between neighbours, summed, over HW; a mean over pictures and channels."""
    return (residual.diff(dim=-1).abs().sum() + residual.diff(dim=-2).abs().sum()) / residual.numel()


def temporal_change_loss(marked: Tensor, original: Tensor) -> Tensor:
    """Equation 8 on [B, T, 3, H, W], as a mean over elements. Zero for clips of one frame."""
    change = (marked - original).diff(dim=1)
    return change.square().sum() / max(change.numel(), 1)


def mask_loss(decoded: Tensor, mask: Tensor) -> Tensor:
    """Equation 9: the mask decoder's output against the mask that was used."""
    return F.mse_loss(decoded, mask)


def bit_loss(decoded: Tensor, bits: Tensor) -> Tensor:
    """Equation 10: decoded bits in [0, 1] against the zeros and ones that were sent."""
    return F.mse_loss(decoded, bits.to(decoded.dtype))
