"""The page at `/`. Its files are served as they are, and may load nothing from elsewhere."""

from importlib.resources import files

from adjudge.server.exchange import Exchange, Handler, Reply

_FILES = {
    "/": ("index.html", b"text/html"),
    "/playground.css": ("playground.css", b"text/css"),
    "/playground.js": ("playground.js", b"text/javascript"),
    "/reply.js": ("reply.js", b"text/javascript"),
    "/request.js": ("request.js", b"text/javascript"),
}
_POLICY = b"default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
_HEADERS = [
    (b"content-security-policy", _POLICY),
    (b"x-content-type-options", b"nosniff"),
    (b"cache-control", b"no-cache"),
]


def handlers() -> dict[str, Handler]:
    """Return the handler of each of the playground's paths."""
    return {path: _serving(name, kind) for path, (name, kind) in _FILES.items()}


def _serving(name: str, kind: bytes) -> Handler:
    content = (files(__name__) / name).read_bytes()

    async def serve(_: Exchange) -> Reply:
        return Reply(content, _HEADERS, kind + b"; charset=utf-8")

    return serve
