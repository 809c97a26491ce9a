"""What the commands refuse before they start Ray."""

import subprocess
import sys

import pytest

from pipelines.cli import main


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --stage 3", "set FLOWMARK_CORPUS"),
        ("train . --stage 4", "name one with --autoencoder"),
        ("train missing", "is not a folder"),
        ("train . --init missing", "Give the folder of a checkpoint"),
        ("train . --model-name a'b", "--model-name is"),
        ("promote 1 --model-name a'b", "--model-name is"),
        ("train . --preset finetune --init .", "has no recipe.json"),
        ("corpus . shards --clips-per-source 0", "must be 1 or more"),
        ("train . --run ../elsewhere", "letters, digits"),
        ("train . --workers 0", "must be above 0"),
        ("train . --storage ftp://runs", "BUCKET/PREFIX after s3://"),
        ("corpus missing shards", "is not a folder"),
    ],
)
def test_bad_arguments_exit_with_2(arguments, message, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FLOWMARK_CORPUS", raising=False)
    assert main(arguments.split()) == 2
    assert message in capsys.readouterr().err


def test_a_dashboard_address_is_not_taken_for_a_head(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("RAY_ADDRESS", "http://127.0.0.1:1")
    assert main(["train", str(tmp_path)]) == 2
    assert "Use `ray job submit`" in capsys.readouterr().err


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-c", "from pipelines.cli import main; main(['train', '--help'])"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "FLOWMARK_STORAGE" in done.stdout
    assert "pipelines.cli" in imported
    assert not imported & {"ray", "mlflow", "torch", "pyarrow"}
