"""Keeping each replica's threads, and so the memory that they first touch, on one NUMA node."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

Cpus = frozenset[int]


def place_replicas(threads: Sequence[int], root: Path = Path("/")) -> list[Cpus | None]:
    """Returns a node's processors for each replica with so many threads, or None to leave it to the system.

    Replicas are placed only if they spread evenly and all fit. A lone one is not, since the processes of one machine
    do not know of each other, and would all choose the same node.
    """
    nodes = _nodes(root)
    if len(nodes) > 1 and len(threads) % len(nodes) == 0:
        fits = all(sum(threads[index :: len(nodes)]) <= len(node) for index, node in enumerate(nodes))
        if fits:
            return [nodes[replica % len(nodes)] for replica in range(len(threads))]
    return [None] * len(threads)


@contextmanager
def running_on(cpus: Cpus | None) -> Iterator[None]:
    """Holds the calling thread to these processors. Threads that it starts meanwhile stay there."""
    if cpus is None:
        yield
        return
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def _nodes(root: Path) -> list[Cpus]:
    """Returns the processors of each node that the process may use. Only Linux lists any."""
    if not hasattr(os, "sched_getaffinity"):  # under Wine, Linux's folders are in sight all the same
        return []
    nodes = []
    for folder in sorted(root.glob("sys/devices/system/node/node[0-9]*")):
        cpus = frozenset(int(path.name.removeprefix("cpu")) for path in folder.glob("cpu[0-9]*"))
        nodes.append(cpus & os.sched_getaffinity(0))
    return [node for node in nodes if node]
