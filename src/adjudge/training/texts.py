"""From labelled rows to distinct texts. A text that is left out must not stay behind as a copy of itself."""

import logging
import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from adjudge.decisions.questions import Question, option_names
from adjudge.errors import FileError, quote
from adjudge.tables.examples import Example
from adjudge.tables.table import listed, loose

_LEAST_SAMPLE = 300  # texts that no review picked. With fewer, the reviewed ones are judged too

log = logging.getLogger("adjudge")


class LabelledText(NamedTuple):
    place: str  # of one of its rows
    state: str
    labels: dict[str, int]  # by question id: the commonest of its rows' labels
    # The label of a random one of its rows, so that their disagreement counts as error. A reviewed text has none: it
    # was picked for being hard, and would make the model look worse than it is.
    truths: dict[str, int]


def distinct_texts(rows: Sequence[Example]) -> list[LabelledText]:
    """Merge the rows that differ only in case, spaces and closing punctuation. Their order makes no difference."""
    groups: defaultdict[str, list[Example]] = defaultdict(list)
    for row in rows:
        groups[loose(row.state).rstrip(" .!?")].append(row)
    sampled = Counter(name for group in groups.values() for name in _labels([r for r in group if not r.reviewed]))
    chance, texts, disputed = random.Random(0), [], []
    for _, group in sorted(groups.items()):
        labels, unreviewed = _labels(group), _labels([row for row in group if not row.reviewed])
        judged = {name: unreviewed.get(name) if sampled[name] >= _LEAST_SAMPLE else own for name, own in labels.items()}
        truths = {name: chance.choice(own) for name, own in judged.items() if own}
        commonest = {name: Counter(own).most_common(1)[0][0] for name, own in labels.items()}
        first = min(group, key=lambda row: row.state)
        texts.append(LabelledText(first.place, first.state, commonest, truths))
        if any(own[0] != own[-1] for own in labels.values()):
            disputed.append(first.place)
    if len(texts) < len(rows):
        log.warning("rows that repeat another's text, and count with it as one: %d", len(rows) - len(texts))
    if disputed:
        log.warning(
            "texts with differing labels, of which the commonest is learned: %d; see %s", len(disputed), disputed[0]
        )
    return texts


def require_two_labels(questions: Sequence[Question], texts: Sequence[LabelledText]) -> None:
    for question in questions:
        seen = [option_names(question)[label] for label in _counts(question, texts)]
        if len(seen) < 2:
            problem = f"every text has the label {quote(seen[0])}" if seen else "no usable text has a label"
            raise FileError(f"{problem} for {quote(question.id)}; add rows, so that it has two answers to learn")


def warn_of_rare_labels(question: Question, texts: Sequence[LabelledText]) -> None:
    counts, names = _counts(question, texts), option_names(question)
    for count, amount in (0, "no row"), (1, "only one row"):
        rare = [name for label, name in enumerate(names) if counts[label] == count]
        if rare:
            advice = "check the spelling, or label more"
            log.warning(
                "%s has %s for %s, which the model will often miss; %s",
                quote(question.id),
                amount,
                listed(rare),
                advice,
            )


def _labels(rows: Sequence[Example]) -> dict[str, list[int]]:
    """Return each question's labels, in order."""
    labels: defaultdict[str, list[int]] = defaultdict(list)
    for name, label in sorted(pair for row in rows for pair in row.labels.items()):
        labels[name].append(label)
    return labels


def _counts(question: Question, texts: Sequence[LabelledText]) -> Counter[int]:
    return Counter(text.labels[question.id] for text in texts if question.id in text.labels)
