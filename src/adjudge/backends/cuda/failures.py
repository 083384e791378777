"""What torch, cuBLAS and Triton raise, as errors of ours; and making do with less memory."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from adjudge.errors import AdjudgeError, DeviceError, first_line

T = TypeVar("T")

_FEWEST_BATCH_TOKENS = 256  # a question or two
# torch's allocator and the driver say the first, under several exception types. cuBLAS says the second.
_OUT_OF_MEMORY = ("out of memory", "CUBLAS_STATUS_ALLOC_FAILED")


def guarded(device: str, work: Callable[[], T]) -> T:
    """`work()`, which now raises only MemoryError and our own errors."""
    try:
        return work()
    except AdjudgeError:
        raise
    except Exception as error:
        if not isinstance(error, MemoryError) and not any(words in str(error) for words in _OUT_OF_MEMORY):
            raise DeviceError(f"{device} failed: {first_line(error)}; --device cpu works without it") from error
    # Out here, the first error is gone. Its traceback held the tensors whose memory the next attempt needs.
    raise MemoryError


def largest_that_fits(device: str, batch_tokens: int, prepare: Callable[[int], None]) -> int:
    """Halve `batch_tokens` until `prepare` finds the memory for batches of that size."""
    while True:
        try:
            guarded(device, partial(prepare, batch_tokens))
        except MemoryError:
            batch_tokens = batch_tokens // 2
            if batch_tokens < _FEWEST_BATCH_TOKENS:
                raise
        else:
            return batch_tokens
