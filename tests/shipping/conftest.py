"""One wheel serves all these tests, since the kernels take minutes to build without ccache."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.shipping import dockerfile
from tests.shipping.environments import Environment
from tests.support.native import ROOT


@pytest.fixture(scope="session")
def source_distribution(tmp_path_factory):
    """Unpacked."""
    folder = tmp_path_factory.mktemp("sdist")
    subprocess.run([sys.executable, "-m", "build", "--sdist", "--outdir", folder, ROOT], check=True)
    (archive,) = folder.iterdir()
    subprocess.run(["tar", "--extract", "--file", archive], cwd=folder, check=True)
    return folder / archive.name.removesuffix(".tar.gz")


@pytest.fixture(scope="session")
def wheel(source_distribution, tmp_path_factory):
    """Built by the images' command, from what is both in the source distribution and in their build context."""
    if sys.platform != "linux":
        pytest.skip("needs Linux")
    folder = tmp_path_factory.mktemp("wheel")
    (context := folder / "context").mkdir()
    for name in dockerfile.context_names():
        source = source_distribution / name
        (shutil.copytree if source.is_dir() else shutil.copy)(source, context / name)
    script = dockerfile.stages("Dockerfile")[0].pip_script(folder / "wheels")
    Environment(Path(sys.prefix)).run("sh", "-c", script, cwd=context, CCACHE_BASEDIR=str(context))
    (path,) = (folder / "wheels").iterdir()
    return path


@pytest.fixture(scope="session")
def base_install(wheel, tmp_path_factory):
    """Made by the CPU image's command."""
    environment, image = Environment.create(tmp_path_factory.mktemp("base")), dockerfile.stages("Dockerfile")[1]
    environment.run("sh", "-c", image.pip_script(wheel.parent), **image.variables("ARG"))
    return environment
