"""The request files in `tests/data`, and what the official runtime answered to them."""

import json
from pathlib import Path

import numpy as np

DATA = Path(__file__).parents[1] / "data"
TOLERANCE = 1e-4


def lines(name):
    """The objects of `tests/data/NAME.jsonl`. A ticket is `{"request", "expected"}`."""
    with (DATA / f"{name}.jsonl").open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def requests(name):
    """`tickets-250` or `edge-cases`."""
    return [line["request"] for line in lines(name)]


def largest_difference(results, name, checkpoint, acts=True):
    """Assert that `results` are the official runtime's for the first requests of a file, on a stand-in's folder.

    They are wire-form dicts, made with `decimals=12` or so and `allow_truncation=True`. Returns the largest distance
    of a probability from the one that the recorded logits give. `acts` is false for a model without the act head.
    """
    agent = json.loads((checkpoint / "rl_agent_config.json").read_text())
    differences = []
    for result, official in zip(results, lines(f"official/{name}.{checkpoint.name}"), strict=False):
        assert {key: value for key, value in result["usage"].items() if key != "cuts"} == official["usage"]
        assert list(result["answers"]) == list(official["answers"])
        for question, answer in result["answers"].items():
            expected = {key: value for key, value in official["answers"][question].items() if acts or key != "action"}
            assert_same_answer(answer, expected)
            logits = np.array(official["logits"][question])
            weights = np.exp((logits - logits.max()) / _temperature(agent, answer["type"], len(logits)))
            ours = (
                [*answer["probabilities"].values()]
                if "probabilities" in answer
                else [1 - answer["noul"], answer["noul"]]
            )
            differences.append(np.abs(ours - weights / weights.sum()).max())
    assert max(differences) <= TOLERANCE
    return float(max(differences))


def assert_same_answer(ours, official, tolerance=TOLERANCE + 5e-5):
    """The same fields in the same order. The official numbers are rounded, which adds half a step to the tolerance."""
    if isinstance(official, dict):
        assert list(ours) == list(official)
        for key, value in official.items():
            # A score sums its levels' errors, each times the level's number.
            assert_same_answer(ours[key], value, tolerance * (len(official["legend"]) if key == "score" else 1))
    elif isinstance(official, float):
        assert abs(ours - official) <= tolerance
    else:
        assert ours == official


def _temperature(agent, kind, options):
    size = "2" if options <= 2 else "3-5" if options <= 5 else "6-10" if options <= 10 else "11+"
    by_type = agent["temperature"][("choice", "score", "noul").index(kind)]
    return min(5, max(0.5, agent["temperature_by_options"].get(f"{kind}:{size}", by_type)))
