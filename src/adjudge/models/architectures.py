"""The table of architectures."""

from adjudge.models.bart import BartConfig
from adjudge.models.decoders.config import DecoderConfig
from adjudge.models.decoders.deepseek_v3 import DeepseekV3
from adjudge.models.decoders.llama import Llama, Mistral
from adjudge.models.decoders.minimax_m2 import MiniMaxM2
from adjudge.models.decoders.qwen import Qwen2, Qwen3, Qwen3Moe
from adjudge.models.decoders.qwen3_5 import Qwen35, Qwen35Moe
from adjudge.models.encoder import EncoderConfig
from adjudge.models.encoders.bert import BertConfig
from adjudge.models.encoders.deberta import DebertaConfig
from adjudge.models.encoders.distilbert import DistilBertConfig
from adjudge.models.encoders.mpnet import MpnetConfig
from adjudge.models.encoders.roberta import RobertaConfig
from adjudge.models.modernbert import ModernBertConfig

# By the `model_type` of config.json.
ARCHITECTURES: dict[str, type[EncoderConfig] | type[DecoderConfig]] = {
    "bart": BartConfig,
    "bert": BertConfig,
    "roberta": RobertaConfig,
    "xlm-roberta": RobertaConfig,
    "camembert": RobertaConfig,
    "distilbert": DistilBertConfig,
    "mpnet": MpnetConfig,
    "deberta-v2": DebertaConfig,
    "modernbert": ModernBertConfig,
    "llama": Llama,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "qwen3_5": Qwen35,
    "qwen3_5_moe": Qwen35Moe,
    "deepseek_v3": DeepseekV3,
    "minimax_m2": MiniMaxM2,
}


def encoder_architectures() -> dict[str, type[EncoderConfig]]:
    return {name: config for name, config in ARCHITECTURES.items() if issubclass(config, EncoderConfig)}


def decoder_architectures() -> dict[str, type[DecoderConfig]]:
    return {name: config for name, config in ARCHITECTURES.items() if issubclass(config, DecoderConfig)}


def gguf_architectures() -> dict[str, type[DecoderConfig]]:
    """Return the decoders by their GGUF names. The first to have a name keeps it: GGUF calls Mistral `llama`."""
    found: dict[str, type[DecoderConfig]] = {}
    for config in decoder_architectures().values():
        found.setdefault(config.gguf_architecture, config)
    return found
