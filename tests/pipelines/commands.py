"""Running FlowMark's commands in the test's own process, which saves seconds of imports each time."""

import io
import runpy
import subprocess
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest.mock import patch

from pipelines.cli import main

CHECKOUT = Path(__file__).parents[2]


def flowmark_here(*arguments):
    return _captured(lambda: main([str(each) for each in arguments]))


def job_here(script, *arguments):
    def run():
        with patch("sys.argv", [script, *map(str, arguments)]):
            runpy.run_path(str(CHECKOUT / script))

    return _captured(run)


def _captured(run):
    with redirect_stdout(io.StringIO()) as stdout, redirect_stderr(io.StringIO()) as stderr:
        try:
            code = run()
        except SystemExit as exit:
            code = exit.code
    return subprocess.CompletedProcess([], code, stdout.getvalue(), stderr.getvalue())
