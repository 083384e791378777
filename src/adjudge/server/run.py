"""The server's life: claim the port, load, listen, and on a signal finish what was accepted."""

import gc
import signal
import socket
import sys
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any

import uvicorn

from adjudge.errors import AdjudgeError, quote
from adjudge.server.access_log import AccessLog
from adjudge.server.app import create_routes
from adjudge.server.clients import Clients
from adjudge.server.config import ServerConfig
from adjudge.server.connection import Connection, check_uvicorn
from adjudge.server.registry import Registry, ServedSource
from adjudge.server.service import LocalService, Service
from adjudge.settings import Settings

_BACKLOG = 2048
_OPEN_FILES = 65_536
# Longer than clients and load balancers keep an idle connection, so that they close it first and never race with us.
_KEEP_ALIVE_SECONDS = 75
# An engine that comes back from a batch waits this long for the GIL while the loop is busy. The default is 5 ms.
_SWITCH_SECONDS = 0.001
# Requests in flight are young objects that refcounts will free. The default, 700, scans them again and again.
_YOUNG_OBJECTS = 20_000


def run(wanted: Sequence[ServedSource], names: Sequence[str], settings: Settings, config: ServerConfig) -> None:
    """Returns after SIGTERM or Ctrl-C. A port that is taken fails before the download; it opens only after loading."""
    with bind(config) as listener, closing(Registry(wanted, names, settings)) as registry:
        listen(listener, LocalService(registry, config), config)


def listen(listener: socket.socket, service: Service, config: ServerConfig) -> None:
    log = AccessLog() if config.access_log else None
    protocol: Any = partial(Connection, clients=Clients(config.limits, service.hold))
    server = uvicorn.Server(
        uvicorn.Config(
            create_routes(service, config, log),
            http=protocol,
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
    )
    # uvicorn raises the signal again when it has drained. With its own handler underneath, the exit is clean.
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, server.handle_exit)
    tune_process()
    listener.listen(_BACKLOG)
    print(_greeting(service, listener), file=sys.stderr, flush=True)
    try:
        server.run([listener])
    finally:
        if log:
            log.flush()


def tune_process() -> None:
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)
    if sys.platform != "win32":
        import resource

        # The usual soft limit, 1,024 open files, would drop connections before the queue is full.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))


def bind(config: ServerConfig) -> socket.socket:
    """Fails now for whatever would keep `listen` from serving, since loading can take minutes."""
    check_uvicorn()
    listener = socket.socket(socket.AF_INET6 if ":" in config.host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    try:
        if sys.platform != "win32":  # where it would let two servers share the port
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((config.host, config.port))
    except (OSError, TypeError) as error:  # TypeError is for a name that cannot be encoded
        listener.close()
        cause = getattr(error, "strerror", None) or error
        raise AdjudgeError(
            f"cannot listen on {quote(config.host)} port {config.port} ({cause}); change --host or --port"
        ) from error
    return listener


def _greeting(service: Service, listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    return f"adjudge: serving {service.summary}, at http://{address}"
