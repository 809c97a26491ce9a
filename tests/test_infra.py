"""The manifests fit KubeRay's schemas and each other, and their commands and those of the guides parse."""

import json
import lzma
import re
import shlex
from importlib.metadata import version
from pathlib import Path

import jsonschema
import pytest
import yaml

import pipelines.cli
from flowmark.training.recipe import load_recipe
from pipelines.cluster import Cluster
from pipelines.training.resources import ResourceRequest

CHECKOUT = Path(__file__).parents[1]


def load(name):
    return yaml.safe_load((CHECKOUT / "infra" / name).read_text())


MANIFESTS = [load(f"ray-{name}.yaml") for name in ("cluster", "archive", "job", "service")]
CLUSTER, ARCHIVE, JOB, SERVICE = MANIFESTS
CLUSTER_SPECS = {"cluster": CLUSTER["spec"], "archive": ARCHIVE["spec"], "service": SERVICE["spec"]["rayClusterConfig"]}


@pytest.fixture
def parse(monkeypatch):
    """The arguments of a `flowmark` command or a job's script, without running it."""
    monkeypatch.setattr(pipelines.cli, "run", lambda parser, argv, **_: parser.parse_args(argv))

    def parse(command):
        program, *words = shlex.split(command, comments=True)
        if program == "python":
            script = (CHECKOUT / words[0]).read_text()
            words[:1] = json.loads(re.search(r"main\((\[.*), \*sys.argv", script)[1] + "]")
        return pipelines.cli.main(words)

    return parse


def strict(schema):
    """Kubernetes drops or refuses unknown fields, which plain JSON Schema lets through."""
    if isinstance(schema, dict):
        closed = {"additionalProperties": False} if schema.get("type") == "object" and "properties" in schema else {}
        return {name: strict(value) for name, value in schema.items()} | closed
    return schema


def pods(spec):
    return [group["template"]["spec"] for group in (spec["headGroupSpec"], *spec["workerGroupSpecs"])]


@pytest.mark.parametrize("manifest", MANIFESTS, ids=lambda manifest: manifest["metadata"]["name"])
def test_a_manifest_fits_kuberays_schema(manifest, shared):
    schemas = json.loads(lzma.decompress((shared / "kuberay/schemas.json.xz").read_bytes()))
    validator = jsonschema.Draft4Validator(strict(schemas[manifest["kind"]]))
    validator.validate(manifest)
    assert not validator.is_valid(manifest | {"spec": manifest["spec"] | {"misspelt": 1}})


@pytest.mark.parametrize(
    ("name", "image"), [("cluster", "flowmark"), ("archive", "flowmark-cpu"), ("service", "flowmark-cpu")]
)
def test_every_pod_runs_this_release_with_secrets_from_a_secret(name, image):
    spec = CLUSTER_SPECS[name]
    assert spec["rayVersion"].split(".")[:2] == version("ray").split(".")[:2]
    assert spec["authOptions"]["mode"] == "token"
    for (container,) in (pod["containers"] for pod in pods(spec)):
        assert container["image"] == f"{image}:{version('flowmark-video')}"
        assert {"secretRef": {"name": "flowmark"}} in container["envFrom"]
        assert not any("value" in variable for variable in container.get("env", ()))


def test_no_two_manifests_share_a_head_service():
    names = [manifest["metadata"]["name"] for manifest in MANIFESTS]
    assert len(set(names)) == len(names)
    assert SERVICE["spec"]["serveService"]["metadata"]["name"] == "flowmark-serve-svc"


@pytest.mark.parametrize("name", CLUSTER_SPECS)
def test_workers_know_their_disk_and_only_training_has_gpus_which_are_labelled(name):
    disk = {"name": "FLOWMARK_DISK_BYTES", "valueFrom": {"resourceFieldRef": {"resource": "limits.ephemeral-storage"}}}
    for group in CLUSTER_SPECS[name]["workerGroupSpecs"]:
        (container,) = group["template"]["spec"]["containers"]
        limits = container["resources"]["limits"]
        assert disk in container["env"] and "ephemeral-storage" in limits
        assert ("nvidia.com/gpu" in limits) == (group.get("labels") == {"flowmark/gpu": "true"})
        assert name == "cluster" or "nvidia.com/gpu" not in limits


def test_the_job_fits_the_gpu_pod_in_every_stage(parse):
    assert JOB["spec"]["clusterSelector"] == {"ray.io/cluster": CLUSTER["metadata"]["name"]}
    nodes = [
        group["template"]["spec"]["containers"][0]["resources"]["limits"]
        for group in CLUSTER["spec"]["workerGroupSpecs"]
        for _ in range(group["maxReplicas"])
    ]
    cpus, gpus = ([int(node.get(name, 0)) for node in nodes] for name in ("cpu", "nvidia.com/gpu"))
    args = parse(JOB["spec"]["entrypoint"])
    request = ResourceRequest(args.workers, args.device, args.cpus_per_worker, args.data_workers or ())
    for stage in load_recipe(args.preset).stages:
        resources = request.plan(Cluster(False, sum(cpus), sum(gpus), max(cpus), cores=0), stage)
        assert resources.device == "cuda" and resources.workers == sum(gpus) == 8
        assert resources.workers * resources.cpus_per_worker + resources.data_workers <= cpus[0] == 8 * 8


def test_the_ray_service_has_the_serve_config():
    assert yaml.safe_load(SERVICE["spec"]["serveConfigV2"]) == load("serve.yaml")


def test_compose_has_no_password_and_opens_ports_on_loopback():
    for service in load("compose.yaml")["services"].values():
        secrets = [value for name, value in service["environment"].items() if re.search("PASSWORD|KEY", name)]
        assert secrets and all(re.fullmatch(r"\$\{\w+:\?.*\}", value) for value in secrets)
        assert all(port.startswith("${BIND_ADDRESS:-127.0.0.1}:") for port in service.get("ports", ()))


@pytest.mark.parametrize("page", ["operations.md", "promotion.md", "training.md"])
def test_the_commands_in_a_guide_parse(page, parse):
    text = (CHECKOUT / "docs" / page).read_text()
    commands = re.findall(r"(?m)(?:^    | -- )((?:flowmark |python jobs/).*)", text)
    assert commands
    for command in commands:
        assert parse(command).handler
