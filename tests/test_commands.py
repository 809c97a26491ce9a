import json
import subprocess
import sys

import av
import pytest

from pipelines.cli import main

HEAVY = ("torch", "ray", "mlflow")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.delenv("FLOWMARK_KEY", raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(capsys):
    def run(*arguments):
        code = main([*map(str, arguments), "--json"])
        return code, json.loads(capsys.readouterr().out)

    return run


def test_the_sample_is_marked_read_and_verified(run, tmp_path):
    assert run("sample", "sample.mp4")[0] == 0
    code, embedded = run("embed", "sample.mp4", "marked.mp4", "--id", "0xC0FF-EE00-1234-5678")
    assert (code, embedded["id"], embedded["frames"]) == (0, "c0ffee0012345678", 132)
    with av.open("marked.mp4") as container:
        assert container.streams.audio[0].codec_context.name == "aac"
    code, detected = run("detect", "marked.mp4")
    assert (code, detected["found"], detected["id"], detected["word"]) == (0, True, embedded["id"], embedded["word"])
    code, verified = run("verify", "marked.mp4", "--report", "report.html")
    assert (code, verified["verdict"], verified["edits"]) == (0, "intact", [])
    assert embedded["id"] in (tmp_path / "report.html").read_text()
    code, refusal = run("embed", "sample.mp4", "marked.mp4")
    assert code == 2 and "exists" in refusal["error"]


def test_no_mark_exits_with_1(source, monkeypatch, capsys):
    monkeypatch.setenv("FLOWMARK_KEY", "ab" * 32)
    assert main(["detect", str(source)]) == 1
    assert capsys.readouterr().out == "no mark\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("detect", "SOURCE"), "No key"),
        (("embed", "missing.mp4", "out.mp4"), "missing.mp4"),
        (("embed", "SOURCE", "out.mp4", "--id", "12"), "2 hex digits"),
        (("embed", "SOURCE", "out.mp4", "--model", "."), "not a model folder"),
        (("verify", "SOURCE", "--report", "report.mp4"), "must end in .html"),
    ],
)
def test_bad_input_exits_with_2_and_makes_nothing(arguments, cause, run, source, tmp_path):
    code, result = run(*(source if argument == "SOURCE" else argument for argument in arguments))
    assert code == 2 and cause in result["error"]
    assert not list(tmp_path.iterdir())


def imported_by(*arguments):
    script = "import atexit, sys; atexit.register(lambda: print(*sys.modules)); from pipelines.cli import main; main()"
    return set(
        subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True).stdout.split()
    )


def test_help_imports_nothing_heavy():
    modules = imported_by("--help")
    assert "argparse" in modules and not modules & {*HEAVY, "numpy", "av", "cv2"}


def test_reading_a_file_imports_neither_torch_nor_ray(marked, key, monkeypatch):
    monkeypatch.setenv("FLOWMARK_KEY", key.secret.hex())
    modules = imported_by("verify", marked, "--device", "cpu")
    assert "onnxruntime" in modules and not modules & set(HEAVY)
