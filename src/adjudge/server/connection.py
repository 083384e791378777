"""What uvicorn's httptools protocol lacks: bounds on a client, and telling a request that its client has left.

uvicorn has no public interface for these, so this is the one file that uses its private parts. pyproject.toml caps its
version, and `check_uvicorn` refuses to start on one that lacks them.
"""

import asyncio
import math
from http import HTTPStatus
from itertools import chain
from typing import Any

import httptools
import uvicorn
from starlette.requests import ClientDisconnect

from adjudge.errors import AdjudgeError
from adjudge.server.clients import Clients
from adjudge.server.exchange import Interrupter, error_reply
from adjudge.server.failures import Refusal, slow_upload


def _unsupported(part: object) -> AdjudgeError:
    return AdjudgeError(
        f"the server cannot run on uvicorn {uvicorn.__version__} ({part}); reinstall adjudge for one that it supports"
    )


try:
    from uvicorn.protocols.http.flow_control import FlowControl
    from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle
except ImportError as error:
    raise _unsupported(error) from error

MAX_HEADER_BYTES = 65_536
# A parsed request takes a hundred times its bytes, so this much is parsed before looking whether one has to wait.
_PIECE_BYTES = 4096
_PLACE_BYTES = 2**20  # an unsent reply counts as one request for each of these, which is what a body may hold

_USED = {
    HttpToolsProtocol: (
        *("app_state", "cycle", "flow", "headers", "loop", "parser", "pipeline", "transport", "shutdown"),
        *("on_headers_complete", "on_body", "on_message_complete", "on_response_complete"),
        "_unset_keepalive_if_required",
    ),
    RequestResponseCycle: ("disconnected", "keep_alive", "more_body", "response_started", "response_complete"),
    FlowControl: ("resume_reading",),
}


def check_uvicorn() -> None:
    """Without this, an override or an assignment whose name uvicorn has changed would do nothing, in silence."""
    for owner, names in _USED.items():
        assigned = owner.__dict__["__init__"].__code__.co_names
        for name in names:
            if name not in assigned and not hasattr(owner, name):
                raise _unsupported(f"its {owner.__name__} has no {name}")


class Connection(HttpToolsProtocol):
    """One timer covers every wait for a client: for a head, a body, or the rest of a body that was refused."""

    def __init__(self, *arguments: Any, clients: Clients, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._clients, self._timeout = clients, clients.limits.upload_timeout
        self._timer: asyncio.TimerHandle | None = None
        self._header_bytes = 0  # since a head or a piece of body last ended, so trailers count too
        self._interrupter = Interrupter()
        self.app_state = {Interrupter.KEY: self._interrupter}
        self._unparsed = b""  # what came after a request that waits for its turn
        self._answering: RequestResponseCycle | None = None  # the request that those in the pipeline wait for
        self._places = 0  # under `--queue-cap`, for the reply that is unsent
        self._unsent, self._unsent_since = 0, 0.0  # bytes, and when a sweep first found that many

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._clients.add(self)
        self._set_timer(True)

    def connection_lost(self, exc: Exception | None) -> None:
        self._set_timer(False)
        self._clients.remove(self)
        self._hold(0)
        self.interrupt(ClientDisconnect())
        if self._answering:
            self._answering.disconnected = True  # uvicorn tells only the last request of a pipeline
        super().connection_lost(exc)
        self.pipeline.clear()
        self._unparsed = b""

    def pause_writing(self) -> None:
        super().pause_writing()
        self._hold(math.ceil(self.transport.get_write_buffer_size() / _PLACE_BYTES))

    def resume_writing(self) -> None:
        super().resume_writing()
        self._hold(0)
        self._unsent = 0

    def shutdown(self) -> None:
        self._clients.drain()
        super().shutdown()

    def stalled_seconds(self, now: float) -> float:
        """How long the client has taken none of the bytes that wait for it."""
        unsent = self.transport.get_write_buffer_size()
        if not unsent or unsent != self._unsent:
            self._unsent, self._unsent_since = unsent, now
        return now - self._unsent_since

    def interrupt(self, error: Exception) -> None:
        self._interrupter.interrupt(error)

    def drop(self) -> None:
        """Close without sending what is left."""
        self.transport.abort()

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        self._read(self._unparsed + data)

    def on_headers_complete(self) -> None:
        received, self._header_bytes = self._header_bytes, 0  # which may include some of the body
        if received > MAX_HEADER_BYTES and sum(map(len, chain([self.url], *self.headers))) > MAX_HEADER_BYTES:
            refusal = _headers_too_large()
            self._refuse(refusal)
            raise refusal  # stops the parser
        if not self.parser.should_upgrade():
            previous = self.cycle
            super().on_headers_complete()
            if len(self.pipeline) == 1:
                self._answering = previous

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def on_response_complete(self) -> None:
        self._answering = self.pipeline[-1][0] if self.pipeline else None
        super().on_response_complete()
        if self._answering and not self.transport.is_closing():
            self.transport.resume_reading()
            self._read(self._unparsed)

    def _read(self, data: bytes) -> None:
        """Once a request waits behind another, the rest stays unparsed and the socket unread until its turn."""
        start = 0
        while start < len(data) and not self.pipeline and not self.transport.is_closing():
            piece = data[start : start + _PIECE_BYTES]
            start += _PIECE_BYTES
            self._header_bytes += len(piece)
            self._parse(piece)
            if self._header_bytes > MAX_HEADER_BYTES:
                self._refuse(_headers_too_large())
        self._unparsed = data[start:]
        self._watch_client()
        if self.pipeline and not self.transport.is_closing():
            # uvicorn ends a pause of its own at every request and reply, so this one is hidden from it.
            self.flow.resume_reading()
            self.transport.pause_reading()

    def _hold(self, places: int) -> None:
        self._clients.hold(places - self._places)
        self._places = places

    def _parse(self, data: bytes) -> None:
        """The parser drops the body after an offer to switch protocols, which Java's client makes by default.

        So such a request is parsed again without the offer.
        """
        while True:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as offer:
                method = self.parser.get_method()
                if method == b"CONNECT":
                    break
                headers = b"".join(b"%b: %b\r\n" % header for header in self.headers if header[0] != b"upgrade")
                data = b"%b %b HTTP/1.1\r\n%b\r\n%b" % (method, self.url, headers, data[offer.args[0] :])
                self.parser = httptools.HttpRequestParser(self)
            except httptools.HttpParserError:
                break
        self._refuse(Refusal(400, "the request is not valid HTTP/1.1"))

    def _watch_client(self) -> None:
        awaited = not self.pipeline and (self.cycle is None or self.cycle.response_complete or self.cycle.more_body)
        self._set_timer(awaited)
        if not awaited and not self.pipeline:
            self.flow.resume_reading()  # a large body pauses it, and a paused socket does not report its closing

    def _set_timer(self, running: bool) -> None:
        if running and not self._timer:
            self._timer = self.loop.call_later(self._timeout, self._time_out)
        elif self._timer and not running:
            self._timer.cancel()
            self._timer = None

    def _time_out(self) -> None:
        if self.cycle is None or self.cycle.response_started:
            self.transport.close()
        else:
            self.cycle.keep_alive = False
            self.interrupt(slow_upload(self._timeout))

    def _refuse(self, refusal: Refusal) -> None:
        if not self.transport.is_closing():
            body = error_reply(refusal).body
            head = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n" % len(body)
            status = b"HTTP/1.1 %d %b\r\n" % (refusal.status, HTTPStatus(refusal.status).phrase.encode())
            self.transport.write(status + head + body)
            self.transport.close()


def _headers_too_large() -> Refusal:
    return Refusal(431, f"the request's headers have more than {MAX_HEADER_BYTES:,} bytes")
