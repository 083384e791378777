"""Made-up tickets, for measuring a model without its user's data."""

from collections.abc import Iterable
from itertools import permutations

from adjudge.decisions.request import Request, parse_request

_SENTENCES = (
    "I was charged twice for the March invoice, and the second payment has not come back.",
    "The export button shows a blank page since yesterday's update.",
    "We have used the service for three years with a team of twelve.",
    "I already followed the steps in the help centre, and nothing changed.",
    "If this is not fixed by Friday we will have to look for another provider.",
)
_QUESTIONS = {
    "team": {
        "type": "choice",
        "instructions": "Which team should reply?",
        "criteria": ["billing", "technical", "sales"],
    },
    "mood": {"type": "choice", "instructions": "How does the customer sound?", "criteria": ["calm", "angry"]},
    "urgency": {"type": "score", "instructions": "How urgent is it?", "criteria": ["can wait", "this week", "today"]},
    "refund": {"type": "noul", "instructions": "Does the customer want money back?"},
    "churn": {"type": "noul", "instructions": "Might the customer leave?"},
}


def sample_requests() -> list[Request]:
    """Return requests that are all different and of equal length."""
    return [_request(order) for order in permutations(_SENTENCES)]


def varied_requests() -> list[Request]:
    """Return a few requests of all lengths, which may be cut to fit any model."""
    parts = [*([sentence] for sentence in _SENTENCES), _SENTENCES[:2], _SENTENCES[:1:-1], _SENTENCES]
    return [_request(sentences, allow_truncation=True) for sentences in parts]


def sample_texts() -> list[str]:
    """Return short texts that are all different."""
    return [f"Ticket {number}: {_SENTENCES[number % len(_SENTENCES)]}" for number in range(64)]


def _request(sentences: Iterable[str], **controls: bool) -> Request:
    return parse_request({"state": " ".join(sentences), "questions": _QUESTIONS, **controls})
