"""Running the base model on the labelled texts, once."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import numpy as np

from adjudge.checkpoint.weights.tensor import Floats
from adjudge.decisions.heads import NO_LABEL
from adjudge.decisions.questions import Question
from adjudge.decisions.request import Request
from adjudge.engine.job import Job
from adjudge.errors import CheckpointError, FileError, RequestError
from adjudge.families.embedder import Embedder
from adjudge.families.features import FeatureFamily, Features
from adjudge.families.text_encoder import option_text
from adjudge.plan.batch import Ints
from adjudge.tables.stream import check_questions, decided
from adjudge.tasks.decide.decider import Decider
from adjudge.training.heads import Targets
from adjudge.training.texts import LabelledText, require_two_labels


@dataclass(frozen=True, eq=False)
class FeatureTable:
    """Features, and the questions that share them."""

    texts: list[LabelledText]
    features: Floats  # a row for each text, and then one for the words of each option that has some
    targets: dict[Question, Targets]

    def base_choices(self, question: Question) -> Ints | None:
        """Return the base's own answer for each text, or None where it has none: an embedder takes only a choice."""
        targets = self.targets[question]
        scores = targets.logits
        if scores is None and question.type == "choice":
            scores = self.features @ self.features[targets.names].T
        return None if scores is None else np.asarray(scores.argmax(axis=1), np.int32)


def extract_features(
    model: Decider, questions: tuple[Question, ...], texts: list[LabelledText], progress: Callable[[int, int], None]
) -> tuple[list[FeatureTable], list[str]]:
    """Return one table for an embedder or one for each question, and the errors of the texts that were left out."""
    family = model.family
    assert isinstance(family, FeatureFamily)
    check_questions(model, questions)

    def request(text: LabelledText) -> Request:
        asked = questions[:1] if family.embeds else tuple(each for each in questions if each.id in text.labels)
        return Request(text.state, asked)

    found: dict[Question, list[tuple[LabelledText, Features]]] = {question: [] for question in questions}
    kept, errors = [], []
    with closing(decided(model, texts, request, lambda done: progress(done, len(texts)))) as stream:
        for text, decision in stream:
            if isinstance(decision, RequestError):
                errors.append(f"{text.place}: {decision}".replace(", use --long windows", ""))  # which `train` lacks
                continue
            kept.append(text)
            outputs = decision.job.result()
            for question, _, span in decision.spans():
                found[question].append((text, family.features(question, outputs[span])))
    try:
        require_two_labels(questions, kept)
    except FileError:
        raise FileError(f"too few rows are left to learn from, since {len(errors):,} fail; {errors[0]}") from None
    if isinstance(family.base, Embedder):
        vectors = _finite(model, np.concatenate([features.vector for _, features in found[questions[0]]]))
        return [embedding_table(questions, kept, vectors, partial(_embed_options, model, family.base))], errors
    return [_decided(model, question, rows) for question, rows in found.items()], errors


def embedding_table(
    questions: Sequence[Question], texts: list[LabelledText], vectors: Floats, embed: Callable[[list[str]], Floats]
) -> FeatureTable:
    """The options' words, which `embed` gets, are labelled rows too. So a label with few rows or none is not lost."""
    words = [
        (question, label, text)
        for question in questions
        for label, text in enumerate(_option_words(question))
        if text or question.type == "choice"
    ]
    features = np.concatenate([vectors, embed([text for *_, text in words])]) if words else vectors
    targets = {question: _targets(question, texts, len(features)) for question in questions}
    for row, (question, label, _) in enumerate(words, len(texts)):
        targets[question].labels[row], targets[question].names[label] = label, row
    return FeatureTable(texts, features, targets)


def _option_words(question: Question) -> list[str]:
    """Return the text that stands for each option. A "no" has none, unless it is described."""
    if question.type == "choice":
        return list(map(option_text, question.options))
    words = [option.description for option in question.options]
    if question.type == "noul":
        words[1] = words[1] or question.instructions.replace("_", " ")
    return words


def _embed_options(model: Decider, base: Embedder, words: list[str]) -> Floats:
    room = base.room(model.budget.max_len or model.context)
    job = Job([base.sequence(base.encode_state(base.option_prompt + text)[:room]) for text in words])
    model.engine.submit([job])
    return _finite(model, base.directions(job.result(), base.option_prompt))


def _decided(model: Decider, question: Question, rows: list[tuple[LabelledText, Features]]) -> FeatureTable:
    texts = [text for text, _ in rows]
    features, logits = (_finite(model, np.concatenate(part)) for part in zip(*(each for _, each in rows), strict=True))
    return FeatureTable(texts, features, {question: _targets(question, texts, len(texts), logits)})


def _targets(question: Question, texts: list[LabelledText], rows: int, logits: Floats | None = None) -> Targets:
    labels, truths = np.full((2, rows), NO_LABEL, np.int32)
    labels[: len(texts)] = [text.labels.get(question.id, NO_LABEL) for text in texts]
    truths[: len(texts)] = [text.truths.get(question.id, NO_LABEL) for text in texts]
    return Targets(labels, truths, np.full(len(question.options), NO_LABEL, np.int32), logits)


def _finite(model: Decider, values: Floats) -> Floats:
    if not np.isfinite(values).all():
        problem = f"{model.name}'s output is not a number"
        raise CheckpointError(f"{problem}; its weights are damaged, or overflow at this --precision")
    return values
