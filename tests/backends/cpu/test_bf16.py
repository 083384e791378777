"""`bf16` and `compensated`, where the processor has them. test_builds.py runs these on an emulated build."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from adjudge.backends.cpu.abi import BF16_ISAS, supported_isas
from adjudge.backends.cpu.executor import CpuExecutor
from adjudge.backends.reference import ReferenceExecutor
from adjudge.checkpoint.weights.formats import PLAIN_FORMATS
from adjudge.checkpoint.weights.tensor import Tensor
from adjudge.models.blocks import rope_table
from adjudge.plan.batch import TokenSequence, pack, unpack
from adjudge.plan.trace import Trace
from tests.support import decoder_cases, op_cases

if not (ISAS := [isa for isa in supported_isas() if isa in BF16_ISAS]):
    pytest.skip("needs AVX-512 BF16 or AMX", allow_module_level=True)

pytestmark = pytest.mark.parametrize("isa", ISAS)
each_mode = pytest.mark.parametrize(("precision", "tolerance"), [("compensated", 1e-5), ("bf16", 2e-2)])
PRODUCTS = [name for name in op_cases.CASES if name.startswith(("linear", "sliced", "epilogue", "chain", "layer"))]
ATTENTIONS = [name for name in op_cases.CASES if name.startswith("attention")]
PLAIN_DECODERS = [name for name in decoder_cases.CASES if "F16" in name and "Q" not in name]


def run(plan, rows, *settings):
    return unpack(plan, batch := pack(plan, rows), CpuExecutor(plan, *settings).run(batch))


def product(x, weight, *settings):
    plan = (trace := Trace()).plan(trace.linear(trace.embed(Tensor("x", "F32", x), "ids"), weight))
    return run(plan, [TokenSequence([0], ids=range(len(x)))], *settings)[0][0]


def nearest_bf16(values):
    fractions, exponents = np.frexp(values.astype(np.float64))
    return np.ldexp(np.rint(fractions * 256) / 256, exponents)


@each_mode
@pytest.mark.parametrize("name", PRODUCTS + ATTENTIONS)
def test_ops_match_the_reference_with_the_same_bits_in_any_batch(name, precision, tolerance, isa):
    op_cases.check(name, lambda plan: CpuExecutor(plan, 2, isa, precision), tolerance)
    plan, rows = op_cases.build(name)
    for row, batched in zip(rows, run(plan, rows, 5, isa, precision), strict=True):
        (alone,) = run(plan, [row], 1, isa, precision)
        assert [matrix.tobytes() for matrix in alone] == [matrix.tobytes() for matrix in batched]


@each_mode
@pytest.mark.parametrize("name", PLAIN_DECODERS)
def test_bf16_products_of_decoders_match_the_reference(name, precision, tolerance, isa):
    decoder_cases.check(name, lambda plan: CpuExecutor(plan, 2, isa, precision), tolerance)


@settings(max_examples=25)
@given(
    depth=st.integers(1, 700),
    width=st.integers(1, 140),
    tokens=st.integers(1, 70),
    format=st.sampled_from(PLAIN_FORMATS),
)
def test_bf16_only_rounds_its_operands_and_compensated_does_not(isa, depth, width, tokens, format):
    case = op_cases.Case("any shape")
    x, weight = case.tensor(tokens, depth).data, case.tensor(width, depth, format=format, scale=depth**-0.5)
    for precision, rounded in ("bf16", nearest_bf16), ("compensated", np.float64):
        expected = rounded(x) @ rounded(weight.to_float32()).T
        np.testing.assert_allclose(product(x, weight, 3, isa, precision), expected, rtol=1e-6, atol=2e-6)


@pytest.mark.parametrize("format", PLAIN_FORMATS)
def test_compensated_is_as_near_the_exact_product_as_float32(isa, format):
    """A few activations are a thousand times the others, as in ModernBERT."""
    case = op_cases.Case("outliers")
    x, weight = case.tensor(32, 1024).data, case.tensor(64, 1024, format=format)
    x[:, ::200] *= 1000
    exact = x.astype(np.float64) @ weight.to_float32().T
    ours, float32 = (np.std(product(x, weight, 1, isa, precision) - exact) for precision in ("compensated", "fp32"))
    assert ours < 1.2 * float32


@pytest.mark.parametrize("precision", ["bf16", "compensated"])
def test_nan_in_a_tile_stays_in_its_row(isa, precision):
    case = op_cases.Case("nans")
    x = case.tensor(40, 70).data
    x[[3, 33], [0, 69]] = np.nan
    shares = np.isnan(product(x, case.tensor(20, 70, format="F16"), 2, isa, precision)).mean(axis=1)
    np.testing.assert_array_equal(shares, np.isnan(x).any(axis=1))


@pytest.mark.parametrize(("precision", "depth"), [("bf16", 3200), ("compensated", 1100)])
def test_slices_and_runs_that_follow_the_batch_change_no_bit(isa, precision, depth):
    """Many tokens of so deep a product do not fit the cache, and many threads cut the tokens further."""
    case = op_cases.Case("deep")
    x, weight = case.tensor(500, depth).data, case.tensor(40, depth, format="F16")
    few = product(x[:45], weight, 1, isa, precision)
    assert product(x, weight, 1, isa, precision)[:45].tobytes() == few.tobytes()
    assert product(x[:45], weight, 7, isa, precision).tobytes() == few.tobytes()


@pytest.mark.parametrize("precision", ["bf16", "compensated"])
def test_nan_in_attention_stays_in_its_sequence(isa, precision):
    case = op_cases.Case("nans")
    table, trace = case.tensor(3, 64), case.trace
    table.data[2] = np.nan
    query, key, value = case.linear(trace.embed(table, "ids"), 192).split(3)
    plan = trace.plan(case.linear(trace.attention(query, key, value, 2), 8))
    rows = [TokenSequence([0], ids=ids) for ids in ([0, 1, 0], [2, 0], [1] * 20, [2])]
    assert [np.isnan(matrix).mean() for (matrix,) in run(plan, rows, 2, isa, precision)] == [0, 1, 0, 1]


def test_interleaved_rope_is_turned_inside_attention(isa):
    case = op_cases.Case("interleaved")
    projected = case.linear(case.input(32), 192)
    turned = case.trace.rope(projected.columns(0, 128), rope_table(10000, 16, 128), 32, interleaved=True)
    plan = case.trace.plan(case.trace.attention(*turned.split(2), projected.columns(128, 64), 2))
    batch = pack(plan, case.rows())
    ours, expected = CpuExecutor(plan, 2, isa, "compensated").run(batch), ReferenceExecutor(plan).run(batch)
    np.testing.assert_allclose(ours, expected, atol=1e-5)


def test_an_encoder_in_int8_on_tiles_multiplies_its_dequantized_weights_in_bf16(isa):
    if isa != "amx":
        pytest.skip("needs AMX")
    case = decoder_cases.Case("dequantized")
    x, weight = case.tensor(40, 96).data, case.matrix(37, 96, "Q8_0")
    expected = nearest_bf16(x) @ nearest_bf16(weight.to_float32()).T
    np.testing.assert_allclose(product(x, weight, 2, isa, "int8"), expected, rtol=1e-6, atol=2e-6)


def test_attention_follows_scores_that_rise_far_above_the_first_keys(isa):
    """Keys grow along the sequence, so the running softmax must scale down what it has, again and again."""
    case, tokens = op_cases.Case("rising"), 400
    rising = np.repeat(np.arange(tokens)[:, None] // 8 / 8, 32, axis=1)  # which bf16 holds
    table = np.hstack([np.ones((tokens, 32)), rising, case.tensor(tokens, 32).data]).astype(np.float32)
    query, key, value = case.trace.embed(Tensor("rising", "F32", table), "ids").split(3)
    plan = case.trace.plan(case.trace.attention(query, key, value, 1, window=150))
    batch = pack(plan, [TokenSequence([0], ids=range(tokens))])
    np.testing.assert_allclose(
        CpuExecutor(plan, 2, isa, "bf16").run(batch), ReferenceExecutor(plan).run(batch), atol=1e-2
    )
