"""The metrics of what models answer. Only stored questions and their options become labels, so the series are few."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from prometheus_client.core import CounterMetricFamily, Metric

from adjudge.decisions.questions import option_names
from adjudge.decisions.results import Answer, Result
from adjudge.tasks.decide.decider import Decider

_OTHER = ""  # stands for every question that is not stored


@dataclass
class _QuestionTally:
    labels: dict[str, int] = field(default_factory=dict)
    answers: int = 0
    reviews: int = 0
    fallbacks: int = 0


class AnswerCounts:
    def __init__(self, models: Sequence[Decider]) -> None:
        self._tallies = {
            model.name: {_OTHER: _QuestionTally()}
            | {question.id: _QuestionTally(dict.fromkeys(option_names(question), 0)) for question in model.questions}
            for model in models
        }

    def add(self, result: Result) -> None:
        tallies = self._tallies[result.model]
        for name, answer in result.answers.items():
            tally = tallies.get(name) or tallies[_OTHER]
            if tally.labels:
                label = _label(answer)
                if label in tally.labels:
                    tally.labels[label] += 1
                else:  # another question under a stored one's id
                    tally = tallies[_OTHER]
            tally.answers += 1
            tally.reviews += answer.review is True
            tally.fallbacks += answer.model not in (None, result.model)

    def collect(self, prefix: str) -> Iterator[Metric]:
        keys = ["model", "question"]
        answers = CounterMetricFamily(f"{prefix}_answers", "Answers, by stored question.", labels=keys)
        reviews = CounterMetricFamily(f"{prefix}_reviews", "Answers that need review.", labels=keys)
        fallbacks = CounterMetricFamily(f"{prefix}_fallbacks", "Answers that the fallback gave.", labels=keys)
        labels = CounterMetricFamily(f"{prefix}_labels", "Stored questions' answers.", labels=[*keys, "label"])
        for model, tallies in self._tallies.items():
            for question, tally in tallies.items():
                answers.add_metric([model, question], tally.answers)
                reviews.add_metric([model, question], tally.reviews)
                fallbacks.add_metric([model, question], tally.fallbacks)
                for label, count in tally.labels.items():
                    labels.add_metric([model, question, label], count)
        yield from (answers, reviews, fallbacks)
        if labels.samples:
            yield labels


def _label(answer: Answer) -> str:
    if answer.choice is not None:
        return answer.choice
    if answer.legend and answer.probabilities:
        return answer.legend[max(answer.probabilities, key=answer.probabilities.__getitem__)]
    return "yes" if (answer.noul or 0) > 0.5 else "no"
