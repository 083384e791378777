from contextlib import closing

import pytest

from adjudge.backends.webgpu.adapters import NATIVE_API, adapters_of, connect, has_extra, list_adapters
from adjudge.backends.webgpu.executor import WebGpuExecutor


@pytest.fixture(scope="session")
def adapters():
    return list_adapters()


@pytest.fixture(
    scope="session",
    params=[pytest.param("software", marks=pytest.mark.full), pytest.param("hardware", marks=pytest.mark.gpu)],
)
def adapter(request, adapters):
    """Each test that takes this runs on Mesa's software driver in CI, and on a real GPU under `-m gpu`."""
    found = [each for each in adapters if (each.kind == "software") == (request.param == "software")]
    if not found and request.param == "software" and has_extra() and NATIVE_API == "vulkan":
        pytest.fail("there is no software Vulkan driver; install Debian's mesa-vulkan-drivers")
    if not found and request.config.option.markexpr == "gpu":
        pytest.fail("no GPU is visible to Vulkan or Metal, or the extra `vulkan` is missing")
    if not found:
        pytest.skip(f"no {request.param} adapter is visible, or the extra `vulkan` is missing")
    return max(found, key=lambda each: each.kind == "discrete")


class _Borrowed(WebGpuExecutor):
    def close(self):
        """The worker serves the next test."""


@pytest.fixture(scope="session")
def open_shared(adapter):
    """Opens plans, one at a time, in one worker: that saves starting a process and compiling kernels again."""

    def open_shared(plan, precision="fp32", adapter=adapter):
        if precision not in adapter.precisions:
            pytest.skip(f"{adapter} has no {precision}")
        return _Borrowed(plan, adapter, precision, connection)

    with closing(connect(adapter.api)) as connection:
        adapters_of(connection, adapter.api)
        connection.call("open", adapter.index, ["shader-f16"] * ("fp16" in adapter.precisions))
        yield open_shared
