"""What a caller can set about one generation."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from numbers import Integral, Real
from typing import Any, Self, TypedDict

from adjudge.errors import RequestError, quote

MAX_LOGPROBS = 20
_MAX_STOPS, _MAX_STOP_CHARACTERS = 64, 1024  # each is looked for after every token
_INT32 = 2**31 - 1

_RANGES: dict[str, tuple[type, float, float]] = {
    "max_tokens": (Integral, -1, _INT32),
    "temperature": (Real, 0, 100),
    "top_k": (Integral, -1, _INT32),
    "top_p": (Real, 0, 1),
    "min_p": (Real, 0, 1),
    "repetition_penalty": (Real, 0.01, 100),
    "presence_penalty": (Real, -2, 2),
    "frequency_penalty": (Real, -2, 2),
    "seed": (Integral, -(2**63), 2**64 - 1),
    "logprobs": (Integral, 0, MAX_LOGPROBS),
    "priority": (Integral, -_INT32 - 1, _INT32),
}


class Options(TypedDict, total=False):
    """The keywords of `generate` and `chat`. None stands for the default."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    logit_bias: Mapping[int, float] | None
    ignore_eos: bool | None
    logprobs: int | None
    json_schema: Mapping[str, Any] | None
    priority: int | None


@dataclass(frozen=True)
class Sampling:
    max_tokens: int | None = None  # by default, until the context is full
    temperature: float = 0.8  # 0 is greedy
    top_k: int = 40  # 0 and -1 keep all
    top_p: float = 0.9
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # on the prompt's tokens too
    presence_penalty: float = 0.0  # this and the next on generated tokens alone
    frequency_penalty: float = 0.0
    seed: int | None = None
    stop: Sequence[str] = ()
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    ignore_eos: bool = False
    logprobs: int | None = None  # how many alternatives to report beside each token
    json_schema: Mapping[str, Any] | None = None
    priority: int = 0

    def updated(self, options: Mapping[str, Any]) -> Self:
        """Return a copy with a caller's values, which are checked."""
        for name in options.keys() - _NAMES:
            raise RequestError(f"{quote(name)} is not an option; use {', '.join(_NAMES)}")
        return replace(self, **{name: _checked(name, value) for name, value in options.items() if value is not None})


_NAMES = [each.name for each in fields(Sampling)]


def _checked(name: str, value: Any) -> Any:
    match name:
        case "max_tokens":
            limit = _number(name, value, *_RANGES[name])
            return _INT32 if limit == -1 else limit  # -1 is llama.cpp's and Ollama's word for no limit
        case "stop":
            return _stops(value)
        case "logit_bias":
            return _biases(value)
        case "ignore_eos":
            return bool(value)
        case "json_schema":
            if not isinstance(value, Mapping):
                raise RequestError(f"json_schema must be a JSON schema as a dict, not {quote(value)}")
            return value
    return _number(name, value, *_RANGES[name])


def _number(name: str, value: Any, kind: type, least: float, most: float) -> Any:
    if not isinstance(value, kind) or isinstance(value, bool) or not least <= value <= most:  # type: ignore[operator]
        noun = "an integer" if kind is Integral else "a number"
        raise RequestError(f"{name} must be {noun} from {least:,} to {most:,}, not {quote(value)}")
    return int(value) if kind is Integral else float(value)  # type: ignore[call-overload,arg-type]


def _stops(value: object) -> tuple[str, ...]:
    stops = [value] if isinstance(value, str) else value
    if not isinstance(stops, Sequence) or not all(isinstance(stop, str) for stop in stops):
        raise RequestError("stop must be a string or a list of strings")
    if len(stops) > _MAX_STOPS or any(len(stop) > _MAX_STOP_CHARACTERS for stop in stops):
        raise RequestError(f"stop takes at most {_MAX_STOPS} strings of {_MAX_STOP_CHARACTERS:,} characters each")
    for stop in stops:
        check_text(stop, "stop")
    return tuple(filter(None, stops))


def _biases(value: object) -> dict[int, float]:
    """Check `logit_bias`. As in OpenAI's protocol, -100 bans a token."""
    if not isinstance(value, Mapping):
        raise RequestError("logit_bias must map token ids to numbers")
    biases = {
        _number("a token id in logit_bias", token, Integral, 0, _INT32): _number("a logit_bias", bias, Real, -100, 100)
        for token, bias in value.items()
    }
    return {token: -math.inf if bias == -100 else bias for token, bias in biases.items()}


def check_text(text: str, name: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RequestError(f"{name} holds a lone surrogate or bytes that are not UTF-8; remove them") from None
