"""Cohere's reranking, in both versions. The reply also has the keys that Jina's clients read."""

import secrets
from collections.abc import Sequence
from typing import Any

from msgspec import UNSET, Struct, UnsetType

from adjudge.decisions.content import as_text
from adjudge.decisions.keys import unknown_keys
from adjudge.errors import RequestError, quote
from adjudge.server.failures import STATUSES, ErrorReply, ErrorStyle
from adjudge.server.protocols.call import Context, PositiveInteger, as_object, convert, keys_of
from adjudge.server.protocols.encoder_call import EncoderCall, EncoderControls, ranked
from adjudge.tasks.rerank import RerankRequest
from adjudge.tasks.texts import TextResult


class RerankBody(EncoderControls, kw_only=True):
    """Of a document that is an object, the `rank_fields` are read. `max_tokens_per_doc` allows truncation."""

    query: str
    documents: list[str | dict[str, Any]]
    top_n: PositiveInteger | None = None
    return_documents: bool | None = None
    rank_fields: list[str] | None = None
    max_tokens_per_doc: PositiveInteger | None = None


_KEYS = keys_of(RerankBody)


class RankedDocument(Struct):
    index: int
    relevance_score: float
    document: dict[str, str] | UnsetType = UNSET


class RerankMeta(Struct):
    tokens: dict[str, int]
    warnings: list[str] | UnsetType = UNSET


class RerankReply(Struct):
    id: str
    model: str
    results: list[RankedDocument]
    meta: RerankMeta
    usage: dict[str, int]


class CohereError(ErrorReply):
    message: str


def _write_error(_: Exception, reply: ErrorReply, __: bytes) -> tuple[int, object]:
    return reply.error.status, CohereError(reply.error, reply.detail, reply.detail)


ERRORS = ErrorStyle(_write_error, (CohereError,), STATUSES)


def rerank(content: object, context: Context) -> EncoderCall:
    body = convert(content, RerankBody)
    task = context.registry.reranker(body.model)
    texts = [_text(document, body.rank_fields or ["text"], index) for index, document in enumerate(body.documents)]
    fields = body.for_texts(texts, "documents", context)
    if body.max_tokens_per_doc and fields["allow_truncation"] is None:
        fields["allow_truncation"] = True
    request = RerankRequest(query=body.query, scores="probability", max_text_tokens=body.max_tokens_per_doc, **fields)
    ignored = unknown_keys(as_object(content), _KEYS)

    def render(result: TextResult) -> RerankReply:
        results = [
            RankedDocument(index, score, {"text": texts[index]} if body.return_documents else UNSET)
            for index, score in ranked(result.values.tolist())[: body.top_n]
        ]
        cuts = [f"{result.dropped_tokens:,} tokens were cut to fit the model"] if result.dropped_tokens else []
        meta = RerankMeta({"input_tokens": result.tokens}, ignored + cuts or UNSET)
        return RerankReply(
            f"rerank-{secrets.token_hex(12)}", result.model, results, meta, {"total_tokens": result.tokens}
        )

    return EncoderCall("rerank", task, request, render)


def _text(document: str | dict[str, Any], fields: Sequence[str], index: int) -> str:
    """Return what the model reads of a document: its one field, or a line of `name: value` for each of several."""
    if isinstance(document, str):
        return document
    where = f"documents[{index}]"
    values = {name: as_text(document[name], where) for name in dict.fromkeys(fields) if document.get(name) is not None}
    if not values:
        raise RequestError(f'{where} has no {quote(fields[0])}; add it, or name its fields in "rank_fields"')
    return values[fields[0]] if len(fields) == 1 else "\n".join(f"{name}: {value}" for name, value in values.items())
