import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

import flowmark
from flowmark.media.picture import Picture
from flowmark.model.config import PAPER
from flowmark.model.decoder import Decoder
from flowmark.model.embedder import Embedder
from flowmark.model.export import save_model
from flowmark.model.folder import CONFIG, DECODER_GRAPH, SHIPPED
from flowmark.model.runtime import OnnxNetworks, TorchNetworks
from tests.footage import frames_of


def test_the_shipped_model_is_small():
    assert sum(path.stat().st_size for path in SHIPPED.iterdir()) < 10e6


def test_the_onnx_graphs_and_the_half_precision_weights_are_the_same_networks(source):
    grids = np.stack([Picture.from_frame(frame).grid() for frame in frames_of(source, 2)])
    message = np.random.default_rng(0).normal(size=(2, 1, 256, 256)).astype("f4")
    onnx, torch = OnnxNetworks(SHIPPED), TorchNetworks(SHIPPED, "cpu")
    for network, inputs in (("decoder", {}), ("embedder", {"message": message, "scene": np.ones((2, 2), "f4")})):
        a, b = (backend.run(network, grid=grids, **inputs)[-1 if inputs else 0] for backend in (onnx, torch))
        assert np.linalg.norm(a - b) < 0.05 * np.linalg.norm(a)


@pytest.mark.slow
def test_an_untrained_model_with_the_papers_layers_marks_and_finds_nothing(source, key, tmp_path):
    narrow = {"encoder_widths": (8, 8), "decoder_widths": (8, 8), "mask_decoder_widths": (8, 8)}
    config = replace(PAPER, mask_width=4, stem_width=8, **narrow)
    save_model(tmp_path, Embedder(config), Decoder(config), {})
    watermarker = flowmark.Watermarker(key, tmp_path)
    clip = np.stack([frame.to_ndarray(format="rgb24") for frame in frames_of(source, 3)])
    result = watermarker.embed(clip, "0" * 16)
    assert 0 < np.abs(result - clip.astype(int)).mean() < 10
    assert (watermarker.detect(result).found, watermarker.verify(result).verdict) == (False, "unmarked")


def test_a_newer_or_damaged_model_is_refused(tmp_path):
    shutil.copytree(SHIPPED, tmp_path, dirs_exist_ok=True)
    (tmp_path / DECODER_GRAPH).write_bytes(b"broken")
    with pytest.raises(flowmark.InputError, match="damaged"):
        flowmark.Model(tmp_path, "cpu")
    (tmp_path / CONFIG).write_text(json.dumps({"format": 3}))
    with pytest.raises(flowmark.InputError, match="model format 3"):
        flowmark.Model(tmp_path)
