"""Trained encoders beside their peers, from text to result: `python -m benchmarks.encoders DATA`.

DATA is a folder with banking77's `banking77-train.csv` and `banking77-test.csv`, whose columns are text and label.
Engines take turns on the same texts, and a ratio is the median over the rounds. Each peer keeps its fastest batch size.
"""

import argparse
import csv
import random
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

import adjudge
from adjudge.backends.cpu.abi import BF16_ISAS
from adjudge.backends.cpu.machine import default_threads
from adjudge.backends.cpu.self_check import chosen_isa
from benchmarks.encoder_peers import Encoder, Peer, open_onnx_runtime, open_openvino, open_torch
from benchmarks.report import print_row

ENCODERS = {
    "embed": Encoder("sentence-transformers/all-MiniLM-L6-v2", "embed"),
    "rerank": Encoder("cross-encoder/ms-marco-MiniLM-L6-v2", "rerank"),
    "classify": Encoder("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "classify"),
    "nli": Encoder("MoritzLaurer/deberta-v3-base-zeroshot-v2.0", "classify"),
}
# The texts of a round: sent one at a time, and sent together.
_TEXTS = {"embed": (48, 256), "rerank": (32, 192), "classify": (16, 96), "nli": (6, 32)}
_QUERY = "Why was my card payment declined?"
_BATCH_SIZES = (8, 16, 32, 64)
_SPIN_SECONDS = 0.25  # for which an engine's threads may go on spinning


def read_rows(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    random.Random(0).shuffle(rows)
    return rows


def as_inputs(name: str, texts: list[str]) -> list[Any]:
    if name == "rerank":
        return [(_QUERY, text) for text in texts]
    return [(text, "This is about a card payment.") for text in texts] if name == "nli" else texts


def open_ours(encoder: Encoder, precision: str, threads: int) -> Peer:
    model = adjudge.load(encoder.repo, device="cpu", precision=precision, threads=threads)
    if encoder.task == "embed":
        return lambda texts, _: model.embed(texts)
    if encoder.task == "rerank":
        return lambda pairs, _: model.rerank(_QUERY, [text for _, text in pairs])[:, None]
    return lambda inputs, _: np.array(
        [[shares[label] for label in sorted(shares)] for shares in model.classify(inputs)]
    )


def open_engines(name: str, threads: int, calibration: list[Any]) -> dict[str, Peer]:
    """The labels of both classifiers are in alphabetical order, as `open_ours` sorts them."""
    encoder = ENCODERS[name]
    peers = {
        "torch": open_torch(encoder, threads),
        "ONNX Runtime": open_onnx_runtime(encoder, threads),
        "OpenVINO": open_openvino(encoder, threads),
        "ONNX Runtime int8": open_onnx_runtime(encoder, threads, int8=True),
        "OpenVINO int8": open_openvino(encoder, threads, calibration),
    }
    if encoder.task == "classify":
        peers = {label: _with_softmax(peer) for label, peer in peers.items()}
    modes = ["fp32", "bf16", "int8"] if chosen_isa() in BF16_ISAS else ["fp32", "int8"]
    return {f"adjudge {mode}": open_ours(encoder, mode, threads) for mode in modes} | peers


def _with_softmax(peer: Peer) -> Peer:
    def shares(inputs: list[Any], size: int) -> np.ndarray:
        weights = np.exp(peer(inputs, size))
        return weights / weights.sum(axis=1, keepdims=True)

    return shares


def seconds(work: Callable[..., object], *arguments: Any) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def one_at_a_time(engine: Peer, inputs: list[Any]) -> None:
    for each in inputs:
        engine([each], 1)


def best_size(label: str, engine: Peer, inputs: list[Any]) -> int:
    engine(inputs, 32)
    sizes = [size for size in _BATCH_SIZES if size <= len(inputs)]
    return 0 if label.startswith("adjudge") else min(sizes, key=lambda size: seconds(engine, inputs, size))


def compare_speed(name: str, engines: dict[str, Peer], texts: list[str], rounds: int) -> None:
    few, many = _TEXTS[name]
    sample = as_inputs(name, texts[:many])
    sizes = {label: best_size(label, engine, sample) for label, engine in engines.items()}
    times: dict[str, list[tuple[float, float]]] = {label: [] for label in engines}
    for turn in range(1, rounds + 1):
        inputs = as_inputs(name, texts[turn * many : (turn + 1) * many])
        for label, engine in engines.items():
            time.sleep(_SPIN_SECONDS)
            engine(sample[:1], 1)
            alone = seconds(one_at_a_time, engine, inputs[:few]) / few
            times[label].append((alone, seconds(engine, inputs, sizes[label]) / many))

    exact = engines["torch"](sample, 32)
    print(f"\n{ENCODERS[name].repo}\n")
    columns = ["Engine", "One text, ms", "adjudge's speed over it", "Batches, texts/s", "adjudge's speed over it"]
    print_row([*columns, "Mean change from torch", "Largest"], header=True)
    for label, engine in engines.items():
        own, ours = np.array(times[label]), np.array(times["adjudge int8" if "int8" in label else "adjudge fp32"])
        (alone, batched), ratios = np.median(own, axis=0), [median(column) for column in (own / ours).T]
        changes = np.abs(engine(sample, sizes[label]) - exact)
        speeds = [f"{1000 * alone:.1f}", f"{ratios[0]:.2f}", f"{1 / batched:.0f}", f"{ratios[1]:.2f}"]
        print_row([label, *speeds, f"{changes.mean():.1e}", f"{changes.max():.1e}"])


def compare_accuracy(engines: dict[str, Peer], rows: list[dict[str, str]]) -> None:
    """Each text gets the label whose name has the nearest embedding."""
    labels = sorted({row["label"] for row in rows})
    print(f"\nbanking77, {len(rows):,} test rows\n")
    print_row(["Engine", "Accuracy"], header=True)
    for label, engine in engines.items():
        names = engine([each.replace("_", " ") for each in labels], 32)
        nearest = (engine([row["text"] for row in rows], 32) @ names.T).argmax(axis=1)
        print_row([label, f"{np.mean([labels[i] == row['label'] for i, row in zip(nearest, rows, strict=True)]):.2%}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--models", nargs="+", choices=ENCODERS, default=list(ENCODERS))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--accuracy", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    train, test = (read_rows(options.data / f"banking77-{split}.csv") for split in ("train", "test"))
    for name in options.models:
        engines = open_engines(name, options.threads, as_inputs(name, [row["text"] for row in train[:100]]))
        compare_speed(name, engines, [row["text"] for row in test], options.rounds)
        if name == "embed" and options.accuracy:
            chosen = {label: engine for label, engine in engines.items() if "int8" in label or "adjudge" in label}
            compare_accuracy(chosen, test)


if __name__ == "__main__":
    main()
