"""Exporting an encoder as a Core ML package."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from adjudge.backends.coreml import COMPILED, open_compiled, runtime
from adjudge.backends.coreml.interface import BUCKETS, Description, check_buckets, describe
from adjudge.backends.coreml.package import CONTENT, SUFFIX, coremltools, write_package
from adjudge.checkpoint.location import ADAPTER_CONFIG, Location
from adjudge.checkpoint.sources.source import Source, find
from adjudge.conversion.output import require_place, scratch_beside
from adjudge.errors import CheckpointError, SettingError, quote
from adjudge.families.family import EncoderFamily
from adjudge.loading.families import catalog, check_configs, family_of, open_family
from adjudge.models.decoder import is_decoder
from adjudge.writing import copy_access, destination


def export(
    source: Source | None,
    output: Path,
    precision: str = "fp32",
    buckets: Sequence[int] = BUCKETS,
    variant: str | None = None,
    overwrite: bool = False,
    check: bool = True,
) -> tuple[Description, bool]:
    """Write a package, which appears only whole. Return its description, and whether macOS could check it."""
    if precision not in ("fp32", "fp16"):
        raise SettingError(f"--precision is {quote(precision)}; use fp32 or fp16")
    check_buckets(buckets)
    _require_place(output, overwrite)
    coremltools()  # before a download
    location = find(source, variant, replace(catalog(), vet=lambda folder: _vet(Location("", folder))))
    _vet(location)
    family = open_family(location)
    assert isinstance(family, EncoderFamily)
    plan = family.plan
    description = describe(plan, location, "fp16" if precision == "fp16" else "fp32", buckets)
    with scratch_beside(output) as scratch:
        package = scratch / f"model{SUFFIX}"
        write_package(package, plan, description)
        checked = check and runtime.is_available()
        if checked:
            runtime.compile_package(package, scratch / COMPILED)
            open_compiled(plan, description, scratch / COMPILED, None, 1)[0].close()
        _require_place(output, overwrite)
        copy_access(output, package)
        _move(package, destination(output), aside=scratch / "replaced")
    return description, checked


def _move(package: Path, output: Path, aside: Path) -> None:
    """A folder cannot be renamed over another, so the old one steps aside, and comes back if the new one fails."""
    try:
        if os.path.lexists(output):
            output.rename(aside)
        package.rename(output)
    finally:
        if os.path.lexists(aside) and not os.path.lexists(output):
            aside.rename(output)


def _vet(location: Location) -> None:
    if location.file and issubclass(family_of(location), EncoderFamily):
        return
    if (location.folder / ADAPTER_CONFIG).exists() or is_decoder(location):
        problem = "is a language model, and Core ML runs only encoders such as Laya and BART"
        raise CheckpointError(f"{location.file or location.folder} {problem}; use --to gguf")
    check_configs(location.folder)


def _require_place(output: Path, overwrite: bool) -> None:
    """`overwrite` deletes no folder but a package."""
    if output.suffix != SUFFIX:
        raise SettingError(f"--output is {quote(str(output), 200)}; use a name such as model{SUFFIX}")
    require_place(output, overwrite)
    if output.is_dir() and any(output.iterdir()) and not (output / CONTENT).is_dir():
        raise SettingError(f"{output} is a folder and no Core ML package; choose another --output")
