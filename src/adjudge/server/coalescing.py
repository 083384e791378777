"""Running one function for many requests at a time on an event loop."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar, TypeVarTuple

Arguments = TypeVarTuple("Arguments")
T = TypeVar("T")


class Coalesced(Generic[*Arguments, T]):
    """The calls of one turn of the loop run back to back, which keeps the function's code in the processor's caches.

    A heavy call goes to a thread instead, so that it holds up nobody. For a light one the hop would cost too much.
    """

    def __init__(self, function: Callable[[*Arguments], T]) -> None:
        self._function = function
        self._calls: list[tuple[asyncio.Future[T], tuple[*Arguments]]] = []

    def __call__(self, heavy: bool, *arguments: *Arguments) -> Awaitable[T]:
        loop = asyncio.get_running_loop()
        if heavy:
            return loop.run_in_executor(None, self._function, *arguments)
        if not self._calls:
            loop.call_soon(self._run)
        waiter = loop.create_future()
        self._calls.append((waiter, arguments))
        return waiter

    def _run(self) -> None:
        calls, self._calls = self._calls, []
        for waiter, arguments in calls:
            if not waiter.cancelled():
                try:
                    waiter.set_result(self._function(*arguments))
                except Exception as error:
                    waiter.set_exception(error)
