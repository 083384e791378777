"""The JSON schema of a dataclass or an Enum, as Pydantic would write it, without Pydantic.

msgspec's schemas would not do: they sort an enum's values, and the order of the options changes a model's answer.
"""

import dataclasses
import inspect
from collections import abc
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

from adjudge.decisions.values import plain
from adjudge.errors import RequestError, first_line, quote

_COLLECTIONS: dict[object, Callable[[Iterable[Any]], Any]] = {
    **{kind: kind for kind in (list, tuple, set, frozenset)},
    abc.Sequence: list,
    abc.Set: frozenset,
}
_KEYWORDS = {"description": "description", "min_length": "minItems", "max_length": "maxItems"}
_OTHER_TYPES: dict[object, str] = {int: "integer", float: "number", dict: "object", NoneType: "null"}


class NeedsPydantic(Exception):
    """The class holds something of Pydantic's, which only Pydantic reads in full."""


class Shape(NamedTuple):
    schema: dict[str, Any]
    build: Callable[[Any], Any]  # from a value of the schema to one of the annotation


def shape_of(cls: type) -> Shape:
    reader = _AnnotationReader()
    schema, build = reader.shape(cls)
    return Shape(schema | {"$defs": reader.definitions}, build)


class _AnnotationReader:
    def __init__(self) -> None:
        self.definitions: dict[str, dict[str, Any]] = {}  # of the Enums
        self._open: list[type] = []  # the dataclasses that are being read

    def shape(self, hint: Any) -> Shape:
        """A type that no decision fills gets a schema that `parse_schema` refuses by the field's name."""
        origin, arguments = get_origin(hint), get_args(hint)
        if hasattr(hint, "__value__"):  # an alias made by `type`
            return self.shape(hint.__value__)
        if origin is Annotated:
            return _annotated(self.shape(arguments[0]), arguments[1:])
        if origin in (Union, UnionType):
            return _union([self.shape(each) for each in arguments])
        if origin is Literal:
            return _labels(arguments)
        if origin in _COLLECTIONS and (origin is not tuple or arguments[1:] == (...,)):
            items = self.shape(arguments[0] if arguments else Any)
            collect = _COLLECTIONS[origin]
            return Shape({"type": "array", "items": items.schema}, lambda values: collect(map(items.build, values)))
        if hasattr(hint, "__pydantic_validator__"):
            raise NeedsPydantic
        if isinstance(hint, type) and dataclasses.is_dataclass(hint):
            return self._dataclass(hint)
        if isinstance(hint, type) and issubclass(hint, Enum):
            return self._enum(hint)
        kind = "boolean" if hint is bool else _OTHER_TYPES.get(origin or hint, "string")
        return Shape({"type": kind}, lambda value: value)

    def _dataclass(self, cls: Any) -> Shape:
        if cls in self._open:
            raise RequestError(f"{cls.__name__} contains itself; flatten it")
        try:
            hints = get_type_hints(cls, include_extras=True)
        except NameError as error:
            raise RequestError(f"{first_line(error)}; define the types of its fields at a module's top level") from None
        self._open.append(cls)
        shapes = {}
        for field in dataclasses.fields(cls):
            _leave_to_pydantic(field.default)
            if field.init:
                shapes[field.name] = _annotated(self.shape(hints[field.name]), [field.metadata])
        self._open.pop()
        schema = {"type": "object", "properties": {name: shape.schema for name, shape in shapes.items()}}
        return Shape(schema, lambda values: cls(**{name: shape.build(values[name]) for name, shape in shapes.items()}))

    def _enum(self, cls: type[Enum]) -> Shape:
        schema, build = _labels(cls.__members__.values())
        key = str(id(cls))  # two Enums may have one name
        self.definitions[key] = schema | {"title": cls.__name__}
        if cls.__doc__ and cls.__doc__ != "An enumeration.":  # which some versions of Python make up
            self.definitions[key]["description"] = inspect.cleandoc(cls.__doc__)
        return Shape({"$ref": f"#/$defs/{key}"}, build)


def _labels(members: Iterable[Any]) -> Shape:
    listed = list(members)
    by_value = {repr(plain(member)): member for member in listed}  # `repr` tells 1 from True
    return Shape({"enum": [plain(member) for member in listed]}, lambda value: by_value[repr(value)])


def _union(shapes: list[Shape]) -> Shape:
    def build(value: Any) -> Any:
        for shape in shapes:
            if value is not None and shape.schema.get("type") not in ("null", "boolean"):
                try:
                    return shape.build(value)
                except KeyError:  # a label of another branch
                    continue
        if isinstance(value, bool | None):
            return value
        raise ValueError(f"no type of the union has {quote(value)}")

    return Shape({"anyOf": [shape.schema for shape in shapes]}, build)


def _annotated(shape: Shape, notes: Iterable[object]) -> Shape:
    """Add what a field's metadata says. A note is a description, a mapping, or an object such as msgspec's `Meta`."""
    schema = dict(shape.schema)
    for note in notes:
        _leave_to_pydantic(note)
        given = {"description": note} if isinstance(note, str) else note
        for name, keyword in _KEYWORDS.items():
            value = given.get(name) if isinstance(given, Mapping) else getattr(given, name, None)
            if value is not None:
                schema[keyword] = value
    return Shape(schema, shape.build)


def _leave_to_pydantic(value: object) -> None:
    if type(value).__module__.startswith("pydantic."):
        raise NeedsPydantic
