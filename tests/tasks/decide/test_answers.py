"""From logits to answers: formulas, temperatures, thresholds and rounding."""

import shutil

import msgspec
import numpy as np
import pytest

import adjudge
from adjudge.decisions.questions import parse_question
from adjudge.families.family import Reading
from adjudge.tasks.decide.answers import answer
from tests.checkpoint.helpers import TICKET, edit_json
from tests.decisions.helpers import choice, noul, score

STATE = TICKET["state"]

# The first two are the published English checkpoint's logits and temperatures, with the official runtime's answers.
VECTORS = {
    "choice": (
        choice(["a", "b"]),
        Reading([2.71219039, -1.46624815], 1.9063563346862793),
        {"choice": "a", "probabilities": {"a": 0.8995, "b": 0.1005}, "confidence": 0.5295, "answer_confidence": 0.8995},
    ),
    "score": (
        score(["w", "x", "y", "z"]),
        Reading([-0.83495426, 0.88328427, 3.68444657, 1.20540392], 1.2514300346374512),
        {
            "score": 1.9821,
            "legend": {"0": "w", "1": "x", "2": "y", "3": "z"},
            "probabilities": {"0": 0.0212, "1": 0.0839, "2": 0.7864, "3": 0.1085},
            "confidence": 0.4809,
            "answer_confidence": 0.7864,
        },
    ),
    "noul": (
        noul(),
        Reading([np.log(9).item(), 0], 2, act_probability=0.123456),
        {"noul": 0.25, "confidence": 0.75, "answer_confidence": 0.75, "action": {"act_probability": 0.1235}},
    ),
    "a tie goes to the first, and rounded shares are not renormalised": (
        choice(["c", "b", "a"]),
        Reading([5, 5, 5]),
        {"choice": "c", "probabilities": dict.fromkeys("cba", 0.3333), "confidence": 0, "answer_confidence": 0.3333},
    ),
    "a lead that rounding hides still wins": (
        choice(["a", "b"]),
        Reading([0, 1e-6]),
        {"choice": "b", "probabilities": {"a": 0.5, "b": 0.5}, "confidence": 0, "answer_confidence": 0.5},
    ),
    "huge logits": (
        choice(["a", "b"]),
        Reading([-4000, 4000], 0.5),
        {"choice": "b", "probabilities": {"a": 0, "b": 1}, "confidence": 1, "answer_confidence": 1},
    ),
    "one level": (
        score(["only"]),
        Reading([-3]),
        {"score": 0, "legend": {"0": "only"}, "probabilities": {"0": 1}, "confidence": 1, "answer_confidence": 1},
    ),
}


@pytest.mark.parametrize(("question", "reading", "expected"), VECTORS.values(), ids=VECTORS)
def test_an_answer_follows_the_official_formulas(question, reading, expected):
    ours = msgspec.to_builtins(answer(parse_question("q", question), reading, 4, None))
    assert list(ours.items()) == list(({"type": question["type"]} | expected).items())


QUESTIONS = {
    **{f"choice{count}": choice(list(range(count))) for count in (2, 3, 5, 6, 10, 11)},
    **{f"score{count}": score(list(range(count))) for count in (2, 4)},
    "noul": noul(),
}


def logit_spreads(folder, **agent):
    """For each question, its largest logit less its smallest, over the temperature."""
    edit_json(folder / "rl_agent_config.json", **{"temperature": [1, 1, 1], "temperature_by_options": {}} | agent)
    with adjudge.load(folder, device="cpu", decimals=17) as model:
        answers = model.decide(STATE, QUESTIONS).answers.values()
    shares = ([*each.probabilities.values()] if each.probabilities else [each.noul, 1 - each.noul] for each in answers)
    return np.array([np.ptp(np.log(each)) for each in shares])


def by_size(*values):
    return {f"choice:{size}": value for size, value in zip(["2", "3-5", "6-10", "11+"], values, strict=True)}


@pytest.mark.parametrize(
    ("by_type", "by_bucket", "applied"),
    [
        ([2, 3, 4], {}, [2, 2, 2, 2, 2, 2, 3, 3, 4]),
        ([1, 3, 4], by_size(1.5, 2, 2.5, 3.5), [1.5, 2, 2, 2.5, 2.5, 3.5, 3, 3, 4]),
        ([2, 3, 4], {"score:3-5": 1.5, "noul:2": 2.5}, [2, 2, 2, 2, 2, 2, 3, 1.5, 2.5]),
        ([2, 99, 0], by_size(0.1, -1, 5.5, "2.5"), [0.5, 0.5, 0.5, 5, 5, 2.5, 5, 5, 0.5]),
        ([2, None, "warm"], by_size(False, float("nan"), float("inf"), [2]), [1] * 9),
        ([2, 3, 4], {"choice": 5, "choice:4": 5}, [2, 2, 2, 2, 2, 2, 3, 3, 4]),
    ],
    ids=["by type", "by size", "by both", "clamped", "unusable is 1", "a key that is no bucket is ignored"],
)
def test_temperatures_apply_as_in_the_official_runtime(small, tmp_path, by_type, by_bucket, applied):
    folder = shutil.copytree(small, tmp_path / "model")
    ratios = logit_spreads(folder) / logit_spreads(folder, temperature=by_type, temperature_by_options=by_bucket)
    assert ratios == pytest.approx(applied, rel=1e-6)


def test_option_order_changes_the_prompt_but_not_the_order_of_the_answer(model):
    shown = model.decide(STATE, {"q": choice(["c", "a", "b"])}).answers["q"]
    ordered = model.decide(STATE, {"q": choice(["a", "b", "c"], option_order=[2, 0, 1])}).answers["q"]
    assert list(ordered.probabilities) == ["a", "b", "c"]
    assert (ordered.choice, ordered.probabilities) == (shown.choice, shown.probabilities)


def test_min_confidence_compares_the_rounded_confidence_and_keeps_the_answer(small):
    with adjudge.load(small, device="cpu", decimals=2) as model:
        for name, question in QUESTIONS.items():
            plain = model.decide(STATE, {name: question}).to_dict()["answers"][name]
            at = plain["answer_confidence"]
            for threshold, verdict in [
                (0, {"abstention": "passed"}),
                (at, {"abstention": "passed"}),
                (at + 1e-9, {"abstention": "abstained", "low_confidence": True}),
            ]:
                gated = model.decide(STATE, {name: question}, min_confidence=threshold).to_dict()["answers"][name]
                assert gated == plain | verdict | {"abstention_threshold": threshold}
            assert "abstention" not in plain


@pytest.mark.parametrize(("default", "otherwise"), [({}, 0), ({"default": 0.01}, 0.01)])
def test_min_confidence_may_differ_by_bucket(model, default, otherwise):
    answers = model.decide(STATE, QUESTIONS, min_confidence={"choice:3-5": 1, **default}).answers
    strict = {"choice3": 1, "choice5": 1}
    assert {name: each.abstention_threshold for name, each in answers.items()} == dict.fromkeys(
        answers, otherwise
    ) | strict
    assert [name for name, each in answers.items() if each.low_confidence] == list(strict)
