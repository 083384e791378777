"""The commands and routes, on each family of decoders."""

import json

import pytest

import adjudge
from tests.decisions.helpers import choice, noul
from tests.families.kevs import random_kev
from tests.server.process import Server
from tests.support import commands
from tests.support.decoders import random_decider, random_decoder

pytestmark = pytest.mark.full  # each test starts processes

BODY = {"state": {"text": "I was charged twice."}, "questions": {"team": choice(["billing", "sales"]), "spam": noul()}}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    return {
        name: make(root / name)
        for name, make in [("chat", random_decoder), ("decider", random_decider), ("kev", random_kev)]
    }


@pytest.fixture(scope="module")
def results(folders):
    def result(folder):
        with adjudge.load(folder, device="cpu") as model:
            return model.decide(**BODY).to_dict()

    return {name: result(folder) for name, folder in folders.items()}


def test_decide_and_ask(folders, results):
    done = commands.adjudge("decide", folders["kev"], "--device", "cpu", stdin=json.dumps(BODY))
    assert commands.json_lines(done)[0]["results"] == [results["kev"]]
    done = commands.adjudge("ask", folders["chat"], "--device", "cpu", "--state", "hello", "--question", "Is it spam?")
    assert "% of the probability of the model's reply" in done.stdout


def test_info_and_bench(folders):
    model = json.loads(commands.adjudge("info", folders["kev"], "--json").stdout)["model"]
    assert (model["family"], model["architecture"]) == ("kev", "qwen3_5")
    done = commands.adjudge("bench", folders["decider"], "--device", "cpu", "--seconds", 0, "--json")
    assert [case["case"] for case in json.loads(done.stdout)["cases"]] == [
        "one question",
        "one request",
        "eight requests",
    ]


def test_routes(folders, results):
    predicate = {"input": "hello", "questions": [{"type": "predicate", "instructions": "Is it spam?"}]}
    with Server(*folders.values(), "--device", "cpu") as server:
        for name, result in results.items():
            answers = server.answer("/v1/systemone", BODY | {"model": name})["answers"]
            del answers["team"]["x_jev_confidence"]
            assert answers == result["answers"]
            single = server.answer("/v1/noul", {"model": name, "state": "hello", "claim": "Is it spam?"})
            [answer] = server.answer("/v1/decisions", predicate | {"model": name})["answers"]
            assert answer["probability"] == single["probability"]
            assert ("label_mass" in single) == ("label_mass" in answer) == (name == "chat")
        reply = server.answer("/v1/completions", {"model": "chat", "prompt": "hello", "max_tokens": 2})
        assert reply["usage"]["completion_tokens"] == 2
