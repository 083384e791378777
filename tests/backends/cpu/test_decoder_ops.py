import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from adjudge.backends.cpu import open_cpu
from adjudge.backends.cpu.abi import supported_isas
from adjudge.backends.cpu.executor import CpuExecutor
from adjudge.backends.reference import ReferenceExecutor
from adjudge.checkpoint.weights.formats import CODEBOOK_FORMATS, FORMATS, QUANTIZED_FORMATS
from adjudge.checkpoint.weights.tensor import Tensor
from adjudge.errors import DeviceError
from adjudge.plan.cache import PAGE_TOKENS, CacheSize, Chunk, is_bidirectional, pack_chunks
from adjudge.plan.trace import Trace
from tests.support import decoder_cases
from tests.support.decoder_cases import CASES, Case, run

each_isa = pytest.mark.parametrize("isa", supported_isas())
WHOLE = [2**20]
# `int8` changes the products of quantized weights, and the format of the pages.
INT8_CASES = [name for name in CASES if "Q" in name or "MXFP4" in name or name.startswith("cached")]
MODES = [*((name, "fp32") for name in CASES), *((name, "int8") for name in INT8_CASES)]


@pytest.fixture(autouse=True)
def as_parts_of_decoders(monkeypatch):
    """Without a cache, a plan would pass for an encoder, whose `int8` runs in bf16 on AMX."""
    monkeypatch.setattr("adjudge.backends.cpu.arithmetic.is_decoder", lambda plan: True)


@each_isa
@pytest.mark.parametrize("name", CASES)
def test_op_matches_the_reference(name, isa):
    decoder_cases.check(name, lambda plan: CpuExecutor(plan, 2, isa))


@each_isa
@pytest.mark.parametrize("name", INT8_CASES)
def test_int8_is_near_the_reference(name, isa):
    # F16 keeps 11 bits of a key or value, and a byte 7 of a group's largest activation.
    decoder_cases.check(name, lambda plan: CpuExecutor(plan, 2, isa, "int8"), 2e-3 if "cached" in name else 2e-2)


@each_isa
@pytest.mark.parametrize(("name", "precision"), MODES)
def test_a_token_has_the_same_bits_however_it_is_chunked_and_batched(name, precision, isa):
    plan, sequences = decoder_cases.build(name)
    steps = (1, 4, 1, 7, 1, 1, 1, 17)
    together = run(CpuExecutor(plan, 3, isa, precision), sequences, steps if is_bidirectional(plan) else WHOLE)
    for ids, expected in zip(sequences, together, strict=True):
        (alone,) = run(CpuExecutor(plan, 1, isa, precision), [ids], steps)
        assert [matrix.tobytes() for matrix in alone] == [matrix.tobytes() for matrix in expected]


@each_isa
@settings(max_examples=80)
@given(
    format=st.sampled_from(QUANTIZED_FORMATS),
    blocks=st.integers(1, 19),
    width=st.integers(1, 200),
    tokens=st.sampled_from([1, 2, 3, 5, 8, 12, 13, 50, 301]),
    threads=st.integers(1, 5),
)
def test_integer_products_are_exact_on_activations_that_bytes_hold(isa, format, blocks, width, tokens, threads):
    """Runs of the extremes, which would saturate a careless dot product, are among them."""
    case, values = Case("exact"), FORMATS[format].block_values
    depth = values * (blocks if values == 32 else blocks % 4 + 1)
    table = case.rng.integers(-127, 128, (97, depth)).astype(np.float32)
    table[:, ::16], table[:20], table[20:40] = 127, 127, -127
    # Without VNNI, which `avx512` may lack, the values of a run share the range.
    if isa in ("avx2", "avx512") and format in ("Q8_0", "IQ4_NL", "IQ4_XS"):
        table = np.where(np.arange(depth) % 16 == 0, table, table.clip(-20, 20))
        table[:, 1::16] = 0
    table *= np.repeat(2.0 ** case.rng.integers(-9, -5, (97, depth // 32)), 32, axis=1)
    x = case.trace.embed(Tensor("bytes", "F32", table), "ids")
    plan, sequences = case.trace.plan(case.trace.linear(x, case.matrix(width, depth, format))), case.sequences(tokens)
    executors = CpuExecutor(plan, threads, isa, "int8"), ReferenceExecutor(plan)
    np.testing.assert_allclose(*(run(executor, sequences, WHOLE) for executor in executors), rtol=0, atol=1e-4)


@each_isa
def test_the_largest_weights_times_activations_that_round_up_do_not_saturate(isa):
    blocks = np.zeros((2, 1), FORMATS["Q8_0"].dtype)
    blocks["d"], blocks["low"][0], blocks["low"][1] = 1, 127, 128
    # Each row has more of its values large, so that each limit on their sums is met in turn.
    table = np.float32(np.arange(32) <= np.arange(32)[:, None])
    x = (trace := Trace()).embed(Tensor("even", "F32", np.concatenate([table, -table])), "ids")
    plan = trace.plan(trace.linear(x, Tensor("largest", "Q8_0", blocks)))
    ((ours,),) = run(CpuExecutor(plan, 1, isa, "int8"), [list(range(64))])
    # A value is at least 31 steps, and so within 1/62 of its rounding.
    np.testing.assert_allclose(ours, np.outer([*range(1, 33), *range(-1, -33, -1)], [127, -128]), rtol=1 / 62)


@each_isa
@pytest.mark.parametrize("format", decoder_cases.FP8_FORMATS)
def test_every_fp8_is_widened_exactly(isa, format):
    table = Tensor("all", format, np.arange(256, dtype=np.uint8).reshape(1, -1))
    plan = (trace := Trace()).plan(trace.embed(table, "ids"))
    np.testing.assert_array_equal(run(CpuExecutor(plan, 1, isa), [[0]])[0][0], table.to_float32())


@each_isa
@pytest.mark.parametrize("format", ["MXFP4", *CODEBOOK_FORMATS])
def test_random_bytes_are_widened_as_the_gguf_package_does(isa, format):
    """There are enough to reach every entry of a codebook, and every exponent of MXFP4."""
    kind = gguf.GGMLQuantizationType[format]
    stored = np.random.default_rng(0).integers(0, 256, (1, 2048 * FORMATS[format].dtype.itemsize), np.uint8)
    plan = (trace := Trace()).plan(trace.embed(Tensor("all", format, stored.view(FORMATS[format].dtype)), "ids"))
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(stored, kind)
    np.testing.assert_array_equal(run(CpuExecutor(plan, 1, isa), [[0]])[0][0], expected)


@each_isa
def test_pages_round_to_f16_as_numpy_does_and_do_not_overflow(isa):
    rng = np.random.default_rng(0)
    values = (rng.standard_normal((1, 4096)) * 2.0 ** rng.integers(-28, 20, 4096)).astype(np.float32)
    x = (trace := Trace()).embed(Tensor("values", "F32", values), "ids")
    plan = trace.plan(trace.cached_attention(x.columns(0, 4), x.columns(0, 4), x, 4, 0.0))
    expected = values.clip(-65504, 65504).astype(np.float16)
    np.testing.assert_array_equal(run(CpuExecutor(plan, 1, isa, "int8"), [[0]])[0][0], expected)


@each_isa
@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_nan_stays_in_its_sequence_and_does_not_outlast_it_in_the_cache(isa, precision):
    case = Case("nans")
    table, trace = case.tensor(3, 64), case.trace
    table.data[2] = np.nan
    x = trace.linear(trace.embed(table, "ids"), case.matrix(64, 64, "Q4_0"))
    x = trace.causal_conv(trace.cached_attention(x, x, x, 32, 0.1), case.tensor(64, 4))
    experts = ([case.matrix(64, 64, "Q8_0") for _ in range(4)] for _ in range(3))
    plan = trace.plan(trace.experts(x, trace.route(x.columns(0, 4), 2), *experts))
    executor = CpuExecutor(plan, 2, isa, precision)
    executor.reserve_cache(size := CacheSize(2, 2))
    for ids, expected in ([2] * 9, [1] * 9 + [0] * 2), ([1] * 3, [0] * 5):
        (out,) = executor.run(pack_chunks(plan, size, [Chunk(ids, 0, [0]), Chunk([0, 1], 0, [1], slot=1)]))
        assert np.isnan(out).mean(axis=1).tolist() == expected


@pytest.mark.parametrize("open_executor", [ReferenceExecutor, lambda plan: CpuExecutor(plan, 2)])
@pytest.mark.parametrize("name", [next(name for name in CASES if kind in name) for kind in ("cached", "delta")])
def test_a_copied_page_and_slot_go_on_as_their_source_would(name, open_executor):
    plan, (_, ids, *_) = decoder_cases.build(name)
    (expected, *_), executor = run(open_executor(plan), [ids[:30]], WHOLE)[0], open_executor(plan)
    executor.reserve_cache(size := CacheSize(3, 2))
    fork = PAGE_TOKENS + 4
    executor.run(pack_chunks(plan, size, [Chunk(ids[:fork], 0, [0, 1])]))
    executor.copy_page(1, 2)
    executor.copy_slot(0, 1)
    chunks = [Chunk(ids[fork:30], fork, [0, 2], slot=1), Chunk([5] * 10, fork, [0, 1])]
    np.testing.assert_allclose(executor.run(pack_chunks(plan, size, chunks))[0][:10], expected[fork:], atol=1e-7)


@pytest.mark.parametrize(
    "chunk",
    [
        Chunk([], 0, [0]),
        Chunk([1], -1, [0]),
        Chunk([1], PAGE_TOKENS, [0]),
        Chunk([1], 0, [2]),
        Chunk([1], 0, [-1]),
        Chunk([1], 0, [0], [1]),
        Chunk([1], 0, [0], slot=1),
        Chunk([1], 128, [0] * 9),
    ],
)
def test_a_chunk_that_would_take_a_kernel_out_of_bounds_is_refused(chunk):
    plan, _ = decoder_cases.build(next(name for name in CASES if "rope" in name))
    with pytest.raises(ValueError, match="chunk"):
        pack_chunks(plan, CacheSize(2), [chunk])


@pytest.mark.parametrize(
    ("format", "asked", "expected"),
    [("Q4_0", "auto", "int8"), ("Q4_0", "int8", "int8"), ("Q4_0", "fp32", "fp32"), ("F16", "auto", "fp32")],
)
def test_only_a_quantized_file_runs_in_integers(format, asked, expected):
    case = Case("modes")
    plan = case.trace.plan(case.trace.linear(case.input(32), case.matrix(8, 32, format)))
    assert open_cpu(plan, asked, 1, 1)[0].precision.replace("compensated", "fp32") == expected  # as with AMX
    if format == "F16":
        with pytest.raises(DeviceError, match="no int8 mode for weights that are not quantized"):
            open_cpu(plan, "int8", 1, 1)
