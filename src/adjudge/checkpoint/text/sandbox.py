"""Jinja as transformers sets it up, with limits on time and size. Templates come from strangers' repositories.

Jinja's sandbox keeps a template away from Python's internals, but lets it loop for years or fill the memory. Here each
loop turn, call and operator looks at the clock, and each value that a template builds is measured.
"""

import json
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import datetime
from functools import wraps
from types import MethodType
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

MAX_SECONDS = 2.0
_SPARE_SIZE = 2**20  # what a value may hold beyond a multiple of the input
_MAX_SOURCE = 2**18
_MAX_INTEGER_BITS = 2**12
# These can make a huge value in one step, and chat templates have no use for them.
_BARRED_METHODS = {"center", "ljust", "rjust", "zfill", "expandtabs", "translate", "to_bytes"}
_BARRED_FILTERS = {"center", "wordwrap", "urlize", "batch", "slice", "round", "sum", "pprint", "striptags"}
_CONTAINERS: Any = (list, tuple, dict, set, MappingView)
_WIDE_FIELD = re.compile(r"%[^a-zA-Z%]{0,9}(\*|\d{3})|\)[-+ #.\d]{0,9}\d{3}|:[^{}]{0,9}(\{|\d{3})")


class LimitError(Exception):
    """Not a TemplateError, which a template can provoke on purpose."""


@dataclass(frozen=True)
class _Limits:
    size: int
    wall_deadline: float
    cpu_deadline: float


_limits: ContextVar[_Limits] = ContextVar("limits")


def compile_template(source: str) -> jinja2.Template:
    if len(source) > _MAX_SOURCE:
        raise LimitError(f"it is over {_MAX_SOURCE:,} characters long")
    tree = _Instrument().visit(_SANDBOX.parse(source))
    return _SANDBOX.from_string(tree.set_environment(_SANDBOX))


def render(template: jinja2.Template, variables: Mapping[str, Any]) -> str:
    size = _SPARE_SIZE + 8 * _size(dict(variables), 2**28)
    token = _limits.set(_Limits(size, time.monotonic() + MAX_SECONDS, time.thread_time() + MAX_SECONDS))
    try:
        return template.render(variables)
    finally:
        _limits.reset(token)


def _spend(size: int = 0) -> None:
    limits = _limits.get()
    if size > limits.size:
        raise LimitError(f"it makes over {limits.size:,} characters")
    # The wall clock is cheap to read, but would also count the time that other threads hold the interpreter.
    if time.monotonic() > limits.wall_deadline and time.thread_time() > limits.cpu_deadline:
        raise LimitError(f"it runs for over {MAX_SECONDS:g} seconds")


def _size(value: Any, limit: int) -> int:
    """About the length of the value as text. Stops counting past `limit`."""
    size, pending = 0, [value]
    while pending and size <= limit:
        value = pending.pop()
        if isinstance(value, str | bytes):
            size += len(value)
        elif isinstance(value, _CONTAINERS):
            size += 4 * len(value)
            pending += (*value, *value.values()) if isinstance(value, dict) else value
        elif isinstance(value, MethodType):
            pending.append(value.__self__)
    return size


def _measured(value: Any) -> Any:
    if isinstance(value, int) and value.bit_length() > _MAX_INTEGER_BITS:
        raise LimitError("it makes a huge number")
    _spend(len(value) if type(value) is str else _size(value, _limits.get().size))
    return value


def _turns(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _spend()
        yield item


def _foresee(name: str, subject: Any, *arguments: Any) -> None:
    """Refuse, before it runs, an operation whose result can be far larger than its operands together."""
    if name not in ("replace", "join", "indent", "format", "format_map"):
        return
    limit = _limits.get().size
    text = subject.decode("latin-1") if isinstance(subject, bytes) else str(subject) if name != "join" else ""
    if name == "join":
        places = len(subject)
    elif name == "replace":
        places = text.count(arguments[0]) if arguments and isinstance(arguments[0], str) else len(text)
    elif name == "indent":
        places = len(text.splitlines())
        arguments = tuple(" " * min(each, limit + 1) if isinstance(each, int) else each for each in arguments)
    else:
        places = limit if _WIDE_FIELD.search(text) else text.count("%") + text.count("{")
    _spend(places * max((_size(each, limit) + 2 for each in arguments), default=0))


def _limited(name: str, function: Any) -> Callable[..., Any]:
    skipped = int(hasattr(function, "jinja_pass_arg"))  # Jinja hands such a filter its own state first

    @wraps(function)
    def limited(*arguments: Any, **keywords: Any) -> Any:
        state, (subject, *rest) = arguments[:skipped], arguments[skipped:]
        if name == "join":
            subject = _measured(list(subject))
        _foresee(name, subject, *rest, *keywords.values())
        result = function(*state, subject, *rest, **keywords)
        return _measured_items(result) if isinstance(result, Iterator) else _measured(result)

    return limited


def _measured_items(items: Iterator[Any]) -> Iterator[Any]:
    size = 0
    for item in items:
        size = size + _size(item, _limits.get().size)
        _spend(size)
        yield item


def _join(pieces: Iterable[str]) -> str:
    kept, size = [], 0
    for piece in pieces:
        size = size + len(piece)
        _spend(size)
        kept.append(piece)
    return "".join(kept)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Unlike Jinja's own, it leaves HTML's characters and the order of keys alone."""
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    _spend(indent if isinstance(indent, int) else 0)
    return _join(encoder.iterencode(value))


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _now(pattern: str) -> str:
    _foresee("format", pattern, "")
    return datetime.now().strftime(pattern)


class _Namespace(Namespace):
    def __repr__(self) -> str:
        """Namespaces change after they are measured, so they do not print what they hold."""
        return "<Namespace>"


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Instrument(NodeTransformer):
    """Hooks what the sandbox has no hook for: loops, `~` and literals."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = self._through("_turns", node.iter)
        if isinstance(node, nodes.Concat):
            return self._through("_concat", nodes.List(node.nodes, lineno=node.lineno))
        if isinstance(node, nodes.List | nodes.Dict | nodes.Tuple) and getattr(node, "ctx", "load") == "load":
            return self._through("_measured", node)
        return node

    @staticmethod
    def _through(name: str, node: nodes.Node) -> nodes.Expr:
        return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})
    concat = staticmethod(_join)

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=[loopcontrols, _Generation])
        # Outside a render there are no limits and these raise, so Jinja cannot evaluate them while it compiles.
        filters = {**self.filters, "tojson": _to_json}
        self.filters = {name: _limited(name, each) for name, each in filters.items() if name not in _BARRED_FILTERS}
        self.filters |= {"_turns": _turns, "_measured": _measured, "_concat": lambda parts: _join(map(str, parts))}
        self.tests = {name: _limited(name, test) for name, test in self.tests.items()}
        self.globals |= {"raise_exception": _raise, "strftime_now": _now, "namespace": _Namespace}
        del self.globals["lipsum"]

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        return not (attr in _BARRED_METHODS and callable(value)) and super().is_safe_attribute(obj, attr, value)

    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        _spend()
        if isinstance(function, LoopContext):  # a recursive loop
            arguments = tuple(map(_turns, arguments))
        elif isinstance(function, Macro) and (function.catch_varargs or function.catch_kwargs):
            _measured((arguments, keywords))
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps str.format
        owner = getattr(method, "__self__", None)
        if isinstance(owner, str | bytes):
            if method.__name__ == "join" and arguments:
                arguments = (_measured(list(arguments[0])), *arguments[1:])
                _foresee("join", arguments[0], owner)
            else:
                _foresee(method.__name__, owner, *arguments, *keywords.values())
        return _measured(super().call(context, function, *arguments, **keywords))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "*" and isinstance(left, int) != isinstance(right, int):
            count, repeated = (left, right) if isinstance(left, int) else (right, left)
            _spend(count * _size(repeated, _limits.get().size))
        elif operator == "**" and isinstance(left, int) and isinstance(right, int):
            _spend(left.bit_length() * right)
        elif operator == "%" and isinstance(left, str | bytes):
            _foresee("format", left, right)
        return _measured(super().call_binop(context, operator, left, right))


_SANDBOX = _Sandbox()
