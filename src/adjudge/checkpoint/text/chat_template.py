"""Turning a conversation into a model's prompt."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from adjudge.errors import RequestError, first_line, quote

if TYPE_CHECKING:
    import jinja2

# ChatML, with tools written as the models that share this format were taught to read and call them.
_CHATML = """\
{% set system = messages[0].content if messages and messages[0].role == 'system' else none %}
{% if tools %}
<|im_start|>system
{% if system %}
{{ system }}

{% endif %}
You can call these functions:
<tools>
{% for tool in tools %}
{{ tool | tojson }}
{% endfor %}
</tools>
To call one, reply with:
<tool_call>
{"name": <function-name>, "arguments": <args-json-object>}
</tool_call><|im_end|>
{% endif %}
{% for message in (messages[1:] if tools and system is not none else messages) %}
{% if message.role == 'tool' %}
<|im_start|>user
<tool_response>
{{ message.content }}
</tool_response><|im_end|>
{% else %}
<|im_start|>{{ message.role }}
{{ message.content or '' -}}
{% for call in message.tool_calls or [] %}
{% set call = call.function or call %}
{{ '\\n' if message.content or not loop.first }}<tool_call>
{"name": {{ call.name | tojson }}, "arguments": \
{{ call.arguments if call.arguments is string else call.arguments | tojson }}}
</tool_call>
{%- endfor %}<|im_end|>
{% endif %}
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% endif %}"""


class TemplateRefusal(RequestError):
    """A template does not take these messages. It may take the same text in other roles or turns."""


class ChatTemplate:
    """Compiled on first use, so a model with a broken template still completes plain text."""

    def __init__(self, sources: Mapping[str, str], tokens: Mapping[str, str]) -> None:
        """`sources` may hold `default` and `tool_use`. `tokens` are variables such as `bos_token`."""
        self.sources = {name: source for name, source in sources.items() if source.strip()}
        self.tokens = tokens
        self.is_fallback = "default" not in self.sources
        self.source = self.sources.get("default", _CHATML)
        self._compiled: dict[str, jinja2.Template] = {}

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        **switches: Any,
    ) -> str:
        """`switches` are a template's own variables, such as `enable_thinking`."""
        from jinja2 import TemplateError, TemplateSyntaxError

        from adjudge.checkpoint.text import sandbox

        source = self.sources.get("tool_use", self.source) if tools else self.source
        variables = {**self.tokens, "documents": None, **switches}
        variables |= {"messages": messages, "tools": tools, "add_generation_prompt": add_generation_prompt}
        try:
            if source not in self._compiled:
                self._compiled[source] = sandbox.compile_template(source)
            return sandbox.render(self._compiled[source], variables)
        except sandbox.LimitError as error:
            raise RequestError(f"the model's chat template was stopped: {error}") from error
        except TemplateSyntaxError as error:
            problem = f"is not valid Jinja (line {error.lineno}): {quote(first_line(error), 200)}"
            raise RequestError(f"the model's chat template {problem}") from error
        except Exception as error:  # a template is a program, and can fail as any program does
            problem = "refuses these messages" if type(error) is TemplateError else "fails on these messages"
            raise TemplateRefusal(f"the model's chat template {problem}: {quote(first_line(error), 200)}") from error
