"""Messages in OpenAI's shape, as templates read them, and the rewrites that fit them to a strict template."""

import json
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal

import msgspec
from msgspec import Struct

from adjudge.errors import RequestError, quote
from adjudge.generation.tool_formats import ID_LENGTH, CallFormat

Messages = list[dict[str, Any]]  # as templates read them


class ContentPart(Struct):
    type: str
    text: str = ""


class CalledFunction(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class Call(Struct):
    function: CalledFunction
    id: str | None = None


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[Call] | None = None
    tool_call_id: str | None = None
    prefix: bool | None = None  # on the last message, Mistral's and DeepSeek's name for `continue_final_message`
    partial: bool | None = None  # Moonshot's and Alibaba's


def text_of(content: str | list[ContentPart] | None) -> str:
    if not isinstance(content, list):
        return content or ""
    for part in content:
        if part.type != "text":
            raise RequestError(f"adjudge's models read text only; leave out the {quote(part.type)} part")
    return "\n".join(part.text for part in content)


def for_templates(messages: Sequence[Message]) -> Messages:
    """Returns plain messages. The system messages at the start become one, since many templates read only one."""
    plain = [_plain(message) for message in messages]
    leading = next((index for index, message in enumerate(plain) if message["role"] != "system"), len(plain))
    return _joined(plain[:leading]) + plain[leading:]


def with_instructions(messages: Messages, tools: Sequence[Mapping[str, Any]], calls: CallFormat) -> Messages:
    """Describes the tools in the system message, for a template that has no place for them."""
    listed = "\n".join(as_json(tool["function"]) for tool in tools)
    example = calls.write([("function_name", {"parameter": "value"})])
    text = f"You can call these functions:\n{listed}\n\nTo call one, reply in this form:\n{example}"
    if messages[0]["role"] == "system":
        return [{"role": "system", "content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def calls_as_text(messages: Messages, form: CallFormat) -> Messages:
    """Writes calls into the assistant's text, and their results as the user's."""
    written = []
    for message in messages:
        role, content = message["role"], message["content"]
        if role == "tool":
            written.append({"role": "user", "content": f"<tool_response>\n{content}\n</tool_response>"})
        elif "tool_calls" in message:
            calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"]]
            written.append({"role": role, "content": f"{content}\n{form.write(calls)}".lstrip()})
        else:
            written.append(message)
    return written


def alternating(messages: Messages) -> Messages:
    """Makes the user and the assistant take turns, the user first. A later system message is read as the user's."""
    system = messages[:1] if messages[0]["role"] == "system" else []
    turns = [each | {"role": "user"} if each["role"] == "system" else each for each in messages[len(system) :]]
    if turns and turns[0]["role"] == "assistant":
        turns.insert(0, {"role": "user", "content": ""})
    return system + _joined(turns)


def without_system(messages: Messages) -> Messages:
    """Puts the system message before the first user message's text."""
    if messages[0]["role"] != "system":
        return messages
    return _joined([messages[0] | {"role": "user"}, *messages[1:]])


def with_short_ids(messages: Messages) -> Messages:
    """Gives calls and their results ids of the one length that Mistral's templates take."""
    renamed = []
    for message in messages:
        ids: dict[str, Any] = {}
        if "tool_calls" in message:
            ids["tool_calls"] = [call | {"id": _short_id(call["id"])} for call in message["tool_calls"]]
        if message["role"] == "tool":
            ids["tool_call_id"] = _short_id(message.get("tool_call_id", ""))
        renamed.append(message | ids)
    return renamed


def as_json(value: object) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise RequestError(f"tools and their arguments must be JSON values: {error}") from None


def _plain(message: Message) -> dict[str, Any]:
    """Templates test whether a key is there, so an empty one is left out."""
    calls = []
    for call in message.tool_calls or ():
        function = {"name": call.function.name, "arguments": _arguments(call.function.arguments)}
        calls.append({"id": call.id or "", "type": "function", "function": function})
    others = {name: getattr(message, name) for name in ("name", "reasoning_content", "tool_call_id")}
    return {
        "role": "system" if message.role == "developer" else message.role,
        "content": text_of(message.content),
        **{name: value for name, value in (others | {"tool_calls": calls}).items() if value},
    }


def _arguments(given: str | dict[str, Any] | None) -> dict[str, Any]:
    """Templates need an object. A client cannot mend a call that a model once broke, so such text is wrapped in one."""
    if isinstance(given, dict):
        as_json(given)
        return given
    if given is None or given.strip() in ("", "null"):
        return {}
    with suppress(ValueError, RecursionError):
        return msgspec.json.decode(given, type=dict[str, Any])
    return {"invalid_json": given}


def _joined(messages: Messages) -> Messages:
    """Joins neighbours of one role. Results of tools stay apart, and so does what follows a call."""
    runs: list[Messages] = []
    for message in messages:
        last = runs[-1][-1] if runs else None
        if last and last["role"] == message["role"] != "tool" and "tool_calls" not in last:
            runs[-1].append(message)
        else:
            runs.append([message])
    return [run[-1] | {"content": "\n\n".join(each["content"] for each in run if each["content"])} for run in runs]


def _short_id(given: str) -> str:
    if len(given) == ID_LENGTH:
        return given
    return f"{zlib.crc32(given.encode(errors='replace')):0{ID_LENGTH}x}"
