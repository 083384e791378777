"""Decisions of classifiers, embedders and rerankers, beside what their own methods give."""

import json

import numpy as np
import pytest

import adjudge
from adjudge import RequestError, TokenBudgetError
from adjudge.decisions.request import parse_request
from adjudge.errors import RequestTooLargeError
from adjudge.tasks.decide import similarity
from tests.checkpoint.helpers import refused
from tests.decisions.helpers import choice, noul, score
from tests.support.commands import adjudge as command
from tests.support.encoders import random_encoder
from tests.support.sentence_folders import chain_reranker, pooling, sentence_folder

STATE = "my order is late"
TEAM = choice({"late_order": None, "card": "a new one", "app": None})
OPTIONS = ["late order", "card: a new one", "app"]


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum()


def shares(model, question, state=STATE):
    return list(model.decide(state, {"q": question}).answers["q"].probabilities.values())


def sequences_run(model):
    return model._decider.engine.activity.sequences


def test_a_classifier_answers_its_stored_question(classifier):
    [expected] = classifier.classify([STATE])
    assert classifier.decide(STATE).answers["label"].probabilities == pytest.approx(expected)
    [result] = classifier.decide_many([{"state": STATE}])
    assert result.answers["label"].choice == next(iter(expected))
    reordered = shares(classifier, choice(["good", "Bad", "FAIR"]))
    assert reordered == pytest.approx([expected["Good"], expected["Bad"], expected["Fair"]])


@pytest.mark.parametrize(
    "question", [noul(), score(["Bad", "Fair", "Good"]), choice(["Bad", "Good"]), choice(["Bad", "Good", "good"])]
)
def test_a_classifier_refuses_other_questions(classifier, question):
    with refused(RequestError, "question 'label'", "only a choice of all its labels ('Bad', 'Fair', 'Good')"):
        classifier.decide(STATE, {"label": question})


def test_each_label_of_a_multi_label_classifier_is_a_noul(tmp_path):
    folder = random_encoder(tmp_path, labels=["rude", "spam"], problem_type="multi_label_classification")
    with adjudge.load(folder, device="cpu", decimals=17) as model:
        answers = model.decide(STATE).answers
        assert sequences_run(model) == 1
        assert {name: answer.noul for name, answer in answers.items()} == pytest.approx(model.classify([STATE])[0])
        with refused(RequestError, "a noul named after one of its labels ('rude', 'spam')"):
            model.decide(STATE, {"urgent": noul()})


def test_a_regression_answers_no_question(tmp_path):
    folder = random_encoder(tmp_path, labels=["valence", "arousal"], problem_type="regression")
    with adjudge.load(folder, device="cpu", precision="adaptive") as model:
        with refused(RequestError, "regression model", "use classify"):
            model.decide(STATE, {"q": choice(["valence", "arousal"])})
        with refused(RequestError, "it can only classify;"):
            model.embed([STATE])


def test_an_embedder_chooses_by_cosine(embedder):
    cosines = embedder.embed(OPTIONS, prompt_name="passage") @ embedder.embed([STATE], prompt_name="query")[0]
    assert shares(embedder, TEAM) == pytest.approx(softmax(20 * cosines), abs=1e-5)


def test_an_embedder_that_pools_outside_its_plan_does_too(tmp_path):
    folder = sentence_folder(tmp_path, pooling("max", include_prompt=False), prompts={"query": "ask: "})
    with adjudge.load(folder, device="cpu", decimals=17) as model:
        vectors = np.vstack([model.embed([STATE], prompt_name="query"), model.embed(OPTIONS)])
        state, *options = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
        assert shares(model, TEAM) == pytest.approx(softmax(20 * (options @ state)), abs=1e-5)


def test_options_are_embedded_once_and_a_state_once_for_all_questions(embedder):
    questions = {"many": choice([f"team {number}" for number in range(300)]), "few": choice(["yes", "no"])}
    before = sequences_run(embedder)
    results = list(embedder.decide_many({"state": f"order {number}", "questions": questions} for number in range(20)))
    assert sequences_run(embedder) - before == 302 + 20
    assert embedder.decide("order 0", questions) == results[0]


def test_the_kept_options_are_bounded(embedder, monkeypatch):
    monkeypatch.setattr(similarity, "_KEPT_BYTES", 1)
    questions = {"team": TEAM, "other": choice(["a", "b"])}
    answers = embedder.decide(STATE, questions).answers
    assert list(answers["team"].probabilities.values()) == shares(embedder, TEAM)
    assert len(embedder._decider._sets) == 1


def test_new_options_keep_to_the_limits(embedder):
    with refused(TokenBudgetError, "question 'q'", "one option has", "max_len is 48"):
        shares(embedder, choice(["a " * 50, "b"]))
    request = parse_request({"state": "a", "questions": {"q": choice(["c " * 20, "d " * 20])}})
    with pytest.raises(RequestTooLargeError):
        embedder._decider.prepare(request, allowance=30)


def test_a_reranker_chooses_by_relevance(reranker, tmp_path):
    with adjudge.load(chain_reranker(tmp_path), device="cpu", decimals=17) as chained:
        for model in reranker, chained:
            relevance = model.rerank(STATE, OPTIONS)
            odds = relevance / (1 - relevance)
            assert shares(model, TEAM) == pytest.approx(odds / odds.sum(), abs=1e-5)


def test_only_a_choice_can_be_matched(embedder, reranker):
    for model in embedder, reranker:
        for question in noul(), score(["low", "high"]):
            with refused(RequestError, "question 'q'", f"cannot answer a {question['type']}"):
                model.decide(STATE, {"q": question})


@pytest.mark.parametrize(("labels", "questions"), [(None, {"q": TEAM}), (["LABEL_0"], {"q": TEAM}), (["a", "b"], None)])
def test_windows_and_adaptive_precision_work(labels, questions, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folder, results = random_encoder(tmp_path / "m", labels=labels), []
    for precision in "fp32", "adaptive":
        with adjudge.load(folder, device="cpu", precision=precision, long="windows", max_len=64) as model:
            assert model.precision == (precision if labels else "fp32")
            results.append(model.decide("a b " * 30 + STATE * 9, questions))
    [exact], [adaptive] = (result.answers.values() for result in results)
    assert exact.choice == adaptive.choice and min(results[1].usage.windows.values()) > 1


@pytest.mark.full
@pytest.mark.sampled(50)
@pytest.mark.parametrize(
    ("settings", "family", "case"),
    [
        ({"labels": ["a", "b"]}, "classifier", "classify"),
        ({}, "embedder", "embed"),
        ({"labels": ["LABEL_0"]}, "reranker", "rerank"),
        ({"labels": ["a", "b"], "problem_type": "regression"}, "classifier", "classify"),
    ],
)
def test_the_commands_take_each_kind(settings, family, case, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folder = random_encoder(tmp_path / "m", **settings)
    assert json.loads(command("info", folder, "--json").stdout)["model"]["family"] == family
    report = json.loads(command("bench", folder, "--device", "cpu", "--seconds", 0, "--json").stdout)
    assert [each["case"] for each in report["texts"]] == [f"{case} one text", f"{case} 64 texts"]
    assert bool(report["cases"]) == bool(report["modes"]) == ("problem_type" not in settings)
    assert "is not a language model" in command("convert", folder, "-o", tmp_path / "m.gguf").stderr
