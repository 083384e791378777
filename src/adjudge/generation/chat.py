"""A conversation fitted to one model: its prompt, and the parser and the constraint of each reply."""

import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from adjudge.checkpoint.text.chat_template import ChatTemplate, TemplateRefusal
from adjudge.errors import quote
from adjudge.generation.constraint import Constraint, Grammars, arguments_schema, free_text_keywords
from adjudge.generation.conversation import Conversation
from adjudge.generation.reply import ReplyParser, thought_brackets
from adjudge.generation.schemas import enforceable, left_out
from adjudge.generation.tool_formats import Schemas, call_format

_log = logging.getLogger("adjudge")


class Chat:
    """`warnings` name what was asked for and cannot be done. They are also logged."""

    def __init__(self, conversation: Conversation, template: ChatTemplate, schema: Mapping[str, Any] | None) -> None:
        self.warnings: list[str] = []
        source = conversation.source(template)
        self._conversation = conversation
        self._brackets, self._calls = thought_brackets(source), call_format(source)
        self.prompt = replace(conversation, switches=self._switches(template)).prompt(template)

        # What the reply has said already, as the prompt has it.
        begun = conversation.messages[-1]["content"] if conversation.continues else ""
        self._begun: str = begun if self.prompt.endswith(begun[-1:]) else begun.rstrip()
        opening, closing = self._brackets
        self._opens_thought = self.prompt.rstrip().endswith(opening)
        self._in_thought = self._opens_thought or (self._begun.lstrip().startswith(opening) and closing not in begun)

        self._schema = None if conversation.must_call else schema
        self._is_constrained = conversation.must_call or schema is not None
        self._tools = self._enforceable_tools() if self._is_constrained else {}
        for warning in self.warnings:
            _log.warning("%s", warning)

    def parser(self, prefixes_space: bool) -> ReplyParser:
        """`prefixes_space` is for tokenizers that put a space before a text."""
        tools, must_call = self._conversation.callable, self._conversation.must_call
        parser = ReplyParser(self._brackets, self._in_thought, self._calls, tools, prefixes_space, must_call)
        if self._begun and not self._opens_thought:
            parser.resume()
        return parser

    def constraint(self, grammars: Grammars) -> Constraint | None:
        """A schema holds for a continued message as a whole. A required call follows its text."""
        if not self._is_constrained:
            return None
        thought_end, parallel = self._brackets[1] if self._in_thought else None, self._conversation.parallel_calls
        constraint = grammars.constraint(self._schema, thought_end, self._calls, self._tools, parallel)
        if self._schema is not None and not self._in_thought:
            constraint.resume(self._begun.rpartition(self._brackets[1])[2].lstrip())
        return constraint

    def _switches(self, template: ChatTemplate) -> Mapping[str, Any]:
        """Adds the reasoning effort, if the template takes it."""
        effort, switches = self._conversation.reasoning_effort, self._conversation.switches
        source = self._conversation.source(template)
        if effort is None or "reasoning_effort" not in source:
            return switches
        if effort == "none" and not re.search("""["']none["']""", source):  # it might read an unknown level as high
            return switches
        with_effort = {"reasoning_effort": effort, **switches}
        try:
            template.render([{"role": "user", "content": "Hello"}], self._conversation.tools or None, **with_effort)
        except TemplateRefusal:
            self.warnings.append(
                f"the model's chat template refuses the reasoning_effort {quote(effort)}, so it has none"
            )
            return switches
        return with_effort

    def _enforceable_tools(self) -> Schemas:
        tools = {}
        for name, schema in self._conversation.callable.items():
            owner = f"the tool {quote(name)}"
            tools[name], warnings = enforceable(arguments_schema(schema), owner, name in self._conversation.strict)
            self.warnings += warnings
            unenforced = free_text_keywords(self._calls, tools[name])
            if unenforced:
                self.warnings.append(left_out(unenforced, owner))
        return tools
