"""Commands with a time limit, for a GPU machine whose minutes are few. One that fails or hangs stops no other."""

import os
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

_GRACE_SECONDS = 10  # for pytest to print its summary
_NVIDIA_DRIVER = Path("/usr/local/nvidia/share/vulkan/icd.d/nvidia_icd.json")  # where a container runtime mounts it


def prepare_environment() -> None:
    """Keep every child off the network, and show it the Vulkan driver."""
    os.environ |= {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0", "LAYA_HOST": "127.0.0.1"}
    os.environ |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error", "PYTHONUNBUFFERED": "1"}
    if _NVIDIA_DRIVER.exists():
        os.environ.setdefault("VK_DRIVER_FILES", str(_NVIDIA_DRIVER))


def run_within(seconds: float, command: Sequence[object], **options: object) -> str | None:
    """Run a command in a process group of its own, and return what went wrong, if anything."""
    if seconds <= 0:
        return "had no time left"
    with subprocess.Popen(list(map(str, command)), process_group=0, stdin=subprocess.DEVNULL, **options) as process:
        try:
            status = process.wait(seconds)
            return f"failed with status {status}" if status else None
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_SECONDS)
            return f"was stopped after {seconds:.0f} s"
        finally:
            with suppress(ProcessLookupError):  # its servers and workers too
                os.killpg(process.pid, signal.SIGKILL)
