"""The GPUs of this machine, asked of NVIDIA's driver itself. That takes no torch, whose import takes seconds."""

import ctypes
import sys
from ctypes import byref, c_char_p, c_int, c_size_t
from dataclasses import dataclass

from adjudge.errors import DeviceError

# From cuda.h.
_MULTIPROCESSOR_COUNT = 16
_CAPABILITY_MAJOR = 75
_CAPABILITY_MINOR = 76
_STUB_LIBRARY = 34  # a toolkit's placeholder, on a machine without the driver
_NO_DEVICE = 100


@dataclass(frozen=True)
class Gpu:
    index: int  # as CUDA_VISIBLE_DEVICES leaves it, so torch counts the same way
    name: str
    capability: int  # 90 for compute capability 9.0
    multiprocessors: int
    memory: int  # in bytes

    def __str__(self) -> str:
        return f"{self.name} (cuda:{self.index})"


def list_gpus() -> list[Gpu]:
    """Empty without a driver or a visible GPU. Raises DeviceError if there is a driver and it fails."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return []

    def check(status: int) -> None:
        if status:
            text = c_char_p()
            driver.cuGetErrorString(status, byref(text))
            reason = text.value.decode() if text.value else f"error {status}"
            raise DeviceError(f"the NVIDIA driver failed ({reason}); see whether nvidia-smi works")

    def attribute(code: int, handle: c_int) -> int:
        value = c_int()
        check(driver.cuDeviceGetAttribute(byref(value), code, handle))
        return value.value

    def describe(index: int) -> Gpu:
        handle = c_int()
        check(driver.cuDeviceGet(byref(handle), index))
        name = ctypes.create_string_buffer(256)
        check(driver.cuDeviceGetName(name, len(name), handle))
        memory = c_size_t()
        check(driver.cuDeviceTotalMem_v2(byref(memory), handle))
        capability = 10 * attribute(_CAPABILITY_MAJOR, handle) + attribute(_CAPABILITY_MINOR, handle)
        return Gpu(index, name.value.decode(), capability, attribute(_MULTIPROCESSOR_COUNT, handle), memory.value)

    status = driver.cuInit(0)
    if status in (_STUB_LIBRARY, _NO_DEVICE):
        return []
    check(status)
    count = c_int()
    check(driver.cuDeviceGetCount(byref(count)))
    return [describe(index) for index in range(count.value)]
