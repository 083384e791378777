"""The tools. Each calls a route's handler, so it has that route's numbers, limits, queue and metrics."""

import json
import time
from typing import Any

import msgspec
from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from starlette.types import Message

from adjudge.errors import quote
from adjudge.server.exchange import Exchange, Handler
from adjudge.server.failures import describe
from adjudge.server.protocols import system_one
from adjudge.server.service import Service
from adjudge.version import __version__

EXCHANGE_KEY = "adjudge.exchange"  # in the scope of an HTTP request, whose line in the log a tool fills in

_INSTRUCTIONS = (
    "A decision model classifies, rates and judges text, and gives a probability for each answer. It writes no text. "
    "Use it to route, triage, label or check input, and treat an answer with low confidence as open."
)
_QUESTION = {
    "type": "object",
    "properties": {
        "type": {
            "type": "string",
            "enum": ["choice", "score", "noul"],
            "description": "choice picks one option, score rates on a scale, and noul is yes or no.",
        },
        "instructions": {
            "type": "string",
            "description": 'The question. Write a noul as a statement: "The customer asks for a refund."',
        },
        "criteria": {
            "anyOf": [
                {"type": "array", "items": {"type": "string"}},
                {"type": "object", "additionalProperties": {"type": ["string", "null"]}},
            ],
            "description": "A choice's labels, or an object from each label to its description. "
            "A score's levels as an array, the lowest first. A noul needs none.",
        },
    },
    "required": ["type"],
}
_STATE = {"anyOf": [{"type": "string"}, {"type": "object"}, {"type": "array", "items": {}}]}
_SHARED = {
    "questions": {
        "type": "object",
        "additionalProperties": _QUESTION,
        "description": "The questions, each under an id of your choice, such as "
        '{"team": {"type": "choice", "instructions": "Which team should reply?", "criteria": ["billing", "sales"]}}. '
        "Leave it out only if list_models shows stored questions for the model.",
    },
    "model": {"type": "string", "description": "An id from list_models. Leave it out for the default model."},
    "allow_truncation": {
        "type": "boolean",
        "description": "Cut a state that is too long for the model, instead of refusing it.",
    },
}


def _tool(name: str, description: str, properties: dict[str, Any], required: list[str]) -> types.Tool:
    return types.Tool(
        name=name,
        description=description,
        input_schema={"type": "object", "properties": properties, "required": required},
        annotations=types.ToolAnnotations(read_only_hint=True, idempotent_hint=True, open_world_hint=False),
    )


_TOOLS = [
    _tool(
        "decide",
        "Answer typed questions about one text or JSON value, with probabilities. Ask all your questions in one call. "
        "`answers` has each by its id: `choice` is the likeliest label, `score` the expected level counted from 0, and "
        "`noul` the probability of yes. `answer_confidence` is the largest probability. "
        "If `review` is true, a person should check the answer.",
        {"state": _STATE | {"description": "What the questions are about: a text, or any JSON."}, **_SHARED},
        ["state"],
    ),
    _tool(
        "decide_many",
        "Ask the same questions about many texts or JSON values, which is faster than calling decide for each. "
        "`results` has decide's result for each state, in order, or an `error` in its place.",
        {"states": {"type": "array", "items": _STATE, "minItems": 1, "description": "The states."}, **_SHARED},
        ["states"],
    ),
    _tool("list_models", "List the loaded models, with the questions that each stores, if any.", {}, []),
]


def create_server(service: Service) -> Server[Any]:
    handlers: dict[str, Handler] = {
        "decide": service.answering(system_one.system_one),
        "decide_many": service.answering(system_one.batch),
        "list_models": service.models,
    }

    async def list_tools(*_: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=_TOOLS)

    async def call_tool(context: ServerRequestContext[Any], call: types.CallToolRequestParams) -> types.CallToolResult:
        if call.name not in handlers:
            raise MCPError(types.INVALID_PARAMS, f"there is no tool {quote(call.name)}; use {', '.join(handlers)}")
        exchange = _exchange(call.arguments or {})
        result = await _call(handlers[call.name], exchange)
        if context.request is not None:
            outer: Exchange = context.request.scope[EXCHANGE_KEY]
            outer.model, outer.error = exchange.model, exchange.error
        return result

    return Server(
        "adjudge", version=__version__, instructions=_INSTRUCTIONS, on_list_tools=list_tools, on_call_tool=call_tool
    )


def _exchange(arguments: dict[str, Any]) -> Exchange:
    """Return a tool's arguments as a request to its route. msgspec would turn a NaN into null, which is accepted."""
    body = json.dumps(arguments, ensure_ascii=False, separators=(",", ":")).encode()

    async def receive() -> Message:
        return {"type": "http.request", "body": body}

    return Exchange({}, receive, {}, time.perf_counter(), authorized=True)


async def _call(handler: Handler, exchange: Exchange) -> types.CallToolResult:
    """A failure is a result too, so that the agent reads it and can correct its call."""
    try:
        reply = await handler(exchange)
    except Exception as error:
        failure = describe(error)[0].error
        exchange.error = failure.kind
        return types.CallToolResult(content=[types.TextContent(text=failure.message)], is_error=True)
    text = types.TextContent(text=reply.body.decode())
    return types.CallToolResult(content=[text], structured_content=msgspec.json.decode(reply.body))
