"""Quantized safetensors checkpoints: FP8 weights get their scales, and other schemes a refusal."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from adjudge.checkpoint.config import Size, read_config
from adjudge.checkpoint.weights.formats import PLAIN_FORMATS
from adjudge.checkpoint.weights.tensor import Tensor, TileScales
from adjudge.errors import CheckpointError, quote

_FP8_METHODS = ("fp8", "fbgemm_fp8", "compressed-tensors", "modelopt")
_SCALES = ("_scale_inv", "_scale")  # after a weight's name. Both multiply
# These describe how another engine would round activations and its cache, which adjudge keeps in higher precision.
_ACTIVATION_SCALES = (".input_scale", ".input_scale_ub", ".activation_scale", ".k_scale", ".v_scale", ".kv_scale")
_PACKED = (".qweight", ".weight_packed", ".weight.absmax", ".weight_scale_2")
_ADVICE = "use the model's unquantized or FP8 checkpoint, or a GGUF"


class _Scheme(msgspec.Struct):
    block_structure: tuple[Size, Size] | None = None


class _Group(msgspec.Struct):
    weights: _Scheme | None = None


class _Fp8Settings(msgspec.Struct):
    quant_method: str = "an unnamed method"
    weight_block_size: tuple[Size, Size] | None = None
    config_groups: dict[str, _Group] | None = None


class _Config(msgspec.Struct):
    quantization_config: _Fp8Settings | None = None


def tile_shape(config: Path) -> tuple[int, int]:
    """The rows and columns that share a scale. Refuses a checkpoint that is quantized to anything but FP8."""
    quantization = read_config(config, _Config).quantization_config if config.is_file() else None
    if quantization is None:
        return 128, 128
    if quantization.quant_method not in _FP8_METHODS:
        raise CheckpointError(f"{config.parent} is quantized with {quote(quantization.quant_method)}; {_ADVICE}")
    groups = (quantization.config_groups or {}).values()
    shapes = [quantization.weight_block_size, *(group.weights.block_structure for group in groups if group.weights)]
    return next(filter(None, shapes), (128, 128))


def attach_scales(config: Path, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The tensors, with those that only scale another one folded into it."""
    tile, folder = tile_shape(config), config.parent
    packed = next((name for name in tensors if name.endswith(_PACKED)), None)
    if packed:
        raise CheckpointError(f"{folder} has packed weights ({quote(packed)}), as GPTQ and AWQ write; {_ADVICE}")
    result = {name: tensor for name, tensor in tensors.items() if not name.endswith(_ACTIVATION_SCALES)}
    for name, tensor in tensors.items():
        if tensor.format.startswith("F8_") and (suffix := next((s for s in _SCALES if name + s in result), None)):
            result[name] = replace(tensor, scales=_scales(folder, tensor, result.pop(name + suffix), tile))
    return result


def _scales(folder: Path, weight: Tensor, scale: Tensor, tile: tuple[int, int]) -> TileScales:
    if scale.format in PLAIN_FORMATS and len(weight.shape) == 2:
        rows, columns = weight.shape
        values: Any = np.array(scale.to_float32())
        if scale.size == 1:
            return TileScales(values.reshape(1, 1), rows, columns)
        if scale.shape in ((rows,), (rows, 1)):
            return TileScales(values.reshape(rows, 1), 1, columns)
        if scale.shape == (-(-rows // tile[0]), -(-columns // tile[1])) and (tile[1] % 32 == 0 or tile[1] >= columns):
            return TileScales(values, *tile)
    raise CheckpointError(
        f"{folder}: {quote(scale.name, 120)} ({scale.format} {list(scale.shape)}) cannot scale a weight of shape "
        f"{list(weight.shape)}; adjudge takes a scale for a matrix, for each row, or for each tile of 32n columns"
    )
