import shutil

import pytest

from flowmark.storage import location, s3
from flowmark.storage.location import Location
from tests.pipelines.processes import free_port
from tests.pipelines.servers import minio_server


def forget_clients():
    """They are bound to the server that they first met, and other tests run their own."""
    for cached in (s3.client, s3._creating_client, location._filesystem):
        cached.cache_clear()


@pytest.fixture(scope="module")
def aws(tmp_path_factory):
    if not shutil.which("minio"):
        pytest.skip("needs `minio` on PATH")
    with (
        minio_server(tmp_path_factory.mktemp("minio"), free_port()) as variables,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, value in variables.items():
            patch.setenv(name, value)
        forget_clients()
        yield
        forget_clients()


@pytest.fixture
def bucket(aws, tmp_path):
    return Location.parse(f"s3://videos/{tmp_path.name}")


@pytest.fixture(params=["local", pytest.param("s3", marks=pytest.mark.cluster)])
def place(request, tmp_path):
    return Location.parse(tmp_path / "place") if request.param == "local" else request.getfixturevalue("bucket")
