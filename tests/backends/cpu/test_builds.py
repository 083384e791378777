"""The kernels built in other ways, with the tests of ops and weights run on each build."""

import os
import re
import shutil
import struct
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import pytest

from tests.support.native import INTEGER_TESTS, ROOT, SUITE, build, cross_build, on_x86, run_suite_through, run_tests

pytestmark = pytest.mark.full
LONG_ATTENTION = "tests/backends/cpu/test_long_attention.py"


def runtime_library(name):
    return subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()


@pytest.mark.skipif(sys.platform != "linux", reason="preloads GCC's sanitizer runtime")
@pytest.mark.parametrize(("level", "sample"), [("-O0", 6), pytest.param("-O1", 1, marks=pytest.mark.verify)])
def test_kernels_under_asan_and_ubsan(tmp_path, level, sample):
    """Optimising takes longer than a sample of the tests takes without it."""
    options = "-DADJUDGE_SANITIZE=address,undefined", "-DCMAKE_CXX_COMPILER=g++", f"-DADJUDGE_SANITIZE_LEVEL={level}"
    run_tests(
        f"--sample={sample}",
        "tests/backends/cpu/test_ops.py",
        "tests/backends/cpu/test_bf16.py",
        LONG_ATTENTION,
        "tests/checkpoint/test_weights.py",
        "tests/test_parity.py::test_answers_have_the_same_bits_alone_in_any_batch_and_on_any_thread_count",
        ADJUDGE_KERNELS=build(tmp_path, *options),
        LD_PRELOAD=f"{runtime_library('libasan.so')} {runtime_library('libstdc++.so')}",
        ASAN_OPTIONS="detect_leaks=0",  # Python frees little at exit
    )


def python(code, **environment):
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture(scope="module")
def emulated(tmp_path_factory):
    """AVX-512 on SIMDe, with native/testing/matrix_model.cpp for its BF16 and for AMX."""
    if not Path("/usr/include/simde").exists():
        pytest.skip("needs SIMDe (Debian: libsimde-dev)")
    return build(tmp_path_factory.mktemp("emulated"), "-DADJUDGE_EMULATE_AVX512=ON", "-DCMAKE_CXX_FLAGS=-O1")


@on_x86
def test_avx512_and_amx_kernels_emulated(emulated):
    wanted = f"(test_ops and avx512 and not avx512bf16) or (amx and {INTEGER_TESTS}) or extensions or test_bf16"
    run_tests(*SUITE, LONG_ATTENTION, "-k", f"{wanted} or test_long_attention", ADJUDGE_KERNELS=emulated)


@on_x86
def test_compensated_keeps_the_float32_promise_with_room_to_spare(emulated, tiny):
    code = f"""
import adjudge, pathlib
from tests.support import recorded
tiny = pathlib.Path({str(tiny)!r})
with adjudge.load(tiny, device="cpu", precision="compensated", allow_truncation=True, decimals=17) as model:
    results = [result.to_dict() for result in model.decide_many(recorded.requests("tickets-250")[:4])]
    print(model.precision, recorded.largest_difference(results, "tickets-250", tiny))
"""
    precision, difference = python(code, ADJUDGE_KERNELS=emulated, ADJUDGE_ISA="amx").stdout.split()
    assert precision == "compensated" and float(difference) < 1e-5


@on_x86
@pytest.mark.parametrize(
    ("faults", "expected", "warnings"),
    [
        ("", "amx", 0),
        ("arch_prctl", "avx512bf16", 0),
        ("tdpbssd", "avx512bf16", 1),
        ("tdpbf16ps", "avx512bf16", 1),
        ("tdpbssd vdpbf16ps", "avx512", 1),
    ],
)
def test_a_set_that_is_refused_or_computes_wrongly_gives_way_to_the_next(emulated, small, faults, expected, warnings):
    code = f"""
import adjudge
for _ in range(2):
    with adjudge.load({str(small)!r}, device="cpu", threads=1) as model:
        print(model.device)
"""
    done = python(code, ADJUDGE_KERNELS=emulated, ADJUDGE_MODEL_FAULTS=faults, ADJUDGE_ISA="")
    assert done.stdout.count(f"({expected}, 1 thread)") == 2
    assert done.stderr.count(f"the amx kernels failed their self-check, so the CPU runs {expected};") == warnings
    assert len(done.stderr.splitlines()) == warnings


@on_x86
def test_the_installed_build_has_the_matrix_instructions_and_whole_tile_shapes():
    """The shapes are constants in the file, so there are no stores before `ldtilecfg` for a compiler to drop."""
    path = str(files("adjudge.backends.cpu") / "adjudge_kernels.bin")
    code = subprocess.check_output(["objdump", "--disassemble", "--no-show-raw-insn", path], text=True)
    mnemonics = set(re.findall(r"\t(\w+)", code))
    assert {"vcvtne2ps2bf16", "vdpbf16ps", "tdpbssd", "tdpbf16ps"} <= mnemonics
    assert {"tilezero", "tileloadd", "tileloaddt1", "tilestored", "tilerelease"} <= mnemonics
    shapes = set()
    for operand in re.findall(r"\tldtilecfg (.*)", code):
        start = int(re.search(r"\(%rip\) +# (?:0x)?(\w+)", operand)[1], 16)
        command = ["objdump", "--full-contents", f"--start-address={start}", f"--stop-address={start + 64}", path]
        dump = subprocess.check_output(command, text=True)
        shapes.add(bytes.fromhex("".join(re.findall(r"^ \w+ ((?:\w{8} ){4})", dump, re.MULTILINE))))
    assert shapes == {
        struct.pack("<B15x8H16x8B8x", 1, *[64] * 4, depth, depth, 64, 64, *[16] * 6, depth // 4, depth // 4)
        for depth in (32, 64)
    }


@pytest.fixture(scope="module", params=["-O1", pytest.param("-O3", marks=pytest.mark.verify)])
def arm_runner(request, tmp_path_factory):
    """A wheel is built with -O3, which takes four times as long."""
    if not shutil.which("aarch64-linux-gnu-g++") or not shutil.which("qemu-aarch64"):
        pytest.skip("needs a cross compiler and qemu (Debian: g++-aarch64-linux-gnu, qemu-user)")
    return cross_build(tmp_path_factory.mktemp("arm"), "Linux", "aarch64-linux-gnu-g++", level=request.param) / "runner"


@on_x86
@pytest.mark.parametrize(
    ("processor", "sets", "wanted"),
    [
        ("cortex-a53", "portable neon", "neon"),
        ("neoverse-n1", "portable neon dotprod", f"dotprod and {INTEGER_TESTS}"),
        ("max", "portable neon dotprod i8mm", f"i8mm and {INTEGER_TESTS}"),
    ],
)
def test_arm_kernels_under_qemu(request, arm_runner, tmp_path, processor, sets, wanted):
    """Each on a processor that has nothing newer, so a stray instruction faults. The sets share their float kernels."""
    command = ["qemu-aarch64", "-cpu", processor, str(arm_runner)]
    (memory := tmp_path / "memory").write_bytes(bytes(64))
    assert subprocess.check_output([*command, memory], input="", text=True).split()[1:] == sets.split()
    run_suite_through(command, wanted, sample=3 if "-O1" in request.node.name else 1)
