"""Writing a GGUF, a few rows at a time."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from adjudge.checkpoint.weights.formats import FORMATS
from adjudge.checkpoint.weights.writing import require_range, require_space
from adjudge.conversion.tensors import Output

WriteProgress = Callable[[int, int], object]  # bytes written, and bytes in all

# Small, and a rounding error in them changes which experts run or what a recurrent layer keeps.
_EXACT = ("ffn_gate_inp.weight", "ffn_gate_inp_shexp.weight", "ssm_conv1d.weight")
_VOCABULARY_TABLES = ("token_embd.weight", "output.weight")


def write_gguf(
    path: Path,
    architecture: str,
    metadata: Mapping[str, Any],
    tensors: Sequence[Output],
    kind: str,
    progress: WriteProgress,
) -> None:
    writer, formats = gguf.GGUFWriter(path, architecture), [_format(tensor, kind) for tensor in tensors]
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for key, value in metadata.items():
        if value != []:  # the library cannot write those
            writer.add_key_value(key, value, _value_type(value))
    total = 0
    for tensor, stored in zip(tensors, formats, strict=True):
        size = math.prod(tensor.shape) // FORMATS[stored].block_values * FORMATS[stored].dtype.itemsize
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), size, gguf.GGMLQuantizationType[stored])
        total += size
    require_space(path.parent, total)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    # The library takes only whole tensors, and a stack of experts can have gigabytes.
    with path.open("ab") as file:
        written = 0
        for tensor, stored in zip(tensors, formats, strict=True):
            writer.write_padding(file, file.tell())
            for values in tensor.pieces:
                require_range(tensor.name, values, stored)
                written += file.write(gguf.quantize(values, gguf.GGMLQuantizationType[stored]).tobytes())
                progress(written, total)
        writer.write_padding(file, file.tell())
        file.flush()
        os.fsync(file.fileno())


def _format(tensor: Output, kind: str) -> str:
    if len(tensor.shape) == 1 or tensor.name.endswith(_EXACT):
        return "F32"
    if kind == "F16" or not tensor.quantized or tensor.shape[-1] % FORMATS[kind].block_values:
        return "F16"
    return "Q8_0" if tensor.name in _VOCABULARY_TABLES else kind


def _value_type(value: Any) -> gguf.GGUFValueType:
    """llama.cpp wants its counts unsigned."""
    return gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
