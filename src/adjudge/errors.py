"""Every failure that adjudge expects. A message is one line that names the cause and, where it can, the fix."""


class AdjudgeError(Exception):
    """The base of all errors that adjudge raises on purpose."""


class RequestError(AdjudgeError, ValueError):
    """A request is malformed."""


class TokenBudgetError(RequestError):
    """A request does not fit the model's token budgets."""

    _state_room: int | None = None  # the tokens left for the state, if the state alone is too long
    _too_many_options = False  # fewer options would fit


class RequestTooLargeError(RequestError):
    """A call asks for more work than a server takes at once."""


class EmptyTextError(RequestError):
    """A text to embed, rerank or classify is empty."""


class WrongModelError(RequestError):
    """A model has no head for what it was asked to do."""


class SettingError(AdjudgeError, ValueError):
    """A flag, a keyword of `load` or an environment variable has a value that cannot be used."""


class CheckpointError(AdjudgeError):
    """A model's files are missing, damaged, or of a kind that adjudge does not run."""


class FileError(AdjudgeError):
    """A table, a calibration or another of the user's files cannot be used as it is."""


class DownloadError(AdjudgeError):
    """A hub did not deliver a model."""


class DeviceError(AdjudgeError):
    """A device is absent, lacks what was asked of it, or failed during a run."""


class OverloadedError(AdjudgeError):
    """The queue is full. The request was not started and can be sent again."""


class ClosedError(AdjudgeError):
    """The model was closed."""


def quote(value: object, limit: int = 60) -> str:
    """Users' text as a message shows it: on one line, with control characters escaped, and short."""
    text = repr(value[: limit + 1] if isinstance(value, str) else value)
    return text if len(text) <= limit + 2 else text[:limit] + "..."


def first_line(error: BaseException) -> str:
    """The gist of another library's error."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def explain_mismatch(error: Exception, root: str = "") -> str:
    """msgspec's words for a value of the wrong shape, with its place first. `root` names the whole value."""
    problem, _, place = str(error).rpartition(" - at ") if " - at `$" in str(error) else (str(error), "", "")
    where = (root + place.strip("`").removeprefix("$")).removeprefix(".")
    return f"{where}{': ' * bool(where)}{problem[0].lower()}{problem[1:200]}"
