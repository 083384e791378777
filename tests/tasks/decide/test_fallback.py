import asyncio
import threading
from contextlib import closing

import pytest
from msgspec.structs import replace

import adjudge
from adjudge.decisions.request import parse_request
from adjudge.errors import RequestTooLargeError
from adjudge.loading.loader import load_model
from adjudge.server.answer_counts import AnswerCounts
from adjudge.server.dispatcher import Dispatcher
from adjudge.settings import Settings
from tests.server.process import Server, wait_until
from tests.support.encoders import random_encoder
from tests.support.reviewing import median_calibration
from tests.tables.helpers import QUESTIONS, example_texts, smallest_laya

TEXTS = example_texts()[:12]
FLAGS = {"device": "cpu", "threads": 1, "decimals": 17}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The first model, its calibration, and the fallback."""
    folder = tmp_path_factory.mktemp("fallback")
    first = smallest_laya(folder / "first")
    calibration = median_calibration(folder / "fit.json", first, QUESTIONS, TEXTS)
    return first, calibration, smallest_laya(folder / "second", seed=1)


@pytest.fixture(scope="module")
def expected(files):
    """Each text's answers, put together from the two models alone."""
    first, calibration, second = files
    with adjudge.load(first, calibration=calibration, **FLAGS) as own, adjudge.load(second, **FLAGS) as other:
        pairs = [(own.decide(text).answers, other.decide(text, QUESTIONS).answers) for text in TEXTS]
    return [
        {name: replace(b[name], model="second") if a[name].review else replace(a[name], model="first") for name in a}
        for a, b in pairs
    ]


@pytest.fixture
def decider(files):
    first, calibration, second = files
    with closing(load_model(first, None, Settings(calibration=calibration, fallback=second, **FLAGS))) as model:
        yield model.decider


def request(text):
    return parse_request({"state": text, "questions": QUESTIONS})


def test_only_the_answers_that_need_review_are_passed_on(files, expected):
    first, calibration, second = files

    async def at_once(model):
        return await asyncio.gather(*map(model.adecide, TEXTS))

    with adjudge.load(first, calibration=calibration, fallback=second, **FLAGS) as model:
        ways = [map(model.decide, TEXTS), model.decide_many(TEXTS, QUESTIONS), asyncio.run(at_once(model))]
        for results in ways:
            assert [result.answers for result in results] == expected
        assert model._decider.fallback.engine.activity.sequences == len(ways) * len(QUESTIONS) * len(TEXTS) // 2


def test_usage_counts_what_both_models_read(decider):
    for text in TEXTS[:4]:
        [result] = decider.run(request(text))
        passed = tuple(each for each in request(text).questions if result.answers[each.id].model == "second")
        again = decider.fallback.prepare(replace(request(text), questions=passed)).tokens
        assert result.usage.input_tokens == decider.inner.prepare(request(text)).tokens + again


def test_the_metrics_count_reviews_and_leave_a_client_s_words_out(decider):
    counts = AnswerCounts([decider])
    other = {"team": {"type": "choice", "criteria": ["mine", "yours"]}, "new": {"type": "noul"}}
    results = decider.inner.run(*map(request, TEXTS))
    results += [
        replace(each, model="first")
        for each in decider.fallback.run(parse_request({"state": "Hi", "questions": other}))
    ]
    for result in results:
        counts.add(result)
    found = {
        (each.name, *each.labels.values()): each.value for family in counts.collect("a") for each in family.samples
    }
    assert [found["a_reviews_total", "first", name] for name in QUESTIONS] == [len(TEXTS) / 2] * 3
    assert found["a_labels_total", "first", "refund", "yes"] == sum(
        each.answers["refund"].noul > 0.5 for each in results[:-1]
    )
    assert found["a_answers_total", "first", ""] == 2 and len(found) == 3 * 4 + 3 + 3 + 2


def test_a_question_that_a_classifier_lacks_is_passed_on(files, tmp_path):
    classifier, second = random_encoder(tmp_path / "second", labels=["good", "bad"]), files[2]
    asked = {"refund": QUESTIONS["refund"], "label": {"type": "choice", "criteria": ["bad", "good"]}}
    with adjudge.load(classifier, fallback=second, **FLAGS) as model, adjudge.load(second, **FLAGS) as alone:
        answers = model.decide(TEXTS[0], asked).answers
        assert [(name, each.model) for name, each in answers.items()] == [
            ("refund", "second-fallback"),
            ("label", "second"),
        ]
        assert answers["refund"].noul == alone.decide(TEXTS[0], asked).answers["refund"].noul
        assert model.decide(TEXTS[0], {"refund": asked["refund"]}).answers == {"refund": answers["refund"]}
        assert model.decide(TEXTS[0], {}).answers == {}


def test_a_state_that_the_fallback_cannot_read_keeps_its_review(files, tmp_path):
    first, calibration, _ = files
    short = random_encoder(tmp_path / "short", labels=["entailment", "contradiction"], max_position_embeddings=32)
    with adjudge.load(first, calibration=calibration, fallback=short, **FLAGS) as model:
        answer = model.decide("Where is my parcel? " * 10, {"new": {"type": "noul"}}).answers["new"]
    assert (answer.model, answer.review) == ("first", True)


def test_a_fallback_that_could_never_help_is_refused(files, tmp_path):
    first, calibration, second = files
    with pytest.raises(adjudge.SettingError, match="nothing would reach --fallback"):
        adjudge.load(first, fallback=second, **FLAGS)
    classifier = random_encoder(tmp_path / "moods", labels=["good", "bad"])
    with pytest.raises(adjudge.SettingError, match="--fallback moods cannot stand in for first"):
        adjudge.load(first, calibration=calibration, fallback=classifier, **FLAGS)


def test_cancelling_drops_the_second_stage_which_has_a_thread_of_its_own(decider, monkeypatch):
    held, threads = [], []
    monkeypatch.setattr(
        decider.fallback.engine, "submit", lambda jobs: (threads.append(threading.current_thread()), held.extend(jobs))
    )
    decision = decider.prepare(parse_request({"state": "Hello", "questions": {"new": {"type": "noul"}}}))
    decider.submit(decision)
    wait_until(lambda: held)
    assert threads[0].name.startswith("adjudge-relay") and not decision.job.ended
    decision.job.cancel()
    assert held[0].ended


def test_closing_fails_a_request_between_its_stages(decider):
    decision = decider.prepare(parse_request({"state": "Hello", "questions": {"new": {"type": "noul"}}}))
    decider.fallback.close()
    decider.submit(decision)
    with pytest.raises(adjudge.ClosedError):
        decider.finish(decision)


def test_a_call_s_limit_covers_what_its_requests_pass_on(decider):
    unsure = parse_request({"state": "Hello", "questions": {"new": {"type": "noul"}}})
    tokens = decider.prepare(unsure).tokens
    outcome = asyncio.run(Dispatcher(8, 5 * tokens).run([(decider, unsure)] * 3))
    [refusal] = [each for each in outcome.results if isinstance(each, RequestTooLargeError)]
    assert "--max-call-tokens" in str(refusal)


@pytest.mark.full
def test_a_server_names_the_model_and_counts_by_stored_question(files, expected):
    first, calibration, second = files
    with Server(first, "--device", "cpu", "--calibration", calibration, "--fallback", second) as server:
        results = server.answer("/v1/systemone/batch", {"states": TEXTS})["results"]
        assert [each["answers"]["team"]["model"] for each in results] == [each["team"].model for each in expected]
        assert server.answer("/v1/noul", {"state": "Hello", "claim": "It is new."})["model"] == "second"
        own = {"model": "first", "question": "team"}
        assert server.metric("adjudge_fallbacks_total", **own) == len(TEXTS) / 2
        for label in QUESTIONS["team"]["criteria"]:
            count = sum(each["team"].choice == label for each in expected)
            assert server.metric("adjudge_labels_total", **own, label=label) == count
        assert server.metric("adjudge_answers_total", model="first", question="") == 1
        server.answer("/v1/systemone", {"state": "Where is my parcel?", "questions": {"mine": {"type": "noul"}}})
        assert b"mine" not in server.get("/metrics").body
