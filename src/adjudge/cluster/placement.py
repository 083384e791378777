"""How many replicas there are, and what Ray reserves for each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from adjudge.errors import AdjudgeError, SettingError
from adjudge.settings import Settings

Resources = Mapping[str, float]  # of a node, under Ray's names

_CPU_PRECISIONS = ("int8", "adaptive")  # with which `auto` means the CPU


@dataclass(frozen=True)
class Placement:
    replicas: int
    cpus: int  # for each, like the next
    gpus: int

    def __str__(self) -> str:
        each = _counted(self.cpus, "CPU") + f" and {_counted(self.gpus, 'GPU')}" * bool(self.gpus)
        return f"{_counted(self.replicas, 'replica')} of {each}"

    @property
    def options(self) -> dict[str, int]:
        return {"num_cpus": self.cpus, "num_gpus": self.gpus}

    def room(self, nodes: Sequence[Resources]) -> int:
        """Count the replicas that fit on these nodes. One never spans nodes."""
        needs = {"CPU": self.cpus} | ({"GPU": self.gpus} if self.gpus else {})
        return sum(min(int(node.get(name, 0) // need) for name, need in needs.items()) for node in nodes)


def check_device(settings: Settings) -> None:
    if settings.device.startswith("cuda:"):
        raise SettingError(f"Ray picks each replica's GPU; use --device cuda, not {settings.device}")


def place(nodes: Sequence[Resources], replicas: int | None, settings: Settings) -> Placement:
    """By default one replica for each GPU, or else for each node, with as many CPUs as all can have."""
    may_use_gpus = settings.device == "auto" and settings.precision not in _CPU_PRECISIONS
    on_gpus = settings.device == "cuda" or (may_use_gpus and any(node.get("GPU") for node in nodes))
    least = Placement(1, settings.threads or 1, settings.replicas * on_gpus)
    room = least.room(nodes)
    usual = room if on_gpus else sum(least.room([node]) > 0 for node in nodes)
    least = replace(least, replicas=replicas or max(1, usual))
    if room < least.replicas:
        has = " and ".join(_counted(int(sum(node.get(name, 0) for node in nodes)), name) for name in ("CPU", "GPU"))
        raise AdjudgeError(
            f"the cluster has room for {room} of {least}: it has {has} on {_counted(len(nodes), 'node')}; "
            "add nodes, or change --replicas, --threads or --device"
        )
    most = settings.threads or int(max(node.get("CPU", 0) for node in nodes))
    wider = (replace(least, cpus=cpus) for cpus in range(most, 0, -1))
    return next(each for each in wider if each.room(nodes) >= each.replicas)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
