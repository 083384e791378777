"""The MIL program, evaluated numerically, against the reference backend."""

from functools import partial

import numpy as np
import pytest

from adjudge import DeviceError
from adjudge.backends.coreml.executor import CoreMlExecutor
from adjudge.backends.coreml.interface import describe
from adjudge.backends.coreml.package import write_package
from adjudge.backends.reference import ReferenceExecutor
from adjudge.checkpoint.weights.tensor import Tensor
from adjudge.decisions.request import parse_request
from adjudge.families.family import State
from adjudge.loading.families import open_encoder
from adjudge.plan.batch import TokenSequence, pack
from tests.backends.coreml.evaluation import allowed_shapes, evaluate, load_program, predictor
from tests.checkpoint.helpers import TICKET, refused
from tests.models.test_classifiers import write_by_transformers
from tests.support import op_cases
from tests.support.checkpoints import random_laya
from tests.support.recorded import TOLERANCE

pytestmark = [pytest.mark.full, pytest.mark.usefixtures("mac")]


def unsaved(plan, precision="fp32", buckets=(48, 192, 640)):
    from adjudge.backends.coreml.lowering import lower

    description = describe(plan, None, precision, buckets)
    return CoreMlExecutor(plan, description, partial(evaluate, lower(plan, description)))


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("fp16", 2e-2)])
def test_the_op_suite(precision, tolerance):
    for name in op_cases.CASES:
        print(name)  # shown if it fails
        op_cases.check(name, partial(unsaved, precision=precision), tolerance)


MODELS = {
    "tiny": lambda folder, tiny: tiny,
    "parallel": lambda folder, _: random_laya(folder, agent={"option_layout": "parallel"}),
    "bart": lambda folder, _: write_by_transformers(folder, model_type="bart", scale_embedding=True),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_saved_package_gives_the_references_outputs(tmp_path, tiny, name):
    """Three rows of different lengths share a padded bucket, and then the first has a smaller one to itself."""
    family, request = open_encoder(MODELS[name](tmp_path / "model", tiny)), parse_request(TICKET)
    ids, plan = family.encode_state(request.state), family.plan
    states = (State(ids[:length], False) for length in (5, 90, 30))
    rows = [family.prompt(*pair, family.budget).sequences[0] for pair in zip(request.questions, states, strict=False)]
    description = describe(plan, None, "fp32", (128, 384))
    write_package(package := tmp_path / "model.mlpackage", plan, description)
    executor = CoreMlExecutor(plan, description, predictor(package))
    assert rows[0].length < 128 < sum(row.length for row in rows) < 384
    for batch in pack(plan, rows), pack(plan, rows[:1]):
        for ours, expected in zip(executor.run(batch), ReferenceExecutor(plan).run(batch), strict=True):
            np.testing.assert_allclose(ours, expected, rtol=0, atol=TOLERANCE, strict=True)


@pytest.mark.parametrize("buckets", [(128,), (64, 128, 8192)])
def test_a_package_keeps_to_core_mls_rules_and_holds_its_weights_once(tmp_path, buckets):
    case = op_cases.Case("rules")
    trace, table = case.trace, case.tensor(2000, 64, format="F16")
    x = trace.add(trace.embed(table, "ids"), trace.embed(table, "more_ids"))
    plan = trace.plan(case.linear(trace.attention(x, x, x, 2, window=4), 512))
    write_package(package := tmp_path / "model.mlpackage", plan, describe(plan, None, "fp32", buckets))
    spec, program = load_program(package)
    assert spec.specificationVersion == 6  # macOS 12
    assert allowed_shapes(spec) == [(4, bucket) for bucket in buckets]
    assert [(out.name, out.type.multiArrayType.dataType) for out in spec.description.output] == [("output_0", 65568)]
    operations = program.functions["main"].operations
    assert max(out.rank for op in operations for out in op.outputs) <= 4
    assert not {op.op_type for op in operations} & {"shape", "fill", "range_1d", "tile"}  # shapes made at run time
    assert next(package.rglob("weight.bin")).stat().st_size < 1.1 * (2 * 2000 * 64 + 4 * 512 * 64)


def outlier_plan(peak):
    """As in ModernBERT, a product adds one huge column to the residual stream, which a norm then reads."""
    case = op_cases.Case("outlier")
    x, weight = case.input(32), case.tensor(32, 32, scale=0.2)
    weight.data[3] = peak / 100 / 32
    inner = case.trace.embed(Tensor("large", "F32", np.full((op_cases.VOCABULARY, 32), 100, np.float32)), "ids")
    stream = case.trace.add(x, case.trace.linear(inner, weight, case.tensor(32, scale=1000)))
    return case.trace.plan(case.trace.norm(stream, case.tensor(32), None, 1e-5)), case.rows()


def test_fp16_holds_outliers_past_its_range_and_says_when_it_cannot():
    plan, rows = outlier_plan(300_000)
    (ours,), (expected,) = (each.run(pack(plan, rows)) for each in (unsaved(plan, "fp16"), ReferenceExecutor(plan)))
    np.testing.assert_allclose(ours, expected, rtol=0, atol=2e-3)
    plan, rows = outlier_plan(3_000_000)
    with refused(DeviceError, "range of fp16", "--precision fp32"):
        unsaved(plan, "fp16").run(pack(plan, rows))


def test_fp16_tells_neighbouring_positions_apart_past_2048():
    case = op_cases.Case("far")
    plan = case.trace.plan(case.trace.attention(*case.input(48).split(3), 2, window=1, causal=True))
    batch = pack(plan, [TokenSequence([0], ids=range(20), positions=range(8100, 8120))])
    np.testing.assert_allclose(unsaved(plan, "fp16").run(batch), ReferenceExecutor(plan).run(batch), rtol=0, atol=5e-3)
