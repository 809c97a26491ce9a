"""Environments that hold only what `pip install '.[EXTRA]'` would put there, made offline in about a second.

Each is a virtual environment with the real wheel, and links to the installed copies of the libraries that the wheel's
own metadata asks for.
"""

import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import PathDistribution, distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.pipelines.commands import CHECKOUT

NAME = "flowmark-video"


def unpacked_wheel(folder):
    for package in ("flowmark", "pipelines"):
        shutil.copytree(CHECKOUT / package, folder / "source" / package, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(CHECKOUT / name, folder / "source")
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--disable-pip-version-check"]
    install = [sys.executable, "-m", "pip", "install", "-q", *offline, "--target", folder / "site", folder / "source"]
    subprocess.run(install, check=True)
    return folder / "site"


def libraries(wheel, extra):
    """The distributions that an install needs, by name."""
    found, seen, wanted = {NAME: PathDistribution(next(wheel.glob("*.dist-info")))}, set(), {(NAME, ""), (NAME, extra)}
    while wanted:
        seen.add(asked := wanted.pop())
        name, its_extra = asked
        for needed in map(Requirement, found.setdefault(name, distribution(name)).requires or ()):
            if not needed.marker or needed.marker.evaluate({"extra": its_extra}):
                wanted |= {(canonicalize_name(needed.name), each) for each in ("", *needed.extras)} - seen
    return found


def install(wheel, extra, folder):
    """Gives the environment's `bin`."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    for library in libraries(wheel, extra).values():
        tops = {line.partition(",")[0].partition("/")[0] for line in library.read_text("RECORD").splitlines()}
        for top in tops - {"..", "bin", "__pycache__"}:
            if not (site / top).is_symlink():
                (site / top).symlink_to(library.locate_file(top))
    script = (wheel / "bin/flowmark").read_text()
    (command := folder / "bin/flowmark").write_text(f"#!{folder}/bin/python\n{script[script.index('import ') :]}")
    command.chmod(0o755)
    return folder / "bin"
