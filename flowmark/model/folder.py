"""The model folder: weights as safetensors, their config as JSON, and the same networks as ONNX for quick starts."""

import json
from pathlib import Path

from flowmark.errors import InputError
from flowmark.model.config import ModelConfig

FORMAT_VERSION = 2
SHIPPED = Path(__file__).parent.parent / "shipped"
CONFIG, RECIPE, WEIGHTS = "config.json", "recipe.json", "weights.safetensors"
EMBEDDER_GRAPH, DECODER_GRAPH = "embedder.onnx", "decoder.onnx"


def read_config(folder: Path) -> ModelConfig:
    for name in (CONFIG, WEIGHTS, EMBEDDER_GRAPH, DECODER_GRAPH):
        if not (folder / name).is_file():
            raise InputError(f"{folder} is not a model folder: it has no {name}.")
    try:
        stored = json.loads((folder / CONFIG).read_bytes())
        if stored["format"] in range(1, FORMAT_VERSION + 1):
            return ModelConfig.from_dict(stored["model"])
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder / CONFIG} is not a model's config: {error}") from error
    raise InputError(f"{folder} has model format {stored['format']}; this release reads 1 to {FORMAT_VERSION}.")
