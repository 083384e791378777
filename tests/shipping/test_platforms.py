"""As near to Windows and macOS as Linux gets: MinGW's build under Wine, and Clang's for Arm under qemu."""

import os
import shutil
import subprocess
import sys
import tomllib

import pytest

from adjudge.checkpoint.cache import cache_root
from tests.shipping.environments import from_conda_forge
from tests.support.native import INTEGER_TESTS, ROOT, cross_build, on_x86, run_suite_through

pytestmark = [pytest.mark.verify, on_x86]

MINGW = "x86_64-w64-mingw32-g++-posix"


@pytest.fixture(scope="module")
def wine(tmp_path_factory):
    """The variables for a Wine of its own, which installs no add-ons, and takes the C runtime that Python brings."""
    if not shutil.which(MINGW) or not shutil.which("wine"):
        pytest.skip("needs MinGW and Wine (Debian: g++-mingw-w64-x86-64-posix, wine, wine64)")
    prefix = tmp_path_factory.mktemp("wine")
    overrides = "mscoree,mshtml,winemenubuilder.exe,winedbg.exe=;ucrtbase=n,b"
    variables = {"WINEPREFIX": str(prefix), "WINEDEBUG": "-all", "WINEDLLOVERRIDES": overrides}
    yield variables
    subprocess.run(["wineserver", "--wait"], env=os.environ | variables, check=True)
    shutil.rmtree(prefix)  # 700 MB


@pytest.fixture(scope="module")
def windows_build(wine, tmp_path_factory):
    return cross_build(tmp_path_factory.mktemp("mingw"), "Windows", MINGW)


@pytest.fixture
def windows_python(windows_build, tmp_path):
    """With adjudge's files and its dependencies' wheels for Windows. Wine 8 lacks calls that newer Pythons make."""
    from packaging.requirements import Requirement

    folder = from_conda_forge(tmp_path / "python", "--platform", "win-64", "python=3.11")
    project, site = tomllib.loads((ROOT / "pyproject.toml").read_text()), folder / "Lib/site-packages"
    # pip would judge the markers by the system that it runs on.
    windows = {"sys_platform": "win32", "python_version": "3.11"}
    needed = map(Requirement, [*project["project"]["dependencies"], *project["dependency-groups"]["smoke"], "colorama"])
    names = [f"{each.name}{each.specifier}" for each in needed if not each.marker or each.marker.evaluate(windows)]
    target = "--platform=win_amd64", "--python-version=3.11", "--only-binary=:all:", f"--target={site}"
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", *target, *names], check=True)
    shutil.copytree(ROOT / "src/adjudge", site / "adjudge")
    shutil.copy(windows_build / "adjudge_kernels.bin", site / "adjudge/backends/cpu")
    missing = ROOT / "native/testing/process_prng.cpp"
    subprocess.run([MINGW, "-shared", "-static", missing, "-o", folder / "bcryptprimitives.dll"], check=True)
    return folder / "python.exe"


def test_the_dll_needs_only_windows_own(windows_build):
    headers = subprocess.check_output(["objdump", "-p", windows_build / "adjudge_kernels.bin"], text=True)
    assert {line.split()[-1] for line in headers.splitlines() if "DLL Name:" in line} == {"KERNEL32.dll", "msvcrt.dll"}


def test_mingws_kernels_under_wine(windows_build, wine):
    run_suite_through(["wine", windows_build / "runner.exe"], "the_reference or extensions or test_bf16", **wine)


def test_the_commands_on_windows_python_under_wine(windows_python, wine, tiny):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    variables = inherited | wine | {"XDG_CACHE_HOME": f"Z:{cache_root().parent}", "HF_HUB_OFFLINE": "1"}
    command = "wine", windows_python, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/shipping/check_smoke.py"

    done = subprocess.run(command, cwd=ROOT, env=variables, input=b"", capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode(errors="replace")


def test_clangs_kernels_for_arm_under_qemu(tmp_path):
    clang = shutil.which("clang++-16") or shutil.which("clang++")
    if not clang or not shutil.which("aarch64-linux-gnu-g++") or not shutil.which("qemu-aarch64"):
        pytest.skip("needs Clang, Arm's libraries and qemu (Debian: clang-16, g++-aarch64-linux-gnu, qemu-user)")
    cross_build(tmp_path, "Linux", clang, "-DCMAKE_CXX_COMPILER_TARGET=aarch64-linux-gnu")
    runner = "qemu-aarch64", "-cpu", "max", tmp_path / "runner"
    run_suite_through(runner, f"the_reference and (neon or ((dotprod or i8mm) and {INTEGER_TESTS}))")
