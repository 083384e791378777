"""The kernels as Triton compiles them for each generation of GPU. `test_isolated.py` runs this file."""

import gc
import re

import pytest
import torch
import triton
import triton.language as tl

from adjudge.backends.cuda import device
from adjudge.backends.cuda.modes import MODES
from adjudge.checkpoint.weights.formats import FORMATS
from adjudge.loading.families import open_encoder
from adjudge.plan.batch import TokenSequence, pack
from adjudge.plan.cache import CacheSize, Chunk, pack_chunks
from tests.backends.cuda import compiler, plans
from tests.backends.cuda.fake_gpus import Machine
from tests.backends.cuda.plans import open_cuda
from tests.support.checkpoints import random_laya

TARGETS = [
    pytest.param(capability, name, id=f"sm_{capability}-{name}")
    for capability in (75, 80, 90, 100, 120)
    for name, mode in MODES.items()
    if capability >= mode.oldest_capability
]
_FIRST_FORMATS = ["BF16", "F8_E4M3", "Q4_K"]
DECODER_TARGETS = [
    pytest.param(90, "compensated", _FIRST_FORMATS, ["Qwen3", "DeepSeek"], id="sm_90"),
    pytest.param(75, "fp32", ["Q6_K"], ["SmolLM2"], id="sm_75"),
    pytest.param(
        90, "compensated", [name for name in FORMATS if name not in _FIRST_FORMATS], ["Qwen3.5"], id="more-90"
    ),
    pytest.param(80, "compensated", list(FORMATS), ["SmolLM2", "Qwen3", "Qwen3.5", "DeepSeek"], id="more-80"),
    pytest.param(90, "fp16", ["Q4_0"], ["SmolLM2"], id="more-fp16"),
]
on_sm_90 = pytest.mark.parametrize("capability", [pytest.param(90, id="sm_90")])


@pytest.fixture(scope="module")
def large_plan(tmp_path_factory):
    """The English checkpoint's shapes. Its other 25 layers repeat these kernels."""
    return open_encoder(random_laya(tmp_path_factory.mktemp("large"), "large", encoder={"num_hidden_layers": 3})).plan


@pytest.fixture
def machine(monkeypatch, capability):
    machine = Machine(monkeypatch, capability, compute=False)
    compiler.install(monkeypatch, machine, capability)
    monkeypatch.setattr(device, "batch_tokens_for", lambda _: 256)
    return machine


def spilled(binary):
    usage = compiler.resources(binary)
    return usage["STACK"] + usage["LOCAL"]


def uses(binary, word):
    return any(word in instruction for instruction in compiler.instructions(binary))


def assert_sound(binaries, capability, precision):
    assert [compiler.describe(binary) for binary in binaries if spilled(binary)] == []
    assert [compiler.describe(binary) for binary in binaries if uses(binary, "tf32")] == []
    for binary in binaries:
        multiplies = binary.name.endswith(("_attention", "_gemm")) and compiler.constants(binary).get("ROWS") != 1
        assert uses(binary, "mma") == (multiplies and precision != "fp32" and capability >= 80)
        assert compiler.resources(binary)["REG"] * 32 * binary.metadata.num_warps <= 2**16
        # Triton has checked it against this generation's shared memory. 8.6 has less, and runs the tiles of 8.0.
        assert capability != 80 or binary.metadata.shared <= 1024 * compiler.SHARED_KIB[89]
        if multiplies and binary.name.endswith("_gemm") and precision == "compensated":
            assert re.search(r"tt\.dot %\w+, %\w+, %cst", binary.asm["ttir"]), "every sum stays in the tensor cores"


@pytest.mark.parametrize(("capability", "precision"), TARGETS)
def test_every_kernel_compiles_without_spills_or_tf32(machine, monkeypatch, large_plan, capability, precision):
    monkeypatch.setattr(device, "batch_tokens_for", lambda _: 1024)  # enough for the large tiles of a product
    for plan in large_plan, plans.other_variants(64), plans.other_variants(128):
        open_cuda(plan, precision).close()
    binaries = compiler.binaries()
    products = {"_attention", "_exact_gemm"} if MODES[precision].exact else {"_attention"}
    assert {binary.name for binary in binaries} == products | {"_mean_rows", "_rope", "_rowwise", "_stored_gemm"}
    assert_sound(binaries, capability, precision)


@pytest.mark.parametrize(("capability", "precision", "formats", "heads"), DECODER_TARGETS)
def test_decoder_kernels_compile_without_spills_or_tf32(machine, capability, precision, formats, heads):
    attention = (
        plans.paged_attention(*plans.HEADS[name], window=4095 if name == "SmolLM2" else None) for name in heads
    )
    blocks = (plans.paged_attention(*plans.HEADS[name], causal=False) for name in heads if name == "Qwen3.5")
    for plan in plans.stored_gemms(*formats), *attention, *blocks:
        open_cuda(plan, precision).close()
    assert {"_stored_gemm", "_paged_attention"} <= {binary.name for binary in compiler.binaries()}
    assert_sound(compiler.binaries(), capability, precision)


@pytest.mark.parametrize("capability", [80, 90], ids="sm_{}".format)
def test_the_kernels_of_a_decode_step_and_the_delta_rule_compile_without_spills(machine, capability):
    for plan in plans.attention_layer(), plans.hybrid_layer():
        open_cuda(plan).close()
    binaries = {binary.name: binary for binary in compiler.binaries()}
    assert {"_gemv", "_prepare_heads", "_find_candidates", "_chunked_delta"} <= binaries.keys()
    assert any(uses(binary, "dp4a") for binary in compiler.binaries())
    assert_sound(compiler.binaries(), capability, "compensated")


@on_sm_90
def test_the_other_decoder_kernels_compile_and_none_after_warm_up(machine, capability):
    size = CacheSize(pages=100, slots=70)
    for plan in plans.hybrid_layer(), plans.paged_attention(*plans.HEADS["Qwen3"]):
        executor = open_cuda(plan)
        executor.reserve_cache(size)
        before = len(compiler.binaries())
        for lengths in [1], [1] * 3, [17, 200], [1] * 70, [301]:
            chunks = [Chunk([0] * length, 5, range(20), slot=slot) for slot, length in enumerate(lengths)]
            executor._run(pack_chunks(plan, size, chunks))
        assert len(compiler.binaries()) == before
        executor.close()
    assert {"_gated_delta", "_route", "_sort_pairs"} <= {binary.name for binary in compiler.binaries()}
    assert_sound(compiler.binaries(), capability, "compensated")


@on_sm_90
@pytest.mark.parametrize("precision", ["fp32", "compensated"])
def test_after_warm_up_nothing_is_compiled_and_no_memory_waits_for_the_collector(machine, request, precision):
    _, plan = plans.encoder_layer()
    executor = open_cuda(plan, precision)
    request.addfinalizer(gc.enable)
    gc.disable()
    before = len(compiler.binaries()), len(machine.places), machine.launches
    for lengths in [1], [17, 200], [1] * 70, [257], [999, 2001]:
        executor._run(
            pack(plan, [TokenSequence([0], ids=[0] * length) for length in lengths])
        )  # its results are not computed
    assert (len(compiler.binaries()), len(machine.places)) == before[:2] and machine.launches > before[2]
    executor.close()
    assert not machine.places


@on_sm_90
def test_a_second_start_finds_its_kernels_on_disk(machine, monkeypatch, tmp_path, capability):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.knobs.compilation, "listener", lambda cache_hit, **_: hits.append(cache_hit))
    for expected in False, True:
        hits = []
        compiler.install(monkeypatch, machine, capability)
        open_cuda(plans.encoder_layer()[1], "auto").close()
        assert set(hits) == {expected}


@on_sm_90
def test_the_checks_would_notice_spills_and_tf32(machine):
    x = torch.empty((64, 64), dtype=torch.float32, device=torch.device("cuda", 0))
    binary = _square[(1,)](x, maxnreg=32, num_warps=1, enable_fp_fusion=True)
    assert spilled(binary) and uses(binary, "tf32")


@triton.jit
def _square(x):
    pointers = x + 64 * tl.arange(0, 64)[:, None] + tl.arange(0, 64)[None, :]
    tl.store(pointers, tl.dot(tl.load(pointers), tl.load(pointers)))
