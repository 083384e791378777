"""The official runtime, its ONNX agent on ONNX Runtime and on OpenVINO, and llama-server, on the CPU.

Each `open_*` returns a function from states and questions to wire-form results.
"""

import os
import socket
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import httpx

from tests.server.process import HOST, wait_until
from tests.support import llama_cpp

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

Engine = Callable[[list[Any], dict[str, Any]], list[dict[str, Any]]]

_INPUTS = ("input_ids", "attention_mask", "marker_pos", "marker_mask", "qtype")
# The peers pad a batch to its longest row. A pass for each state wastes least, and is their fastest setting.
_STATES_PER_PASS = 1


def open_official(checkpoint: Path, threads: int) -> Engine:
    import laya
    import torch

    torch.set_num_threads(threads)
    return _engine(laya.load(str(checkpoint), device="cpu"))


def open_onnx_runtime(checkpoint: Path, threads: int, rounding: str | None = None) -> Engine:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    path = _rounded(checkpoint, rounding) if rounding else _exported(checkpoint)
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return _onnx_agent(checkpoint, session)


def open_openvino(checkpoint: Path, threads: int, precision: str | None = "f32", int8: bool = False) -> Engine:
    """Without a `precision` it takes its default, which is bf16 where the processor has that."""
    import openvino

    settings = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    settings |= {"INFERENCE_PRECISION_HINT": precision} if precision else {}
    core = openvino.Core()
    model = core.read_model(_exported(checkpoint))
    if int8:  # as laya-openvino does it. The runtime then rounds activations too, where that is faster
        import nncf

        with redirect_stdout(sys.stderr):
            model = nncf.compress_weights(model)
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return _onnx_agent(checkpoint, SimpleNamespace(run=lambda _, inputs: request.infer(inputs).to_tuple()))


def open_llama_server(checkpoint: Path, threads: int, stack: ExitStack) -> Engine:
    """A natively built llama-server on the checkpoint as a Q8_0 GGUF, its fastest. It ends with the stack."""
    path = checkpoint.with_name(f"{checkpoint.name}-Q8_0.gguf")
    if not path.exists():
        llama_cpp.convert(checkpoint, path.with_suffix(".draft"), "q8_0", split="modern-bert").rename(path)
    flags = ["-np", 5, "-c", 4096, "-b", 2048, "-ub", 2048]  # so that a request's questions are one batch
    answer = serve_llama(path, threads, flags, stack)
    return lambda states, questions: [answer(state, questions) for state in states]


def serve_llama(
    path: Path, threads: int, options: list[object], stack: ExitStack
) -> Callable[[Any, dict[str, Any]], dict[str, Any]]:
    """Start llama-server on a decision GGUF, and return a function that posts a state and questions to it."""
    with socket.create_server((HOST, 0)) as free:
        port = free.getsockname()[1]
    flags = ["-m", path, "-t", threads, "--host", HOST, "--port", port, "--offline", "--poll", 0, "--cache-ram", 0]
    command = [llama_cpp.tool("llama-server"), *map(str, flags + options)]
    server = stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL))
    stack.callback(server.terminate)
    client = stack.enter_context(httpx.Client(base_url=f"http://{HOST}:{port}", timeout=600, trust_env=False))

    def is_ready() -> bool:
        with suppress(httpx.TransportError):
            return client.get("/health").is_success
        return False

    def answer(state: Any, questions: dict[str, Any]) -> dict[str, Any]:
        return client.post("/v1/systemone", json={"state": state, "questions": questions}).raise_for_status().json()

    wait_until(is_ready, 300)
    return answer


def _engine(agent: Any) -> Engine:
    return lambda states, questions: agent.predict_batch(states, questions, batch_size=_STATES_PER_PASS)


def _onnx_agent(checkpoint: Path, session: object) -> Engine:
    """The agent opens a session with no say over its threads, so it is handed a ready one."""
    from laya.onnx_agent import ONNXAgent

    with patch("onnxruntime.InferenceSession", return_value=session):
        return _engine(ONNXAgent(str(checkpoint), _exported(checkpoint)))


def _exported(checkpoint: Path) -> str:
    """The official model as an ONNX graph, kept beside the stand-in."""
    folder = checkpoint.with_name(f"{checkpoint.name}-onnx")
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch, warnings.catch_warnings(action="ignore"):
            (draft := Path(scratch, "draft")).mkdir()
            _export(checkpoint, draft / "laya.onnx")
            draft.rename(folder)
    return str(folder / "laya.onnx")


def _rounded(checkpoint: Path, rounding: str) -> str:
    """The graph in int8: "dynamic" has a scale for each matrix, and "blocks" one for each 32 values, as we do."""
    import onnx
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.quantization.matmul_nbits_quantizer import DefaultWeightOnlyQuantConfig, MatMulNBitsQuantizer

    source = _exported(checkpoint)
    target = Path(source).with_name(f"{rounding}.onnx")
    if not target.exists():
        model, draft = onnx.load(source), target.with_suffix(".draft")
        del model.graph.value_info[:]  # the exporter's shapes trip the quantizer's own inference
        if rounding == "dynamic":
            quantize_dynamic(model, draft, op_types_to_quantize=["MatMul"])
        else:
            config = DefaultWeightOnlyQuantConfig(block_size=32, is_symmetric=True, accuracy_level=4, bits=8)
            (quantizer := MatMulNBitsQuantizer(model, bits=8, algo_config=config)).process()
            onnx.save(quantizer.model.model, draft, format="protobuf")
        draft.rename(target)
    return str(target)


def _export(checkpoint: Path, target: Path) -> None:
    import laya
    import torch

    model = laya.load(str(checkpoint), device="cpu").model.eval()
    ids, markers = torch.ones(2, 150, dtype=torch.long), torch.ones(2, 3, dtype=torch.long)
    example = (ids, ids.clone(), markers, markers.bool(), torch.zeros(2, dtype=torch.long))
    rows, tokens, options = (torch.export.Dim(name) for name in ("rows", "tokens", "options"))
    shapes = [{0: rows, 1: tokens}] * 2 + [{0: rows, 1: options}] * 2 + [{0: rows}]
    names = {"input_names": _INPUTS, "output_names": ["logits", "act_logits"]}
    torch.onnx.export(model, example, target, dynamic_shapes=shapes, opset_version=18, verbose=False, **names)
