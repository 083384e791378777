"""The `input` of OpenAI's Decisions protocol, and the state that it becomes."""

from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct

from adjudge.decisions.keys import unknown_keys
from adjudge.errors import RequestError, quote
from adjudge.server.protocols.call import keys_of


class InputPart(Struct):
    type: Literal["input_text", "output_text", "refusal", "input_json", "input_image"]
    text: str | None = None
    refusal: str | None = None
    data: dict[str, Any] | list[Any] | None = None


class InputItem(Struct):
    """A message has `role` and `content`. A tool's call has `name` and `arguments` or `input`; its result, `output`."""

    type: Literal["message", "function_call", "custom_tool_call", "function_call_output", "custom_tool_call_output"] = (
        "message"
    )
    role: Literal["user", "system", "developer", "assistant"] | None = None
    content: str | list[InputPart] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    input: str | None = None
    output: str | list[InputPart] | None = None


_PART_FIELDS = {"input_text": "text", "output_text": "text", "refusal": "refusal", "input_json": "data"}
_ITEM_FIELDS = {"message": "content", "function_call": "arguments", "custom_tool_call": "input"}
_PART_KEYS = keys_of(InputPart, "prompt_cache_breakpoint", "annotations", "logprobs")
_ITEM_KEYS = keys_of(InputItem, "id", "namespace", "phase", "status")


def as_state(items: str | list[InputItem]) -> object:
    """User text alone is one string. Anything else is an array, which keeps its end when it is cut."""
    if isinstance(items, str):
        return items
    tools = {item.call_id: item.name for item in items if item.name is not None}
    entries = [_entry(item, tools, f"input[{index}]") for index, item in enumerate(items)]
    if all(entry.get("role") == "user" and isinstance(entry["content"], str) for entry in entries):
        return "\n".join(entry["content"] for entry in entries)
    return entries


def as_content(parts: str | list[InputPart], where: str) -> object:
    """Text parts are joined. One JSON part is its data, and a mixture is an array."""
    if isinstance(parts, str):
        return parts
    if any(part.type == "input_image" for part in parts):
        raise RequestError(f"{where}: this server's models read text only; leave out the image")
    values = [_required(part, _PART_FIELDS[part.type], where) for part in parts]
    if all(isinstance(value, str) for value in values):
        return "\n".join(values)
    return values[0] if len(values) == 1 else values


def input_warnings(items: str | list[dict[str, Any]]) -> Iterator[str]:
    """Yield a warning for each ignored key of an `input` that has the right shape."""
    for index, item in enumerate([] if isinstance(items, str) else items):
        yield from unknown_keys(item, _ITEM_KEYS, f"input[{index}]")
        for field in "content", "output":
            yield from part_warnings(item.get(field), f"input[{index}].{field}")


def part_warnings(parts: object, where: str) -> Iterator[str]:
    for index, part in enumerate(parts if isinstance(parts, list) else []):
        yield from unknown_keys(part, _PART_KEYS, f"{where}[{index}]")


def _entry(item: InputItem, tools: dict[str | None, str], where: str) -> dict[str, Any]:
    content = as_content(_required(item, _ITEM_FIELDS.get(item.type, "output"), where), where)
    if item.type == "message":
        return {"role": _required(item, "role", where), "content": content}
    return {"type": item.type, "name": item.name or tools.get(item.call_id), "content": content}


def _required(holder: InputItem | InputPart, field: str, where: str) -> Any:
    value = getattr(holder, field)
    if value is None:
        raise RequestError(f'{where}: {quote(holder.type)} needs "{field}"')
    return value
