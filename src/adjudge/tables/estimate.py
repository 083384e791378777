"""A dry run: every row is tokenized, and a few are timed."""

import random
import time
from contextlib import closing
from dataclasses import dataclass, field

from adjudge.decisions.request import Request
from adjudge.errors import RequestError, TokenBudgetError
from adjudge.tables.inputs import Inputs
from adjudge.tables.stream import check_questions, decided
from adjudge.tasks.decide.decider import Decider, Decision

_EXAMPLES = 5
_SAMPLE_ROWS = 4096
_SAMPLE_BATCHES = 2  # the least; a fast device gets as many as fill the next
_SAMPLE_SECONDS = 1.0


@dataclass
class Estimate:
    rows: int = 0
    over_budget: int = 0
    unreadable: int = 0
    windowed: int = 0
    truncated: int = 0
    tokens: int = 0
    seconds: float = 0.0
    examples: list[str] = field(default_factory=list)  # the first errors


def estimate(inputs: Inputs, model: Decider) -> Estimate:
    check_questions(model, inputs.questions)
    found, rng, usable = Estimate(), random.Random(0), 0
    sample: list[tuple[Request, int]] = []
    for record in inputs.table.records():
        found.rows += 1
        try:
            decision = model.prepare(inputs.request(record, inputs.questions))
        except RequestError as error:
            found.over_budget += isinstance(error, TokenBudgetError)
            found.unreadable += not isinstance(error, TokenBudgetError)
            if len(found.examples) < _EXAMPLES:
                found.examples.append(f"{inputs.table.place(record)}: {error}")
            continue
        found.tokens, usable = found.tokens + decision.tokens, usable + 1
        found.windowed += any(prompt.windows > 1 for prompt in decision.prompts.values())
        found.truncated += any(prompt.cut.state for prompt in decision.prompts.values())
        if len(sample) < _SAMPLE_ROWS:
            sample.append((decision.request, decision.tokens))
        elif (slot := rng.randrange(usable)) < _SAMPLE_ROWS:
            sample[slot] = decision.request, decision.tokens
    if sample:
        rng.shuffle(sample)
        found.seconds = found.tokens * _seconds_per_token(model, sample)
    return found


def _seconds_per_token(model: Decider, sample: list[tuple[Request, int]]) -> float:
    _run(model, [Request("", sample[0][0].questions[:1])])  # pages the weights in
    seconds, total, goal = 0.0, 0, _SAMPLE_BATCHES * model.batch_tokens
    while sample and seconds < _SAMPLE_SECONDS:
        requests = []
        while sample and total < goal:
            request, tokens = sample.pop()
            requests.append(request)
            total += tokens
        start = time.perf_counter()
        _run(model, requests)
        seconds, goal = seconds + time.perf_counter() - start, 2 * total
    return seconds / total


def _run(model: Decider, requests: list[Request]) -> None:
    with closing(decided(model, requests, lambda request: request)) as stream:
        for _, decision in stream:
            if isinstance(decision, Decision):
                model.finish(decision)
