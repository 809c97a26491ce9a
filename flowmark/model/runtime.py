"""A trained model, ready to run on arrays: through ONNX Runtime on a CPU, which starts at once, or torch on a GPU."""

import hashlib
import os
from functools import cache, cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from flowmark.errors import InputError
from flowmark.extras import pip_line
from flowmark.marking.scene import USUAL_SCENE, Scene
from flowmark.model import folder as layout

DEVICES = ("auto", "cpu", "cuda")


class EmbedderOutput(NamedTuple):
    """`Embedding`, as arrays."""

    output: np.ndarray
    mask: np.ndarray
    dark: np.ndarray
    unmasked: np.ndarray


class Decoded(NamedTuple):
    evidence: np.ndarray
    """Maps [N, 1, 256, 256] from a keyed model, and otherwise logits [N, length]."""
    mask: np.ndarray


class Model:
    """The model in `folder`, by default the shipped one. Safe to share between threads."""

    def __init__(self, folder: str | os.PathLike[str] | None = None, device: str = "auto") -> None:
        if device not in DEVICES:
            raise InputError(f"Unknown device {device!r}; choose from {', '.join(DEVICES)}.")
        self.folder = Path(folder) if folder is not None else layout.SHIPPED
        self.config = layout.read_config(self.folder)
        problem = None if device == "cpu" else gpu_problem()
        if device == "cuda" and problem:
            raise InputError(f"The device is cuda, but {problem}.")
        self.device = "cpu" if device == "cpu" or problem else "cuda"
        self._networks = TorchNetworks(self.folder, "cuda") if self.device == "cuda" else OnnxNetworks(self.folder)

    @cached_property
    def fingerprint(self) -> str:
        with (self.folder / layout.WEIGHTS).open("rb") as weights:
            return hashlib.file_digest(weights, "sha256").hexdigest()[:16]

    def embed(self, grids: np.ndarray, messages: np.ndarray, scene: Scene = USUAL_SCENE) -> EmbedderOutput:
        scenes = np.tile(np.array([scene.smallness, scene.motion], np.float32), (len(grids), 1))
        return EmbedderOutput(*self._run("embedder", grid=grids, message=messages, scene=scenes))

    def decode(self, grids: np.ndarray) -> Decoded:
        return Decoded(*self._run("decoder", grid=grids))

    def _run(self, network: str, **inputs: np.ndarray) -> list[np.ndarray]:
        outputs = self._networks.run(network, **inputs)
        if not np.isfinite(outputs[0].sum()):
            raise InputError(f"The model in {self.folder} is damaged: its networks' outputs are not finite.")
        return outputs


ModelSource = Model | str | os.PathLike[str] | None


def load_model(model: ModelSource) -> Model:
    return model if isinstance(model, Model) else _shipped() if model is None else Model(model)


@cache
def _shipped() -> Model:
    return Model()


def gpu_problem() -> str | None:
    """Why this process cannot run the networks on a GPU, or None if it can."""
    # Importing torch takes longer than reading a mark, so look for a driver first.
    if not any(Path(driver).exists() for driver in ("/dev/nvidiactl", "/dev/dxg")):
        return "there is no NVIDIA driver"
    if find_spec("torch") is None:
        return f"torch is not installed: {pip_line('train')}"
    import torch

    # `cuda.is_available` is true even for a card that this build of torch has no kernels for.
    try:
        ones = torch.ones(1, 1, 3, 3, device="cuda")
        torch.nn.functional.conv2d(ones, ones).item()
    except (RuntimeError, AssertionError) as error:
        reason = str(error).partition("\n")[0]
        return f"torch {torch.__version__} cannot drive this GPU (it needs driver 580 and Turing, or later): {reason}"
    return None


class OnnxNetworks:
    def __init__(self, folder: Path) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime

        options = onnxruntime.SessionOptions()
        # The other cores are busy with the codecs, and a thread pool would only spin beside them.
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = 3
        self._sessions = {}
        for name, graph in (("embedder", layout.EMBEDDER_GRAPH), ("decoder", layout.DECODER_GRAPH)):
            try:
                self._sessions[name] = onnxruntime.InferenceSession(folder / graph, options, ["CPUExecutionProvider"])
            except Exception as error:  # Its errors share no base class.
                raise InputError(f"{folder / graph} is damaged: {error}") from error

    def run(self, network: str, **inputs: np.ndarray) -> list[np.ndarray]:
        # A graph has only the inputs that it uses.
        names = [each.name for each in self._sessions[network].get_inputs()]
        feeds = [{name: inputs[name][n : n + 1] for name in names} for n in range(len(inputs["grid"]))]
        results = [self._sessions[network].run(None, feed) for feed in feeds]
        return results[0] if len(results) == 1 else [np.concatenate(output) for output in zip(*results, strict=True)]


class TorchNetworks:
    """Whole batches in half precision."""

    def __init__(self, folder: Path, device: str) -> None:
        from flowmark.model.export import load_networks

        embedder, decoder = load_networks(folder)
        self._networks: dict[str, Any] = {"embedder": embedder.to(device), "decoder": decoder.to(device)}
        self._device = device

    def run(self, network: str, **inputs: np.ndarray) -> list[np.ndarray]:
        import torch

        tensors = {name: torch.tensor(batch, device=self._device) for name, batch in inputs.items()}
        with torch.inference_mode(), torch.autocast(self._device, torch.bfloat16):
            return [output.float().cpu().numpy() for output in self._networks[network](**tensors)]
