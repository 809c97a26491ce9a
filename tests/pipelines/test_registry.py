import pytest

from flowmark.errors import InputError
from pipelines import registry


def test_a_model_is_registered_once_and_fetched_by_any_uri(tmp_path, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    model = tmp_path / "model"
    model.mkdir()
    (model / "config.json").write_text("{}")
    client = registry.open_client()
    run_id = client.create_run(client.create_experiment("trial", str(tmp_path / "artifacts"))).info.run_id

    assert [registry.register(client, run_id, model, {}) for _ in range(2)] == ["models:/flowmark/1"] * 2
    with pytest.raises(InputError, match=r"Cannot get the model models:/flowmark@champion .* not found"):
        registry.download("models:/flowmark@champion", tmp_path / "none")
    client.set_registered_model_alias("flowmark", "champion", "1")
    for number, uri in enumerate(["models:/flowmark/1", "models:/flowmark@champion", f"runs:/{run_id}/model"]):
        assert (registry.download(uri, tmp_path / str(number)) / "config.json").read_text() == "{}"
    for uri in ("models:/flowmark/1", "models:/flowmark@champion", "models:/flowmark/latest"):
        assert registry.pinned(uri) == "models:/flowmark/1"
    assert registry.pinned(f"runs:/{run_id}/model") == f"runs:/{run_id}/model"
