import os
from pathlib import Path

import pytest
from hypothesis import settings

import flowmark
from flowmark.media.scheduling import leave_real_time
from tests.certificates import issue
from tests.footage import frames_of, write_video

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def data_home(tmp_path_factory):
    """No test or fixture, and no process that one starts, may write the user's own ledger."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))
        patch.delenv("FLOWMARK_LEDGER", raising=False)
        patch.setenv("FLOWMARK_NO_MLFLOW", "1")  # Each run would take seconds to make a database.
        yield


@pytest.fixture(autouse=True)
def own_ledger(data_home, tmp_path_factory):
    """Each test starts with an empty default ledger, so that none reads what another marked."""
    shared_home = os.environ["XDG_DATA_HOME"]
    os.environ["XDG_DATA_HOME"] = str(tmp_path_factory.mktemp("data"))
    yield
    os.environ["XDG_DATA_HOME"] = shared_home


@pytest.fixture(scope="session")
def shared():
    """The folder of real media that may lie beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("needs the reference media in ../shared")
    return folder


@pytest.fixture(scope="session")
def sample_clip():
    return Path(flowmark.__file__).parent / "sample" / "big_buck_bunny.mp4"


@pytest.fixture(scope="session")
def key():
    return flowmark.Key(bytes(range(32)))


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    """Files to sign with: `.chain`, `.key`, and the `.root` that issued them."""
    return issue(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(scope="session")
def model():
    return flowmark.Model()


@pytest.fixture(scope="session")
def source(sample_clip, tmp_path_factory):
    """48 unmarked frames of 960x540."""
    return write_video(tmp_path_factory.mktemp("source") / "source.mp4", frames_of(sample_clip, 48, (960, 540)))


@pytest.fixture(scope="session")
def marked(source, key, tmp_path_factory):
    """`embed`'s default output, with ID 00112233aabbccdd."""
    path = tmp_path_factory.mktemp("marked") / "marked.mp4"
    flowmark.embed(source, path, id="00112233aabbccdd", key=key, ledger=False)
    return path


@pytest.fixture(scope="session")
def marked_again(source, key, tmp_path_factory):
    """The same footage with ID ffeeddcc99887766."""
    path = tmp_path_factory.mktemp("marked") / "again.mp4"
    flowmark.embed(source, path, id="ffeeddcc99887766", key=key, ledger=False)
    return path


@pytest.fixture(autouse=True)
def ordinary_scheduling():
    """Some fixtures are written with SVT-AV1 directly."""
    yield
    leave_real_time()
