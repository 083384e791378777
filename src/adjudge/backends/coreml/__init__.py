"""The Core ML backend: an encoder's plan, lowered to MIL, compiled once and kept in adjudge's cache.

coremltools is imported only once there is work for it.
"""

import hashlib
import logging
import os
import platform
import tempfile
from contextlib import suppress
from pathlib import Path

import msgspec

from adjudge.backends.coreml import runtime
from adjudge.backends.coreml.executor import CoreMlExecutor
from adjudge.backends.coreml.interface import BUCKETS, VERSION, Description, chosen_precision, describe, require_encoder
from adjudge.backends.coreml.package import CONTENT, SUFFIX, coremltools, read_description, write_package
from adjudge.backends.executor import Executor
from adjudge.backends.self_check import check_against_cpu
from adjudge.checkpoint.cache import cache_root, fingerprint
from adjudge.checkpoint.cache_entries import StampedFolder
from adjudge.checkpoint.cache_origins import note_origin
from adjudge.checkpoint.location import Location
from adjudge.errors import DeviceError, SettingError
from adjudge.plan.ops import Plan
from adjudge.version import __version__

PACKAGES_VARIABLE = "ADJUDGE_COREML_PACKAGE"
COMPILED = "model.mlmodelc"

_log = logging.getLogger("adjudge")


def open_coreml(
    plan: Plan, precision: str, threads: int | None, replicas: int, location: Location | None = None
) -> list[Executor]:
    """A plan without a `location` cannot be recognised later, so it is exported every time."""
    runtime.require_macos()
    require_encoder(plan)
    description, package = describe(plan, location, chosen_precision(precision), BUCKETS), None
    paths = [Path(path).expanduser() for path in os.environ.get(PACKAGES_VARIABLE, "").split(os.pathsep) if path]
    if paths:
        description, package = _named_package(paths, description, any_precision=precision == "auto")
    entry = _cache_entry(description, package)
    was_current = entry.is_current()
    if was_current and location:
        note_origin(entry.path, location.file or location.folder)
        with suppress(DeviceError):  # perhaps damage that sizes and dates do not show
            return open_compiled(plan, description, entry.path / COMPILED, threads, replicas)

    def write(folder: Path) -> None:
        _log.warning("compiling %s for Core ML; the result is kept in %s", package or description.model, entry.path)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            source = package or Path(scratch, f"model{SUFFIX}")
            if package is None:
                write_package(source, plan, description)
            runtime.compile_package(source, folder / COMPILED)

    try:
        entry.build(write, always=was_current)
    except OSError as error:
        problem = f"the Core ML model cannot be written to {entry.path.parent}: {error.strerror or error}"
        raise DeviceError(f"{problem}; set XDG_CACHE_HOME to another place") from error
    if location:
        note_origin(entry.path, location.file or location.folder)
    return open_compiled(plan, description, entry.path / COMPILED, threads, replicas)


def open_compiled(
    plan: Plan, description: Description, compiled: Path, threads: int | None, replicas: int
) -> list[Executor]:
    """Raises DeviceError unless it computes what the CPU does."""
    executors: list[Executor] = [CoreMlExecutor(plan, description, runtime.load(compiled)) for _ in range(replicas)]
    check_against_cpu(executors, threads)
    return executors


def _named_package(paths: list[Path], wanted: Description, any_precision: bool) -> tuple[Description, Path]:
    """The first that was exported from this model, in a precision that will do."""
    own = [(found, path) for path in paths if (found := read_description(path)).model_digest == wanted.model_digest]
    if not own:
        problem = f"{PACKAGES_VARIABLE} names no package that was exported from the files of {wanted.model}"
        raise SettingError(f"{problem}; add one, or unset it")
    for found, path in own:
        if set(found.channels) != set(wanted.channels):
            raise SettingError(f"{path} has other inputs than {wanted.model}; export it again")
        if any_precision or found.precision == wanted.precision:
            return found, path.resolve()
    raise DeviceError(f"{path} was exported in {found.precision}, which is fixed; leave out --precision")


def _cache_entry(description: Description, package: Path | None) -> StampedFolder:
    """A release of adjudge may lower a plan otherwise, and one of macOS compile it otherwise."""
    name = bytes(package) if package else f"{description.model_digest} {description.precision}".encode()
    maker = fingerprint(sorted((package / CONTENT).rglob("*"))) if package else [__version__, coremltools().__version__]
    unnamed = msgspec.structs.replace(description, model="")  # a model is the same under any name
    inputs = [msgspec.to_builtins(unnamed), maker, platform.mac_ver()[0]]
    return StampedFolder(cache_root() / "coreml" / hashlib.sha256(name).hexdigest()[:16], "stamp.json", VERSION, inputs)
