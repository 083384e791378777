"""What a package takes and gives, and which plans can become one. None of this needs coremltools."""

from collections.abc import Sequence
from typing import Annotated, Literal

import msgspec

from adjudge.checkpoint.location import Location
from adjudge.checkpoint.sources.identity import model_digest
from adjudge.checkpoint.weights.formats import FORMATS
from adjudge.errors import DeviceError, SettingError
from adjudge.plan import ops
from adjudge.plan.ops import Plan

VERSION = 1  # of the metadata, and of what the input and the outputs mean
INPUT = "tokens"  # int32 [channels, bucket]
SEQUENCES = "sequences"  # the channel that numbers each token's sequence from 1. Padding is 0 in every channel

# Core ML prepares every bucket when it loads a model, so there are few. The last is multilingual Laya's budget.
BUCKETS = (64, 128, 256, 384, 512, 1024)
_MOST_BUCKETS = 128  # Core ML's limit
_LEAST_LAST_BUCKET = 128  # it has to hold the self-check's rows
_LONGEST_BUCKET = 8192  # there, one layer's scores take gigabytes

OPS = (
    ops.Embed,
    ops.GatherRows,
    ops.MeanRows,
    ops.Linear,
    ops.Norm,
    ops.Add,
    ops.Mul,
    ops.Activation,
    ops.Rope,
    ops.Attention,
)
WEIGHT_FORMATS = FORMATS  # all are dequantized at export

Precision = Literal["fp32", "fp16"]
_PRECISIONS: dict[str, Precision] = {"auto": "fp32", "fp32": "fp32", "compensated": "fp32", "fp16": "fp16"}


class Description(msgspec.Struct, frozen=True):
    """A package's metadata."""

    version: int
    model: str
    model_digest: str
    precision: Precision
    channels: tuple[str, ...]
    buckets: Annotated[tuple[Annotated[int, msgspec.Meta(ge=1, le=_LONGEST_BUCKET)], ...], msgspec.Meta(min_length=1)]


def describe(plan: Plan, location: Location | None, precision: Precision, buckets: Sequence[int]) -> Description:
    name, digest = (location.name, model_digest(location)) if location else ("the model", "")
    printable = name.encode(errors="replace").decode()
    return Description(VERSION, printable, digest, precision, (*plan.inputs, SEQUENCES), tuple(sorted(set(buckets))))


def output_name(index: int) -> str:
    """Of float32 [1, bucket, width], for an output of the plan."""
    return f"output_{index}"


def chosen_precision(precision: str) -> Precision:
    if precision not in _PRECISIONS:
        raise DeviceError(f"Core ML has no {precision} mode; use --precision fp32 or fp16")
    return _PRECISIONS[precision]


def check_buckets(buckets: Sequence[int]) -> None:
    fits = 0 < len(buckets) <= _MOST_BUCKETS and min(buckets) > 0
    if not (fits and _LEAST_LAST_BUCKET <= max(buckets) <= _LONGEST_BUCKET):
        largest = f"the largest from {_LEAST_LAST_BUCKET} to {_LONGEST_BUCKET}"
        raise SettingError(f"--buckets takes up to {_MOST_BUCKETS} lengths, {largest}, such as 128,256,512")


def require_encoder(plan: Plan) -> None:
    if not all(map(_is_lowered, plan.ops)):
        raise DeviceError("Core ML runs only encoders such as Laya and BART; use --device cpu for a language model")


def _is_lowered(op: ops.Op) -> bool:
    """The other kinds of norm and RoPE occur only in decoders."""
    if isinstance(op, ops.Norm):
        return op.centered and op.weight.size == op.x.width
    if isinstance(op, ops.Rope):
        return not op.interleaved and op.table.shape[1] == op.head_size
    return isinstance(op, OPS)
