"""Checkpoints in Kev's formats, written without torch."""

import pickle

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.checkpoint.adapters import random_adapter, tensor_program, write_archive
from tests.support.decoders import random_decoder, write_tokenizer

TEMPERATURE = 2.35


def random_head(hidden=64, size=24):
    rng, shapes = np.random.default_rng(5), {"weight": (size, hidden), "bias": (size,)}
    return {f"{side}.{part}": 0.3 * rng.standard_normal(shapes[part], np.float32) for side in "qk" for part in shapes}


def write_head(folder, head, **settings):
    def plain(value):
        return pickle.dumps(value, 2)[2:-1]

    tensors = b"".join(
        plain(name) + tensor_program(key, values.shape, tuple(step // 4 for step in values.strides))
        for key, (name, values) in enumerate(head.items())
    )
    program = plain({"temperature": TEMPERATURE} | settings) + plain("head") + b"}(" + tensors + b"us"
    write_archive(folder / "head.pt", b"\x80\x02" + program + b".", head.values())


def random_kev(folder, **options):
    """With whole weights: a backbone that has no language model's head."""
    path = random_decoder(folder, "qwen3_5", **options) / "model.safetensors"
    save_file({name[6:]: values for name, values in load_file(path).items() if name.startswith("model.")}, path)
    write_head(folder, random_head(), weights="full")
    return folder


def kev_adapter(folder, base):
    """Returns B @ A for each adapted tensor of the base. The adapter's tokenizer is not the base's."""
    products = random_adapter(folder, base, "base_model.model.", task_type="FEATURE_EXTRACTION")
    write_tokenizer(folder, labels=True)
    write_head(folder, random_head(), base=str(base), weights="lora")
    return products
