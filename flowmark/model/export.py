"""Writing a model folder from torch networks, and loading them from one."""

import copy
import json
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from flowmark.format.carriers import GRID
from flowmark.model import folder as layout
from flowmark.model.decoder import Decoder
from flowmark.model.embedder import Embedder, Embedding


def save_model(folder: Path, embedder: Embedder, decoder: Decoder, recipe: dict[str, Any]) -> None:
    config = embedder.config
    networks = copy.deepcopy(nn.ModuleDict({"embedder": embedder, "decoder": decoder})).cpu().eval()
    folder.mkdir(parents=True, exist_ok=True)
    weights = {name: tensor.contiguous() for name, tensor in networks.state_dict().items()}
    (folder / layout.WEIGHTS).write_bytes(safetensors.torch.save(weights))
    stored = {"format": layout.FORMAT_VERSION, "model": asdict(config)}
    for name, values in ((layout.CONFIG, stored), (layout.RECIPE, recipe)):
        (folder / name).write_text(json.dumps(values, indent=2) + "\n")

    grid = torch.zeros(1, 3, GRID, GRID)
    message = torch.zeros(1, *embedder.message.message_shape)
    inputs = {"grid": grid, "message": message, "scene": torch.zeros(1, 2)}
    _export(networks["embedder"], inputs, Embedding._fields, folder / layout.EMBEDDER_GRAPH)
    _export(networks["decoder"], {"grid": grid}, ("evidence", "mask"), folder / layout.DECODER_GRAPH)


def _export(network: nn.Module, inputs: dict[str, torch.Tensor], outputs: tuple[str, ...], path: Path) -> None:
    # The tracing exporter takes a second, and leaves no source paths in the file.
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network,
            tuple(inputs.values()),
            path,
            input_names=list(inputs),
            output_names=list(outputs),
            opset_version=17,
            dynamo=False,
        )


def load_networks(folder: Path) -> tuple[Embedder, Decoder]:
    config = layout.read_config(folder)
    embedder, decoder = Embedder(config), Decoder(config)
    networks = nn.ModuleDict({"embedder": embedder, "decoder": decoder}).eval().requires_grad_(False)
    networks.load_state_dict(safetensors.torch.load_file(folder / layout.WEIGHTS))
    return embedder, decoder
