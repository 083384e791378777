"""Small GGUF files, written by the `gguf` package."""

import gguf
import numpy as np

RNG = np.random.default_rng(0)
TENSORS = {
    "norm": RNG.standard_normal(5, np.float32),
    "half": RNG.standard_normal((3, 7)).astype(np.float16),
    "experts": RNG.standard_normal((2, 3, 64), np.float32),
}
METADATA = {"a.text": "héllo", "a.count": 7, "a.ratio": 0.5, "a.switch": True, "a.names": ["x", ""], "a.ids": [1, -2]}


def write_gguf(path, metadata=METADATA, tensors=TENSORS, types=None, alignment=None, **options):
    """`types` maps a tensor's name to its ggml type; its array then holds the stored bytes. Returns the first file."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    for key, value in metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in tensors.items():
        writer.add_tensor(name, values, raw_dtype=(types or {}).get(name))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def rewritten(source, path, metadata=(), tensors=()):
    """A copy with other keys, and with other tensors as (array, ggml type or None). None leaves either one out."""
    reader, metadata = gguf.GGUFReader(source), dict(metadata)
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")) and key not in metadata:
            writer.add_key_value(key, field.contents(), *field.types)
    for key, value in metadata.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, stored in (stored_tensors(source) | dict(tensors)).items():
        if stored is not None:
            writer.add_tensor(name, stored[0], raw_dtype=stored[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def stored_tensors(path):
    return {tensor.name: (np.array(tensor.data), tensor.tensor_type) for tensor in gguf.GGUFReader(path).tensors}


def patch(path, after, offset, value, size=4):
    """Overwrite the number that lies `offset` bytes past the first occurrence of the bytes `after`."""
    content = bytearray(path.read_bytes())
    at = content.index(after) + len(after) + offset
    content[at : at + size] = value.to_bytes(size, "little")
    path.write_bytes(content)
