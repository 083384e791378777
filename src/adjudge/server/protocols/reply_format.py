"""The fields by which OpenAI and other servers constrain a reply. Each is enforced or refused, and none is ignored."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Struct

from adjudge.errors import RequestError, quote

# The names of vLLM, llama.cpp, SGLang, Ollama, TGI, TabbyAPI and NIM. A dot leads into an object.
_SCHEMAS = {
    "response_format.json_schema",
    "response_format.schema",
    "response_format.value",
    "structured_outputs.json",
    "guided_json",
    "nvext.guided_json",
    "json_schema",
    "format",
}
_REFUSED = {
    "grammar",
    "grammar_string",
    "ebnf",
    "regex",
    "regex_pattern",
    "structural_tag",
    "allowed_token_ids",
    "bad_words",
    "banned_strings",
    "banned_tokens",
    "logits_processors",
    "text.format",
}
_REFUSED_PREFIXES = ("guided_", "nvext.guided_", "structured_outputs.", "response_format.")
_HARMLESS = {
    "guided_decoding_backend",
    "nvext.guided_decoding_backend",
    "structured_outputs.disable_fallback",
    "structured_outputs.disable_any_whitespace",
    "structured_outputs.json_object",
    "response_format.type",
    "response_format.name",
    "response_format.description",
    "response_format.strict",
}
_OBJECTS = ("response_format", "structured_outputs", "nvext", "text")
_ANY_OBJECT = {"type": "object"}


class NamedSchema(Struct):
    schema: dict[str, Any]
    strict: bool | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class ReplyFormat(NamedTuple):
    field: str
    schema: Mapping[str, Any]
    strict: bool = True  # whether a keyword that cannot be enforced is an error

    @property
    def allows_any_object(self) -> bool:
        return self.schema == _ANY_OBJECT


def reply_format(body: Mapping[str, Any]) -> ReplyFormat | None:
    """Returns the schema that a body asks for. Its `response_format` has been checked against `ResponseFormat`."""
    fields = {name: value for name, value in _flat(body) if value not in (None, "", [], False)}
    for name in sorted(fields.keys() - _SCHEMAS - _HARMLESS):
        if fields[name] and (name in _REFUSED or name.startswith(_REFUSED_PREFIXES)):
            raise RequestError(f'{quote(name)} cannot be enforced; leave it out, or give a schema in "response_format"')
    kind = fields.get("response_format.type")
    wants_object = kind == "json_object" or "structured_outputs.json_object" in fields
    if isinstance(fields.get("format"), str):
        wants_object |= fields.pop("format") == "json"
    given = sorted(fields.keys() & _SCHEMAS)
    formats = [_read(name, fields[name]) for name in given if fields[name] != {}]
    for other in formats[1:]:
        if other.schema != formats[0].schema:
            raise RequestError(f'"{formats[0].field}" and "{other.field}" hold different schemas; give one')
    if formats:
        return formats[0]
    if kind == "json_schema" and not given:
        raise RequestError('response_format: the type "json_schema" needs "json_schema": {"schema": ...}')
    return ReplyFormat("response_format", _ANY_OBJECT) if wants_object or given else None


def _flat(body: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in body.items():
        if name not in _OBJECTS:
            yield name, value
        elif isinstance(value, dict):
            is_plain = name == "response_format" and value["type"] == "text"
            inner = {} if is_plain or value.get("format") == {"type": "text"} else value
            yield from ((f"{name}.{key}", each) for key, each in inner.items())
        elif name == "structured_outputs" and value:
            raise RequestError('"structured_outputs" must be an object, such as {"json": SCHEMA}')


def _read(field: str, value: Any) -> ReplyFormat:
    """A schema may come as JSON text, or in OpenAI's wrapper, which as a schema would allow anything."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = msgspec.json.decode(value)
    if not isinstance(value, dict):
        raise RequestError(f'"{field}" must be a JSON schema, not {quote(value)}')
    if isinstance(value.get("schema"), dict):
        return ReplyFormat(field, value["schema"], value.get("strict") is not False)
    return ReplyFormat(field, value)
