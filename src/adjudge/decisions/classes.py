"""A Pydantic model, a dataclass or an Enum as the questions, and their answers as an instance of it.

A class is asked as its JSON schema, so it gives the same numbers here as through an SDK's structured output.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, is_dataclass
from enum import Enum
from functools import lru_cache
from typing import Any

from adjudge.decisions.annotations import NeedsPydantic, Shape, shape_of
from adjudge.decisions.results import Result, TypedResult
from adjudge.decisions.schema import DecisionSchema, parse_schema
from adjudge.errors import RequestError, first_line, quote


@dataclass(frozen=True)
class QuestionClass:
    name: str
    schema: DecisionSchema
    build: Callable[[Any], Any]  # an instance, from a value of the schema
    warnings: tuple[str, ...]

    def typed(self, result: Result) -> TypedResult[Any]:
        """Return a result of these questions with its instance."""
        answers = self.schema.value(result.answers)
        try:
            value = self.build(answers)
        except (TypeError, ValueError) as error:  # from the class's own checks
            raise RequestError(f"{self.name} rejects the answers {quote(answers, 200)}: {_cause(error)}") from error
        return TypedResult(result.model, result.answers, result.usage, value)


@lru_cache(256)  # making a schema takes longer than a small decision
def question_class(cls: type) -> QuestionClass:
    name = cls.__name__
    if not (is_dataclass(cls) or issubclass(cls, Enum) or hasattr(cls, "__pydantic_validator__")):
        raise RequestError(f"the class {name} cannot be the questions; use a Pydantic 2 model, a dataclass or an Enum")
    try:
        try:
            schema, build = shape_of(cls)
        except NeedsPydantic:
            schema, build = _pydantic_shape(cls)
        return QuestionClass(name, parse_schema(schema), build, _warnings(schema))
    except RequestError as error:
        raise RequestError(f"{name}: {error}") from None


def _pydantic_shape(cls: type) -> Shape:
    from pydantic import PydanticUndefinedAnnotation, PydanticUserError, TypeAdapter

    try:
        adapter: TypeAdapter[Any] = TypeAdapter(cls)
        schema = adapter.json_schema()
    except (PydanticUserError, PydanticUndefinedAnnotation) as error:
        raise RequestError(f"it has no JSON schema: {first_line(error)}") from error
    # A strict model takes an Enum's value only from JSON.
    return Shape(schema, lambda value: adapter.validate_json(json.dumps(value)))


def _warnings(schema: Mapping[str, Any]) -> tuple[str, ...]:
    """Warn of each Enum whose meaning is in its members' names, which a schema does not hold."""
    enums = [each for each in (schema, *schema.get("$defs", {}).values()) if each.get("enum") and "title" in each]
    return tuple(
        f"the model reads the values of {each['title']}, such as {quote(each['enum'][0])}, and not their names; "
        "give its members words as values"
        for each in enums
        if not any(isinstance(value, str) for value in each["enum"])
    )


def _cause(error: Exception) -> str:
    """Pydantic's first line only counts the errors."""
    errors = getattr(error, "errors", None)
    return str(errors()[0]["msg"]) if callable(errors) else first_line(error)
