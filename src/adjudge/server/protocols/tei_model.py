"""TEI's routes that describe a model without running it: `/tokenize` and `/info`."""

from itertools import accumulate
from typing import Any

from msgspec import Struct

from adjudge.checkpoint.text.tokenizer import Tokenizer
from adjudge.errors import EmptyTextError, RequestError, RequestTooLargeError, quote
from adjudge.families.embedder import Embedder
from adjudge.generation.sampling import check_text
from adjudge.server.config import Limits
from adjudge.server.protocols.call import Context, DecisionCall, convert
from adjudge.server.protocols.encoder_call import check_text_count
from adjudge.server.registry import Registry
from adjudge.version import __version__

_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


class TokenizeBody(Struct):
    inputs: str | list[str]
    add_special_tokens: bool | None = None
    prompt_name: str | None = None
    model: str | None = None


class TokenSpan(Struct, gc=False):
    """`start` and `stop` count the bytes of the text in UTF-8, after any prompt is put before it."""

    id: int
    text: str
    special: bool
    start: int | None
    stop: int | None


class TeiInfo(Struct, kw_only=True):
    """`model_type` has one key: `embedding`, `reranker` or `classifier`."""

    model_id: str
    model_sha: None = None
    model_dtype: str
    served_model_name: str
    model_type: dict[str, dict[str, Any]]
    max_input_length: int
    max_batch_tokens: int
    max_batch_requests: int
    max_client_batch_size: int
    max_concurrent_requests: int
    auto_truncate: bool
    tokenization_workers: int = 1
    version: str = __version__
    sha: None = None
    docker_label: None = None


def tokenize(content: object, context: Context) -> DecisionCall:
    """Return a call with no work for an engine. Any kind of model has a tokenizer."""
    body = convert(content, TokenizeBody)
    model = context.registry.text_model(body.model)
    family = model.decider.family
    texts = [body.inputs] if isinstance(body.inputs, str) else body.inputs
    check_text_count(texts, "inputs", context)
    if body.prompt_name is not None and not isinstance(family, Embedder):
        raise RequestError(f'{model.name} has no prompt named {quote(body.prompt_name)}; leave out "prompt_name"')
    prompt = family.prompt_text(body.prompt_name) if isinstance(family, Embedder) else ""
    rows, tokens, limit = [], 0, context.limits.max_call_tokens
    for number, text in enumerate(texts, 1):
        if not text:
            raise EmptyTextError(f"text {number:,} is empty; give it some text, or leave it out")
        check_text(text, f"text {number:,}")
        rows.append(_spans(family.tokenizer, prompt + text, body.add_special_tokens is not False))
        tokens += len(rows[-1])
        if tokens > limit:
            raise RequestTooLargeError(f"the texts have more than {limit:,} tokens (--max-call-tokens); split the call")
    return DecisionCall([], lambda *_: rows)


def info(name: str | None, registry: Registry, limits: Limits) -> TeiInfo:
    model = registry.text_model(name)
    task = model.reranker or model.classifier or model.require_embedder()
    family, executor = task.family, task.engine.executors[0]
    if isinstance(family, Embedder):
        model_type: dict[str, dict[str, Any]] = {"embedding": {"pooling": _pooling(family)}}
    else:
        places = list(enumerate(family.labels))
        labels = {"id2label": {str(i): label for i, label in places}, "label2id": {label: i for i, label in places}}
        model_type = {"reranker" if model.reranker else "classifier": labels}
    return TeiInfo(
        model_id=model.name,
        model_dtype=_DTYPES.get(executor.precision, executor.precision),
        served_model_name=model.name,
        model_type=model_type,
        max_input_length=task.max_len,
        max_batch_tokens=executor.batch_tokens,
        max_batch_requests=task.settings.scheduling.max_jobs,
        max_client_batch_size=limits.max_states,
        max_concurrent_requests=limits.queue_cap,
        auto_truncate=task.settings.allow_truncation,
    )


def _pooling(family: Embedder) -> str:
    return "+".join("last_token" if mode == "lasttoken" else mode for mode in family.head.modes)


def _spans(tokenizer: Tokenizer, text: str, add_special: bool) -> list[TokenSpan]:
    offsets = range(len(text) + 1) if text.isascii() else [0, *accumulate(len(each.encode()) for each in text)]
    spans = []
    for token, place in tokenizer.encode_with_offsets(text, add_special):
        if place is None:
            spans.append(TokenSpan(token, tokenizer.token_bytes(token).decode(errors="replace"), True, None, None))
        else:
            start, stop = place
            spans.append(TokenSpan(token, text[start:stop], False, offsets[start], offsets[stop]))
    return spans
