"""The DCGAN-style discriminator of equation 6."""

from itertools import pairwise

from torch import Tensor, nn


class Discriminator(nn.Module):
    """Four strided convolutions; gives a map of logits that RGB pictures are unmarked."""

    def __init__(self, width: int) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for inputs, outputs in pairwise([3, width, 2 * width, 4 * width]):
            layers += [nn.Conv2d(inputs, outputs, 4, 2, 1), nn.LeakyReLU(0.2)]
        self.layers = nn.Sequential(*layers, nn.Conv2d(4 * width, 1, 4, 2, 1))

    def forward(self, rgb: Tensor) -> Tensor:
        return self.layers(2 * rgb - 1)
