"""A command's connection to Ray, and what it sends to the nodes."""

import logging
import os
import re
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import ray

from adjudge.backends.cpu.machine import default_threads
from adjudge.cluster import LOCAL, Cluster
from adjudge.cluster.placement import Placement, check_device, place
from adjudge.decisions.calibration import Calibration, read_calibration
from adjudge.errors import AdjudgeError, SettingError, first_line
from adjudge.settings import Settings

_CONNECT_SECONDS = 10
_RAISED = re.compile(r"^(?:\w+\.)*(\w+(?:Error|Exception)): (.+)", re.MULTILINE)

log = logging.getLogger("adjudge")


@dataclass(frozen=True)
class Session:
    """What every replica needs to load the model. It is pickled and sent to each."""

    placement: Placement
    settings: Settings
    calibration: Calibration | None  # read here, so that no node needs the file
    folder: Path  # the command's working directory

    @contextmanager
    def loading(self) -> Iterator[Settings]:
        """Yield the settings that fit this node's reservation. A failure inside names the node."""
        with suppress(OSError):
            os.chdir(self.folder)
        settings, placement = self.settings, self.placement
        device = "cpu" if settings.device == "auto" and not placement.gpus else settings.device
        try:
            # Ray counts a core's twin as a CPU.
            yield replace(settings, device=device, threads=settings.threads or min(placement.cpus, default_threads()))
        except (AdjudgeError, OSError) as error:
            kind = SettingError if isinstance(error, SettingError) else AdjudgeError
            raise kind(f"on the node {ray.util.get_node_ip_address()}: {error}") from None


@contextmanager
def connected(cluster: Cluster, settings: Settings) -> Iterator[Session]:
    """Connect to Ray. Meanwhile SIGTERM unwinds as Ctrl-C does, and leaving ends a local Ray."""
    check_device(settings)
    calibration = None if settings.calibration is None else read_calibration(Path(settings.calibration))
    with redirect_stdout(sys.stderr), ExitStack() as stack:  # Ray prints there when a worker dies
        stack.callback(ray.shutdown)
        _connect(cluster)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        placement = place([node["Resources"] for node in ray.nodes() if node["Alive"]], cluster.replicas, settings)
        if cluster.address != LOCAL and placement.room([ray.available_resources()]) < placement.replicas:
            log.warning("other work holds part of the cluster; waiting until there is room for %s", placement)
        yield Session(placement, settings, calibration, Path.cwd())


def silence(library: str) -> None:
    """Keep an imported part of Ray off the terminal, where a failure gets one line of ours. Its log files stay."""
    for handler in logging.getLogger(library).handlers:
        if isinstance(handler, logging.StreamHandler):
            handler.addFilter(lambda _: False)


def remote_failure(report: str) -> AdjudgeError:
    """Ray reports a replica that could not start as the text of a traceback."""
    raised = _RAISED.findall(report)
    for kind, message in reversed(raised):
        if kind in ("AdjudgeError", "SettingError"):
            return SettingError(message) if kind == "SettingError" else AdjudgeError(message)
    cause = ": ".join(raised[-1]) if raised else " ".join(report.split())[:300]
    return AdjudgeError(f"a replica failed ({cause}); every node needs the same adjudge, and Ray's logs have more")


def _connect(cluster: Cluster) -> None:
    try:
        if cluster.head:  # Ray would try for many minutes
            socket.create_connection(cluster.head, _CONNECT_SECONDS).close()
        ray.init(cluster.address, include_dashboard=False, log_to_driver=False, logging_level=logging.CRITICAL)
    except Exception as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        if cluster.address == LOCAL:
            raise AdjudgeError(f"a local Ray did not start ({cause}); its logs have more") from error
        raise AdjudgeError(
            f"cannot join Ray at {cluster.address} ({cause}); check the address, and run this on one of its nodes"
        ) from error
