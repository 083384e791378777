"""A chat in OpenAI's shapes, checked, and the prompt that a model's template makes of it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from adjudge.checkpoint.text.chat_template import ChatTemplate
from adjudge.errors import RequestError, explain_mismatch, quote
from adjudge.generation.messages import Message, Messages, calls_as_text, for_templates, with_instructions
from adjudge.generation.prompt import render_whole
from adjudge.generation.tool_formats import Schemas, call_format

T = TypeVar("T")

_RESERVED_SWITCHES = {"self", "messages", "tools", "add_generation_prompt"}


class Function(Struct):
    name: Annotated[str, Meta(pattern=r"^[\w.:-]{1,128}$(?!\n)")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Struct):
    function: Function
    type: Literal["function"] = "function"


class AllowedTools(Struct):
    tools: list[Tool]
    mode: Literal["auto", "required"] = "auto"


class ChosenTools(Struct):
    """One function that the reply must call, or the tools among which it may choose."""

    type: Literal["function", "allowed_tools"] = "function"
    function: Function | None = None
    allowed_tools: AllowedTools | None = None


ToolChoice = Literal["auto", "none", "required"] | ChosenTools


@dataclass(frozen=True)
class Conversation:
    messages: Messages
    tools: list[Mapping[str, Any]]  # that the prompt shows, as the caller wrote them
    callable: Schemas  # the tools that the reply may call
    strict: frozenset[str]  # the tools whose schemas must be enforced whole
    must_call: bool
    parallel_calls: bool
    switches: Mapping[str, Any]
    reasoning_effort: str | None
    continues: bool  # whether the reply goes on from the last message's text
    add_generation_prompt: bool

    def prompt(self, template: ChatTemplate) -> str:
        """Renders the chat. What a template does not know about tools is spelled out in the messages."""
        source, messages = self.source(template), self.messages
        calls = call_format(source)
        if self.tools and not re.search(r"\btools\b", source):
            messages = with_instructions(messages, self.tools, calls)
        if "tool_calls" not in source:
            messages = calls_as_text(messages, calls)

        def render(messages: Messages) -> str:
            return template.render(messages, self.tools or None, self.add_generation_prompt, **self.switches)

        return render_whole(render, messages, calls, self.continues)

    def source(self, template: ChatTemplate) -> str:
        return template.sources.get("tool_use", template.source) if self.tools else template.source


def parse_conversation(
    messages: object,
    tools: Sequence[Mapping[str, Any]] | None = None,
    tool_choice: object = None,
    parallel_tool_calls: bool = True,
    switches: Mapping[str, Any] | None = None,
    *,
    reasoning_effort: object = None,
    continue_final_message: object = None,
    add_generation_prompt: bool | None = None,
) -> Conversation:
    checked = _convert(messages, list[Message], "messages")
    if not checked:
        raise RequestError('"messages" is empty; add one with the role "user"')
    functions = [tool.function for tool in _convert(tools or [], list[Tool], "tools")]
    schemas = {function.name: function.parameters or {"properties": {}} for function in functions}
    if len(schemas) < len(functions):
        raise RequestError('two of "tools" have the same name; rename one')
    choice: ToolChoice = _convert(tool_choice or "auto", ToolChoice, "tool_choice")  # type: ignore[arg-type]
    names, must_call = _chosen(choice, list(schemas))
    is_named = isinstance(choice, ChosenTools) and choice.type == "function"
    # Nothing holds back a model that is free to call, so it sees only the tools that it may call.
    shown = [tool for tool, name in zip(tools or (), schemas, strict=True) if must_call or name in names]

    switches = dict(switches or {})
    for name in switches.keys() & _RESERVED_SWITCHES:
        raise RequestError(f"{quote(name)} is not a switch of the chat template; leave it out")
    effort = None if reasoning_effort is None else _convert(reasoning_effort, str, "reasoning_effort")
    if effort is not None:
        switches = dict.fromkeys(("enable_thinking", "thinking"), effort != "none") | switches
    flags = continue_final_message, switches.get("continue_final_message")
    continues = _continues(checked[-1], flags, add_generation_prompt)
    return Conversation(
        messages=for_templates(checked),
        tools=shown,
        callable={name: schemas[name] for name in names},
        strict=frozenset(function.name for function in functions if function.strict),
        must_call=must_call,
        parallel_calls=parallel_tool_calls and not is_named,
        switches=switches,
        reasoning_effort=effort,
        continues=continues,
        add_generation_prompt=not continues and add_generation_prompt is not False,
    )


def _chosen(choice: ToolChoice, known: list[str]) -> tuple[list[str], bool]:
    """Returns the names of the tools that the reply may call, and whether it must call one."""
    if not isinstance(choice, ChosenTools):
        names, must_call = [] if choice == "none" else known, choice == "required"
    elif choice.type == "function" and choice.function:
        names, must_call = [choice.function.name], True
    elif choice.type == "allowed_tools" and choice.allowed_tools:
        names = [tool.function.name for tool in choice.allowed_tools.tools]
        must_call = choice.allowed_tools.mode == "required"
    else:
        raise RequestError(f'tool_choice: the type "{choice.type}" needs an object under "{choice.type}"')
    for name in sorted(set(names) - set(known)):
        raise RequestError(f'"tool_choice" names {quote(name)}, which is not among "tools"')
    if must_call and not names:
        raise RequestError('"tool_choice" is "required", and there are no "tools"')
    return names, must_call


def _continues(last: Message, flags: Sequence[object], add_generation_prompt: bool | None) -> bool:
    asked = [_convert(flag, bool, "continue_final_message") for flag in flags if flag is not None]
    if not (any(asked) or last.prefix or last.partial):
        return False
    if add_generation_prompt:
        raise RequestError('"add_generation_prompt" starts a turn and "continue_final_message" does not; set only one')
    if last.tool_calls:
        raise RequestError('"continue_final_message" needs a last message of text, and this one has "tool_calls"')
    return True


def _convert(value: object, shape: type[T], name: str) -> T:
    try:
        return msgspec.convert(value, shape)
    except msgspec.ValidationError as error:
        raise RequestError(explain_mismatch(error, name)) from None
    except UnicodeError:
        raise RequestError(f'"{name}" holds a lone surrogate; remove it') from None
