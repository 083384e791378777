"""What happens around every request: its id, the API key, errors, the reply's bytes, the log and the counts."""

import asyncio
import hmac
import re
import secrets
import time
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from contextlib import aclosing
from hashlib import sha256
from itertools import count
from typing import Any, NamedTuple

import msgspec
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from adjudge.server.access_log import AccessLog
from adjudge.server.failures import OWN_ERRORS, ErrorStyle, Headers, Refusal, describe, drop_frames

JSON = b"application/json"
EVENTS = b"text/event-stream"
CLIENT_LEFT = 499  # nginx's status for it; only logged and counted

_CLIENT_LEFT_KIND = "client_left"
_USABLE_ID = re.compile(rb"[\w.:-]{1,128}")

encode = msgspec.json.Encoder().encode


class Interrupter:
    """Ends a `with` block of a request's task from outside, by an error. A connection has one, in `scope["state"]`."""

    KEY = "adjudge.interrupter"

    def __init__(self) -> None:
        self._task: asyncio.Task[Any] | None = None
        self._error: Exception | None = None

    def interrupt(self, error: Exception) -> None:
        """Blocks that begin later raise it too."""
        if not self._error:
            self._error = error
            if self._task:
                self._task.cancel()

    def __enter__(self) -> None:
        if self._error:
            raise self._error
        self._task = asyncio.current_task()

    def __exit__(self, *_: object) -> None:
        task, self._task = self._task, None
        if self._error and task and not task.uncancel():
            raise self._error


class Exchange(msgspec.Struct):
    scope: Scope
    receive: Receive
    headers: dict[bytes, bytes]
    arrived: float  # by `time.perf_counter`
    authorized: bool
    body: bytes = b""  # as it was sent, from when it has come until the handler ends
    model: str = ""  # for the log, like the next: the name of the model that was chosen
    error: str = ""  # the kind of error, if there was one


class Reply(msgspec.Struct):
    body: bytes
    headers: Headers = []
    content_type: bytes = JSON
    status: int = 200
    rest: AsyncGenerator[bytes, None] | None = None  # events that follow the body
    model: str = ""  # the exchange's, on the way back from a replica


Handler = Callable[[Exchange], Awaitable[Reply]]


class Front:
    """What all routes share."""

    def __init__(self, api_key: str | None, replies: Counter[tuple[str, int]], log: AccessLog | None) -> None:
        self.replies, self.log = replies, log
        self._key = None if api_key is None else sha256(api_key.encode()).digest()
        self._run = secrets.token_hex(6)
        self._requests = count(1)

    def request_id(self, headers: dict[bytes, bytes]) -> bytes:
        """A proxy's or client's own id is kept, if it is safe to echo and to log."""
        given = headers.get(b"x-request-id")
        return given if given and _USABLE_ID.fullmatch(given) else f"req_{self._run}{next(self._requests):08x}".encode()

    def authorizes(self, headers: dict[bytes, bytes]) -> bool:
        if self._key is None:
            return True
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        # Digests have one length, so not even the key's shows in the time that this takes.
        return hmac.compare_digest(sha256(token.strip()).digest(), self._key) and scheme.lower() == b"bearer"


class Endpoint:
    """One route, as a plain ASGI application: Starlette's request and response objects would double its cost."""

    def __init__(
        self,
        front: Front,
        route: str,
        method: str | None,
        handler: Handler,
        guarded: bool = True,
        errors: ErrorStyle = OWN_ERRORS,
    ) -> None:
        self._front, self._route, self._handler, self._guarded = front, route, handler, guarded
        self._errors = errors
        self._methods = {"GET": ("GET", "HEAD"), "POST": ("POST",), None: ()}[method]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        front, headers = self._front, dict(scope["headers"])
        exchange = Exchange(scope, receive, headers, time.perf_counter(), front.authorizes(headers))
        request_id = front.request_id(headers)
        try:
            self._check(exchange)
            with scope["state"][Interrupter.KEY]:
                reply = await self._handler(exchange)
        except ClientDisconnect as error:
            drop_frames(error)
            reply, exchange.error = Reply(b"", status=CLIENT_LEFT), _CLIENT_LEFT_KIND
        except Exception as error:
            reply, exchange.error = _failed(error, self._errors, exchange.body)
        exchange.body = b""
        sent = [
            (b"content-type", reply.content_type),
            (b"x-request-id", request_id),
            (b"x-typesafe-request-id", request_id),
            *reply.headers,
        ]
        if reply.rest is None:
            sent.append((b"content-length", b"%d" % len(reply.body)))
        await send({"type": "http.response.start", "status": reply.status, "headers": sent})
        await send({"type": "http.response.body", "body": reply.body, "more_body": reply.rest is not None})
        if reply.rest is not None:
            reply.status, exchange.error = await _stream(reply.rest, scope["state"][Interrupter.KEY], send)
        front.replies[self._route, reply.status] += 1
        if front.log:
            client, seconds = (scope.get("client") or "-")[0], time.perf_counter() - exchange.arrived
            request = f"{request_id.decode()} {client} {scope['method']} {self._route}"
            front.log.add(request, reply.status, seconds, exchange.model, exchange.error)

    def _check(self, exchange: Exchange) -> None:
        if self._guarded and not exchange.authorized:
            problem = "the API key is missing or wrong; send it as Authorization: Bearer KEY"
            raise Refusal(401, problem, "invalid_api_key", [(b"www-authenticate", b"Bearer")])
        if self._methods and exchange.scope["method"] not in self._methods:
            allowed = [(b"allow", ", ".join(self._methods).encode())]
            raise Refusal(405, f"{self._route} takes {self._methods[0]}", headers=allowed)


async def _stream(events: AsyncGenerator[bytes, None], interrupter: Interrupter, send: Send) -> tuple[int, str]:
    """Returns the status and the kind of error to log. The client has had 200, so a failure is its last event."""
    status, kind, last = 200, "", b""
    try:
        async with aclosing(events):
            with interrupter:
                async for data in events:
                    if data:
                        await send({"type": "http.response.body", "body": data, "more_body": True})
    except ClientDisconnect as error:
        drop_frames(error)
        status, kind = CLIENT_LEFT, _CLIENT_LEFT_KIND
    except Exception as error:
        reply, _ = describe(error)
        status, kind, last = reply.error.status, reply.error.kind, as_events([reply])
    await send({"type": "http.response.body", "body": last})
    return status, kind


def as_events(values: Iterable[object]) -> bytes:
    return b"".join([b"data: %b\n\n" % encode(value) for value in values])


def _as_named_events(values: Iterable[Any]) -> bytes:
    return b"".join([b"event: %b\ndata: %b\n\n" % (value["type"].encode(), encode(value)) for value in values])


class Framing(NamedTuple):
    """How a protocol writes its events, and what follows the last one."""

    write: Callable[[Iterable[Any]], bytes]
    ending: bytes


DATA_EVENTS = Framing(as_events, b"data: [DONE]\n\n")
NAMED_EVENTS = Framing(_as_named_events, b"")


def error_reply(error: Exception) -> Reply:
    return _failed(error, OWN_ERRORS, b"")[0]


def _failed(error: Exception, style: ErrorStyle, body: bytes) -> tuple[Reply, str]:
    """Return an error's reply and its kind."""
    reply, headers = describe(error)
    status, content = style.write(error, reply, body)
    return Reply(encode(content), headers, status=status), reply.error.kind
