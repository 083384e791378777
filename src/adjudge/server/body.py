"""From an upload to JSON values, in bounded memory. Any content type will do: curl sends a wrong one."""

import gzip
import io
import sys
import zlib
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.types import Receive

from adjudge.decisions.content import nests_deeper
from adjudge.decisions.strict_json import parse_json
from adjudge.errors import RequestError, first_line, quote
from adjudge.server.config import Limits
from adjudge.server.failures import Refusal

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_READERS: dict[bytes, Any] = {b"zstd": zstd.open, b"gzip": gzip.open, b"x-gzip": gzip.open}


async def receive_body(receive: Receive, headers: dict[bytes, bytes], limits: Limits) -> bytes:
    """The bytes as they were sent."""
    if headers.get(b"content-type", b"").lower().startswith(b"multipart/"):
        raise Refusal(415, "this server reads text only, not files or images; send the request as a JSON body")
    if int(headers.get(b"content-length", 0)) > limits.max_body_bytes:
        raise _too_large("the body", limits)
    body = bytearray()
    while (message := await receive())["type"] == "http.request":
        body += message.get("body", b"")
        if len(body) > limits.max_body_bytes:
            raise _too_large("the body", limits)
        if not message.get("more_body"):
            return bytes(body)
    raise ClientDisconnect


def decompress(body: bytes, encoding: bytes, limits: Limits) -> bytes:
    """Never expands more than a byte past the limit."""
    encoding = encoding.lower()
    if encoding == b"identity":
        return body
    name = encoding.decode("latin-1")
    if encoding not in _READERS:
        problem = f"the content encoding {quote(name)} is unknown; use zstd, gzip or none"
        raise Refusal(415, problem, headers=[(b"accept-encoding", b"zstd, gzip")])
    try:
        with _READERS[encoding](io.BytesIO(body)) as reader:
            expanded: bytes = reader.read(limits.max_body_bytes + 1)
    except (zstd.ZstdError, zlib.error, OSError, EOFError) as error:
        raise RequestError(f"the body is not valid {name}: {first_line(error)}") from None
    if len(expanded) > limits.max_body_bytes:
        raise _too_large("the decompressed body", limits)
    return expanded


def parse_body(body: bytes, limits: Limits) -> Any:
    if not body:
        raise RequestError("the body is empty; send the request as JSON")
    content = parse_json(body)
    if body.count(b"{") + body.count(b"[") > limits.max_depth and nests_deeper(content, limits.max_depth):
        raise RequestError(f"the JSON is nested more than {limits.max_depth} levels deep (--max-depth)")
    return content


def _too_large(what: str, limits: Limits) -> Refusal:
    return Refusal(413, f"{what} has more than {limits.max_body_bytes:,} bytes (--max-body-bytes)")
