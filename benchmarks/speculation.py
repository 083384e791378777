"""Replies on the CPU with and without speculation, on SmolLM2's real weights. Prints a Markdown table.

The modes take turns on each prompt. A reply is timed from its first token, so the prompt's prefill does not count. A
speed is the mode's over that without speculation: the median over prompts and rounds, and the range.
"""

import argparse
import statistics
import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

from adjudge.backends.cpu.machine import default_threads
from adjudge.checkpoint.cache import cache_root
from adjudge.conversion import convert
from adjudge.generation.conversation import parse_conversation
from adjudge.generation.sampling import Sampling
from adjudge.loading.loader import load_model
from adjudge.settings import Settings
from adjudge.tasks.generate.generator import TextGenerator
from benchmarks.report import print_row

_LETTER = """Dear Ms. Okafor, thank you for you letter of 12 March. We are sorry that the kettle arived with a broken \
lid. A new one was sent this morning, and it should reach you by Friday. You do not need to return the old one. If \
anything else goes wrong, please call our office and quote the order number on you receipt."""
_NOTICE = """The library will be closed on Monday while the heating is repaired. Books that are due on Monday may be \
returned a day later without a fine. The reading room on the second floor opens again at nine, and the children's \
story hour moves to the town hall. We thank all our visitors for their patience."""
_CODE = """def total_price(items, tax_rate):
    s = 0
    for item in items:
        if item.quantity > 0:
            s += item.price * item.quantity
    if s > 100:
        s -= discount_for(items)
    return round(s * (1 + tax_rate), 2)"""
_RECORD = """{"name": "Harbour Lamp", "price": 49.5, "colour": "green", "in_stock": true, "tags": ["brass", "outdoor", \
"marine"], "size": {"height": 32, "width": 18}, "supplier": "North Quay Metalworks"}"""
PROMPTS = {
    "copies": [
        f"Correct the spelling mistakes in this text. Reply with the corrected text only.\n\n{_LETTER}",
        f"Repeat this notice, but change Monday to Thursday.\n\n{_NOTICE}",
        f"Rename the variable s to subtotal in this code. Reply with the code only.\n\n```python\n{_CODE}\n```",
        f"Change the price to 55 in this JSON, and reply with the whole JSON.\n\n{_RECORD}",
    ],
    "does not copy": [
        "Write a short story about a lighthouse keeper who finds a map.",
        "Explain why the sky is blue and why sunsets are red.",
        "What should I think about before I adopt a dog?",
        f"Write an angry answer to this letter, in your own words.\n\n{_LETTER}",
    ],
}
SAMPLINGS = {"greedy": {"temperature": 0}, "sampled": {"seed": 1}}


class Reply(NamedTuple):
    token_ids: list[int]
    seconds: float
    drafted: int
    accepted: int


def q8_file(size: str) -> Path:
    path = cache_root() / "benchmarks" / f"SmolLM2-{size}-Instruct-Q8_0.gguf"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        convert(f"HuggingFaceTB/SmolLM2-{size}-Instruct", path, "Q8_0", check=False)
    return path


def answer(generator: TextGenerator, prompt: str, sampling: Sampling) -> Reply:
    [generation] = generator.chat(parse_conversation([{"role": "user", "content": prompt}]), sampling)
    generator.engine.submit([generation])
    token_ids = generation.completion().token_ids
    seconds = time.perf_counter() - generation.first_token_at
    return Reply(token_ids, seconds, generation.drafted_tokens, generation.accepted_tokens)


def summary(plain: list[Reply], replies: list[Reply]) -> list[str]:
    if [reply.token_ids for reply in replies] != [reply.token_ids for reply in plain]:
        raise SystemExit("speculation changed a reply")
    speeds = [without.seconds / reply.seconds for without, reply in zip(plain, replies, strict=True)]
    tokens = sum(len(reply.token_ids) - 1 for reply in replies)
    drafted, accepted = sum(reply.drafted for reply in replies), sum(reply.accepted for reply in replies)
    return [
        f"{tokens / sum(reply.seconds for reply in plain):.1f}",
        f"{statistics.median(speeds):.2f}x ({min(speeds):.2f} to {max(speeds):.2f})",
        f"{accepted:,} of {drafted:,}",
        f"{tokens / (tokens - accepted):.2f}",
        "yes",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--max-tokens", type=int, default=80)
    parser.add_argument("--samplings", nargs="+", choices=SAMPLINGS, default=SAMPLINGS)
    arguments = parser.parse_args()
    target = q8_file("360M")
    modes = {"none": {"speculate": 0}, "n-grams": {}, "n-grams and SmolLM2-135M": {"draft": q8_file("135M")}}
    with ExitStack() as loaded:
        generators = {}
        for mode, options in modes.items():
            settings = Settings(device="cpu", threads=arguments.threads, **options)
            generators[mode] = loaded.enter_context(closing(load_model(target, None, settings))).require_generator()
            answer(generators[mode], "Hello", Sampling(8))  # pages the weights in
        header = ["Reply", "Sampling", "Drafts", "Tokens/s without", "Speed", "Accepted", "Tokens a step", "Same text"]
        print_row(header, header=True)
        for kind, prompts in PROMPTS.items():
            for name in arguments.samplings:
                sampling = Sampling(arguments.max_tokens, **SAMPLINGS[name])
                replies = {mode: [] for mode in modes}
                for turn, prompt in enumerate(prompts * arguments.rounds):
                    for mode in reversed(modes) if turn % 2 else modes:
                        replies[mode].append(answer(generators[mode], prompt, sampling))
                plain = replies.pop("none")
                for mode, own in replies.items():
                    print_row([kind, name, mode, *summary(plain, own)])


if __name__ == "__main__":
    main()
