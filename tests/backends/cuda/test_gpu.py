"""`--device cuda` from the outside, with no network: `make test-gpu`.

With TRITON_INTERPRET=1 the same tests run on the CPU, apart from those about the hardware.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

import adjudge
from adjudge.backends import open_executors
from adjudge.backends.cuda.driver import list_gpus
from adjudge.backends.cuda.modes import MODES, modes_of
from adjudge.backends.reference import ReferenceExecutor
from adjudge.checkpoint.weights.tensor import Tensor
from adjudge.errors import DeviceError
from adjudge.loading.families import open_encoder
from adjudge.models.blocks import rope_table
from adjudge.plan.batch import TokenSequence, pack, unpack
from tests.backends.cuda import plans, truncating_dot
from tests.backends.cuda.plans import INTERPRETED, open_cuda
from tests.support import op_cases, recorded
from tests.support.checkpoints import random_laya
from tests.support.encoders import ENCODERS, random_encoder

pytestmark = pytest.mark.gpu

on_hardware = pytest.mark.skipif(INTERPRETED, reason="needs a real GPU")
# Of a probability. The 16-bit bounds are the largest changes that Laya's authors report for those types.
ANSWER_TOLERANCES = {"fp32": 1e-4, "compensated": 1e-4, "fp16": 0.019, "bf16": 0.073}


def answers(folder, requests, **settings):
    with adjudge.load(folder, allow_truncation=True, decimals=12, **settings) as model:
        return [answer for result in model.decide_many(requests) for answer in result.to_dict()["answers"].values()]


def assert_answers_like_cpu(folder, requests, precision):
    def probabilities(device, precision):
        found = answers(folder, requests, device=device, precision=precision)
        return np.concatenate([[*each.get("probabilities", {}).values(), each["answer_confidence"]] for each in found])

    difference = np.abs(probabilities("cuda", precision) - probabilities("cpu", "fp32")).max()
    print(f"{folder.name}, {precision}: probabilities differ by at most {difference:.1e}")
    assert difference <= ANSWER_TOLERANCES[precision]


@pytest.mark.parametrize(
    "precision",
    [pytest.param(name, marks=() if name == "compensated" else pytest.mark.verify) for name in MODES],
    indirect=True,
)
@pytest.mark.parametrize("name", op_cases.CASES)
def test_op_matches_the_reference(name, precision):
    op_cases.check(name, lambda plan: open_cuda(plan, precision), plans.TOLERANCES[precision])


@pytest.mark.parametrize("bias", [False, True])
def test_rope_in_a_products_epilogue_may_be_read_in_every_form(bias, precision):
    case = op_cases.Case("fused rope")
    projected = case.linear(case.input(40), 36, "F32", bias)
    rotated = case.trace.rope(projected.columns(0, 24), rope_table(100, 6, 128))
    plan = case.trace.plan(rotated, projected.columns(24, 12), case.linear(rotated.columns(6, 12), 5))
    with closing(open_cuda(plan, precision)) as executor:
        plans.assert_like_reference(executor, case.rows())


@pytest.mark.parametrize("mask", [{"window": 9}, {"causal": True}])
def test_masks_follow_positions_in_any_order(mask):
    case = op_cases.Case("shuffled")
    query, key, value = case.input(96).split(3)
    outputs = (case.trace.attention(each, key, value, 2, **mask) for each in (query, case.trace.gather_rows(query)))
    rows = [
        TokenSequence(
            case.rng.integers(n, size=70).tolist(), ids=case.rng.integers(97, size=n), positions=case.rng.permutation(n)
        )
        for n in (130, 20)
    ]
    with closing(open_cuda(case.trace.plan(*outputs))) as executor:
        plans.assert_like_reference(executor, rows)


def test_products_are_right_in_large_tiles_too(precision):
    case = op_cases.Case("large tiles")
    x = case.input(200)
    plan = case.trace.plan(case.linear(x, 1000), case.linear(x, 1000, "F32"))
    with closing(open_cuda(plan, precision)) as executor:
        plans.assert_like_reference(executor, case.rows([300 if INTERPRETED else 3000]))


@pytest.mark.parametrize("scale", [1e-4, 1.0, 1e5])
def test_compensated_keeps_its_accuracy_from_small_values_to_past_float16(scale):
    case = op_cases.Case("range")
    with closing(open_cuda(case.trace.plan(case.linear(case.input(256, scale), 48, bias=False)))) as executor:
        plans.assert_like_reference(executor, case.rows())


@pytest.mark.parametrize("precision", ["compensated"], indirect=True)
def test_the_tensor_cores_truncation_does_not_add_up_over_the_depth(precision, monkeypatch):
    if INTERPRETED:
        truncating_dot.install(monkeypatch)
    case = op_cases.Case("bias")
    table, weight = (Tensor("positive", "F16", case.rng.random((rows, 4096)).astype("f2")) for rows in (97, 64))
    plan = case.trace.plan(case.trace.linear(case.trace.embed(table, "ids"), weight))
    batch = pack(plan, case.rows())
    with closing(open_cuda(plan, precision)) as executor:
        ratios = executor.run(batch)[0].astype("f8") / ReferenceExecutor(plan).run(batch)[0]
    assert abs(ratios.mean() - 1) < 2.0**-21  # 4 steps of float32. Summed in the tensor cores alone, it is about 50


@pytest.mark.parametrize("precision", ["compensated", "fp16"], indirect=True)
def test_an_overflow_is_an_error_that_names_the_way_out(precision):
    case = op_cases.Case("overflow")
    plan = case.trace.plan(case.trace.activation(case.linear(case.input(32, 1e7), 8), "relu"))
    with closing(open_cuda(plan, precision)) as executor, pytest.raises(DeviceError, match="use --precision fp32"):
        executor.run(pack(plan, case.rows()))


@pytest.mark.parametrize("precision", ["fp32", "bf16"], indirect=True)
def test_nan_in_a_row_or_in_the_padding_does_not_reach_other_rows(precision):
    case = op_cases.Case("nans")
    table = Tensor("table", "F32", np.array([[np.nan], [1], [2]], np.float32).repeat(48, axis=1))  # padding reads 0
    query, key, value = case.linear(case.trace.embed(table, "ids"), 48).split(3)
    plan = case.trace.plan(case.trace.attention(query, key, value, 2), case.trace.mean_rows(value))
    batch = pack(plan, [TokenSequence([0], ids=ids) for ids in ([2, 1, 2], [0, 1], [1, 1])])
    with closing(open_cuda(plan, precision)) as executor:
        shares = unpack(plan, batch, executor.run(batch))
    assert [[np.isnan(matrix).mean() for matrix in row] for row in shares] == [[0, 0], [1, 1], [0, 0]]


def test_threads_get_their_own_results_from_graphs_and_without():
    case, plan = plans.encoder_layer()
    batches = [case.rows(lengths) for lengths in ([5], [60, 9], [20], [200, 130], [1] * 12, [33], [100, 100])]
    with closing(open_cuda(plan)) as executor, ThreadPoolExecutor(executor.concurrency) as pool:
        list(pool.map(lambda rows: plans.assert_like_reference(executor, rows), batches * (1 if INTERPRETED else 30)))


@pytest.mark.parametrize("precision", ["fp32", "compensated", "fp16"], indirect=True)
def test_a_callers_torch_settings_neither_matter_nor_change(precision):
    import torch

    case, plan = plans.encoder_layer()
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode(), torch.autocast("cpu"), torch.autocast("cuda", enabled=not INTERPRETED):
            executor = open_cuda(plan, precision)
            plans.assert_like_reference(executor, case.rows([200, 130]))
        with closing(executor):
            plans.assert_like_reference(executor, case.rows())
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    finally:
        torch.backends.cuda.matmul.fp32_precision = "none"
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("layout", ["sequential", "parallel"])
def test_answers_of_a_small_model_are_the_cpus(tmp_path, layout, precision):
    folder = random_laya(tmp_path / layout, agent={"option_layout": layout}, encoder={"num_hidden_layers": 2})
    tickets, edge_cases = recorded.requests("tickets-250"), recorded.requests("edge-cases")
    assert_answers_like_cpu(folder, tickets[1:2] if INTERPRETED else tickets + edge_cases, precision)


@pytest.mark.parametrize("precision", ["compensated"], indirect=True)
@pytest.mark.parametrize("model_type", sorted(ENCODERS, key=lambda name: "deberta" not in name))
def test_each_encoder_architecture(tmp_path, model_type, precision):
    plan = open_encoder(random_encoder(tmp_path, model_type, plans.NLI_LABELS)).plan
    with closing(open_cuda(plan, precision)) as executor:
        plans.assert_like_reference(executor, plans.random_rows(plan, 3, 70))


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return random_laya(tmp_path_factory.mktemp("checkpoints") / "large", "large")


@on_hardware
def test_answers_at_full_size_are_the_cpus(large, precision):
    assert_answers_like_cpu(large, recorded.requests("tickets-250")[:4], precision)


@on_hardware
def test_answers_come_from_every_gpu_after_the_self_check(large, caplog):
    usable = [str(gpu) for gpu in list_gpus() if modes_of(gpu)]
    executors = open_executors(open_encoder(large).plan, "auto", "auto", None, len(usable))
    for executor in executors:
        executor.close()
    assert [executor.device for executor in executors] == usable, caplog.text


@on_hardware
def test_a_gpu_goes_on_after_running_out_of_memory():
    import torch

    case = op_cases.Case("cramped")
    plan = case.trace.plan(case.linear(case.linear(case.input(64), 2**15), 4))
    with closing(open_cuda(plan, device="cuda:0")) as executor:
        room = torch.cuda.memory_reserved(0) + 2**28
        torch.cuda.set_per_process_memory_fraction(room / torch.cuda.get_device_properties(0).total_memory, 0)
        try:
            with pytest.raises(MemoryError):
                executor.run(pack(plan, case.rows([4000])))  # its first product is 500 MiB
            for lengths in [300], [40]:
                plans.assert_like_reference(executor, case.rows(lengths))
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0, 0)


@on_hardware
def test_graphs_outlive_other_models_and_torchs_housekeeping():
    import torch

    case, plan = plans.encoder_layer(width=1024)
    with closing(open_cuda(plan, "fp16")) as executor:
        open_cuda(plan, "fp16").close()
        torch._C._cuda_clearCublasWorkspaces()  # as torch.compile does before it captures
        torch.cuda.empty_cache()
        for lengths in [7], [100, 100]:
            plans.assert_like_reference(executor, case.rows(lengths))


@on_hardware
def test_closing_gives_the_memory_back():
    import torch

    case, plan = plans.encoder_layer(width=1024)
    open_cuda(plan, "fp16", "cuda:0").close()  # torch keeps a cuBLAS workspace from the first use
    before = torch.cuda.memory_allocated(0)
    with closing(open_cuda(plan, "fp16", "cuda:0")) as executor:
        plans.assert_like_reference(executor, case.rows())
        assert torch.cuda.memory_allocated(0) > before
    assert torch.cuda.memory_allocated(0) <= before
