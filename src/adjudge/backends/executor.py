"""What the engine needs of a backend."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence

from adjudge.errors import DeviceError
from adjudge.plan.batch import Batch, Outputs
from adjudge.plan.cache import CacheSize, page_values, slot_floats
from adjudge.plan.candidates import Draw, ResidentRows
from adjudge.plan.ops import Op, Plan


def has_cache(plan: Plan) -> bool:
    """Tell whether a plan needs a KV cache, as a decoder's does."""
    return bool(page_values(plan) or slot_floats(plan))


class Executor(ABC):
    """One plan, ready to run on one device."""

    backend: str  # such as "cpu"
    device: str  # the hardware, in words
    precision: str  # the mode in use, never "auto"
    batch_tokens: int  # the batch size past which throughput stops growing
    concurrency = 1  # how many threads may be inside `run` at once
    launches = False  # whether it has `launch`

    def __init__(self, plan: Plan, ops: Collection[type[Op]], formats: Collection[str]) -> None:
        """Refuse a plan that has other ops or weight formats than these."""
        self.plan = plan
        for op in plan.ops:
            if type(op) not in ops:
                raise DeviceError(f"the {self.backend} backend cannot run this model: it has no {type(op).__name__} op")
            for tensor in op.tensors:
                if tensor.format not in formats:
                    raise DeviceError(f"the {self.backend} backend cannot read {tensor.format} ({tensor.name})")

    @abstractmethod
    def run(self, batch: Batch) -> Outputs:
        """Return the plan's outputs, in arrays that the caller owns. Raises MemoryError if the batch does not fit."""

    def launch(self, batch: Batch, draws: Sequence[Draw], chained: bool = False) -> ResidentRows | None:
        """Queue a decoder's batch and leave its output on the device, or return None if only `run` can take it.

        Each selected row has a draw. If `chained`, the batch's tokens are the guesses of the last one launched.
        """
        return None

    def lost(self) -> str | None:
        """Return why the device can run no batch at all, if that is so. Any thread may ask, and it never waits."""
        return None

    @property
    def page_bytes(self) -> int:
        return 4 * page_values(self.plan)

    def free_memory(self) -> int | None:
        """Return the bytes that a cache could take without crowding out the weights, where that is known."""
        return None

    def reserve_cache(self, size: CacheSize) -> None:
        """Allocate the KV cache, once, before a decoder's first batch. It may raise MemoryError."""
        raise DeviceError(f"the {self.backend} backend has no cache, which a decoder needs")

    def copy_page(self, source: int, target: int) -> None:
        """Copy a page of the KV cache. Like `copy_slot`, it is called only between batches."""
        raise NotImplementedError

    def copy_slot(self, source: int, target: int) -> None:
        raise NotImplementedError

    def close(self) -> None:  # noqa: B027 - a backend may hold nothing
        """Release threads and memory. No `run` is in progress, and none follows."""
