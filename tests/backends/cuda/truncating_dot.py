"""Makes Triton's interpreter sum float16 products as tensor cores do, which is worse than NumPy does."""

import numpy as np

_BLOCK = 8  # products that are added to the sum at once: an A100's count. An H100 adds 16, and so truncates less often
_KEPT_BITS = np.int64(-1 << 29)  # of a float64, those that a float32 has


def install(monkeypatch):
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def create_dot(builder, a, b, sums, *options):
        if a.data.dtype != np.float16:
            return rounding_dot(builder, a, b, sums, *options)
        left, right, total = (each.data.astype(np.float64) for each in (a, b, sums))
        for start in range(0, len(right), _BLOCK):
            total += left[:, start : start + _BLOCK] @ right[start : start + _BLOCK]
            total.view(np.int64)[:] &= _KEPT_BITS
        return TensorHandle(total.astype(np.float32), sums.dtype.scalar)

    rounding_dot = InterpreterBuilder.create_dot
    monkeypatch.setattr(InterpreterBuilder, "create_dot", create_dot)
