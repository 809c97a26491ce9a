"""The README's examples, run in an empty folder on the wheel with its `cluster` extra, and so without torch."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest

from pipelines.cli import full_parser
from tests.pipelines.commands import CHECKOUT
from tests.pipelines.processes import user_environment

README = (CHECKOUT / "README.md").read_text()
EXAMPLES = [
    shlex.split(command, comments=True)
    for block in re.findall(r"```sh\n(.*?)```", README, re.DOTALL)
    for command in re.split(r"\n|&&", block)
    if command.strip()
]
# These take minutes or never end. Other tests run them on smaller work.
ONLY_PARSED = ("train", "serve", "promote")


def files_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"}


@pytest.mark.slow
@pytest.mark.parametrize("package", ["flowmark", "pipelines"])
def test_the_wheel_holds_every_file(package, wheel):
    assert files_in(wheel / package) == files_in(CHECKOUT / package)


@pytest.mark.slow
@pytest.mark.cluster
def test_the_examples_run(installed, tmp_path):
    environment = user_environment(tmp_path) | {"PYTHONPATH": ""}
    environment["PATH"] = f"{installed('cluster')}:{environment['PATH']}"
    printed = {}
    for words in EXAMPLES:
        if words[0] in ("mkdir", "cp") or (words[0] == "flowmark" and words[1] not in ONLY_PARSED):
            done = subprocess.run(words, cwd=tmp_path, env=environment, capture_output=True, text=True)
            assert done.returncode == 0, (words, done.stderr)
            printed[" ".join(words[1:3])] = done.stdout
    (video_id,) = re.findall(r"\b[0-9a-f]{16}\b", printed["embed sample.mp4"])
    assert video_id in printed["detect marked.mp4"]
    assert printed["verify marked.mp4"].startswith(f"intact, ID {video_id}")
    assert video_id in (tmp_path / "report.html").read_text()
    assert "masters/sample.mp4" in printed["detect copies/sample.mp4"]


def test_the_other_examples_name_real_options_and_scripts():
    commands = [words[1:] for words in EXAMPLES if words[0] == "flowmark"]
    assert {full_parser().parse_args(words).command for words in commands} >= set(ONLY_PARSED)
    scripts = [word for words in EXAMPLES for word in words if word.startswith("jobs/")]
    assert scripts and all((CHECKOUT / script).is_file() for script in scripts)


@pytest.mark.parametrize("page", [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))], ids=lambda p: p.name)
def test_links_between_pages_lead_somewhere(page):
    for target, heading in re.findall(r"]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / Path(target or page.name)
        assert linked.exists(), target
        if heading:
            headings = re.findall(r"(?m)^#+ (.*)", linked.read_text().lower())
            assert heading in [re.sub(r"[^\w-]", "", each.replace(" ", "-")) for each in headings], (target, heading)
