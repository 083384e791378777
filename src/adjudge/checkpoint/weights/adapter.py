"""A LoRA adapter as PEFT saves it, and its base's weights with the adapter merged in."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from adjudge.checkpoint.config import damaged, read_config
from adjudge.checkpoint.location import ADAPTER_CONFIG, ADAPTER_WEIGHTS, KEV_HEAD, TRANSFORMERS_CONFIG
from adjudge.checkpoint.weights.formats import PLAIN_FORMATS
from adjudge.checkpoint.weights.pickles import read_pickle
from adjudge.checkpoint.weights.safetensors import read_tensors
from adjudge.checkpoint.weights.tensor import Floats, Tensor, Weights
from adjudge.errors import CheckpointError, quote

# What leads a name depends on the class that was adapted: a backbone, a language model or a multimodal one.
_WRAPPERS = re.compile(r"(?:(?:base_model|model|language_model)\.)*")
_FACTOR = re.compile(r"(.+)\.lora_([AB])\.weight")
_LAYER = re.compile(r"layers\.(\d+)\.(.+)\.weight")
_Alpha = Annotated[float, msgspec.Meta(ge=-1e9, le=1e9)]
# Settings that change what the saved tensors mean.
_UNSUPPORTED = (
    *("use_dora", "use_qalora", "use_bdlora", "fan_in_fan_out", "lora_bias", "layer_replication", "target_parameters"),
    *("trainable_token_indices", "alora_invocation_tokens", "arrow_config"),
)


class AdapterConfig(msgspec.Struct):
    peft_type: Literal["LORA"]
    task_type: Literal["CAUSAL_LM", "FEATURE_EXTRACTION"] | None = None
    base_model_name_or_path: str | None = None
    revision: str | None = None
    lora_alpha: _Alpha = 8
    alpha_pattern: dict[Annotated[str, msgspec.Meta(pattern=r"^[\w.]+\Z")], _Alpha] | None = None
    use_rslora: bool = False
    init_lora_weights: bool | Literal["gaussian", "eva", "orthogonal"] = True  # the other ways also change the base
    target_modules: list[str] | str | None = None
    exclude_modules: Any = None
    layers_to_transform: Any = None


def read_adapter_config(folder: Path) -> AdapterConfig:
    """Read an adapter's config. A base that Kev's head names replaces the config's own."""
    path = folder / ADAPTER_CONFIG
    config, settings = read_config(path, AdapterConfig), read_config(path, dict[str, Any])
    used = next((name for name in _UNSUPPORTED if settings.get(name)), None)
    if used:
        raise CheckpointError(f"{path} sets {used}, which adjudge cannot merge; merge the adapter with PEFT")
    if (folder / KEV_HEAD).exists():
        head = read_pickle(folder / KEV_HEAD)
        if isinstance(head, dict) and isinstance(base := head.get("base"), str):
            revision = head.get("base_revision")
            config.base_model_name_or_path, config.revision = base, revision if isinstance(revision, str) else None
    elif config.task_type == "FEATURE_EXTRACTION":
        raise CheckpointError(
            f"{folder / KEV_HEAD} is missing: this adapter was trained for a head of its own, as Kev's are; "
            "download it again"
        )
    return config


@dataclass(frozen=True)
class _Update:
    down: Tensor  # [rank, in]
    up: Tensor  # [out, rank]
    scale: float


class Merged:
    """The base's tensors under their own names. Nothing is computed until rows are asked for."""

    def __init__(self, base: Weights, adapter: Path | None = None) -> None:
        self.tensors = dict(base.tensors)
        self.updates: dict[str, _Update] = {}
        if adapter is not None:
            self._apply(base.path.parent, adapter)

    def rows(self, name: str, rows: Any = slice(None)) -> Floats:
        """Return merged rows in float32, so that the caller rounds once. `rows` is a slice or an array of indices."""
        values = self.tensors[name][rows].to_float32()
        update = self.updates.get(name)
        if update:
            change = update.up[rows].to_float32() @ update.down.to_float32()
            return np.asarray(values + change * np.float32(update.scale))
        return values

    def _apply(self, base: Path, adapter: Path) -> None:
        config, path = read_adapter_config(adapter), adapter / ADAPTER_WEIGHTS
        if not path.exists() and path.with_suffix(".bin").exists():
            raise CheckpointError(f"{adapter} has its weights only as a pickle; save them as {ADAPTER_WEIGHTS}")
        names = {bare_name(name): name for name in self.tensors}

        def wrong_base(detail: str) -> CheckpointError:
            wanted = config.base_model_name_or_path
            fix = f"it was trained on {quote(wanted, 100)}" if wanted else "give the model that it was trained on"
            return CheckpointError(f"the adapter {adapter} does not fit the base {base}: {detail}; {fix}")

        def place(name: str, shape: tuple[int, ...]) -> str:
            if name not in names:
                raise wrong_base(f"the base has no {quote(name)}")
            found = self.tensors[names[name]].shape
            if found != shape:
                raise wrong_base(f"{quote(name)} is {list(shape)} in the adapter and {list(found)} in the base")
            return names[name]

        own = {bare_name(name).replace(".base_layer.", "."): tensor for name, tensor in read_tensors(path).items()}
        for name, tensor in own.items():
            factor = _FACTOR.fullmatch(name)
            tied = name == "embed_tokens.weight" and "lm_head.weight" not in names
            if tensor.format not in PLAIN_FORMATS or tied or (factor is None and "lora_" in name):
                raise CheckpointError(f"{path} has {quote(name)}, which adjudge cannot merge; merge it with PEFT")
            if factor is None:  # a tensor that was trained whole
                self.tensors[place(name, tensor.shape)] = tensor
                continue
            down, up = (own.get(f"{factor[1]}.lora_{side}.weight") for side in "AB")
            if not (down and up and len(down.shape) == 2 and down.size and up.shape[1:] == down.shape[:1]):
                raise damaged(path, f"the two factors of {quote(factor[1])} do not fit each other")
            stored = place(f"{factor[1]}.weight", (up.shape[0], down.shape[1]))
            self.updates[stored] = _Update(down, up, _scale(config, factor[1], down.shape[0]))
        if not self.updates:
            raise damaged(path, "it has no LoRA weights")
        skipped = _skipped_layer(config, _depth(base), names, self.updates)
        if skipped:
            raise wrong_base(f"it has no weights for {quote(skipped)}")


def bare_name(name: str) -> str:
    return _WRAPPERS.sub("", name, count=1)


def _is_named(module: str, pattern: str) -> bool:
    return f".{module}".endswith(f".{bare_name(pattern)}")


def _scale(config: AdapterConfig, module: str, rank: int) -> float:
    own = (alpha for pattern, alpha in (config.alpha_pattern or {}).items() if _is_named(module, pattern))
    return next(own, config.lora_alpha) / (math.sqrt(rank) if config.use_rslora else rank)


class _Depth(msgspec.Struct):
    num_hidden_layers: int = 0
    text_config: "_Depth | None" = None


def _depth(base: Path) -> int:
    config = read_config(base / TRANSFORMERS_CONFIG, _Depth)
    return (config.text_config or config).num_hidden_layers


def _skipped_layer(
    config: AdapterConfig, depth: int, names: Mapping[str, str], updates: Mapping[str, _Update]
) -> str | None:
    """A matrix that training would have adapted, had its base been as deep as this one."""
    if not isinstance(config.target_modules, list) or config.exclude_modules or config.layers_to_transform is not None:
        return None
    layers = {name: found for name in names if (found := _LAYER.fullmatch(name))}
    adapted = {found[2] for name, found in layers.items() if names[name] in updates}
    for name, found in layers.items():
        expected = found[2] in adapted and int(found[1]) < depth and names[name] not in updates
        if expected and any(_is_named(name.removesuffix(".weight"), target) for target in config.target_modules):
            return name
    return None
