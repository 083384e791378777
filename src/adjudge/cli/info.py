"""`adjudge info`"""

import logging
from collections import Counter
from typing import Any

from adjudge.backends.cpu.abi import supported_isas
from adjudge.backends.cpu.machine import default_threads, processor_name
from adjudge.backends.cpu.self_check import chosen_isa
from adjudge.backends.cuda.driver import list_gpus
from adjudge.backends.cuda.modes import modes_of
from adjudge.backends.webgpu.adapters import list_adapters
from adjudge.checkpoint.sources.source import locate
from adjudge.cli.options import Json, ModelArgument, ModelOption, Variant, one_model
from adjudge.cli.output import print_json, print_table
from adjudge.errors import DeviceError
from adjudge.families.causal import CausalFamily
from adjudge.families.embedder import Embedder
from adjudge.families.family import EncoderFamily, Family
from adjudge.families.text_encoder import TextEncoder
from adjudge.families.trained import Trained
from adjudge.loading.families import catalog, open_family
from adjudge.plan.cache import PAGE_TOKENS, page_values, slot_floats
from adjudge.plan.ops import Plan
from adjudge.settings import DEFAULT_CONTEXT
from adjudge.version import __version__


def info(source: ModelArgument = None, model: ModelOption = None, variant: Variant = None, json: Json = False) -> None:
    """Describe this machine and, if one is named, a model."""
    report: dict[str, Any] = {"version": __version__, "cpu": _describe_cpu(), "gpus": _describe_gpus()}
    source = one_model(source, model)
    if source is not None or variant is not None:
        report["model"] = _describe_model(source, variant)
    if json:
        print_json(report)
    else:
        print_table(_rows(report))


def _describe_cpu() -> dict[str, Any]:
    return {"name": processor_name(), "threads": default_threads(), "isa": chosen_isa(), "isas": supported_isas()}


def _describe_gpus() -> dict[str, Any]:
    """By their names for --device."""
    gpus: dict[str, Any] = {}
    for describe in _describe_cuda, _describe_adapters:
        try:
            gpus |= describe()
        except DeviceError as error:
            logging.getLogger("adjudge").warning("%s", error)
    return gpus


def _describe_cuda() -> dict[str, Any]:
    return {
        f"cuda:{gpu.index}": {
            "name": gpu.name,
            "capability": str(gpu.capability / 10),
            "multiprocessors": gpu.multiprocessors,
            "memory_mib": gpu.memory // 2**20,
            "precisions": modes_of(gpu),
        }
        for gpu in list_gpus()
    }


def _describe_adapters() -> dict[str, Any]:
    return {
        each.flag: {"name": each.name, "kind": each.kind, "driver": each.driver, "precisions": each.precisions}
        for each in list_adapters()
    }


def _describe_model(source: str | None, variant: str | None) -> dict[str, Any]:
    family = open_family(locate(source, variant, catalog()))
    if not isinstance(family, Trained):
        return _describe_family(family)
    return {
        "name": family.location.name,
        "folder": str(family.location.folder),
        "family": family.name,
        "questions": [question.id for question in family.questions],
        "base": _describe_family(family.base) | {"revision": family.config.base.revision},
    }


def _describe_family(family: Family) -> dict[str, Any]:
    location = family.location
    if isinstance(family, CausalFamily):
        return _describe_decoder(family)
    assert isinstance(family, EncoderFamily)
    return {
        "name": location.name,
        "folder": str(location.folder),
        **({"file": location.file.name} if location.file else {}),
        "family": family.name,
        "parameters": family.parameters,
        "weights": _formats(family.plan)[0],
        "max_len": family.budget.max_len,
        "head_max_len": family.budget.head_max_len,
        "max_positions": family.max_positions,
        "questions": [question.id for question in family.questions] or None,
        **(_describe_head(family) if isinstance(family, TextEncoder) else {}),
    }


def _describe_head(family: TextEncoder) -> dict[str, Any]:
    if not isinstance(family, Embedder):
        return {"labels": family.labels}
    return {
        "dimensions": family.dimensions,
        "pooling": family.head.modes,
        "prompts": [name for name, text in family.prompts.items() if text] or None,
    }


def _describe_decoder(family: CausalFamily) -> dict[str, Any]:
    location, decoder, tokenizer, plan = family.location, family.decoder, family.tokenizer, family.trace(1)
    return {
        "name": location.name,
        "folder": str(location.folder),
        "file": location.file and location.file.name,
        "architecture": decoder.architecture,
        "family": family.name,
        "parameters": family.parameters,
        "weights": _formats(plan)[0],
        "formats": _formats(plan),
        "layers": decoder.layers,
        "hidden_size": decoder.hidden_size,
        "vocabulary": decoder.vocabulary_size,
        "context": min(decoder.max_positions, family.usual_max_len or DEFAULT_CONTEXT),
        "max_positions": decoder.max_positions,
        "cache_values_per_token": page_values(plan) // PAGE_TOKENS,
        "recurrent_values": slot_floats(plan) or None,
        "chat_template": "ChatML (the model has none)" if tokenizer.template.is_fallback else "its own",
    }


def _formats(plan: Plan) -> list[str]:
    """The one that holds the most weights comes first."""
    formats: Counter[str] = Counter()
    by_address = {each.data.ctypes.data: each for op in plan.ops for each in op.tensors if each.name != "rope"}
    for tensor in by_address.values():  # tied embeddings count once
        formats[tensor.format] += tensor.size
    return [name for name, _ in formats.most_common()]


def _rows(report: dict[str, Any], prefix: str = "") -> list[tuple[str, str]]:
    rows = []
    for key, value in report.items():
        if isinstance(value, dict):
            rows += _rows(value, f"{prefix}{key} ")
        elif value is not None:
            text = f"{value:,}" if isinstance(value, int) else value if isinstance(value, str) else ", ".join(value)
            rows.append((prefix + key, text))
    return rows
