"""A decoder's pages and slots on a device. Each holds every layer's share, so copying one is one copy."""

from itertools import accumulate, pairwise

import torch

from adjudge.backends.cuda.device import Device
from adjudge.backends.cuda.modes import Mode
from adjudge.plan.cache import PAGE_TOKENS, CacheSize
from adjudge.plan.ops import CachedAttention, CausalConv, GatedDelta, Op, Plan


def value_column(op: CachedAttention) -> int:
    """Where the values start in a token's entry. Those of latent attention are the start of its one key."""
    same_start = (op.key.buffer, op.key.column) == (op.value.buffer, op.value.column)
    return 0 if same_start and op.key_heads == 1 and op.value.width <= op.key.width else op.key.width


def entry_width(op: CachedAttention) -> int:
    return max(op.key.width, value_column(op) + op.value.width)


def page_bytes(plan: Plan, mode: Mode) -> int:
    return int(getattr(torch, mode.operand).itemsize * sum(_page_shares(plan, mode).values()))


class DeviceCache:
    """Nothing in it is cleared: kernels read only what a sequence has written."""

    def __init__(self, plan: Plan, mode: Mode, device: Device, size: CacheSize) -> None:
        page = _page_shares(plan, mode)
        slot: dict[Op, int] = {op: op.state_floats for op in plan.ops if isinstance(op, CausalConv | GatedDelta)}
        self.size = size
        self.pages = device.empty((size.pages, sum(page.values())), getattr(torch, mode.operand))
        self.slots = device.empty((size.slots, sum(slot.values())), torch.float32)
        self.shares = _cut(self.pages, page) | _cut(self.slots, slot)  # each op's columns


def _page_shares(plan: Plan, mode: Mode) -> dict[Op, int]:
    return {op: (1 + mode.split) * PAGE_TOKENS * entry_width(op) for op in plan.ops if isinstance(op, CachedAttention)}


def _cut(matrix: torch.Tensor, widths: dict[Op, int]) -> dict[Op, torch.Tensor]:
    bounds = pairwise(accumulate(widths.values(), initial=0))
    return {op: matrix[:, start:stop] for op, (start, stop) in zip(widths, bounds, strict=True)}
