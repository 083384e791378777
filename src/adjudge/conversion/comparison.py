"""Running a converted model beside its source."""

import gc
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from adjudge.checkpoint.location import Location
from adjudge.checkpoint.text.tokenizer import Ids
from adjudge.checkpoint.weights.tensor import Floats
from adjudge.conversion.tokens import SPLIT_PROBE
from adjudge.decisions.request import parse_request
from adjudge.engine.job import Job
from adjudge.errors import CheckpointError, RequestError
from adjudge.loading.families import open_family
from adjudge.loading.loader import start_model
from adjudge.plan.batch import TokenSequence
from adjudge.settings import Settings

_CONTEXT = 1024
_STATE = (
    "I was charged twice for my March invoice, and nobody has answered my last two emails. Please refund the second "
    "charge today, or I will cancel the subscription."
)
_QUESTIONS = {
    "team": {"type": "choice", "instructions": "Who should handle this?", "criteria": ["shipping", "billing", "legal"]},
    "refund": {"type": "noul", "instructions": "Does the customer ask for a refund?"},
    "mood": {"type": "score", "instructions": "How upset is the customer?", "criteria": ["calm", "annoyed", "angry"]},
}
# Rounding does 0.003, 0.14 and 0.9 to the most sensitive model tried, a tiny random hybrid. Unrelated outputs have 1.4.
_MOST_ERROR = {"F16": 0.02, "Q8_0": 0.3, "Q4_0": 1.15}


@dataclass(frozen=True)
class Comparison:
    error: float  # of the logits, or a decision model's hidden states, relative to their spread: the median token's
    questions: int
    same_answers: int
    largest_change: float  # of any probability in the answers


@dataclass(frozen=True)
class _Sample:
    tokens: Ids
    outputs: Floats
    answers: list[list[float]]


def compare(source: Location, converted: Location, kind: str) -> Comparison:
    """Raises if they differ by more than rounding explains. One model is loaded at a time."""
    before, after = _sample(source), _sample(converted)
    gc.collect()  # unmaps their files, which Windows would neither rename nor delete
    if before.tokens != after.tokens:
        raise _differs("splits text into other tokens than its source does")
    spreads = before.outputs.std(axis=1) + np.finfo(np.float32).tiny
    error = float(np.median((after.outputs - before.outputs).std(axis=1) / spreads))
    if not error <= _MOST_ERROR[kind]:
        raise _differs(f"has outputs that are off by {error:.0%}, which is too much for {kind}")
    pairs = list(zip(before.answers, after.answers, strict=True))
    same = sum(bool(np.argmax(old) == np.argmax(new)) for old, new in pairs)
    change = max((float(np.abs(np.subtract(old, new)).max()) for old, new in pairs), default=0.0)
    return Comparison(error, len(pairs), same, change)


def _sample(location: Location) -> _Sample:
    family = open_family(location)
    settings = Settings(device="cpu", precision="fp32", decimals=17, cache_tokens=_CONTEXT)
    with closing(start_model(family, settings)) as model:
        decider = model.decider
        ids = family.tokenizer.encode(_STATE, add_special=True)[: decider.context]
        job = Job([TokenSequence(range(len(ids)), ids=ids)])
        decider.engine.submit([job])
        outputs = job.result()[0][0]
        try:
            [result] = decider.run(parse_request({"state": _STATE, "questions": _QUESTIONS}))
            answers = list(result.answers.values())
        except RequestError:
            if model.generator is None:
                raise
            answers = []  # a model whose template or context does not allow for questions still generates
    shares = [list(a.probabilities.values()) if a.probabilities else [1 - (a.noul or 0), a.noul or 0] for a in answers]
    return _Sample(ids + family.tokenizer.encode(SPLIT_PROBE), outputs, shares)


def _differs(problem: str) -> CheckpointError:
    return CheckpointError(f"the converted model {problem}, so it was not kept; --no-check keeps it regardless")
