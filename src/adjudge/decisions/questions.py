"""Validating one question, from its System One form."""

from bisect import bisect_left
from collections.abc import Mapping
from typing import Any, Literal, get_args

import msgspec

from adjudge.decisions.content import Blank, Implied, Null, as_content, as_given, as_text
from adjudge.decisions.keys import CRITERIA_NAMES, INSTRUCTIONS_NAMES, refuse_misnamed, unknown_keys
from adjudge.decisions.values import plain
from adjudge.errors import RequestError, quote

QuestionType = Literal["choice", "score", "noul"]
QUESTION_TYPES: tuple[QuestionType, ...] = get_args(QuestionType)

_BUCKET_SIZES = ("2", "3-5", "6-10", "11+")
_BUCKET_LIMITS = (2, 5, 10)  # the most options in each
BUCKETS = frozenset(f"{kind}:{size}" for kind in QUESTION_TYPES for size in _BUCKET_SIZES)

_KEYS = frozenset(["type", "instructions", "criteria", "labels", "option_order"])
_NOUL_KEYS = ("false", "true")


class Option(msgspec.Struct, frozen=True):
    key: str  # its name in the answer: a label, a level's number, "false" or "true"
    label: str  # its name in the prompt
    description: str  # may be empty

    @property
    def text(self) -> str:
        return f"{self.label}: {self.description}" if self.description else self.label

    @property
    def is_described(self) -> bool:
        """Whether the caller gave a description, even an empty one."""
        return bool(self.description) or isinstance(self.description, Blank | Null)


_PLAIN_NOUL = tuple(Option(key, key, "") for key in _NOUL_KEYS)


class Question(msgspec.Struct, frozen=True):
    id: str
    type: QuestionType
    instructions: str
    options: tuple[Option, ...]  # in the caller's order; a noul has false, then true
    order: tuple[int, ...] | None = None  # slot s of the prompt shows option order[s]
    whole: "Question | None" = None  # the choice that this one was narrowed from

    @property
    def bucket(self) -> str:
        """The class of questions that share a temperature or a confidence threshold."""
        return f"{self.type}:{_BUCKET_SIZES[bisect_left(_BUCKET_LIMITS, len(self.options))]}"

    @property
    def characters(self) -> int:
        texts = [len(option.label) + len(option.description) for option in self.options]
        return len(self.id) + len(self.instructions) + sum(texts)


def parse_question(question_id: str, definition: object) -> Question:
    try:
        if not isinstance(definition, Mapping):
            raise RequestError('it must be an object, such as {"type": "noul", "instructions": "It is urgent."}')
        kind = plain(definition.get("type"))
        if not isinstance(kind, str) or kind not in QUESTION_TYPES:
            problem = "it has no type" if kind is None else f"the type {quote(kind)} is unknown"
            raise RequestError(f'{problem}; use "choice", "score", or "noul" for yes/no')
        refuse_misnamed(definition, "instructions", INSTRUCTIONS_NAMES)
        criteria, labels = plain(definition.get("criteria")), definition.get("labels")
        if kind == "noul":
            options = _noul_options(criteria, labels)
        elif labels is not None:
            raise RequestError('"labels" is for noul questions; put the options in "criteria"')
        else:
            refuse_misnamed(definition, "criteria", CRITERIA_NAMES)
            options = _choice_options(criteria) if kind == "choice" else _score_options(criteria)
        instructions = _instructions(plain(definition.get("instructions")), question_id)
        return Question(question_id, kind, instructions, options, _order(definition.get("option_order"), len(options)))
    except RequestError as error:
        raise RequestError(f"question {quote(question_id)}: {error}") from None


def definition_of(question: Question) -> dict[str, Any]:
    """Return a System One form, in JSON's types, from which `parse_question` makes the same question."""
    definition: dict[str, Any] = {"type": question.type}
    if not isinstance(question.instructions, Implied):
        definition["instructions"] = as_given(question.instructions)
    options = question.options
    if question.type == "noul":
        if any(option.is_described for option in options):
            definition["criteria"] = {each.key: as_given(each.description) for each in options if each.is_described}
        if any(option.label != option.key for option in options):
            definition["labels"] = {option.key: option.label for option in options}
    elif question.type == "score":
        definition["criteria"] = [as_given(option.description) for option in options]
    elif any(option.is_described for option in options):
        definition["criteria"] = {option.label: as_given(option.description) for option in options}
    else:  # only a boolean's key differs from its label
        definition["criteria"] = [each.label if each.key == each.label else each.key == "true" for each in options]
    if question.order:
        definition["option_order"] = list(question.order)
    return definition


def option_names(question: Question) -> list[str]:
    """Return a question's options as tables and metrics spell them."""
    if question.type == "noul":
        return ["no", "yes"]
    return [str(option.description) if question.type == "score" else option.key for option in question.options]


def question_warnings(question_id: str, definition: Mapping[Any, Any]) -> list[str]:
    """Return a warning for each key that `parse_question` passes over."""
    if _KEYS.issuperset(definition):
        return []
    asked = ' (asked by its id, since it has no "instructions")' if definition.get("instructions") is None else ""
    return unknown_keys(definition, _KEYS, f"question {quote(question_id)}{asked}")


def _instructions(content: object, question_id: str) -> str:
    if content is None:
        return Implied(question_id)
    text = as_content(content, '"instructions"')
    if not text.strip() or (isinstance(content, dict | list | tuple) and not content):
        raise RequestError('"instructions" is empty; write the question there, or leave it out to use the id')
    return text


def _description(content: object) -> str:
    return "" if plain(content) is None else (as_content(content, "a description") or Blank())


def _choice_options(criteria: object) -> tuple[Option, ...]:
    if not isinstance(criteria, Mapping | list | tuple) or not criteria:
        raise RequestError('"criteria" must hold at least one option: a list of labels, or label -> description')
    pairs = criteria.items() if isinstance(criteria, Mapping) else ((label, None) for label in criteria)
    options = []
    spellings: set[str] = set()
    for given, description in pairs:
        label = plain(given)
        if not isinstance(label, str | int | float):
            raise RequestError(f"the label {quote(label)} must be a string, a number or a boolean")
        # A boolean is "true" as an answer's key, and "True" to the official runtime's prompt.
        option = Option(as_text(label, "a label"), str(label), _description(description))
        if option.key in spellings or option.label in spellings:
            raise RequestError(f"the label {quote(option.key)} appears twice; give each option its own")
        spellings.update((option.key, option.label))
        options.append(option)
    return tuple(options)


def _score_options(criteria: object) -> tuple[Option, ...]:
    if not isinstance(criteria, list | tuple) or not criteria:
        raise RequestError('"criteria" must be a list of at least one level, the lowest first')
    if any(plain(level) is None for level in criteria):
        raise RequestError("a level is null; describe each one")
    texts = [as_content(level, "a level") or Blank() for level in criteria]
    return tuple(Option(str(i), f"level {i}", text) for i, text in enumerate(texts))


def _noul_options(criteria: Any, labels: Any) -> tuple[Option, ...]:
    if criteria is None and labels is None:
        return _PLAIN_NOUL
    criteria = {} if criteria is None else criteria
    if not isinstance(criteria, Mapping) or any(_noul_key(key) not in _NOUL_KEYS for key in criteria):
        raise RequestError('"criteria" of a noul must be an object that describes "true", "false" or both, or absent')
    descriptions = {
        _noul_key(key): Null() if plain(content) is None else _description(content) for key, content in criteria.items()
    }
    if len(descriptions) < len(criteria):
        raise RequestError('"criteria" has "true" or "false" twice, in different letter case; keep one')
    words = _NOUL_KEYS if labels is None else _noul_words(labels)
    return tuple(Option(key, word, descriptions.get(key, "")) for key, word in zip(_NOUL_KEYS, words, strict=True))


def _noul_key(key: object) -> str:
    return str(plain(key)).lower()


def _noul_words(labels: object) -> tuple[str, str]:
    words = {plain(key): plain(word) for key, word in labels.items()} if isinstance(labels, Mapping) else {}
    if len(words) == 2 and all(isinstance(words.get(key), str) for key in _NOUL_KEYS):
        false, true = (as_text(words[key], '"labels"').strip() for key in _NOUL_KEYS)
        if false and true and false != true:
            return false, true
    raise RequestError('"labels" must map "false" and "true" to two different words')


def _order(order: object, count: int) -> tuple[int, ...] | None:
    if order is None:
        return None
    order = plain(order)
    slots = tuple(map(plain, order)) if isinstance(order, list | tuple) else ()
    if all(type(slot) is int for slot in slots) and sorted(slots) == list(range(count)):
        return slots
    raise RequestError(f'"option_order" must hold each number from 0 to {count - 1} once')
