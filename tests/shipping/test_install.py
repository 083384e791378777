"""Each way to install gives a small package that runs the main job from outside the checkout."""

import re
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

from tests.shipping.environments import Environment, from_conda_forge
from tests.support.native import ROOT

pytestmark = pytest.mark.xdist_group("wheel")

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
# The classifiers name each Python for which all dependencies have wheels.
NEWEST_PYTHON = max(re.findall(r"Python :: (3\.\d+)", " ".join(PROJECT["project"]["classifiers"])))


@pytest.fixture(scope="module")
def repaired(wheel, tmp_path_factory):
    """Without a patcher, auditwheel fails if the kernels need a library that manylinux does not promise."""
    folder = tmp_path_factory.mktemp("repaired")
    subprocess.run([sys.executable, "-m", "auditwheel", "repair", "--patcher=none", "-w", folder, wheel], check=True)
    (path,) = folder.iterdir()
    return path


@pytest.fixture(scope="module", params=["3.11", NEWEST_PYTHON])
def python(request, tmp_path_factory):
    if request.param == "{}.{}".format(*sys.version_info):
        return sys.executable
    return from_conda_forge(tmp_path_factory.mktemp("conda") / "python", f"python={request.param}") / "bin/python"


@pytest.fixture
def git_url(monkeypatch):
    """It builds only the portable kernels, which saves a minute. The wheel has them all."""
    monkeypatch.setenv("CMAKE_ARGS", "-Dtargets_x86_64=OFF")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.full
def test_the_wheel_holds_every_file_of_the_package_and_the_kernels(wheel):
    sources = (path for path in (ROOT / "src").rglob("*") if path.is_file() and path.suffix != ".pyc")
    expected = {path.relative_to(ROOT / "src").as_posix() for path in sources}
    assert {Path(name).suffix for name in expected} >= {".py", ".typed", ".html", ".css", ".js", ".wgsl"}
    with zipfile.ZipFile(wheel) as archive:
        packaged = {name for name in archive.namelist() if ".dist-info/" not in name and not name.endswith("/")}
    assert packaged == expected | {"adjudge/backends/cpu/adjudge_kernels.bin"}


@pytest.mark.full
def test_auditwheel_finds_a_manylinux_wheel_for_any_python(repaired):
    assert re.fullmatch(r"adjudge-[^-]+-py3-none-manylinux.*\.whl", repaired.name)


@pytest.mark.full
def test_the_base_install_gives_the_official_answers(base_install, tiny):
    base_install.check_answers(tiny)


@pytest.mark.full
def test_the_base_install_is_under_200_mb_and_has_no_other_runtime(base_install):
    """With bytecode, and without the pip and setuptools that a new environment starts with."""
    entries = [path for path in base_install.site.iterdir() if not re.match("pip|setuptools|pkg_res", path.name)]
    assert not [path for path in entries if re.match("torch|transformers|onnx", path.name)]
    size = sum(path.stat().st_size for entry in entries for path in (entry, *entry.rglob("*")) if path.is_file())
    print(f"the base install takes {size / 1e6:.0f} MB")
    assert size < 200e6


@pytest.mark.verify
@pytest.mark.parametrize("source", ["repaired", "git_url"])
def test_a_wheel_and_a_git_url_give_the_official_answers(python, source, request, tiny, tmp_path):
    environment = Environment.create(tmp_path, python)
    environment.run("pip", "install", "--no-compile", request.getfixturevalue(source))
    environment.check_answers(tiny)
