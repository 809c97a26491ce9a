import pytest

from tests.footage import frames_of


@pytest.fixture(scope="package")
def footage(sample_clip):
    """40 frames of 480x270, as RGB arrays."""
    return [frame.to_ndarray(format="rgb24") for frame in frames_of(sample_clip, 40, (480, 270))]
