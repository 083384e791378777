"""The handler of every route that runs a model: body -> call -> results -> reply."""

import time
from collections.abc import Callable

from adjudge.server.body import decompress, parse_body, receive_body
from adjudge.server.coalescing import Coalesced
from adjudge.server.dispatcher import Dispatcher, Outcome
from adjudge.server.exchange import EVENTS, Exchange, Reply, encode
from adjudge.server.generating import Generating
from adjudge.server.metrics import Metrics
from adjudge.server.protocols.call import Context, DecisionCall, Events
from adjudge.server.protocols.text import TextCall

Translate = Callable[[object, Context], DecisionCall | TextCall]

# Past either of these, a call would hold up the event loop for more than a few milliseconds.
_HEAVY_BYTES = 8192
_HEAVY_QUESTIONS = 32


class Answering:
    def __init__(self, translate: Translate, context: Context, dispatcher: Dispatcher, metrics: Metrics) -> None:
        self._translate, self._context, self._dispatcher, self._metrics = translate, context, dispatcher, metrics
        self._decompressing, self._reading, self._replying = (
            Coalesced(decompress),
            Coalesced(self._read),
            Coalesced(_reply),
        )
        self._generating = Generating(dispatcher, metrics)

    async def __call__(self, exchange: Exchange) -> Reply:
        limits = self._context.limits
        body = await receive_body(exchange.receive, exchange.headers, limits)
        self._dispatcher.check_room()  # before any work: under overload a refusal has to be cheap
        encoding = exchange.headers.get(b"content-encoding")
        if encoding:
            body = await self._decompressing(len(body) > _HEAVY_BYTES, body, encoding, limits)
        call = await self._reading(len(body) > _HEAVY_BYTES, body)
        if isinstance(call, TextCall):
            return await self._generating(call, exchange.arrived)
        heavy = len(body) > _HEAVY_BYTES or call.questions > _HEAVY_QUESTIONS
        outcome = await self._dispatcher.run(call.items, heavy, whole=not call.partial)
        seconds = time.perf_counter() - exchange.arrived
        self._metrics.count_answers(outcome, seconds)
        return await self._replying(heavy, call, outcome, seconds)

    def _read(self, body: bytes) -> DecisionCall | TextCall:
        return self._translate(parse_body(body, self._context.limits), self._context)


def _reply(call: DecisionCall, outcome: Outcome, seconds: float) -> Reply:
    inference, queue = 1000 * outcome.inference_seconds, 1000 * outcome.queue_seconds
    headers = [
        (b"server-timing", b"inference;dur=%.2f, queue;dur=%.2f, total;dur=%.2f" % (inference, queue, 1000 * seconds)),
        (b"x-inference-time-ms", b"%.2f" % inference),
    ]
    content = call.render(outcome.results, seconds)
    if isinstance(content, Events):
        return Reply(content.framing.write(content.events) + content.framing.ending, headers, EVENTS)
    return Reply(encode(content), headers)
