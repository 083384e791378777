"""The table of routes, and the ASGI application that serves it."""

from collections.abc import Awaitable
from difflib import get_close_matches
from functools import cache, partial
from typing import Any

from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from adjudge.errors import quote
from adjudge.server import playground
from adjudge.server.access_log import AccessLog
from adjudge.server.config import ServerConfig
from adjudge.server.exchange import Endpoint, Exchange, Front, Reply, encode
from adjudge.server.failures import Refusal
from adjudge.server.hosting import Hosted
from adjudge.server.openapi import Operation, document
from adjudge.server.protocols import (
    chat,
    cohere,
    completions,
    decisions,
    embeddings,
    responses,
    single,
    system_one,
    tei,
    tei_model,
    text_chat,
)
from adjudge.server.protocols.responses_input import ResponsesBody
from adjudge.server.protocols.responses_output import ResponsesReply
from adjudge.server.service import Service
from adjudge.server.status import Health, Models, OpenAiModel

_EXPOSED_HEADERS = (
    "x-request-id",
    "x-typesafe-request-id",
    "server-timing",
    "x-inference-time-ms",
    "retry-after",
    "x-compute-tokens",
    "x-dropped-tokens",
)
_LABEL_SCORES = list[tei.LabelScore], list[list[tei.LabelScore]]


def create_app(service: Service, config: ServerConfig, log: AccessLog | None) -> ASGIApp:
    """The application for any ASGI server."""
    return Hosted(create_routes(service, config, log), config.limits.upload_timeout, log)


def create_routes(service: Service, config: ServerConfig, log: AccessLog | None) -> ASGIApp:
    """The application for HTTP requests that have an `Interrupter` in their state."""
    front, answering = Front(config.api_key, service.replies, log), service.answering

    @cache
    def openapi_bytes() -> bytes:
        return encode(document(operations, keyed=config.api_key is not None))

    async def openapi(_: Exchange) -> Reply:
        return Reply(openapi_bytes())

    async def not_found(exchange: Exchange) -> Reply:
        raise _no_route(exchange.scope["path"], [operation.path for operation in operations])

    operations = [
        Operation(
            "/v1/systemone",
            "Answer questions about a state",
            answering(system_one.system_one),
            system_one.SystemOneReply,
            system_one.SystemOneBody,
        ),
        Operation(
            "/v1/decisions",
            "The same, in OpenAI's Decisions protocol",
            answering(decisions.decisions),
            decisions.DecisionsReply,
            decisions.DecisionsBody,
        ),
        Operation("/v1/choice", "Pick an option", answering(single.choice), single.ChoiceReply, single.ChoiceBody),
        Operation("/v1/score", "Rate on a scale", answering(single.score), single.ScoreReply, single.ScoreBody),
        Operation("/v1/noul", "Judge a claim", answering(single.noul), single.NoulReply, single.NoulBody),
        Operation(
            "/v1/systemone/batch",
            "Answer the same questions about many states",
            answering(system_one.batch),
            system_one.BatchReply,
            system_one.BatchBody,
        ),
        Operation(
            "/predict",
            "Answer one request or an array of them, as laya.cpp does, or classify `inputs`, as TEI does",
            answering(tei.predict),
            (system_one.PredictReply, *_LABEL_SCORES),
            (system_one.SystemOneBody | list[system_one.SystemOneBody], tei.TeiPredictBody),
            errors=tei.PREDICT_ERRORS,
        ),
        Operation(
            "/v1/chat/completions",
            "Continue a chat, or decide a question or a JSON schema as a chat completion",
            answering(chat.chat),
            (text_chat.TextChatReply, chat.ChatReply, chat.StructuredReply),
            (text_chat.TextChatBody, chat.DocumentedChatBody),
            streams=True,
        ),
        Operation(
            "/v1/responses",
            "Continue a chat, or decide a JSON schema, in OpenAI's Responses protocol",
            answering(responses.responses),
            ResponsesReply,
            ResponsesBody,
            streams=True,
        ),
        Operation(
            "/v1/completions",
            "Continue a text",
            answering(completions.Completions),
            completions.CompletionReply,
            completions.CompletionBody,
            streams=True,
        ),
        *_encoder_operations(service),
        Operation("/v1/models", "List the loaded models", service.models, Models),
        Operation("/v1/models/{model}", "Describe one model", service.model, OpenAiModel),
        Operation("/health", "Whether the server is alive", service.health, Health, guarded=False),
        Operation("/ready", "Whether it would accept a request", service.ready, Health, guarded=False),
        Operation("/metrics", "Prometheus metrics", service.metrics, str),
        Operation("/openapi.json", "This document", openapi, dict[str, Any]),
    ]
    endpoints: dict[str, ASGIApp] = {
        each.path: Endpoint(front, each.path, each.method, each.handler, each.guarded, each.errors)
        for each in operations
    }
    root = endpoints.pop("/")
    if config.mcp:
        from adjudge.server.mcp.transports import McpRoute

        endpoints["/mcp"] = Endpoint(front, "/mcp", "POST", McpRoute(service, config))
    # Not a redirect, which clients do not follow with a body. These go first, or `/v1/models/` would name a model.
    endpoints = {f"{path}/": endpoint for path, endpoint in endpoints.items() if "{" not in path} | endpoints
    endpoints |= {path: Endpoint(front, path, "GET", page, False) for path, page in playground.handlers().items()}
    endpoints["/"] = _ByMethod(post=root, other=endpoints["/"])
    # A model's name may hold a slash.
    routes = [Route(path.replace("}", ":path}"), endpoint) for path, endpoint in endpoints.items()]
    router = Router(routes, redirect_slashes=False, default=Endpoint(front, "other", None, not_found))
    exact = {path: endpoint for path, endpoint in endpoints.items() if "{" not in path}

    def route(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        """The router would try a pattern for each route in turn."""
        return exact.get(scope["path"], router)(scope, receive, send)

    app: ASGIApp = route
    if config.cors_origins:
        methods = ("GET", "POST")
        app = CORSMiddleware(app, config.cors_origins, methods, allow_headers=["*"], expose_headers=_EXPOSED_HEADERS)
    return app


def _encoder_operations(service: Service) -> list[Operation]:
    """Return the routes that embed and rerank, and the rest of TEI's."""
    answering, of_tei = service.answering, partial(Operation, errors=tei.ERRORS)
    vectors, ranks = list[list[float]], list[tei.Rank]
    return [
        Operation(
            "/v1/embeddings",
            "Embed texts",
            answering(embeddings.embeddings),
            embeddings.EmbeddingsReply,
            embeddings.EmbeddingsBody,
        ),
        *(
            Operation(
                path,
                "Rank documents for a query, as Cohere does",
                answering(cohere.rerank),
                cohere.RerankReply,
                cohere.RerankBody,
                errors=cohere.ERRORS,
            )
            for path in ("/v1/rerank", "/v2/rerank")
        ),
        of_tei("/embed", "Embed texts, as TEI does", answering(tei.embed), vectors, tei.TeiEmbedBody),
        of_tei("/rerank", "Rank texts for a query, as TEI does", answering(tei.rerank), ranks, tei.TeiRerankBody),
        of_tei(
            "/",
            "Embed, rerank or classify, by the body and the models",
            answering(tei.by_body),
            (vectors, ranks, *_LABEL_SCORES),
            (tei.TeiEmbedBody, tei.TeiRerankBody, tei.TeiPredictBody),
        ),
        of_tei(
            "/tokenize",
            "Split texts into tokens",
            answering(tei_model.tokenize),
            list[list[tei_model.TokenSpan]],
            tei_model.TokenizeBody,
        ),
        of_tei("/info", "Describe the first encoder, or that of `?model=NAME`", service.info, tei_model.TeiInfo),
    ]


class _ByMethod:
    """Two routes at one path."""

    def __init__(self, post: ASGIApp, other: ASGIApp) -> None:
        self._post, self._other = post, other

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        return (self._post if scope["method"] == "POST" else self._other)(scope, receive, send)


def _no_route(path: str, paths: list[str]) -> Refusal:
    """A base URL that lacks `/v1`, or has it twice, is the commonest cause."""
    bare = path[:100].lower().rstrip("/")
    while bare.startswith("/v1/"):
        bare = bare.removeprefix("/v1")
    if bare == "/mcp":
        return Refusal(404, f"there is no route {quote(path)}; MCP is at /mcp, if the server was started with --mcp")
    by_bare = {known.removeprefix("/v1"): known for known in paths}
    near = get_close_matches(bare, by_bare, n=1, cutoff=0.85)
    hint = f"did you mean {by_bare[near[0]]}?" if near else "/openapi.json lists the routes"
    return Refusal(404, f"there is no route {quote(path)}; {hint}")
