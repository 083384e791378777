"""JSON schemas as llguidance takes them, and leaving out the keywords that it cannot enforce."""

import json
from collections.abc import Mapping
from typing import Any

from adjudge.errors import RequestError, quote

# Where whitespace is free, a small model may fill its whole reply with it.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}

# The keywords that hold schemas: one or a list of them, or one for each name.
_NESTING = {"items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf"}
_NAMING = {"properties", "patternProperties", "$defs", "definitions"}
_MAX_TRIALS = 5000  # each compiles a small grammar
_MAX_NAMED = 8


def json_rule(schema: Mapping[str, Any]) -> str:
    """Returns the body of a Lark rule for one line of JSON that fits the schema."""
    try:
        return f"%json {json.dumps({'x-guidance': _ONE_LINE, **schema}, allow_nan=False)}"
    except (TypeError, ValueError, RecursionError) as error:
        raise unenforceable(str(error)) from None


def enforceable(schema: Mapping[str, Any], owner: str, strict: bool) -> tuple[Mapping[str, Any], list[str]]:
    """Returns a schema that compiles, and a warning if keywords had to go. Messages name the schema's `owner`."""
    problem = _problem(schema)
    if problem is None:
        return schema, []
    pruner = _Pruner()
    try:
        pruned = pruner.prune(dict(schema))
    except RecursionError:
        pruned = schema
    if not pruner.left_out or _problem(pruned):
        raise unenforceable(_problem(pruned) or problem, owner)
    if strict:
        raise unenforceable(f'remove {_listed(pruner.left_out)}, or send it with "strict": false', owner)
    return pruned, [left_out(pruner.left_out, owner)]


def left_out(keywords: set[str], owner: str) -> str:
    return f"the JSON schema of {owner} is enforced without {_listed(keywords)}, so check the reply for that"


def unenforceable(problem: str, owner: str | None = None) -> RequestError:
    gist = next(iter(problem.strip().splitlines()), "").rpartition("failed to compile JSON schema: ")[2]
    return RequestError(f"the JSON schema{f' of {owner}' if owner else ''} cannot be enforced: {gist[:200]}")


class _Pruner:
    """Asks llguidance about each level of a schema alone, so that no list of its keywords is kept here."""

    def __init__(self) -> None:
        self.left_out: set[str] = set()
        self._trials: dict[str, bool] = {}

    def prune(self, schema: Any) -> Any:
        if isinstance(schema, list):
            return [self.prune(each) for each in schema]
        if not isinstance(schema, Mapping):
            return schema
        kept = {}
        for keyword, value in self._own_keywords(schema).items():
            if keyword in _NAMING and isinstance(value, Mapping):
                kept[keyword] = {name: self.prune(each) for name, each in value.items()}
            else:
                kept[keyword] = self.prune(value) if keyword in _NESTING else value
        return kept

    def _own_keywords(self, schema: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return a level's keywords that compile. In a clash, those that give a value its shape are kept."""
        if self._compiles(schema):
            return schema
        kept: dict[str, Any] = {}
        for keyword in sorted(schema, key=lambda each: each not in ("type", "properties", "required")):
            if self._compiles(kept | {keyword: schema[keyword]}):
                kept[keyword] = schema[keyword]
            else:
                self.left_out.add(str(keyword))
        return kept

    def _compiles(self, schema: Mapping[str, Any]) -> bool:
        """A schema that nothing fits is kept, since leaving a keyword out would hide the mistake."""
        level = {keyword: _hollow(keyword, value) for keyword, value in schema.items()}
        if str(level.get("$ref")).startswith("#"):
            del level["$ref"]
        key = repr(level)
        if key not in self._trials and len(self._trials) < _MAX_TRIALS:
            problem = _problem(level)
            self._trials[key] = problem is None or "Unsatisfiable" in problem
        return self._trials.get(key, True)


def _hollow(keyword: str, value: Any) -> Any:
    """Returns a keyword's value with each schema inside replaced by one that allows anything."""
    if keyword in _NAMING and isinstance(value, Mapping):
        return {name: {} for name in value}
    if keyword in _NESTING and isinstance(value, list):
        return [{} for _ in value]
    return {} if keyword in _NESTING and isinstance(value, Mapping) else value


def _problem(schema: Mapping[str, Any]) -> str | None:
    from llguidance import LLMatcher

    try:
        rule = json_rule(schema)
    except RequestError as error:
        return str(error).partition(": ")[2]
    return LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(f"start: {rule}")) or None


def _listed(keywords: set[str]) -> str:
    return ", ".join(quote(keyword, 30) for keyword in sorted(keywords)[:_MAX_NAMED])
