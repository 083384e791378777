"""Whole models, beside the official runtime's recorded answers or the CPU backend."""

import json

import numpy as np
import pytest

import adjudge
from adjudge.backends import open_executors
from adjudge.backends.self_check import check_against_cpu
from adjudge.loading.families import open_encoder
from adjudge.measuring.modes import agreement
from adjudge.plan.batch import pack
from tests.backends.cuda.plans import NLI_LABELS, assert_like_reference, random_rows
from tests.models.test_classifiers import write_by_transformers
from tests.support import commands, recorded
from tests.support.checkpoints import random_laya
from tests.support.encoders import ENCODERS, random_encoder
from tests.support.standins import standin

EXACT = {"allow_truncation": True, "decimals": 17}
NARROW = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_hidden_layers": 2}


def largest_difference(model, checkpoint, name, count=None):
    results = [result.to_dict() for result in model.decide_many(recorded.requests(name)[:count])]
    difference = recorded.largest_difference(results, name, checkpoint)
    print(f"{checkpoint.name}, {len(results)} of {name} on {model.device}: largest difference {difference:.1e}")
    return difference


def assert_like_the_cpu(executor, rows):
    batch, (cpu,) = pack(executor.plan, rows), open_executors(executor.plan, "cpu", "fp32", None, 1)
    for ours, expected in zip(executor.run(batch), cpu.run(batch), strict=True):
        np.testing.assert_allclose(ours, expected, rtol=0, atol=2e-5 * np.abs(expected).max())
    cpu.close()


@pytest.fixture(scope="module")
def tiny_on_adapter(adapter, tiny):
    with adjudge.load(tiny, device=adapter.flag, **EXACT) as model:
        yield model


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("edge-cases", 6),
        ("tickets-250", 4),
        *(pytest.param(name, None, marks=pytest.mark.verify) for name in ("edge-cases", "tickets-250")),
    ],
)
def test_tiny_stand_in(tiny_on_adapter, adapter, tiny, name, count):
    assert (tiny_on_adapter.backend, tiny_on_adapter.precision) == (adapter.api, "fp32")
    assert largest_difference(tiny_on_adapter, tiny, name, count) <= 1e-4


@pytest.mark.verify
def test_base_stand_in(adapter):
    """A software driver takes most of a minute for each request."""
    with adjudge.load(base := standin("base"), device=adapter.flag, **EXACT) as model:
        assert largest_difference(model, base, "tickets-250", 2 if adapter.kind == "software" else None) <= 1e-4


@pytest.mark.verify
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_answers_of_a_random_model_are_the_cpus(adapter, tmp_path, precision):
    """It needs no download. On a GPU it has English Laya's shapes, and its batches take several submissions."""
    if precision not in adapter.precisions:
        pytest.skip(f"{adapter} has no {precision}")
    is_software = adapter.kind == "software"
    folder = random_laya(tmp_path, encoder=NARROW) if is_software else random_laya(tmp_path, "large")
    bodies, results = recorded.requests("tickets-250")[: 1 if is_software else 4], []
    for device, mode in (adapter.flag, precision), ("cpu", "fp32"):
        with adjudge.load(folder, device=device, precision=mode, **EXACT) as model:
            results.append(list(model.decide_many(bodies)))
    assert agreement(*results).largest_change <= (1e-4 if precision == "fp32" else 0.02)


def test_laya_cpps_command_line_runs_the_nearest_mode_and_says_so(adapter, tiny):
    stdin = json.dumps(recorded.requests("tickets-250")[:1])
    done = commands.adjudge("decide", tiny, "--device", adapter.flag, "--bf16", "--decimals", 12, stdin=stdin)
    (reply,) = commands.json_lines(done)
    assert (reply["backend"], reply["device"]) == (adapter.api, str(adapter))
    assert done.stderr.endswith("has no bf16 mode, and runs fp32, which is at least as precise\n")
    recorded.largest_difference(reply["results"], "tickets-250", tiny)


@pytest.mark.parametrize("encoder", [NARROW, pytest.param({}, marks=pytest.mark.verify)], ids=["narrow", "tiny"])
def test_a_row_of_8192_tokens(open_shared, tmp_path, encoder):
    plan = open_encoder(random_laya(tmp_path, encoder=encoder, agent={"head_layers": 1})).plan
    assert_like_the_cpu(open_shared(plan), random_rows(plan, 5, 8192))


def test_the_parallel_layout(open_shared, tmp_path, monkeypatch):
    folder = random_laya(tmp_path, encoder=NARROW | {"local_attention": 8}, agent={"option_layout": "parallel"})
    body = recorded.requests("tickets-250")[0]
    with adjudge.load(folder, device="cpu", **EXACT) as model:
        expected = model.decide(body["state"], body["questions"]).to_dict()
    monkeypatch.setattr("adjudge.loading.loader.open_plan", lambda plan, *_: [open_shared(plan)])
    with adjudge.load(folder, **EXACT) as model:
        recorded.assert_same_answer(model.decide(body["state"], body["questions"]).to_dict(), expected, 1e-5)


@pytest.mark.verify
@pytest.mark.parametrize("recipe", [{"model_type": "bart"}, {"model_type": "modernbert", "classifier_pooling": "mean"}])
def test_classifiers(open_shared, tmp_path, recipe):
    plan = open_encoder(write_by_transformers(tmp_path, **recipe)).plan
    assert_like_the_cpu(open_shared(plan), random_rows(plan, 3, 150, 40))


@pytest.mark.sampled(6)
@pytest.mark.parametrize("model_type", sorted(ENCODERS, key=lambda name: "deberta" not in name))
def test_each_encoder_architecture(open_shared, tmp_path, model_type):
    plan = open_encoder(random_encoder(tmp_path, model_type, NLI_LABELS)).plan
    assert_like_reference(open_shared(plan), random_rows(plan, 3, 150, 40))


@pytest.mark.verify
def test_fp16_passes_the_self_check_and_stays_near_fp32(adapter, open_shared, tiny, tiny_on_adapter):
    check_against_cpu([open_shared(open_encoder(tiny).plan, "fp16")], None)
    bodies = recorded.requests("tickets-250")[:10]
    with adjudge.load(tiny, device=adapter.flag, precision="fp16", **EXACT) as model:
        alike = agreement(list(model.decide_many(bodies)), list(tiny_on_adapter.decide_many(bodies)))
    print(f"tiny in fp16 on {adapter}: {alike}")
    assert 0 < alike.largest_change < 0.02
