import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parent.parent


@pytest.mark.slow
def test_the_wheel_holds_all_of_the_package_and_nothing_else(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        held = {name for name in wheel.namelist() if ".dist-info/" not in name}
    own = (path for path in (ROOT / "tunerhub").rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    assert held == {str(path.relative_to(ROOT)) for path in own}


def pinned(file):
    pins = (line.split("==") for line in (ROOT / file).read_text().splitlines() if "==" in line)
    return {canonicalize_name(name): Version(version) for name, version in pins}


def test_each_lower_bound_is_the_oldest_version_that_the_tests_run_on():
    oldest, newest = pinned("constraints-oldest.txt"), pinned("constraints.txt")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [line for name, lines in project["optional-dependencies"].items() if name != "dev" for line in lines]
    for one in map(Requirement, project["dependencies"] + extras):
        [bound], name = one.specifier, canonicalize_name(one.name)
        assert (bound.operator, Version(bound.version)) == (">=", oldest[name]), one
        assert oldest[name] <= newest[name], one
