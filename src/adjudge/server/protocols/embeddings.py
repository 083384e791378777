"""OpenAI's embeddings."""

from base64 import b64encode
from collections.abc import Sequence
from typing import Literal

from msgspec import UNSET, Struct

from adjudge.decisions.keys import unknown_keys
from adjudge.errors import RequestError
from adjudge.families.embedder import Embedder
from adjudge.server.protocols.call import Context, Warned, as_object, convert, keys_of
from adjudge.server.protocols.encoder_call import EmbedInputs, EncoderCall, EncoderControls, listed_inputs
from adjudge.tasks.embed import EmbedRequest
from adjudge.tasks.texts import TextResult


class EmbeddingsBody(EncoderControls, kw_only=True):
    input: EmbedInputs
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None
    prompt_name: str | None = None
    normalize: bool | None = None


_KEYS = keys_of(EmbeddingsBody, "user")


class EmbeddingItem(Struct):
    """As text, `embedding` is the base64 of little-endian float32."""

    index: int
    embedding: list[float] | str
    object: Literal["embedding"] = "embedding"


class EmbeddingsUsage(Struct, omit_defaults=True):
    prompt_tokens: int
    total_tokens: int
    dropped_tokens: int = 0


class EmbeddingsReply(Warned):
    data: list[EmbeddingItem]
    model: str
    usage: EmbeddingsUsage
    object: Literal["list"] = "list"


def embeddings(content: object, context: Context) -> EncoderCall:
    body = convert(content, EmbeddingsBody)
    task = context.registry.embedder(body.model)
    texts = listed_inputs(body.input)
    request = EmbedRequest(
        dimensions=body.dimensions,
        prompt_name=body.prompt_name,
        normalize=body.normalize is not False,  # OpenAI's clients take a dot product for a cosine
        **body.for_texts(texts, "input", context),
    )
    _refuse_foreign_ids(texts, task.family, task.name)
    warnings = unknown_keys(as_object(content), _KEYS)

    def render(result: TextResult) -> EmbeddingsReply:
        if body.encoding_format == "base64":
            vectors = [b64encode(row.tobytes()).decode() for row in result.values.astype("<f4")]
        else:
            vectors = result.values.tolist()
        data = [EmbeddingItem(index, vector) for index, vector in enumerate(vectors)]
        usage = EmbeddingsUsage(result.tokens, result.tokens, result.dropped_tokens)
        return EmbeddingsReply(data, result.model, usage, warnings=warnings or UNSET)

    return EncoderCall("embed", task, request, render)


def _refuse_foreign_ids(texts: Sequence[object], family: Embedder, name: str) -> None:
    """Clients of this route may send tiktoken's ids. Only the special tokens show that ids are the model's own."""
    before, after = list(family.before), list(family.after)
    for index, ids in enumerate(texts):
        if isinstance(ids, list) and ids and (ids[: len(before)] != before or ids[len(ids) - len(after) :] != after):
            raise RequestError(
                f"text {index + 1:,} is token ids without {name}'s special tokens, so they may be another "
                "tokenizer's; send text (in LangChain, set check_embedding_ctx_length=False)"
            )
