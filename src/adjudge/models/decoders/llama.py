"""Llama, and Mistral, which is Llama with a sliding window."""

from adjudge.checkpoint.config import Size
from adjudge.models.decoders.blocks import attention, gated_mlp
from adjudge.models.decoders.config import DecoderConfig
from adjudge.models.decoders.scope import DecoderScope
from adjudge.plan.ops import Value


class Llama(DecoderConfig, kw_only=True):
    model_type = "llama"
    gguf_architecture = "llama"

    intermediate_size: Size
    max_position_embeddings: Size = 2048
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: Size | None = None
    layer_types: None = None

    def mixer(self, scope: DecoderScope, x: Value, layer: int) -> Value:
        # The converter reorders the rows of each query and key head, so that neighbours rotate together.
        bias, window = self.attention_bias, self.sliding_window
        return attention(
            scope / "self_attn", self, x, bias=bias, output_bias=bias, window=window, interleaved=scope.gguf
        )

    def mlp(self, scope: DecoderScope, x: Value, layer: int) -> Value:
        return gated_mlp(scope / "mlp", x, self.intermediate_size, self.mlp_bias)


class Mistral(Llama, kw_only=True):
    model_type = "mistral"

    max_position_embeddings: Size = 131072
    sliding_window: Size | None = 4096
