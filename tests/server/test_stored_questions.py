"""Requests that leave their questions out."""

import json
import pickle
from contextlib import closing

import pytest

from adjudge import RequestError, SettingError
from adjudge.decisions.request import parse_questions, parse_request
from adjudge.server.registry import Registry
from adjudge.settings import Settings
from tests.server.process import Server
from tests.support.encoders import random_encoder

QUESTIONS = {
    "team": {"type": "choice", "instructions": "Who replies?", "criteria": ["billing", "sales"]},
    "urgent": {"type": "noul", "instructions": "It is urgent."},
}


def test_a_server_asks_the_questions_of_its_file(small, tmp_path):
    path = tmp_path / "questions.json"
    path.write_text(json.dumps(QUESTIONS))
    with Server(small, "--device", "cpu", "--questions", path, "--long", "windows") as server:
        assert server.get("/v1/models").json["data"][0]["questions"] == QUESTIONS
        asked = server.answer("/v1/systemone", {"state": "help", "questions": QUESTIONS})
        assert server.answer("/v1/systemone", {"state": "help"}) == asked
        assert server.answer("/v1/systemone/batch", {"states": ["help"]})["results"] == [asked]
        assert server.answer("/predict", {"state": "help"})["results"][0]["answers"].keys() == QUESTIONS.keys()
        other = server.answer("/v1/systemone", {"state": "help", "questions": {"spam": {"type": "noul"}}})
        assert list(other["answers"]) == ["spam"]


def test_a_model_without_stored_questions_needs_some(model):
    with pytest.raises(RequestError, match="this model stores none"):
        model.decide("help")


def test_misnamed_questions_are_not_replaced_by_the_stored_ones():
    with pytest.raises(RequestError, match="the key 'question' is not read"):
        parse_request({"state": "help", "question": {"spam": {"type": "noul"}}}, parse_questions(QUESTIONS))


def test_questions_that_the_model_refuses_stop_the_start(small):
    questions = parse_questions({"long": {"type": "noul", "instructions": "word " * 2000}})
    with pytest.raises(SettingError, match="--questions: question 'long'"):
        Registry([(str(small), None)], (), Settings(device="cpu", questions=questions))


def test_beside_other_models_a_classifier_keeps_its_question(tmp_path):
    classifier = random_encoder(tmp_path / "mood", labels=["sad", "glad"])
    nli = random_encoder(tmp_path / "nli", labels=["entailment", "contradiction"])
    settings = Settings(device="cpu", questions=parse_questions(QUESTIONS))
    with closing(Registry([(str(classifier), None), (str(nli), None)], (), settings)) as registry:
        assert [question.id for question in registry.decider("mood").questions] == ["label"]
        assert registry.decider(None).name == "nli" and registry.decider(None).questions == settings.questions


def test_settings_carry_their_questions_to_a_replica():
    settings = Settings(questions=parse_questions(QUESTIONS))
    assert pickle.loads(pickle.dumps(settings)).questions == settings.questions
