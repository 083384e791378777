"""A request in OpenAI's Responses protocol, and the chat request that means the same."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from adjudge.errors import RequestError, quote
from adjudge.generation.conversation import Function
from adjudge.server.exchange import encode
from adjudge.server.protocols.call import PositiveInteger, convert
from adjudge.server.protocols.text import Alternatives

_STORED = ("previous_response_id", "conversation", "prompt", "background", "context_management")
_ITEM_TYPES = ("message", "reasoning", "function_call", "function_call_output")
_PART_TYPES = ("input_text", "output_text", "refusal", "reasoning_text", "summary_text", "text")
_LOGPROBS = "message.output_text.logprobs"


class ItemPart(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


class ResponsesItem(Struct):
    """A message has `role` and `content`, a function's call `name` and `arguments`, and its result `output`."""

    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: Literal["user", "system", "developer", "assistant"] | None = None
    content: str | list[ItemPart] | None = None
    summary: list[ItemPart] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: str | list[ItemPart] | None = None


class FunctionTool(Function, tag_field="type", tag="function"):
    pass


class NamedFunction(Struct, tag_field="type", tag="function"):
    name: str


class AllowedFunctions(Struct, tag_field="type", tag="allowed_tools"):
    tools: list[NamedFunction]
    mode: Literal["auto", "required"] = "auto"


class PlainFormat(Struct, tag_field="type", tag="text"):
    pass


class ObjectFormat(Struct, tag_field="type", tag="json_object"):
    pass


class SchemaFormat(Struct, tag_field="type", tag="json_schema"):
    schema: dict[str, Any]
    name: str = "response"
    strict: bool | None = None


class TextSettings(Struct):
    format: PlainFormat | ObjectFormat | SchemaFormat | None = None


class ReasoningSettings(Struct):
    effort: str | None = None


FunctionChoice = Literal["auto", "none", "required"] | NamedFunction | AllowedFunctions


class ResponsesBody(Struct, kw_only=True):
    """It also takes a chat's other sampling fields, such as `top_k`, `seed` and `stop`."""

    input: str | Annotated[list[ResponsesItem], Meta(min_length=1)]
    model: str | None = None
    instructions: str | None = None
    max_output_tokens: PositiveInteger | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_logprobs: Alternatives | None = None
    include: list[str] | None = None
    tools: list[FunctionTool] | None = None
    tool_choice: FunctionChoice | None = None
    parallel_tool_calls: bool | None = None
    text: TextSettings | None = None
    reasoning: ReasoningSettings | None = None
    metadata: dict[str, str] | None = None
    stream: bool | None = None


def parse_responses_body(fields: Mapping[str, Any]) -> ResponsesBody:
    """Check a body. What needs stored state or a tool of the server's own is refused by its name."""
    for name in _STORED:
        if fields.get(name):
            raise RequestError(f'"{name}" needs stored state, and this server keeps none; send every turn in "input"')
    if fields.get("response_format"):
        raise RequestError('"response_format" belongs to chat completions; give the schema in "text.format"')
    for where, kind in _types(fields, "tools"):
        if kind != "function":
            raise RequestError(f'{where}: this server has no {quote(kind)} tool; only the type "function" works')
    for where, kind in _types(fields, "input"):
        if kind == "item_reference":
            raise RequestError(
                f'{where}: "item_reference" needs stored state, and this server keeps none; send the item'
            )
        if kind not in _ITEM_TYPES:
            raise RequestError(f"{where}: the type {quote(kind)} is not supported; use {', '.join(_ITEM_TYPES)}")
    body = convert(fields, ResponsesBody)
    try:
        encode(body)  # the reply repeats much of it
    except UnicodeEncodeError:
        raise RequestError("the request holds a lone surrogate; remove it") from None
    return body


def as_chat(body: ResponsesBody, fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return the chat request that means the same. `fields` is the body as it came, whose other keys are passed on."""
    chat = {name: value for name, value in fields.items() if name not in ResponsesBody.__struct_fields__}
    for name in "model", "temperature", "top_p", "top_logprobs", "parallel_tool_calls", "stream":
        chat[name] = getattr(body, name)
    chat["messages"] = _messages(body)
    chat["n"] = 1
    chat["max_completion_tokens"] = body.max_output_tokens
    chat["logprobs"] = _LOGPROBS in (body.include or ())
    chat["tools"] = [_chat_tool(tool) for tool in body.tools or ()]
    chat["tool_choice"] = _chat_choice(body.tool_choice)
    if body.reasoning:
        chat["reasoning_effort"] = body.reasoning.effort
    wanted = body.text.format if body.text else None
    if isinstance(wanted, SchemaFormat):
        named = {"schema": wanted.schema, "strict": wanted.strict}
        chat["response_format"] = {"type": "json_schema", "json_schema": named}
    elif isinstance(wanted, ObjectFormat):
        chat["response_format"] = {"type": "json_object"}
    return chat


def _types(fields: Mapping[str, Any], name: str) -> Iterator[tuple[str, object]]:
    """Yield the place and the type of each entry of a list that states one."""
    entries = fields.get(name)
    for index, entry in enumerate(entries if isinstance(entries, list) else []):
        if isinstance(entry, dict) and "type" in entry:
            yield f"{name}[{index}]", entry["type"]


def _messages(body: ResponsesBody) -> list[dict[str, Any]]:
    """Join each turn's reasoning, text and calls, which are separate items here, into one assistant message."""
    messages: list[dict[str, Any]] = [{"role": "system", "content": body.instructions}] if body.instructions else []
    items = [ResponsesItem(role="user", content=body.input)] if isinstance(body.input, str) else body.input
    for index, item in enumerate(items):
        where = f"input[{index}]"
        if item.type == "function_call_output":
            output = _text(_needed(item, "output", where), where)
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": output})
        elif item.type == "function_call":
            call = {"id": item.call_id, "function": {"name": _needed(item, "name", where), "arguments": item.arguments}}
            _turn(messages).setdefault("tool_calls", []).append(call)
        elif item.type == "reasoning":
            thought = _text(item.content or item.summary or "", where)
            if thought:
                messages.append({"role": "assistant", "reasoning_content": thought})
        elif _needed(item, "role", where) == "assistant":
            _turn(messages, "content")["content"] = _text(_needed(item, "content", where), where)
        else:
            messages.append({"role": item.role, "content": _text(_needed(item, "content", where), where)})
    return messages


def _turn(messages: list[dict[str, Any]], lacking: str = "") -> dict[str, Any]:
    """Return the last message if it is the assistant's and has no key `lacking`, and otherwise a new one."""
    if not messages or messages[-1]["role"] != "assistant" or lacking in messages[-1]:
        messages.append({"role": "assistant"})
    return messages[-1]


def _needed(item: ResponsesItem, field: str, where: str) -> Any:
    value = getattr(item, field)
    if value is None:
        raise RequestError(f'{where}: an item of the type "{item.type}" needs "{field}"')
    return value


def _text(parts: str | list[ItemPart], where: str) -> str:
    if isinstance(parts, str):
        return parts
    for part in parts:
        if part.type not in _PART_TYPES:
            raise RequestError(f"{where}: adjudge's models read text only; leave out the {quote(part.type)} part")
        if part.text is None and part.refusal is None:
            raise RequestError(f'{where}: a part of the type "{part.type}" needs "text"')
    return "\n".join(part.text or part.refusal or "" for part in parts)


def _chat_tool(tool: FunctionTool | NamedFunction) -> dict[str, Any]:
    """Templates print a tool as it is, so it gets no keys that the caller left out."""
    function = {name: value for name, value in msgspec.structs.asdict(tool).items() if value is not None}
    return {"type": "function", "function": function}


def _chat_choice(choice: FunctionChoice | None) -> object:
    if isinstance(choice, AllowedFunctions):
        allowed = {"mode": choice.mode, "tools": [_chat_tool(tool) for tool in choice.tools]}
        return {"type": "allowed_tools", "allowed_tools": allowed}
    return _chat_tool(choice) if isinstance(choice, NamedFunction) else choice
