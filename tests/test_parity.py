"""Our answers beside the official runtime's recorded ones."""

import pytest

import adjudge
from adjudge.backends.cpu.abi import BF16_ISAS, supported_isas
from adjudge.backends.reference import ReferenceExecutor
from tests.support import recorded
from tests.support.standins import standin

EXACT = {"device": "cpu", "allow_truncation": True, "decimals": 17}


def results(checkpoint, requests, **settings):
    with adjudge.load(checkpoint, **EXACT, **settings) as model:
        return [result.to_dict() for result in model.decide_many(requests)]


@pytest.mark.parametrize("isa", supported_isas())
@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("tickets-250", 10),
        ("edge-cases", 10),
        *(pytest.param(name, None, marks=pytest.mark.full) for name in ("tickets-250", "edge-cases")),
    ],
)
def test_tiny_stand_in(tiny, name, count, isa, monkeypatch):
    monkeypatch.setenv("ADJUDGE_ISA", isa)
    recorded.largest_difference(results(tiny, recorded.requests(name)[:count]), name, tiny)


def test_reference_backend(tiny, monkeypatch):
    monkeypatch.setattr("adjudge.loading.loader.open_plan", lambda plan, *_: [ReferenceExecutor(plan)])
    recorded.largest_difference(results(tiny, recorded.requests("edge-cases")[:6]), "edge-cases", tiny)


@pytest.mark.verify
@pytest.mark.parametrize("size", ["base", "large"])
@pytest.mark.parametrize("precision", ["fp32", "compensated"])
def test_full_size_stand_in(size, precision):
    if precision == "compensated" and not set(BF16_ISAS) & set(supported_isas()):
        pytest.skip("needs AVX-512 BF16 or AMX")
    answered = results(checkpoint := standin(size), recorded.requests("tickets-250"), precision=precision)
    difference = recorded.largest_difference(answered, "tickets-250", checkpoint)
    print(f"{size}, {precision}: largest difference {difference:.1e}")


@pytest.mark.parametrize(("size", "count"), [("tiny", 12), pytest.param("base", 2, marks=pytest.mark.verify)])
def test_answers_have_the_same_bits_alone_in_any_batch_and_on_any_thread_count(size, count):
    checkpoint, requests = standin(size), recorded.requests("tickets-250")[:count]
    with adjudge.load(checkpoint, threads=1, **EXACT) as model:
        alone = [
            {
                name: model.decide(body["state"], {name: question}).to_dict()["answers"][name]
                for name, question in body["questions"].items()
            }
            for body in requests
        ]
    assert [result["answers"] for result in results(checkpoint, requests, threads=2)] == alone
    assert [result["answers"] for result in results(checkpoint, requests[::-1], threads=5)] == alone[::-1]
