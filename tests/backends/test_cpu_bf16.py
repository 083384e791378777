"""`bf16` and `compensated`, where the processor has them. test_cpu_builds.py runs these on an emulated build."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from adjudge.backends.cpu.abi import BF16_ISAS, supported_isas
from adjudge.backends.cpu.executor import CpuExecutor
from adjudge.checkpoint.weights.formats import PLAIN_FORMATS
from adjudge.checkpoint.weights.tensor import Tensor
from adjudge.plan.batch import TokenSequence, pack, unpack
from adjudge.plan.trace import Trace
from tests.support import decoder_cases, op_cases

if not (ISAS := [isa for isa in supported_isas() if isa in BF16_ISAS]):
    pytest.skip("needs AVX-512 BF16 or AMX", allow_module_level=True)

pytestmark = pytest.mark.parametrize("isa", ISAS)
each_mode = pytest.mark.parametrize(("precision", "tolerance"), [("compensated", 1e-5), ("bf16", 2e-2)])
PRODUCTS = [name for name in op_cases.CASES if name.startswith(("linear", "sliced", "epilogue", "chain"))]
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
@pytest.mark.parametrize("name", PRODUCTS)
def test_bf16_products_match_the_reference_with_the_same_bits_in_any_batch(name, precision, tolerance, isa):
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
