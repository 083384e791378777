"""Classifying: a score for each text and label, as transformers' pipeline gives it."""

import numpy as np

from adjudge.checkpoint.weights.tensor import Floats
from adjudge.errors import RequestError
from adjudge.families.pooling import activated
from adjudge.tasks.texts import Encoded, TextRequest, TextTask


class ClassifyRequest(TextRequest, frozen=True, kw_only=True):
    """A text is a string, or a list or tuple of one string or a pair."""

    raw_scores: bool = False


class ClassifyTask(TextTask[ClassifyRequest]):
    """Its values are [texts, labels]: a regression, or probabilities, which sum to 1 unless several may apply."""

    @property
    def labels(self) -> tuple[str, ...]:
        return self.family.labels

    def encode(self, request: ClassifyRequest) -> list[Encoded]:
        groups = [text if isinstance(text, list | tuple) else (text,) for text in request.texts]
        for index, group in enumerate(groups):
            if not 1 <= len(group) <= 2:
                raise RequestError(f"{request.naming(index)} has {len(group):,} parts; give a string, or a pair")
        pairs = [index for index, group in enumerate(groups) if len(group) == 2]
        firsts = self.tokenize(request, [group[0] for group in groups], request.naming, self.prompt(request))
        seconds = self.tokenize(
            request, [groups[i][1] for i in pairs], lambda i: f"the second part of {request.naming(pairs[i])}"
        )
        by_index = dict(zip(pairs, seconds, strict=True))
        return [(first, by_index.get(index)) for index, first in enumerate(firsts)]

    def values(self, request: ClassifyRequest, rows: Floats) -> Floats:
        problem = self.family.setup.problem
        if request.raw_scores or problem == "regression":
            return rows
        if problem == "multi_label_classification" or len(self.labels) == 1:
            return activated("sigmoid", rows)
        weights = np.exp(rows - rows.max(axis=1, keepdims=True))
        shares: Floats = weights / weights.sum(axis=1, keepdims=True)
        return shares

    def by_label(self, values: Floats) -> list[dict[str, float]]:
        """Return each row as scores by label, the highest first."""
        rows = (zip(self.labels, row, strict=True) for row in values.tolist())
        return [dict(sorted(row, key=lambda pair: -pair[1])) for row in rows]
