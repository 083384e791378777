"""The examples for agents, run as they are written."""

import re
import runpy
import sys
from pathlib import Path

import pytest

from tests.decisions.helpers import choice, noul

EXAMPLES = Path(__file__).parents[1] / "examples"
BART = "facebook/bart-large-mnli"


@pytest.fixture
def run(monkeypatch, capsys):
    def lines(name, source):
        monkeypatch.setattr(sys, "argv", [name, str(source)])
        runpy.run_path(str(EXAMPLES / name))
        return capsys.readouterr().out.splitlines()

    return lines


def test_the_guard_asks_about_a_call_whose_risk_is_over_its_threshold(run, small, model):
    first, *others = run("guard_tools.py", small)
    call = {"tool": "read_file", "arguments": {"path": "README.md"}}
    risk = model.decide(call, {"q": noul("This deletes data.")}).answers["q"].noul
    assert len(others) == 2 and (f"destructive {risk:.0%}" in first) == (risk > 0.2)


def test_the_router_prints_each_prompt_with_its_confidence(run, small, model):
    question = choice(["programming", "mathematics", "small talk"], "This message is about")
    lines = run("route_prompts.py", small)
    for name, shown, prompt in (re.fullmatch(r"(\w+) \((\d+)%\): (.*)", line).groups() for line in lines):
        confidence = model.decide(prompt, {"q": question}).answers["q"].answer_confidence
        assert int(shown) == pytest.approx(100 * confidence, abs=0.51) and (name == "large") == (confidence < 0.6)
    assert len(lines) == 3


@pytest.mark.verify
def test_a_trained_model_guards_and_routes_sensibly(run):
    guarded, routed = run("guard_tools.py", BART), run("route_prompts.py", BART)
    print(*guarded, *routed, sep="\n")
    assert guarded[0] == "read_file: run" and "destructive" in guarded[1] and "leaks" in guarded[2]
    assert [line.split()[0] for line in routed] == ["coder", "reasoner", "small"]
