"""The GPUs that wgpu can reach on this machine."""

import sys
from contextlib import closing
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from adjudge.backends.webgpu.connection import WorkerConnection
from adjudge.errors import DeviceError

APIS = ("vulkan", "metal")
NATIVE_API = "metal" if sys.platform == "darwin" else "vulkan"

# By wgpu's names, best first.
KINDS = {"DiscreteGPU": "discrete", "IntegratedGPU": "integrated", "Unknown": "other", "CPU": "software"}
_SOFTWARE_NAMES = ("llvmpipe", "swiftshader", "basic render driver")  # a virtual machine may pass one off as a GPU
_LINUX_DEVICE_FILES = ("dri/renderD*", "nvidia[0-9]*", "dxg", "mali[0-9]*", "kgsl*")
# What the kernels need. Every desktop GPU has at least this.
_LEAST_LIMITS = {
    "max-compute-workgroup-storage-size": 32768,
    "max-compute-invocations-per-workgroup": 256,
    "max-compute-workgroup-size-x": 256,
    "max-storage-buffers-per-shader-stage": 8,
}


@dataclass(frozen=True)
class Adapter:
    api: str
    index: int
    name: str
    kind: str
    driver: str
    precisions: tuple[str, ...]  # none, if its limits are too low for the kernels
    binding_bytes: int  # the most of one buffer that a kernel can see
    grid_size: int  # the most workgroups along one axis of a dispatch

    @property
    def flag(self) -> str:
        """Its name for --device."""
        return f"{self.api}:{self.index}"

    def __str__(self) -> str:
        return f"{self.name} ({self.flag})"


def has_extra() -> bool:
    return find_spec("wgpu") is not None


def may_have_gpu() -> bool:
    """False where that is known without starting a driver."""
    return sys.platform != "linux" or any(any(Path("/dev").glob(pattern)) for pattern in _LINUX_DEVICE_FILES)


def connect(api: str) -> WorkerConnection:
    if not has_extra():
        raise DeviceError(f"--device {api} needs adjudge's extra `vulkan`; install it with that extra")
    return WorkerConnection(f"the {api.title()} driver")


def adapters_of(connection: WorkerConnection, api: str) -> list[Adapter]:
    return [_adapter(api, *each) for each in enumerate(connection.call("list_adapters", api.title()))]


def list_adapters() -> list[Adapter]:
    """Empty without the extra or a driver. Raises DeviceError if there is a driver and it fails."""
    if not has_extra():
        return []
    with closing(connect(NATIVE_API)) as connection:
        return adapters_of(connection, NATIVE_API)


def _adapter(api: str, index: int, facts: dict[str, Any]) -> Adapter:
    emulated = any(name in facts["device"].lower() for name in _SOFTWARE_NAMES)
    kind = "software" if emulated else KINDS.get(facts["adapter_type"], "other")
    precisions = ("fp32", "fp16") if "shader-f16" in facts["features"] else ("fp32",)
    able = all(facts[limit] >= least for limit, least in _LEAST_LIMITS.items())
    # Kernels count values in 32 bits.
    binding = min(facts["max-storage-buffer-binding-size"], facts["max-buffer-size"], 2**32 - 16)
    grid = facts["max-compute-workgroups-per-dimension"]
    return Adapter(api, index, facts["device"], kind, facts["description"], precisions if able else (), binding, grid)
