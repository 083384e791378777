"""Reranking: a score for each text beside a query, as CrossEncoder's `predict` gives it."""

from typing import Literal

from adjudge.checkpoint.weights.tensor import Floats
from adjudge.families.pooling import activated
from adjudge.tasks.texts import Encoded, TextRequest, TextTask


class RerankRequest(TextRequest, frozen=True, kw_only=True):
    query: str
    scores: Literal["model", "logit", "probability"] = "model"  # the first is either of the others, by its config
    max_text_tokens: int | None = None  # each text is first cut to this many, whether or not truncation is allowed


class RerankTask(TextTask[RerankRequest]):
    """Its values are [texts]."""

    def encode(self, request: RerankRequest) -> list[Encoded]:
        [query] = self.tokenize(request, [request.query], lambda _: "the query", self.prompt(request))
        most = request.max_text_tokens
        texts = self.tokenize(request, request.texts, request.naming, is_cut=most is not None)
        return [(query, ids[:most]) for ids in texts]

    def values(self, request: RerankRequest, rows: Floats) -> Floats:
        logits = rows.reshape(-1)
        if request.scores == "model":
            return self.family.setup.rerank_activation(logits)
        return logits if request.scores == "logit" else activated("sigmoid", logits)
