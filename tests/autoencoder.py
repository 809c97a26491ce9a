import pytest


@pytest.fixture(scope="session")
def autoencoder(tmp_path_factory):
    """The folder of a tiny, untrained one, which stands in for a download."""
    import diffusers
    import torch

    torch.manual_seed(0)
    sizes = {f"{side}_block_out_channels": (4,) * 4 for side in ("encoder", "decoder")}
    depths = {f"num_{side}_blocks": (1,) * 4 for side in ("encoder", "decoder")}
    folder = tmp_path_factory.mktemp("autoencoder")
    diffusers.AutoencoderTiny(**sizes, **depths).save_pretrained(folder)
    return str(folder)
