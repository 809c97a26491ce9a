"""The checkpoint format: one safetensors file of weights and optimiser state, and one JSON file. No pickle."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

import safetensors.torch
from torch import Tensor, nn
from torch.optim import Optimizer

from flowmark.errors import InputError
from flowmark.training.recipe import Recipe

FORMAT_VERSION = 2
_TENSORS, _STATE = "checkpoint.safetensors", "checkpoint.json"


@dataclass
class Progress:
    pixel_weight: float
    steps: int = 0
    accuracy: float = 0.5
    steps_at_chance: int = 0
    picture_share: float = 1.0
    """How much of their weights the picture losses have: 0 during the warm start. Format 1 has no warm start."""


def portable(tensors: Mapping[str, Tensor], prefix: str = "") -> dict[str, Tensor]:
    return {prefix + name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}


def save(
    folder: Path, recipe: Recipe, modules: dict[str, nn.Module], optimisers: dict[str, Optimizer], progress: Progress
) -> None:
    tensors: dict[str, Tensor] = {}
    for name, module in modules.items():
        tensors |= portable(module.state_dict(), f"{name}/")
        for parameter_name, parameter in module.named_parameters():
            tensors |= portable(optimisers[name].state.get(parameter, {}), f"optimiser/{name}/{parameter_name}/")
    folder.mkdir(parents=True, exist_ok=True)
    safetensors.torch.save_file(tensors, folder / _TENSORS)
    state = {"format": FORMAT_VERSION, "progress": asdict(progress), "recipe": recipe.to_dict()}
    (folder / _STATE).write_text(json.dumps(state, indent=2))


def fill(module: nn.Module, weights: Mapping[str, Tensor], folder: Path) -> None:
    try:
        module.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(f"The weights in {folder} are of another model than this recipe's.") from error


def load(folder: Path, modules: dict[str, nn.Module], optimisers: dict[str, Optimizer]) -> Progress:
    """Fill `modules`, and those of their optimisers that are given."""
    if not (folder / _STATE).is_file():
        raise InputError(f"{folder} is not a checkpoint: it has no {_STATE}.")
    state = json.loads((folder / _STATE).read_bytes())
    if state["format"] not in range(1, FORMAT_VERSION + 1):
        raise InputError(f"{folder} has checkpoint format {state['format']}; this release reads 1 to {FORMAT_VERSION}.")
    tensors = safetensors.torch.load_file(folder / _TENSORS)

    def under(prefix: str) -> dict[str, Tensor]:
        return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}

    for name, module in modules.items():
        fill(module, under(f"{name}/"), folder)
    for name, optimiser in optimisers.items():
        for parameter_name, parameter in modules[name].named_parameters():
            # The fused optimiser needs its moments laid out in memory like their parameter.
            optimiser.state[parameter] = {
                part: parameter.detach().clone().copy_(value) if value.ndim else value.to(parameter.device)
                for part, value in under(f"optimiser/{name}/{parameter_name}/").items()
            }
    return Progress(**state["progress"])
