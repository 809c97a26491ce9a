import json
import os
import signal
import subprocess
import sys
import time

import av
import pytest

from pipelines.cli import main
from tests.footage import scene, write_video

HEAVY = ("torch", "ray", "mlflow", "pandas")
FLOWMARK = [sys.executable, "-c", "from pipelines.cli import main; raise SystemExit(main())"]
KEY = "0123456789abcdef" * 4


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


@pytest.mark.slow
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


@pytest.mark.parametrize("option", ["--key-file", "--ledger", "--id", "--model"])
def test_a_repeat_is_refused_where_only_one_can_count(option, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["embed", "a.mp4", "b.mp4", option, "one", option, "two"])
    assert f"{option}: this command takes only one" in capsys.readouterr().err


@pytest.mark.parametrize("typed", [KEY, KEY.upper()[:-1], f"0x{KEY}\n", " ".join([KEY[:16]] * 4), f"key={KEY}"])
@pytest.mark.parametrize(
    "line",
    [
        *("detect SOURCE --expect KEY", "detect SOURCE --key-file KEY", "detect SOURCE --ledger KEY", "detect KEY"),
        *("detect SOURCE KEY", "detect SOURCE --device KEY", "verify SOURCE --frames KEY", "KEY", "ledger --id KEY"),
    ],
)
def test_a_key_in_the_wrong_place_is_never_shown(line, typed, source, capsys):
    try:
        code = main([{"SOURCE": str(source), "KEY": typed}.get(word, word) for word in [*line.split(), "--json"]])
    except SystemExit as usage:
        code = usage.code
    assert code == 2 and KEY[:16] not in "".join(capsys.readouterr()).lower()


def test_names_in_errors_send_the_terminal_no_command(capsys):
    assert main(["detect", "\x1b[2J.mp4"]) == 2
    assert r"\x1b[2J.mp4" in capsys.readouterr().err


def test_the_sample_replaces_nothing(run, tmp_path):
    (tmp_path / "mine.mp4").write_text("precious")
    assert [run("sample", name)[0] for name in ("a.mp4", "a.mp4", "mine.mp4", ".", "absent/a.mp4")] == [0, 0, 2, 2, 2]
    assert (tmp_path / "mine.mp4").read_text() == "precious"


@pytest.mark.parametrize(
    ("redirection", "cause"),
    [("sample a.mp4 >/dev/full", "No space left"), ("--help >/dev/full", "No space left"), ("ledger >&-", "is closed")],
)
def test_a_stdout_that_cannot_be_written_is_named(redirection, cause):
    done = subprocess.run(["sh", "-c", f'"$@" {redirection}', "sh", *FLOWMARK], capture_output=True, text=True)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and "stdout" in line and cause in line


def test_lack_of_memory_is_named(run, monkeypatch):
    monkeypatch.setattr("flowmark.cli.detect.open_model", lambda _: bytearray(1 << 60))
    code, result = run("detect", "a.mp4")
    assert code == 1 and result["error"].startswith("not enough memory")


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_no_file(stop, source, tmp_path):
    with subprocess.Popen(
        [*FLOWMARK, "embed", source, "out.mp4"],
        env=os.environ | {"FLOWMARK_KEY": KEY},
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
    ) as process:
        while not any(tmp_path.glob(".*/.*/out.mp4")) and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(stop)
        assert (process.stderr.read(), process.wait()) == ("flowmark: interrupted\n", 130)
    assert not list(tmp_path.iterdir())


def imported_by(*arguments):
    script = "import atexit, sys; atexit.register(lambda: print(*sys.modules)); from pipelines.cli import main; main()"
    return set(
        subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True).stdout.split()
    )


def test_help_imports_nothing_heavy():
    modules = imported_by("--help")
    assert "argparse" in modules and not modules & {*HEAVY, "numpy", "av", "cv2"}


@pytest.mark.slow
def test_marking_and_tracing_import_nothing_heavy(key, monkeypatch):
    write_video("a.mp4", scene(0, 4, 192, 160))
    monkeypatch.setenv("FLOWMARK_KEY", key.secret.hex())
    for arguments in (("embed", "a.mp4", "b.mp4", "--lossless", "--id", "1" * 16), ("verify", "b.mp4")):
        modules = imported_by(*arguments, "--device", "cpu")
        assert {"onnxruntime", "pyarrow.parquet"} <= modules and not modules & set(HEAVY)
