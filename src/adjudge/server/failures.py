"""The shape of an error reply. It has the keys that most clients look for, and a route may restyle it for its own."""

import logging
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from adjudge.errors import AdjudgeError, ClosedError, OverloadedError, RequestError, TokenBudgetError

_TYPES = {
    400: "invalid_request",
    401: "unauthorized",
    404: "not_found",
    405: "method_not_allowed",
    408: "request_timeout",
    413: "payload_too_large",
    415: "unsupported_media_type",
    431: "headers_too_large",
    500: "internal",
    503: "overloaded",
}
STATUSES = tuple(_TYPES)
INTERNAL_FAILURE = "the server could not answer this request; its log has the cause"

Headers = list[tuple[bytes, bytes]]

_log = logging.getLogger(__name__)


class Refusal(RequestError):
    """A bad request that has a status of its own."""

    def __init__(self, status: int, message: str, code: str | None = None, headers: Headers | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.headers = status, code, headers or []

    def __reduce__(self) -> tuple[object, ...]:
        return Refusal, (self.status, str(self), self.code, self.headers)


def slow_upload(seconds: float) -> Refusal:
    return Refusal(408, f"the request did not arrive within {seconds:g} s (--upload-timeout)")


def device_lost() -> Refusal:
    return Refusal(503, "a model's device was lost; restart the server, whose log has the cause", "device_lost")


class Error(msgspec.Struct):
    type: str
    message: str
    code: str | None
    param: None
    status: int

    @property
    def kind(self) -> str:
        """The most exact of its names, which holds nothing of the request."""
        return self.code or self.type


class ErrorReply(msgspec.Struct):
    error: Error
    detail: str


class ErrorStyle(NamedTuple):
    """How a route words its errors. The last two fields are for the OpenAPI document."""

    write: Callable[[Exception, ErrorReply, bytes], tuple[int, object]]  # with the request's body; gives a status too
    shapes: tuple[type, ...]
    statuses: tuple[int, ...]


OWN_ERRORS = ErrorStyle(lambda _, reply, __: (reply.error.status, reply), (ErrorReply,), STATUSES)


def describe(error: Exception) -> tuple[ErrorReply, Headers]:
    """What is the server's own fault goes to its log: the cause can name its files and hardware."""
    try:
        if isinstance(error, RequestError | OverloadedError):
            _log.debug("a request was refused: %s", error)
        return _description(error)
    finally:
        drop_frames(error)


def drop_frames(error: BaseException | None) -> None:
    """A traceback's frames hold the body and often the error itself, a cycle that would keep megabytes until a GC."""
    while error:
        error.__traceback__ = None
        error = error.__context__


def _description(error: Exception) -> tuple[ErrorReply, Headers]:
    if isinstance(error, Refusal):
        return _reply(error.status, str(error), error.code), error.headers
    if isinstance(error, RequestError):
        return _reply(400, str(error), "context_length_exceeded" if isinstance(error, TokenBudgetError) else None), []
    if isinstance(error, OverloadedError | ClosedError):
        return _reply(503, f"{error}; try again shortly"), [(b"retry-after", b"1")]
    if isinstance(error, AdjudgeError):
        _log.error("a request failed: %s", error)
    else:
        _log.error("a request failed", exc_info=error)
    return _reply(500, INTERNAL_FAILURE), []


def _reply(status: int, message: str, code: str | None = None) -> ErrorReply:
    return ErrorReply(Error(_TYPES[status], message, code, None, status), message)
