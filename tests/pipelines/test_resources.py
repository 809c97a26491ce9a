from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowmark.errors import InputError
from flowmark.training.recipe import load_recipe
from pipelines.cluster import Cluster
from pipelines.training.resources import ResourceRequest, Resources
from pipelines.training.stage import awaited

LAPTOP = Cluster(embedded=True, cpus=4, gpus=0, largest_node_cpus=4, cores=2)
SMALL_HEAD = Cluster(embedded=False, cpus=2, gpus=0, largest_node_cpus=2, cores=2)
GPU_CLUSTER = Cluster(embedded=False, cpus=256, gpus=8, largest_node_cpus=64, cores=0)
STAGES = FIRST, SECOND, THIRD = load_recipe("paper").stages


def test_defaults_follow_the_cluster_and_the_stage():
    assert (
        ResourceRequest().plan(LAPTOP, THIRD) == ResourceRequest().plan(SMALL_HEAD, THIRD) == Resources(1, "cpu", 1, 1)
    )
    assert ResourceRequest(workers=2).plan(LAPTOP, FIRST) == Resources(2, "cpu", 1, 1)
    assert ResourceRequest().plan(GPU_CLUSTER, SECOND) == Resources(8, "cuda", 1, 24, trainer_gpu=1)
    assert ResourceRequest().plan(GPU_CLUSTER, THIRD) == Resources(
        8, "cuda", 1, 56, trainer_gpu=0.75, embedder_gpu=0.25
    )
    assert ResourceRequest(device="cpu").plan(GPU_CLUSTER, THIRD) == Resources(1, "cpu", 1, 16)


@pytest.mark.parametrize(("given", "expected"), [((5,), [5, 5, 5]), ((2, 9), [2, 9, 9]), ((2, 3, 40), [2, 3, 40])])
def test_data_workers_can_be_given_for_each_stage(given, expected):
    assert [ResourceRequest(data_workers=given).plan(GPU_CLUSTER, stage).data_workers for stage in STAGES] == expected


def test_a_waiting_stage_names_the_first_thing_that_it_lacks():
    resources, started = ResourceRequest().plan(GPU_CLUSTER, THIRD), Counter()
    for role, count, expected in [
        ("trainer", 8, "8 of 8 trainer(s), with 1 CPU and 0.75 GPU each"),
        ("embedder", 8, "8 of 8 embedder(s), with 0.25 GPU each"),
        ("data worker", 50, "56 of 56 data worker(s), with 1 CPU each"),
        ("data worker", 6, "6 of 56 data worker(s), with 1 CPU each"),
    ]:
        assert awaited(resources, started) == expected
        started[role] += count
    assert awaited(resources, started) is None


@given(st.integers(1, 64), st.integers(2, 96), st.integers(0, 1))
def test_defaults_are_never_refused(nodes, node_cpus, node_gpus):
    cpus = nodes * node_cpus
    resources = ResourceRequest().plan(Cluster(False, cpus, nodes * node_gpus, node_cpus, cpus), THIRD)
    assert resources.workers * resources.cpus_per_worker + resources.data_workers <= cpus


@pytest.mark.parametrize(
    ("settings", "cluster", "message"),
    [
        ({"workers": 2}, SMALL_HEAD, "need 3 CPUs, and the cluster offers 2: the run would hang"),
        ({"data_workers": (9,)}, LAPTOP, "need 10 CPUs, and this machine offers 4"),
        ({"device": "cuda"}, LAPTOP, "need a GPU each, and this machine has 0"),
        ({"workers": 9}, GPU_CLUSTER, "need a GPU each, and the cluster has 8"),
        ({"workers": 1, "cpus_per_worker": 100}, GPU_CLUSTER, "the largest node has 64"),
        ({"data_workers": (4, 0)}, LAPTOP, "--data-workers is 0; it must be above 0"),
        ({"cpus_per_worker": 1.5}, LAPTOP, "whole number"),
        ({}, Cluster(False, 64e6, 8e6, 64, 0), "Say how many to train on"),
        ({"device": "tpu"}, LAPTOP, "one of auto, cpu, cuda"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, cluster, message):
    with pytest.raises(InputError, match=message):
        ResourceRequest(**settings).plan(cluster, THIRD)
