"""Full-size GGUF files, made by llama.cpp's tools: perplexity beside its own, and resident memory."""

import json
import re
import subprocess
import sys
from pydoc_data.topics import topics

import numpy as np
import pytest

import adjudge
from adjudge.checkpoint.location import Location
from adjudge.checkpoint.text.tokenizer_files import open_tokenizer
from benchmarks.llm_files import gguf_file
from tests.support import llama_cpp

pytestmark = pytest.mark.verify

CONTEXT, CHUNKS = 512, 8
TEXT = " ".join(" ".join(topics[name].split()) for name in ("objects", "execmodel", "types"))


# Between them, these files hold every quantized format but Q2_K, for which SmolLM2 has no preset.
@pytest.mark.parametrize("preset", ["Q8_0", "Q4_0", "Q4_1", "Q4_K_M", "Q5_K_M", "Q3_K_S", "IQ4_XS"])
def test_perplexity_is_within_a_percent_of_llama_cpps(preset, tmp_path):
    path = gguf_file("smollm2", preset)
    (tmp_path / "text").write_text(TEXT, encoding="utf-8")
    flags = ["-m", path, "-f", tmp_path / "text", "-c", CONTEXT, "--chunks", CHUNKS, "--no-escape"]
    logs = (llama_cpp.run(llama_cpp.tool("llama-perplexity"), *flags) for _ in range(4))  # it may lose its last lines
    theirs = next(float(found[1]) for log in logs if (found := re.search(r"PPL = ([\d.]+)", log)))

    ids = np.reshape(open_tokenizer(Location("", path.parent, path)).encode(TEXT)[: CHUNKS * CONTEXT], (CHUNKS, -1))
    losses = []
    with adjudge.load(path, device="cpu") as model:
        for chunk in ids:  # llama.cpp scores the second half of each
            logits = model.logits(chunk.tolist())[CONTEXT // 2 : -1].astype(np.float64)
            chosen = logits[np.arange(len(logits)), chunk[CONTEXT // 2 + 1 :]]
            losses.append(np.log(np.exp(logits - chosen[:, None]).sum(axis=1)))
    ours = np.exp(np.mean(losses))
    print(f"{preset}: {ours:.4f}, llama.cpp {theirs:.4f}, {ours / theirs - 1:+.2%}")
    assert ours == pytest.approx(theirs, rel=0.01)


_GENERATE = """
import json, sys, adjudge
from concurrent.futures import ThreadPoolExecutor
model = adjudge.load(sys.argv[1], device="cpu", threads=2)
prompts = [[stream + 5] * (1000 if stream == 0 else 100) for stream in range(8)]
list(ThreadPoolExecutor(8).map(lambda ids: model.generate(ids, max_tokens=12, ignore_eos=True), prompts))
peak = next(1024 * int(row.split()[1]) for row in open("/proc/self/status") if row.startswith("VmHWM"))
print(json.dumps([peak, sum(len(ids) + 12 for ids in prompts)]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("model", "token_values"), [("smollm2", 30 * 2 * 192), ("qwen3-0.6b", 28 * 2 * 1024)])
@pytest.mark.parametrize(("preset", "value_bytes"), [("F16", 4), ("Q4_K_M", 2)])
def test_memory_is_at_most_the_file_the_cache_and_250_mb(model, token_values, preset, value_bytes):
    path = gguf_file(model, preset)
    peak, tokens = json.loads(subprocess.check_output([sys.executable, "-c", _GENERATE, path]))
    rest = peak - path.stat().st_size - tokens * token_values * value_bytes
    print(f"{model} {preset}: {rest / 1e6:.0f} MB beyond the file and the cache")
    assert rest <= 250e6
