"""Addresses, prefixes and settings: what is decided before any file is opened."""

import pkgutil
import socket

import pytest
import yaml
from starlette.responses import Response
from starlette.testclient import TestClient

from flowmark.errors import InputError
from pipelines.service.access import Gate
from pipelines.service.prefixes import ForbiddenError, Prefixes
from pipelines.service.settings import Settings
from tests.pipelines.commands import CHECKOUT, flowmark_here


@pytest.fixture
def prefixes(tmp_path):
    (tmp_path / "work/masters").mkdir(parents=True)
    (tmp_path / "work/out").symlink_to(tmp_path)
    (tmp_path / "work/dangling").symlink_to(tmp_path / "absent")
    (tmp_path / "work/shortcut").symlink_to(tmp_path / "work/masters")
    allow, allow_read = ("s3://videos/marked/", f"{tmp_path}/work"), ("s3://in", f"{tmp_path}/work/masters")
    return Prefixes.of(Settings(allow=allow, allow_read=allow_read))


@pytest.mark.parametrize(
    "name",
    [
        *("s3://videos/marked-2/a", "s3://videos/marked/../a", "s3://videos/marked/..\\a", "s3://videos", "s3://"),
        *("s3://in2/a", "s3://in?endpoint_override=127.0.0.1/a", "s3://in@other/a", "S3://in/a", "s3://in/a\0"),
        *("s3://videos/marked/.flowmark-batches/queue", "s3://videos/marked//.flowmark-batches"),
        *("TMP/work2/a", "TMP/work/../a", "TMP/work/out/a", "TMP/work/dangling", "file://TMP/work/a", "work/a", ""),
    ],
)
def test_names_outside_the_prefixes_are_refused(prefixes, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    for check in (prefixes.for_reading, prefixes.for_writing):
        with pytest.raises(ForbiddenError, match="may not"):
            check(name.replace("TMP", str(tmp_path)))


@pytest.mark.parametrize("name", ["s3://in/día 1/a..b #2?.mp4", "TMP/work/masters/a.mp4", "TMP/work/shortcut/a.mp4"])
def test_masters_may_only_be_read(prefixes, tmp_path, name):
    name = name.replace("TMP", str(tmp_path))
    assert prefixes.for_reading(name).uri == name.replace("shortcut", "masters")
    with pytest.raises(ForbiddenError):
        prefixes.for_writing(name)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"Host": "[::1]:8000", "Origin": "http://[::1]:8000"}, 200),
        ({"Origin": "http://site.test"}, 403),
        ({"Host": "site.test", "Origin": "http://site.test"}, 403),
        ({"Host": "["}, 403),
    ],
)
def test_without_a_token_other_sites_cannot_use_a_local_browser(headers, status):
    client = TestClient(Gate(Response(), token=None, max_upload_mb=1), "http://127.0.0.1:8000")
    assert client.post("/v1/embed", headers=headers).status_code == status


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--host", "0.0.0.0"], "needs a token"),
        (["--host", ""], "needs a token"),
        (["--port", "TAKEN"], "already in use"),
        (["--port", "70000"], "0 to 65535"),
        (["--port", "0", "--model", "absent"], "not a model folder"),
        (["--port", "0", "--allow", "ftp://videos"], "BUCKET/PREFIX after s3://"),
        (["--ledger", "a", "--no-ledger"], "exclude each other"),
        (["--port", "0", "--ledger", "new", "--ledger", "absent"], "no ledger at absent"),
        (["--workers", "0"], "workers must be above 0"),
        (["--min-replicas", "3", "--max-replicas", "2"], "at least 3"),
    ],
)
def test_serve_refuses_before_ray_starts(key, monkeypatch, arguments, cause):
    monkeypatch.setenv("FLOWMARK_KEY", key.secret.hex())
    monkeypatch.setenv("FLOWMARK_TOKEN", " ")
    monkeypatch.setattr("pipelines.service.launch.connect", None)
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        result = flowmark_here("serve", *(each.replace("TAKEN", str(taken.getsockname()[1])) for each in arguments))
    assert result.returncode == 2
    assert cause in result.stderr


def test_serve_makes_no_key_and_says_how_to_get_one(tmp_path, monkeypatch):
    monkeypatch.delenv("FLOWMARK_KEY", raising=False)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    result = flowmark_here("serve")
    assert result.returncode == 2
    assert "`flowmark embed` does" in result.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")
def test_the_serve_config_is_valid_and_takes_no_secret():
    from ray.serve.schema import ServeDeploySchema

    from pipelines.service.proxy import CONTROLLER_OPTIONS

    config = yaml.safe_load((CHECKOUT / "infra/serve.yaml").read_text())
    assert config["controller_options"] == CONTROLLER_OPTIONS
    [app] = ServeDeploySchema.model_validate(config).applications
    build = pkgutil.resolve_name(app.import_path)
    scaling = build(app.args)._bound_deployment._deployment_config.autoscaling_config
    assert build({"ledger": "s3://videos/marked", "key_file": "/keys/one", "model": None})
    assert (scaling.min_replicas, scaling.max_replicas) == (2, 16)
    with pytest.raises(InputError, match="Unknown settings: token") as refusal:
        build({"token": "hunter2"})
    assert "hunter2" not in str(refusal.value)
