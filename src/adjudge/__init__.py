"""A fast engine for System One decision models and language models: calibrated answers to typed questions, and text.

The names listed here are the public API. Every submodule is private.
"""

from typing import TYPE_CHECKING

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

if TYPE_CHECKING:
    from adjudge.api import DecisionModel, Model, load
else:

    def __getattr__(name: str) -> object:
        """Import the engine and the models on first use, so that `import adjudge` does not grow with them."""
        if name not in ("DecisionModel", "Model", "load"):
            raise AttributeError(f"module 'adjudge' has no attribute {name!r}")
        from adjudge import api

        globals()[name] = getattr(api, name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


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
