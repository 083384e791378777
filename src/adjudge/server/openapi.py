"""The OpenAPI document, made from the table of routes and the types of their bodies and replies."""

from collections.abc import Sequence
from http import HTTPStatus
from typing import Any

import msgspec

from adjudge.server.exchange import Handler
from adjudge.server.failures import OWN_ERRORS, ErrorStyle
from adjudge.version import __version__


class Operation(msgspec.Struct):
    path: str  # as OpenAPI spells it
    summary: str
    handler: Handler
    reply: Any  # its type, or a tuple of those that it may have; `str` is plain text
    body: Any = None  # its type; a route without one takes GET
    guarded: bool = True
    streams: bool = False
    errors: ErrorStyle = OWN_ERRORS

    @property
    def method(self) -> str:
        return "GET" if self.body is None else "POST"


def document(operations: Sequence[Operation], keyed: bool) -> dict[str, Any]:
    shapes = [shape for one in operations for shape in (one.errors.shapes, one.reply, one.body) if shape]
    types = list(dict.fromkeys(each for shape in shapes for each in _types(shape)))
    references, components = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    schemas = dict(zip(types, references, strict=True))
    return {
        "openapi": "3.1.0",
        "info": {"title": "adjudge", "version": __version__},
        "paths": {each.path: {each.method.lower(): _operation(each, schemas, keyed)} for each in operations},
        "components": {"schemas": components, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    }


def _types(shape: Any) -> tuple[Any, ...]:
    return shape if isinstance(shape, tuple) else (shape,)


def _operation(operation: Operation, schemas: dict[Any, dict[str, Any]], keyed: bool) -> dict[str, Any]:
    def content(shape: Any) -> dict[str, Any]:
        first, *others = [schemas[each] for each in _types(shape)]
        schema = {"anyOf": [first, *others]} if others else first
        return {"text/plain" if shape is str else "application/json": {"schema": schema}}

    events: dict[str, Any] = {"text/event-stream": {}} if operation.streams else {}
    responses = {"200": {"description": "OK", "content": content(operation.reply) | events}}
    errors = content(operation.errors.shapes)
    for status in operation.errors.statuses:
        responses[str(status)] = {"description": HTTPStatus(status).phrase, "content": errors}
    described: dict[str, Any] = {"summary": operation.summary, "responses": responses}
    if operation.body:
        described["requestBody"] = {"required": True, "content": content(operation.body)}
    if "{model}" in operation.path:
        described["parameters"] = [{"name": "model", "in": "path", "required": True, "schema": {"type": "string"}}]
    if keyed and operation.guarded:
        described["security"] = [{"key": []}]
    return described
