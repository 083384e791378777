"""A replica on Ray Serve: the server's own handlers, called through Ray in place of HTTP."""

import sys
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing
from functools import cache
from typing import Any

import msgspec
import ray
from prometheus_client.core import Metric
from ray import serve
from starlette.types import Message

from adjudge.cluster.session import Session
from adjudge.errors import AdjudgeError
from adjudge.server.answering import Translate
from adjudge.server.config import ServerConfig
from adjudge.server.exchange import Exchange, Handler, Reply
from adjudge.server.failures import device_lost
from adjudge.server.registry import Registry, ServedSource
from adjudge.server.run import tune_process
from adjudge.server.service import LocalService

ReplicaRoute = Translate | str  # a protocol, or the name of one of the service's other handlers

_LOOPBACK = "127.0.0.1"


class Forwarded(msgspec.Struct):
    """All that a handler reads of a request. The API key stays at the front."""

    route: ReplicaRoute
    path_params: dict[str, Any] = {}
    headers: dict[bytes, bytes] = {}
    body: bytes = b""
    query_string: bytes = b""

    async def receive(self) -> Message:
        return {"type": "http.request", "body": self.body}


class Replica:
    def __init__(
        self, session: Session, wanted: Sequence[ServedSource], names: Sequence[str], config: ServerConfig
    ) -> None:
        node = ray.util.get_node_ip_address()
        with session.loading() as settings:
            if node == _LOOPBACK:
                _keep_serve_on_loopback()
            self._service = LocalService(Registry(wanted, names, settings, session.calibration), config)
        self._handler = cache(self._make_handler)
        replica = serve.get_replica_context().replica_id.unique_id
        self._labels = {"replica": replica, "node": node}
        tune_process()

    async def answer(self, request: Forwarded) -> AsyncIterator[Reply | bytes | AdjudgeError]:
        """A reply, and then its events; or an expected error, for which Ray need not log a traceback.

        The reply's `rest` is replaced by an empty tuple if events follow.
        """
        scope = {"path_params": request.path_params, "query_string": request.query_string}
        exchange = Exchange(scope, request.receive, request.headers, time.perf_counter(), authorized=True)
        try:
            reply = await self._handler(request.route)(exchange)
            reply.model = exchange.model
            if reply.rest is None:
                yield reply
                return
            async with aclosing(reply.rest) as events:
                yield msgspec.structs.replace(reply, rest=())
                async for data in events:
                    yield data
        except AdjudgeError as error:
            yield error

    async def check_health(self) -> None:
        """Serve calls this, and replaces a replica on which it keeps failing."""
        if self._service.is_lost():
            raise device_lost()

    async def is_lost(self) -> bool:
        return self._service.is_lost()

    async def summary(self) -> str:
        return self._service.summary

    async def metrics(self) -> list[Metric]:
        families = self._service.counts.families()
        for family in families:
            family.samples = [sample._replace(labels=sample.labels | self._labels) for sample in family.samples]
        return families

    def _make_handler(self, route: ReplicaRoute) -> Handler:
        return getattr(self._service, route) if isinstance(route, str) else self._service.answering(route)


def _keep_serve_on_loopback() -> None:
    """Once a replica is constructed, Serve opens a gRPC port for it on every interface, and has no setting for that.

    So this patches a private part of Ray, whose version pyproject.toml caps.
    """
    module: Any = sys.modules.get("ray.serve._private.replica")
    add_port = getattr(module, "add_port_to_grpc_server", None)
    if add_port is None:
        raise AdjudgeError(
            f"Ray {ray.__version__} would open a replica's port to the network; reinstall adjudge's extra `ray` to get "
            "one that it supports"
        )
    module.add_port_to_grpc_server = lambda server, address: add_port(server, address.replace("[::]", _LOOPBACK))
