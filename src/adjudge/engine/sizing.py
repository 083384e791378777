"""How large a decoder's KV cache is."""

from adjudge.backends.executor import Executor
from adjudge.engine.kv_cache import Capacity
from adjudge.errors import DeviceError
from adjudge.plan.cache import PAGE_TOKENS, is_bidirectional, pages_for, slot_floats
from adjudge.plan.memory import lay_out
from adjudge.plan.ops import Plan, RowKind

_CONTEXTS = 8  # full ones that can run at once
_CACHED_CONTEXTS = 2  # on a CPU, where idle pages cost other programs memory: a chat, and a side request as long
_SEQUENCES, _CACHED_PREFIXES = 64, 256
# Each of these holds a slot of tens of megabytes. A reply leaves two prefixes, and chat programs add three requests.
_RECURRENT_SEQUENCES, _RECURRENT_PREFIXES = 16, 12


def reserve(executor: Executor, context: int, cache_tokens: int | None, reuse: bool) -> Capacity:
    """Reserve room for one full context at least. Beyond that, the default takes at most half of the free memory."""
    slot_bytes, page_bytes = 4 * slot_floats(executor.plan), max(1, executor.page_bytes)
    least_pages = pages_for(context)
    pages = pages_for(cache_tokens) if cache_tokens else _CONTEXTS * least_pages
    sequences, prefixes = (_RECURRENT_SEQUENCES, _RECURRENT_PREFIXES) if slot_bytes else (_SEQUENCES, _CACHED_PREFIXES)
    if not reuse:
        prefixes = 1  # the start that the sequences of one job share
    free = executor.free_memory()
    if free is not None:
        if free < 0:
            raise DeviceError(
                f"the model is too large for memory: its weights need {_size(-free)} more than {executor.device} has; "
                "use a smaller model or quantization"
            )
        needed = (pages if cache_tokens else least_pages) * page_bytes + 2 * slot_bytes
        if needed > free:
            raise _too_large(executor, cache_tokens, context, needed, f"has {_size(free)} beside the weights")
        spare = max(0, free - needed - _block_bytes(executor.plan, context)) // 2
        if slot_bytes:
            extra = spare // 2 // (2 * slot_bytes)
            sequences, prefixes = min(sequences, 1 + extra), min(prefixes, 1 + extra)
            spare -= (sequences + prefixes - 2) * slot_bytes
        if not cache_tokens:
            pages = min(pages, least_pages + spare // page_bytes)
    prefix_pages = pages if cache_tokens or executor.backend != "cpu" else _CACHED_CONTEXTS * least_pages
    capacity = Capacity(pages, sequences, prefix_pages, prefixes, bool(slot_bytes))
    try:
        executor.reserve_cache(capacity.size)
    except MemoryError:
        needed = pages * page_bytes + capacity.size.slots * slot_bytes
        raise _too_large(executor, cache_tokens, PAGE_TOKENS * pages, needed, "has no room for it") from None
    return capacity


def _block_bytes(plan: Plan, context: int) -> int:
    """Return the working memory of the longest block of bidirectional attention, which runs in one batch."""
    if not is_bidirectional(plan):
        return 0
    return 4 * context * lay_out(plan, lambda value: value.width).floats_per_row[RowKind.TOKENS]


def _too_large(executor: Executor, cache_tokens: int | None, tokens: int, needed: int, problem: str) -> DeviceError:
    return DeviceError(
        f"the model is too large for memory: a cache of {cache_tokens or tokens:,} tokens needs {_size(needed)}, and "
        f"{executor.device} {problem}; lower --{'cache-tokens' if cache_tokens else 'context'}, or use a smaller model "
        "or quantization"
    )


def _size(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.0f} MiB"
