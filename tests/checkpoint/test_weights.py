"""Weights files: whatever is wrong with one is told in a line, before any kernel runs."""

import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file

import adjudge
from adjudge import CheckpointError
from tests.checkpoint.helpers import (
    INDEX,
    WEIGHTS,
    answers,
    edit_weights,
    join_weights,
    refused,
    shard,
    split_weights,
)
from tests.support.properties import examples

WQKV = "encoder.layers.1.attn.Wqkv.weight"

DAMAGE = {
    "empty": (lambda file: b"", "incomplete"),
    "cut in the length": (lambda file: file[:5], "incomplete"),
    "cut in the header": (lambda file: file[:500], "incomplete"),
    "cut in half": (lambda file: file[: len(file) // 2], "incomplete"),
    "without its last 4 KB": (lambda file: file[:-4096], "incomplete"),
    "without its last byte": (lambda file: file[:-1], "incomplete"),
    "a resumed download that repeats some bytes": (lambda file: file[:100_000] + file[90_000:], "damaged"),
    "one byte too long": (lambda file: file + b"\0", "damaged"),
    "allocated but never written": (lambda file: bytes(len(file)), "damaged"),
    "an error page": (lambda file: b"<!DOCTYPE html><title>502 Bad Gateway</title>", "damaged"),
    "a header that is not an object": (lambda file: join_weights([], b""), "damaged"),
    "a header that is not UTF-8": (lambda file: file[:12] + b"\xff" + file[13:], "damaged"),
    "a header nested without end": (lambda file: (10**5).to_bytes(8, "little") + b'{"a":' * 20_000, "damaged"),
}


@pytest.mark.parametrize(("damage", "verdict"), DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_file_is_named(folder, damage, verdict):
    path = folder / WEIGHTS
    path.write_bytes(damage(path.read_bytes()))
    with refused(CheckpointError, f"{path} is {verdict}", "download it again"):
        adjudge.load(folder)


def test_a_header_length_that_ends_inside_the_padding_is_refused(folder):
    """The header still parses, and every value would be read two bytes early."""
    header, body = split_weights((folder / WEIGHTS).read_bytes())
    (folder / WEIGHTS).write_bytes(join_weights(header, b"  " + body))
    with refused(CheckpointError, "is damaged"):
        adjudge.load(folder)


NUMBERS = st.sampled_from([-1, 0, 1, 2, 127, 128, 129, 2**31, 2**32, 2**48, 2**63, 2**64]) | st.integers(0, 10**6)
FIELDS = st.one_of(
    st.tuples(st.just("dtype"), st.sampled_from(["F32", "F64", "I16", "F8_E4M3", "", "f16\n", None, 2])),
    st.tuples(st.sampled_from(["shape", "data_offsets"]), st.lists(NUMBERS, max_size=3) | st.none() | st.floats()),
    st.tuples(st.just("data_offsets"), st.integers(-4, 4)),  # moves the tensor by so many bytes
)


@pytest.fixture(scope="module")
def mutable(small, tmp_path_factory):
    """A folder to write mutants into, the original weights file, and its answers."""
    folder = shutil.copytree(small, tmp_path_factory.mktemp("mutants") / "model")
    return folder, (small / WEIGHTS).read_bytes(), answers(small)


def assert_refused_or_unchanged(mutable, file):
    folder, _, original = mutable
    (folder / WEIGHTS).unlink()  # an earlier example's mapping of it may still be alive
    (folder / WEIGHTS).write_bytes(file)
    try:
        assert answers(folder) == original
    except CheckpointError as error:
        assert WEIGHTS in str(error) and len(str(error).splitlines()) == 1


@examples(150)
@given(data=st.data(), field=FIELDS)
def test_no_change_to_a_header_entry_changes_the_answers(mutable, data, field):
    (header, body), (key, value) = split_weights(mutable[1]), field
    entry = header[data.draw(st.sampled_from(sorted(header)))]
    entry[key] = [offset + value for offset in entry[key]] if key != "dtype" and type(value) is int else value
    assert_refused_or_unchanged(mutable, join_weights(header, body))


@examples(150)
@given(data=st.data(), byte=st.integers(0, 255))
def test_no_change_to_a_header_byte_changes_the_answers(mutable, data, byte):
    file = bytearray(mutable[1])
    file[data.draw(st.integers(0, 7) | st.integers(8, 7 + int.from_bytes(file[:8], "little")))] = byte
    assert_refused_or_unchanged(mutable, file)


MISMATCHES = {
    "missing": ({WQKV: None}, ["does not match its config", f"lacks the tensor {WQKV}"]),
    "transposed": ({WQKV: np.zeros((128, 384), "f2")}, [f"{WQKV} has shape [128, 384], not [384, 128]"]),
    "flat": ({WQKV: np.zeros(384 * 128, "f2")}, [f"{WQKV} has shape [49152]"]),
    "empty": ({WQKV: np.zeros((0, 128), "f2")}, [f"{WQKV} has shape [0, 128]"]),
    "quantized": ({WQKV: np.zeros((384, 128), "i1")}, [f"{WQKV} is stored as I8", "F32, F16, BF16"]),
    "double": ({WQKV: np.zeros((384, 128), "f8")}, [f"{WQKV} is stored as F64"]),
    "extra": ({"lora_A\n.weight": np.zeros(4, "f2")}, ["no place for the tensor 'lora_A\\n.weight'"]),
}


@pytest.mark.parametrize(("changes", "fragments"), MISMATCHES.values(), ids=MISMATCHES)
def test_a_tensor_that_does_not_fit_is_named(folder, changes, fragments):
    edit_weights(folder, changes)
    with refused(CheckpointError, WEIGHTS, *fragments):
        adjudge.load(folder)


@pytest.mark.parametrize("name", [WQKV, "scorer.3.weight", "act_head.2.weight"])
def test_weights_that_are_not_numbers_give_an_error_and_no_answer(folder, name):
    edit_weights(folder, {name: load_file(folder / WEIGHTS)[name] * np.float16("nan")})
    with refused(CheckpointError, "not a number", "weights are damaged"):
        answers(folder)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("misalignment", [1, 2, 7])
def test_tensors_may_start_at_any_byte(small, folder, dtype, misalignment):
    edit_weights(folder, {name: values.astype(dtype) for name, values in load_file(small / WEIGHTS).items()})
    aligned = answers(folder)
    (folder / WEIGHTS).write_bytes(join_weights(*split_weights((folder / WEIGHTS).read_bytes()), misalignment))
    assert answers(folder) == aligned
    assert answers(folder, precision="fp32") == answers(small, precision="fp32")  # which is alike for every format


def test_shards_give_the_same_answers(small, folder):
    shard(folder, 3)
    assert answers(folder) == answers(small)


def index_of(*files):
    return '{"weight_map": {' + ", ".join(f'"{i}": "{file}"' for i, file in enumerate(files)) + "}}"


SHARD_DAMAGE = {
    "a shard is missing": (lambda index, a, b: b.unlink(), "00002-of-00002.safetensors is missing"),
    "a shard is cut": (lambda index, a, b: b.write_bytes(b.read_bytes()[:-1]), "00002.safetensors is incomplete"),
    "a shard is a copy of another": (lambda index, a, b: shutil.copy(a, b), "two of its shards hold"),
    "the index is missing": (lambda index, a, b: index.unlink(), f"{INDEX} is missing"),
    "the index omits a shard": (lambda index, a, b: index.write_text(index_of(a.name)), "lacks the tensor"),
    "the index leaves the folder": (lambda index, a, b: index.write_text(index_of(f"../model/{a.name}")), "weight_map"),
}


@pytest.mark.parametrize(("damage", "fragment"), SHARD_DAMAGE.values(), ids=SHARD_DAMAGE)
def test_damaged_shards_are_named(folder, damage, fragment):
    damage(folder / INDEX, *(folder / file for file in shard(folder, 2)))
    with refused(CheckpointError, fragment):
        adjudge.load(folder)


def test_a_pickle_is_not_read(folder):
    (folder / WEIGHTS).rename(folder / "pytorch_model.bin")
    with refused(CheckpointError, "only as a pickle", WEIGHTS):
        adjudge.load(folder)
