"""Prometheus metrics. Every label comes from a set that is fixed at the start, never from a request's text.

Only the event loop counts, so plain numbers do. prometheus-client's own instruments take a lock for each change.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from adjudge.decisions.questions import QUESTION_TYPES
from adjudge.decisions.results import Result
from adjudge.engine.engine import Engine
from adjudge.engine.paged import PagedBatcher
from adjudge.loading.loader import LoadedModel
from adjudge.server.answer_counts import AnswerCounts
from adjudge.server.dispatcher import Dispatcher, Outcome
from adjudge.tasks.generate.generation import Generation

CONTENT_TYPE = b"text/plain; version=0.0.4; charset=utf-8"

# From one sequence on a GPU to a full queue on a CPU.
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0)

_Kind = type[CounterMetricFamily | GaugeMetricFamily]

_ENGINE_METRICS: list[tuple[_Kind, str, str, Callable[[Engine], int]]] = [
    (GaugeMetricFamily, "queue_depth", "Requests with rows that wait for a batch.", lambda it: it.batcher.waiting()),
    (GaugeMetricFamily, "batch_rows", "Rows in the latest batch.", lambda it: it.activity.latest_sequences),
    (CounterMetricFamily, "batches", "Batches run.", lambda it: it.activity.batches),
    (CounterMetricFamily, "computed_rows", "Rows run, equal ones once.", lambda it: it.activity.sequences),
    (CounterMetricFamily, "computed_tokens", "Tokens in those rows.", lambda it: it.activity.tokens),
]
_KV_CACHE_METRICS: list[tuple[str, str, Callable[[PagedBatcher], int]]] = [
    ("running_sequences", "Sequences that hold a place in the cache.", PagedBatcher.running),
    ("cache_tokens", "Cache in use, by those and by cached prefixes.", PagedBatcher.cached_tokens),
]
_TEXT_TASKS = ("embed", "rerank", "classify")
_TOKEN_KINDS = ("prompt", "cached", "completion", "drafted", "accepted")


class _Durations:
    def __init__(self) -> None:
        self.counts, self.total = [0] * (len(_SECONDS) + 1), 0.0

    def add(self, seconds: float, count: int = 1) -> None:
        self.counts[bisect_left(_SECONDS, seconds)] += count
        self.total += seconds * count

    def buckets(self) -> list[tuple[str, float]]:
        return list(zip([*map(str, _SECONDS), "+Inf"], accumulate(self.counts), strict=True))


class Metrics(Collector):
    def __init__(self, prefix: str, models: Sequence[LoadedModel], dispatcher: Dispatcher) -> None:
        self._prefix, self._models, self._dispatcher = prefix, models, dispatcher
        self.replies: Counter[tuple[str, int]] = Counter()  # by route and status
        text_tasks = [task for task in _TEXT_TASKS if any(task in model.abilities for model in models)]
        self._latencies = {task: _Durations() for task in (*QUESTION_TYPES, *text_tasks)}
        self._waits, self._first_tokens = _Durations(), _Durations()
        self._reruns = 0
        self._answers = AnswerCounts([model.decider for model in models])
        self._tokens = {model.name: dict.fromkeys(_TOKEN_KINDS, 0) for model in models if model.generator}
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(prefix, registry=self._registry)

    def count_answers(self, outcome: Outcome, seconds: float) -> None:
        self._waits.add(outcome.queue_seconds)
        for result in outcome.results:
            if isinstance(result, Result):
                for answer in result.answers.values():
                    self._latencies[answer.type].add(seconds)
                self._reruns += len(result.usage.rerun_questions or ())
                self._answers.add(result)

    def count_texts(self, task: str, count: int, outcome: Outcome, seconds: float) -> None:
        self._waits.add(outcome.queue_seconds)
        self._latencies[task].add(seconds, count)

    def count_generations(self, model: str, generations: Sequence[Generation], arrived: float) -> None:
        """Count the tokens of a call's generations, those that were cut short too."""
        for generation in generations:
            if generation.first_token_at:
                self._first_tokens.add(generation.first_token_at - arrived)
                counts = len(generation.prompt), generation.cached_tokens, len(generation.generated)
                drafts = generation.drafted_tokens, generation.accepted_tokens
                for kind, count in zip(_TOKEN_KINDS, counts + drafts, strict=True):
                    self._tokens[model][kind] += count

    def collect(self) -> Iterator[Metric]:
        prefix = self._prefix
        answers = CounterMetricFamily(f"{prefix}_requests", "Questions and texts answered.", labels=["task"])
        latency = HistogramMetricFamily(f"{prefix}_decision_latency_seconds", "Arrival to answer.", labels=["task"])
        for task, durations in self._latencies.items():
            answers.add_metric([task], sum(durations.counts))
            latency.add_metric([task], durations.buckets(), durations.total)
        yield from (replies_family(prefix, self.replies), answers, latency)
        yield CounterMetricFamily(f"{prefix}_rerun_questions", "Questions that got a second pass.", self._reruns)
        yield from self._answers.collect(prefix)
        waits = self._waits
        yield HistogramMetricFamily(f"{prefix}_queue_seconds", "Wait for a first batch.", waits.buckets(), waits.total)
        yield GaugeMetricFamily(f"{prefix}_in_flight", "Requests queued or running.", self._dispatcher.admitted)
        for kind, name, text, read in _ENGINE_METRICS:
            family = kind(f"{prefix}_{name}", text, labels=["model"])
            for model in self._models:
                family.add_metric([model.name], sum(map(read, model.decider.engines)))
            yield family
        if self._tokens:
            yield from self._collect_generations()

    def _collect_generations(self) -> Iterator[Metric]:
        prefix, waits = self._prefix, self._first_tokens
        tokens = CounterMetricFamily(f"{prefix}_generation_tokens", "Tokens of generations.", labels=["model", "kind"])
        for name, counts in self._tokens.items():
            for kind, count in counts.items():
                tokens.add_metric([name, kind], count)
        yield tokens
        yield HistogramMetricFamily(
            f"{prefix}_first_token_seconds", "Arrival to a token.", waits.buckets(), waits.total
        )
        for name, text, read in _KV_CACHE_METRICS:
            family = GaugeMetricFamily(f"{prefix}_{name}", text, labels=["model"])
            for model in self._models:
                paged = [each.batcher for each in model.decider.engines if isinstance(each.batcher, PagedBatcher)]
                if paged:
                    family.add_metric([model.name], sum(map(read, paged)))
            yield family

    def families(self) -> list[Metric]:
        """Return every metric, with those of the process."""
        return list(self._registry.collect())

    def render(self) -> bytes:
        return generate_latest(self._registry)


def replies_family(prefix: str, replies: Counter[tuple[str, int]]) -> Metric:
    family = CounterMetricFamily(f"{prefix}_http_requests", "HTTP requests.", labels=["route", "status"])
    for (route, status), count in replies.items():
        family.add_metric([route, str(status)], count)
    return family
