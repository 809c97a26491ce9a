import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowmark.errors import InputError
from pipelines.cluster import Cluster
from pipelines.training.resources import Request, Resources

LAPTOP = Cluster(embedded=True, cpus=4, gpus=0, largest_node_cpus=4, cores=2)
SMALL_HEAD = Cluster(embedded=False, cpus=2, gpus=0, largest_node_cpus=2, cores=2)
GPU_CLUSTER = Cluster(embedded=False, cpus=256, gpus=8, largest_node_cpus=64, cores=256)


def test_defaults_follow_the_cluster():
    assert Request().plan(LAPTOP) == Request().plan(SMALL_HEAD) == Resources(1, False, 1, 1)
    assert Request(workers=2).plan(LAPTOP) == Resources(2, False, 1, 1)
    assert Request().plan(GPU_CLUSTER) == Resources(8, True, 1, 128)


@given(st.integers(1, 64), st.integers(2, 96), st.integers(0, 1))
def test_defaults_are_never_refused(nodes, node_cpus, node_gpus):
    cpus = nodes * node_cpus
    resources = Request().plan(Cluster(False, cpus, nodes * node_gpus, node_cpus, cpus))
    assert resources.workers * resources.cpus_per_worker + resources.data_workers <= cpus


@pytest.mark.parametrize(
    ("settings", "cluster", "message"),
    [
        ({"workers": 2}, SMALL_HEAD, "need 3 CPUs, and the cluster offers 2: the run would hang"),
        ({"data_workers": 9}, LAPTOP, "need 10 CPUs, and this machine offers 4"),
        ({"device": "cuda"}, LAPTOP, "need a GPU each, and this machine has 0"),
        ({"workers": 9}, GPU_CLUSTER, "need a GPU each, and the cluster has 8"),
        ({"workers": 1, "cpus_per_worker": 100}, GPU_CLUSTER, "the largest node has 64"),
        ({"data_workers": 0}, LAPTOP, "--data-workers is 0; it must be above 0"),
        ({"cpus_per_worker": 1.5}, LAPTOP, "whole number"),
        ({"device": "tpu"}, LAPTOP, "one of auto, cpu, cuda"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, cluster, message):
    with pytest.raises(InputError, match=message):
        Request(**settings).plan(cluster)
