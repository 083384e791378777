"""`adjudge mcp`"""

import asyncio
import inspect
import signal
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from adjudge.checkpoint.sources.source import DEFAULT_MODEL
from adjudge.cli.options import ModelFlags, one_model
from adjudge.cli.serve import serve
from adjudge.decisions.stored import read_questions
from adjudge.server.config import Limits, ServerConfig
from adjudge.server.mcp import require_sdk

_FLAGS_OF_SERVE = (
    *("questions", "queue_cap", "max_input_tokens", "max_call_tokens", "max_body_bytes"),
    *("max_depth", "max_questions", "max_options", "max_states"),
)


def mcp(flags: ModelFlags, questions: Path | None, max_input_tokens: int, **limits: Any) -> None:
    """Give an agent a model's decisions as MCP tools, over standard input and output."""
    require_sdk()
    config = ServerConfig(limits=Limits(**limits))
    settings = replace(flags.settings(), max_input_tokens=max_input_tokens)
    if questions is not None:
        settings = replace(settings, questions=read_questions(questions))
    source = one_model(flags.source, flags.model)

    from adjudge.server.mcp.transports import serve_stdio
    from adjudge.server.registry import Registry
    from adjudge.server.service import LocalService

    with closing(Registry([(DEFAULT_MODEL if source is None else source, flags.variant)], (), settings)) as registry:
        service = LocalService(registry, config)
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's own handler would wait for the thread that reads stdin
        print(f"adjudge: serving {service.summary}, over MCP on stdin and stdout", file=sys.stderr, flush=True)
        asyncio.run(serve_stdio(service))


_of_serve = inspect.signature(serve).parameters
mcp.__signature__ = inspect.Signature([_of_serve[name] for name in ("flags", *_FLAGS_OF_SERVE)])  # type: ignore[attr-defined]
