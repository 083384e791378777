"""The routes under any ASGI server, which lacks what `Connection` gives them under `adjudge serve`."""

import asyncio
from collections.abc import Callable
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from adjudge.server.access_log import AccessLog
from adjudge.server.exchange import Interrupter
from adjudge.server.failures import slow_upload


class Hosted:
    """Uses only ASGI's own messages. Headers, pipelining, writes and draining are for the host to bound."""

    def __init__(self, routes: ASGIApp, upload_timeout: float, log: AccessLog | None) -> None:
        self._routes, self._upload_timeout, self._log = routes, upload_timeout, log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._live(receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            request = _Request(receive, send, self._upload_timeout)
            state = {**scope.get("state", {}), Interrupter.KEY: request.interrupter}
            try:
                await self._routes({**scope, "state": state}, request.receive, request.send)
            finally:
                request.stop_watching()

    async def _live(self, receive: Receive, send: Send) -> None:
        while (await receive())["type"] == "lifespan.startup":
            await send({"type": "lifespan.startup.complete"})
        if self._log:
            self._log.flush()
        await send({"type": "lifespan.shutdown.complete"})


class _Request:
    """Interrupts a request whose body comes too slowly, or whose client leaves once it has come."""

    def __init__(self, receive: Receive, send: Send, upload_timeout: float) -> None:
        self.interrupter = Interrupter()
        self._receive, self._send, self._upload_timeout = receive, send, upload_timeout
        self._loop = asyncio.get_running_loop()
        self._stop: Callable[[], Any] | None = None  # cancels the upload's timer, or later the wait for a disconnect

    async def receive(self) -> Message:
        if not self._stop:
            self._stop = self._loop.call_later(self._upload_timeout, self._time_out).cancel
        message = await self._receive()
        if not message.get("more_body"):
            self.stop_watching()
            self._stop = self._loop.create_task(self._await_disconnect()).cancel
        return message

    async def send(self, message: Message) -> None:
        try:
            await self._send(message)
        except OSError:  # how ASGI 2.4 says that the client has left
            self._loop.call_soon(self.interrupter.interrupt, ClientDisconnect())

    def stop_watching(self) -> None:
        if self._stop:
            self._stop()

    def _time_out(self) -> None:
        self.interrupter.interrupt(slow_upload(self._upload_timeout))

    async def _await_disconnect(self) -> None:
        if (await self._receive())["type"] == "http.disconnect":
            self.interrupter.interrupt(ClientDisconnect())
