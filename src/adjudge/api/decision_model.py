"""The part of a model that decides, and its life from `load` to `close`."""

import asyncio
import warnings
import weakref
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Callable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import aclosing, closing
from copy import copy
from typing import Any, Literal, Self, TypeVar, overload

from adjudge.decisions.request import parse_request
from adjudge.decisions.results import Result, TypedResult, Value
from adjudge.decisions.values import as_boolean
from adjudge.errors import AdjudgeError, ClosedError
from adjudge.loading.loader import LoadedModel
from adjudge.tasks.decide.bodies import Answered, aanswer_all, afinish, answer_all, aprepare, finish, prepare
from adjudge.tasks.decide.decider import Decider

Body = Mapping[str, Any]
Frame = TypeVar("Frame")
Thresholds = float | Mapping[str, float] | None
AnyIterable = Iterable[Any] | AsyncIterable[Any]


class DecisionModel:
    """Made by `load`. Any number of threads and tasks may call it at once; their questions share batches."""

    def __init__(self, _loaded: LoadedModel) -> None:
        self._open: LoadedModel | None = _loaded
        # A closed model holds nothing else, and still describes itself.
        executor = _loaded.decider.executor
        self._name, self._backend = _loaded.name, executor.backend
        self._device, self._precision = executor.device, _loaded.decider.precision
        self._context = _loaded.generator.context if _loaded.generator else None
        self._close = weakref.finalize(self, _loaded.close)

    @property
    def name(self) -> str:
        return self._name

    @property
    def backend(self) -> str:
        return self._backend

    @property
    def device(self) -> str:
        """The hardware in use, in words."""
        return self._device

    @property
    def precision(self) -> str:
        return self._precision

    @overload
    def decide(
        self,
        state: Any,
        questions: type[Value],
        *,
        allow_truncation: bool | None = None,
        min_confidence: Thresholds = None,
    ) -> TypedResult[Value]: ...
    @overload
    def decide(
        self,
        state: Any,
        questions: Body | None = None,
        *,
        allow_truncation: bool | None = None,
        min_confidence: Thresholds = None,
    ) -> Result: ...
    def decide(
        self,
        state: Any,
        questions: Body | type | None = None,
        *,
        allow_truncation: bool | None = None,
        min_confidence: Thresholds = None,
    ) -> Result:
        """Answer questions (id -> `{"type", "instructions", "criteria"}`) about a state: text, or any JSON value.

        `questions` may be a Pydantic model or a dataclass of Enum, Literal and bool fields, and lists of labels.
        The result's `value` is then an instance of it. Without `questions`, those that the model stores are asked.
        """
        decider = self._decider
        decision = prepare(decider, _body(state, questions, allow_truncation, min_confidence))
        _warn(decision.request.warnings)
        decider.submit(decision)
        return finish(decider, decision)

    @overload
    async def adecide(
        self,
        state: Any,
        questions: type[Value],
        *,
        allow_truncation: bool | None = None,
        min_confidence: Thresholds = None,
    ) -> TypedResult[Value]: ...
    @overload
    async def adecide(
        self,
        state: Any,
        questions: Body | None = None,
        *,
        allow_truncation: bool | None = None,
        min_confidence: Thresholds = None,
    ) -> Result: ...
    async def adecide(
        self,
        state: Any,
        questions: Body | type | None = None,
        *,
        allow_truncation: bool | None = None,
        min_confidence: Thresholds = None,
    ) -> Result:
        """`decide`, without blocking the event loop. Cancelling the task drops the work that has not run."""
        decider = self._decider
        decision = await aprepare(decider, _body(state, questions, allow_truncation, min_confidence))
        _warn(decision.request.warnings)
        decider.submit(decision)
        return await afinish(decider, decision)

    @overload
    def decide_many(
        self, requests: Iterable[Any], questions: type[Value], *, return_errors: Literal[False] = False
    ) -> Iterator[TypedResult[Value]]: ...
    @overload
    def decide_many(
        self, requests: Iterable[Any], questions: type[Value], *, return_errors: bool
    ) -> Iterator[TypedResult[Value] | AdjudgeError]: ...
    @overload
    def decide_many(
        self, requests: Iterable[Any], questions: Body | None = None, *, return_errors: Literal[False] = False
    ) -> Iterator[Result]: ...
    @overload
    def decide_many(
        self, requests: Iterable[Any], questions: Body | None = None, *, return_errors: bool
    ) -> Iterator[Result | AdjudgeError]: ...
    def decide_many(
        self, requests: Iterable[Any], questions: Body | type | None = None, *, return_errors: bool = False
    ) -> Iterator[Result | AdjudgeError]:
        """Answer `{"state", "questions"}` requests in batches, in order, reading only a few batches ahead.

        With `questions`, the items are states, and each is asked those.
        A request that fails raises when its turn comes. With `return_errors`, its error is yielded in its place.
        The source is read in the caller's thread, so one that waits for each answer needs `adecide_many` or `decide`.
        """
        return_errors = as_boolean("return_errors", return_errors)
        with closing(answer_all(self._decider, requests, questions)) as results:
            for answered in results:
                yield _delivered(answered, return_errors)

    @overload
    def adecide_many(
        self, requests: AnyIterable, questions: type[Value], *, return_errors: Literal[False] = False
    ) -> AsyncIterator[TypedResult[Value]]: ...
    @overload
    def adecide_many(
        self, requests: AnyIterable, questions: type[Value], *, return_errors: bool
    ) -> AsyncIterator[TypedResult[Value] | AdjudgeError]: ...
    @overload
    def adecide_many(
        self, requests: AnyIterable, questions: Body | None = None, *, return_errors: Literal[False] = False
    ) -> AsyncIterator[Result]: ...
    @overload
    def adecide_many(
        self, requests: AnyIterable, questions: Body | None = None, *, return_errors: bool
    ) -> AsyncIterator[Result | AdjudgeError]: ...
    async def adecide_many(
        self, requests: AnyIterable, questions: Body | type | None = None, *, return_errors: bool = False
    ) -> AsyncIterator[Result | AdjudgeError]:
        """`decide_many`, for `async for`. An answer comes when it is ready, even while the source waits."""
        return_errors = as_boolean("return_errors", return_errors)
        async with aclosing(aanswer_all(self._decider, requests, questions)) as results:
            async for answered in results:
                yield _delivered(answered, return_errors)

    def decide_frame(
        self,
        frame: Frame,
        questions: Body | type | None = None,
        *,
        text: str | Sequence[str] = (),
        progress: bool | Callable[[int, int], object] = True,
    ) -> Frame:
        """Return a copy of a pandas, polars or pyarrow table, with the columns that `adjudge batch` adds.

        `text` names the column that the model reads, or several. A row that fails has its reason in `error`.
        `progress` is shown on stderr, or given to a function as the rows that are done and all rows.
        """
        from adjudge.tables.frames import decide_frame

        decider = self._decider
        asked = parse_request({"state": "", "questions": questions}, decider.questions)
        _warn(asked.warnings)
        decided: Frame = decide_frame(decider, frame, asked.questions, text, progress)
        return decided

    def close(self) -> None:
        """Stop the model's threads and free its memory. Requests that are still queued fail."""
        self._open = None
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    def __repr__(self) -> str:
        kind = "Model" if self._context else "DecisionModel"
        return f"<adjudge.{kind} {self.name} on {self.device}, {self.precision}>"

    @property
    def _loaded(self) -> LoadedModel:
        loaded = self._open
        if loaded is None:
            raise ClosedError("the model is closed; load it again")
        return loaded

    @property
    def _decider(self) -> Decider:
        return self._loaded.decider


def _body(state: Any, questions: object, allow_truncation: bool | None, min_confidence: object) -> Body:
    controls = {"allow_truncation": allow_truncation, "min_confidence": min_confidence}
    return {"state": state, "questions": questions, **controls}


def _warn(lines: Sequence[str], stacklevel: int = 3) -> None:
    """Warn at the line that called a public method, where Python then shows each warning once."""
    for line in lines:
        warnings.warn(line, stacklevel=stacklevel)


def _delivered(answered: Answered, return_errors: bool) -> Result | AdjudgeError:
    outcome, lines = answered
    _warn(lines, stacklevel=4)
    if isinstance(outcome, AdjudgeError) and not return_errors:
        raise copy(outcome)  # raising the one that the stream's frames hold would make a cycle with the model in it
    return outcome
