"""The flags that `serve` and `batch` have for Ray."""

from typing import Annotated, Any

from typer.core import TyperCommand

from adjudge.cli.options import option
from adjudge.cluster import AUTO, LOCAL, Cluster
from adjudge.errors import SettingError

_FLAG = "--ray"

Address = Annotated[
    str | None, option("[ADDRESS]", f"Run on a Ray cluster: its head's HOST:PORT, or {AUTO}. Alone, on a local Ray.")
]
Replicas = Annotated[int | None, option("N", "With --ray. [default: one for each GPU, or else for each node]")]


class RayCommand(TyperCommand):
    """Typer has no option whose value may be left out."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, self.with_address(args))

    @staticmethod
    def with_address(args: list[str]) -> list[str]:
        """Return the arguments with a value for a bare `--ray`."""
        following = [*args[1:], "-"]
        bare = (word == _FLAG and after.startswith("-") for word, after in zip(args, following, strict=False))
        return [f"{_FLAG}={LOCAL}" if next(bare) else word for word in args]


def chosen_cluster(address: str | None, replicas: int | None) -> Cluster | None:
    """With one, Ray may be imported."""
    if address is None:
        if replicas is not None:
            raise SettingError("--replicas needs --ray; add it, or use serve's --data-parallel within one process")
        return None
    cluster = Cluster(address, replicas)
    cluster.prepare()
    return cluster
