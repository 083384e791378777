"""The service behind the routes of `serve --ray`: each request goes to the replica that Ray Serve picks."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import suppress
from functools import partial
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector
from ray.exceptions import RayError, RayTaskError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from adjudge.cluster.replica import Forwarded, ReplicaRoute
from adjudge.errors import AdjudgeError, OverloadedError
from adjudge.server.answering import Translate
from adjudge.server.body import receive_body
from adjudge.server.config import ServerConfig
from adjudge.server.exchange import Exchange, Handler, Reply, encode
from adjudge.server.failures import device_lost
from adjudge.server.metrics import CONTENT_TYPE, replies_family
from adjudge.server.status import Health
from adjudge.version import __version__

_STATUS_SECONDS = 5  # for replicas to answer `/ready` or `/metrics`; Prometheus waits 10
_HEALTH_SECONDS = 0.5  # for replicas to answer `/health`, and between asking them. Kubernetes waits 1 by default


class Forwarding:
    def __init__(self, handle: DeploymentHandle, replicas: int, config: ServerConfig) -> None:
        self._handle, self._answer = handle, handle.options(method_name="answer", stream=True)
        self._config, self._capacity, self._forwarded = config, replicas * config.limits.queue_cap, 0
        self._health: Reply = next(self._answer.remote(Forwarded("health")))
        self._lost, self._asked = False, 0.0
        self._process = ProcessCollector(config.metrics_prefix, registry=None)
        self.summary = f"{handle.summary.remote().result()} through Ray"
        self.replies: Counter[tuple[str, int]] = Counter()

    def hold(self, places: int) -> None:
        self._forwarded += places

    def answering(self, translate: Translate) -> Handler:
        return partial(self._post, translate)

    async def health(self, exchange: Exchange) -> Reply:
        """Ray replaces replicas, so this fails only from when all have lost their devices until a sound one answers."""
        if time.monotonic() - self._asked > _HEALTH_SECONDS:  # it needs no key, and must not let anyone flood them
            self._asked = time.monotonic()
            reports = [each for each in await self._ask_all("is_lost", _HEALTH_SECONDS) if isinstance(each, bool)]
            if reports:
                self._lost = all(reports)
        if self._lost:
            raise device_lost()
        return self._health if exchange.authorized else Reply(encode(Health("ok", __version__)))

    async def ready(self, _: Exchange) -> Reply:
        with suppress(TimeoutError):
            async with asyncio.timeout(_STATUS_SECONDS):
                return await self._forward(Forwarded("ready"))
        raise OverloadedError("no replica answers")

    async def metrics(self, _: Exchange) -> Reply:
        """A replica that has died is left out."""
        families = [replies_family(self._config.metrics_prefix, self.replies), *self._process.collect()]
        reports = await self._ask_all("metrics", _STATUS_SECONDS)
        families += [family for report in reports if isinstance(report, list) for family in report]
        registry = CollectorRegistry()
        registry.register(_Merged(families))
        return Reply(generate_latest(registry), content_type=CONTENT_TYPE)

    async def models(self, _: Exchange) -> Reply:
        return await self._forward(Forwarded("models"))

    async def model(self, exchange: Exchange) -> Reply:
        return await self._forward(Forwarded("model", exchange.scope["path_params"]))

    async def info(self, exchange: Exchange) -> Reply:
        return await self._forward(Forwarded("info", query_string=exchange.scope["query_string"]))

    async def _ask_all(self, method: str, seconds: float) -> list[Any]:
        """Return each replica's result or error, or nothing if they take longer."""
        with suppress(TimeoutError, RayServeException):
            async with asyncio.timeout(seconds):
                return list(await self._handle.broadcast(method).results_async(return_exceptions=True))
        return []

    async def _post(self, route: ReplicaRoute, exchange: Exchange) -> Reply:
        body = exchange.body = await receive_body(exchange.receive, exchange.headers, self._config.limits)
        headers = {b"content-encoding": exchange.headers.get(b"content-encoding", b"")}
        reply = await self._forward(Forwarded(route, {}, headers, body))
        exchange.model = reply.model
        return reply

    async def _forward(self, request: Forwarded) -> Reply:
        self._check_room()
        parts = self._parts(request)
        reply: Reply = await anext(parts)
        if reply.rest is None:
            await parts.aclose()
        else:
            reply.rest = parts
        return reply

    async def _parts(self, request: Forwarded) -> AsyncGenerator[Any, None]:
        """What `Replica.answer` yields. Leaving before its end drops the replica's work."""
        response, ended = self._answer.remote(request), False
        self._forwarded += 1
        try:
            async for part in response:
                ended = not isinstance(part, bytes) and getattr(part, "rest", None) is None
                if isinstance(part, AdjudgeError):
                    raise part
                yield part
            ended = True
        except RayTaskError:
            raise  # a fault of ours, whose traceback belongs in the log
        except (RayError, RayServeException) as error:
            raise OverloadedError("the replica that had this request stopped") from error
        finally:
            self._forwarded -= 1
            if not ended:
                response.cancel()

    def _check_room(self) -> None:
        if self._forwarded >= self._capacity:
            cap = self._config.limits.queue_cap
            raise OverloadedError(f"{self._forwarded:,} requests are waiting, and --queue-cap is {cap:,} a replica")


class _Merged(Collector):
    """Prometheus wants each name once."""

    def __init__(self, families: list[Metric]) -> None:
        self._by_name: dict[str, Metric] = {}
        for family in families:
            first = self._by_name.setdefault(family.name, family)
            if first is not family:
                first.samples += family.samples

    def collect(self) -> list[Metric]:
        return list(self._by_name.values())
