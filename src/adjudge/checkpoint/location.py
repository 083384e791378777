"""Where a model's files are, and what they are called."""

from dataclasses import dataclass, field
from pathlib import Path

LAYA_CONFIG = "rl_agent_config.json"
TRANSFORMERS_CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
DECIDER_CONFIG = "decider_config.json"
TRAINED_CONFIG = "trained.json"
KEV_HEAD = "head.pt"
BASE_LABS_READOUT = "readout.json"
BASE_LABS_TEMPERATURES = "calibration.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
WORDPIECE_FILES = ("vocab.txt",)  # older folders have these, or the next, in place of TOKENIZER
BPE_FILES = ("vocab.json", "merges.txt")
ADDED_TOKENS = "added_tokens.json"
MODULES = "modules.json"  # of sentence-transformers, like the next two
PICKLED_WEIGHTS = "pytorch_model.bin"  # which many of its modules have in place of safetensors
SENTENCE_CONFIG = "config_sentence_transformers.json"
GENERATION_CONFIG = "generation_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
TOKENIZER_EXTRAS = (TOKENIZER_CONFIG, SPECIAL_TOKENS, GENERATION_CONFIG, *TEMPLATE_FILES.values())
GGUF_TOKENIZER_FILES = (TOKENIZER, TOKENIZER_CONFIG, TEMPLATE_FILES["default"])
# The files that tell a family whose GGUFs may name none, each with what else must come along with such a GGUF.
GGUF_COMPANIONS = {
    DECIDER_CONFIG: GGUF_TOKENIZER_FILES,
    BASE_LABS_READOUT: (TRANSFORMERS_CONFIG, BASE_LABS_TEMPERATURES),
}


@dataclass(frozen=True)
class Location:
    name: str
    folder: Path
    file: Path | None = None  # the GGUF in `folder`, or its first part
    family_files: tuple[str, ...] = field(default=(), compare=False)  # that belong to the model, where they exist
    pinned: str | None = field(default=None, compare=False)  # `owner/name@COMMIT`, for a model that came from a hub
