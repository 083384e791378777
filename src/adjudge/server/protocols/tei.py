"""The routes of Hugging Face's text-embeddings-inference (TEI) that run a model, and their errors."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

import numpy as np
from msgspec import UNSET, Struct, UnsetType

from adjudge.checkpoint.weights.tensor import Floats
from adjudge.decisions.strict_json import parse_json
from adjudge.errors import EmptyTextError, OverloadedError, RequestError, WrongModelError
from adjudge.families.pooling import activated
from adjudge.generation.sampler import log_softmax
from adjudge.server.failures import OWN_ERRORS, STATUSES, ErrorReply, ErrorStyle
from adjudge.server.protocols import system_one
from adjudge.server.protocols.call import Context, DecisionCall, PositiveInteger, as_object, convert
from adjudge.server.protocols.encoder_call import EmbedInputs, EncoderCall, EncoderControls, listed_inputs, ranked
from adjudge.tasks.classify import ClassifyRequest
from adjudge.tasks.embed import EmbedRequest
from adjudge.tasks.rerank import RerankRequest
from adjudge.tasks.texts import TextResult


class TeiEmbedBody(EncoderControls, kw_only=True):
    inputs: EmbedInputs
    normalize: bool | None = None
    dimensions: int | None = None
    prompt_name: str | None = None


class TeiRerankBody(EncoderControls, kw_only=True):
    query: str
    texts: list[str]
    raw_scores: bool | None = None
    return_text: bool | None = None


class PipelineParameters(Struct, forbid_unknown_fields=True):
    top_k: PositiveInteger | None = None
    function_to_apply: Literal["sigmoid", "softmax", "none"] | None = None


class TeiPredictBody(EncoderControls, kw_only=True):
    """`inputs` is a text, a pair, or a list of lists of one or two texts.

    With `parameters` it is read as Hugging Face's Inference API reads it: a text or a list of texts, always a batch.
    """

    inputs: str | list[str | list[str]]
    raw_scores: bool | None = None
    parameters: PipelineParameters | None = None


class Rank(Struct):
    index: int
    score: float
    text: str | UnsetType = UNSET


class LabelScore(Struct):
    score: float
    label: str


class TeiError(Struct):
    error: str
    error_type: Literal["Empty", "Validation", "Backend", "Overloaded", "Unhealthy"]


def embed(content: object, context: Context) -> EncoderCall:
    body = convert(content, TeiEmbedBody)
    task = context.registry.embedder(body.model)
    request = EmbedRequest(
        dimensions=body.dimensions,
        prompt_name=body.prompt_name,
        normalize=body.normalize is not False,
        **body.for_texts(listed_inputs(body.inputs), "inputs", context),
    )
    return EncoderCall("embed", task, request, lambda result: result.values.tolist())


def rerank(content: object, context: Context) -> EncoderCall:
    body = convert(content, TeiRerankBody)
    task = context.registry.reranker(body.model)
    fields = body.for_texts(body.texts, "texts", context)
    request = RerankRequest(query=body.query, scores="logit" if body.raw_scores else "probability", **fields)

    def render(result: TextResult) -> list[Rank]:
        scores = ranked(result.values.tolist())
        return [Rank(index, score, body.texts[index] if body.return_text else UNSET) for index, score in scores]

    return EncoderCall("rerank", task, request, render)


def classify(content: object, context: Context) -> EncoderCall:
    body = convert(content, TeiPredictBody)
    task = context.registry.classifier(body.model)
    texts, is_batch = _texts_to_classify(body)
    parameters = body.parameters or PipelineParameters()
    function = parameters.function_to_apply
    request = ClassifyRequest(raw_scores=bool(body.raw_scores or function), **body.for_texts(texts, "inputs", context))

    def render(result: TextResult) -> object:
        rows = [
            [LabelScore(score, task.labels[index]) for index, score in ranked(row)[: parameters.top_k]]
            for row in _applied(function, result.values).tolist()
        ]
        return rows if is_batch else rows[0]

    return EncoderCall("classify", task, request, render)


def predict(content: object, context: Context) -> DecisionCall | EncoderCall:
    """TEI and laya.cpp both have a route of this name."""
    return classify(content, context) if _is_teis(content) else system_one.predict(content, context)


def by_body(content: object, context: Context) -> EncoderCall:
    """The root route, to which `InferenceClient` sends every task."""
    fields = as_object(content)
    if "query" in fields:
        return rerank(content, context)
    embeds = context.registry.text_model(convert(content, EncoderControls).model, "embed").embedder
    return embed(content, context) if embeds and "parameters" not in fields else classify(content, context)


def _is_teis(body: object) -> bool:
    return isinstance(body, dict) and "inputs" in body and not body.keys() & {"state", "questions"}


def _texts_to_classify(body: TeiPredictBody) -> tuple[Sequence[object], bool]:
    """Return the texts or pairs, and whether they are a batch."""
    inputs, is_pipelines = body.inputs, body.parameters is not None
    if isinstance(inputs, str):
        return [inputs], is_pipelines
    if is_pipelines or all(isinstance(each, list) for each in inputs):
        return inputs, True
    if len(inputs) > 2 or not all(isinstance(each, str) for each in inputs):
        raise RequestError('"inputs" as a list of strings is one pair; send a batch as [["a"], ["b"], ["c", "d"]]')
    return [inputs], False


def _applied(function: str | None, rows: Floats) -> Floats:
    if function == "softmax":
        return np.exp([log_softmax(row) for row in rows])
    return activated("sigmoid", rows) if function == "sigmoid" else rows


def _write_error(error: Exception, reply: ErrorReply, _: bytes) -> tuple[int, object]:
    status, message = reply.error.status, reply.detail
    if isinstance(error, EmptyTextError):
        return 400, TeiError(message, "Empty")
    if isinstance(error, WrongModelError):
        return 424, TeiError(message, "Backend")
    if isinstance(error, OverloadedError):
        return 429, TeiError(message, "Overloaded")
    if status >= 500:
        return status, TeiError(message, "Unhealthy" if status == 503 else "Backend")
    return 422 if status == 400 else status, TeiError(message, "Validation")


def _write_predict_error(error: Exception, reply: ErrorReply, body: bytes) -> tuple[int, object]:
    """Only a body tells whose request it was, so an error from before it came is in adjudge's own shape."""
    fields = None
    if b'"inputs"' in body:
        with suppress(RequestError):
            fields = parse_json(body)
    return (ERRORS if _is_teis(fields) else OWN_ERRORS).write(error, reply, body)


ERRORS = ErrorStyle(_write_error, (TeiError,), tuple(sorted([*STATUSES, 422, 424, 429])))
PREDICT_ERRORS = ErrorStyle(_write_predict_error, (ErrorReply, TeiError), ERRORS.statuses)
