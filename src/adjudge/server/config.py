"""What an operator can set about the server itself. The models have their own settings."""

import math
import re
from dataclasses import dataclass, field, fields

from adjudge.decisions.strict_json import MAX_DEPTH
from adjudge.errors import SettingError, quote
from adjudge.generation.sampling import Sampling


@dataclass(frozen=True)
class Limits:
    """Each field is named as its flag is."""

    max_body_bytes: int = 2**20  # after decompression
    max_depth: int = MAX_DEPTH
    max_questions: int = 400
    max_options: int = 255
    max_states: int = 1024
    max_call_tokens: int = 2**20
    queue_cap: int = 1024
    upload_timeout: float = 10.0
    write_timeout: float = 30.0
    drain_timeout: float = 30.0

    def __post_init__(self) -> None:
        for name in (limit.name for limit in fields(self)):
            if not 0 < getattr(self, name) < math.inf:
                raise SettingError(f"--{name.replace('_', '-')} must be above 0, not {getattr(self, name)}")
        if self.max_depth > MAX_DEPTH:
            raise SettingError(f"--max-depth can be at most {MAX_DEPTH}")


@dataclass(frozen=True)
class ServerConfig:
    host: str = "127.0.0.1"
    port: int = 8080
    api_key: str | None = field(default=None, repr=False)
    cors_origins: tuple[str, ...] = ()
    access_log: bool = True
    metrics_prefix: str = "adjudge"
    limits: Limits = field(default_factory=Limits)
    sampling: Sampling = field(default_factory=Sampling)  # for what a request leaves out, like the next
    system: str | None = None
    mcp: bool = False

    def __post_init__(self) -> None:
        if not self.host:
            raise SettingError("--host is empty; use 127.0.0.1 for this machine alone, or 0.0.0.0 for all")
        if not 0 <= self.port <= 65535:
            raise SettingError(f"--port must be from 0 to 65535, not {self.port}")
        # An unset shell variable must not leave the server open.
        if self.api_key is not None and not re.fullmatch(r"[!-~]+", self.api_key):
            raise SettingError("the API key must be printable ASCII without spaces, and not empty")
        for origin in self.cors_origins:
            if not re.fullmatch(r"\*|null|[a-z][a-z0-9+.-]*://[^/\s]+", origin):
                raise SettingError(f"--cors-origin {quote(origin)} must be * or like https://example.com, with no path")
        if not re.fullmatch(r"[a-zA-Z][a-zA-Z0-9_]*", self.metrics_prefix):
            raise SettingError(f"--metrics-prefix {quote(self.metrics_prefix)} must be letters, digits and underscores")
