"""Token counts in the shape that OpenAI's Decisions and Responses protocols share."""

from msgspec import Struct

from adjudge.decisions.results import Cut, Usage


class TokenUsage(Struct, omit_defaults=True):
    input_tokens: int
    output_tokens: int
    total_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens_details: dict[str, int]
    cuts: dict[str, Cut] | None = None
    windows: dict[str, int] | None = None
    left_out: dict[str, list[str]] | None = None


def token_usage(read: int, written: int = 0, cached: int = 0, reasoning: int = 0) -> TokenUsage:
    reused = {"cache_write_tokens": 0, "cached_tokens": cached}
    return TokenUsage(read, written, read + written, reused, {"reasoning_tokens": reasoning})


def decision_usage(spent: Usage) -> TokenUsage:
    usage = token_usage(spent.input_tokens)
    usage.cuts, usage.windows, usage.left_out = spent.cuts, spent.windows, spent.left_out
    return usage
