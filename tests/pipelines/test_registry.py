import subprocess
import sys

import mlflow.pyfunc
import pandas as pd
import pytest

from flowmark.errors import InputError
from flowmark.model.folder import SHIPPED
from flowmark.model.runtime import Model
from flowmark.storage.location import Location
from pipelines import registry
from pipelines.tracking import Experiment
from pipelines.training.job import FirstWeights
from tests.footage import frames_of

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def run_id(tmp_path_factory):
    """Of version 1, in the registry that a user gets with no set-up."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("MLFLOW_TRACKING_URI", raising=False)
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))
        experiment = Experiment()
        run_id = experiment.start_run("trial", {})
        assert registry.register(experiment.client, run_id, SHIPPED, {}) == "models:/flowmark/1"
        yield run_id


def test_a_model_is_registered_once_and_fetched_by_any_uri(run_id, tmp_path):
    client = registry.open_client()
    assert registry.register(client, run_id, SHIPPED, {}) == "models:/flowmark/1"
    with pytest.raises(InputError, match=r"Cannot get the model models:/flowmark@champion .* not found"):
        registry.download("models:/flowmark@champion", tmp_path / "none")
    client.set_registered_model_alias("flowmark", "champion", "1")
    for number, uri in enumerate(["models:/flowmark/1", "models:/flowmark@champion", f"runs:/{run_id}/model"]):
        assert Model(registry.download(uri, tmp_path / str(number))).fingerprint == Model().fingerprint
    for uri in ("models:/flowmark/1", "models:/flowmark@champion", "models:/flowmark/latest"):
        assert registry.pinned(uri) == "models:/flowmark/1"
    assert registry.pinned(f"runs:/{run_id}/model") == f"runs:/{run_id}/model"


def test_mlflow_marks_and_reads_files_with_a_version(run_id, source, key, tmp_path, monkeypatch):
    monkeypatch.setenv("FLOWMARK_KEY", key.secret.hex())
    plain, marked = str(tmp_path / "plain.png"), str(tmp_path / "marked.png")
    frames_of(source, 1)[0].to_image().save(plain)
    model = mlflow.pyfunc.load_model("models:/flowmark/1")
    assert model.metadata.signature.inputs.required_input_names() == ["file"]

    rows = [{"file": plain, "output": marked, "id": "0123456789abcdef"}, {"file": marked, "id": "f" * 16}]
    assert model.predict(pd.DataFrame(rows))["found"].tolist() == [True, False]
    answers = model.predict(pd.DataFrame({"file": [marked, plain, str(tmp_path / "missing.mp4")]}))
    assert answers["found"].tolist() == [True, False, False]
    assert answers["id"].tolist() == ["0123456789abcdef", None, None]
    assert answers["error"][:2].tolist() == [None, None] and "missing.mp4" in answers["error"][2]


def test_a_version_holds_no_pickle_and_loads_without_torch(run_id, tmp_path):
    folder = registry.download("models:/flowmark/1", tmp_path)
    added = {path.name for path in folder.iterdir()} - {path.name for path in SHIPPED.iterdir()}
    assert added - {"registered_model_meta"} == {"MLmodel", "python_env.yaml", "requirements.txt"}
    program = (
        f"import sys; sys.modules['torch'] = None; import mlflow.pyfunc; mlflow.pyfunc.load_model({str(folder)!r})"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_first_weights_are_known_by_their_exact_version_and_bring_their_recipe(run_id, tmp_path):
    registered, shipped = (FirstWeights.find(each, tmp_path) for each in ("models:/flowmark/latest", "shipped"))
    assert (registered.origin, shipped.origin) == ("models:/flowmark/1", "shipped")
    assert registered.recipe() == shipped.recipe()
    assert shipped.recipe().model == Model().config
    assert registered.is_on_driver_only and shipped.is_on_driver_only
    assert FirstWeights.find(str(SHIPPED), tmp_path) == FirstWeights(str(SHIPPED), Location.parse(SHIPPED))
