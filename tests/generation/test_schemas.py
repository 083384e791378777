"""Schemas as Zod and Pydantic write them keep all that can be enforced."""

import pytest

from adjudge import RequestError
from adjudge.generation.schemas import enforceable

TEXT, PAIR = {"type": "string", "maxLength": 3}, {"type": "object", "properties": {"a": {}, "b": {}}}
UNENFORCEABLE = [
    ({"type": "object", "additionalProperties": TEXT}, {"propertyNames": TEXT}),
    ({"type": "array", "items": TEXT, "maxItems": 2}, {"uniqueItems": True}),
    ({"type": "array"}, {"contains": TEXT}),
    (TEXT, {"format": "file-path"}),
    (TEXT, {"pattern": r"^(?!\.)[a-z.]+$"}),
    (TEXT, {"not": {"const": "a"}}),
    (TEXT, {"$ref": "other.json"}),
    ({"type": "object"}, {"required": True}),
    ({"type": "number", "maximum": 3}, {"minimum": -1.7976931348623157e308}),
    (PAIR, {"minProperties": 1}),
    (PAIR, {"if": PAIR, "then": PAIR}),
    (PAIR, {"dependentRequired": {"a": ["b"]}}),
]
PLACES = [
    lambda schema: schema,
    lambda schema: {"type": "object", "properties": {"format": schema, "not": TEXT}, "required": ["format"]},
    lambda schema: {"anyOf": [{"type": "null"}, {"type": "array", "prefixItems": [schema]}]},
    lambda schema: {"items": {"$ref": "#/$defs/a"}, "$defs": {"a": schema}, "default": {"uniqueItems": True}},
]


@pytest.mark.parametrize(("kept", "lost"), UNENFORCEABLE)
def test_only_the_keywords_at_fault_are_left_out_and_they_are_named(kept, lost):
    for place in PLACES:
        assert enforceable(place(kept), "f", strict=True) == (place(kept), [])
        pruned, [warning] = enforceable(place(lost | kept), "the tool 'f'", strict=False)
        assert pruned == place(kept)
        with pytest.raises(RequestError, match="of the tool 'f' cannot be enforced") as refusal:
            enforceable(place(lost | kept), "the tool 'f'", strict=True)
        assert all(repr(keyword) in warning and repr(keyword) in str(refusal.value) for keyword in lost)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"$ref": "#/$defs/gone", "uniqueItems": True}, "does not exist"),
        ({"type": "integer", "minimum": 3, "maximum": 1}, "Unsatisfiable"),
    ],
)
def test_a_schema_that_is_wrong_is_refused_by_its_owners_name(schema, cause):
    with pytest.raises(RequestError, match=f"of the tool 'f' cannot be enforced: .*{cause}"):
        enforceable(schema, "the tool 'f'", strict=False)
