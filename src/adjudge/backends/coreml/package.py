"""Writing an `.mlpackage`, and reading its metadata. Both work on Linux too."""

import io
import logging
import os
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from adjudge.backends.coreml.interface import INPUT, VERSION, Description
from adjudge.checkpoint.weights.writing import require_space
from adjudge.errors import CheckpointError, DeviceError, explain_mismatch, first_line
from adjudge.plan.ops import Plan
from adjudge.version import __version__

SUFFIX = ".mlpackage"
CONTENT = "Data/com.apple.CoreML"

# Read and written directly, since coremltools rewrites the manifest of any package that it opens.
_SPEC = f"{CONTENT}/model.mlmodel"
_KEY = "adjudge"
_FIX = "export it again with `adjudge convert --to coreml`"


class _Versioned(msgspec.Struct):
    version: int


def coremltools() -> Any:
    """Its import warns about each framework that it could convert from, and off macOS about each part that it lacks."""
    logging.getLogger("coremltools").setLevel(logging.ERROR)
    try:
        import coremltools
    except ImportError as error:
        problem = "Core ML needs adjudge's extra `coreml`, on Python 3.13 or older"
        raise DeviceError(f"{problem}; install it with that extra ({first_line(error)})") from error
    return coremltools


def write_package(path: Path, plan: Plan, description: Description) -> None:
    """`path` ends in SUFFIX and does not exist. Raises OSError, and may then leave a part."""
    ct = coremltools()
    from adjudge.backends.coreml.lowering import lower

    program = lower(plan, description)
    constants = (np.asarray(op.outputs[0].val) for op in program.find_ops(op_type="const"))
    require_space(path.parent, sum(constant.nbytes for constant in constants))
    shapes = [(len(description.channels), bucket) for bucket in description.buckets]
    shape = ct.EnumeratedShapes(shapes) if len(shapes) > 1 else shapes[0]
    try:
        with redirect_stderr(io.StringIO()):  # its progress bars have no switch
            spec = ct.convert(
                program,
                inputs=[ct.TensorType(INPUT, shape, np.int32)],
                minimum_deployment_target=ct.target.macOS12,
                compute_precision=ct.precision.FLOAT32,  # that is, the types that the program states
                pass_pipeline=ct.PassPipeline.EMPTY,  # the plan is fused already
                package_dir=str(path),
                skip_model_load=True,
            ).get_spec()
    except RuntimeError as error:  # how its C++ reports a write that failed
        raise OSError(first_line(error)) from error
    spec.description.metadata.shortDescription = f"{description.model}, exported by adjudge {__version__}"
    spec.description.metadata.userDefined[_KEY] = msgspec.json.encode(description).decode()
    (path / _SPEC).unlink()  # coremltools leaves it readable by its owner alone
    (path / _SPEC).write_bytes(spec.SerializeToString())
    for file in filter(Path.is_file, path.rglob("*")):
        with file.open("rb") as written:
            os.fsync(written.fileno())


def read_description(path: Path) -> Description:
    ct = coremltools()
    try:
        metadata = ct.proto.Model_pb2.Model.FromString((path / _SPEC).read_bytes()).description.metadata.userDefined
    except Exception as error:  # OSError, or protobuf's own
        raise CheckpointError(f"{path} is not a whole Core ML package ({first_line(error)}); {_FIX}") from error
    if _KEY not in metadata:
        raise CheckpointError(f"{path} was not made by adjudge; {_FIX}")
    try:
        version = msgspec.json.decode(metadata[_KEY], type=_Versioned).version
        if version > VERSION:
            problem = f"has format version {version}, and this adjudge reads up to {VERSION}"
            raise CheckpointError(f"{path} {problem}; upgrade adjudge")
        return msgspec.json.decode(metadata[_KEY], type=Description)
    except (msgspec.DecodeError, RecursionError) as error:
        raise CheckpointError(f"{path} has damaged metadata: {explain_mismatch(error)}; {_FIX}") from None
