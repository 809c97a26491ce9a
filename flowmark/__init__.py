"""Invisible video watermarking: `embed`, `detect` and `verify` for files, and `Watermarker` for frames and tensors."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from flowmark.errors import FlowMarkError, InputError

if TYPE_CHECKING:
    from flowmark.detection import detect
    from flowmark.embedding import embed
    from flowmark.frames import Watermarker
    from flowmark.keys import Key
    from flowmark.media.rewrite import Encoding
    from flowmark.model.runtime import Model
    from flowmark.signing import Signer
    from flowmark.verification import verify

__all__ = [
    "Encoding",
    "FlowMarkError",
    "InputError",
    "Key",
    "Model",
    "Signer",
    "Watermarker",
    "detect",
    "embed",
    "verify",
]

_HOMES = {
    "Encoding": "media.rewrite",
    "Key": "keys",
    "Model": "model.runtime",
    "Signer": "signing",
    "Watermarker": "frames",
    "detect": "detection",
    "embed": "embedding",
    "verify": "verification",
}


def __getattr__(name: str) -> Any:
    # On first use, so that the command line starts without numpy and the codecs.
    if name not in _HOMES:
        raise AttributeError(f"module 'flowmark' has no attribute {name!r}")
    return getattr(import_module(f"flowmark.{_HOMES[name]}"), name)
