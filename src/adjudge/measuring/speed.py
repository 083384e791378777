"""Measuring a loaded model, from validated requests to answers."""

import random
import statistics
import time
from collections.abc import Callable, Sequence
from itertools import cycle

import msgspec

from adjudge.backends.cpu.executor import CpuExecutor
from adjudge.decisions.request import Request
from adjudge.decisions.samples import sample_texts
from adjudge.generation.sampling import Sampling
from adjudge.loading.loader import LoadedModel
from adjudge.tasks.classify import ClassifyRequest
from adjudge.tasks.decide.decider import Decider, Decision
from adjudge.tasks.decide.routing import LanguageRouter
from adjudge.tasks.embed import EmbedRequest
from adjudge.tasks.generate.generator import TextGenerator
from adjudge.tasks.rerank import RerankRequest
from adjudge.tasks.text_lists import run_texts

_BATCH = 8


class Speed(msgspec.Struct, frozen=True):
    case: str
    calls: int
    median_ms: float
    questions_per_second: float
    tokens_per_second: float
    share_of_peak: float | None  # on a CPU: the GEMMs' rate over that of bare multiply-adds


class Rate(msgspec.Struct, frozen=True):
    case: str
    calls: int
    tokens_per_second: float


class TextRate(msgspec.Struct, frozen=True):
    case: str
    calls: int
    median_ms: float
    texts_per_second: float


def measure(decider: Decider, requests: Sequence[Request], seconds: float) -> list[Speed]:
    batches = [requests[start : start + _BATCH] for start in range(0, len(requests), _BATCH)]
    cases: dict[str, Sequence[Sequence[Request]]] = {
        "one question": [[msgspec.structs.replace(each, questions=each.questions[:1])] for each in requests],
        "one request": [[each] for each in requests],
    }
    if len(requests) >= _BATCH:
        cases["eight requests"] = batches[: len(requests) // _BATCH]
    _call(decider, requests[:1])  # pages the weights in
    return [_measure_case(decider, name, calls, seconds) for name, calls in cases.items()]


def measure_texts(model: LoadedModel, seconds: float) -> list[TextRate]:
    """Time embedding, reranking or classifying short texts, from text to result. Any other model has no such cases."""
    call = _text_call(model)
    if call is None:
        return []
    (verb, run), texts = call, sample_texts()
    run(texts[:1])  # pages the weights in
    rates = []
    for case, count in (f"{verb} one text", 1), (f"{verb} {len(texts)} texts", len(texts)):
        times: list[float] = []
        total = 0.0
        while not times or total < seconds:
            first, start = len(times) * count % len(texts), time.perf_counter()
            run(texts[first : first + count])
            times.append(time.perf_counter() - start)
            total += times[-1]
        rates.append(TextRate(case, len(times), 1000 * statistics.median(times), count * len(times) / total))
    return rates


def measure_generation(generator: TextGenerator, seconds: float) -> list[Rate]:
    """Time llama-bench's two cases, and eight replies at once. Tokens are drawn and detokenized as a caller's are."""
    read, written = min(512, generator.context - 1), min(128, generator.context - 1)
    _generate(generator, 1, 1, 1)  # pages the weights in
    rates = []
    for case, streams, prompt, reply in [
        (f"a prompt of {read} tokens", 1, read, 1),
        (f"a reply of {written} tokens", 1, 1, written),
        (f"eight replies of {written} tokens", _BATCH, 1, written),
    ]:
        times = [_generate(generator, streams, prompt, reply)]
        while sum(times) < seconds:
            times.append(_generate(generator, streams, prompt, reply))
        rates.append(Rate(case, len(times), streams * prompt * reply / statistics.median(times)))
    return rates


def _text_call(model: LoadedModel) -> tuple[str, Callable[[list[str]], object]] | None:
    """Return the name of the model's main task on texts, and a function that runs it."""
    embedder, reranker, classifier = model.embedder, model.reranker, model.classifier
    if embedder:
        return "embed", lambda texts: run_texts(embedder, EmbedRequest(texts=texts, allow_truncation=True))
    if reranker:
        return "rerank", lambda texts: run_texts(
            reranker, RerankRequest(query="refund", texts=texts, allow_truncation=True)
        )
    if classifier:
        return "classify", lambda texts: run_texts(classifier, ClassifyRequest(texts=texts, allow_truncation=True))
    return None


def _generate(generator: TextGenerator, streams: int, prompt: int, reply: int) -> float:
    ids, start = random.choices(range(generator.decoder.vocabulary_size), k=prompt), time.perf_counter()
    generations = generator.complete(ids, Sampling(reply, ignore_eos=True), streams)
    generator.engine.submit(generations)
    for generation in generations:
        generation.completion()
    return time.perf_counter() - start


def _measure_case(decider: Decider, name: str, calls: Sequence[Sequence[Request]], seconds: float) -> Speed:
    times: list[float] = []
    total, questions, tokens, selected = 0.0, 0, 0, 0
    before = decider.engine.activity.tokens
    for requests in cycle(calls):
        start = time.perf_counter()
        decisions = _call(decider, requests)
        times.append(time.perf_counter() - start)
        sequences = {each for decision in decisions for each in decision.job.sequences}  # equal ones may run once
        total += times[-1]
        questions += sum(len(request.questions) for request in requests)
        tokens += sum(each.length for each in sequences)
        selected += sum(len(each.selected) for each in sequences)
        if total >= seconds:
            break
    executor, share = decider.executor, None
    if isinstance(executor, CpuExecutor) and not isinstance(
        decider, LanguageRouter
    ):  # a router's two plans differ in cost
        computed = decider.engine.activity.tokens - before  # a decoder computes a request's state once
        share = executor.plan.flops(computed, selected) / total / executor.peak_flops()
    return Speed(name, len(times), 1000 * statistics.median(times), questions / total, tokens / total, share)


def _call(decider: Decider, requests: Sequence[Request]) -> list[Decision]:
    decisions = [decider.prepare(request) for request in requests]
    decider.submit(*decisions)
    for decision in decisions:
        decider.finish(decision)
    return decisions
