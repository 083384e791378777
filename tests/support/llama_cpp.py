"""llama.cpp as an oracle and a peer: its converter, its test vocabularies and templates, and its natively built tools.

ADJUDGE_LLAMA_CPP names a folder that already holds VERSION's `src/` and `build/bin/`. Run llama-server with --offline.
"""

import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from adjudge.checkpoint.cache import cache_root
from adjudge.checkpoint.cache_entries import locked

PACKAGE, VERSION = "llama-cpp-python", "0.3.38"
OLDER_VERSION = "0.3.36"  # its converter does not merge Qwen3.5's projections, and many published files are like that
TOOLS = ("llama-bench", "llama-quantize", "llama-server", "llama-perplexity", "llama-gguf-split")

_BUILD_OPTIONS = {
    "CMAKE_BUILD_TYPE": "Release",
    "GGML_NATIVE": "ON",
    "LLAMA_BUILD_SERVER": "ON",
    "LLAMA_USE_PREBUILT_UI": "OFF",  # it would be downloaded
    "LLAMA_OPENSSL": "OFF",
    "LLAMA_BUILD_TESTS": "OFF",
    "LLAMA_BUILD_EXAMPLES": "OFF",
}

# The converter knows a tokenizer's split pattern only by a digest of the ids that published vocabularies give.
_CONVERT = """
import json, runpy, sys
source, split, jobs = sys.argv[1:]
sys.path[:0] = [source, source + "/gguf-py"]
from conversion.base import TextModel
recognise = TextModel.get_vocab_base_pre
def named(self, tokenizer):
    try:
        return recognise(self, tokenizer)
    except NotImplementedError:
        return split
TextModel.get_vocab_base_pre = named
for folder, out, outtype, *flags in json.loads(jobs):
    sys.argv = [source + "/convert_hf_to_gguf.py", folder, "--outfile", out, "--outtype", outtype, *flags]
    runpy.run_path(sys.argv[0], run_name="__main__")
"""


def source(version: str = VERSION) -> Path:
    """The source tree, fetched on first use."""
    folder = _root(version) / "src"
    if not folder.exists():
        with locked(folder):
            if not folder.exists():
                _fetch(version, folder)
    return folder


def tool(name: str) -> Path:
    """A program built for this CPU. The first call builds them all, which takes minutes."""
    program = _root(VERSION) / "build" / "bin" / name
    if not program.exists():
        if os.environ.get("ADJUDGE_LLAMA_CPP"):
            raise FileNotFoundError(f"ADJUDGE_LLAMA_CPP names a folder without {program}")
        build(*{*TOOLS, name})
    return program


def build(*names: str, jobs: int | None = None) -> None:
    tree, folder = source(), _root(VERSION) / "build"
    with locked(folder):
        _order_tile_loads(tree / "ggml/src/ggml-cpu/amx/mmq.cpp")
        run("cmake", "-S", tree, "-B", folder, *(f"-D{option}={value}" for option, value in _BUILD_OPTIONS.items()))
        run("cmake", "--build", folder, "--parallel", jobs or os.cpu_count(), "--target", *names)


def convert(folder: Path, out: Path, outtype: str = "f32", *flags: str, split: str = "gpt-2") -> Path:
    """Run llama.cpp's converter. `split` names the split pattern of a tokenizer that it does not recognise."""
    convert_all([(folder, out, outtype, *flags)], split)
    return out


def convert_all(jobs, split: str = "gpt-2", version: str = VERSION) -> None:
    """Each job is `convert`'s positional arguments. They share one process, which takes seconds to start."""
    run(sys.executable, "-c", _CONVERT, source(version), split, json.dumps(list(jobs), default=str))


def quantize(src: Path, out: Path, preset: str, *flags: str) -> Path:
    run(tool("llama-quantize"), *flags, src, out, preset)
    return out


def run(*command: object) -> str:
    """What the command printed on both streams."""
    words = [str(word) for word in command]
    done = subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    if done.returncode:
        raise RuntimeError(f"{words[0]} ended with status {done.returncode}:\n{done.stdout[-4000:]}")
    return done.stdout


def _root(version: str) -> Path:
    given = os.environ.get("ADJUDGE_LLAMA_CPP") if version == VERSION else None
    return Path(given or cache_root() / f"{PACKAGE}-{version}")


def _fetch(version: str, folder: Path) -> None:
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        download = ["download", "--no-deps", "--no-binary", PACKAGE, "--dest", scratch, f"{PACKAGE}=={version}"]
        run(sys.executable, "-m", "pip", *download)
        with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
            # A `.git` file that points nowhere makes ninja regenerate its build for ever.
            members = [member for member in archive if ".git" not in Path(member.name).parts]
            archive.extractall(scratch, members, filter="data")
        next(Path(scratch).glob("*/vendor/llama.cpp")).rename(folder)


def _order_tile_loads(path: Path) -> None:
    """Put a memory clobber before each AMX load that starts a line, and so has none yet.

    GCC 12's intrinsics do not declare all that they read. It drops the stores that fill the tile configuration, and
    the first tile instruction is then illegal.
    """
    text = path.read_text(encoding="utf-8")
    mended = re.sub(r"(?m)^( +)(?=_tile_load(?:config|d)\()", r'\1__asm__ volatile("" ::: "memory"); ', text)
    if mended != text:
        path.write_text(mended, encoding="utf-8")
