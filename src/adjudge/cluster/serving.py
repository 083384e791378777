"""`serve --ray`: this process keeps the port, and Ray Serve keeps the replicas.

Serve's own HTTP proxy is not used. It has one port for a whole cluster, no bounds on an upload, and answers for a
replica that died with a bare 500.
"""

import io
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle

from adjudge.cluster import LOCAL, Cluster
from adjudge.cluster.forwarding import Forwarding
from adjudge.cluster.replica import Replica
from adjudge.cluster.session import connected, remote_failure, silence
from adjudge.server.config import ServerConfig
from adjudge.server.registry import ServedSource
from adjudge.server.run import bind, listen
from adjudge.settings import Settings

_POLL_SECONDS = 0.2
_HEALTH_SECONDS = 2  # between Serve's checks of a replica, and so until a dead one is replaced. Its default is 10
_DRAIN_SECONDS = 0.1  # between a stopping replica's looks at its requests, of which the front has left none


def run(
    cluster: Cluster, wanted: Sequence[ServedSource], names: Sequence[str], settings: Settings, config: ServerConfig
) -> None:
    """Returns after SIGTERM or Ctrl-C."""
    silence("ray.serve")
    with bind(config) as listener, connected(cluster, settings) as session:
        placement = session.placement
        application = serve.deployment(
            Replica,
            num_replicas=placement.replicas,
            ray_actor_options=placement.options,
            max_ongoing_requests=config.limits.queue_cap,
            health_check_period_s=_HEALTH_SECONDS,
            graceful_shutdown_wait_loop_s=_DRAIN_SECONDS,
            logging_config={"enable_access_log": False},
        ).bind(session, wanted, names, replace(config, api_key=None))
        # Only the holder of this port has this name, so a restart replaces what a killed command left behind.
        name = "-".join(map(str, ["adjudge", ray.util.get_node_ip_address(), *listener.getsockname()[:2]]))
        with _deployed(application, name, lasting=cluster.address != LOCAL) as handle:
            service = Forwarding(handle, placement.replicas, config)
            service.summary += f", as {placement}"
            listen(listener, service, config)


@contextmanager
def _deployed(application: serve.Application, name: str, lasting: bool) -> Iterator[DeploymentHandle]:
    """A `lasting` cluster is left as it was found."""
    try:
        serve.start(proxy_location="Disabled")  # a Serve that runs already keeps its settings
        target = serve.RunTarget(application, name, route_prefix=None)
        [handle] = serve.run_many([target], wait_for_applications_running=False)
        _wait_until_running(name)
        yield handle
    finally:
        if lasting:
            serve.delete(name)
            status = serve.status()
            if not status.applications and not status.proxies:
                sys.stdout = io.StringIO()  # until `connected` ends: Ray would report the controller's end as a failure
                serve.shutdown()


def _wait_until_running(name: str) -> None:
    """While one node can load the model, Serve would retry the others for ever."""
    while (state := serve.status().applications[name]).status != "RUNNING":
        reports = [state.message, *(each.message for each in state.deployments.values())]
        if state.status == "DEPLOY_FAILED" or any("failed to start" in report for report in reports):
            raise remote_failure("\n".join(reports))
        time.sleep(_POLL_SECONDS)
