"""Reading GGUF files that the `gguf` package wrote, and refusing damaged ones."""

import gguf
import numpy as np
import pytest

from adjudge import CheckpointError
from adjudge.checkpoint.weights.formats import FORMATS, QUANTIZED_FORMATS
from adjudge.checkpoint.weights.gguf import read_gguf
from tests.checkpoint.gguf_files import METADATA, TENSORS, patch, write_gguf
from tests.checkpoint.helpers import refused
from tests.support import llama_cpp

TYPE_OF_HALF = 4 + 2 * 8  # past its name: the number of dimensions, then two of them


@pytest.fixture
def path(tmp_path):
    return write_gguf(tmp_path / "model.gguf")


@pytest.fixture
def parts(tmp_path):
    write_gguf(tmp_path / "model.gguf", split_max_tensors=1)
    return sorted(tmp_path.iterdir())


def assert_whole(file):
    assert METADATA.items() <= file.metadata.items()
    assert file.weights.tensors.keys() == TENSORS.keys()
    for name, values in TENSORS.items():
        tensor = file.weights.take(name, *values.shape)
        np.testing.assert_array_equal(tensor.to_float32(), values)
        assert not tensor.data.flags.writeable and not tensor.data.flags.owndata


@pytest.mark.parametrize("alignment", [None, 8, 4096])
@pytest.mark.parametrize("version", [2, 3])
def test_metadata_and_tensors_come_back(tmp_path, alignment, version):
    path = write_gguf(tmp_path / "model.gguf", alignment=alignment)
    patch(path, b"GGUF", 0, version)
    assert_whole(read_gguf(path))


def test_long_arrays_stay_in_the_file(tmp_path):
    words, numbers = [f"wörd{i}" for i in range(2000)], list(range(2000))
    metadata = read_gguf(write_gguf(tmp_path / "model.gguf", {"words": words, "numbers": numbers, "last": 1})).metadata
    assert not isinstance(metadata["words"], list) and not metadata["numbers"].flags.owndata
    assert (len(metadata["words"]), list(metadata["words"]), metadata["numbers"].tolist()) == (2000, words, numbers)
    assert metadata["last"] == 1


@pytest.mark.parametrize("name", [*QUANTIZED_FORMATS, "BF16", "F16"])
def test_each_format_decodes_as_the_gguf_package_does(tmp_path, name):
    """On random bytes, which reach every bit of a block and scales of every size."""
    kind = gguf.GGMLQuantizationType[name]
    _, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    stored = np.random.default_rng(1).integers(0, 256, (2, 50, 3 * block_bytes), np.uint8)
    tensor = read_gguf(write_gguf(tmp_path / "m.gguf", tensors={"w": stored}, types={"w": kind})).weights.tensors["w"]
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(stored, kind)
    assert (tensor.format, tensor.shape) == (name, expected.shape)
    np.testing.assert_array_equal(tensor.to_float32(), expected)


@pytest.mark.parametrize(
    ("kind", "expected"), [(37, [1.0, -448.0, 2**-9, np.nan]), (38, [0.5, np.nan, 2**-16, np.nan])]
)
def test_swllms_fp8_types_have_a_byte_for_each_weight(tmp_path, kind, expected):
    path = write_gguf(tmp_path / "m.gguf", tensors={"half": np.array([[0x38, 0xFE, 1, 0x7F]], np.uint8).view(np.int8)})
    patch(path, b"half", TYPE_OF_HALF, kind)
    np.testing.assert_array_equal(read_gguf(path).weights.take("half", 1, 4).to_float32(), [expected])


@pytest.mark.full
@pytest.mark.parametrize(("name", "dtype"), [("F8_E4M3", "float8_e4m3fn"), ("F8_E5M2", "float8_e5m2")])
def test_fp8_decodes_as_torch_does(name, dtype):
    import torch

    codes = np.arange(256, dtype=np.uint8)
    expected = torch.from_numpy(codes).view(getattr(torch, dtype)).float().numpy()
    np.testing.assert_array_equal(FORMATS[name].dequantize(codes), expected)


@pytest.mark.parametrize("given", [0, 2])
def test_any_part_of_a_split_file_opens_all(parts, given):
    file = read_gguf(parts[given])
    assert_whole(file)
    assert file.path == parts[0]


@pytest.mark.verify
@pytest.mark.parametrize("flags", [[], ["--no-tensor-first-split"]])
def test_parts_made_by_llama_cpp_open(path, tmp_path, flags):
    llama_cpp.run(llama_cpp.tool("llama-gguf-split"), "--split-max-tensors", 2, *flags, path, tmp_path / "split")
    assert_whole(read_gguf(min(tmp_path.glob("split-*"))))


@pytest.mark.parametrize("lost", [0, 2])
def test_a_missing_part_is_named(parts, lost):
    parts[lost].unlink()
    with refused(CheckpointError, f"{parts[lost].name} is missing", "all 3 parts"):
        read_gguf(parts[1])


def test_a_renamed_or_misplaced_part_is_refused(parts):
    parts[2].write_bytes(parts[1].read_bytes())
    with refused(CheckpointError, f"{parts[2].name} is not part 3"):
        read_gguf(parts[0])
    with refused(CheckpointError, "one of 3 parts", "NAME-00001-of-00003.gguf"):
        read_gguf(parts[0].rename(parts[0].with_name("model.gguf")))


def test_a_file_cut_anywhere_is_incomplete(path):
    content = path.read_bytes()
    for length in (*range(0, 500, 7), len(content) - 1):
        path.write_bytes(content[:length])
        with refused(CheckpointError, f"{path} is incomplete", "download it again"):
            read_gguf(path)


@pytest.mark.parametrize(
    ("after", "offset", "value", "size", "fragments"),
    [
        (b"half", TYPE_OF_HALF, 999, 4, ["'half'", "unknown tensor type 999", "Q4_K_M"]),
        (b"half", TYPE_OF_HALF, 34, 4, ["'half' as TQ1_0", "does not run"]),
        (b"half", TYPE_OF_HALF, 8, 4, ["cannot be Q8_0 with the shape [3, 7]"]),
        (b"half", TYPE_OF_HALF + 4, 0, 8, ["do not follow"]),
        (b"half", 0, 5, 4, ["5 dimensions"]),
        (b"experts", 4, 2**63, 8, ["is incomplete"]),
        (b"experts", 4, 0, 8, ["cannot be F32"]),
        (b"GGUF", 0, 1, 4, ["version 1", "2 and 3"]),
        (b"GGUF", 4, 2**60, 8, ["damaged", "tensors"]),
        (b"a.text", 0, 13, 4, ["'a.text'", "unknown type 13"]),
        (b"a.text", 4, 2**62, 8, ["damaged", "header"]),
        (b"a.names", 8, 2**62, 8, ["damaged", "header"]),
    ],
)
def test_a_header_that_is_wrong_gets_one_line(path, after, offset, value, size, fragments):
    patch(path, after, offset, value, size)
    with refused(CheckpointError, str(path), *fragments):
        read_gguf(path)


@pytest.mark.parametrize(
    ("change", "fragment"),
    [
        (lambda _: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "Git LFS pointer"),
        (lambda _: b"<!doctype html><title>Not found</title>", "does not start as a GGUF"),
        (lambda content: b"tjgg" + content[4:], "GGML format"),
        (lambda content: content + bytes(64), "its header describes"),
        (lambda content: content.replace(b"half", b"norm"), "'norm' twice"),
        (lambda content: content.replace(b"a.ratio", b"a.count"), "'a.count' twice"),
    ],
)
def test_other_content_is_named_for_what_it_is(path, change, fragment):
    path.write_bytes(change(path.read_bytes()))
    with refused(CheckpointError, fragment):
        read_gguf(path)


def test_a_big_endian_file_is_refused(tmp_path):
    with refused(CheckpointError, "big-endian"):
        read_gguf(write_gguf(tmp_path / "model.gguf", endianess=gguf.GGUFEndian.BIG))
