"""A GPU machine's figures, within eight minutes: `python -m benchmarks.gpu [PART...]`.

engine    Laya in `compensated` beside the official runtime's float32, and in `fp16` beside its float16
serving   `adjudge serve` beside `laya.serve`, at up to 64 clients
decoder   the shapes of Qwen3-8B and 0.6B in Q4_K_M, sampling in 1, 8 and 64 streams, and F16 beside transformers
encoders  an embedder, a reranker and two classifiers beside transformers
vulkan    Laya on Vulkan beside the official runtime on CUDA
cores     Laya on the CPU backend, on 1 to 16 cores
compile   Laya in `fp16` beside the official runtime's torch.compile backend

It needs no network: checkpoints have seeded weights in the published shapes. Each part has a process and a share of the
time, and prints each figure as it comes. First, all checkpoints are written and their kernels compiled side by side.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from adjudge.backends.cuda.driver import list_gpus
from adjudge.backends.cuda.modes import modes_of
from benchmarks import gpu_decoders, gpu_encoders, gpu_laya, vulkan
from tests.support import recorded
from tests.support.gpu_jobs import prepare_environment, run_within

Step = Callable[[argparse.Namespace], None]

_SECONDS = 450  # which leaves time to install, and to stop
_PREPARING_SHARE = 0.3
# Each part, its share of the time that is left when it starts, and what it needs prepared.
PARTS: dict[str, tuple[Step, int, Step]] = {
    "engine": (gpu_laya.in_process, 3, gpu_laya.prepare),
    "serving": (gpu_laya.serving, 4, gpu_laya.prepare),
    "decoder": (gpu_decoders.measure, 4, gpu_decoders.prepare),
    "encoders": (gpu_encoders.measure, 2, gpu_encoders.prepare),
    "vulkan": (vulkan.measure, 2, gpu_laya.prepare),
    "cores": (gpu_laya.cores, 1, gpu_laya.prepare),
    "compile": (gpu_laya.compiled, 3, gpu_laya.prepare),
}


def parse_options() -> argparse.Namespace:
    parser = gpu_laya.workload_parser(__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help="the default is all")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tries this script out")
    parser.add_argument("--seconds", type=float, default=_SECONDS, help="for the whole run")
    for hidden in "--scratch", "--prepare", "--measure":  # for the processes that it starts
        parser.add_argument(hidden, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown part: {', '.join(unknown)}")
    gpus = list_gpus() if options.device == "cuda" else []
    if options.device == "cuda" and not gpus:
        sys.exit("no NVIDIA GPU is visible")
    options.precisions = ["compensated" if "compensated" in modes_of(gpus[0]) else "fp32", "fp16"] if gpus else ["fp32"]
    options.parts = options.parts or [name for name in PARTS if gpus or name not in ("vulkan", "compile")]
    options.tickets, options.peer_device = recorded.requests("tickets-250")[: options.count], options.device
    return options


def run_parts(options: argparse.Namespace, scratch: str) -> dict[str, str | None]:
    """Return what went wrong in each part."""
    deadline = time.monotonic() + options.seconds
    command = [sys.executable, "-m", "benchmarks.gpu", *sys.argv[1:], "--scratch", scratch]

    def prepare(name: str) -> str | None:
        return run_within(_PREPARING_SHARE * options.seconds, [*command, "--prepare", name])

    needing = list({PARTS[name][2]: name for name in options.parts}.values())
    with ThreadPoolExecutor() as pool:
        problems = {f"preparing {name}": each for name, each in zip(needing, pool.map(prepare, needing), strict=True)}
    for place, name in enumerate(options.parts):
        # A part may take half as much again as its share. Those that matter most come first.
        share = min(1, 1.5 * PARTS[name][1] / sum(PARTS[later][1] for later in options.parts[place:]))
        print(f"\n## {name}", flush=True)
        problems[name] = run_within(share * (deadline - time.monotonic()), [*command, "--measure", name])
    return problems


def main() -> None:
    options = parse_options()
    if options.scratch:
        options.scratch = Path(options.scratch)
        step = PARTS[options.prepare][2] if options.prepare else PARTS[options.measure][0]
        step(options)
        return
    prepare_environment()
    print(f"{', '.join(map(str, list_gpus())) or 'No GPU'}, and {len(os.sched_getaffinity(0))} cores", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        problems = [f"{name} {problem}" for name, problem in run_parts(options, scratch).items() if problem]
    sys.exit("\n".join(["", *problems]) if problems else 0)


if __name__ == "__main__":
    main()
