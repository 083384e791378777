"""The Model Context Protocol, on its official SDK. This file does not import that."""

from importlib import metadata

from adjudge.errors import AdjudgeError


def require_sdk() -> None:
    """Call it before a model is loaded, which can take minutes."""
    try:
        major = metadata.version("mcp").partition(".")[0]
    except metadata.PackageNotFoundError:
        major = None
    if major != "2":
        raise AdjudgeError("MCP needs adjudge's extra `mcp`; install it with that extra")
