"""The handler of every route that runs a model: body -> call -> results -> reply."""

import time
from collections.abc import Callable

from adjudge.server.body import decompress, parse_body, receive_body
from adjudge.server.coalescing import Coalesced
from adjudge.server.dispatcher import Dispatcher, Outcome
from adjudge.server.exchange import EVENTS, Exchange, Reply, encode
from adjudge.server.failures import Headers
from adjudge.server.generating import Generating
from adjudge.server.metrics import Metrics
from adjudge.server.protocols.call import Context, DecisionCall, Events
from adjudge.server.protocols.encoder_call import EncoderCall
from adjudge.server.protocols.text import TextCall

AnyCall = DecisionCall | EncoderCall | TextCall
Translate = Callable[[object, Context], AnyCall]

# Past any of these, a call would hold up the event loop for more than a few milliseconds.
_HEAVY_BYTES = 8192
_HEAVY_QUESTIONS = 32
_HEAVY_TEXTS = 16


class Answering:
    def __init__(self, translate: Translate, context: Context, dispatcher: Dispatcher, metrics: Metrics) -> None:
        self._translate, self._context, self._dispatcher, self._metrics = translate, context, dispatcher, metrics
        self._decompressing, self._reading, self._replying = (
            Coalesced(decompress),
            Coalesced(self._read),
            Coalesced(_reply),
        )
        self._replying_to_texts = Coalesced(_reply_to_texts)
        self._generating = Generating(dispatcher, metrics)

    async def __call__(self, exchange: Exchange) -> Reply:
        limits = self._context.limits
        body = exchange.body = await receive_body(exchange.receive, exchange.headers, limits)
        self._dispatcher.check_room()  # before any work: under overload a refusal has to be cheap
        encoding = exchange.headers.get(b"content-encoding")
        if encoding:
            body = await self._decompressing(len(body) > _HEAVY_BYTES, body, encoding, limits)
        call = await self._reading(len(body) > _HEAVY_BYTES, body)
        if isinstance(call, TextCall):
            exchange.model = call.generator.name
            return await self._generating(call, exchange.arrived)
        if isinstance(call, EncoderCall):
            exchange.model = call.task.name
            return await self._run_texts(call, len(body), exchange.arrived)
        exchange.model = next((item[0].name for item in call.items if isinstance(item, tuple)), "")
        heavy = len(body) > _HEAVY_BYTES or call.questions > _HEAVY_QUESTIONS
        outcome = await self._dispatcher.run(call.items, heavy, whole=not call.partial)
        seconds = time.perf_counter() - exchange.arrived
        self._metrics.count_answers(outcome, seconds)
        return await self._replying(heavy, call, outcome, seconds)

    async def _run_texts(self, call: EncoderCall, size: int, arrived: float) -> Reply:
        count = len(call.request.texts)
        heavy = size > _HEAVY_BYTES or count > _HEAVY_TEXTS
        outcome = await self._dispatcher.run([(call.task, call.request)], heavy, whole=True, places=count)
        seconds = time.perf_counter() - arrived
        self._metrics.count_texts(call.kind, count, outcome, seconds)
        return await self._replying_to_texts(heavy, call, outcome, seconds)

    def _read(self, body: bytes) -> AnyCall:
        return self._translate(parse_body(body, self._context.limits), self._context)


def _timing(outcome: Outcome, seconds: float) -> Headers:
    inference, queue = 1000 * outcome.inference_seconds, 1000 * outcome.queue_seconds
    return [
        (b"server-timing", b"inference;dur=%.2f, queue;dur=%.2f, total;dur=%.2f" % (inference, queue, 1000 * seconds)),
        (b"x-inference-time-ms", b"%.2f" % inference),
    ]


def _reply_to_texts(call: EncoderCall, outcome: Outcome, seconds: float) -> Reply:
    """TEI's replies are bare arrays, so only a header can tell of a cut."""
    [result] = outcome.results
    counts = [(b"x-compute-tokens", b"%d" % result.tokens), (b"x-dropped-tokens", b"%d" % result.dropped_tokens)]
    return Reply(encode(call.render(result)), _timing(outcome, seconds) + counts)


def _reply(call: DecisionCall, outcome: Outcome, seconds: float) -> Reply:
    headers = _timing(outcome, seconds)
    content = call.render(outcome.results, seconds)
    if isinstance(content, Events):
        return Reply(content.framing.write(content.events) + content.framing.ending, headers, EVENTS)
    return Reply(encode(content), headers)
