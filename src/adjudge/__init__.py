"""A fast engine for System One decision models and language models: calibrated answers to typed questions, and text.

The names listed here are the public API. Every submodule is private.
"""

from adjudge.api import DecisionModel, Model, load
from adjudge.decisions.results import Answer, Result, TypedResult, Usage
from adjudge.errors import (
    AdjudgeError,
    CheckpointError,
    ClosedError,
    DeviceError,
    DownloadError,
    FileError,
    RequestError,
    SettingError,
    TokenBudgetError,
)
from adjudge.generation.results import Completion, Logprob, ToolCall
from adjudge.version import __version__

__all__ = [
    "AdjudgeError",
    "Answer",
    "CheckpointError",
    "ClosedError",
    "Completion",
    "DecisionModel",
    "DeviceError",
    "DownloadError",
    "FileError",
    "Logprob",
    "Model",
    "RequestError",
    "Result",
    "SettingError",
    "TokenBudgetError",
    "ToolCall",
    "TypedResult",
    "Usage",
    "__version__",
    "load",
]
