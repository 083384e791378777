"""What stands behind the routes: the models of this process, or replicas of them elsewhere."""

from collections import Counter
from typing import Protocol

from starlette.datastructures import QueryParams

from adjudge.server.answering import Answering, Translate
from adjudge.server.config import ServerConfig
from adjudge.server.dispatcher import Dispatcher
from adjudge.server.exchange import Exchange, Handler, Reply, encode
from adjudge.server.metrics import Metrics
from adjudge.server.protocols import tei_model
from adjudge.server.protocols.call import Context
from adjudge.server.registry import Registry
from adjudge.server.status import Status


class Service(Protocol):
    summary: str  # what is served, and on what
    replies: Counter[tuple[str, int]]  # by route and status; the routes count, and `metrics` reports

    def hold(self, places: int) -> None:
        """Count that many more requests, or fewer, towards `--queue-cap`."""

    def answering(self, translate: Translate) -> Handler: ...
    async def health(self, exchange: Exchange, /) -> Reply: ...
    async def ready(self, exchange: Exchange, /) -> Reply: ...
    async def metrics(self, exchange: Exchange, /) -> Reply: ...
    async def models(self, exchange: Exchange, /) -> Reply: ...
    async def model(self, exchange: Exchange, /) -> Reply: ...
    async def info(self, exchange: Exchange, /) -> Reply: ...


class LocalService(Status):
    def __init__(self, registry: Registry, config: ServerConfig) -> None:
        dispatcher = Dispatcher(config.limits.queue_cap, config.limits.max_call_tokens)
        self.counts = Metrics(config.metrics_prefix, registry.checkpoints, dispatcher)
        super().__init__(registry, dispatcher, self.counts)
        self.summary = f"{', '.join(registry.models)} on {registry.first.decider.executor.device}"
        self.replies = self.counts.replies
        self._context = Context(registry, config.limits, config.sampling, config.system)

    def hold(self, places: int) -> None:
        self._dispatcher.admitted += places

    def answering(self, translate: Translate) -> Handler:
        return Answering(translate, self._context, self._dispatcher, self.counts)

    async def info(self, exchange: Exchange) -> Reply:
        name = QueryParams(exchange.scope["query_string"]).get("model")
        return Reply(encode(tei_model.info(name, self._registry, self._context.limits)))
