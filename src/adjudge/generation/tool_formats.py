"""How each family of models writes a call to a tool, and reading such calls back."""

import json
import re
import secrets
import string
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from adjudge.generation.results import ToolCall

Schemas = Mapping[str, Mapping[str, Any]]  # each tool's parameters, by its name

MARKER = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]")  # text that a vocabulary may have a token for

ID_LENGTH = 9  # Mistral's templates refuse any other

_decode = json.JSONDecoder(strict=False).raw_decode


@dataclass(frozen=True)
class CallFormat:
    """Calls are `before`, then `head`, arguments and `tail` for each with `between` them, then `after`."""

    signs: tuple[str, ...]  # a template that holds all of these uses this format
    head: str  # with NAME
    tail: str = ""
    before: str = ""
    between: str | None = ""  # None allows one call only
    after: str = ""
    parameter: tuple[str, str] | None = None  # around each argument, with KEY. Without it, they are one JSON object
    name_pattern: str | None = None  # finds a call's name and the start of its arguments, unless the call is JSON
    parameter_pattern: str = ""

    @property
    def opening(self) -> str | None:
        """The marker that starts calls. Without one, they are the whole reply."""
        found = MARKER.match(self.before + self.head)
        return found[0] if found else None

    @property
    def markers(self) -> list[str]:
        return [*MARKER.findall(" ".join([self.before, self.head, self.tail, self.after])), "[CALL_ID]"]

    def write(self, calls: list[tuple[str, Mapping[str, Any]]]) -> str:
        """Returns calls, given by their names and arguments, as a model would write them."""
        written = [self.head.replace("NAME", name) + self._written(arguments) + self.tail for name, arguments in calls]
        return self.before + (self.between or "").join(written) + self.after

    def read(self, text: str, schemas: Schemas) -> tuple[list[ToolCall], str]:
        """The calls up to the first that is broken or names no tool, and the text that is not part of them."""
        calls, end = [], 0
        with suppress(ValueError, RecursionError):
            for name, arguments, call_end in self._calls(text, schemas):
                if not isinstance(name, str) or name not in schemas or not isinstance(arguments, dict):
                    break
                calls.append(ToolCall(new_call_id(), name, arguments))
                end = call_end
        rest = text[end:]
        for word in (self.tail.lstrip("}") + " " + self.after).split() if calls else ():
            for piece in filter(None, re.split(f"({MARKER.pattern})", word)):
                rest = rest.lstrip().removeprefix(piece)
        return calls, rest.strip() if calls else rest

    def _written(self, arguments: Mapping[str, Any]) -> str:
        if self.parameter is None:
            return json.dumps(arguments, ensure_ascii=False)
        opening, closing = self.parameter
        text = ""
        for key, value in arguments.items():
            shown = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            text += opening.replace("KEY", str(key)) + shown + closing
        return text

    def _calls(self, text: str, schemas: Schemas) -> Iterator[tuple[object, object, int]]:
        end = 0
        if self.name_pattern is None:
            while (start := text.find("{", end)) >= 0:
                call, end = _decode(text, start)
                arguments = call.get("arguments", call.get("parameters", {}))
                yield call.get("name"), json.loads(arguments) if isinstance(arguments, str) else arguments, end
            return
        while found := re.compile(self.name_pattern).search(text, end):
            if self.parameter is None:
                arguments, end = _decode(text, found.end())
            else:
                end = text.index(self.tail.split()[0], found.end())
                pairs = re.findall(self.parameter_pattern, text[found.end() : end], re.DOTALL)
                known = properties(schemas.get(found[1], {}))
                arguments = {key: _typed(value, known.get(key)) for key, value in pairs}
            yield found[1], arguments, end


HERMES = CallFormat(("<tool_call>",), '<tool_call>\n{"name": "NAME", "arguments": ', "}\n</tool_call>", between="\n")

_DEEPSEEK: dict[str, Any] = {"before": "<｜tool▁calls▁begin｜>", "after": "<｜tool▁calls▁end｜>"}
_FORMATS = (
    CallFormat(  # Qwen3.5 and Qwen3-Coder
        ("<tool_call>", "<parameter="),
        "<tool_call>\n<function=NAME>\n",
        "</function>\n</tool_call>",
        between="\n",
        parameter=("<parameter=KEY>\n", "\n</parameter>\n"),
        name_pattern=r"<function=([^<>\n]+)>",
        parameter_pattern=r"<parameter=([^<>\n]+)>\n?(.*?)\n?</parameter>",
    ),
    CallFormat(  # MiniMax-M2
        ("<minimax:tool_call>",),
        '<invoke name="NAME">\n',
        "</invoke>\n",
        before="<minimax:tool_call>\n",
        after="</minimax:tool_call>",
        parameter=('<parameter name="KEY">', "</parameter>\n"),
        name_pattern=r'<invoke name="([^<>"\n]+)">',
        parameter_pattern=r'<parameter name="([^<>"\n]+)">(.*?)</parameter>',
    ),
    CallFormat(  # DeepSeek V3 and R1
        ("<｜tool▁sep｜>", "```json"),
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\n",
        "\n```<｜tool▁call▁end｜>",
        between="\n",
        name_pattern=r"<｜tool▁sep｜>([^\s<]+)\s*```json\s*",
        **_DEEPSEEK,
    ),
    CallFormat(  # DeepSeek V3.1
        ("<｜tool▁sep｜>",),
        "<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>",
        "<｜tool▁call▁end｜>",
        name_pattern=r"<｜tool▁call▁begin｜>([^\s<]+)<｜tool▁sep｜>\s*",
        **_DEEPSEEK,
    ),
    CallFormat(  # Mistral since Small 3.2
        ("[TOOL_CALLS]", "[ARGS]"),
        "[TOOL_CALLS]NAME[ARGS]",
        name_pattern=r"\[TOOL_CALLS\]\s*([^\s\[]+)(?:\[CALL_ID\]\w*)?\[ARGS\]\s*",
    ),
    CallFormat(("[TOOL_CALLS]",), '{"name": "NAME", "arguments": ', "}", "[TOOL_CALLS][", ", ", "]"),
    HERMES,
    CallFormat(("<|start_header_id|>", '"parameters": '), '{"name": "NAME", "parameters": ', "}", between=None),
)


def call_format(template: str) -> CallFormat:
    """A template that knows no calls gets the commonest format."""
    return next((each for each in _FORMATS if all(sign in template for sign in each.signs)), HERMES)


def properties(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    found = schema.get("properties")
    return found if isinstance(found, Mapping) else {}


def takes_text(schema: object) -> bool:
    """Whether a parameter may be a string, which XML formats write without quotes."""
    if not isinstance(schema, Mapping):
        return False
    kinds, values, branches = schema.get("type"), schema.get("enum"), schema.get("anyOf", schema.get("oneOf"))
    if isinstance(values, list):
        return any(isinstance(value, str) for value in values)
    if isinstance(branches, list):
        return any(map(takes_text, branches))
    return "string" in kinds if isinstance(kinds, list) else kinds == "string"


def _typed(text: str, schema: object) -> Any:
    if takes_text(schema):
        return text
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text.strip(), text))
    except ValueError:
        return text


def new_call_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(ID_LENGTH))
