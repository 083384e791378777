"""Attention over long sequences in `int8`, which VNNI runs in 16-bit integers and other processors in their own way."""

import numpy as np
import pytest

from adjudge.backends.cpu.abi import supported_isas
from adjudge.backends.cpu.executor import CpuExecutor
from adjudge.backends.reference import ReferenceExecutor
from adjudge.checkpoint.weights.tensor import Tensor
from adjudge.models.blocks import rope_table
from adjudge.plan.batch import TokenSequence, pack, unpack
from tests.support import op_cases

# AMX's bf16 is coarser, and test_bf16.py has its tests.
pytestmark = pytest.mark.parametrize("isa", [isa for isa in supported_isas() if isa != "amx"][-2:])


def run(plan, rows, threads, isa, precision="int8"):
    batch = pack(plan, rows)
    return [matrix for (matrix,) in unpack(plan, batch, CpuExecutor(plan, threads, isa, precision).run(batch))]


def reference(plan, rows):
    batch = pack(plan, rows)
    return [matrix for (matrix,) in unpack(plan, batch, ReferenceExecutor(plan).run(batch))]


def over_table(table):
    """One head, whose queries, keys and values are the thirds of a table with a row for each token."""
    trace = op_cases.Case("table").trace
    query, key, value = trace.embed(Tensor("table", "F32", table.astype(np.float32)), "ids").split(3)
    return trace.plan(trace.attention(query, key, value, 1)), [TokenSequence([0], ids=range(len(table)))]


@pytest.mark.parametrize(
    ("head_size", "kind"),
    [(64, "plain"), (26, "plain"), (80, "selected"), (32, "grouped"), (32, "rope"), (32, "causal"), (32, "window")],
)
def test_long_sequences_match_the_reference_with_the_same_bits_in_any_batch(isa, head_size, kind):
    case = op_cases.Case(kind)
    trace, x = case.trace, case.input(6 * head_size, 1.5)
    query, key, value = x.split(3)
    if kind == "rope":
        query, key = trace.rope(x.columns(0, 4 * head_size), rope_table(10000, head_size, 512), head_size).split(2)
    query = trace.gather_rows(query) if kind == "selected" else query
    window = 70 if kind == "window" else None
    plan = trace.plan(trace.attention(query, key, value, 2, window, causal=kind == "causal", grouped=kind == "grouped"))
    rows = case.rows((289, 5, 256, 255), kind == "grouped")
    for row, batched, expected in zip(rows, run(plan, rows, 7, isa), reference(plan, rows), strict=True):
        np.testing.assert_allclose(batched, expected, atol=2e-3)
        assert run(plan, [row], 1, isa)[0].tobytes() == batched.tobytes()


def test_float32_is_never_rounded(isa):
    plan, rows = over_table(np.random.default_rng(0).standard_normal((300, 96)))
    np.testing.assert_allclose(run(plan, rows, 2, isa, "fp32"), reference(plan, rows), atol=2e-6)


def test_many_small_shares_count_beside_one_large(isa):
    """The first key gets 20,000 times the share of each other, and only the others have a value."""
    table = np.repeat([[1.0, 0.0, 1.0]], 600, axis=0).repeat(16, axis=1)
    table[0, 16:] = np.repeat([np.log(20_000) / 4, 0], 16)
    np.testing.assert_allclose(run(*over_table(table), 2, isa)[0], 599 / 20_599, rtol=0.1)


@pytest.mark.parametrize("value", [0, -1e-3, 3e4])
def test_equal_rows_which_give_the_largest_sums_do_not_overflow(isa, value):
    np.testing.assert_allclose(run(*over_table(np.full((300, 48), value)), 2, isa)[0], value, rtol=1e-4)


@pytest.mark.parametrize("column", [3, 19, 35], ids=["query", "key", "value"])
def test_a_nan_reaches_what_it_does_in_the_reference(isa, column):
    table = np.random.default_rng(0).standard_normal((300, 48))
    table[100, column] = np.nan
    plan, rows = over_table(table)
    np.testing.assert_array_equal(np.isnan(run(plan, rows, 2, isa)), np.isnan(reference(plan, rows)))
