import shutil
from functools import cache
from pathlib import Path

import pytest

from pipelines.ray_internals import reread_settings
from tests.footage import scene, write_video
from tests.pipelines.installs import install, unpacked_wheel
from tests.pipelines.processes import free_port
from tests.pipelines.servers import minio_server, ray_head


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """For `-n 2 --dist loadgroup`: no slow fixture is made twice, and no slow file is left to the end."""
    items.sort(key=lambda item: not item.path.is_relative_to(Path(__file__).parent))
    shared = {item.module: name for item in items for name in ("wheel", "head") if name in item.fixturenames}
    for item in items:
        item.add_marker(pytest.mark.xdist_group(shared.get(item.module, item.module.__name__)))
        if {"head", "minio"} & set(item.fixturenames):
            item.add_marker(pytest.mark.cluster)


@pytest.fixture(scope="session")
def media(tmp_path_factory):
    """Three videos of two clips each, two stills, and three files that cannot be used."""
    folder = tmp_path_factory.mktemp("media")
    (folder / "día 1").mkdir()
    for seed, name in enumerate(["a.mp4", "b.mp4", "día 1/c #2.mp4"]):
        write_video(folder / name, scene(seed, 30))
    for seed, name in enumerate(["d.jpg", "e.png"], 10):
        scene(seed, 1)[0].to_image().save(folder / name)
    whole = write_video(folder / "truncated.mp4", scene(20, 60), faststart=True).read_bytes()
    (folder / "truncated.mp4").write_bytes(whole[: len(whole) * 3 // 4])
    (folder / "empty.mp4").touch()
    (folder / "credits.csv").write_text("file,author\n")
    (folder / ".DS_Store").write_bytes(b"\0\0\0\1Bud1")
    return folder


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    return unpacked_wheel(tmp_path_factory.mktemp("wheel"))


@pytest.fixture(scope="session")
def installed(wheel, tmp_path_factory):
    """Gives the `bin` of an environment with the wheel and one extra, or with "" for none."""
    return cache(lambda extra: install(wheel, extra, tmp_path_factory.mktemp("venv")))


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    """The AWS variables of a MinIO server with the bucket `videos`, or None where MinIO is not installed."""
    if not shutil.which("minio"):
        yield None
        return
    with minio_server(tmp_path_factory.mktemp("minio"), free_port()) as variables:
        yield variables


@pytest.fixture(scope="session")
def head(minio, key, tmp_path_factory):
    """The one Ray head, with its MLflow server, that tests share."""
    with ray_head(tmp_path_factory.mktemp("head"), minio, key.secret.hex()) as running:
        yield running


@pytest.fixture(scope="module")
def joined(head):
    """The head, with this process set up as its client: `connect`, `main`, MLflow and S3 all work in place."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in head.variables.items():
            patch.setenv(name, value)
        reread_settings()
        yield head


@pytest.fixture
def empty_registry(tmp_path, monkeypatch):
    """An MLflow of this test's own, on SQLite."""
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
