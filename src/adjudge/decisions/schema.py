"""A JSON schema as questions, and their answers as a value that fits the schema.

An enum is a choice, a boolean a noul, and an array of enums a noul for each label. A question's id is its field's path,
such as `team`, `customer.angry` or `topics.billing`. Titles are never read: SDKs add and strip them, and the same class
must give the same numbers through each.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from adjudge.decisions.content import MAX_CHARACTERS
from adjudge.decisions.questions import Question, parse_question
from adjudge.decisions.results import Answer
from adjudge.errors import RequestError, quote

Answers = Mapping[str, Answer]
_Schema = Mapping[str, Any]
_Read = Callable[[Answers], Any]

_NULL_LABEL = "none of these"
_ROOT_NAME = "value"  # the id for a schema that is not an object
# References let a short schema stand for an endless or a huge one.
_MAX_DEPTH = 32
_MAX_PARTS = 20_000
_UNSUPPORTED = ("allOf", "not", "if", "prefixItems", "contains", "patternProperties", "dependentSchemas")
_FIX = "use an enum (in Python, an Enum or a Literal), a boolean or an array of enums, or remove it"


@dataclass(frozen=True)
class DecisionSchema:
    questions: tuple[Question, ...]
    value: _Read  # from the answers to those questions, in JSON's types


def parse_schema(schema: object) -> DecisionSchema:
    """Return a schema's questions. A field that no decision can fill is refused by name."""
    if not isinstance(schema, Mapping):
        raise RequestError("the schema must be a JSON object")
    parser = _SchemaParser(schema)
    read = parser.field(schema, "", 0)
    if not parser.questions:
        raise RequestError("the schema leaves nothing to decide; add a field that is an enum or a boolean")
    return DecisionSchema(tuple(parser.questions.values()), read)


@dataclass(frozen=True)
class _Member:
    """One value that a field may take."""

    value: str | int | float | bool | None
    description: str | None = None

    @property
    def label(self) -> str | int | float | bool:
        return _NULL_LABEL if self.value is None else self.value


class _SchemaParser:
    def __init__(self, root: _Schema) -> None:
        self.questions: dict[str, Question] = {}
        self._root = root
        self._parts = self._characters = 0

    def field(self, schema: object, path: str, depth: int) -> _Read:
        """Add a field's questions, and return what reads its value from their answers."""
        resolved = self._resolve(schema, path, depth)
        branches = self._branches(resolved, path, depth)
        given = [branch for branch in branches if branch.get("type") != "null"]
        only = given[0] if len(given) == 1 else {}
        name = path or _ROOT_NAME
        instructions = _description(resolved) or _description(only) or name
        # Only a choice has room for null among its options, so other optional fields are always filled.
        if only.get("properties") is not None:
            return self._object(only["properties"], path, depth)
        if only.get("type") == "array":
            return self._multi_label(only, name, instructions, depth)
        members = self._members(branches, name, described=len(given) > 1)
        if len(members) == 1:
            return lambda _: members[0].value
        booleans = [member for member in members if isinstance(member.value, bool)]
        if len(booleans) == 2 and all(isinstance(member.value, bool | None) for member in members):
            criteria = {member.value: member.description for member in booleans if member.description}
            self._add_noul(name, instructions, criteria or None)
            return lambda answers: _yes(answers[name]) >= 0.5
        question = _choice(name, instructions, members)
        self._add(question)
        values = {option.key: member.value for option, member in zip(question.options, members, strict=True)}
        return lambda answers: values[str(answers[name].choice)]

    def _object(self, properties: object, path: str, depth: int) -> _Read:
        if not isinstance(properties, Mapping):
            raise _refusal(path, 'has "properties" that are not an object')
        prefix = f"{path}." if path else ""
        readers = {key: self.field(schema, f"{prefix}{key}", depth + 1) for key, schema in properties.items()}
        return lambda answers: {key: read(answers) for key, read in readers.items()}

    def _multi_label(self, schema: _Schema, name: str, instructions: str, depth: int) -> _Read:
        items = self._resolve(schema.get("items", {}), name, depth + 1)
        branches = [branch for branch in self._branches(items, name, depth + 1) if branch.get("type") != "null"]
        if any(branch.get("type") in ("boolean", "object", "array") for branch in branches):
            raise _refusal(name, f"is an array of something other than labels; {_FIX}")
        members = self._members(branches, name, described=len(branches) > 1)
        least, most = schema.get("minItems", 0), schema.get("maxItems", len(members))
        if type(least) is not int or type(most) is not int or not 0 <= least <= min(most, len(members)):
            raise _refusal(name, f'has a "minItems" or "maxItems" that its {len(members):,} labels cannot meet')
        if instructions == name:
            instructions = _description(items) or name
        lead = instructions + (":" if instructions[-1].isalnum() else "")
        values = {}
        for option, member in zip(_choice(name, instructions, members).options, members, strict=True):
            values[f"{name}.{option.key}"] = member.value
            self._add_noul(f"{name}.{option.key}", f"{lead} {option.text}")

        def read(answers: Answers) -> list[Any]:
            ranked = sorted(values, key=lambda key: -_yes(answers[key]))
            likely = sum(_yes(answers[key]) >= 0.5 for key in values)
            chosen = set(ranked[: min(max(likely, least), most)])
            return [value for key, value in values.items() if key in chosen]

        return read

    def _resolve(self, schema: object, path: str, depth: int) -> _Schema:
        """Return a schema with its references followed. What stands beside a reference wins over its target."""
        self._count(1)
        if depth > _MAX_DEPTH:
            raise _refusal(path, f"contains itself, or is nested over {_MAX_DEPTH} deep; flatten it")
        if not isinstance(schema, Mapping):
            raise _refusal(path, f"may be anything; {_FIX}")
        if "$ref" in schema:
            keyword, target = "$ref", self._target(schema["$ref"], path)
        elif isinstance(schema.get("allOf"), list) and len(schema["allOf"]) == 1:  # an older way to annotate a $ref
            keyword, target = "allOf", schema["allOf"][0]
        else:
            for keyword in _UNSUPPORTED:
                if keyword in schema:
                    raise _refusal(path, f'uses "{keyword}", which a decision cannot honour; {_FIX}')
            return schema
        self._count(len(schema))
        beside = {key: value for key, value in schema.items() if key != keyword}
        target = self._resolve(target, path, depth + 1)
        self._count(len(target))
        return self._resolve({**target, **beside}, path, depth + 1)

    def _target(self, reference: object, path: str) -> object:
        target: object = self._root if isinstance(reference, str) and reference.partition("/")[0] == "#" else None
        self._count(str(reference).count("/"))
        for step in str(reference).split("/")[1:]:
            key = unquote(step).replace("~1", "/").replace("~0", "~")
            target = target.get(key) if isinstance(target, Mapping) else None
        if target is None:
            raise _refusal(path, f'refers to {quote(reference)}, which is not in the schema; add it under "$defs"')
        return target

    def _branches(self, schema: _Schema, path: str, depth: int) -> list[_Schema]:
        """Return the alternatives of a union, however it is spelled. Any other schema is its own only one."""
        union = schema.get("anyOf", schema.get("oneOf"))
        if union is None and isinstance(schema.get("type"), list) and not schema.keys() & {"enum", "const"}:
            self._count(len(schema) * len(schema["type"]))
            union = [{"type": kind} if kind == "null" else {**schema, "type": kind} for kind in schema["type"]]
        elif union is not None and schema.keys() & {"properties", "enum", "const", "items"}:
            raise _refusal(path, f"is both a union and a type of its own; {_FIX}")
        if union is None:
            return [schema]
        if not isinstance(union, list):
            raise _refusal(path, 'has an "anyOf" or "oneOf" that is not an array')
        resolved = (self._resolve(branch, path, depth + 1) for branch in union)
        return [branch for each in resolved for branch in self._branches(each, path, depth + 1)]

    def _members(self, branches: list[_Schema], name: str, described: bool) -> list[_Member]:
        """Return the values that the branches allow. If `described`, a branch of one value describes that value."""
        members: dict[tuple[bool, object], _Member] = {}
        for branch in branches:
            values = _values(branch, name)
            self._count(len(values))
            description = _description(branch) if described and len(values) == 1 else None
            for value in values:
                if not isinstance(value, str | int | float | None):
                    raise _refusal(name, f"may be {quote(value)}; a label must be a string, a number or a boolean")
                members.setdefault((isinstance(value, bool), value), _Member(value, description))
        if not members:
            raise _refusal(name, "allows no value; give it at least one")
        return list(members.values())

    def _add_noul(self, name: str, instructions: str, criteria: object = None) -> None:
        self._add(parse_question(name, {"type": "noul", "instructions": instructions, "criteria": criteria}))

    def _add(self, question: Question) -> None:
        if question.id in self.questions:
            raise _refusal(question.id, "has the same path as another; rename one")
        self._characters += question.characters
        if self._characters > MAX_CHARACTERS:
            raise RequestError(f"the schema's questions have over {MAX_CHARACTERS:,} characters; shorten or split it")
        self.questions[question.id] = question

    def _count(self, parts: int) -> None:
        self._parts += parts
        if self._parts > _MAX_PARTS:
            raise RequestError(f"the schema has over {_MAX_PARTS:,} parts once its references are followed; split it")


def _choice(name: str, instructions: str, members: list[_Member]) -> Question:
    labels = [member.label for member in members]
    described = {member.label: member.description for member in members}
    criteria = described if len(described) == len(labels) else labels  # a dict merges 1 and true
    return parse_question(name, {"type": "choice", "instructions": instructions, "criteria": criteria})


def _values(schema: _Schema, name: str) -> list[Any]:
    kind = schema.get("type")
    if "const" in schema:
        return [schema["const"]]
    if isinstance(schema.get("enum"), list):
        return list(schema["enum"])
    if kind in ("boolean", "null"):
        return [False, True] if kind == "boolean" else [None]
    if kind in ("object", "array"):
        raise _refusal(name, f"is an {kind} whose shape is not fixed; {_FIX}")
    need = "a number" if kind in ("integer", "number") else "free text"
    raise _refusal(name, f"needs {need}, which a decision model cannot write; {_FIX}")


def _description(schema: _Schema) -> str | None:
    text = schema.get("description")
    return (text.strip() or None) if isinstance(text, str) else None


def _yes(answer: Answer) -> float:
    return answer.noul or 0.0


def _refusal(path: str, problem: str) -> RequestError:
    return RequestError(f"the field {quote(path)} {problem}" if path else f"the schema {problem}")
