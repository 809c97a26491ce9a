import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from flowmark.model.folder import DECODER_GRAPH, SHIPPED
from pipelines import registry
from pipelines.tracking import Experiment
from tests.service.clients import wait_for
from tests.service.conftest import running


@pytest.mark.slow
@pytest.mark.cluster
def test_a_new_champion_drops_no_request_and_a_broken_one_is_passed_over(
    key, still, tmp_path, monkeypatch, service_log
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    experiment = Experiment()
    broken = shutil.copytree(SHIPPED, tmp_path / "broken")
    (broken / DECODER_GRAPH).write_bytes(b"not a graph")
    for folder in (SHIPPED, broken, SHIPPED):
        registry.register(experiment.client, experiment.start_run("candidate", {}), folder, {})

    def promote(version):
        experiment.client.set_registered_model_alias("flowmark", "champion", version)

    promote("1")
    answers, done = [], threading.Event()
    with (
        running(key, model="models:/flowmark@champion", model_poll_seconds=0.2) as client,
        ThreadPoolExecutor() as pool,
    ):
        marked = client.post("/v1/embed?id=00112233aabbccdd", content=still).content

        def keep_asking():
            while not done.is_set():
                answers.append(client.post("/v1/detect", content=marked))

        asking = pool.submit(keep_asking)
        try:
            promote("2")
            wait_for(lambda: answers and "Still serving models:/flowmark/1" in service_log.text)
            promote("3")
            wait_for(lambda: answers[-1].headers["x-flowmark-model"] == "models:/flowmark/3")
        finally:
            done.set()
        asking.result()
        assert client.get("/healthz").json()["model"] == "models:/flowmark/3"
    assert {answer.json()["id"] for answer in answers} == {"00112233aabbccdd"}
    assert {answer.headers["x-flowmark-model"] for answer in answers} == {"models:/flowmark/1", "models:/flowmark/3"}
