"""LPIPS on VGG-16, the perceptual distance of equation 5.

The `lpips` package supplies the calibrated layer weights but is not imported: that takes seconds, and its network
builds VGG's 120M-parameter classifier only to discard it.
"""

from importlib.metadata import distribution

import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from safetensors import safe_open
from torch import Tensor, nn

from flowmark.errors import FlowMarkError

VGG_REPOSITORY, VGG_FILE = "timm/vgg16.tv_in1k", "model.safetensors"
VGG_BLOCKS = ((64, 64), (128, 128), (256, 256, 256), (512, 512, 512), (512, 512, 512))
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Lpips(nn.Module):
    """Maps two batches of [N, 3, H, W] RGB in [0, 1], at least 16 pixels a side, to their [N] distances."""

    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential()
        inputs = 3
        for block in VGG_BLOCKS:
            for width in block:
                self.features.extend([nn.Conv2d(inputs, width, 3, padding=1), nn.ReLU(inplace=True)])
                inputs = width
            self.features.append(nn.MaxPool2d(2))
        self.channel_weights = nn.ParameterList(torch.empty(1, block[-1], 1, 1) for block in VGG_BLOCKS)

    def activations(self, rgb: Tensor) -> list[Tensor]:
        """The output of each VGG block, before its pooling."""
        x = (rgb - rgb.new_tensor(IMAGENET_MEAN).view(3, 1, 1)) / rgb.new_tensor(IMAGENET_STD).view(3, 1, 1)
        outputs = []
        for layer in self.features[:-1]:
            if isinstance(layer, nn.MaxPool2d):
                outputs.append(x)
            x = layer(x)
        return [*outputs, x]

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        blocks = zip(self.channel_weights, self.activations(a), self.activations(b), strict=True)
        distances = [(weights * (_unit(x) - _unit(y)).square()).sum(1).mean((1, 2)) for weights, x, y in blocks]
        return torch.stack(distances).sum(0)


def _unit(features: Tensor) -> Tensor:
    return features * (features.square().sum(1, keepdim=True) + 1e-12).rsqrt()


def load_lpips() -> nn.Module:
    """The frozen metric, on the CPU. The first call downloads VGG-16 (553 MB); later ones need no network."""
    with torch.device("meta"):
        model = Lpips()
    with safe_open(_vgg_path(), "pt") as vgg:
        state = {f"features.{name}": vgg.get_tensor(f"features.{name}") for name in model.features.state_dict()}
    calibration_path = str(distribution("lpips").locate_file("lpips/weights/v0.1/vgg.pth"))
    calibration = torch.load(calibration_path, map_location="cpu", weights_only=True)
    state |= {f"channel_weights.{i}": calibration[f"lin{i}.model.1.weight"] for i in range(len(VGG_BLOCKS))}
    model.load_state_dict(state, assign=True)
    return model.requires_grad_(False).eval()


def _vgg_path() -> str:
    cached = try_to_load_from_cache(VGG_REPOSITORY, VGG_FILE)
    if isinstance(cached, str):
        return cached
    try:
        return hf_hub_download(VGG_REPOSITORY, VGG_FILE)
    except Exception as error:  # The hub's failures share no base class.
        raise FlowMarkError(
            f"LPIPS needs {VGG_FILE} of {VGG_REPOSITORY} from Hugging Face, which is not cached and could not be "
            f"downloaded. Run `hf download {VGG_REPOSITORY} {VGG_FILE}` where there is a network and point HF_HOME "
            f"at that cache. The cause: {error}"
        ) from error
