"""The two ways to the tools: standard input and output, and a route of the server."""

import asyncio
import logging

from mcp.server.stdio import stdio_server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.server.transport_security import TransportSecuritySettings
from starlette.types import Message

from adjudge.server.body import decompress, receive_body
from adjudge.server.config import ServerConfig
from adjudge.server.exchange import Exchange, Reply
from adjudge.server.mcp.tools import EXCHANGE_KEY, create_server
from adjudge.server.service import Service

_BODY_HEADERS = (b"content-length", b"content-encoding", b"transfer-encoding")


async def serve_stdio(service: Service) -> None:
    """Returns when the input ends."""
    server = create_server(service)
    async with stdio_server() as (incoming, outgoing):
        await server.run(incoming, outgoing, server.create_initialization_options())


class McpRoute:
    """Streamable HTTP without sessions or streams, so that any replica behind a balancer can answer any request."""

    def __init__(self, service: Service, config: ServerConfig) -> None:
        self._server, self._limits = create_server(service), config.limits
        # The protocol demands the check of a page's origin. The host is whatever name leads to this server.
        self._security = TransportSecuritySettings(
            validate_host=False,
            validate_origin="*" not in config.cors_origins,
            allowed_origins=list(config.cors_origins),
        )
        logging.getLogger("mcp").setLevel(logging.ERROR)  # its warnings quote requests

    async def __call__(self, exchange: Exchange) -> Reply:
        body = await receive_body(exchange.receive, exchange.headers, self._limits)
        encoding = exchange.headers.get(b"content-encoding")
        if encoding:
            body = await asyncio.to_thread(decompress, body, encoding, self._limits)
        incoming: asyncio.Queue[Message] = asyncio.Queue()
        incoming.put_nowait({"type": "http.request", "body": body})
        sent: list[Message] = []

        async def send(message: Message) -> None:
            sent.append(message)

        headers = [header for header in exchange.scope["headers"] if header[0] not in _BODY_HEADERS]
        # With a manager of its own, a request that is interrupted takes its tasks with it.
        manager = StreamableHTTPSessionManager(
            self._server,
            json_response=True,
            stateless=True,
            security_settings=self._security,
            max_request_body_size=self._limits.max_body_bytes,
        )
        async with manager.run():
            scope = {**exchange.scope, "headers": headers, EXCHANGE_KEY: exchange}
            await manager.handle_request(scope, incoming.get, send)
        start, *parts = sent
        if start["status"] >= 400:
            exchange.error = "invalid_request"
        kind = dict(start["headers"]).get(b"content-type", b"text/plain")
        return Reply(b"".join(part.get("body", b"") for part in parts), content_type=kind, status=start["status"])
