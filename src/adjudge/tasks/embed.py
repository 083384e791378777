"""Embedding: a vector for each text, as sentence-transformers' `encode` gives it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from adjudge.checkpoint.text.tokenizer import Ids
from adjudge.checkpoint.weights.tensor import Floats
from adjudge.decisions.values import plain
from adjudge.errors import EmptyTextError, RequestError, quote
from adjudge.families.embedder import Embedder
from adjudge.families.pooling import unit_rows
from adjudge.tasks.texts import Encoded, TextRequest, TextTask


class EmbedRequest(TextRequest, frozen=True, kw_only=True):
    """A text is a string, or a list of token ids. Those get the special tokens around them unless they have them."""

    dimensions: int | None = None  # how many of a vector's first values are kept
    prompt_name: str | None = None
    # True scales what is kept to a length of 1, and False skips the model's last Normalize. None is the model's own
    # way, in which a cut vector is not scaled again.
    normalize: bool | None = None


class EmbedTask(TextTask[EmbedRequest]):
    """Its values are [texts, dimensions]."""

    family: Embedder

    def prompt(self, request: EmbedRequest) -> str:
        return self.family.prompt_text(request.prompt_name)

    def encode(self, request: EmbedRequest) -> list[Encoded]:
        dimensions, width = request.dimensions, self.family.width
        if dimensions is not None and (type(dimensions) is not int or not 1 <= dimensions <= width):
            raise RequestError(f"dimensions must be an integer from 1 to {width:,}, not {quote(dimensions)}")
        prompt, texts = self.prompt(request), request.texts
        places = [index for index, text in enumerate(texts) if not isinstance(text, list)]
        tokenized = iter(
            self.tokenize(request, [texts[i] for i in places], lambda i: request.naming(places[i]), prompt)
        )
        return [
            (self._given_ids(request.naming(index), text, prompt) if isinstance(text, list) else next(tokenized), None)
            for index, text in enumerate(texts)
        ]

    def values(self, request: EmbedRequest, rows: Floats) -> Floats:
        if request.normalize is None and self.family.head.normalizes:
            rows = unit_rows(rows)
        rows = np.ascontiguousarray(rows[:, : request.dimensions or self.family.dimensions])
        return unit_rows(rows) if request.normalize else rows

    def _given_ids(self, subject: str, given: Sequence[Any], prompt: str) -> Ids:
        family, ids = self.family, tuple(map(plain, given))
        if not ids:
            raise EmptyTextError(f"{subject} has no tokens; give it some, or leave it out")
        for token in ids:
            if type(token) is not int or not 0 <= token < family.tokenizer.size:
                raise RequestError(
                    f"{subject} is a list with {quote(token)}, which is no token id of this model's "
                    f"(0 to {family.tokenizer.size - 1:,}); send a string"
                )
        start, end = len(family.before), len(ids) - len(family.after)
        if start <= end and ids[:start] == family.before and ids[end:] == family.after:
            ids = ids[start:end]
        return family.tokenizer.encode_recurring(prompt) + ids
