"""What a user chooses when a model is loaded."""

import os
from dataclasses import dataclass, field, fields

from adjudge.backends import check_names
from adjudge.decisions.questions import Question
from adjudge.decisions.values import as_boolean, plain
from adjudge.engine.batcher import Scheduling
from adjudge.errors import SettingError, quote

DEFAULT_CONTEXT = 4096
DEFAULT_SPECULATE = 11  # with the token before them, the most that the CPU's tiles for few tokens take
DEFAULT_SHORTLIST_SIZE = 16
UNROUNDED = 17  # the most decimals, since a double has no more
LONG_MODES = ("refuse", "windows")

_MAX_THREADS = 1024
_MAX_SPECULATE = 1024


@dataclass(frozen=True)
class Settings:
    device: str = "auto"
    precision: str = "auto"
    threads: int | None = None  # for all replicas together
    replicas: int = 1
    allow_truncation: bool = False
    max_len: int | None = None
    head_max_len: int | None = None
    decimals: int = 4
    literal_text: bool = False
    long: str = "refuse"
    calibration: str | os.PathLike[str] | None = None
    questions: tuple[Question, ...] = ()  # stored questions, in place of the model's own
    max_input_tokens: int | None = None  # of a sequence before any cut
    context: int | None = None  # of a decoder, like the next two
    cache_tokens: int | None = None
    prefix_cache: bool = True
    scheduling: Scheduling = field(default_factory=Scheduling)
    speculate: int = DEFAULT_SPECULATE  # the most tokens that a reply drafts in a step
    draft: str | os.PathLike[str] | None = None  # the source of a draft model
    fallback: str | os.PathLike[str] | None = None  # the source of a model, like the next
    shortlist: str | os.PathLike[str] | None = None
    shortlist_size: int = DEFAULT_SHORTLIST_SIZE
    tournament: bool = False

    def __post_init__(self) -> None:
        for each in fields(self):
            value = getattr(self, each.name)
            value = as_boolean(each.name, value, SettingError) if each.type is bool else plain(value)
            object.__setattr__(self, each.name, value)
        check_names(self.device, self.precision)
        if self.long not in LONG_MODES:
            raise SettingError(f"long must be {' or '.join(LONG_MODES)}, not {quote(self.long)}")
        if not isinstance(self.calibration, str | os.PathLike | None):
            raise SettingError(f"calibration must be the path of a file, not {quote(self.calibration)}")
        for name in "draft", "fallback", "shortlist":
            if not isinstance(getattr(self, name), str | os.PathLike | None):
                raise SettingError(f"{name} must be a path or a repository id, not {quote(getattr(self, name))}")
        if self.shortlist is None and self.shortlist_size != DEFAULT_SHORTLIST_SIZE:
            raise SettingError("--shortlist-size needs --shortlist EMBEDDER")
        for name, least, most in [
            ("threads", 1, _MAX_THREADS),
            ("replicas", 1, _MAX_THREADS),
            ("max_len", 1, 2**24),
            ("head_max_len", 1, 2**24),
            ("max_input_tokens", 1, 2**24),
            ("context", 2, 2**24),
            ("cache_tokens", 2, 2**28),
            ("decimals", 0, UNROUNDED),
            ("speculate", 0, _MAX_SPECULATE),
            ("shortlist_size", 2, 2**16),
        ]:
            value = getattr(self, name)
            if value is None and name not in ("replicas", "decimals", "speculate", "shortlist_size"):
                continue
            if type(value) is not int or not least <= value <= most:
                raise SettingError(f"{name} must be an integer from {least} to {most:,}, not {quote(value)}")
