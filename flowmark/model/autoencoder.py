"""A pretrained autoencoder, whose reconstruction of a picture is an attack on the mark."""

import warnings

import torch
from torch import Tensor, nn

from flowmark.errors import InputError
from flowmark.model.blocks import half_precision


class Autoencoder(nn.Module):
    """A frozen diffusers `AutoencoderKL` or `AutoencoderTiny`, by its name on Hugging Face or from a folder."""

    def __init__(self, name: str) -> None:
        import diffusers

        super().__init__()
        warnings.filterwarnings("ignore", "The `local_dir_use_symlinks` argument")  # diffusers passes it to the hub.
        kinds = {kind.__name__: kind for kind in (diffusers.AutoencoderKL, diffusers.AutoencoderTiny)}
        try:
            kind = diffusers.AutoencoderKL.load_config(name).get("_class_name")
            if kind not in kinds:
                raise InputError(f"{name} holds a {kind}; the autoencoder must be one of {', '.join(kinds)}.")
            network = kinds[kind].from_pretrained(name, use_safetensors=True, low_cpu_mem_usage=False)
        except OSError as error:
            raise InputError(
                f"Cannot load the autoencoder {name}. Give a folder, or a name on Hugging Face; offline, run "
                f"`hf download NAME` elsewhere and point HF_HOME at that cache. The cause: {error}"
            ) from error
        self._network = network.requires_grad_(False).eval().to(memory_format=torch.channels_last)

    def forward(self, rgb: Tensor) -> Tensor:
        """[N, 3, H, W] in [0, 1], with sides that are multiples of 8. The gradient is the true one."""
        with half_precision(rgb.device):
            # In two calls, because AutoencoderTiny's own forward rounds its latents to bytes and loses the gradient.
            encoded = self._network.encode((2 * rgb - 1).contiguous(memory_format=torch.channels_last))[0]
            rebuilt = self._network.decode(encoded if isinstance(encoded, Tensor) else encoded.mode()).sample
        return ((rebuilt.float() + 1) / 2).clamp(0, 1)
