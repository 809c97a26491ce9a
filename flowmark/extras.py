"""The optional parts of an install, and what to tell a user who lacks one."""

from importlib.util import find_spec

from flowmark.errors import InputError

_CLUSTER = ("ray", "mlflow", "fastapi", "prometheus_client", "psutil")
_TRAIN = ("torch", "diffusers", "huggingface_hub", "kornia", "lpips", "matplotlib", "onnx", "safetensors")
MODULES = {"cluster": _CLUSTER, "sign": ("c2pa", "cryptography"), "train": _TRAIN + _CLUSTER}


def pip_line(extra: str) -> str:
    return f"pip install 'flowmark-video[{extra}]'"


def require(extra: str, purpose: str) -> None:
    """Imports nothing, so it can come before any slow work."""
    if missing := next((module for module in MODULES[extra] if find_spec(module) is None), None):
        raise InputError(f"{purpose} needs {missing}, which is not installed. Run: {pip_line(extra)}")
