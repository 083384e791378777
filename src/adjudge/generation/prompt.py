"""Rendering messages with a model's template so that none is refused for its place, or dropped."""

from collections.abc import Callable, Iterator
from typing import Any

from adjudge.checkpoint.text.chat_template import TemplateRefusal
from adjudge.errors import RequestError
from adjudge.generation.messages import Messages, alternating, calls_as_text, with_short_ids, without_system
from adjudge.generation.tool_formats import CallFormat

Render = Callable[[Messages], str]

# Marks are digits, which no template escapes or changes in case.
_MARK = "7305918264"
_MARK_DIGITS = 8
_END = "4628195037"


def render_whole(render: Render, messages: Messages, calls: CallFormat, continues: bool) -> str:
    """Returns the prompt of the least changed messages that the template takes and shows in full.

    With `continues`, the prompt ends where the last message's text does.
    """
    tried: list[Messages] = []
    problems: list[RequestError] = []
    for variant in _variants(messages, calls):
        if variant in tried:
            continue
        tried.append(variant)
        try:
            text = _left_open(render, variant) if continues else render(variant)
            _check_shown(render, variant)
        except TemplateRefusal as problem:
            problems.append(problem)
        else:
            return text
    raise RequestError(str(problems[0]))


def _variants(messages: Messages, calls: CallFormat) -> Iterator[Messages]:
    yield messages
    messages = with_short_ids(messages)
    yield messages
    yield alternating(messages)
    yield without_system(alternating(messages))
    messages = alternating(calls_as_text(messages, calls))
    yield messages
    yield without_system(messages)


def _left_open(render: Render, messages: Messages) -> str:
    """A template that trims messages loses the space after the mark, and would have trimmed the text's end too."""
    *earlier, last = messages
    text, found, rest = render([*earlier, last | {"content": f"{last['content']}{_END} "}]).rpartition(_END)
    if not found:
        raise TemplateRefusal("the model's chat template leaves out the last message, so it cannot be continued")
    return text if rest.startswith(" ") else text.rstrip()


def _check_shown(render: Render, messages: Messages) -> None:
    """Renders again with a mark in each message. Their own text may repeat, and templates change it."""
    numbers = [f"{index:0{_MARK_DIGITS}}" for index in range(len(messages))]
    marked = [_marked(message, _MARK + number) for message, number in zip(messages, numbers, strict=True)]
    try:
        text = render(marked)
    except TemplateRefusal:  # it parses the text, which the marks spoil
        return
    shown = {piece[:_MARK_DIGITS] for piece in text.split(_MARK)[1:]}
    for message, number in zip(messages, numbers, strict=True):
        if number not in shown and (message["content"].strip() or "tool_calls" in message):
            problem = f'the model\'s chat template would leave out a message with the role "{message["role"]}"'
            raise TemplateRefusal(f"{problem}; send fewer messages, or a whole prompt as a plain completion")


def _marked(message: dict[str, Any], mark: str) -> dict[str, Any]:
    """Marks both ends of a text, since a template may cut a thought from either.

    A message with calls is marked in them, since some models were trained to see nothing else of it.
    """
    if "tool_calls" not in message:
        return message | {"content": mark + message["content"] + mark}
    *earlier, call = message["tool_calls"]
    function = call["function"] | {"arguments": {"mark": mark}}
    return message | {"tool_calls": [*earlier, call | {"function": function}]}
