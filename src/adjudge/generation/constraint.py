"""Output that follows a JSON schema or calls a tool, by llguidance's masks."""

import json
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from adjudge.checkpoint.text.tokenizer import Tokenizer
from adjudge.checkpoint.weights.tensor import Floats
from adjudge.errors import RequestError, first_line
from adjudge.generation.schemas import json_rule, unenforceable
from adjudge.generation.tool_formats import MARKER, CallFormat, Schemas, properties, takes_text

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_TEXT_KEYWORDS = {"pattern", "format", "minLength", "maxLength"}


class Constraint:
    """One reply's place in a grammar. A reply that starts inside a thought is free until that ends."""

    def __init__(
        self, matcher: "LLMatcher", indexed: "LLTokenizer", tokenizer: Tokenizer, thought_end: str | None
    ) -> None:
        self._matcher, self._indexed, self._tokenizer = matcher, indexed, tokenizer
        self._thought_end, self._recent = (thought_end or "").encode(), b""

    def resume(self, text: str) -> None:
        """Moves past the text that the reply continues."""
        if text and not self._matcher.consume_tokens(self._indexed.tokenize_str(text)):
            problem = "the message to continue is not the start of JSON that fits the schema"
            raise RequestError(f'{problem}; write it on one line, with a space after each ":" and ","')

    def mask(self, logits: Floats) -> None:
        if self._thought_end:
            logits[[token for token in self._tokenizer.end_ids if token < len(logits)]] = -np.inf
            return
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        np.putmask(logits, np.unpackbits(bits, count=len(logits), bitorder="little") == 0, -np.inf)

    def advance(self, token: int) -> bool:
        """Whether nothing may follow."""
        if self._thought_end:
            self._recent = self._recent[-len(self._thought_end) :] + self._tokenizer.token_bytes(token)
            if self._thought_end in self._recent:
                self._thought_end = b""
            return False
        self._matcher.consume_token(token)
        self._check()
        return self._matcher.is_stopped()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise unenforceable(self._matcher.get_error())


class Grammars:
    """Makes the constraints of one model. The first takes about a second, to index the vocabulary."""

    def __init__(self, tokenizer: Tokenizer, logits: int) -> None:
        self._tokenizer, self._logits = tokenizer, logits

    def constraint(
        self,
        schema: Mapping[str, Any] | None,
        thought_end: str | None = None,
        calls: CallFormat | None = None,
        tools: Schemas | None = None,
        parallel: bool = True,
    ) -> Constraint:
        """The reply is JSON that fits `schema`, or calls to `tools`: either, if both are given."""
        from llguidance import LLMatcher

        rules: list[str] = []
        branches = [] if schema is None else [_rule(rules, json_rule(schema))]
        if calls and tools:
            branches.append(self._calls(rules, calls, tools, parallel))
        gap = r"/\n{1,2}/? " if thought_end else ""
        grammar = "\n".join([f"start: {gap}({' | '.join(branches)})", *rules])
        matcher = LLMatcher(self._indexed, LLMatcher.grammar_from_lark(grammar), log_level=0)
        if matcher.is_error():
            raise unenforceable(matcher.get_error())
        return Constraint(matcher, self._indexed, self._tokenizer, thought_end)

    @cached_property
    def _indexed(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        tokenizer = self._tokenizer
        try:
            size = max(self._logits, tokenizer.size)
            return LLTokenizer(tokenizer.to_json(), size, sorted(tokenizer.end_ids) or None)
        except ValueError as error:
            raise RequestError(f"this model's tokenizer allows no constrained output: {first_line(error)}") from None

    def _calls(self, rules: list[str], form: CallFormat, tools: Schemas, parallel: bool) -> str:
        each = [
            f"{self._literal(form.head.replace('NAME', name))} {self._arguments(rules, form, schema)}"
            for name, schema in tools.items()
        ]
        call = _rule(rules, f"({' | '.join(each)}) {self._literal(form.tail)}")
        more = f"({self._literal(form.between)} {call})*" if parallel and form.between is not None else ""
        return f"{self._literal(form.before)} {call} {more} {self._literal(form.after)}"

    def _arguments(self, rules: list[str], form: CallFormat, schema: Mapping[str, Any]) -> str:
        if form.parameter is None:
            return _rule(rules, json_rule({"type": "object", **schema}))
        opening, closing = form.parameter
        required, parts = schema.get("required"), []
        for key, own in properties(schema).items():
            if not takes_text(own):
                value = f"{_rule(rules, _parameter_rule(own, schema))} {self._literal(closing)}"
            elif isinstance(own.get("enum"), list) or "const" in own:
                listed = [own["const"]] if "const" in own else own["enum"]
                texts = [self._literal(f"{text}{closing}") for text in listed if isinstance(text, str)]
                value = f"({' | '.join(texts)})"
            else:
                value = _rule(rules, rf"/(.|\n)*/ {json.dumps(closing)}", "[lazy]")
            optional = "" if isinstance(required, list) and key in required else "?"
            parts.append(f"({self._literal(opening.replace('KEY', key))} {value}){optional}")
        return " ".join(parts)

    def _literal(self, text: str) -> str:
        """A grammar has to name special tokens, since no text matches them."""
        parts, end = [], 0
        for marker in MARKER.finditer(text):
            token = self._tokenizer.token_id(marker[0])
            if token is not None and self._indexed.is_special_token(token):
                parts += [_quoted(text[end : marker.start()]), f"<[{token}]>"]
                end = marker.end()
        return " ".join([*parts, _quoted(text[end:])])


def arguments_schema(parameters: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the schema of a call's arguments: an object, with no keys but the listed ones unless it allows others."""
    closed = {"additionalProperties": False} if "properties" in parameters else {}
    return {"type": "object", **closed, **parameters}


def free_text_keywords(form: CallFormat, schema: Mapping[str, Any]) -> set[str]:
    """Returns the keywords that go unenforced because the format writes a string without quotes."""
    if form.parameter is None:
        return set()
    return {keyword for own in properties(schema).values() for keyword in _text_keywords(own)}


def _text_keywords(schema: Any) -> set[str]:
    if not takes_text(schema):
        return set()
    branches = schema.get("anyOf", schema.get("oneOf"))
    inner = map(_text_keywords, branches) if isinstance(branches, list) else ()
    return _TEXT_KEYWORDS.intersection(schema).union(*inner)


def _parameter_rule(own: object, parameters: Mapping[str, Any]) -> str:
    """A parameter's references point into the tool's schema, so that comes along as a definition."""
    alone = own if isinstance(own, Mapping) else {}
    reference = '"$ref": "#'
    if reference not in json_rule(alone):
        return json_rule(alone)
    tool = {keyword: value for keyword, value in parameters.items() if keyword != "$id"}
    return json_rule({**alone, "$defs": {"tool": tool}}).replace(reference, f"{reference}/$defs/tool")


def _quoted(text: str) -> str:
    return json.dumps(text) if text else ""


def _rule(rules: list[str], body: str, attributes: str = "") -> str:
    name = f"rule{len(rules)}"
    rules.append(f"{name}{attributes}: {body}")
    return name
