"""`serve`, with the application under another ASGI server in place of our own connections.

The first argument names it: `hypercorn`, or `uvicorn` for a stock one on which Starlette mounts the app at `/judge`.
"""

import asyncio
import sys

from adjudge.server import run
from adjudge.server.app import create_app
from tests.server import gated


def _hypercorn(app, listener):
    from hypercorn.asyncio import serve
    from hypercorn.config import Config

    asyncio.run(serve(app, Config.from_mapping(bind=f"fd://{listener.fileno()}", loglevel="WARNING")))


def _uvicorn(app, listener):
    import uvicorn
    from starlette.routing import Mount, Router

    router = Router([Mount("/judge", app), Mount("", app)])
    uvicorn.Server(uvicorn.Config(router, http="h11", log_level="warning")).run([listener])


def _listen(listener, service, config):
    listener.listen()
    print(run._greeting(service, listener), file=sys.stderr, flush=True)
    host(create_app(service, config, None), listener)


if __name__ == "__main__":
    host = {"hypercorn": _hypercorn, "uvicorn": _uvicorn}[sys.argv.pop(1)]
    run.listen = _listen
    gated.main()
