"""Vulkan beside the official runtime on CUDA, on one NVIDIA GPU: `python -m benchmarks.vulkan`.

`fp32` meets its float32, and `fp16` its float16, with the calls and the columns of `benchmarks.gpu`. The target for
`fp32` is a ratio of 0.8. On another maker's GPU, the peer runs on torch's ROCm build, or with `--peer-device cpu`.
"""

import argparse
import io
import sys
import tempfile
from contextlib import nullcontext, redirect_stdout
from pathlib import Path

from adjudge.backends.webgpu.adapters import KINDS, list_adapters
from benchmarks import gpu_laya
from tests.support import recorded
from tests.support.gpu_jobs import prepare_environment


def measure(options: argparse.Namespace, device: str | None = None, try_out: bool = False) -> None:
    if not (adapters := [each for each in list_adapters() if device in (None, each.flag)]):
        sys.exit("no such adapter is visible; see `adjudge info`")
    adapter = min(adapters, key=lambda each: [*KINDS.values()].index(each.kind))
    if adapter.kind == "software" and not try_out:
        sys.exit(f"{adapter} is a software driver, whose speed says nothing about a GPU's")
    options.device = adapter.flag
    print(f"{adapter}, {adapter.driver}; the peer is on {options.peer_device}")
    with redirect_stdout(io.StringIO()) if try_out else nullcontext():
        folder, truth = gpu_laya.prepared(options)
        precisions = adapter.precisions if options.peer_device == "cuda" else ["fp32"]
        errors = [gpu_laya.compare(options, folder, truth, precision, "eager") for precision in precisions]
    print(f"\nfp32 is {errors[0]:.4f} from the float32 answers")
    gpu_laya.require_exact(errors[0])


def main() -> None:
    parser = gpu_laya.workload_parser(__doc__)
    parser.add_argument("--device", help="such as vulkan:1; the default is the best adapter")
    parser.add_argument("--peer-device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--try-out", action="store_true", help="on any adapter, check the answers and print no times")
    options = parser.parse_args()
    prepare_environment()
    options.tickets = recorded.requests("tickets-250")[: options.count]
    if options.try_out:
        options.tickets[0]["questions"] = {"refund": options.tickets[0]["questions"]["refund"]}
    with tempfile.TemporaryDirectory() as scratch:
        options.scratch = Path(scratch)
        gpu_laya.write_checkpoint(options.scratch, options.size)
        measure(options, options.device, options.try_out)


if __name__ == "__main__":
    main()
