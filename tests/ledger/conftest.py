import shutil

import pytest

from flowmark.storage.location import Location
from tests.ledger.google import google_stand_in
from tests.pipelines.processes import free_port
from tests.pipelines.servers import azurite_server, forget_clients, minio_server


def connected_to(server, program=None):
    if program and not shutil.which(program):
        pytest.skip(f"needs `{program}` on PATH")
    with server as variables, pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        forget_clients()
        yield
        forget_clients()


@pytest.fixture(scope="module")
def aws(tmp_path_factory):
    yield from connected_to(minio_server(tmp_path_factory.mktemp("minio"), free_port()), "minio")


@pytest.fixture(scope="module")
def azure(tmp_path_factory):
    yield from connected_to(azurite_server(tmp_path_factory.mktemp("azurite"), free_port()), "azurite-blob")


@pytest.fixture(scope="module")
def google():
    yield from connected_to(google_stand_in())


@pytest.fixture
def bucket(aws, tmp_path):
    return Location.parse(f"s3://videos/{tmp_path.name}")


@pytest.fixture(params=["local", pytest.param("s3", marks=pytest.mark.cluster)])
def place(request, tmp_path):
    return Location.parse(tmp_path / "place") if request.param == "local" else request.getfixturevalue("bucket")


@pytest.fixture(params=["local", "gs", *(pytest.param(each, marks=pytest.mark.cluster) for each in ("s3", "az"))])
def anywhere(request, tmp_path):
    """As `place`, in every kind of store."""
    if request.param == "local":
        return Location.parse(tmp_path / "place")
    request.getfixturevalue({"s3": "aws", "gs": "google", "az": "azure"}[request.param])
    return Location.parse(f"{request.param}://videos/{tmp_path.name}")
