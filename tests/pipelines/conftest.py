import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import av
import huggingface_hub.constants
import numpy as np
import psutil
import pytest
from PIL import Image

from flowmark.training.recipe import load_recipe


def scene(seed, frames, width=96, height=64):
    """Smooth colours that drift a pixel each frame."""
    coarse = np.random.default_rng(seed).integers(40, 216, (height // 8, (width + frames) // 8, 3), np.uint8)
    wide = np.asarray(Image.fromarray(coarse).resize((width + frames, height), Image.Resampling.BICUBIC))
    return [np.ascontiguousarray(wide[:, start : start + width]) for start in range(frames)]


def write_video(path, pictures, rotation=0, pixel_format="yuv420p"):
    with av.open(path, "w", options={"movflags": "faststart"}) as container:
        stream = container.add_stream("libx264", 25, {"crf": "12", "preset": "ultrafast"})
        stream.height, stream.width = pictures[0].shape[:2]
        stream.pix_fmt = pixel_format
        if rotation:
            stream.set_display_rotation(rotation)
        for picture in pictures:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="rgb24")))
        container.mux(stream.encode())
    return path


@pytest.fixture(scope="session")
def media(tmp_path_factory):
    """Three videos of two clips each, two stills, and three files that cannot be used."""
    folder = tmp_path_factory.mktemp("media")
    (folder / "día 1").mkdir()
    for seed, name in enumerate(["a.mp4", "b.mp4", "día 1/c #2.mp4"]):
        write_video(folder / name, scene(seed, 30))
    for seed, name in enumerate(["d.jpg", "e.png"], 10):
        Image.fromarray(scene(seed, 1)[0]).save(folder / name)
    whole = write_video(folder / "truncated.mp4", scene(20, 60)).read_bytes()
    (folder / "truncated.mp4").write_bytes(whole[: len(whole) * 3 // 4])
    (folder / "empty.mp4").touch()
    (folder / "credits.csv").write_text("file,author\n")
    (folder / ".DS_Store").write_bytes(b"\0\0\0\1Bud1")
    return folder


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def is_healthy(url):
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=5):
            return True
    except OSError:
        return False


def kill_family(process):
    """End a process and its descendants at once, as a power cut would."""
    if process.poll() is None:
        for member in [process, *process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


@contextmanager
def serving(command, health_url, environment, **options):
    """A server process, from when it is healthy."""
    process = psutil.Popen(command, env=environment, stdout=subprocess.DEVNULL, **options)
    try:
        deadline = time.monotonic() + 180
        while process.poll() is None and not is_healthy(health_url):
            assert time.monotonic() < deadline, f"{command[0]} never became healthy"
            time.sleep(0.2)
        assert process.poll() is None, f"{command[0]} did not start"
        yield process
    finally:
        kill_family(process)


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    """The AWS variables of a MinIO server with the bucket `videos`, or None where MinIO is not installed."""
    if not shutil.which("minio"):
        yield None
        return
    folder, port = tmp_path_factory.mktemp("minio"), free_port()
    (folder / "data/videos").mkdir(parents=True)
    user, password = "flowmark", "only-for-tests"
    settings = {"MINIO_ROOT_USER": user, "MINIO_ROOT_PASSWORD": password, "HOME": str(folder)}
    settings |= dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off")
    command = ["minio", "server", folder / "data", "--address", f"127.0.0.1:{port}", "--quiet"]
    endpoint = f"http://127.0.0.1:{port}"
    with serving(command, f"{endpoint}/minio/health/cluster", os.environ | settings):
        yield {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": user,
            "AWS_SECRET_ACCESS_KEY": password,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }


def user_environment(folder):
    """A new user's environment, without the settings that FlowMark must make for itself, but with cached models."""
    (folder / "home").mkdir()
    own = ("RAY_", "MLFLOW_", "FLOWMARK_", "AWS_", "GLOO_", "XDG_")
    return {name: value for name, value in os.environ.items() if not name.startswith(own)} | {
        "HOME": str(folder / "home"),
        "RAY_worker_niceness": "0",  # Or the tests crawl on a busy machine.
        "HF_HOME": huggingface_hub.constants.HF_HOME,
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }


def write_recipe(path, **settings):
    """`smoke` with these settings in every stage, and with LPIPS and the discriminator at work."""
    recipe = load_recipe("smoke").to_dict() | {"name": path.stem}
    recipe["objective"]["costly_every"] = 2
    for stage in recipe["stages"]:
        stage.update(settings)
    path.write_text(json.dumps(recipe))
    return path
