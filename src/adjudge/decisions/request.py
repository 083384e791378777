"""The one request that every command, route and Python call becomes."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec

from adjudge.decisions.content import as_content, as_text
from adjudge.decisions.keys import STATE_NAMES, refuse_misnamed, unknown_keys
from adjudge.decisions.questions import BUCKETS, Question, parse_question, question_warnings
from adjudge.decisions.values import is_record, plain, plain_content
from adjudge.errors import RequestError, quote

SYSTEM_ONE_KEYS = frozenset(
    [
        *("state", "questions", "min_confidence", "priority", "lang", "lang_guess"),
        *("allow_truncation", "max_len", "head_max_len"),
        *("model", "task", "keep_alive"),  # for a server: `task` picks a variant of Laya, and the last is Ollama's
        "id",  # the caller's own, as in laya.cpp's request files
    ]
)

_QUESTIONS_FORM = '"questions" must be an object that maps an id to each question'
_NO_LANGUAGE = ("", "c", "posix", "und", "zxx", "mul")

_log = logging.getLogger("adjudge")


class Budget(msgspec.Struct, frozen=True):
    """Token budgets and what to do past them. None leaves a choice to the layer below: request, model, checkpoint."""

    max_len: int | None = None
    head_max_len: int | None = None
    allow_truncation: bool | None = None

    def over(self, below: "Budget") -> "Budget":
        return Budget(
            self.max_len or below.max_len,
            self.head_max_len or below.head_max_len,
            below.allow_truncation if self.allow_truncation is None else self.allow_truncation,
        )


class Request(msgspec.Struct, frozen=True):
    state: str
    questions: tuple[Question, ...]
    keeps_end: bool = False  # a state that was an array, such as a conversation, loses its start when cut
    budget: Budget = Budget()
    min_confidence: Mapping[str, float] | None = None  # by bucket, or "default"
    priority: int = 0
    language: str | None = None  # the state's, by the caller's word, such as "de"
    warnings: tuple[str, ...] = ()  # of the keys that were ignored; each way in shows them in its own way
    question_class: type | None = None  # that a Python caller gave as the questions, and wants an instance of


def parse_request(body: object, stored: tuple[Question, ...] = ()) -> Request:
    """Validate the System One form. `model` is left to the caller, and `stored` are that model's own questions."""
    if not isinstance(body, Mapping):
        raise RequestError('a request must be an object with "state" and "questions"')
    refuse_misnamed(body, "state", STATE_NAMES)
    _require(body.get("state"))
    warnings = unknown_keys(body, SYSTEM_ONE_KEYS)
    questions = asked_questions(body, stored, warnings.append)
    request = build_request(body["state"], questions, body, warnings)
    given = body.get("questions")
    return msgspec.structs.replace(request, question_class=given) if isinstance(given, type) else request


def build_request(
    state: object, questions: tuple[Question, ...], controls: Mapping[Any, Any], warnings: Sequence[str] = ()
) -> Request:
    """Validate a state and its controls. `controls` is a body of any protocol: all name those alike."""
    state = plain_content(state)
    _require(state)
    allow_truncation = plain(controls.get("allow_truncation"))
    if allow_truncation is not None and not isinstance(allow_truncation, bool):
        raise RequestError('"allow_truncation" must be true or false')
    return Request(
        as_content(state, '"state"'),
        questions,
        keeps_end=isinstance(state, list | tuple),
        budget=Budget(_integer(controls, "max_len", 1), _integer(controls, "head_max_len", 1), allow_truncation),
        min_confidence=_thresholds(controls.get("min_confidence")),
        priority=_integer(controls, "priority", -(2**31)) or 0,
        language=_language(controls, "lang") or _language(controls, "lang_guess"),
        warnings=tuple(warnings),
    )


def asked_questions(
    body: Mapping[Any, Any], stored: tuple[Question, ...], warn: Callable[[str], object]
) -> tuple[Question, ...]:
    """Return a body's questions, or the model's stored ones if it leaves them out."""
    definitions = body.get("questions")
    if definitions is not None:
        return parse_questions(definitions, warn)
    if not stored:
        raise RequestError(f"{_QUESTIONS_FORM}; this model stores none, so they cannot be left out")
    refuse_misnamed(body, "questions", ("questions", "question"))  # or other questions than these would be answered
    return stored


def parse_questions(definitions: object, warn: Callable[[str], object] = _log.warning) -> tuple[Question, ...]:
    """Validate questions by id, or a class of them. `warn` gets a line for each key that is ignored."""
    if isinstance(definitions, type):
        from adjudge.decisions.classes import question_class

        asked = question_class(definitions)
        for warning in asked.warnings:
            warn(warning)
        return asked.schema.questions
    if is_record(definitions):
        raise RequestError(f'"questions" is an instance of {type(definitions).__name__}; give the class itself')
    if not isinstance(definitions, Mapping):
        raise RequestError(_QUESTIONS_FORM)
    questions: dict[str, Question] = {}
    for key, definition in definitions.items():
        name = as_text(key, "a question id") if isinstance(plain(key), str | int) else ""
        if not name.strip():
            raise RequestError(f"the question id {quote(key)} must be a string that is not blank")
        if name in questions:
            raise RequestError(f"the question id {quote(name)} appears twice; give each question its own")
        questions[name] = parse_question(name, definition)
        for warning in question_warnings(name, definition):
            warn(warning)
    return tuple(questions.values())


def _require(state: object) -> None:
    if state is None:
        raise RequestError('"state" is missing; give the text, object or array that the questions are about')


def _language(body: Mapping[Any, Any], key: str) -> str | None:
    """Return the primary tag of a code such as `de-AT` or `en_US.UTF-8`, unless it names no language."""
    code = plain(body.get(key))
    if code is None:
        return None
    if not isinstance(code, str):
        raise RequestError(f'"{key}" must be a language code, such as "de"')
    tag = re.split("[-_.]", code.strip().lower(), maxsplit=1)[0]
    return None if tag in _NO_LANGUAGE else tag


def _integer(body: Mapping[Any, Any], key: str, least: int) -> int | None:
    value: int | None = plain(body.get(key))
    if value is not None and (type(value) is not int or not least <= value < 2**31):
        raise RequestError(f'"{key}" must be an integer from {least:,} to {2**31 - 1:,}')
    return value


def _thresholds(setting: object) -> dict[str, float] | None:
    if setting is None:
        return None
    given: Mapping[str, Any] = setting if isinstance(setting, Mapping) and setting else {"default": setting}
    thresholds = {plain(bucket): plain(threshold) for bucket, threshold in given.items()}
    for bucket, threshold in thresholds.items():
        if bucket != "default" and bucket not in BUCKETS:
            raise RequestError(f'"min_confidence" has the key {quote(bucket)}; use "default" or one like "choice:3-5"')
        if isinstance(threshold, bool) or not isinstance(threshold, int | float) or not 0 <= threshold <= 1:
            raise RequestError('"min_confidence" must be a number from 0 to 1, or an object of such numbers')
    return {bucket: float(threshold) for bucket, threshold in thresholds.items()}
