"""What a GPU machine without a network needs beside this checkout: `make gpu-kit`.

`pack` fills .whl/ on a machine with a network. `unpack` installs from it into one folder, for PYTHONPATH. The GPU
machine is Linux on x86-64, with torch, Triton, transformers, pytest, pytest-xdist and what they bring.
"""

import argparse
import ctypes
import hashlib
import re
import shutil
import subprocess
import sys
from importlib.resources import files
from pathlib import Path
from zipfile import ZipFile

ROOT = Path(__file__).parents[2]
KIT = ROOT / ".whl"
MOST_BYTES = 48 * 2**20  # with the checkout, it then travels in 64 MiB

WHEELS = [
    *("gguf", "llguidance>=1.9", "msgspec", "narwhals"),  # adjudge's own
    *("backports.zstd", "httptools", "prometheus-client", "starlette", "uvicorn>=0.35,<0.59", "uvloop"),  # its server's
    *("hypothesis", "sortedcontainers"),  # the tests'
    *("cffi", "pycparser", "rendercanvas", "wgpu"),  # Vulkan's
    *("laya==0.4.15", "annotated-types", "fastapi", "opentelemetry-api", "pydantic", "typing-inspection"),  # the peer
]
LOADERS = ["libvulkan1", "libegl1", "libglvnd0", "libopengl0", "libgl1", "libglx0"]  # NVIDIA's Vulkan driver needs them
_PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(17, 37))]
_KERNELS = "adjudge_kernels.bin"


def pack(python: str) -> None:
    """The CPU kernels are those of the installed adjudge, which spares the GPU machine their build."""
    shutil.rmtree(KIT, ignore_errors=True)
    KIT.mkdir()
    target = ["--only-binary=:all:", "--python-version", python, *(f"--platform={each}" for each in _PLATFORMS)]
    _pip("download", "--no-deps", "--dest", KIT, *target, *WHEELS)
    _pip("download", "--no-deps", "--dest", KIT, *target, _pinned_core())
    (KIT / _built_name()).write_bytes((files("adjudge.backends.cpu") / _KERNELS).read_bytes())
    download = ["apt-get", "-qq", "download", *(f"{name}:amd64" for name in LOADERS)]
    if not shutil.which("apt-get") or subprocess.run(download, cwd=KIT).returncode:
        print("the kit has no Vulkan loader, so the GPU machine needs its own; `apt-get update` may help")
    size = sum(path.stat().st_size for path in KIT.iterdir())
    print(f"{KIT.name}/ holds {size / 2**20:.1f} MiB for Python {python}")
    if size > MOST_BYTES:
        sys.exit(f"that is over {MOST_BYTES // 2**20} MiB; leave a wheel out")


def unpack(site: Path) -> None:
    """adjudge itself comes from the checkout, so an edit needs no new kit."""
    shutil.rmtree(site, ignore_errors=True)
    site.mkdir(parents=True)
    install = "install", "--no-index", "--no-deps", "--no-compile", "--target", site
    if wheels := sorted(KIT.glob("*.whl")):
        _pip(*install, *wheels)
    for package in KIT.glob("*.deb") if shutil.which("dpkg") else ():
        subprocess.run(["dpkg", "-x", package, site / "loaders"], check=True)
    if _loads(built := KIT / _built_name()):
        shutil.copytree(ROOT / "src/adjudge", site / "adjudge", ignore=shutil.ignore_patterns("__pycache__", _KERNELS))
        shutil.copy(built, site / "adjudge/backends/cpu" / _KERNELS)
    else:
        print("the kit has no CPU kernels for these sources and this system, so they are being built", flush=True)
        _pip(*install, "--no-build-isolation", ROOT)


def _pinned_core() -> str:
    """pydantic works with one version of its core."""
    with ZipFile(next(KIT.glob("pydantic-*.whl"))) as wheel:
        metadata = wheel.read(next(name for name in wheel.namelist() if name.endswith("/METADATA"))).decode()
    return re.findall(r"pydantic.core==[\w.]+", metadata)[0]


def _built_name() -> str:
    """It names the sources, so that kernels which were built before an edit are never used."""
    digest = hashlib.sha256()
    for path in sorted((ROOT / "native").rglob("*.*")):
        digest.update(path.read_bytes())
    return f"kernels-{digest.hexdigest()[:16]}.bin"


def _loads(library: Path) -> bool:
    try:
        ctypes.CDLL(str(library))
    except OSError:
        return False
    return True


def _pip(*arguments: object) -> None:
    command = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check", *map(str, arguments)]
    if subprocess.run(command).returncode:
        sys.exit("pip failed; `make gpu-kit GPU_PYTHON=3.N` must name the GPU machine's version of Python")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("pack").add_argument("python", help="the GPU machine's version, such as 3.12")
    commands.add_parser("unpack").add_argument("site", type=Path)
    options = parser.parse_args()
    pack(options.python) if options.command == "pack" else unpack(options.site)
